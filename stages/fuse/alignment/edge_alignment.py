"""Colour-to-depth registration within single frames: an occlusion boundary in the depth is an edge in the colour.

Comparing views constrains the registration only weakly, and confuses it with the LiDAR's smoothing.
"""

from dataclasses import dataclass

import cv2
import numpy as np

from splatlabel.common.array_types import BoolArray, Float32Array, Float64Array, UInt8Array
from splatlabel.common.concurrency import parallel_map, sample_evenly
from splatlabel.common.geometry.sensor_model import SensorModel, convert_to_image_coordinates
from splatlabel.common.image.ops import get_image_size
from splatlabel.common.image.resize import resize_colour, resize_nearest
from splatlabel.common.scan.frames import Frame
from splatlabel.stages.fuse.alignment.factors import NoiseModel, PairFactor
from splatlabel.stages.fuse.alignment.parameters import COLOUR, DEPTH, Estimate
from splatlabel.stages.fuse.alignment.residuals import PAIR_CALIBRATION, PAIR_DOF, Residuals
from splatlabel.stages.fuse.alignment.view_graph import ViewGraph

_MAX_FRAME_COUNT = 48
_POINTS_PER_FRAME = 200
_DEPTH_SIZE = 256  # long side, in which offsets are given
_COLOUR_SIZE = 504
_MIN_RELATIVE_STEP = 0.06
_DEPTH_OFFSETS = np.arange(-3, 3.1, 0.5, dtype=np.float32)
_MIN_STEP_CONCENTRATION = 0.75  # of the change over twice that interval, which excludes slanted surfaces
_OFFSET_STEP = 0.5
_COLOUR_OFFSETS = np.arange(-8, 8.1, _OFFSET_STEP, dtype=np.float32)
_CONTRAST_OFFSETS = (_COLOUR_OFFSETS[:-1] + _COLOUR_OFFSETS[1:]) / 2
_SEARCH_SIGMA = 3.0
_ALIGNED_OFFSET = 1.5
_NOISE_CONTRAST = 2.0  # grey levels
_MIN_EDGE_CONTRAST = 8.0
_MIN_PEAK_CONTRAST = 1.8  # times the profile's mean
_MIN_SCORED_POINT_COUNT = 300


@dataclass(frozen=True, kw_only=True, eq=False)
class _DepthEdges:
    """Points on one frame's occlusion boundaries, padded to `_POINTS_PER_FRAME`."""

    coordinates: Float32Array
    """(2, N) image coordinates."""
    normals: Float32Array
    """(2, N): a step of one depth pixel towards the background, in image coordinates. 0 in the padding."""
    near_depth_m: Float32Array
    rgb: UInt8Array


class EdgeFactor(PairFactor):
    """The distances from depth edges to the strongest colour edge near them. Each pair is one anchor, twice."""

    def __init__(self, graph: ViewGraph) -> None:
        anchors = sample_evenly(np.flatnonzero(graph.is_anchor & graph.has_colour).tolist(), _MAX_FRAME_COUNT)
        noise = NoiseModel(sigma=0.003, min_sigma=0.001, max_sigma=0.005, independent_fraction=0.08)
        super().__init__(graph, np.array([anchors, anchors], np.int64).T, noise)
        self._edges = list(parallel_map(self._detect_edges, [graph.knots[index] for index in anchors]))

    def compute_alignment_score(self, estimate: Estimate) -> float | None:
        """Return the colour contrast on the depth edges, relative to that around them, or None without enough edges."""
        batch = slice(None)
        contrasts, has_point = self._sample_contrasts(self._project_edges(estimate, batch)[1], batch)
        if has_point.sum() < _MIN_SCORED_POINT_COUNT:
            return None
        return float(contrasts[has_point][:, abs(_CONTRAST_OFFSETS) < _ALIGNED_OFFSET].mean())

    def compute_residuals(self, estimate: Estimate, batch: slice) -> Residuals:
        points_m, coordinates, z_m = self._project_edges(estimate, batch)
        contrasts, is_valid = self._sample_contrasts(coordinates, batch)
        offsets, peak_contrasts = _locate_peaks(contrasts)
        is_valid &= peak_contrasts > _MIN_PEAK_CONTRAST
        # Radians per depth pixel along each normal, and the direction in the rig frame that measures that angle.
        focal_lengths = self.graph.intrinsics[self.pairs[batch, 0], 0, :, None]
        steps = np.array([edges.normals for edges in self._edges[batch]]) / focal_lengths
        step_lengths = np.linalg.norm(steps, axis=1) + np.float32(1e-9)
        axes = steps / step_lengths[:, None]
        directions = np.concatenate([axes, -(axes * points_m[:, :2]).sum(1, keepdims=True) / z_m[:, None]], 1)
        directions = (directions / z_m[:, None]).astype(np.float32)

        augmented = np.zeros((len(points_m), PAIR_DOF + 1, _POINTS_PER_FRAME), np.float32)
        for columns, sign, sensor in zip((DEPTH, COLOUR), (1, -1), self._create_sensors(estimate, batch), strict=True):
            augmented[:, PAIR_CALIBRATION][:, columns] = (
                sign * sensor.compute_jacobians(coordinates, points_m, directions)[1]
            )
        augmented[:, -1] = -offsets * step_lengths
        # A depth sensor dilates or erodes the foreground, so each frame's mean offset is marginalised.
        is_near = is_valid & (abs(offsets) < _SEARCH_SIGMA)
        augmented -= augmented @ (is_near / np.maximum(is_near.sum(1, keepdims=True), 1)).astype(np.float32)[..., None]
        return Residuals(values=augmented[:, -1:], is_valid=is_valid, jacobians=augmented[:, :-1, None])

    def compute_gates(self, batch: slice) -> Float64Array:
        return np.zeros(len(self.pairs[batch]))

    def _create_sensors(self, estimate: Estimate, batch: slice) -> list[SensorModel]:
        anchors = self.pairs[batch, 0]
        return [
            SensorModel(calibration, self.graph.intrinsics[anchors], self.graph.twists[anchors])
            for calibration in (estimate.calibration.depth, estimate.calibration.colour)
        ]

    def _project_edges(self, estimate: Estimate, batch: slice) -> tuple[Float32Array, Float32Array, Float32Array]:
        """Return the edges' points in the rig frame, and their image coordinates and z-depth in the colour camera."""
        depth_sensor, colour_sensor = self._create_sensors(estimate, batch)
        edges = self._edges[batch]
        points_m = depth_sensor.unproject(
            np.array([frame.coordinates for frame in edges]), np.array([frame.near_depth_m for frame in edges])
        )
        return points_m, *colour_sensor.project(points_m)

    def _sample_contrasts(self, coordinates: Float32Array, batch: slice) -> tuple[Float32Array, BoolArray]:
        """Return each point's (B, N, S) colour gradient along its normal, divided by its mean, and a mask.

        The mask excludes padding, and points with no colour edge near them, which are evidence of nothing.
        """
        profiles = np.array(
            [
                _sample_profiles(edges.rgb, frame_coordinates, edges.normals, _COLOUR_OFFSETS)
                for edges, frame_coordinates in zip(self._edges[batch], coordinates, strict=True)
            ],
            np.float32,
        )
        gradients = np.linalg.norm(np.diff(profiles, axis=2), axis=3) + _NOISE_CONTRAST
        has_point = np.array([edges.normals.any(0) for edges in self._edges[batch]]) & (abs(coordinates).max(1) < 0.48)
        has_point &= gradients.max(2) > _MIN_EDGE_CONTRAST
        return gradients / gradients.mean(2, keepdims=True), has_point

    def _detect_edges(self, frame: Frame) -> _DepthEdges:
        pinhole = frame.camera.pinhole
        depth_m = self.graph.views.read_lidar(frame).depth_m
        if max(depth_m.shape) > _DEPTH_SIZE:
            depth_m = resize_nearest(depth_m, pinhole.scale_to_long_side(_DEPTH_SIZE).size)
        points = np.zeros((5, _POINTS_PER_FRAME), np.float32)
        points[4] = 1
        found = _find_occlusion_boundaries(depth_m)
        found = found[:, sample_evenly(range(found.shape[1]), _POINTS_PER_FRAME)]
        points[:, : found.shape[1]] = found
        rgb = resize_colour(self.graph.views.read_rgb(frame), pinhole.scale_to_long_side(_COLOUR_SIZE).size)
        return _DepthEdges(coordinates=points[:2], normals=points[2:4], near_depth_m=points[4], rgb=rgb)


def _find_occlusion_boundaries(depth_m: Float32Array) -> Float32Array:
    """Return (5, N): the `coordinates`, `normals` and `near_depth_m` of `_DepthEdges`, with sub-pixel precision."""
    size = get_image_size(depth_m)
    log_depth = np.log(np.where(depth_m > 0, depth_m, np.float32("nan")))
    gradients = np.nan_to_num([cv2.Sobel(log_depth, cv2.CV_32F, *order, scale=1 / 8) for order in ((1, 0), (0, 1))])
    quantisation = 10_000
    threshold = quantisation * _MIN_RELATIVE_STEP / float(np.ptp(_DEPTH_OFFSETS))
    gradient_x, gradient_y = (quantisation * gradients.clip(-1, 1)).astype(np.int16)
    rows, columns = np.nonzero(cv2.Canny(gradient_x, gradient_y, threshold, threshold, L2gradient=True))
    if not len(rows):
        return np.zeros((5, 0), np.float32)
    rows, columns = (indices[:: 1 + len(indices) // (10 * _POINTS_PER_FRAME)] for indices in (rows, columns))
    normals = gradients[:, rows, columns] / np.linalg.norm(gradients[:, rows, columns], axis=0)
    normals = (normals / np.array(size)[:, None]).astype(np.float32)
    coordinates = convert_to_image_coordinates(np.c_[columns, rows], size).T
    profiles = _sample_profiles(log_depth, coordinates, normals, _DEPTH_OFFSETS)
    steps = profiles[:, -1] - profiles[:, 0]
    wide_steps = np.diff(_sample_profiles(log_depth, coordinates, normals, 2 * _DEPTH_OFFSETS[[0, -1]]))[:, 0]
    is_boundary = (steps > _MIN_RELATIVE_STEP) & (steps > _MIN_STEP_CONCENTRATION * wide_steps)
    is_boundary &= np.isfinite(profiles).all(1)
    weights = np.square(np.diff(profiles[is_boundary]))
    centroids = weights @ (_DEPTH_OFFSETS[:-1] + _DEPTH_OFFSETS[1:]) / 2 / weights.sum(1)
    normals = normals[:, is_boundary]
    return np.vstack([coordinates[:, is_boundary] + centroids * normals, normals, np.exp(profiles[is_boundary, 0])])


def _sample_profiles(
    image: cv2.typing.MatLike, coordinates: Float32Array, normals: Float32Array, offsets: Float32Array
) -> Float32Array:
    """Return (N, S) or (N, S, C): `image` at `offsets` x `normals` from the (2, N) image `coordinates`."""
    size = np.array(get_image_size(image), np.float32)[:, None, None]
    columns, rows = np.ascontiguousarray((coordinates[..., None] + normals[..., None] * offsets + 0.5) * size - 0.5)
    return np.asarray(cv2.remap(image, columns, rows, cv2.INTER_LINEAR, borderMode=cv2.BORDER_REPLICATE), np.float32)


def _locate_peaks(contrasts: Float32Array) -> tuple[Float32Array, Float32Array]:
    """Return the (B, N) offset and height of each profile's peak, favouring peaks near its centre."""
    is_peak = (contrasts[..., 1:-1] >= contrasts[..., :-2]) & (contrasts[..., 1:-1] >= contrasts[..., 2:])
    window = np.exp(-np.square(_CONTRAST_OFFSETS[1:-1] / _SEARCH_SIGMA) / 2)
    indices = (contrasts[..., 1:-1] * is_peak * window).argmax(2) + 1
    before, peak, after = (np.take_along_axis(contrasts, indices[..., None] + shift, 2)[..., 0] for shift in (-1, 0, 1))
    fractions = ((after - before) / np.maximum(2 * (2 * peak - before - after), 1e-6)).clip(-0.5, 0.5)
    return _CONTRAST_OFFSETS[indices] + _OFFSET_STEP * fractions, peak
