"""Decide whether the LiDAR measured an object that the user masked, or the background behind it."""

import cv2
import numpy as np

from splatlabel.common.array_types import BoolArray
from splatlabel.common.image.ops import compute_relative_laplacian, dilate_mask, erode_mask, get_image_size
from splatlabel.common.image.resize import resize_nearest
from splatlabel.common.scan.lidar import BLUR_RADIUS, MAX_SURFACE_LAPLACIAN, Lidar

_MIN_EDGE_FRACTION = 0.5


def find_measured_objects(user_mask: BoolArray, lidar: Lidar) -> BoolArray:
    """Return the connected components of `user_mask` whose outline is mostly a depth edge in `lidar`."""
    label_count, label_image = cv2.connectedComponents(user_mask.view(np.uint8))
    labels = np.asarray(label_image, np.int32)
    is_edge = compute_relative_laplacian(lidar.depth_m) > 2 * MAX_SURFACE_LAPLACIAN
    is_near_edge = resize_nearest(dilate_mask(is_edge, BLUR_RADIUS), get_image_size(user_mask))
    outline = user_mask & ~erode_mask(user_mask, 1)
    edge_counts, outline_counts = (
        np.bincount(labels[mask], minlength=label_count) for mask in (outline & is_near_edge, outline)
    )
    return np.asarray((edge_counts > _MIN_EDGE_FRACTION * outline_counts)[labels])
