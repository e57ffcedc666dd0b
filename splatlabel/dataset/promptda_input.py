"""A frame as the `depth` stage gives it to PromptDA, so that fine-tuned weights meet the same inputs in that stage."""

import numpy as np

from splatlabel.common.array_types import Float32Array, Float64Array
from splatlabel.common.errors import InputError
from splatlabel.common.geometry.camera import scale_size_to_long_side
from splatlabel.dataset.frame import LabelledFrame
from splatlabel.dataset.transforms import make_upright_frame

DEFAULT_NETWORK_SIZE = 1008
"""The default of the setting `depth.network_size`."""
_PATCH_SIZE = 14


def validate_network_size(network_size: int) -> None:
    if not (isinstance(network_size, int | np.integer) and network_size > 0 and network_size % _PATCH_SIZE == 0):
        raise InputError(
            f"network_size={network_size!r} is invalid", f"give depth.network_size, a multiple of {_PATCH_SIZE}"
        )


def compute_input_size(frame_size: tuple[int, int], network_size: int) -> tuple[int, int]:
    """Return the network's input (width, height) in the sensor's orientation."""
    column_count, row_count = scale_size_to_long_side(*frame_size, network_size // _PATCH_SIZE)
    return column_count * _PATCH_SIZE, row_count * _PATCH_SIZE


def make_promptda_input(
    frame: LabelledFrame, world_up: Float64Array, network_size: int
) -> tuple[LabelledFrame, Float32Array]:
    """Return the upright frame and its (h, w) prompt in metres, which is all 0 if the LiDAR measured nothing."""
    from splatlabel.common.models.prompt import fill_prompt  # imports SciPy, which is slow to load

    assert frame.lidar
    # Filled before the rotation, because the order of equidistant neighbours depends on the orientation.
    prompt_m = fill_prompt(frame.lidar)
    if prompt_m is None:
        prompt_m = np.zeros_like(frame.lidar.depth_m)
    rot90_count = frame.camera.compute_upright_rot90_count(world_up)
    size = compute_input_size(frame.camera.pinhole.size, network_size)
    return make_upright_frame(frame, size, rot90_count), np.rot90(prompt_m, rot90_count)
