"""Normals and depth discontinuities of a laser depth image, shared by `evaluate` and the dataset."""

import cv2
import numpy as np

from splatlabel.common.array_types import BoolArray, Float32Array
from splatlabel.common.geometry.camera import Pinhole
from splatlabel.common.image.ops import (
    apply_mask,
    compute_inverse_depth,
    compute_local_depth_range,
    compute_normals_from_depth,
    dilate_mask,
)

_EDGE_STEP_M = 0.05
_EDGE_RADIUS_PX = 3
_BLUR_SIZE_PX = (5, 5)


def compute_edge_mask(depth_m: Float32Array) -> BoolArray:
    """Return the (H, W) mask of the pixels near a depth discontinuity of `depth_m`."""
    min_depth_m, max_depth_m = compute_local_depth_range(depth_m, 1)
    return dilate_mask(max_depth_m - min_depth_m > _EDGE_STEP_M, _EDGE_RADIUS_PX)


def compute_laser_normals(depth_m: Float32Array, pinhole: Pinhole, edge_mask: BoolArray) -> Float32Array:
    """Return (H, W, 3) unit normals in the camera frame, and zero vectors where they are unknown.

    `edge_mask` is `compute_edge_mask(depth_m)`. Laser depth is quantised to millimetres, so a normal needs a 7x7
    window, which must contain no edge and no hole.
    """
    blurred_inverse_depth = np.asarray(cv2.blur(compute_inverse_depth(depth_m), _BLUR_SIZE_PX), np.float32)
    normals = compute_normals_from_depth(compute_inverse_depth(blurred_inverse_depth), pinhole.compute_rays())
    return apply_mask(normals, ~edge_mask & ~dilate_mask(depth_m == 0, _EDGE_RADIUS_PX))
