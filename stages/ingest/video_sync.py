"""Temporal alignment of a video with a capture's poses, when their frame counts differ.

For each candidate offset, pairs of video frames are warped onto each other with the depth and poses that the offset
assigns to them. The correct offset minimises the photometric error.
"""

from collections.abc import Callable, Mapping

import cv2
import numpy as np

from splatlabel.common.array_types import Float32Array, Float64Array, Int64Array, UInt8Array
from splatlabel.common.concurrency import sample_evenly
from splatlabel.common.geometry.camera import Camera, scale_size_to_long_side
from splatlabel.common.image.ops import get_image_size
from splatlabel.common.image.resize import resize_colour, resize_nearest
from splatlabel.common.rrd import video
from splatlabel.stages.ingest.video_file import VideoFile

_PAIR_COUNT = 32
_LONG_SIDE_PX = 384
_SEARCH_RADIUS = 15  # frames
_MAX_PIXEL_ERROR = 30.0  # grey levels
_NOISE_FLOOR = 1.0  # grey levels
_MAX_ERROR_RATIO = 0.97  # an offset is significantly better than another below this ratio of their errors
_MAX_SECTION_ERROR_RATIO = 0.8  # the same, for a section of the video
_MIN_SECTION_PAIRS = 3

type DepthReader = Callable[[int], Float32Array | None]


def estimate_frame_offset(
    video_file: VideoFile,
    frame_indices: Int64Array,
    cameras: Mapping[int, Camera],
    read_depth_m: DepthReader,
    *,
    pair_stride: int,
    missing_count: int,
) -> int:
    """Return the offset that maps the video's `frame_indices` to capture frame numbers.

    `cameras` and `read_depth_m` are indexed by capture frame number. The frames of a pair are `pair_stride` apart.
    `missing_count` is the length of the capture minus that of the video.
    """
    low, high = sorted((0, missing_count))
    offsets = [offset for offset in range(low - 1, high + 2) if min(offset - low, high - offset) <= _SEARCH_RADIUS]
    errors = _compute_pair_errors(video_file, frame_indices, cameras, read_depth_m, offsets, pair_stride)
    total_errors = errors.sum(0)
    best_index, second_index = map(int, np.argsort(total_errors)[:2])
    mismatch = f"it has {len(frame_indices)} frames for {frame_indices[-1] + 1 + missing_count} rows of poses"
    if _has_inconsistent_section(errors, best_index):
        raise video_file.file.make_error(f"{mismatch}, and lacks frames in its middle, as after editing")
    if total_errors[best_index] < _MAX_ERROR_RATIO * total_errors[second_index]:
        return offsets[best_index]
    if abs(missing_count) > 1:
        raise video_file.file.make_error(f"{mismatch}, and photometric alignment cannot determine the offset")
    # The app can lose the first video frame, or the last row.
    default_offset = max(missing_count, 0)
    if total_errors[best_index] < _MAX_ERROR_RATIO * total_errors[offsets.index(default_offset)]:
        return offsets[best_index]
    return default_offset


def _compute_pair_errors(
    video_file: VideoFile,
    frame_indices: Int64Array,
    cameras: Mapping[int, Camera],
    read_depth_m: DepthReader,
    offsets: list[int],
    pair_stride: int,
) -> Float64Array:
    """Return photometric errors, shape (pairs, offsets), of the pairs that have depth and poses at every offset."""
    size = scale_size_to_long_side(*video_file.size, _LONG_SIDE_PX)
    errors = []
    for start in sample_evenly(range(len(frame_indices) - pair_stride), _PAIR_COUNT):
        pair = [start, start + pair_stride]
        hypotheses = []
        for offset in offsets:
            first, second = (frame_indices[pair] + offset).tolist()
            if first in cameras and second in cameras and (depth_m := read_depth_m(first)) is not None:
                hypotheses.append((depth_m, cameras[first], cameras[second]))
        if len(hypotheses) == len(offsets):
            frames = video_file.decode_frames_at(pair)
            first_luma, second_luma = (resize_colour(video.extract_luma(frame)[0], size) for frame in frames)
            errors.append([_compute_photometric_error(first_luma, second_luma, *geometry) for geometry in hypotheses])
    return np.reshape(errors, (-1, len(offsets)))


def _has_inconsistent_section(errors: Float64Array, best_index: int) -> bool:
    """Return whether a leading or trailing run of pairs fits another offset better than the one at `best_index`."""
    section_errors = np.concatenate(
        [(ordered + _NOISE_FLOOR).cumsum(0)[_MIN_SECTION_PAIRS - 1 :] for ordered in (errors, errors[::-1])]
    )
    return bool((section_errors.min(1) < _MAX_SECTION_ERROR_RATIO * section_errors[:, best_index]).any())


def _compute_photometric_error(
    first_luma: UInt8Array, second_luma: UInt8Array, depth_m: Float32Array, first_camera: Camera, second_camera: Camera
) -> float:
    """Return the truncated L1 error in grey levels after warping with the first frame's `depth_m`.

    The median difference is subtracted, which compensates for a change in exposure.
    """
    size = get_image_size(first_luma)
    depth_m = resize_nearest(depth_m, size)
    columns, rows, _ = second_camera.scale_to_size(*size).project_points(first_camera.unproject_depth(depth_m))
    warped = cv2.remap(second_luma.astype(np.float32), columns, rows, cv2.INTER_LINEAR, borderValue=float("nan"))
    differences = (warped - first_luma)[np.isfinite(warped) & (depth_m > 0)]
    if not differences.size:
        return _MAX_PIXEL_ERROR
    return float(abs(differences - np.median(differences)).clip(max=_MAX_PIXEL_ERROR).mean())
