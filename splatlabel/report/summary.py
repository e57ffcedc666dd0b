"""Statistics over the corpus: score distributions, and failures grouped by reason."""

import re
import statistics
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from splatlabel.common.layers.filters import MOVING_FRACTION_SCORE
from splatlabel.report.scans import ReportScan
from splatlabel.report.score_format import CANDIDATE_NAMES

_BIN_COUNT = 30
_TAIL_PERCENT = 1
_PATH_OR_NUMBER = re.compile(r"\S*/\S*|\d+(?:[.,]\d+)*")


@dataclass(frozen=True)
class ScoreColumn:
    """A score in the table of scans."""

    score: str
    reference: str
    """The title that adjacent columns with the same reference share."""
    title: str
    decimals: int
    higher_is_better: bool = False
    has_histogram: bool = True


SCORE_COLUMNS = (
    ScoreColumn("held_out_lidar.splat_absrel", "Held-out LiDAR", "AbsRel", decimals=4),
    ScoreColumn("held_out_lidar.splat_median_mm", "Held-out LiDAR", "median mm", decimals=1),
    ScoreColumn("held_out_lidar.splat_l1_mm", "Held-out LiDAR", "L1 mm", decimals=1),
    ScoreColumn("lidar.splat_absrel", "Input LiDAR", "AbsRel", decimals=4),
    ScoreColumn("lidar.splat_coverage", "Input LiDAR", "coverage", decimals=3, higher_is_better=True),
    ScoreColumn("held_out_colour.wide_psnr_db", "Colour", "PSNR dB", decimals=1, higher_is_better=True),
    ScoreColumn("laser.splat_median_mm", "Laser", "median mm", decimals=1),
    ScoreColumn("laser.splat_l1_mm", "Laser", "L1 mm", decimals=1),
    ScoreColumn("default_mask.wide_trusted", "Mask", "trusted", decimals=3, higher_is_better=True),
    ScoreColumn(MOVING_FRACTION_SCORE, "Motion", "fraction", decimals=3, has_histogram=False),
)


@dataclass(frozen=True, kw_only=True)
class Histogram:
    column: ScoreColumn
    scan_count: int
    median: float
    edges: list[float]
    """Values beyond the edges count in the outer bins, so that one outlier does not compress the rest into one bin."""
    unflagged_counts: list[int]
    flagged_counts: list[int]

    @property
    def max_bin_count(self) -> int:
        return max(map(sum, zip(self.unflagged_counts, self.flagged_counts, strict=True)))


def compute_histograms(scans: Sequence[ReportScan]) -> list[Histogram]:
    """Return the histograms of those `SCORE_COLUMNS` that any scan has."""
    columns = [column for column in SCORE_COLUMNS if column.has_histogram]
    scans_by_column = {column: [scan for scan in scans if column.score in scan.scores] for column in columns}
    return [_compute_histogram(column, scored) for column, scored in scans_by_column.items() if scored]


def _compute_histogram(column: ScoreColumn, scans: Sequence[ReportScan]) -> Histogram:
    values = np.array([scan.scores[column.score] for scan in scans])
    is_flagged = np.array([scan.state == "flagged" for scan in scans])
    low, high = np.percentile(values, [_TAIL_PERCENT, 100 - _TAIL_PERCENT], method="nearest")
    # A range below the displayed resolution is widened, so that the bins have distinct labels.
    resolution = 10.0**-column.decimals
    margin = _BIN_COUNT / 2 * resolution if high - low < resolution else 0
    edges = np.linspace(max(0, low - margin), max(0, high) + margin, _BIN_COUNT + 1)
    clipped_values = values.clip(edges[0], edges[-1])
    unflagged_counts, _ = np.histogram(clipped_values[~is_flagged], edges)
    flagged_counts, _ = np.histogram(clipped_values[is_flagged], edges)
    return Histogram(
        column=column,
        scan_count=len(values),
        median=float(np.median(values)),
        edges=edges.tolist(),
        unflagged_counts=unflagged_counts.tolist(),
        flagged_counts=flagged_counts.tolist(),
    )


def compute_laser_medians(scans: Sequence[ReportScan]) -> dict[str, float]:
    """Return each candidate's median L1 error in mm, over the scans that have a laser score for every candidate."""
    score_names = {candidate: f"laser.{candidate}_l1_mm" for candidate in CANDIDATE_NAMES}
    scored_scans = [scan for scan in scans if all(name in scan.scores for name in score_names.values())]
    if not scored_scans:
        return {}
    return {
        candidate: statistics.median(scan.scores[name] for scan in scored_scans)
        for candidate, name in score_names.items()
    }


def group_scans_by_reason(scans: Sequence[ReportScan]) -> list[list[ReportScan]]:
    """Group the failed and then the skipped scans by stage and normalised reason, the largest group first."""
    groups: defaultdict[tuple[str, str, str], list[ReportScan]] = defaultdict(list)
    for scan in scans:
        if scan.state in ("failed", "skipped"):
            groups[scan.state, scan.outcome.stage, _normalise_reason(scan)].append(scan)
    return sorted(groups.values(), key=lambda group: (group[0].state, -len(group)))


def _normalise_reason(scan: ReportScan) -> str:
    """Return a grouping key: the reason without paths, numbers and the segment id.

    An `Outcome` stores its reason only as text. The key depends on no particular wording.
    """
    # The source and the id become "/", so that they are removed as paths even if they contain spaces or no slash.
    reason = scan.outcome.reason.replace(scan.source_uri, "/") if scan.source_uri else scan.outcome.reason
    words = ("/" if word.strip(":;,") == scan.segment else word for word in reason.split())
    return _PATH_OR_NUMBER.sub("", " ".join(words))
