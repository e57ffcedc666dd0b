"""Dividing a dataset's frames into training and validation frames that share no scan, or else no time span."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from splatlabel.common.array_types import Int64Array
from splatlabel.common.errors import InputError
from splatlabel.common.layers.filters import Split

_VALIDATION_SCAN_FRACTION = 0.1
# Fractions of a single scan's frames. The gap separates the two spans, because consecutive frames are nearly equal.
_TRAINING_FRAME_FRACTION = 0.7
_GAP_FRAME_FRACTION = 0.1


class FrameSplit(NamedTuple):
    training_indices: Int64Array
    validation_indices: Int64Array
    description: str
    """Names the validation frames."""


def split_frames(
    frame_counts: Mapping[str, int], splits: Mapping[str, Split], validation_segments: Sequence[str] = ()
) -> FrameSplit:
    """Return sample indices, given each scan's frame count and split in the dataset's order.

    The validation scans are `validation_segments`, or else those of the split `val`. If either split has no scan, they
    are the last tenth of the scans.
    """
    segments = list(frame_counts)
    if unknown_segments := sorted(set(validation_segments) - set(segments)):
        raise InputError(f"--val-segment {unknown_segments[0]} is not a selected scan", "check the id and the filters")
    if set(validation_segments) == set(segments):
        raise InputError("--val-segment leaves no scan to train on", "name fewer scans, or omit it")
    if len(segments) == 1:
        return _split_time_span(segments[0], frame_counts[segments[0]])
    held_out = set(validation_segments) or {segment for segment in segments if splits[segment] == "val"}
    if len(held_out) in (0, len(segments)):
        held_out = set(segments[-max(1, round(_VALIDATION_SCAN_FRACTION * len(segments))) :])
    is_validation = np.repeat([segment in held_out for segment in segments], list(frame_counts.values()))
    description = min(held_out) + (f" and {len(held_out) - 1} more scans" if len(held_out) > 1 else "")
    return FrameSplit(np.flatnonzero(~is_validation), np.flatnonzero(is_validation), description)


def _split_time_span(segment: str, frame_count: int) -> FrameSplit:
    training_count = int(_TRAINING_FRAME_FRACTION * frame_count)
    validation_start = training_count + max(1, round(_GAP_FRAME_FRACTION * frame_count))
    if validation_start >= frame_count:
        raise InputError(f"{segment}: {frame_count} frames are too few to train and validate on", "label more scans")
    return FrameSplit(np.arange(training_count), np.arange(validation_start, frame_count), f"the end of {segment}")
