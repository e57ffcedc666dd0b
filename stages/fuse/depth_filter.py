"""Multi-view geometric consistency filter for the per-frame depth maps."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from splatlabel.common.array_types import BoolArray, Float32Array, Int64Array
from splatlabel.common.image import codecs
from splatlabel.common.image.ops import get_image_size, sample_nearest
from splatlabel.common.image.resize import resize_depth, resize_nearest
from splatlabel.common.scan.frames import Frame
from splatlabel.common.scan.image_table import ImageTableReader
from splatlabel.common.scan.views import Views

_SOURCE_VIEW_COUNT = 8
_SOURCE_VIEW_SIZE = 504
_MAX_TIME_DIFFERENCE_NS = 3_000_000_000
_MIN_RELATIVE_BASELINE = 0.04  # of the depth: a closer view repeats the same interpolation error
_RELATIVE_DEPTH_TOLERANCE = 0.015
_RANGE_MARGIN_FACTOR = 1.02
_MIN_VOTES = 2


@dataclass(frozen=True, eq=False)
class _DepthMap:
    depth_m: Float32Array
    measured_mask: BoolArray
    """False where the depth is an estimate: filled in at low LiDAR confidence, or replaced by stereo."""
    fallback_depth_m: Float32Array
    """The depth to use where the source views do not confirm `depth_m`."""


class MultiViewDepthFilter:
    """Clips each frame to its confident LiDAR range, and retains estimated depth only where other views confirm it."""

    def __init__(self, views: Views, depth_table: ImageTableReader, frames: Sequence[Frame]) -> None:
        """`depth_table` has each frame's `depth`, and its `stereo` depth, which is 0 where stereo changed nothing."""
        self._views = views
        self._depth_table = depth_table
        self._frames = frames
        self._times_ns = np.array([frame.time_ns for frame in frames])
        self._positions_m = np.array([frame.camera.position for frame in frames])
        self._get_signed_depth_m = lru_cache(maxsize=96)(self._load_signed_depth_m)

    def filter_depth_m(self, frame: Frame) -> Float32Array:
        """Return the depth of `frame`, (H, W), with 0 at rejected pixels."""
        index = int(np.searchsorted(self._times_ns, frame.time_ns))
        depth_map = self._load_depth_map(index)
        depth_m = depth_map.depth_m
        is_estimated = (depth_m > 0) & ~depth_map.measured_mask
        if not is_estimated.any():
            return depth_m
        points_world = frame.camera.unproject_depth(depth_m)[is_estimated]
        votes = np.zeros(len(points_world), np.int64)
        for source_index in self._select_source_views(index, float(np.median(depth_m[is_estimated]))):
            votes += self._compute_votes(source_index, points_world)
        fallback_depth_m = depth_map.fallback_depth_m[is_estimated]
        depth_m[is_estimated] = np.where(votes >= _MIN_VOTES, depth_m[is_estimated], fallback_depth_m)
        return depth_m

    def _select_source_views(self, index: int, median_depth_m: float) -> list[int]:
        """Return the indices of evenly spaced frames that are close in time to `index` and have enough baseline."""
        baselines_m = np.linalg.norm(self._positions_m - self._positions_m[index], axis=1)
        is_close_in_time = abs(self._times_ns - self._times_ns[index]) <= _MAX_TIME_DIFFERENCE_NS
        candidates = np.flatnonzero((baselines_m >= _MIN_RELATIVE_BASELINE * median_depth_m) & is_close_in_time)
        return [int(group[len(group) // 2]) for group in np.array_split(candidates, _SOURCE_VIEW_COUNT) if len(group)]

    def _compute_votes(self, source_index: int, points_world: Float32Array) -> Int64Array:
        """Return a source view's vote on each of `points_world`, (N, 3).

        It is 2 for a consistent measurement, 1 for a consistent estimate, -1 for a free-space violation, or else 0.
        """
        signed_depth_m = self._get_signed_depth_m(source_index)
        camera = self._frames[source_index].camera.scale_to_size(*get_image_size(signed_depth_m))
        columns, rows, z_m = camera.project_points(points_world)
        samples_m = sample_nearest(signed_depth_m, columns, rows)
        tolerance_m = _RELATIVE_DEPTH_TOLERANCE * z_m
        is_measured = samples_m > 0
        is_consistent = (samples_m != 0) & (abs(abs(samples_m) - z_m) <= tolerance_m)
        is_in_free_space = is_measured & (samples_m > z_m + 4 * tolerance_m)
        return np.asarray(is_consistent * (1 + is_measured) - is_in_free_space)

    def _load_signed_depth_m(self, index: int) -> Float32Array:
        """Return a frame's depth at `_SOURCE_VIEW_SIZE`, negated where it is an estimate."""
        depth_map = self._load_depth_map(index)
        size = self._frames[index].camera.pinhole.scale_to_long_side(_SOURCE_VIEW_SIZE).size
        signs = np.where(resize_nearest(depth_map.measured_mask, size), 1, -1).astype(np.float32)
        return resize_depth(depth_map.depth_m, size) * signs

    def _load_depth_map(self, index: int) -> _DepthMap:
        """Return a frame's depth, clipped to its farthest LiDAR measurement and overlaid with the stereo depth."""
        frame = self._frames[index]
        lidar = self._views.read_lidar(frame)
        depth_m = codecs.decode_depth(self._depth_table.read(frame.time_ns, "depth"))
        depth_m[depth_m > _RANGE_MARGIN_FACTOR * lidar.depth_m[lidar.measured_mask].max(initial=0)] = 0
        measured_mask = resize_nearest(lidar.measured_mask, get_image_size(depth_m))
        stereo_depth_m = codecs.decode_depth(self._depth_table.read(frame.time_ns, "stereo"))
        return _DepthMap(
            depth_m=np.where(stereo_depth_m > 0, stereo_depth_m, depth_m),
            measured_mask=measured_mask & (stereo_depth_m == 0),
            fallback_depth_m=depth_m * measured_mask,
        )
