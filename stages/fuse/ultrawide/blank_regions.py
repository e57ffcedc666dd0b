"""Extend fitted planes over textureless image regions, in which stereo finds no match."""

from collections.abc import Sequence
from dataclasses import replace

import cv2
import numpy as np

from splatlabel.common.array_types import BoolArray, Float32Array, Float64Array, UInt8Array
from splatlabel.common.geometry.camera import Camera
from splatlabel.common.image.ops import compute_inverse_depth, dilate_mask
from splatlabel.stages.fuse.plane_fitting import Plane

_MIN_PLANE_VERTICES = 2000  # a square whose side is a quarter of the scan's median depth
_MAX_GRAVITY_ALIGNMENT_ANGLE = np.radians(2)
_BLUR_SIGMA_PX = 1.5
_MAX_GRADIENT = 1.2  # levels per pixel, in any colour channel
_MIN_MEASURED_PIXELS = 1000
_MIN_MEASURED_FRACTION = 0.2  # of a region, which bounds the extrapolation
_MIN_INLIER_FRACTION = 0.9
_INLIER_TOLERANCE = 0.02  # relative to the depth


def select_large_planes(planes: Sequence[Plane], world_up: Float64Array) -> list[Plane]:
    """Return the large `planes`. Those that are nearly vertical or horizontal become exactly so.

    Extrapolation amplifies the tilt that the LiDAR's noise gives a plane, and the phone measures gravity precisely.
    """
    return [
        _align_with_gravity(plane, world_up) for plane in planes if len(plane.vertex_indices) >= _MIN_PLANE_VERTICES
    ]


def _align_with_gravity(plane: Plane, world_up: Float64Array) -> Plane:
    vertical_part = (plane.normal @ world_up) * world_up
    for normal in (vertical_part, plane.normal - vertical_part):
        if (length := np.linalg.norm(normal)) > np.cos(_MAX_GRAVITY_ALIGNMENT_ANGLE):
            return replace(plane, axes=np.r_[plane.tangents, [normal / length]])
    return plane


def extend_planes(
    camera: Camera, rgb: UInt8Array, known_depth_m: Float32Array, planes: Sequence[Plane]
) -> Float32Array:
    """Return the depth of each region without image edges whose `known_depth_m` lies on one of `planes`, else 0."""
    is_smooth = ~_find_image_edges(rgb)
    regions = np.asarray(cv2.connectedComponents(is_smooth.view(np.uint8), connectivity=4)[1], np.int32)
    areas = np.bincount(regions.ravel())
    measured_areas = np.bincount(regions[known_depth_m > 0], minlength=len(areas))
    is_eligible = (measured_areas >= np.maximum(_MIN_MEASURED_PIXELS, _MIN_MEASURED_FRACTION * areas)) & (
        measured_areas < areas
    )
    depth_m = np.zeros_like(known_depth_m)
    inverse_depth_planes = _convert_to_image_planes(camera, planes)
    if len(inverse_depth_planes) == 0:
        return depth_m
    for region in np.flatnonzero(is_eligible[1:]) + 1:  # label 0 is the edges
        rows, columns = np.nonzero(regions == region)
        inverse_depths = (inverse_depth_planes @ np.array([columns, rows, np.ones(len(rows))])).astype(np.float32)
        residuals = abs(inverse_depths * known_depth_m[rows, columns] - 1).clip(max=_INLIER_TOLERANCE)
        best = residuals.sum(1).argmin()
        if (residuals[best] < _INLIER_TOLERANCE).sum() >= _MIN_INLIER_FRACTION * measured_areas[region]:
            depth_m[rows, columns] = compute_inverse_depth(inverse_depths[best, None])[0]
    return depth_m


def _find_image_edges(rgb: UInt8Array) -> BoolArray:
    blurred = cv2.GaussianBlur(rgb.astype(np.float32), (0, 0), _BLUR_SIGMA_PX)
    gradients = cv2.magnitude(*(cv2.Sobel(blurred, -1, *order, scale=1 / 8) for order in ((1, 0), (0, 1))))
    return dilate_mask(np.maximum.reduce(cv2.split(gradients)) > _MAX_GRADIENT, 1)


def _convert_to_image_planes(camera: Camera, planes: Sequence[Plane]) -> Float64Array:
    """Return (N, 3) rows that map (x, y, 1) to inverse depth, for those of `planes` that face `camera`."""
    ray_from_pixel = camera.world_from_camera[:3, :3] @ np.linalg.inv(camera.pinhole.to_matrix())
    offsets_m = [plane.normal @ (plane.origin_m - camera.position) for plane in planes]
    rows = [
        plane.normal @ ray_from_pixel / offset_m
        for plane, offset_m in zip(planes, offsets_m, strict=True)
        if offset_m < 0
    ]
    return np.reshape(rows, (-1, 3))
