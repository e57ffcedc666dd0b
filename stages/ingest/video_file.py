"""Demuxing and decoding of a capture's MP4 or Matroska file."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import islice
from pathlib import Path

import av
import numpy as np
from av.bitstream import BitStreamFilterContext
from av.container import InputContainer

from splatlabel.common.array_types import Int64Array
from splatlabel.common.rrd import video
from splatlabel.stages.ingest.directory import File
from splatlabel.stages.ingest.images import check_size

_PASSTHROUGH_CODECS = {"hevc": video.HEVC, "h264": video.H264}
_MAX_REORDERED_FRAMES = 8  # seeking uses decode order, not presentation order
_MAX_FRAME_STEP = 10**6


class VideoFile:
    def __init__(self, file: File, scratch_directory: Path) -> None:
        self.file = file
        self._path = file.store.fetch(file.name, scratch_directory)
        with self._open_container() as container:
            stream = container.streams.video[0]
            self.size = (stream.codec_context.width, stream.codec_context.height)
            self._codec_name = stream.codec_context.name
            check_size(*self.size)
            packets = (packet for packet in container.demux(stream) if packet.size and not packet.is_corrupt)
            timestamps = [packet.pts for packet in packets if packet.pts is not None]
            if len(timestamps) < max(stream.frames, 2):
                raise ValueError(f"it is truncated after {len(timestamps)} of its {stream.frames} frames")
            time_base_s = float(stream.time_base or 1)
        self._timestamps = np.sort(timestamps)
        self.times_s = self._timestamps * time_base_s
        # Rerun cannot play frames that are stored out of presentation order.
        is_in_order = (np.diff(timestamps) > 0).all()
        self.passthrough_codec = _PASSTHROUGH_CODECS.get(self._codec_name) if is_in_order else None
        """None if the video has to be re-encoded."""

    def get_frame_indices(self, capture_frame_count: int) -> Int64Array:
        """Return each video frame's index in the recording. If timestamps are a counter, a gap is a dropped frame."""
        steps = np.diff(self._timestamps)
        frame_steps = np.rint(steps / max(np.median(steps), 1)).clip(1, _MAX_FRAME_STEP)
        indices = np.cumsum([0, *frame_steps], dtype=np.int64)
        last_index = capture_frame_count - 1
        if len(indices) in (capture_frame_count, capture_frame_count - 1) and indices[-1] != last_index:
            return np.arange(len(indices))
        return indices

    def iter_packets(self, times_ns: Sequence[int]) -> Iterator[video.VideoSample]:
        """Yield the original packets in Annex B format, without the container and its GPS metadata."""
        with self._open_container() as container:
            stream = container.streams.video[0]
            annex_b_filter = BitStreamFilterContext(f"{self._codec_name}_mp4toannexb", stream)
            mp4_packets = (packet for packet in container.demux(stream) if packet.size)
            packets = (packet for mp4_packet in mp4_packets for packet in annex_b_filter.filter(mp4_packet))
            for time_ns, packet in zip(times_ns, packets, strict=False):
                yield video.VideoSample(time_ns, bytes(packet), packet.is_keyframe)

    def decode_frames(self) -> Iterator[av.VideoFrame]:
        with self._open_container() as container:
            container.streams.video[0].codec_context.thread_type = "AUTO"
            decoded_count = 0
            for frame in container.decode(video=0):
                decoded_count += 1
                yield frame
            if decoded_count != len(self._timestamps):
                raise ValueError(f"only {decoded_count} of its {len(self._timestamps)} frames can be decoded")

    def decode_frames_at(self, indices: Sequence[int]) -> list[av.VideoFrame]:
        """Return the frames at `indices`, which should be ascending and close together: there is only one seek."""
        timestamps = self._timestamps[list(indices)].tolist()
        with self._open_container() as container:
            stream = container.streams.video[0]
            stream.codec_context.thread_type = "AUTO"
            container.seek(int(self._timestamps[max(0, indices[0] - _MAX_REORDERED_FRAMES)]), stream=stream)
            frames = list(
                islice((frame for frame in container.decode(stream) if frame.pts in timestamps), len(indices))
            )
            if len(frames) < len(indices):
                raise ValueError(f"its frame {indices[len(frames)]} cannot be decoded")
        return frames

    @contextmanager
    def _open_container(self) -> Iterator[InputContainer]:
        # The edit list would hide Stray Scanner's first frame. The demuxer is fixed, because other container
        # formats can reference further files.
        is_matroska = self.file.name.lower().endswith(".mkv")
        demuxer, options = ("matroska", {}) if is_matroska else ("mov", {"ignore_editlist": "1"})
        try:
            with av.open(f"file:{self._path}", "r", demuxer, options) as container:
                if not container.streams.video or container.streams.video[0].codec_context is None:
                    raise ValueError("it has no video stream")
                yield container
        except av.FFmpegError as error:
            container_name = "a Matroska file" if is_matroska else "an MP4"
            raise self.file.make_error(f"it is truncated or damaged, or not {container_name}") from error
        except ValueError as error:
            raise self.file.make_error(str(error)) from error
