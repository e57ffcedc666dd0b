"""The rules that skip or flag a scan.

None of them uses the laser, so the laser affects no label, and a flag means the same on every scan.
"""

import math
from collections.abc import Mapping

from splatlabel.common.errors import SkipScan
from splatlabel.common.pipeline.artifacts import FuseResult, QualityChecks, ScoreTable, SelectResult

_MIN_COVERAGE = 0.6
_POOR_FIT_COVERAGE = 0.9
_POOR_FIT_PSNR_DB = 14.0
# Fractions of the scan's median depth.
_POOR_FIT_MEDIAN_ERROR = 0.01
_POOR_FIT_MEAN_ERROR = 0.03
_MIN_ERROR_DISTANCE_M = 0.35  # the LiDAR's own error does not shrink at a closer range
_POOR_FIT_MOVING_FRACTION = 0.6  # too little of the scene is left to check the poses against
_INCONSISTENCY_REMEDY = "check that its poses, intrinsics and depth belong together"


def check_consistency(tables: Mapping[str, ScoreTable], max_median_error_mm: float) -> None:
    """Raise `SkipScan` if the scores in `tables`, by reference, show geometry too wrong to publish."""
    if table := tables.get("held_out_lidar"):
        error_mm = _get_score(table, "splat", "median_mm")
        if error_mm > max_median_error_mm:
            cause = f"the splat's median error against held-out LiDAR is {error_mm:.0f} mm"
            raise SkipScan(f"its views disagree: {cause}; {_INCONSISTENCY_REMEDY}")
    if table := tables.get("lidar"):
        coverage = _get_score(table, "splat", "coverage")
        if coverage < _MIN_COVERAGE:
            cause = f"only {coverage:.0%} of the high-confidence LiDAR pixels have a label from the splat"
            raise SkipScan(f"its views disagree: {cause}; {_INCONSISTENCY_REMEDY}")


def assess_quality(
    tables: Mapping[str, ScoreTable],
    selection: SelectResult,
    fusion: FuseResult,
    free_space_violation_fraction: float,
    moving_fraction: float,
) -> QualityChecks:
    return QualityChecks(
        pose_jump=selection.pose_jumps > 0,
        poor_fit=_has_poor_colour(tables)
        or _has_poor_depth(tables, 1000 * max(fusion.distance_m, _MIN_ERROR_DISTANCE_M))
        or moving_fraction > _POOR_FIT_MOVING_FRACTION,
        reflective=fusion.mirrors_m2 > 0,
        pose_jumps=selection.pose_jumps,
        mirrors_m2=fusion.mirrors_m2,
        seen_through=free_space_violation_fraction,
        moving_fraction=moving_fraction,
        lidar_scale_to_tracker=fusion.alignment.lidar_scale_to_tracker,
    )


def get_flags(quality: QualityChecks) -> list[str]:
    flags = {"pose_jump": quality.pose_jump, "poor_fit": quality.poor_fit}
    return [flag for flag, is_set in flags.items() if is_set]


def _has_poor_colour(tables: Mapping[str, ScoreTable]) -> bool:
    table = tables.get("held_out_colour")
    if table is None:
        return False
    return any(_get_score(table, stream, "psnr_db") < _POOR_FIT_PSNR_DB for stream in table.candidates)


def _has_poor_depth(tables: Mapping[str, ScoreTable], median_depth_mm: float) -> bool:
    return any(
        _get_score(table, "splat", "coverage") < _POOR_FIT_COVERAGE
        or _get_score(table, "splat", "median_mm") > _POOR_FIT_MEDIAN_ERROR * median_depth_mm
        or _get_score(table, "splat", "l1_mm") > _POOR_FIT_MEAN_ERROR * median_depth_mm
        for reference, table in tables.items()
        if reference in ("held_out_lidar", "lidar")
    )


def _get_score(table: ScoreTable, candidate: str, metric: str) -> float:
    score = table.candidates[candidate][metric]
    return math.nan if score is None else score
