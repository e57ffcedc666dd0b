"""Detection of a stationary camera. Its pose repeats exactly, as does that of a tracker that has lost tracking."""

from collections.abc import Sequence
from itertools import groupby

import numpy as np

from splatlabel.common.concurrency import sample_evenly
from splatlabel.stages.ingest.capture import CaptureFrame
from splatlabel.stages.ingest.frames import CaptureDecoder

_MIN_DURATION_S = 0.25  # poses are interpolated across a shorter gap
_SAMPLE_COUNT = 12
_DEPTH_TOLERANCE = 0.015  # relative
_MIN_UNCHANGED_FRACTION = 0.6


def find_stationary_spans_ns(decoder: CaptureDecoder) -> list[tuple[int, int]]:
    """Return the first and last time of each run of identical poses during which most of the depth is constant."""
    runs = [list(run) for _, run in groupby(decoder.cameras, key=lambda frame: frame.world_from_camera.tobytes())]
    return [
        (decoder.to_time_ns(run[0].time_s), decoder.to_time_ns(run[-1].time_s))
        for run in runs
        if run[-1].time_s - run[0].time_s >= _MIN_DURATION_S and _has_constant_depth(decoder, run)
    ]


def _has_constant_depth(decoder: CaptureDecoder, frames: Sequence[CaptureFrame]) -> bool:
    sampled_frames = sample_evenly([frame for frame in frames if frame.depth], _SAMPLE_COUNT)
    depths_m = np.array([lidar.depth_m for lidar in map(decoder.try_read_lidar, sampled_frames) if lidar])
    if len(depths_m) < 2:
        return False
    later_m = depths_m[1:]
    is_unchanged = abs(later_m - depths_m[0]) < _DEPTH_TOLERANCE * later_m
    return bool(is_unchanged.sum() > _MIN_UNCHANGED_FRACTION * np.count_nonzero(later_m))
