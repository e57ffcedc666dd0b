"""Reprojecting depth between cameras, and the residuals that measure how well two depth frames agree."""

from collections.abc import Sequence

import numpy as np

from splatlabel.common.array_types import Float32Array, Float64Array
from splatlabel.common.geometry.camera import Camera, Pinhole
from splatlabel.common.image.ops import get_image_size, sample_nearest
from splatlabel.common.scan.lidar import Lidar

type DepthFrame = tuple[Float32Array, Pinhole]
"""(H, W) z-depth in metres, and the intrinsics of its field of view at any resolution."""

_SAMPLES_PER_LONG_SIDE = 32
_MIN_OVERLAP_FRACTION = 0.2
_MIN_OVERLAP_POINT_COUNT = 20
_MIN_HIGH_CONFIDENCE_FRACTION = 0.1
_BACKWARD_WARP_ITERATIONS = 3


def select_confident_depth(lidar: Lidar) -> Float32Array:
    """Return the high-confidence depth in metres, or all of the depth if too few pixels have high confidence."""
    confident_depth_m = lidar.high_confidence_depth_m
    is_sufficient = np.count_nonzero(confident_depth_m) > _MIN_HIGH_CONFIDENCE_FRACTION * confident_depth_m.size
    return confident_depth_m if is_sufficient else lidar.depth_m


class DepthFramePairs:
    """Pairs of equally sized depth frames. Poses are passed to each method, so that many hypotheses can be tested."""

    def __init__(self, first_frames: Sequence[DepthFrame], second_frames: Sequence[DepthFrame]) -> None:
        width, height = get_image_size(first_frames[0][0])
        stride = max(1, max(width, height) // _SAMPLES_PER_LONG_SIDE)
        sample_grid = np.mgrid[stride // 2 : height : stride, stride // 2 : width : stride]
        self._rows, self._columns = sample_grid.reshape(2, -1)
        self.sampled_depth_m = np.array([depth_m[self._rows, self._columns] for depth_m, _ in first_frames], np.float64)
        """(pairs, points) depth of the first frames on the sample grid."""
        self._second_depths_m = np.array([depth_m for depth_m, _ in second_frames])
        self._first_intrinsics = _stack_intrinsics(first_frames, width, height)
        self._second_intrinsics = _stack_intrinsics(second_frames, width, height)

    def compute_median_errors(
        self, world_from_first: Float64Array, world_from_second: Float64Array, *, focal_scale: float = 1.0
    ) -> Float64Array:
        """Return each pair's median absolute residual, or NaN where its frames overlap too little."""
        residuals = self.compute_residuals(world_from_first, world_from_second, focal_scale=focal_scale)
        overlap_counts = np.isfinite(residuals).sum(1)
        valid_counts = (self.sampled_depth_m > 0).sum(1)
        has_overlap = overlap_counts >= np.maximum(_MIN_OVERLAP_POINT_COUNT, _MIN_OVERLAP_FRACTION * valid_counts)
        sorted_errors = np.sort(abs(residuals), axis=1)  # NaN sorts last
        return np.where(has_overlap, sorted_errors[np.arange(len(overlap_counts)), overlap_counts // 2], np.nan)

    def compute_residuals(
        self, world_from_first: Float64Array, world_from_second: Float64Array, *, focal_scale: float = 1.0
    ) -> Float64Array:
        """Return (pairs, points) relative depth residuals of the first frames' points in the second frames.

        A residual is positive behind the second frame's surface, and NaN where that frame has no depth. The poses
        are (pairs, 4, 4), and `focal_scale` multiplies every focal length.
        """
        second_from_first = np.linalg.inv(world_from_second) @ world_from_first
        points_first = self._unproject_samples(focal_scale)
        x, y, z = np.moveaxis(second_from_first[:, :3, :3] @ points_first + second_from_first[:, :3, 3:], 1, 0)
        is_in_front = (z > 0) & (self.sampled_depth_m > 0)
        z = np.maximum(z, 1e-9)
        fx, fy, cx, cy = self._second_intrinsics
        columns = np.rint(focal_scale * fx * x / z + cx)
        rows = np.rint(focal_scale * fy * y / z + cy)
        pair_count, height, width = self._second_depths_m.shape
        is_visible = is_in_front & (columns >= 0) & (columns < width) & (rows >= 0) & (rows < height)
        row_indices, column_indices = (np.where(is_visible, values, 0).astype(np.int64) for values in (rows, columns))
        observed_m = self._second_depths_m[np.arange(pair_count)[:, None], row_indices, column_indices] * is_visible
        return np.where(observed_m > 0, z / np.maximum(observed_m, 1e-9) - 1, np.nan)

    def _unproject_samples(self, focal_scale: float) -> Float64Array:
        """Return the (pairs, 3, points) sampled points, in the camera frame of each first frame."""
        fx, fy, cx, cy = self._first_intrinsics
        z_m = self.sampled_depth_m
        x_m = (self._columns - cx) / (focal_scale * fx) * z_m
        y_m = (self._rows - cy) / (focal_scale * fy) * z_m
        return np.stack([x_m, y_m, z_m], 1)


def _stack_intrinsics(frames: Sequence[DepthFrame], width: int, height: int) -> Float64Array:
    """Return fx, fy, cx and cy at this resolution, with shape (4, frames, 1)."""
    pinholes = (pinhole.scale_to_size(width, height) for _, pinhole in frames)
    return np.array([(pinhole.fx, pinhole.fy, pinhole.cx, pinhole.cy) for pinhole in pinholes]).T[..., None]


def reproject_depth(depth_m: Float32Array, source: Camera, target: Camera) -> Float32Array:
    """Return `depth_m` of `source` as the z-depth of the nearby camera `target`.

    It iterates a backward warp, because a forward warp would leave gaps between pixels.
    """
    _, _, target_z_m = target.project_points(source.unproject_depth(depth_m))
    target_z_m = np.where(depth_m > 0, target_z_m, np.float32(0))
    initial_depth_m = np.float32(depth_m.max(initial=1))
    warped_depth_m = np.zeros(target.pinhole.size[::-1], np.float32)
    for _ in range(_BACKWARD_WARP_ITERATIONS):
        points_world = target.unproject_depth(np.where(warped_depth_m > 0, warped_depth_m, initial_depth_m))
        columns, rows, _ = source.project_points(points_world)
        warped_depth_m = sample_nearest(target_z_m, columns, rows)
    return warped_depth_m
