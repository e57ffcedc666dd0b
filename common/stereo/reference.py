"""The reference view of multi-view stereo: a frame's photograph and what is already known about its depth."""

from dataclasses import dataclass

import cv2
import numpy as np

from splatlabel.common.array_types import BoolArray, Float32Array, UInt8Array
from splatlabel.common.geometry.camera import Camera
from splatlabel.common.image.ops import (
    compute_inverse_depth,
    compute_relative_laplacian,
    convert_to_guide_colours,
    dilate_image,
    get_image_size,
)
from splatlabel.common.image.resize import resize_colour, resize_depth, resize_nearest
from splatlabel.common.scan.image_warp import ImageWarp
from splatlabel.common.scan.lidar import Lidar

MATCHING_SIZE = 504
"""The long side at which views are matched. Edge refinement restores the finer edges, at a fraction of the cost."""
_MAX_SURFACE_LAPLACIAN = 0.004
_CURVATURE_RADIUS = 4
_BLUR_SIGMA = 0.6  # in the photograph's pixels


@dataclass(frozen=True, kw_only=True, eq=False)
class DepthPrior:
    """All images but `lidar` have the same size."""

    rgb: UInt8Array
    depth_m: Float32Array
    """0 where there is none."""
    relative_error: Float32Array
    lidar: Lidar
    moving_mask: BoolArray
    """Pixels that other views cannot match."""
    fixed_mask: BoolArray
    """Pixels whose depth must not change, such as a mirror's."""


@dataclass(frozen=True, kw_only=True, eq=False)
class ReferenceView:
    """A `DepthPrior` at the matching size."""

    camera: Camera
    columns: Float32Array
    """Each pixel's column in `camera`. With `rows`, it accounts for a rolling shutter."""
    rows: Float32Array
    rgba: UInt8Array
    """The fourth channel pads each pixel to 32 bits."""
    guide: UInt8Array
    inverse_depth: Float32Array
    relative_error: Float32Array
    is_smooth: BoolArray
    curvature: Float32Array
    """The largest relative departure from a plane nearby. A step that the LiDAR blurred to a ramp has one."""
    lidar: Lidar
    is_moving: BoolArray
    is_fixed: BoolArray

    @property
    def size(self) -> tuple[int, int]:
        return self.camera.pinhole.size

    @property
    def is_matchable(self) -> BoolArray:
        return ~(self.is_moving | self.is_fixed)


def create_reference_view(prior: DepthPrior, camera: Camera, warp: ImageWarp | None) -> ReferenceView:
    """Return `prior` at the matching size. `warp` maps its pixels to those of `camera`, and None is the identity."""
    camera = camera.scale_to_long_side(min(MATCHING_SIZE, max(get_image_size(prior.depth_m))))
    width, height = size = camera.pinhole.size
    rows, columns = warp.compute_map(size)[::-1] if warp else np.indices((height, width), np.float32)
    depth_m = resize_depth(prior.depth_m, size)
    blurred_rgb = np.asarray(cv2.GaussianBlur(prior.rgb, (3, 3), _BLUR_SIGMA), np.uint8)
    return ReferenceView(
        camera=camera,
        columns=columns,
        rows=rows,
        rgba=np.asarray(cv2.cvtColor(resize_colour(blurred_rgb, size), cv2.COLOR_RGB2RGBA), np.uint8),
        guide=convert_to_guide_colours(resize_colour(prior.rgb, size)),
        inverse_depth=compute_inverse_depth(depth_m),
        relative_error=np.asarray(cv2.blur(resize_nearest(prior.relative_error, size), (5, 5)), np.float32),
        is_smooth=(compute_relative_laplacian(depth_m) <= _MAX_SURFACE_LAPLACIAN) & (depth_m > 0),
        curvature=_compute_curvature(depth_m),
        lidar=prior.lidar,
        is_moving=resize_nearest(prior.moving_mask, size),
        is_fixed=resize_nearest(prior.fixed_mask, size) | (depth_m == 0),
    )


def _compute_curvature(depth_m: Float32Array) -> Float32Array:
    inverse_depth = compute_inverse_depth(depth_m)
    mean_inverse_depth = cv2.blur(inverse_depth, (2 * _CURVATURE_RADIUS + 1,) * 2)
    departures = np.asarray(abs(mean_inverse_depth * depth_m - 1), np.float32)
    # The window is asymmetric at the image border, where any slope would count.
    interior = departures[_CURVATURE_RADIUS:-_CURVATURE_RADIUS, _CURVATURE_RADIUS:-_CURVATURE_RADIUS]
    return dilate_image(np.pad(interior, _CURVATURE_RADIUS), _CURVATURE_RADIUS // 2)
