"""The result of `score`, and its accumulation from the frames' scores."""

from collections import Counter, defaultdict
from dataclasses import dataclass, field
from typing import Any

from splatlabel.common.metrics.means import MetricMeans
from splatlabel.scoring.frame_scoring import FrameImages, FrameScores
from splatlabel.scoring.prediction import ScanFrame

_WORST_FRAME_COUNT = 6
_MIN_WORST_FRAME_INTERVAL_NS = 1_000_000_000
_RANKING_METRICS = ("absrel", "normal_degrees")
"""In order of preference. They are independent of the scene's scale, so that all frames are comparable."""


@dataclass(frozen=True, kw_only=True)
class ScoreResult:
    """Metrics by name, pooled over pixels. A metric without a pixel is absent. docs/scoring.md defines them."""

    reference: str
    alignment: str
    overall: dict[str, float]
    """Also has `frames` and `missing_frames`, like each entry of `scans`."""
    lidar: dict[str, float]
    """The baseline: bilinearly upsampled raw LiDAR on the same pixels, without alignment."""
    scans: dict[str, dict[str, float]]
    """By segment id."""
    frames: list[dict[str, Any]] = field(repr=False)
    """Each scored frame's `segment`, `name`, `time_ns` and metrics."""
    warnings: list[str]
    worst_frames: list[tuple[FrameImages, dict[str, float]]] = field(repr=False, compare=False)
    """The images and metrics of the frames with the highest AbsRel, or else normal error: worst first, 1 s apart."""

    def to_dict(self) -> dict[str, Any]:
        """Return the fields that JSON can represent."""
        return {name: value for name, value in vars(self).items() if name != "worst_frames"}


class ResultBuilder:
    def __init__(self) -> None:
        self._means_by_segment: defaultdict[str, MetricMeans] = defaultdict(MetricMeans)
        self._overall_means = MetricMeans()
        self._lidar_means = MetricMeans()
        self._frame_rows: list[dict[str, Any]] = []
        self._worst_frames: list[tuple[FrameImages, dict[str, float]]] = []

    def add_frame(self, scores: FrameScores) -> None:
        frame = scores.images.frame
        self._means_by_segment[frame.segment].merge_means(scores.means)
        self._overall_means.merge_means(scores.means)
        self._lidar_means.merge_means(scores.lidar_means)
        metrics = scores.means.compute_means()
        self._frame_rows.append({"segment": frame.segment, "name": frame.name, "time_ns": frame.time_ns, **metrics})
        self._update_worst_frames(scores.images, metrics)

    def _update_worst_frames(self, images: FrameImages, metrics: dict[str, float]) -> None:
        """Apply non-maximum suppression in time, because adjacent video frames show the same error."""
        kept_frames: list[tuple[FrameImages, dict[str, float]]] = []
        for entry in sorted([*self._worst_frames, (images, metrics)], key=lambda entry: -_get_rank(entry[1])):
            if not any(_is_adjacent(entry[0].frame, kept.frame) for kept, _ in kept_frames):
                kept_frames.append(entry)
        self._worst_frames = kept_frames[:_WORST_FRAME_COUNT]

    def build_result(
        self, expected_counts: dict[str, int], *, reference: str, alignment: str, allow_missing: bool
    ) -> ScoreResult:
        """`expected_counts` is the number of frames that should have a prediction, by segment id."""
        scored_counts = Counter(row["segment"] for row in self._frame_rows)
        overall = _summarise_means(self._overall_means, scored_counts.total(), sum(expected_counts.values()))
        return ScoreResult(
            reference=reference,
            alignment=alignment,
            overall=overall,
            lidar=self._lidar_means.compute_means(),
            scans={
                segment: _summarise_means(self._means_by_segment[segment], scored_counts[segment], expected_count)
                for segment, expected_count in expected_counts.items()
            },
            frames=self._frame_rows,
            warnings=_list_warnings(overall, allow_missing=allow_missing),
            worst_frames=self._worst_frames,
        )


def _is_adjacent(first: ScanFrame, second: ScanFrame) -> bool:
    return first.segment == second.segment and abs(first.time_ns - second.time_ns) < _MIN_WORST_FRAME_INTERVAL_NS


def _get_rank(metrics: dict[str, float]) -> float:
    return next((metrics[metric] for metric in _RANKING_METRICS if metric in metrics), 0.0)


def _summarise_means(means: MetricMeans, scored_count: int, expected_count: int) -> dict[str, float]:
    return {"frames": scored_count, "missing_frames": expected_count - scored_count, **means.compute_means()}


def _list_warnings(overall: dict[str, float], *, allow_missing: bool) -> list[str]:
    warnings = []
    if missing_count := overall["missing_frames"]:
        expected_count = missing_count + overall["frames"]
        warnings.append(f"{missing_count} of {expected_count} frames have no prediction and are not scored")
    if missing_fraction := 1 - overall.get("coverage", 1):
        treatment = "are not scored" if allow_missing else "count as a depth of 0 and a normal error of 180 degrees"
        warnings.append(f"{100 * missing_fraction:.2g}% of the reference's pixels have no prediction and {treatment}")
    if overall.get("l1_mm", 1) < 1e-3:
        warnings.append("the predicted depth equals the reference; an export's own files are not predictions")
    if "l1_mm" in overall and "boundary_recall" not in overall:
        warnings.append("the reference has no depth step clear of unscored pixels, so boundaries cannot be evaluated")
    return warnings
