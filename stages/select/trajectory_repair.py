"""Repair of a trajectory whose tracker jumped or lost tracking.

1. Detect jumps: pose discontinuities, and consecutive LiDAR frames that disagree because of their poses. A person or
   a hand also makes them disagree, but no change of pose explains that.
2. Drop glitches: sections of at most two frames between jumps.
3. Register the two sides of each remaining jump by ICP, and correct all later poses.
4. Drop the sections that ICP cannot register and that violate the free space of the others.

A transition is the step from one frame of a sequence to the next. Reprojection errors are fractions of the depth.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from scipy.ndimage import binary_dilation, maximum_filter
from scipy.spatial import KDTree
from scipy.spatial.transform import Rotation

from splatlabel.common.array_types import BoolArray, Float64Array, Int64Array
from splatlabel.common.concurrency import sample_evenly
from splatlabel.common.geometry.camera import Camera
from splatlabel.common.geometry.trajectory import (
    SAME_FRAME_TOLERANCE_NS,
    Trajectory,
    find_nearest_timestamps,
    make_se3_matrix,
)
from splatlabel.stages.select.jump_detection import (
    DepthSequence,
    compute_relative_motions,
    detect_discontinuities,
    is_discontinuity,
)

# Each of these three thresholds is the larger of a constant and a multiple of the scan's median.
_JUMP_ERROR = 0.03
_JUMP_ERROR_MEDIAN_FACTOR = 5.0
_REGISTERED_ERROR = 0.005
_REGISTERED_ERROR_MEDIAN_FACTOR = 2.0
_GAP_NS = 350_000_000
_GAP_MEDIAN_FACTOR = 4.0

# Fractions of the points that two consecutive frames share.
_MIN_OUTLIER_EXCESS = 0.1  # of a jump over the transitions beside it
_MIN_EXPLAINED_EXCESS = 0.7  # the part of that excess which registration must remove
_MAX_MOVING_FRACTION = 0.85

_MAX_GLITCH_FRAMES = 2
_INTERPOLATION_RADIUS_S = 0.05  # half the interval of the LiDAR frames
_QUERY_FRAME_COUNT = 12
_NEIGHBOUR_COUNT = 3
_METRES_PER_RADIAN = 2.0  # weight of the viewing direction in the distance between two cameras
_MAX_CONFLICT_FRACTION = 0.12  # of the points that both frames see


class TrajectoryRepair:
    """Pose corrections, estimated from the LiDAR frames at 10 Hz. Other frames take those of their neighbours."""

    def __init__(self, times_ns: Int64Array, depths: DepthSequence) -> None:
        frame_count = len(times_ns)
        self._times_ns = times_ns
        self._depths = depths
        self._tracked_poses = np.array([camera.world_from_camera for camera in depths.cameras]).reshape(-1, 4, 4)
        self._corrections = np.tile(np.eye(4), (frame_count, 1, 1))
        """Each frame's transform from the tracker's world to the repaired world."""
        self._is_valid = np.ones(frame_count, np.bool_)
        self._is_next_to_jump = np.zeros(frame_count, np.bool_)
        self._section_ids = np.zeros(frame_count, np.int64)
        self._median_error = 0.0
        self.jump_count = 0
        self.repaired_jump_count = 0
        if frame_count > _MAX_GLITCH_FRAMES:
            self._repair_trajectory()

    @property
    def dropped_pose_count(self) -> int:
        """The number of LiDAR frames that were dropped."""
        return int((~self._is_valid).sum())

    @property
    def _jump_error_threshold(self) -> float:
        return max(_JUMP_ERROR, _JUMP_ERROR_MEDIAN_FACTOR * self._median_error)

    def correct_cameras(self, times_ns: Int64Array, cameras: Sequence[Camera | None]) -> list[Camera | None]:
        """Return `cameras`, of any stream of the rig, in the repaired world. An unreliable one becomes None."""
        if len(self._times_ns) <= _MAX_GLITCH_FRAMES:
            return list(cameras)
        simultaneous = find_nearest_timestamps(self._times_ns, times_ns, SAME_FRAME_TOLERANCE_NS)
        insertion_indices = np.searchsorted(self._times_ns, times_ns)
        previous, following = (
            np.where(simultaneous >= 0, simultaneous, indices.clip(0, len(self._times_ns) - 1))
            for indices in (insertion_indices - 1, insertion_indices)
        )
        valid_mask = self._is_valid[previous] & self._is_valid[following]
        valid_mask &= self._section_ids[previous] == self._section_ids[following]
        valid_mask &= ~self._detect_pose_outliers(times_ns, cameras)
        return [
            replace(camera, world_from_camera=self._corrections[index] @ camera.world_from_camera)
            if camera and is_valid
            else None
            for camera, index, is_valid in zip(cameras, previous, valid_mask, strict=True)
        ]

    def _detect_pose_outliers(self, times_ns: Int64Array, cameras: Sequence[Camera | None]) -> BoolArray:
        """Return which `cameras` deviate from the interpolated trajectory: a glitch can fall between LiDAR frames."""
        expected_poses, is_interpolated = Trajectory(self._times_ns, self._tracked_poses).interpolate_poses(times_ns)
        poses = np.array([camera.world_from_camera if camera else np.eye(4) for camera in cameras]).reshape(-1, 4, 4)
        # The ultrawide's extrinsic offset is well below the discontinuity threshold.
        residuals = compute_relative_motions(expected_poses, poses)
        return is_interpolated & is_discontinuity(residuals, np.full(len(times_ns), _INTERPOLATION_RADIUS_S))

    def _repair_trajectory(self) -> None:
        indices = np.arange(len(self._times_ns))
        errors = self._depths.compute_reprojection_errors(indices[:-1], indices[1:], self._tracked_poses)
        if np.isfinite(errors).any():
            self._median_error = float(np.median(errors[np.isfinite(errors)]))
        is_jump = self._detect_jumps(indices, errors)
        self.jump_count = int(is_jump.sum())
        section_ids = np.r_[0, is_jump.cumsum()]
        is_stable = np.bincount(section_ids)[section_ids] > _MAX_GLITCH_FRAMES
        if is_stable.mean() < 0.5:  # too few frames to serve as a reference, so the scan is only flagged
            return
        self._is_valid = is_stable
        self._section_ids = section_ids
        self._is_next_to_jump = np.r_[is_jump, False] | np.r_[False, is_jump]

        # Measure again across each dropped glitch: the trajectory may be continuous without it.
        indices = indices[is_stable]
        errors = errors[indices[:-1]]
        across_glitch = np.flatnonzero(np.diff(indices) > 1)
        errors[across_glitch] = self._depths.compute_reprojection_errors(
            indices[across_glitch], indices[across_glitch + 1], self._tracked_poses
        )
        is_disconnected = self._repair_jumps(indices, errors)
        self._drop_conflicting_sections(np.split(indices, np.flatnonzero(is_disconnected) + 1))
        if self.repaired_jump_count:
            # The longest section defines the world frame.
            anchor_index = np.flatnonzero(section_ids == np.bincount(section_ids, self._is_valid).argmax())[0]
            self._corrections = np.linalg.inv(self._corrections[anchor_index]) @ self._corrections

    def _detect_jumps(self, indices: Int64Array, errors: Float64Array) -> BoolArray:
        """Return which transitions between `indices` are discontinuities, or have large reprojection `errors`."""
        poses = self._tracked_poses
        is_jump, predicted_motions = detect_discontinuities(self._times_ns[indices], poses[indices])
        is_suspect = ~is_jump & (self._compute_motion_errors(indices) > np.fmax(errors, _JUMP_ERROR) / 2)
        measured = np.flatnonzero(binary_dilation(is_suspect))
        outlier_fractions = np.zeros(len(errors))
        outlier_fractions[measured] = self._depths.compute_outlier_fractions(
            indices[measured], indices[measured + 1], poses, self._jump_error_threshold
        )
        is_jump |= is_suspect & (errors > self._jump_error_threshold) & (outlier_fractions > _MAX_MOVING_FRACTION)
        # A moving object spoils several transitions in a row. A jump spoils one, and registration repairs it.
        excesses = outlier_fractions - maximum_filter(outlier_fractions, footprint=[1, 0, 1], mode="constant")
        for transition in np.flatnonzero(is_suspect & ~is_jump & (excesses > _MIN_OUTLIER_EXCESS) & ~np.isnan(errors)):
            last_index, first_index = indices[transition : transition + 2].tolist()
            _, outlier_fraction = self._register_frames(last_index, first_index, predicted_motions[transition])
            reduction = outlier_fractions[transition] - outlier_fraction
            is_jump[transition] = reduction > max(_MIN_OUTLIER_EXCESS, _MIN_EXPLAINED_EXCESS * excesses[transition])
        return is_jump

    def _compute_motion_errors(self, indices: Int64Array) -> Float64Array:
        """Return roughly the reprojection error that each transition's departure from smooth motion could cause."""
        poses = self._tracked_poses[indices]
        _, predicted_motions = detect_discontinuities(self._times_ns[indices], poses)
        residuals = compute_relative_motions(poses[:-1], poses[1:]) - predicted_motions
        return np.asarray(np.linalg.norm(residuals, axis=2) @ (1 / _METRES_PER_RADIAN, 1))

    def _register_frames(
        self, last_index: int, first_index: int, predicted_motion: Float64Array
    ) -> tuple[Float64Array, float]:
        """Return the last-from-first transform across a jump, by ICP, and the outlier fraction that remains."""
        poses = self._tracked_poses.copy()
        last_pose = self._tracked_poses[last_index]
        translation_m, rotation_vector = predicted_motion
        predicted_rotation = Rotation.from_rotvec(rotation_vector) * Rotation.from_matrix(last_pose[:3, :3])
        results = []
        # Between keyframes the rotation is hard to predict, and the tracker's may be right in spite of the jump.
        for rotation in (predicted_rotation, Rotation.from_matrix(poses[first_index, :3, :3])):
            initial_pose = make_se3_matrix(rotation, last_pose[:3, 3] + translation_m)
            transform = self._depths.register_frames(last_index, first_index, np.linalg.inv(last_pose) @ initial_pose)
            poses[first_index] = last_pose @ transform
            (outlier_fraction,) = self._depths.compute_outlier_fractions(
                np.array([last_index]), np.array([first_index]), poses, self._jump_error_threshold
            )
            results.append((transform, float(outlier_fraction)))
        return results[results[1][1] < results[0][1] - _MIN_OUTLIER_EXCESS / 4]

    def _repair_jumps(self, indices: Int64Array, errors: Float64Array) -> BoolArray:
        """Repair the jumps between `indices`, and return the transitions that may still change the world frame."""
        intervals_ns = np.diff(self._times_ns[indices])
        is_gap = intervals_ns > max(_GAP_NS, _GAP_MEDIAN_FACTOR * np.median(intervals_ns))
        is_jump = self._detect_jumps(indices, errors)
        is_disconnected = is_gap | is_jump | (np.isnan(errors) & (self._compute_motion_errors(indices) > _JUMP_ERROR))
        is_discontinuous, predicted_motions = detect_discontinuities(
            self._times_ns[indices], self._tracked_poses[indices]
        )
        section_ends = np.r_[np.flatnonzero(is_gap | is_jump), len(indices)] + 1
        for transition in np.flatnonzero(is_jump & ~is_gap):
            start = transition + 1
            end = section_ends[section_ends > start][0]
            is_disconnected[transition] = not self._register_section(
                indices[:start], indices[start:end], predicted_motions[transition], is_discontinuous[transition]
            )
        return np.asarray(is_disconnected)

    def _register_section(
        self, earlier: Int64Array, section: Int64Array, predicted_motion: Float64Array, is_discontinuous: bool
    ) -> bool:
        """Register `section` to the `earlier` frames by ICP, correct all poses from it on, and return True.

        Return False, and change nothing, if ICP fails or if the jump was a loop closure.
        """
        last_index, first_index = int(earlier[-1]), int(section[0])
        poses = self._corrections @ self._tracked_poses
        last_from_first, _ = self._register_frames(last_index, first_index, predicted_motion)
        corrections = self._corrections.copy()
        corrections[first_index:] = (
            poses[last_index] @ last_from_first @ np.linalg.inv(self._tracked_poses[first_index])
        )
        new_poses = corrections @ self._tracked_poses
        (error,) = self._depths.compute_reprojection_errors(np.array([last_index]), np.array([first_index]), new_poses)
        if not error < max(_REGISTERED_ERROR, _REGISTERED_ERROR_MEDIAN_FACTOR * self._median_error):  # or is NaN
            return False
        old_conflict = self._compute_median_conflict(earlier, section, poses)
        new_conflict = self._compute_median_conflict(earlier, section, new_poses)
        if new_conflict > old_conflict + _MAX_CONFLICT_FRACTION / 3:
            return False
        # Depth does not constrain motion along a featureless wall, so there only a discontinuity shows a wrong pose.
        if not (is_discontinuous or new_conflict < old_conflict / 2):
            return False
        self._corrections = corrections
        self.repaired_jump_count += 1
        return True

    def _drop_conflicting_sections(self, sections: list[Int64Array]) -> None:
        """Accept the longest section and then, outwards from it, each that is consistent with those accepted."""
        longest_index = max(range(len(sections)), key=lambda index: len(sections[index]))
        accepted = sections[longest_index]
        poses = self._corrections @ self._tracked_poses
        for index in sorted(range(len(sections)), key=lambda index: abs(index - longest_index))[1:]:
            section = sections[index]
            conflict = self._compute_median_conflict(accepted, section, poses)
            # A section without overlap (NaN) is harmless, but is flagged because it may be in another world frame.
            if len(section) > _MAX_GLITCH_FRAMES and not conflict <= _MAX_CONFLICT_FRACTION:
                self.jump_count = max(self.jump_count, 1)
            if conflict > _MAX_CONFLICT_FRACTION:
                self._is_valid[section] = False
            else:
                accepted = np.r_[accepted, section]

    def _compute_median_conflict(self, references: Int64Array, queries: Int64Array, poses: Float64Array) -> float:
        """Return the median fraction of free-space violations between the nearest frames of two sets of indices.

        The result is NaN if too few of those frames overlap.
        """
        # The frames next to a jump may be its cause, as when a person walks through the view.
        references = references[~self._is_next_to_jump[references]]
        queries = queries[~self._is_next_to_jump[queries]]
        if len(references) < _NEIGHBOUR_COUNT or len(queries) == 0:
            return np.nan
        descriptors = np.c_[poses[:, :3, 3], _METRES_PER_RADIAN * poses[:, :3, 2]]  # position and viewing direction
        distances, neighbours = KDTree(descriptors[references]).query(descriptors[queries], _NEIGHBOUR_COUNT)
        nearest = np.argsort(distances[:, 0])[: 3 * _QUERY_FRAME_COUNT]
        sampled = np.array(sample_evenly(nearest.tolist(), _QUERY_FRAME_COUNT))
        conflicts = self._depths.compute_conflict_fractions(
            queries[sampled].repeat(_NEIGHBOUR_COUNT),
            references[neighbours[sampled]].ravel(),
            poses,
            self._jump_error_threshold,
        )
        return float(np.median(conflicts)) if len(conflicts) >= _NEIGHBOUR_COUNT else np.nan
