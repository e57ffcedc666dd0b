"""Conversion of a capture's colour frames to the video stream of a source layer."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from splatlabel.common.array_types import Float32Array, Int64Array
from splatlabel.common.progress import track
from splatlabel.common.rrd import video
from splatlabel.stages.ingest.capture import CaptureFrame
from splatlabel.stages.ingest.frames import CaptureDecoder
from splatlabel.stages.ingest.video_file import VideoFile
from splatlabel.stages.ingest.video_sync import estimate_frame_offset
from splatlabel.stages.ingest.video_timestamps import match_timestamps

_MAX_INTER_CODED_PERIOD_S = 0.07
_KEYFRAME_INTERVAL = 30
_SYNC_PAIR_INTERVAL_S = 0.3


@dataclass(frozen=True, kw_only=True)
class EncodedVideo:
    samples: Iterable[video.VideoSample]
    codec: int
    frame_names: dict[int, str]
    """The export's name of each frame, by time in nanoseconds."""

    @property
    def is_passthrough(self) -> bool:
        """Whether the samples are the export's own packets. Re-encoded video is always AV1."""
        return self.codec != video.AV1


def build_encoded_video(decoder: CaptureDecoder, crf: int) -> EncodedVideo:
    if decoder.video_file:
        return _convert_video_file(decoder, decoder.video_file, crf)
    frames = decoder.image_frames
    images = track(decoder.iter_colour_images(frames), "ingest", len(frames))
    return EncodedVideo(
        samples=video.encode_frames(images, crf=crf, keyframe_interval=_choose_keyframe_interval(frames)),
        codec=video.AV1,
        frame_names={decoder.to_time_ns(frame.time_s): frame.name for frame in frames},
    )


def _compute_median_period_s(frames: list[CaptureFrame]) -> float:
    return float(np.median(np.diff([frame.time_s for frame in frames]))) if len(frames) > 1 else 1.0


def _choose_keyframe_interval(frames: list[CaptureFrame]) -> int:
    """Return 1 for sparse frames: inter prediction gains nothing there, and keyframes all have the same quality."""
    return _KEYFRAME_INTERVAL if _compute_median_period_s(frames) < _MAX_INTER_CODED_PERIOD_S else 1


def _convert_video_file(decoder: CaptureDecoder, video_file: VideoFile, crf: int) -> EncodedVideo:
    frame_by_number = {frame.colour: frame for frame in decoder.capture.frames if isinstance(frame.colour, int)}
    numbers = _match_video_frames(decoder, video_file, frame_by_number)
    known_times_ns = [decoder.to_time_ns(frame.time_s) for frame in frame_by_number.values()]
    frame_names = dict(zip(known_times_ns, (frame.name for frame in frame_by_number.values()), strict=True))
    # A video frame without a pose row still has to be decoded, so its time is interpolated.
    interpolated_ns = np.interp(numbers, [min(numbers[0], 0) - 1, *frame_by_number], [0, *known_times_ns])
    times_ns = interpolated_ns.round().astype(np.int64)[numbers <= max(frame_by_number)].tolist()
    if codec := video_file.passthrough_codec:
        return EncodedVideo(samples=video_file.iter_packets(times_ns), codec=codec, frame_names=frame_names)
    images = track(zip(times_ns, video_file.decode_frames(), strict=False), "ingest", len(times_ns))
    samples = video.encode_frames(images, crf=crf, keyframe_interval=_choose_keyframe_interval(decoder.capture.frames))
    return EncodedVideo(samples=samples, codec=video.AV1, frame_names=frame_names)


def _match_video_frames(
    decoder: CaptureDecoder, video_file: VideoFile, frame_by_number: dict[int, CaptureFrame]
) -> Int64Array:
    """Return the capture frame number of each video frame, and count capture frames without one as dropped."""
    capture = decoder.capture
    cameras = {number: decoder.cameras[frame] for number, frame in frame_by_number.items() if frame in decoder.cameras}

    def read_depth_m(number: int) -> Float32Array | None:
        has_depth = number in cameras and frame_by_number[number].depth
        lidar = decoder.try_read_lidar(frame_by_number[number]) if has_depth else None
        return lidar.high_confidence_depth_m if lidar else None

    frame_count = max(frame_by_number) + 1
    times_s = np.array([frame.time_s for frame in frame_by_number.values()])
    assignments = match_timestamps(video_file.times_s, times_s, np.array(list(frame_by_number)))
    numbers = assignments[0] if assignments else video_file.get_frame_indices(frame_count)
    count_error = video_file.file.make_error(f"it has {len(numbers)} frames for {frame_count} rows")
    capture.dropped_frames.check_drop_count(frame_count - len(numbers), count_error)
    missing_count = frame_count - 1 - int(numbers[-1] - numbers[0])
    if missing_count and len(assignments) != 1:
        numbers = numbers - numbers[0]
        pair_stride = max(1, round(_SYNC_PAIR_INTERVAL_S / _compute_median_period_s(capture.frames)))
        numbers = numbers + estimate_frame_offset(
            video_file, numbers, cameras, read_depth_m, pair_stride=pair_stride, missing_count=missing_count
        )
    for number in sorted(frame_by_number.keys() - set(numbers.tolist())):
        capture.dropped_frames.add_frame(frame_by_number[number], count_error)
    return numbers
