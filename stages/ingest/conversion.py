"""Conversion of an export to source layers."""

from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np

from splatlabel.common.array_types import BoolArray
from splatlabel.common.concurrency import sample_evenly
from splatlabel.common.geometry import consistency_check
from splatlabel.common.pipeline.artifacts import IngestResult
from splatlabel.common.pipeline.job import Job
from splatlabel.common.progress import log
from splatlabel.common.rrd.scan_writer import RecordedCamera, Recording, write_source_layers
from splatlabel.common.storage.keys import get_layer_key
from splatlabel.stages.ingest import IngestSettings
from splatlabel.stages.ingest.border import detect_valid_mask
from splatlabel.stages.ingest.capture import Capture
from splatlabel.stages.ingest.frames import CaptureDecoder
from splatlabel.stages.ingest.masks import UserMasks
from splatlabel.stages.ingest.readers import read_segment_capture
from splatlabel.stages.ingest.stationary import find_stationary_spans_ns
from splatlabel.stages.ingest.video_stream import EncodedVideo, build_encoded_video

_BORDER_SAMPLE_COUNT = 16
_MAX_REPORTED_CAUSES = 20


def convert_export(job: Job[IngestSettings]) -> IngestResult:
    download_directory = job.source.get_download_directory(job.scratch_directory)
    capture = read_segment_capture(job.source, download_directory)
    video, mask_count = write_capture_layers(
        capture,
        job.segment,
        lambda layer: job.create_output_path(layer, key=get_layer_key(layer, job.segment)),
        download_directory,
        job.settings,
        check_length=job.check_length,
    )
    return _build_result(capture, video, mask_count, [] if job.settings.check_geometry else ["geometry_unchecked"])


def write_capture_layers(
    capture: Capture,
    segment: str,
    create_layer_path: Callable[[str], Path],
    download_directory: Path,
    settings: IngestSettings,
    *,
    check_length: Callable[[Sequence[int]], None] | None = None,
) -> tuple[EncodedVideo, int]:
    """Write the source layers of `capture`. Return its video, whose samples are then consumed, and its mask count."""
    depth_unit = settings.depth_units_per_metre
    decoder = CaptureDecoder(capture, download_directory, None if depth_unit == "auto" else depth_unit)
    masks = UserMasks(capture, decoder.colour_size, settings.mask_polarity)
    if settings.check_geometry:
        _check_geometry(decoder)
    video = build_encoded_video(decoder, settings.crf)
    if check_length:  # the samples are encoded lazily, which is most of the stage's time
        check_length(sorted(video.frame_names))
    write_source_layers(_build_recording(segment, decoder, video, masks), create_layer_path)
    return video, len(masks)


def _check_geometry(decoder: CaptureDecoder) -> None:
    frames = decoder.depth_frames
    consistency_check.check_geometry(
        np.array([decoder.to_time_ns(frame.time_s) for frame in frames]),
        [decoder.cameras[frame] for frame in frames],
        lambda index: decoder.try_read_lidar(frames[index]),
        name=decoder.capture.directory.url,
        stage="ingest",
        read_depth_units_per_metre=decoder.read_depth_units_per_metre,
    )


def _detect_border(decoder: CaptureDecoder) -> BoolArray | None:
    images = decoder.iter_colour_images(sample_evenly(decoder.image_frames, _BORDER_SAMPLE_COUNT))
    return detect_valid_mask(rgb for _, rgb in images)


def _build_recording(segment: str, decoder: CaptureDecoder, video: EncodedVideo, masks: UserMasks) -> Recording:
    capture = decoder.capture
    times_ns = np.array([decoder.to_time_ns(frame.time_s) for frame in decoder.cameras])
    wide_camera = RecordedCamera(
        samples=video.samples,
        codec=video.codec,
        pinhole_times_ns=times_ns,
        pinholes=[camera.pinhole for camera in decoder.cameras.values()],
        rig_from_camera=np.eye(4),
        frame_names=video.frame_names,
        valid_mask=_detect_border(decoder) if capture.has_black_border else None,
    )
    width, height = decoder.colour_size
    properties = {"uptime_epoch_seconds": decoder.epoch_s, "pose_source": capture.kind, **capture.properties}
    return Recording(
        segment=segment,
        world_up=decoder.world_up,
        properties=properties | {"portrait": height > width},
        pose_times_ns=times_ns,
        world_from_rig=np.array([camera.world_from_camera for camera in decoder.cameras.values()]),
        cameras={"wide": wide_camera},
        lidar_size=decoder.lidar_size,
        lidar=decoder.iter_lidar_images(),
        laser_depths_m=decoder.iter_laser_depths_m(),
        user_masks=((decoder.to_time_ns(frame.time_s), mask) for frame, mask in masks.iter_masks()),
        stationary_spans_ns=find_stationary_spans_ns(decoder),
    )


def _build_result(capture: Capture, video: EncodedVideo, mask_count: int, extra_flags: list[str]) -> IngestResult:
    causes = list(capture.dropped_frames.causes.values())
    untracked_count = sum(not frame.is_tracked for frame in capture.frames)
    summary_parts = [capture.kind, f"{len(capture.frames)} frames", *capture.notices]
    if video.is_passthrough:
        summary_parts.append("video kept")
    if mask_count:
        summary_parts.append(f"{mask_count} masks")
    if causes:
        log.info("  skipped %s%s", causes[0], f", and {len(causes) - 1} more" if len(causes) > 1 else "")
        summary_parts.append(f"{len(causes)} missing or unreadable")
    if untracked_count:
        summary_parts.append(f"{untracked_count} without a pose")
    if "ultrawide_has_no_lens_model" in capture.flags:
        summary_parts.append("ultrawide left out, as it has no lens model")
    return IngestResult(
        summary=", ".join(summary_parts),
        frames=len(capture.frames),
        unreadable_frames=len(causes),
        unreadable=causes[:_MAX_REPORTED_CAUSES],
        untracked_frames=untracked_count,
        flags=[*capture.flags, *extra_flags],
    )
