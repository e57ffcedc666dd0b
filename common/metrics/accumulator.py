"""Depth and normal metrics of several candidates on the same pixels, accumulated frame by frame."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Self, TypedDict

import numpy as np

from splatlabel.common.array_types import BoolArray, Float32Array, Float64Array, Int64Array, UInt8Array
from splatlabel.common.concurrency import parallel_map
from splatlabel.common.image.ops import compute_normals_from_depth
from splatlabel.common.layers.index import DEFAULT_MIN_CONFIDENCE
from splatlabel.common.metrics import samples
from splatlabel.common.metrics.means import MetricMeans
from splatlabel.common.metrics.reference import DepthReference
from splatlabel.common.pipeline.artifacts import ScoreTable

_FALLBACK_CANDIDATE = "raw_lidar"
"""In `filled_l1_mm`, a pixel without depth takes this candidate's error."""
# A histogram gives the median without storing every error.
_BINS_PER_MM = 10
_ERROR_BIN_COUNT = 10_000
_SCALE_SAMPLES = np.s_[::4, ::4]
_CONFIDENCE_LEVEL_COUNT = 256
_RETAINED_FRACTION = 0.8
"""The point on the sparsification curve that `trusted_l1_mm` (by confidence) and `best_l1_mm` (oracle) report."""


@dataclass(frozen=True, eq=False)
class DepthCandidate:
    depth_m: Float32Array
    normals: Float32Array | None = None
    """If None, they are computed from central differences of `depth_m`."""
    confidence: UInt8Array | None = None
    confident_mask: BoolArray | None = None
    """Replaces `confidence` in `trusted_mask`, for a sensor with its own confidence scale."""

    @property
    def trusted_mask(self) -> BoolArray:
        """The pixels that the dataset's default mask keeps: all that have depth, if there is no confidence."""
        has_depth = self.depth_m > 0
        if self.confident_mask is not None:
            return has_depth & self.confident_mask
        return has_depth if self.confidence is None else has_depth & (self.confidence >= DEFAULT_MIN_CONFIDENCE)


class FrameError(TypedDict):
    """One candidate's mean error in one frame."""

    time_ns: int
    candidate: str
    l1_mm: float


type FrameComparison = tuple[int, DepthReference, Mapping[str, DepthCandidate]]
"""The arguments of `MetricAccumulator.add_frame`."""


class _CandidateStatistics:
    """One candidate's running means, and the histograms for the metrics that are not means."""

    def __init__(self) -> None:
        self.means = MetricMeans()
        self._error_histogram: Int64Array = np.zeros(_ERROR_BIN_COUNT, np.int64)
        # The two rows are each bin's pixel count and its sum of errors in mm.
        self._totals_by_confidence: Float64Array = np.zeros((2, _CONFIDENCE_LEVEL_COUNT))
        self._totals_by_error: Float64Array = np.zeros((2, _ERROR_BIN_COUNT))

    def add_shared_pixels(
        self, reference: DepthReference, candidate: DepthCandidate, error_map_mm: Float32Array, shared_mask: BoolArray
    ) -> None:
        """Add the metrics over `shared_mask`, where the reference and every candidate have depth."""
        errors_mm = error_map_mm[shared_mask]
        self.means.add_samples(samples.compute_depth_samples(reference, candidate.depth_m, shared_mask))
        self._error_histogram += np.bincount(_compute_error_bins(errors_mm), minlength=_ERROR_BIN_COUNT)
        if (sample_mask := shared_mask[_SCALE_SAMPLES]).any():
            ratios = candidate.depth_m[_SCALE_SAMPLES][sample_mask] / reference.depth_m[_SCALE_SAMPLES][sample_mask]
            self.means.add_samples({"scale": np.median(ratios, keepdims=True)})
        if reference.normals is not None:
            normals = candidate.normals
            if normals is None:
                normals = compute_normals_from_depth(candidate.depth_m, reference.pinhole.compute_rays())
            angles_degrees = samples.compute_angles_degrees(normals, reference.normals)
            self.means.add_samples(samples.compute_normal_samples(angles_degrees, shared_mask))

    def add_trusted_pixels(self, reference: DepthReference, candidate: DepthCandidate) -> None:
        """Add the metrics of `candidate` as the dataset delivers it by default."""
        reference_mask = reference.depth_m > 0
        trusted_mask = candidate.trusted_mask
        trusted_depth_m = candidate.depth_m * trusted_mask
        self.means.add_samples({"trusted": trusted_mask[reference_mask]})
        self.means.add_samples(samples.compute_wrong_samples(reference, trusted_depth_m, reference_mask & trusted_mask))
        self.means.add_samples(samples.compute_boundary_samples(reference.depth_m, trusted_depth_m, reference_mask))

    def add_covered_pixels(
        self, reference: DepthReference, candidate: DepthCandidate, error_map_mm: Float32Array
    ) -> None:
        """Add the metrics over the pixels where the reference and this candidate have depth."""
        reference_mask = reference.depth_m > 0
        covered_mask = reference_mask & (candidate.depth_m > 0)
        errors_mm = error_map_mm[covered_mask]
        self.means.add_samples({"coverage": covered_mask[reference_mask], "own_l1_mm": errors_mm})
        if reference.edge_mask is not None:
            self.means.add_samples({"edge_coverage": covered_mask[reference_mask & reference.edge_mask]})
        if candidate.confidence is not None:
            for totals, bins in (
                (self._totals_by_confidence, candidate.confidence[covered_mask]),
                (self._totals_by_error, _compute_error_bins(errors_mm)),
            ):
                totals += [np.bincount(bins, weights, totals.shape[1]) for weights in (None, errors_mm)]

    def merge_statistics(self, other: Self) -> None:
        self.means.merge_means(other.means)
        self._error_histogram += other._error_histogram
        self._totals_by_confidence += other._totals_by_confidence
        self._totals_by_error += other._totals_by_error

    def compute_scores(self) -> dict[str, float]:
        scores = self.means.compute_means()
        median_bin = int(np.searchsorted(self._error_histogram.cumsum(), self._error_histogram.sum() / 2))
        scores["median_mm"] = (median_bin + 0.5) / _BINS_PER_MM
        if self._totals_by_confidence.any():
            scores["trusted_l1_mm"] = _compute_retained_mean_mm(*self._totals_by_confidence[:, ::-1])
            scores["best_l1_mm"] = _compute_retained_mean_mm(*self._totals_by_error)
        return scores


def _compute_error_bins(errors_mm: Float32Array) -> Int64Array:
    return (errors_mm * _BINS_PER_MM).clip(0, _ERROR_BIN_COUNT - 1).astype(np.int64)


def _compute_retained_mean_mm(pixel_counts: Float64Array, error_sums_mm: Float64Array) -> float:
    """Return the mean error of the first `_RETAINED_FRACTION` of a histogram's pixels, interpolating the last bin."""
    retained_count = _RETAINED_FRACTION * pixel_counts.sum()
    error_sum_mm = np.interp(retained_count, np.r_[0, pixel_counts.cumsum()], np.r_[0, error_sums_mm.cumsum()])
    return float(error_sum_mm / retained_count)


class MetricAccumulator:
    """Accumulates metrics over the pixels where the reference and every candidate have depth.

    The exceptions are the coverages; `own_`, `trusted_`, `best_` and `filled_l1_mm`; and `trusted`, `wrong` and the
    boundary metrics, which apply each candidate's default mask.
    """

    def __init__(self) -> None:
        self._statistics: defaultdict[str, _CandidateStatistics] = defaultdict(_CandidateStatistics)
        self._frame_count = 0
        self._reference_pixel_count = 0
        self._shared_pixel_count = 0
        self.per_frame_errors: list[FrameError] = []

    @classmethod
    def from_views[T](cls, views: Iterable[T], build_comparison: Callable[[T], FrameComparison]) -> Self:
        """Return the metrics of `views`. `build_comparison` and the scoring run in a thread pool."""

        def score_view(view: T) -> MetricAccumulator:
            view_metrics = MetricAccumulator()
            view_metrics.add_frame(*build_comparison(view))
            return view_metrics

        metrics = cls()
        for view_metrics in parallel_map(score_view, views):
            metrics._merge_metrics(view_metrics)
        return metrics

    def add_frame(self, time_ns: int, reference: DepthReference, candidates: Mapping[str, DepthCandidate]) -> None:
        """Score `candidates`, whose images have the size of `reference`."""
        reference_mask = reference.depth_m > 0
        depth_masks = {name: candidate.depth_m > 0 for name, candidate in candidates.items()}
        shared_mask = np.logical_and.reduce([reference_mask, *depth_masks.values()])
        self._frame_count += 1
        self._reference_pixel_count += int(reference_mask.sum())
        self._shared_pixel_count += int(shared_mask.sum())
        errors_mm = {name: 1000 * abs(candidate.depth_m - reference.depth_m) for name, candidate in candidates.items()}
        for name, candidate in candidates.items():
            statistics = self._statistics[name]
            statistics.add_shared_pixels(reference, candidate, errors_mm[name], shared_mask)
            statistics.add_covered_pixels(reference, candidate, errors_mm[name])
            if reference.edge_mask is not None:
                statistics.add_trusted_pixels(reference, candidate)
            if _FALLBACK_CANDIDATE in candidates:
                filled_errors_mm = np.where(depth_masks[name], errors_mm[name], errors_mm[_FALLBACK_CANDIDATE])
                statistics.means.add_samples({"filled_l1_mm": filled_errors_mm[reference_mask]})
            if shared_mask.any():
                l1_mm = float(errors_mm[name][shared_mask].mean())
                self.per_frame_errors.append(FrameError(time_ns=time_ns, candidate=name, l1_mm=l1_mm))

    def compute_score_table(self) -> ScoreTable | None:
        """Return the scores, or None if no pixel could be compared."""
        if self._shared_pixel_count == 0:
            return None
        return ScoreTable(
            frames=self._frame_count,
            shared=self._shared_pixel_count / self._reference_pixel_count,
            candidates={name: {**statistics.compute_scores()} for name, statistics in self._statistics.items()},
        )

    def _merge_metrics(self, other: "MetricAccumulator") -> None:
        self._frame_count += other._frame_count
        self._reference_pixel_count += other._reference_pixel_count
        self._shared_pixel_count += other._shared_pixel_count
        self.per_frame_errors += other.per_frame_errors
        for name, statistics in other._statistics.items():
            self._statistics[name].merge_statistics(statistics)
