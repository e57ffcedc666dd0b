"""The `evaluate` stage, which is the only one that reads the laser."""

from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from statistics import fmean

import pyarrow as pa
import pyarrow.parquet as pq

from splatlabel.common.concurrency import parallel_map, sample_evenly
from splatlabel.common.image import codecs
from splatlabel.common.metrics.accumulator import FrameComparison, MetricAccumulator
from splatlabel.common.metrics.means import MetricMeans
from splatlabel.common.pipeline import artifacts
from splatlabel.common.pipeline.artifacts import (
    DepthResult,
    EvaluateResult,
    FuseResult,
    PreviewLegend,
    ScoreTable,
    SelectResult,
)
from splatlabel.common.pipeline.job import Job
from splatlabel.common.progress import track
from splatlabel.common.rrd.scan_reader import ScanReader
from splatlabel.common.scan.frames import CAMERAS, Frame
from splatlabel.common.scan.image_table import ImageTableReader
from splatlabel.common.splat.label_renderer import RenderedLabels
from splatlabel.stages.evaluate import EvaluateSettings, preview, quality_checks
from splatlabel.stages.evaluate.candidates import CandidateRenderer, LaserFrame, iter_laser_frames
from splatlabel.stages.evaluate.held_out import build_lidar_comparison, score_held_out
from splatlabel.stages.evaluate.laser_frames import write_laser_frames


def run(job: Job[EvaluateSettings]) -> EvaluateResult:
    renderer = CandidateRenderer(job)
    max_frames = job.settings.max_frames
    label_table = ImageTableReader(job.fetch_input("render", artifacts.get_image_table_name("wide")))
    held_out = score_held_out(renderer, _iter_held_out_frames(renderer, max_frames))
    laser_frames = list(iter_laser_frames(ScanReader(job.segment, job.fetch_source_layers()), renderer.views))
    recorded_frames = list({laser.frame.time_ns: laser for laser in laser_frames if laser.is_recorded}.values())
    laser_table = write_laser_frames(job, renderer, recorded_frames) if recorded_frames else None
    metrics_by_reference = {
        "laser": _score_against_laser(renderer, laser_frames, laser_table, max_frames),
        "held_out_lidar": held_out.lidar_metrics,
        "lidar": _score_against_input_lidar(renderer, label_table, max_frames),
    }
    tables = {
        reference: table
        for reference, metrics in metrics_by_reference.items()
        if (table := metrics.compute_score_table())
    }
    if held_out.colour_scores:
        tables["held_out_colour"] = held_out.colour_scores

    fusion = job.get_result(FuseResult)
    if not job.get_result(DepthResult).flags:  # unchecked depth is expected to be wrong, and is already flagged
        quality_checks.check_consistency(tables, 1000 * fusion.distance_m * job.settings.max_disagreement)
    quality = quality_checks.assess_quality(
        tables,
        job.get_result(SelectResult),
        fusion,
        held_out.free_space_violation_fraction,
        _compute_moving_fraction(renderer, label_table, max_frames),
    )

    _write_frame_errors(job, metrics_by_reference)
    return EvaluateResult(
        summary=f"against {', '.join(tables) or 'nothing'}",
        scores=tables | {"default_mask": _measure_default_mask(renderer, label_table, max_frames)},
        preview=_write_preview(job, renderer, recorded_frames, laser_table, label_table),
        flags=quality_checks.get_flags(quality),
        quality=quality,
    )


def _iter_held_out_frames(renderer: CandidateRenderer, max_frames: int) -> Iterator[Frame]:
    for stream in CAMERAS:
        frames = [frame for frame in renderer.views.get_chosen_frames(stream) if frame.held_out]
        yield from _sample_with_progress(frames, max_frames, "held out")


def _score_against_laser(
    renderer: CandidateRenderer,
    laser_frames: Sequence[LaserFrame],
    laser_table: ImageTableReader | None,
    max_frames: int,
) -> MetricAccumulator:
    """Render and score the candidates at `laser_frames`, which rarely coincide with selected frames."""

    def build_comparison(view: tuple[LaserFrame, RenderedLabels]) -> FrameComparison:
        laser, labels = view
        jpeg = laser_table.get(laser.frame.time_ns, "rgb") if laser_table else None
        rgb = codecs.decode_rgb(jpeg) if jpeg else None
        candidates = renderer.build_wide_candidates(laser.frame, laser.read_lidar(), rgb, labels)
        return laser.frame.time_ns, laser.build_reference(), candidates

    # The splat is rendered in this thread, and only the comparison runs in the pool.
    sampled_frames = _sample_with_progress(laser_frames, max_frames, "laser")
    views = ((laser, renderer.render_labels(laser.frame)) for laser in sampled_frames)
    return MetricAccumulator.from_views(views, build_comparison)


def _score_against_input_lidar(
    renderer: CandidateRenderer, label_table: ImageTableReader, max_frames: int
) -> MetricAccumulator:
    """Score the wide labels in `label_table`. This measures consistency with an input, not accuracy."""

    def build_comparison(frame: Frame) -> FrameComparison:
        label_depth_m = codecs.decode_depth(label_table.read(frame.time_ns, "depth"))
        # A label that was taken from the frame agrees with it, however wrong the splat is.
        label_depth_m *= codecs.decode_grey(label_table.read(frame.time_ns, "per_frame_mask")) == 0
        return frame.time_ns, *build_lidar_comparison(renderer, frame, label_depth_m)

    frames = _sample_with_progress(renderer.views.get_chosen_frames("wide"), max_frames, "LiDAR")
    return MetricAccumulator.from_views(frames, build_comparison)


def _compute_moving_fraction(renderer: CandidateRenderer, label_table: ImageTableReader, max_frames: int) -> float:
    frames = sample_evenly(renderer.views.get_chosen_frames("wide"), max_frames)
    return fmean(float(codecs.decode_grey(label_table.read(frame.time_ns, "motion")).mean()) / 255 for frame in frames)


def _measure_default_mask(renderer: CandidateRenderer, label_table: ImageTableReader, max_frames: int) -> ScoreTable:
    """Return the fractions of all wide pixels that have a label and that are trusted. They need no reference."""
    frames = sample_evenly(renderer.views.get_chosen_frames("wide"), max_frames)
    means = MetricMeans()
    for labels in parallel_map(partial(preview.read_labels, label_table), frames):
        means.add_samples({"coverage": labels.depth_m > 0, "trusted": labels.trusted_mask})
    return ScoreTable(frames=len(frames), candidates={"wide": {**means.compute_means()}})


def _sample_with_progress[T](items: Sequence[T], max_count: int, progress_label: str) -> Iterator[T]:
    return track(sample_evenly(items, max_count), f"evaluate {progress_label}", min(len(items), max_count))


def _write_frame_errors(job: Job[EvaluateSettings], metrics_by_reference: Mapping[str, MetricAccumulator]) -> None:
    rows = [
        {"reference": reference, **error}
        for reference, metrics in metrics_by_reference.items()
        for error in metrics.per_frame_errors
    ]
    pq.write_table(pa.Table.from_pylist(rows), job.create_output_path(artifacts.FRAME_ERRORS))


def _write_preview(
    job: Job[EvaluateSettings],
    renderer: CandidateRenderer,
    recorded_frames: Sequence[LaserFrame],
    laser_table: ImageTableReader | None,
    label_table: ImageTableReader,
) -> PreviewLegend:
    if laser_table:
        rows = preview.build_laser_rows(renderer, recorded_frames, laser_table)
    else:
        rows = preview.build_lidar_rows(renderer, label_table)
    jpeg, legend = preview.render_preview(rows, renderer.views.world_up)
    job.create_output_path(artifacts.PREVIEW).write_bytes(jpeg)
    return legend
