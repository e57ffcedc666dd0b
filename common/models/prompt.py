"""Filling the holes of a LiDAR frame to make a depth prompt, and masking the depth that the fill got wrong."""

import numpy as np
from scipy.spatial import KDTree

from splatlabel.common.array_types import Float32Array
from splatlabel.common.image.ops import compute_local_depth_range, get_image_size
from splatlabel.common.image.resize import resize_nearest
from splatlabel.common.scan.lidar import Lidar

_NEIGHBOUR_COUNT = 4
_LOW_CONFIDENCE_RELATIVE_TOLERANCE = 0.15


def fill_prompt(lidar: Lidar) -> Float32Array | None:
    """Return the LiDAR depth in metres, with holes and low-confidence pixels filled by inverse distance weighting.

    PromptDA would read a hole as 0 m. Returns None if too few pixels were measured to interpolate.
    """
    measured_mask = lidar.measured_mask
    if measured_mask.sum() < _NEIGHBOUR_COUNT:
        return None
    prompt_m = lidar.depth_m.copy()
    if not measured_mask.all():
        tree = KDTree(np.argwhere(measured_mask), balanced_tree=False)
        distances, neighbour_indices = tree.query(np.argwhere(~measured_mask), _NEIGHBOUR_COUNT)
        neighbour_depths_m = lidar.depth_m[measured_mask][neighbour_indices]
        prompt_m[~measured_mask] = np.average(neighbour_depths_m, axis=1, weights=1 / distances)
    return prompt_m


def compute_min_fill_depth(lidar: Lidar) -> Float32Array:
    """Return the lower bound in metres that the phone's low-confidence estimates put on filled depth, or 0 for none.

    Without it, an open doorway beyond the sensor's range would get the depth of the wall around it.
    """
    local_min_m, _ = compute_local_depth_range(lidar.depth_m, 2)
    is_unbounded = lidar.measured_mask | np.isinf(local_min_m)
    return np.where(is_unbounded, np.float32(0), local_min_m * (1 - _LOW_CONFIDENCE_RELATIVE_TOLERANCE))


def mask_invalid_fill(depth_m: Float32Array, lidar: Lidar) -> Float32Array:
    """Return `depth_m`, of any size, with 0 where it is below `compute_min_fill_depth(lidar)`."""
    min_depth_m = resize_nearest(compute_min_fill_depth(lidar), get_image_size(depth_m))
    return np.where(depth_m >= min_depth_m, depth_m, np.float32(0))
