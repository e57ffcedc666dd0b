"""Rejecting a scan whose poses, depth and intrinsics are inconsistent, and diagnosing the likely cause.

Depth is reprojected between pairs of frames, first with the given calibration and then under each hypothesis of a
common export mistake. A hypothesis that substantially lowers the reprojection error is reported as the cause.
Moving objects differ from such a mistake in that the remaining points agree closely.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cache
from typing import NamedTuple

import numpy as np
from scipy.spatial.transform import Rotation

from splatlabel.common.array_types import BoolArray, Float64Array, Int64Array
from splatlabel.common.concurrency import sample_evenly
from splatlabel.common.errors import InputError
from splatlabel.common.geometry.camera import OPENGL_FROM_OPENCV, Camera
from splatlabel.common.geometry.reprojection import DepthFrame, DepthFramePairs, select_confident_depth
from splatlabel.common.geometry.trajectory import make_se3_matrix
from splatlabel.common.scan.lidar import Lidar

_ANCHOR_FRAME_COUNT = 20
_PAIR_INTERVALS_NS = (400_000_000, 1_500_000_000, 3_000_000_000)
_MIN_OVERLAPPING_PAIR_FRACTION = 0.2
_INLIER_PAIR_FRACTION = 0.8  # the worst pairs may span a tracking discontinuity

# Errors are relative to the depth.
_ERROR_TRUNCATION = 0.1
_MAX_ERROR = 0.04
_MIN_ERROR_REDUCTION = 0.002
_MAX_ERROR_RATIO = 0.7  # on valid real captures, no hypothesis lowers the error by more than 5%

_INLIER_TOLERANCE = 0.02
_MOTION_THRESHOLD = 0.08  # a larger residual may be due to a moving object
_MIN_STATIC_FRACTION = 0.2  # of a pair's overlap; an object may cover a different half of each frame
_MIN_INLIER_RATIO = 0.6  # of the points within `_MOTION_THRESHOLD`; wrong poses spread them evenly, which gives 0.25
_MAX_LOST_INLIER_FRACTION = 0.25
_MIN_VALID_FRACTION = 0.4  # sparser frames have too few corresponding points

_MAX_TOLERATED_SCALE = 1.32  # `fuse` measures and flags a smaller mismatch of depth and positions
_SCALE_REFINEMENT_FACTORS = 2 ** np.linspace(-1 / 7, 1 / 7, 41)  # steps of 0.5%
_UNIT_SNAP_TOLERANCE = 0.06  # the scales of the tracker and of the estimate are accurate to a few percent
_MIN_MEDIAN_DEPTH_M = 0.05
_MAX_MEDIAN_DEPTH_M = 30.0
_UNIT_SCALES = (1000, 100, 39.37, 10, 6.5535, 5, 4, 3.281)
_GEOMETRIC_SCALES = 2 ** (np.arange(1, 25) / 6)
_FOCAL_SCALES = _GEOMETRIC_SCALES[:18]


class Hypothesis(NamedTuple):
    description: str
    """Completes "they would be consistent if"."""
    corrected_poses: Float64Array
    """(2, pairs, 4, 4) world-from-camera poses of each pair's first and second frame."""
    focal_scale: float = 1.0
    position_scale: float = 1.0


def check_geometry(
    times_ns: Int64Array,
    cameras: Sequence[Camera],
    read_lidar: Callable[[int], Lidar | None],
    *,
    name: str,
    stage: str,
    read_depth_units_per_metre: Callable[[], float] | None = None,
) -> None:
    """Raise `InputError` if the depth frames do not reproject onto each other.

    `read_lidar(index)` returns the frame of `cameras[index]`, or None if it is unreadable. The error names the scan
    `name`, and the `check_geometry` setting of `stage`. With `read_depth_units_per_metre`, which returns the unit
    in use, an error about the scale names the right one.
    """

    @cache
    def load_frame(index: int) -> DepthFrame | None:
        lidar = read_lidar(index)
        return (select_confident_depth(lidar), cameras[index].pinhole) if lidar and lidar.depth_m.any() else None

    frames_by_indices = {
        (first_index, second_index): (first, second)
        for first_index, second_index in _select_index_pairs(times_ns)
        if (first := load_frame(first_index)) and (second := load_frame(second_index))
    }
    if not frames_by_indices:
        return  # the scan is too short or too empty to label, which a later stage reports
    index_pairs = np.array(list(frames_by_indices))
    first_frames, second_frames = zip(*frames_by_indices.values(), strict=True)
    poses = np.array([[cameras[index].world_from_camera for index in indices] for indices in index_pairs.T.tolist()])
    intervals_ns = np.diff(times_ns[index_pairs])[:, 0]
    is_short_interval = intervals_ns <= np.quantile(intervals_ns, 1 / len(_PAIR_INTERVALS_NS))
    pairs = DepthFramePairs(first_frames, second_frames)
    remedy = "correct the export, or export the scan again"
    if hypothesis := _find_correction(pairs, poses, is_short_interval):
        scale = hypothesis.position_scale
        if 0 < abs(np.log(scale)) <= np.log(_MAX_TOLERATED_SCALE):
            cause = _diagnose_depth_units(pairs.sampled_depth_m)
        else:
            cause = f"its depth frames are inconsistent, but would be consistent if {hypothesis.description}"
        if scale != 1 and read_depth_units_per_metre:
            setting = f"{stage}.depth_units_per_metre={scale * read_depth_units_per_metre():.5g}"
            remedy = f"if its positions are in metres, set {setting}; otherwise correct the export"
    else:
        cause = _diagnose_depth_units(pairs.sampled_depth_m) or _diagnose_inconsistency(pairs, poses)
    if cause:
        raise InputError(
            f"{name}: {cause}", f"{remedy} ({stage}.check_geometry=false disables this check and flags the scan)"
        )


def _select_index_pairs(times_ns: Int64Array) -> list[tuple[int, int]]:
    """Return evenly spaced anchor frames, each paired with the frame at each of `_PAIR_INTERVALS_NS` after it."""
    last_index = len(times_ns) - 1
    anchor_indices = sample_evenly(range(last_index), _ANCHOR_FRAME_COUNT)
    pairs: set[tuple[int, int]] = set()
    for interval_ns in _PAIR_INTERVALS_NS:
        later_indices = np.searchsorted(times_ns, times_ns[anchor_indices] + interval_ns).clip(max=last_index)
        pairs.update(zip(anchor_indices, later_indices.tolist(), strict=True))
    return sorted(pairs)


def _score_baseline(pairs: DepthFramePairs, poses: Float64Array) -> tuple[Float64Array, BoolArray, bool]:
    """Return each pair's error under `poses`, which pairs are scored, and whether enough of them overlap."""
    errors = pairs.compute_median_errors(*poses)
    has_overlap = bool(np.isfinite(errors).mean() >= _MIN_OVERLAPPING_PAIR_FRACTION)
    # A hypothesis that merely suppresses the camera's motion must not win by making more pairs overlap.
    return errors, np.isfinite(errors) if has_overlap else np.ones(len(errors), np.bool_), has_overlap


def _find_correction(pairs: DepthFramePairs, poses: Float64Array, is_short_interval: BoolArray) -> Hypothesis | None:
    """Return the hypothesis that substantially lowers the reprojection error, or None if there is none."""
    baseline_errors, is_scored, _ = _score_baseline(pairs, poses)
    baseline_error = _compute_trimmed_mean(baseline_errors[is_scored])
    if baseline_error <= _MIN_ERROR_REDUCTION:
        return None
    hypothesis, errors = _find_best_hypothesis(pairs, _generate_hypotheses(poses), is_scored)
    if hypothesis.position_scale != 1:
        hypothesis, errors = _refine_scale_hypothesis(pairs, poses, hypothesis.position_scale, is_scored)
    threshold = min(_MAX_ERROR_RATIO * baseline_error, baseline_error - _MIN_ERROR_REDUCTION, _MAX_ERROR)
    # A hypothesis that only compensates for a tracking discontinuity worsens the short pairs, which rarely span it.
    short_error = _compute_trimmed_mean(errors[is_short_interval])
    baseline_short_error = _compute_trimmed_mean(baseline_errors[is_short_interval])
    is_better = _compute_trimmed_mean(errors[is_scored]) < threshold and short_error <= baseline_short_error
    return hypothesis if is_better and not _contradicts_static_points(pairs, poses, hypothesis) else None


def _diagnose_inconsistency(pairs: DepthFramePairs, poses: Float64Array) -> str | None:
    """Return the likely cause of an inconsistency that no hypothesis explains, or None if there is none."""
    errors, is_scored, has_overlap = _score_baseline(pairs, poses)
    if _compute_trimmed_mean(_discount_moving_points(pairs, poses, errors)[is_scored]) <= _MAX_ERROR:
        return None
    valid_fraction = (pairs.sampled_depth_m > 0).mean()
    if not has_overlap and valid_fraction < _MIN_VALID_FRACTION:
        return f"its depth is too sparse: {valid_fraction:.0%} of the pixels are valid, too few to compare frames"
    if np.ptp(poses, axis=(0, 1)).max() == 0:
        return "its depth changes but its poses are constant, so the camera was not tracked"
    symptom = f"depth frames differ by over {_MAX_ERROR:.0%}" if has_overlap else "neighbouring frames do not overlap"
    return f"its {symptom}, so its poses may belong to other frames or another scan, or most of the scene moved"


def _discount_moving_points(pairs: DepthFramePairs, poses: Float64Array, errors: Float64Array) -> Float64Array:
    """Return `errors`, limited to half of `_INLIER_TOLERANCE` for each pair whose static part agrees closely."""
    residuals = abs(pairs.compute_residuals(*poses))
    inlier_counts = (residuals < _INLIER_TOLERANCE).sum(1)
    has_static_part = inlier_counts >= np.maximum(
        _MIN_STATIC_FRACTION * np.isfinite(residuals).sum(1), _MIN_INLIER_RATIO * (residuals < _MOTION_THRESHOLD).sum(1)
    )
    return np.where(has_static_part, np.minimum(errors, _INLIER_TOLERANCE / 2), errors)


def _contradicts_static_points(pairs: DepthFramePairs, poses: Float64Array, hypothesis: Hypothesis) -> bool:
    """Return whether `hypothesis` misaligns much that `poses` align, as when it fits a hand that follows the camera."""
    residuals = abs(pairs.compute_residuals(*poses))
    corrected = abs(pairs.compute_residuals(*hypothesis.corrected_poses, focal_scale=hypothesis.focal_scale))
    is_inlier = residuals < _INLIER_TOLERANCE / 2
    has_static_part = is_inlier.sum() > _MIN_STATIC_FRACTION * np.isfinite(residuals).sum()
    return bool(has_static_part and (corrected[is_inlier] > _INLIER_TOLERANCE).mean() > _MAX_LOST_INLIER_FRACTION)


def _diagnose_depth_units(depth_m: Float64Array) -> str | None:
    valid_depth_m = depth_m[depth_m > 0]
    if not valid_depth_m.size:
        return None
    median_m = float(np.median(valid_depth_m))
    if _MIN_MEDIAN_DEPTH_M < median_m < _MAX_MEDIAN_DEPTH_M:
        return None
    return f"its median depth is {median_m:.4g} m, so its units are not metres (or millimetres, for integer images)"


def _find_best_hypothesis(
    pairs: DepthFramePairs, hypotheses: Iterable[Hypothesis], is_scored: BoolArray
) -> tuple[Hypothesis, Float64Array]:
    """Return the hypothesis with the lowest error on the scored pairs, and its per-pair errors."""
    results = (
        (hypothesis, pairs.compute_median_errors(*hypothesis.corrected_poses, focal_scale=hypothesis.focal_scale))
        for hypothesis in hypotheses
    )
    return min(results, key=lambda result: _compute_trimmed_mean(result[1][is_scored]))


def _refine_scale_hypothesis(
    pairs: DepthFramePairs, poses: Float64Array, position_scale: float, is_scored: BoolArray
) -> tuple[Hypothesis, Float64Array]:
    """Search between the neighbours of `position_scale` on the coarse grid, and prefer a nearby common unit."""
    candidates = (_make_scale_hypothesis(poses, position_scale * factor) for factor in _SCALE_REFINEMENT_FACTORS)
    hypothesis, errors = _find_best_hypothesis(pairs, candidates, is_scored)
    for unit_scale in (*_UNIT_SCALES, *np.reciprocal(_UNIT_SCALES)):
        if abs(hypothesis.position_scale / unit_scale - 1) < _UNIT_SNAP_TOLERANCE:
            return _make_scale_hypothesis(poses, unit_scale), errors
    return hypothesis, errors


def _make_scale_hypothesis(poses: Float64Array, position_scale: float) -> Hypothesis:
    scaled_poses = poses.copy()
    scaled_poses[..., :3, 3] *= position_scale
    factor, comparative = (position_scale, "smaller") if position_scale > 1 else (1 / position_scale, "larger")
    description = f"its depth were {factor:.4g} times {comparative} relative to its positions: their units differ"
    return Hypothesis(description, scaled_poses, position_scale=position_scale)


def _compute_trimmed_mean(errors: Float64Array) -> float:
    """Return the mean of the lowest `errors`. NaN, meaning no overlap, counts as `_ERROR_TRUNCATION`."""
    sorted_errors = np.sort(np.nan_to_num(errors, nan=_ERROR_TRUNCATION).clip(max=_ERROR_TRUNCATION))
    return float(sorted_errors[: max(1, round(_INLIER_PAIR_FRACTION * len(sorted_errors)))].mean())


def _generate_hypotheses(poses: Float64Array) -> Iterator[Hypothesis]:
    yield from _generate_convention_hypotheses(poses)
    for factor in (*_UNIT_SCALES, *_GEOMETRIC_SCALES):
        yield _make_scale_hypothesis(poses, factor)
        yield _make_scale_hypothesis(poses, 1 / factor)
    for factor in _FOCAL_SCALES:
        for focal_scale in (factor, 1 / factor):
            description = f"its focal length were multiplied by {focal_scale:.2g}"
            yield Hypothesis(f"{description}: the intrinsics are for another camera or resolution", poses, focal_scale)


def _generate_convention_hypotheses(poses: Float64Array) -> Iterator[Hypothesis]:
    swapped_axes = "OpenGL's and OpenCV's camera axes swapped"
    yield Hypothesis(f"its poses were read with {swapped_axes}", poses @ OPENGL_FROM_OPENCV)
    corrections: dict[str, Callable[[Float64Array], Float64Array]] = {
        "its poses were inverted: they are world to camera, not camera to world": _invert_poses,
        "its rotations were transposed": _transpose_rotations,
        "its quaternions were read as w, x, y, z": _reorder_quaternions,
    }
    for description, correct_poses in corrections.items():
        # A reader may have converted the camera axes after the mistake was made.
        for axis_conversion in (np.eye(4), OPENGL_FROM_OPENCV):
            corrected_poses = correct_poses(poses @ axis_conversion) @ axis_conversion
            yield Hypothesis(description, corrected_poses)
            yield Hypothesis(f"{description}, with {swapped_axes}", corrected_poses @ OPENGL_FROM_OPENCV)
    for reflection in (np.diag([-1.0, 1, 1, 1]), np.diag([1.0, -1, 1, 1]), np.diag([1.0, 1, -1, 1])):
        yield Hypothesis("one axis were mirrored: its poses are left-handed, or its images flipped", poses @ reflection)
    for degrees in (90, 180, 270):
        roll = make_se3_matrix(Rotation.from_euler("z", degrees, degrees=True), np.zeros(3))
        description = f"its images were turned by {degrees} degrees: the poses are for another orientation"
        yield Hypothesis(description, poses @ roll)


def _invert_poses(poses: Float64Array) -> Float64Array:
    return np.linalg.inv(poses).astype(np.float64)


def _transpose_rotations(poses: Float64Array) -> Float64Array:
    return _map_quaternions(poses, lambda xyzw: xyzw * (-1, -1, -1, 1))


def _reorder_quaternions(poses: Float64Array) -> Float64Array:
    return _map_quaternions(poses, lambda xyzw: np.roll(xyzw, -1, 1))


def _map_quaternions(poses: Float64Array, function: Callable[[Float64Array], Float64Array]) -> Float64Array:
    """Return (..., 4, 4) `poses` with `function` applied to their (N, 4) xyzw quaternions."""
    flat_poses = poses.reshape(-1, 4, 4)
    quaternions = function(Rotation.from_matrix(flat_poses[:, :3, :3]).as_quat())
    return make_se3_matrix(Rotation.from_quat(quaternions), flat_poses[:, :3, 3]).reshape(poses.shape)
