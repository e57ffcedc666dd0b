"""Blur detection by the variance of the Laplacian, and the rules that select and hold out frames."""

from collections.abc import Sequence
from dataclasses import dataclass

import cv2
import numpy as np

from splatlabel.common.array_types import BoolArray, Float64Array, Int64Array, UInt8Array
from splatlabel.common.errors import SkipScan
from splatlabel.common.geometry.camera import scale_size_to_long_side
from splatlabel.common.image.border_mask import BorderMask
from splatlabel.common.image.ops import dilate_mask
from splatlabel.stages.select import SelectSettings

SCORING_SIZE = 640
"""Long side in pixels. It is the ultrawide's native size, so no image is upsampled and one threshold fits both."""
MIN_VIDEO_FRAMES = 200
MIN_KEYFRAMES = 12
_MIN_KEYFRAME_INTERVAL_NS = 150_000_000
_REFERENCE_CONTRAST = 45.0  # the standard deviation of the grey levels in a well-lit room
_TIMESTAMP_JITTER_NS = 4_000_000
_HOLD_OUT_DURATION_NS = 500_000_000
_MEDIAN_RADIUS_NS = 1_100_000_000  # one second, with a margin for irregular keyframes
_INTERIOR = np.s_[1:-1, 1:-1]


@dataclass(frozen=True)
class FrameScore:
    sharpness: float
    """Variance of the Laplacian, for grey levels of 0 to 255."""
    texture: float
    """Standard deviation of the grey levels."""


def score_frame(grey: UInt8Array, gain: float = 1.0, border: BorderMask | None = None) -> FrameScore:
    """Return the score of `grey`, (H, W), without its `border`. `gain` scales its levels to the range 0 to 255."""
    size = scale_size_to_long_side(grey.shape[1], grey.shape[0], SCORING_SIZE)
    resized = cv2.resize(grey, size, interpolation=cv2.INTER_AREA)
    valid_mask = border.get_valid_mask(size) if border else None
    eroded_mask = None if valid_mask is None else (~dilate_mask(~valid_mask, 1)).view(np.uint8)
    laplacian = cv2.Laplacian(resized, cv2.CV_16S)[_INTERIOR]
    _, laplacian_std = cv2.meanStdDev(laplacian, mask=None if eroded_mask is None else eroded_mask[_INTERIOR])
    _, grey_std = cv2.meanStdDev(resized, mask=eroded_mask)
    return FrameScore(sharpness=float(laplacian_std.item() * gain) ** 2, texture=float(grey_std.item() * gain))


def compute_window_indices(times_ns: Int64Array, window_s: float) -> Int64Array:
    """Return the index of each timestamp's window.

    Timestamps fall on multiples of `window_s`, so the windows start slightly earlier to tolerate jitter.
    """
    return (times_ns + _TIMESTAMP_JITTER_NS) // round(window_s * 1e9)


def get_rejection_reasons(times_ns: Int64Array, scores: list[FrameScore], settings: SelectSettings) -> list[str | None]:
    """Return each candidate's rejection reason, or None if it is selected."""
    sharpness = np.array([score.sharpness for score in scores])
    # The variance falls with the square of the contrast, so a dim room would otherwise count as blurred.
    contrast = np.minimum(1, np.array([score.texture for score in scores]) / _REFERENCE_CONTRAST)
    thresholds = np.maximum(
        settings.min_sharpness * contrast**2,
        settings.min_relative_sharpness * _compute_running_median(times_ns, sharpness),
    )
    return [
        "no_texture" if score.texture < settings.min_texture else "blurred" if score.sharpness < threshold else None
        for score, threshold in zip(scores, thresholds, strict=True)
    ]


def _compute_running_median(times_ns: Int64Array, values: Float64Array) -> Float64Array:
    starts = np.searchsorted(times_ns, times_ns - _MEDIAN_RADIUS_NS)
    ends = np.searchsorted(times_ns, times_ns + _MEDIAN_RADIUS_NS, "right")
    return np.array([np.median(values[start:end]) for start, end in zip(starts, ends, strict=True)])


def get_min_frame_count(video_times_ns: Int64Array, settings: SelectSettings) -> int:
    """Return `settings.min_frames`, with `auto` resolved from the frame rate."""
    if settings.min_frames != "auto":
        return settings.min_frames
    is_keyframe_capture = len(video_times_ns) > 1 and np.median(np.diff(video_times_ns)) > _MIN_KEYFRAME_INTERVAL_NS
    return MIN_KEYFRAMES if is_keyframe_capture else MIN_VIDEO_FRAMES


def check_frame_count(frame_count: int, min_frame_count: int, cause: str) -> None:
    if frame_count < min_frame_count:
        raise SkipScan(
            f"{cause}: {frame_count} usable wide frames of the {min_frame_count} required; "
            "--min-frames lowers the minimum"
        )


def check_length(video_times_ns: Sequence[int], settings: SelectSettings) -> None:
    """Raise `SkipScan` if the frames span too few windows, even if all of them are usable."""
    times_ns = np.array(video_times_ns, np.int64)
    window_count = len(np.unique(compute_window_indices(times_ns, settings.window_s)))
    check_frame_count(window_count, get_min_frame_count(times_ns, settings), "it is too short")


def compute_held_out_mask(times_ns: Int64Array, span_ns: tuple[int, int], every_s: float) -> BoolArray:
    """Return which of `times_ns` are held out: one interval every `every_s`, away from both ends of `span_ns`.

    Whole intervals are held out, because the neighbours of a single frame would leak it into training.
    """
    start_ns, end_ns = span_ns
    period_ns = max(round(every_s * 1e9), 2 * _HOLD_OUT_DURATION_NS)
    phase_ns = (times_ns - start_ns - period_ns // 2) % period_ns
    is_interior = (times_ns > start_ns) & (times_ns - phase_ns + 2 * _HOLD_OUT_DURATION_NS < end_ns)
    return np.asarray((phase_ns < _HOLD_OUT_DURATION_NS) & is_interior & (every_s > 0))
