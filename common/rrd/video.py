"""Video as Rerun stores it: one packet per frame, in display order."""

import os
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from fractions import Fraction
from itertools import chain
from pathlib import Path
from typing import cast

import av
import numpy as np
from av.video.frame import PictureType
from av.video.reformatter import ColorRange, Colorspace, Interpolation

from splatlabel.common.array_types import UInt8Array
from splatlabel.common.concurrency import get_cpu_count
from splatlabel.common.image import codecs
from splatlabel.common.image.border_mask import BorderMask
from splatlabel.common.image.resize import resize_colour

_MAX_DECODER_THREADS = 16  # FFmpeg's own limit for an automatic count
AV1, H264, HEVC = (int.from_bytes(name, "big") for name in (b"av01", b"avc1", b"hev1"))
DECODERS = {AV1: "libdav1d", H264: "h264", HEVC: "hevc"}
_BT709 = 1
# With swscale's default flags, the RGB values would be one level too dark.
_UNBIASED_INTERPOLATION = Interpolation.BILINEAR | Interpolation.ACCURATE_RND | Interpolation.FULL_CHR_H_INT


@dataclass(frozen=True)
class VideoSample:
    time_ns: int
    packet: bytes
    is_keyframe: bool


def decode_packets(packets: Iterable[bytes], codec: int = AV1) -> Iterator[av.VideoFrame]:
    """Yield the frames in order. The decoder buffers frames, so match them to packets by index."""
    decoder = cast(av.VideoCodecContext, av.CodecContext.create(DECODERS[codec], "r"))
    decoder.thread_count = min(get_cpu_count(), _MAX_DECODER_THREADS)
    decoder.thread_type = "AUTO"
    for packet in packets:
        yield from decoder.decode(av.Packet(packet))
    yield from decoder.decode(None)


def convert_to_rgb(frame: av.VideoFrame) -> UInt8Array:
    """Return (H, W, 3) RGB, converted with the stream's colour matrix and range."""
    return np.asarray(frame.to_ndarray(format="rgb24", interpolation=_UNBIASED_INTERPOLATION), np.uint8)


def encode_frame_jpeg(frame: av.VideoFrame, size: tuple[int, int], border: BorderMask) -> bytes:
    """Return a wide `frame` as the JPEG that accompanies its labels, at `size` (width, height)."""
    return codecs.encode_jpeg(resize_colour(border.fill_border(convert_to_rgb(frame)), size))


def extract_luma(frame: av.VideoFrame) -> tuple[UInt8Array, float]:
    """Return the (H, W) luma plane, as a view where possible, and the gain that scales it to full range."""
    if frame.format.name not in ("yuv420p", "yuv422p", "yuv444p", "yuvj420p"):
        frame = frame.reformat(format="yuv420p")
    plane = frame.planes[0]
    rows = np.asarray(plane, np.uint8)[: plane.line_size * frame.height].reshape(frame.height, plane.line_size)
    return rows[:, : frame.width], 1.0 if frame.color_range == ColorRange.JPEG else 255 / 219


def encode_frames(
    images: Iterable[tuple[int, UInt8Array | av.VideoFrame]], *, crf: int, keyframe_interval: int
) -> Iterator[VideoSample]:
    """Encode (time_ns, RGB image or decoded frame) pairs as AV1."""
    timed_frames = ((time_ns, _convert_to_bt709(image)) for time_ns, image in images)
    first_time_ns, first_frame = next(timed_frames)
    encoder = _create_encoder(first_frame.width, first_frame.height, crf, keyframe_interval)
    pending_times_ns = deque[int]()

    def encode_frame(frame: av.VideoFrame | None) -> Iterator[VideoSample]:
        for packet in encoder.encode(frame):
            yield VideoSample(pending_times_ns.popleft(), bytes(packet), packet.is_keyframe)

    for index, (time_ns, frame) in enumerate(chain([(first_time_ns, first_frame)], timed_frames)):
        frame.pts = index
        frame.time_base = encoder.time_base
        frame.pict_type = PictureType.NONE
        pending_times_ns.append(time_ns)
        yield from encode_frame(frame)
    yield from encode_frame(None)  # flushes the encoder


def _create_encoder(width: int, height: int, crf: int, keyframe_interval: int) -> av.VideoCodecContext:
    encoder = av.CodecContext.create("libsvtav1", "w")
    encoder.width, encoder.height = width, height
    encoder.pix_fmt = "yuv420p"
    encoder.time_base = Fraction(1, 30)
    encoder.gop_size = keyframe_interval
    encoder.colorspace = _BT709
    encoder.color_range = ColorRange.MPEG
    # Low-delay prediction: no frame references a later one, and there is no temporal filtering.
    encoder.options = {"preset": "11", "crf": str(crf), "svtav1-params": "pred-struct=1"}
    _open_without_realtime_scheduling(encoder)
    return encoder


def _convert_to_bt709(image: UInt8Array | av.VideoFrame) -> av.VideoFrame:
    frame = image if isinstance(image, av.VideoFrame) else av.VideoFrame.from_ndarray(image, format="rgb24")
    return frame.reformat(format="yuv420p", dst_colorspace=Colorspace.ITU709, dst_color_range=ColorRange.MPEG)


def _open_without_realtime_scheduling(encoder: av.CodecContext) -> None:
    """Open `encoder`, and restore the scheduling policy of every thread.

    As root, SVT-AV1 permanently switches its caller to SCHED_FIFO, so later stages would starve other processes.
    """
    policy, priority = os.sched_getscheduler(0), os.sched_getparam(0)
    encoder.open()
    for thread_directory in Path("/proc/self/task").iterdir():
        thread_id = int(thread_directory.name)
        with suppress(ProcessLookupError):
            if os.sched_getscheduler(thread_id) == os.SCHED_FIFO:
                os.sched_setscheduler(thread_id, policy, priority)
