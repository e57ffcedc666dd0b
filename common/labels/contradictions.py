"""Find the pixels at which a frame's own measurements contradict the splat."""

import cv2
import numpy as np

from splatlabel.common.array_types import BoolArray, Float32Array, UInt8Array
from splatlabel.common.image.ops import compute_local_depth_range, dilate_mask, erode_mask, get_image_size
from splatlabel.common.image.resize import resize_colour, resize_nearest
from splatlabel.common.scan.lidar import BLUR_RADIUS, Lidar, compute_tolerance_m
from splatlabel.common.splat.label_renderer import RenderedLabels

_LOW_CONFIDENCE_TOLERANCE_FACTOR = 8
_MAX_ATTENUATION = 2.0
# In LiDAR pixels.
_MAX_GAP_RADIUS = 12
_COLOUR_WINDOW = (5, 5)
_MAX_COLOUR_DISTANCE = 40  # a sum over the three channels


def find_contradictions(splat_depth_m: Float32Array, lidar: Lidar) -> BoolArray:
    """Return the pixels of `splat_depth_m` that are not a sharpened `lidar`.

    Either the splat has a surface outside the LiDAR's local range, such as the ghost of an object that has moved, or it
    lacks a surface that the LiDAR measured.
    """
    size = get_image_size(splat_depth_m)
    is_measured = dilate_mask(lidar.measured_mask, BLUR_RADIUS)
    tolerance_m = compute_tolerance_m(lidar.depth_m) * np.where(is_measured, 1, _LOW_CONFIDENCE_TOLERANCE_FACTOR)
    tolerance_m = np.where(erode_mask(lidar.depth_m > 0, BLUR_RADIUS), tolerance_m, np.inf).astype(np.float32)
    lidar_min_m, lidar_max_m = compute_local_depth_range(lidar.depth_m, BLUR_RADIUS)
    lidar_min_m = np.fmin(lidar_min_m, lidar.depth_m)
    # The LiDAR's blur attenuates a thin structure or a narrow gap, so the true range exceeds the measured one.
    margin_m = tolerance_m + _MAX_ATTENUATION * (lidar_max_m - lidar_min_m)
    lower_m, upper_m = lidar_min_m - margin_m, lidar_max_m + margin_m
    is_extra = (splat_depth_m < resize_nearest(lower_m, size)) | (splat_depth_m > resize_nearest(upper_m, size))

    coarse_m = resize_nearest(splat_depth_m, get_image_size(lidar.depth_m))
    splat_min_m, splat_max_m = compute_local_depth_range(coarse_m, BLUR_RADIUS)
    is_missing = (lidar.depth_m + tolerance_m < splat_min_m) | (lidar.depth_m - tolerance_m > splat_max_m)
    is_missing &= coarse_m > 0
    return (is_extra | resize_nearest(dilate_mask(is_missing, 1), size)) & (splat_depth_m > 0)


def find_bridged_pixels(splat: RenderedLabels, lidar: Lidar, rgb: UInt8Array) -> BoolArray:
    """Return the pixels of `splat` at which the phone interpolated the LiDAR across a gap, such as under an armrest.

    Its depth there lies between the splat's and a nearby foreground's, and the photograph `rgb` shows the splat.
    """
    size = get_image_size(lidar.depth_m)
    depth_m = resize_nearest(splat.depth_m, size)
    foreground_m, _ = compute_local_depth_range(depth_m, _MAX_GAP_RADIUS)
    is_between = (foreground_m + compute_tolerance_m(lidar.depth_m) < lidar.depth_m) & (lidar.depth_m < depth_m)
    rendered, photographed = (
        cv2.blur(resize_colour(x, size), _COLOUR_WINDOW) for x in (splat.match_exposure(rgb), rgb)
    )
    has_same_colour = cv2.transform(cv2.absdiff(rendered, photographed), np.ones((1, 3))) < _MAX_COLOUR_DISTANCE
    return resize_nearest(is_between & has_same_colour, get_image_size(splat.depth_m))
