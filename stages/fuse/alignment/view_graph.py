"""The views whose poses are optimised, and their depth.

A *knot* is a view with a pose of its own: a chosen wide frame, or a LiDAR frame with no such frame near it, as on a
blank wall. An *anchor* is a training knot that other knots are compared with.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from scipy.spatial.transform import Rotation

from splatlabel.common.array_types import BoolArray, Float32Array, Float64Array, Int64Array
from splatlabel.common.concurrency import parallel_map
from splatlabel.common.geometry.sensor_model import create_coordinate_grid, pack_intrinsics
from splatlabel.common.geometry.trajectory import find_nearest_timestamps
from splatlabel.common.image.ops import apply_mask, dilate_mask
from splatlabel.common.scan.camera_motion import CameraMotion
from splatlabel.common.scan.depth_correction import PLANE_GRID_SIZE, LocalPlanes, fit_local_planes
from splatlabel.common.scan.frames import Frame
from splatlabel.common.scan.views import Views

type MotionMaskGetter = Callable[[Frame], BoolArray]
"""Returns a selected wide frame's moving pixels, at the LiDAR's size."""

_ANCHOR_INTERVAL_NS = 350_000_000
_MIN_LIDAR_KNOT_GAP_NS = 120_000_000
_SAMPLE_COUNT = 256
_MOTION_MASK_MARGIN = 2  # LiDAR pixels


def subsample_by_time(frames: Sequence[Frame]) -> list[Frame]:
    """Return the greedy subset of `frames` that are at least `_ANCHOR_INTERVAL_NS` apart."""
    subset = list(frames[:1])
    for frame in frames:
        if frame.time_ns - subset[-1].time_ns >= _ANCHOR_INTERVAL_NS:
            subset.append(frame)
    return subset


@dataclass(frozen=True, kw_only=True, eq=False)
class DepthSamples:
    """Points on the planar cells of B depth frames. A frame with too few is padded with zero `coefficients`."""

    coordinates: Float32Array
    """(B, 2, N) image coordinates."""
    coefficients: Float32Array
    """(B, 3, N), as in `LocalPlanes`."""


class ViewGraph:
    """The K knots in time order. Every array is indexed by knot."""

    def __init__(self, views: Views, distance_m: float, get_motion_mask: MotionMaskGetter) -> None:
        self.views = views
        self.distance_m = distance_m
        self._get_motion_mask = get_motion_mask
        self.knots = _select_knots(views)
        self.motion = CameraMotion(views.frames)
        self.times_ns: Int64Array = np.array([knot.time_ns for knot in self.knots])
        self.tracked_poses: Float64Array = np.array([knot.camera.world_from_camera for knot in self.knots])
        self.intrinsics = pack_intrinsics([knot.camera.pinhole for knot in self.knots])
        self.twists = self.motion.compute_twists(self.times_ns.tolist())
        self.is_training: BoolArray = np.array([knot.is_training for knot in self.knots])
        self.has_colour: BoolArray = np.array([knot.stream == "wide" for knot in self.knots])
        self.is_anchor = self._select_anchors()
        self.path_lengths = self._compute_path_lengths()
        """The tracker's cumulative motion: rotation in radians, plus translation in units of `distance_m`."""
        self._grid_size = self.knots[0].camera.pinhole.scale_to_long_side(PLANE_GRID_SIZE).size
        self._anchor_rows = np.cumsum(self.is_anchor) - 1
        self._load_depth()

    def read_static_depth_m(self, knot: Frame) -> Float32Array:
        """Return the measured LiDAR depth of `knot`, with 0 on moving pixels."""
        lidar = self.views.read_lidar(knot)
        mask = lidar.measured_mask
        if knot.stream == "wide":
            mask &= ~self.read_motion_mask(knot)
        return apply_mask(lidar.depth_m, mask)

    def read_motion_mask(self, frame: Frame) -> BoolArray:
        return dilate_mask(self._get_motion_mask(frame), _MOTION_MASK_MARGIN)

    def look_up_planes(self, anchor_indices: Int64Array, coordinates: Float32Array) -> tuple[Float32Array, BoolArray]:
        """Return the (B, 3, N) plane coefficients of B anchors at (B, 2, N) image `coordinates`, and `is_planar`.

        The coefficients are 0 outside the image.
        """
        width, height = self._grid_size
        is_inside = abs(coordinates).max(1) < 0.4999
        cells = ((coordinates * is_inside[:, None] + 0.5) * np.array([[width], [height]], np.float32)).astype(np.int64)
        indices = (self._anchor_rows[anchor_indices, None] * height + cells[:, 1]) * width + cells[:, 0]
        coefficients = self._anchor_coefficients.reshape(-1, 3).take(indices, 0).swapaxes(1, 2)
        return np.ascontiguousarray(coefficients) * is_inside[:, None], self._anchor_is_planar.take(indices) & is_inside

    def _select_anchors(self) -> BoolArray:
        anchors = {
            anchor
            for stream in ("wide", "lidar")
            for anchor in subsample_by_time([knot for knot in self.knots if knot.is_training and knot.stream == stream])
        }
        return np.array([knot in anchors for knot in self.knots])

    def _compute_path_lengths(self) -> Float64Array:
        steps = np.linalg.inv(self.tracked_poses[:-1]) @ self.tracked_poses[1:]
        angles = Rotation.from_matrix(steps[:, :3, :3]).magnitude()
        return np.cumulative_sum(
            angles + np.linalg.norm(steps[:, :3, 3], axis=1) / self.distance_m, include_initial=True
        )

    def _load_depth(self) -> None:
        """Keep a few samples of every knot, and the whole grid of the anchors only, which bounds the memory."""
        width, height = self._grid_size
        grid = create_coordinate_grid(self._grid_size).reshape(2, -1)
        self._anchor_coefficients = np.zeros((self.is_anchor.sum(), height, width, 3), np.float32)
        self._anchor_is_planar = np.zeros((self.is_anchor.sum(), height, width), np.bool_)
        self.samples = DepthSamples(
            coordinates=np.zeros((len(self.knots), 2, _SAMPLE_COUNT), np.float32),
            coefficients=np.zeros((len(self.knots), 3, _SAMPLE_COUNT), np.float32),
        )

        def fit_planes(knot: Frame) -> LocalPlanes:
            return fit_local_planes(self.read_static_depth_m(knot), self._grid_size)

        for index, planes in enumerate(parallel_map(fit_planes, self.knots)):
            cells = np.random.default_rng(index).permutation(np.flatnonzero(planes.is_planar))[:_SAMPLE_COUNT]
            self.samples.coordinates[index, :, : len(cells)] = grid[:, cells]
            self.samples.coefficients[index, :, : len(cells)] = planes.coefficients.reshape(-1, 3)[cells].T
            if self.is_anchor[index]:
                self._anchor_coefficients[self._anchor_rows[index]] = planes.coefficients
                self._anchor_is_planar[self._anchor_rows[index]] = planes.is_planar


def _select_knots(views: Views) -> list[Frame]:
    wide = views.get_chosen_frames("wide")
    lidar = views.get_chosen_frames("lidar")
    wide_times_ns, lidar_times_ns = (np.array([frame.time_ns for frame in frames]) for frames in (wide, lidar))
    is_covered = find_nearest_timestamps(wide_times_ns, lidar_times_ns, _MIN_LIDAR_KNOT_GAP_NS) >= 0
    uncovered = [frame for frame, has_wide_frame in zip(lidar, is_covered, strict=True) if not has_wide_frame]
    return sorted(wide + uncovered, key=lambda frame: frame.time_ns)


def evaluate_planes(coefficients: Float32Array, coordinates: Float32Array) -> tuple[Float32Array, BoolArray]:
    """Return the (B, N) raw depth of (B, 3, N) planes at image `coordinates`, and its validity. Invalid depth is 1."""
    inverse_depth = (coefficients[:, :2] * coordinates).sum(1) + coefficients[:, 2]
    is_valid = inverse_depth > 1e-3
    return np.reciprocal(np.where(is_valid, inverse_depth, np.float32(1))), is_valid
