"""Choosing the size of the dataset's samples, and checking it against that of the stored labels."""

from collections import Counter
from collections.abc import Mapping
from typing import Any

import numpy as np

from splatlabel.common.errors import InputError
from splatlabel.common.progress import log
from splatlabel.dataset import promptda_input

type _Size = tuple[int, int]


def validate_size(size: Any) -> tuple[int, int] | str:
    if isinstance(size, str) and size in ("auto", "native"):
        return size
    if np.shape(size) != (2,) or not all(isinstance(side, int | np.integer) and side > 0 for side in size):
        raise InputError(f"size={size!r} is invalid", "give a width and a height in pixels, 'auto' or 'native'")
    width, height = size
    return int(width), int(height)


def resolve_network_size(input_name: str, network_size: int | None, size: tuple[int, int] | str) -> int | None:
    """Return the long side of PromptDA's input, or None for another `input_name`."""
    if input_name != "promptda":
        if network_size is not None:
            raise InputError(f"network_size={network_size} has no effect", "omit it, or use input='promptda'")
        return None
    if size != "auto":
        raise InputError(f"size={size!r}: input='promptda' determines the size", "give network_size instead")
    network_size = promptda_input.DEFAULT_NETWORK_SIZE if network_size is None else network_size
    promptda_input.validate_network_size(network_size)
    return network_size


def find_most_common_size(label_sizes: Mapping[str, _Size], frame_counts: Mapping[str, int]) -> _Size:
    """Return the (width, height) of the most frames. Both arguments are by segment id."""
    counts_by_size = Counter[_Size]()
    for segment, size in label_sizes.items():
        counts_by_size[size] += frame_counts[segment]
    return max(counts_by_size, key=counts_by_size.__getitem__)


def check_upsampling(
    label_sizes: Mapping[str, _Size], size: _Size, *, allow_rotation: bool, is_automatic: bool
) -> None:
    """Raise if a scan's labels are smaller than `size` on either axis, or only warn if the caller did not choose it."""
    scales = {}
    for segment, label_size in label_sizes.items():
        sides = (
            zip(sorted(size), sorted(label_size), strict=True) if allow_rotation else zip(size, label_size, strict=True)
        )
        scales[segment] = max(side / label_side for side, label_side in sides)
    if error := _make_upsampling_error(label_sizes, scales, f"size={size}"):
        if not is_automatic:
            raise error
        log.warning("warning: %s", error)


def check_network_size(label_sizes: Mapping[str, _Size], network_size: int) -> None:
    """Raise if the long side of a scan's labels is less than `network_size`."""
    scales = {segment: network_size / max(label_size) for segment, label_size in label_sizes.items()}
    if error := _make_upsampling_error(label_sizes, scales, f"network_size={network_size}"):
        raise error


def _make_upsampling_error(
    label_sizes: Mapping[str, _Size], scales: Mapping[str, float], argument: str
) -> InputError | None:
    """Return the error for the scans whose resize factor in `scales` exceeds 1, or None if there are none."""
    long_sides = {segment: round(scale * max(label_sizes[segment])) for segment, scale in scales.items() if scale > 1}
    if not long_sides:
        return None
    segment = max(long_sides, key=long_sides.__getitem__)
    width, height = label_sizes[segment]
    others = f" and those of {len(long_sides) - 1} more scans" if len(long_sides) > 1 else ""
    return InputError(
        f"{argument} upsamples the {width}x{height} labels of {segment}{others}",
        f"label again with --set render.size={long_sides[segment]}, request a smaller size, "
        "or accept it with allow_upsampling=True (--allow-upsampling)",
    )
