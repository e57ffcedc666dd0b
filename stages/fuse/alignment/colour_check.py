"""Detection of colour images that do not belong to their depth, such as mirrored or cropped ones."""

from dataclasses import dataclass

import numpy as np

from splatlabel.stages.fuse.alignment.factors import ColourFactor
from splatlabel.stages.fuse.alignment.parameters import Estimate

_INLIER_ERROR = 0.004  # radians
_MIN_EXPECTED_CORNER_COUNT = 20
_MIN_PAIR_COUNT = 4
_MIN_PAIR_MOTION = 0.05  # in units of path length. Without motion, any image matches itself
_PAIR_QUANTILE = 0.75  # people and blur spoil some pairs, whereas the wrong colour spoils all
_MIN_MATCH_FRACTION = 0.2
_MIN_EDGE_ALIGNMENT = 1.15
_MAX_FOCAL_RATIO = 1.18  # the two cameras of a Kinect differ by 1.11


@dataclass(frozen=True, kw_only=True)
class ColourEvidence:
    """The fields are those of `AlignmentReport`."""

    match_fraction: float | None
    edge_alignment: float | None
    focal_ratio: float
    """Of the colour camera to the depth camera."""

    @property
    def is_mismatch(self) -> bool:
        """Either test can fail on a good scan, for lack of texture or of contrast, so one success is sufficient."""
        tests = ((self.match_fraction, _MIN_MATCH_FRACTION), (self.edge_alignment, _MIN_EDGE_ALIGNMENT))
        results = [value >= threshold for value, threshold in tests if value is not None]
        return (bool(results) and not any(results)) or not 1 / _MAX_FOCAL_RATIO < self.focal_ratio < _MAX_FOCAL_RATIO


def compute_match_fraction(factor: ColourFactor, estimate: Estimate) -> float | None:
    """Return `AlignmentReport.colour_match_fraction`, or None if too few pairs have both corners and motion."""
    expected_counts = factor.matches.is_expected.sum(1)
    path_lengths = abs(np.diff(factor.graph.path_lengths[factor.pairs]))[:, 0]
    is_scored = (expected_counts >= _MIN_EXPECTED_CORNER_COUNT) & (path_lengths > _MIN_PAIR_MOTION)
    if is_scored.sum() < _MIN_PAIR_COUNT:
        return None
    is_inlier = np.concatenate([errors < _INLIER_ERROR for errors in factor.compute_magnitudes(estimate)])
    inlier_counts = (is_inlier & factor.matches.is_expected).sum(1)
    return float(np.quantile(inlier_counts[is_scored] / expected_counts[is_scored], _PAIR_QUANTILE))
