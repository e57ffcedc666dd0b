"""Matching of a video's frames to a capture's frames by their timestamps, if the video's are in real time."""

import numpy as np

from splatlabel.common.array_types import Float64Array, Int64Array

_MAX_REGULAR_STEP_RATIO = 1.5
_TOLERANCE = 0.3  # of the shortest frame period
_SEARCH_RADIUS = 15  # frames


def match_timestamps(video_times_s: Float64Array, times_s: Float64Array, numbers: Int64Array) -> list[Int64Array]:
    """Return each assignment of capture frame numbers to the video's frames under which all timestamps agree.

    `times_s` and `numbers` are those of the capture's frames. The assignment with the smallest offset is first.
    The result is empty for evenly spaced `video_times_s`, which may be a counter.
    """
    steps_s = np.diff(video_times_s)
    if len(times_s) < 2 or steps_s.max() <= _MAX_REGULAR_STEP_RATIO * steps_s.min():
        return []
    # Either stream can have lost its first frames.
    offsets_s = np.r_[times_s[:_SEARCH_RADIUS] - video_times_s[0], times_s[0] - video_times_s[1:_SEARCH_RADIUS]]
    offsets_s = sorted(offsets_s, key=lambda offset_s: abs(video_times_s[0] + offset_s - times_s[0]))
    assignments = (_assign_numbers(video_times_s + offset_s, times_s, numbers) for offset_s in offsets_s)
    return [assignment for assignment in assignments if assignment is not None]


def _assign_numbers(video_times_s: Float64Array, times_s: Float64Array, numbers: Int64Array) -> Int64Array | None:
    """Return None if a video frame lies between two consecutive capture frames. Surplus frames continue the count."""
    tolerance_s = _TOLERANCE * np.min(np.diff(times_s) / np.diff(numbers))
    is_early = video_times_s < times_s[0] - tolerance_s
    is_late = video_times_s > times_s[-1] + tolerance_s
    assigned = np.rint(np.interp(video_times_s, times_s, numbers)).astype(np.int64)
    assigned += np.cumsum(is_late) - np.cumsum(is_early[::-1])[::-1]
    has_row = np.isin(assigned, numbers)
    errors_s = abs(np.interp(assigned, numbers, times_s) - video_times_s)[has_row]
    is_consistent = (errors_s <= tolerance_s).all() and (np.diff(assigned) > 0).all()
    return assigned if is_consistent and 2 * has_row.sum() > min(len(assigned), len(numbers)) else None
