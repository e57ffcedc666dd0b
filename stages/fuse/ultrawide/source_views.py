"""Select the source views for the stereo of one ultrawide keyframe."""

from collections.abc import Sequence

import numpy as np

from splatlabel.common.array_types import BoolArray, Float32Array
from splatlabel.common.concurrency import sample_evenly
from splatlabel.common.geometry.camera import Camera
from splatlabel.common.image.resize import resize_nearest
from splatlabel.common.scan.frames import Frame

_MAX_SOURCE_COUNT = 10
_MAX_CANDIDATE_COUNT = 80
_SAMPLE_IMAGE_SIZE = 32
# Relative to the scan's median depth.
_MIN_BASELINE = 0.04
_MAX_BASELINE = 0.45
_MAX_AXIS_ANGLE = np.radians(70)
_BEST_PARALLAX = np.radians(12)
_REDUNDANCY_FACTOR = 0.6  # scales a pixel's weight for each selected source that sees it


def select_sources(reference: Frame, mask: BoolArray, frames: Sequence[Frame], distance_m: float) -> list[Frame]:
    """Greedily select from `frames` those that see the pixels of `mask`, taken at `distance_m`, with most parallax."""
    mask = resize_nearest(mask, reference.camera.pinhole.scale_to_long_side(_SAMPLE_IMAGE_SIZE).size)
    points_world = reference.camera.unproject_depth(np.full(mask.shape, distance_m, np.float32))[mask]
    candidates = [frame for frame in frames if _is_candidate(reference.camera, frame.camera, distance_m)]
    candidates = sample_evenly(candidates, _MAX_CANDIDATE_COUNT)
    if not candidates:
        return []
    scores = np.array([_score_points(reference.camera, frame.camera, points_world) for frame in candidates])
    positions_m = np.array([frame.camera.position for frame in candidates])
    sources: list[Frame] = []
    while len(sources) < _MAX_SOURCE_COUNT and scores.any():
        best = scores.sum(1).argmax()
        sources.append(candidates[best])
        scores[:, scores[best] > 0] *= _REDUNDANCY_FACTOR
        scores[np.linalg.norm(positions_m - positions_m[best], axis=1) < _MIN_BASELINE * distance_m / 2] = 0
    return sources


def _is_candidate(reference: Camera, source: Camera, distance_m: float) -> bool:
    baseline = np.linalg.norm(source.position - reference.position) / distance_m
    axis_cosine = source.world_from_camera[:3, 2] @ reference.world_from_camera[:3, 2]
    return bool(_MIN_BASELINE < baseline < _MAX_BASELINE and axis_cosine > np.cos(_MAX_AXIS_ANGLE))


def _score_points(reference: Camera, source: Camera, points_world: Float32Array) -> Float32Array:
    """Return a score from 0 to 1 for the parallax of each of the (N, 3) `points_world`, and 0 outside `source`."""
    columns, rows, _ = source.project_points(points_world)
    is_visible = (columns > 0) & (columns < source.pinhole.width - 1) & (rows > 0) & (rows < source.pinhole.height - 1)
    first, second = (points_world - camera.position for camera in (reference, source))
    ratios = np.arctan2(np.linalg.norm(np.cross(first, second), axis=1), (first * second).sum(1)) / _BEST_PARALLAX
    return np.asarray(is_visible * ratios * np.exp(1 - ratios), np.float32)
