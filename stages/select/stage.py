"""The `select` stage: repair the trajectory, score every video frame, and store the sharpest of each window."""

import json
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import groupby

import av
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from splatlabel.common.concurrency import parallel_map
from splatlabel.common.geometry.camera import Camera
from splatlabel.common.geometry.trajectory import SAME_FRAME_TOLERANCE_NS, find_nearest_timestamps
from splatlabel.common.image import codecs
from splatlabel.common.image.border_mask import BorderMask
from splatlabel.common.pipeline import artifacts
from splatlabel.common.pipeline.artifacts import SelectResult
from splatlabel.common.pipeline.job import Job
from splatlabel.common.progress import track
from splatlabel.common.rrd import video
from splatlabel.common.rrd.scan_reader import ScanReader
from splatlabel.common.scan.frames import Frame, Stream, save_frames
from splatlabel.common.scan.image_table import ImageTableRow, write_image_table
from splatlabel.stages.select import SelectSettings, frame_scoring
from splatlabel.stages.select.lidar_frames import LidarFrames
from splatlabel.stages.select.trajectory_repair import TrajectoryRepair
from splatlabel.stages.select.view_encoder import ViewEncoder

_SCORE_COLUMNS = ("stream", "time_ns", "window", "sharpness", "texture", "candidate", "chosen", "rejection")


@dataclass(kw_only=True)
class _FrameRecord:
    """The selection state of one video frame. The fields in `_SCORE_COLUMNS` are stored under their names."""

    stream: Stream
    time_ns: int
    window: int
    camera: Camera | None
    rejection: str | None
    candidate: bool = False
    """Whether it is the best frame of its window."""
    sharpness: float = 0.0
    texture: float = 0.0

    @property
    def chosen(self) -> bool:
        return self.candidate and self.rejection is None


type _DecodedFrame = tuple[_FrameRecord, av.VideoFrame]


def run(job: Job[SelectSettings]) -> SelectResult:
    settings = job.settings
    scan = ScanReader(job.segment, job.fetch_source_layers())
    min_frame_count = frame_scoring.get_min_frame_count(scan.get_video_times_ns("wide"), settings)
    border = BorderMask(scan.valid_mask)
    lidar = LidarFrames(scan)
    if settings.check_geometry and not job.source.is_export:
        lidar.check_geometry(f"{job.segment} in {job.source.uri}")
    repair = lidar.repair_trajectory()

    wide = _create_records(scan, "wide", settings, repair)
    # The window count is an upper bound on the selected frames, so a short scan is skipped before it is decoded.
    window_count = len({record.window for record in wide if record.rejection is None})
    frame_scoring.check_frame_count(window_count, min_frame_count, "it is too short")
    _select_frames(job, scan, "wide", wide, border)
    chosen_times_ns = [record.time_ns for record in wide if record.chosen]
    frame_scoring.check_frame_count(
        len(chosen_times_ns), min_frame_count, "too many of its frames are blurred or blank"
    )

    has_ultrawide = scan.has_video("ultrawide")
    ultrawide = _create_records(scan, "ultrawide", settings, repair) if has_ultrawide and scan.rectifier else []
    _select_frames(job, scan, "ultrawide", ultrawide, BorderMask())

    frames = [
        Frame(stream=record.stream, time_ns=record.time_ns, camera=record.camera, chosen=record.chosen)
        for record in wide + ultrawide
        if record.camera
    ]
    frames += lidar.write_images(job.create_output_path(artifacts.get_image_table_name("lidar")), repair, border)
    if scan.valid_mask is not None:
        job.create_output_path(artifacts.VALID_MASK).write_bytes(codecs.encode_png(scan.valid_mask * np.uint8(255)))
    frames = _mark_held_out_frames(frames, (chosen_times_ns[0], chosen_times_ns[-1]), settings.hold_out_every_s)
    save_frames(job.create_output_path(artifacts.FRAMES), frames)
    _write_scores(job, wide + ultrawide)
    job.create_output_path(artifacts.FRAME_NAMES).write_text(json.dumps(scan.read_frame_names("wide")))

    flags = {
        "ultrawide_has_no_lens_model": has_ultrawide and not ultrawide,
        "geometry_unchecked": not settings.check_geometry and not job.source.is_export,
    }
    return SelectResult(
        summary=_format_summary([wide, ultrawide], repair),
        pose_jumps=repair.jump_count,
        bridged_jumps=repair.repaired_jump_count,
        dropped_poses=repair.dropped_pose_count,
        world_up=scan.world_up.tolist(),
        split=scan.get_text_property("split"),
        visit_id=scan.get_text_property("visit_id"),
        flags=[flag for flag, is_set in flags.items() if is_set],
    )


def _create_records(
    scan: ScanReader, stream: Stream, settings: SelectSettings, repair: TrajectoryRepair
) -> list[_FrameRecord]:
    """Return a record for each video frame of `stream`. Each ultrawide frame is a window of its own."""
    is_wide = stream == "wide"
    times_ns = scan.get_video_times_ns(stream)
    lidar_rows = find_nearest_timestamps(scan.lidar.times_ns, times_ns, SAME_FRAME_TOLERANCE_NS)
    windows = frame_scoring.compute_window_indices(times_ns, settings.window_s) if is_wide else np.arange(len(times_ns))
    cameras = repair.correct_cameras(times_ns, scan.get_cameras(stream, times_ns))
    records = []
    for time_ns, window, camera, lidar_row in zip(times_ns, windows, cameras, lidar_rows, strict=True):
        if camera and is_wide:
            camera = camera.scale_to_long_side(settings.label_size)
        elif camera and scan.rectifier:
            camera = replace(camera, pinhole=scan.rectifier.rectify_pinhole(camera.pinhole))
        records.append(
            _FrameRecord(
                stream=stream,
                time_ns=int(time_ns),
                window=int(window),
                camera=camera,
                rejection="no_pose" if camera is None else "no_lidar" if is_wide and lidar_row < 0 else None,
            )
        )
    return records


def _select_frames(
    job: Job[SelectSettings], scan: ScanReader, stream: Stream, records: list[_FrameRecord], border: BorderMask
) -> None:
    """Score `records` in place, store the candidates' images, and set the candidates' rejection reasons."""
    if not records:
        return
    encoder = ViewEncoder(scan, stream)

    def encode_row(candidate: _DecodedFrame) -> ImageTableRow:
        record, image = candidate
        assert record.camera
        return encoder.encode_video_frame(record.time_ns, image, record.camera.pinhole.size)

    rows = parallel_map(encode_row, _iter_candidates(scan, stream, records, border))
    write_image_table(job.create_output_path(artifacts.get_image_table_name(stream)), encoder.columns, rows)
    candidates = [record for record in records if record.chosen]
    times_ns = np.array([record.time_ns for record in candidates])
    scores = [frame_scoring.FrameScore(record.sharpness, record.texture) for record in candidates]
    reasons = frame_scoring.get_rejection_reasons(times_ns, scores, job.settings)
    for record, reason in zip(candidates, reasons, strict=True):
        record.rejection = reason


def _iter_candidates(
    scan: ScanReader, stream: Stream, records: list[_FrameRecord], border: BorderMask
) -> Iterator[_DecodedFrame]:
    """Decode and score the video, and yield the sharpest usable frame of each window.

    A window without a usable frame yields nothing, but still gets a candidate to record the rejection reason.
    """

    def update_score(decoded: _DecodedFrame) -> _DecodedFrame:
        record, image = decoded
        score = frame_scoring.score_frame(*video.extract_luma(image), border)
        record.sharpness = score.sharpness
        record.texture = score.texture
        return decoded

    def get_rank(decoded: _DecodedFrame) -> tuple[bool, float]:
        record, _ = decoded
        return record.rejection is None, record.sharpness

    images = track(scan.decode_video(stream), f"select {stream}", len(records))
    scored_frames = parallel_map(update_score, zip(records, images, strict=True))
    for _, window_frames in groupby(scored_frames, key=lambda decoded: decoded[0].window):
        record, image = max(window_frames, key=get_rank)
        record.candidate = True
        if record.rejection is None:
            yield record, image


def _mark_held_out_frames(frames: list[Frame], span_ns: tuple[int, int], every_s: float) -> list[Frame]:
    mask = frame_scoring.compute_held_out_mask(np.array([frame.time_ns for frame in frames]), span_ns, every_s)
    return [replace(frame, held_out=bool(is_held_out)) for frame, is_held_out in zip(frames, mask, strict=True)]


def _write_scores(job: Job[SelectSettings], records: list[_FrameRecord]) -> None:
    table = pa.table({column: [getattr(record, column) for record in records] for column in _SCORE_COLUMNS})
    pq.write_table(table, job.create_output_path(artifacts.FRAME_SCORES))


def _format_summary(records_by_stream: list[list[_FrameRecord]], repair: TrajectoryRepair) -> str:
    counts = [
        f"{sum(record.chosen for record in records)} of {len(records)} {records[0].stream}"
        for records in records_by_stream
        if records
    ]
    summary = f"chose {' and '.join(counts)} frames"
    if repair.jump_count:
        summary += f"; repaired {repair.repaired_jump_count} of {repair.jump_count} pose jumps"
    if repair.dropped_pose_count:
        summary += f"; dropped {repair.dropped_pose_count} inconsistent poses"
    return summary
