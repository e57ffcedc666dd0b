"""Pose interpolation, and matching of timestamps between streams."""

from dataclasses import dataclass

import numpy as np
from scipy.spatial.transform import Rotation

from splatlabel.common.array_types import BoolArray, Float64Array, Int64Array

SAME_FRAME_TOLERANCE_NS = 5_000_000
"""Depth timestamps have millisecond precision and lie within 2 ms of their video frame; frames are 16 ms apart."""
_MAX_INTERPOLATION_GAP_NS = 250_000_000
_MAX_SPEED_M_S = 6.0


def find_nearest_timestamps(sorted_times_ns: Int64Array, query_times_ns: Int64Array, tolerance_ns: int) -> Int64Array:
    """Return the index in `sorted_times_ns` nearest to each query time, or -1 if none is within `tolerance_ns`."""
    if len(sorted_times_ns) == 0:
        return np.full(len(query_times_ns), -1)
    previous_indices, next_indices = _find_bracketing_indices(sorted_times_ns, query_times_ns)
    previous_offsets_ns = abs(sorted_times_ns[previous_indices] - query_times_ns)
    next_offsets_ns = abs(sorted_times_ns[next_indices] - query_times_ns)
    indices = np.where(previous_offsets_ns <= next_offsets_ns, previous_indices, next_indices)
    return np.where(np.minimum(previous_offsets_ns, next_offsets_ns) <= tolerance_ns, indices, -1)


def _find_bracketing_indices(sorted_times_ns: Int64Array, query_times_ns: Int64Array) -> tuple[Int64Array, Int64Array]:
    """Return the indices before and after each query time, clamped to the valid range."""
    next_indices = np.searchsorted(sorted_times_ns, query_times_ns).clip(0, len(sorted_times_ns) - 1)
    return (next_indices - 1).clip(0), next_indices


def make_se3_matrix(rotation: Rotation, translation: Float64Array) -> Float64Array:
    """Return (..., 4, 4) rigid transforms from `rotation` and a (..., 3) `translation`."""
    transform = np.zeros((*translation.shape[:-1], 4, 4))
    transform[..., :3, :3] = rotation.as_matrix()
    transform[..., :3, 3] = translation
    transform[..., 3, 3] = 1
    return transform


@dataclass(frozen=True, eq=False)
class Trajectory:
    times_ns: Int64Array
    """(N,), strictly increasing."""
    world_from_rig: Float64Array
    """(N, 4, 4), in metres."""

    def interpolate_poses(self, times_ns: Int64Array) -> tuple[Float64Array, BoolArray]:
        """Return (M, 4, 4) world-from-rig poses at `times_ns` (slerp and linear translation), and a validity mask.

        A pose is invalid inside a time gap or a position discontinuity, and beyond either end of the trajectory.
        """
        previous_indices, next_indices = _find_bracketing_indices(self.times_ns, times_ns)
        interval_ns = np.maximum(self.times_ns[next_indices] - self.times_ns[previous_indices], 1)
        fraction = (times_ns - self.times_ns[previous_indices]) / interval_ns
        start_poses = self.world_from_rig[previous_indices]
        end_poses = self.world_from_rig[next_indices]
        displacement_m = end_poses[:, :3, 3] - start_poses[:, :3, 3]
        has_plausible_speed = np.linalg.norm(displacement_m, axis=1) <= _MAX_SPEED_M_S * interval_ns * 1e-9
        is_continuous = (interval_ns <= _MAX_INTERPOLATION_GAP_NS) & has_plausible_speed
        is_at_sample = find_nearest_timestamps(self.times_ns, times_ns, SAME_FRAME_TOLERANCE_NS) >= 0
        is_valid = (is_continuous & (fraction >= 0) & (fraction <= 1)) | is_at_sample
        weight = np.where(is_continuous, fraction, fraction.round()).clip(0, 1)[:, None]
        start_rotations = Rotation.from_matrix(start_poses[:, :3, :3])
        relative_rotvecs = (start_rotations.inv() * Rotation.from_matrix(end_poses[:, :3, :3])).as_rotvec()
        rotations = start_rotations * Rotation.from_rotvec(relative_rotvecs * weight)
        return make_se3_matrix(rotations, start_poses[:, :3, 3] + displacement_m * weight), is_valid
