"""Per-pixel weights for TSDF integration."""

import cv2
import numpy as np

from splatlabel.common.array_types import Float32Array
from splatlabel.common.geometry.camera import Pinhole
from splatlabel.common.image.ops import compute_inverse_depth, get_image_size
from splatlabel.common.scan.lidar import Lidar

_WEIGHT_BY_CONFIDENCE = np.array([0.2, 0.5, 1.0], np.float32)
_MOST_ACCURATE_RANGE_M = 0.35


def compute_tsdf_weights(lidar: Lidar, pinhole: Pinhole) -> Float32Array:
    """Return weights at the size of `pinhole`: confidence weight * range weight * cosine of incidence."""
    lidar_pinhole = pinhole.scale_to_size(*get_image_size(lidar.depth_m))
    rays = lidar_pinhole.compute_rays()
    inverse_depth = np.asarray(cv2.blur(compute_inverse_depth(lidar.depth_m), (5, 5)), np.float32)
    row_gradient, column_gradient = np.gradient(inverse_depth)
    # On a plane, inverse depth = ray . normal / offset, so its gradient gives the scaled normal.
    normal_x = column_gradient * lidar_pinhole.fx
    normal_y = row_gradient * lidar_pinhole.fy
    normal_z = inverse_depth - normal_x * rays[..., 0] - normal_y * rays[..., 1]
    normal_length = np.sqrt(normal_x * normal_x + normal_y * normal_y + normal_z**2)
    incidence_cosine = np.maximum(inverse_depth / (normal_length + 1e-6), 0.1)
    weights = (
        _WEIGHT_BY_CONFIDENCE[lidar.confidence.clip(0, 2)] * _compute_range_weights(inverse_depth) * incidence_cosine
    )
    return np.asarray(cv2.resize(weights, pinhole.size), np.float32)


def _compute_range_weights(inverse_depth: Float32Array) -> Float32Array:
    """Return inverse depth cubed. It falls again towards the minimum range, where the LiDAR is centimetres off."""
    peak = np.float32(1 / _MOST_ACCURATE_RANGE_M)
    return np.asarray((np.minimum(inverse_depth, peak * peak / np.maximum(inverse_depth, peak)) + 1e-2) ** 3)
