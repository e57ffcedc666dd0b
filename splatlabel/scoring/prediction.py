"""What a predictor receives and returns, and the conversion of its output to the reference's size and conventions."""

import math
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Literal

import cv2
import numpy as np
from numpy.typing import NDArray

from splatlabel.common.array_types import Float32Array, Float64Array
from splatlabel.common.errors import InputError
from splatlabel.common.geometry.camera import Pinhole
from splatlabel.common.image.ops import apply_mask, compute_pixel_dot, get_image_size, replace_zeros_with_nan
from splatlabel.common.image.resize import resize_depth, resize_nearest
from splatlabel.dataset.frame import LabelledFrame

NormalAxes = Literal["away", "towards", "opengl"]

_SIGNS_BY_NORMAL_AXES: dict[NormalAxes, tuple[int, int, int]] = {
    "away": (1, 1, 1),
    "towards": (-1, -1, -1),
    "opengl": (-1, 1, 1),
}
_METRES_BY_UNIT = {"m": 1.0, "cm": 0.01, "mm": 0.001}
# Networks round their input to a multiple of up to 32 pixels, which changes the aspect ratio slightly.
_MAX_ROUNDING_PX = 16
_MAX_RELATIVE_ROUNDING = 0.07
_MAX_REVERSED_NORMAL_FRACTION = 0.9
_SAMPLE_STRIDE = 8


@dataclass(frozen=True, kw_only=True, eq=False)
class ScanFrame(LabelledFrame):
    """The argument of a predictor: a frame in the sensor's orientation, with its unmasked labels."""

    segment: str
    name: str
    """The stem of the frame's files in an export."""
    world_up: Float64Array
    """(3,). `camera.compute_upright_rot90_count(world_up)` gives the rotation that makes the images upright."""


@dataclass(frozen=True, kw_only=True, eq=False)
class Prediction:
    """One frame's depth, normals or both, as arrays or tensors of any resolution. 0 and NaN mark missing pixels."""

    depth: Any = None
    """(H, W) z-depth. Leading or trailing axes of length 1 are ignored."""
    normals: Any = None
    """(H, W, 3) or (3, H, W), in the camera frame."""


def parse_depth_unit(depth_unit: str | float) -> float:
    """Return the length of `depth_unit` in metres."""
    with suppress(TypeError, ValueError):
        unit_m = _METRES_BY_UNIT.get(str(depth_unit)) or float(depth_unit)
        if math.isfinite(unit_m) and unit_m > 0:
            return unit_m
    raise InputError(f"the depth unit {depth_unit!r} is invalid", "give m, cm, mm or the unit's length in metres")


def convert_depth(image: Any, size: tuple[int, int], unit_m: float | None, origin: str) -> Float32Array:
    """Return `image` in metres at `size`, with 0 where it is missing. `origin` names it in errors.

    If `unit_m` is None, integers are millimetres and floats are metres.
    """
    values = _convert_to_array(image, origin)
    if values.ndim != 2:
        raise InputError(
            f"{origin}: the depth has shape {values.shape}",
            "give (H, W) depth; a callable returns normals as Prediction(normals=...)",
        )
    _validate_size(get_image_size(values), size, origin)
    unit_m = unit_m or _METRES_BY_UNIT["m" if values.dtype.kind == "f" else "mm"]
    depth_m = np.multiply(values, unit_m, dtype=np.float32, order="C")
    depth_m[~np.isfinite(depth_m)] = 0
    return upsample_depth(depth_m, size) if depth_m.shape[1] < size[0] else resize_depth(depth_m, size)


def upsample_depth(depth_m: Float32Array, size: tuple[int, int]) -> Float32Array:
    """Resize bilinearly, as benchmarks do, but by nearest neighbour next to holes."""
    bilinear_m = np.asarray(cv2.resize(replace_zeros_with_nan(depth_m), size, interpolation=cv2.INTER_LINEAR))
    return np.asarray(np.where(np.isnan(bilinear_m), resize_nearest(depth_m, size), bilinear_m), np.float32)


def convert_normals(image: Any, pinhole: Pinhole, axes: NormalAxes, origin: str) -> Float32Array:
    """Return `image` as (H, W, 3) vectors with the labels' axes and size, which are zero where it is missing."""
    values = _convert_to_array(image, origin)
    if values.ndim == 3 and values.shape[0] == 3 != values.shape[2]:
        values = np.moveaxis(values, 0, 2)
    if values.ndim != 3 or values.shape[2] != 3 or values.dtype.kind != "f":
        raise InputError(
            f"{origin}: the normals have shape {values.shape} and type {values.dtype}",
            "give floats of shape (H, W, 3) or (3, H, W)",
        )
    _validate_size(get_image_size(values), pinhole.size, origin)
    normals = np.multiply(values, _SIGNS_BY_NORMAL_AXES[axes], dtype=np.float32, order="C")
    normals = resize_nearest(apply_mask(normals, np.isfinite(compute_pixel_dot(normals, normals))), pinhole.size)
    _validate_orientation(normals, pinhole, axes, origin)
    return np.asarray(normals)


def _convert_to_array(image: Any, origin: str) -> NDArray[Any]:
    if hasattr(image, "detach"):  # a tensor; NumPy has no bfloat16
        image = (image.float() if image.is_floating_point() else image).detach().cpu().numpy()
    if not isinstance(image, np.ndarray) or image.dtype.kind not in "fiu":
        description = f"an array of {image.dtype}" if isinstance(image, np.ndarray) else type(image).__name__
        raise InputError(f"{origin}: the prediction is {description}", "give a numeric array or tensor")
    return image.squeeze()


def _validate_size(size: tuple[int, int], reference_size: tuple[int, int], origin: str) -> None:
    long_axis = int(np.argmax(reference_size))
    expected_side = min(reference_size) * size[long_axis] / max(reference_size)
    if abs(size[1 - long_axis] - expected_side) >= min(_MAX_ROUNDING_PX, _MAX_RELATIVE_ROUNDING * expected_side):
        raise InputError(
            f"{origin}: its size {size[0]}x{size[1]} does not have the aspect ratio of the frame, "
            f"{reference_size[0]}x{reference_size[1]}",
            "undo any rotation, crop, padding or stretch, so that it covers the frame in the sensor's orientation",
        )


def _validate_orientation(normals: Float32Array, pinhole: Pinhole, axes: NormalAxes, origin: str) -> None:
    """Reject normals that are reversed relative to `axes`. Those of a visible surface have a known sign."""
    sampled_pinhole = pinhole.scale_to_long_side(max(pinhole.size) // _SAMPLE_STRIDE + 1)
    dot_products = compute_pixel_dot(resize_nearest(normals, sampled_pinhole.size), sampled_pinhole.compute_rays())
    if np.count_nonzero(dot_products < 0) > _MAX_REVERSED_NORMAL_FRACTION * np.count_nonzero(dot_products):
        raise InputError(
            f"{origin}: the normals are reversed for the axes {axes!r}",
            f"set --normal-axes (normal_axes) to the right one of {', '.join(_SIGNS_BY_NORMAL_AXES)}",
        )
