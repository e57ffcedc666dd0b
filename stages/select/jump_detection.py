"""Detection of discontinuities in the tracker's poses, and point-to-plane ICP to measure the true motion.

A motion has shape (2, 3): a translation in metres and a rotation vector in radians, both in world axes.
"""

from collections.abc import Callable, Sequence

import numpy as np
from scipy.ndimage import median_filter
from scipy.spatial.transform import Rotation

from splatlabel.common.array_types import BoolArray, Float32Array, Float64Array, Int64Array
from splatlabel.common.concurrency import parallel_map
from splatlabel.common.geometry.camera import Camera
from splatlabel.common.geometry.reprojection import DepthFramePairs
from splatlabel.common.geometry.trajectory import make_se3_matrix
from splatlabel.common.image.ops import compute_normals_from_depth, get_image_size
from splatlabel.common.image.resize import resize_nearest

_MIN_DISCONTINUITY = np.array([0.04, 0.05])  # m, rad
_MAX_HANDHELD_ACCELERATION = np.array([5.0, 30.0])  # m/s², rad/s²
_PLAUSIBLE_DISCONTINUITY_COUNT = 2
_PLAUSIBLE_DISCONTINUITY_FRACTION = 0.25
_PAIRS_PER_BATCH = 64
_MIN_OVERLAP_FRACTION = 0.05
_ICP_IMAGE_SIZE = 64
_ICP_ROBUST_SCALES = (0.16, 0.08, 0.08, 0.04, 0.04, 0.02, 0.02, 0.01, 0.01, 0.005, 0.005, 0.005)
"""By iteration, as fractions of the depth."""
_ICP_DAMPING = 0.01  # keeps the initial pose in unconstrained directions, such as along a featureless wall


class DepthSequence:
    """A scan's LiDAR frames by index. A frame is decoded only when it is compared."""

    def __init__(self, cameras: Sequence[Camera], read_depth_m: Callable[[int], Float32Array]) -> None:
        self.cameras = cameras
        self._read_depth_m = read_depth_m

    def compute_reprojection_errors(
        self, first_indices: Int64Array, second_indices: Int64Array, poses: Float64Array
    ) -> Float64Array:
        """Return each pair's median relative depth error under `poses`, (N, 4, 4), which covers the whole sequence."""
        return self._score_pairs(first_indices, second_indices, poses, DepthFramePairs.compute_median_errors)

    def compute_outlier_fractions(
        self, first_indices: Int64Array, second_indices: Int64Array, poses: Float64Array, tolerance: float
    ) -> Float64Array:
        """Return the fraction of each pair's shared points whose relative depth error exceeds `tolerance`.

        Unlike the median error, it shows a jump along a floor that fills most of the view. It is 1 without overlap.
        """

        def compute_fractions(pairs: DepthFramePairs, first: Float64Array, second: Float64Array) -> Float64Array:
            residuals = pairs.compute_residuals(first, second)
            min_count = _MIN_OVERLAP_FRACTION * residuals.shape[1]
            return np.asarray(1 - (abs(residuals) <= tolerance).sum(1) / np.isfinite(residuals).sum(1).clip(min_count))

        return self._score_pairs(first_indices, second_indices, poses, compute_fractions)

    def compute_conflict_fractions(
        self, first_indices: Int64Array, second_indices: Int64Array, poses: Float64Array, tolerance: float
    ) -> Float64Array:
        """Return the fraction of free-space violations, in both directions, of each pair that overlaps.

        Points more than the relative `tolerance` behind the other frame's surface may be occluded, and are ignored.
        """
        sources, targets = np.r_[first_indices, second_indices], np.r_[second_indices, first_indices]
        directed_residuals = self._load_pairs(sources, targets).compute_residuals(poses[sources], poses[targets])
        residuals = np.hstack(np.split(directed_residuals, 2))
        violation_counts = (residuals < -tolerance).sum(1)
        visible_counts = (residuals < tolerance).sum(1)
        has_overlap = visible_counts > _MIN_OVERLAP_FRACTION * residuals.shape[1]
        return np.asarray((violation_counts / np.maximum(visible_counts, 1))[has_overlap])

    def register_frames(self, target_index: int, source_index: int, target_from_source: Float64Array) -> Float64Array:
        """Return `target_from_source`, (4, 4), refined by point-to-plane ICP with projective data association."""
        size = self.cameras[target_index].pinhole.scale_to_long_side(_ICP_IMAGE_SIZE).size
        target_camera = Camera(self.cameras[target_index].pinhole.scale_to_size(*size), np.eye(4))
        target_depth_m = resize_nearest(self._read_depth_m(target_index), size)
        source_pinhole = self.cameras[source_index].pinhole.scale_to_size(*size)
        source_depth_m = resize_nearest(self._read_depth_m(source_index), size)
        for robust_scale in _ICP_ROBUST_SCALES:
            points_m = Camera(source_pinhole, target_from_source).unproject_depth(source_depth_m)[source_depth_m > 0]
            update = _compute_icp_update(target_camera, target_depth_m, points_m, robust_scale)
            target_from_source = update @ target_from_source
        return target_from_source

    def _score_pairs(
        self,
        first_indices: Int64Array,
        second_indices: Int64Array,
        poses: Float64Array,
        compute_scores: Callable[[DepthFramePairs, Float64Array, Float64Array], Float64Array],
    ) -> Float64Array:
        def score_batch(start: int) -> Float64Array:
            batch = slice(start, start + _PAIRS_PER_BATCH)
            first, second = first_indices[batch], second_indices[batch]
            return compute_scores(self._load_pairs(first, second), poses[first], poses[second])

        batch_starts = range(0, len(first_indices), _PAIRS_PER_BATCH)
        return np.concatenate([np.zeros(0), *parallel_map(score_batch, batch_starts)])

    def _load_pairs(self, first_indices: Int64Array, second_indices: Int64Array) -> DepthFramePairs:
        indices = {*first_indices.tolist(), *second_indices.tolist()}
        views = {index: (self._read_depth_m(index), self.cameras[index].pinhole) for index in indices}
        return DepthFramePairs([views[index] for index in first_indices], [views[index] for index in second_indices])


def _compute_icp_update(
    camera: Camera, target_depth_m: Float32Array, source_points_m: Float32Array, robust_scale: float
) -> Float64Array:
    """Return one damped Gauss-Newton step, (4, 4), on the point-to-plane distances, with Geman-McClure weights."""
    width, height = get_image_size(target_depth_m)
    columns, rows = np.rint(camera.project_points(source_points_m)[:2]).astype(np.int64)
    in_image = (columns >= 0) & (columns < width) & (rows >= 0) & (rows < height)
    if not in_image.any():
        return np.eye(4)
    points_m = source_points_m[in_image].astype(np.float64)
    pixels = rows[in_image], columns[in_image]
    normals = compute_normals_from_depth(target_depth_m, camera.pinhole.compute_rays())[pixels]
    residuals_m = ((points_m - camera.unproject_depth(target_depth_m)[pixels]) * normals).sum(1)
    weights = 1 / (1 + np.square(residuals_m / (robust_scale * points_m[:, 2]))) ** 2
    jacobian = np.c_[np.cross(points_m, normals), normals]
    hessian = (jacobian.T * weights) @ jacobian + _ICP_DAMPING * (weights.sum() + 1) * np.eye(6)
    rotation_vector, translation_m = np.split(-np.linalg.solve(hessian, jacobian.T @ (weights * residuals_m)), 2)
    return make_se3_matrix(Rotation.from_rotvec(rotation_vector), translation_m)


def compute_relative_motions(start_poses: Float64Array, end_poses: Float64Array) -> Float64Array:
    """Return the motions, (N, 2, 3), from `start_poses` to `end_poses`, both (N, 4, 4)."""
    rotations = Rotation.from_matrix(end_poses[:, :3, :3] @ start_poses[:, :3, :3].transpose(0, 2, 1))
    return np.stack([end_poses[:, :3, 3] - start_poses[:, :3, 3], rotations.as_rotvec()], axis=1)


def is_discontinuity(motion_residuals: Float64Array, intervals_s: Float64Array) -> BoolArray:
    """Return which `motion_residuals`, (N, 2, 3), exceed what handheld acceleration explains in `intervals_s`."""
    limits = _MIN_DISCONTINUITY + _MAX_HANDHELD_ACCELERATION * np.square(intervals_s)[:, None] / 2
    exceeds_limit = (np.linalg.norm(motion_residuals, axis=2) > limits).any(1)
    # No tracker jumps continually. More detections mean compressed timestamps, or a camera that was not handheld.
    max_count = max(_PLAUSIBLE_DISCONTINUITY_COUNT, _PLAUSIBLE_DISCONTINUITY_FRACTION * len(exceeds_limit))
    return np.asarray(exceeds_limit & (exceeds_limit.sum() <= max_count))


def detect_discontinuities(times_ns: Int64Array, poses: Float64Array) -> tuple[BoolArray, Float64Array]:
    """Return whether each transition between `poses` is a discontinuity, (N - 1,), and its predicted motion.

    The prediction assumes the median velocity of the five nearest transitions.
    """
    intervals_s = np.diff(times_ns) * 1e-9
    motions = compute_relative_motions(poses[:-1], poses[1:])
    velocities = median_filter(motions / intervals_s[:, None, None], (5, 1, 1), mode="mirror")
    predicted_motions = velocities * intervals_s[:, None, None]
    return is_discontinuity(motions - predicted_motions, intervals_s), predicted_motions
