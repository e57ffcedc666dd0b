"""Find the moving objects of a frame that was not chosen, within the mask that `fuse` transferred to it."""

from collections.abc import Iterable

import numpy as np

from splatlabel.common.array_types import Float32Array, UInt8Array
from splatlabel.common.image.ops import dilate_mask, get_image_size
from splatlabel.common.image.resize import resize_nearest
from splatlabel.common.scan.lidar import Lidar, compute_tolerance_m
from splatlabel.common.scan.pixel_classes import PixelClass, compute_motion_margin


def mark_measured_motion(
    classes: UInt8Array,
    adjacent_classes: Iterable[UInt8Array],
    splat_depth_m: Float32Array,
    depth_m: Float32Array,
    lidar: Lidar,
) -> UInt8Array:
    """Return `classes` with `MOVING` for the `UNMEASURED` pixels whose measured `depth_m` is in front of the splat.

    Pixels that are `UNMEASURED` in one of `adjacent_classes` are left out, since they may show an attached occluder.
    All images but `lidar` have the same size.
    """
    is_moving = (classes == PixelClass.UNMEASURED.value) & (depth_m > 0)
    is_moving &= splat_depth_m - depth_m > compute_tolerance_m(depth_m)
    is_moving &= resize_nearest(lidar.measured_mask, get_image_size(classes))
    for adjacent in adjacent_classes:
        is_moving &= ~dilate_mask(adjacent == PixelClass.UNMEASURED.value, compute_motion_margin(classes))
    return np.where(is_moving, np.uint8(PixelClass.MOVING), classes)
