"""Correspondences between views: Shi-Tomasi corners, tracked by pyramidal Lucas-Kanade (KLT).

Corners are detected in anchors, where the LiDAR gives their depth. A query view is first warped onto the anchor with
that depth and the current poses, so that the remaining optical flow is due to the error of those poses alone.
"""

from dataclasses import dataclass, replace
from functools import lru_cache

import cv2
import numpy as np
from scipy.ndimage import distance_transform_edt

from splatlabel.common.array_types import BoolArray, Float32Array, Float64Array, Int64Array, UInt8Array
from splatlabel.common.concurrency import parallel_map
from splatlabel.common.geometry.camera import Camera, scale_size_to_long_side
from splatlabel.common.geometry.sensor_model import convert_to_image_coordinates
from splatlabel.common.image.ops import compute_local_depth_range, get_image_size, sample_nearest
from splatlabel.common.image.resize import resize_colour, resize_nearest
from splatlabel.common.progress import track
from splatlabel.common.scan.frames import Frame
from splatlabel.stages.fuse.alignment.parameters import Estimate
from splatlabel.stages.fuse.alignment.view_graph import ViewGraph, evaluate_planes

_MATCHING_SIZE = 504
_MAX_CORNERS = 120
_MIN_CORNER_STRENGTH = 4e-4  # OpenCV's minimum eigenvalue at a gradient of 2.5 grey levels per pixel
_KLT_WINDOW_SIZE = 15
_MAX_RELATIVE_DEPTH_STEP = 0.08  # within a corner's window
_MAX_RELATIVE_KLT_ERROR = 0.6  # of the corner's contrast
_NORMALISED_CONTRAST = 40.0
_CACHED_ANCHOR_COUNT = 192  # more than the anchors of loop closures


@dataclass(frozen=True, kw_only=True, eq=False)
class FeatureMatches:
    """The corners of B pairs of views, padded to N each."""

    pairs: Int64Array
    """(B, 2): the anchor's index in the knots, and the query's index in the query frames."""
    anchor_coordinates: Float32Array
    """(B, 2, N) image coordinates."""
    query_coordinates: Float32Array
    is_expected: BoolArray
    """(B, N): the corner is stronger than image noise, and its depth and the poses put it inside the query."""
    is_tracked: BoolArray
    """(B, N): KLT found the corner in the query."""


@dataclass(frozen=True, kw_only=True, eq=False)
class _AnchorFeatures:
    normalised_grey: UInt8Array
    depth_m: Float32Array
    corner_pixels: Float32Array
    """(N, 2), as (column, row)."""
    contrasts: Float64Array
    """(N,): the mean deviation in each corner's window of `normalised_grey`. It is low where there is only noise."""
    is_strong: BoolArray
    """(N,): the corner is stronger than image noise, and has a depth."""


class FeatureMatcher:
    def __init__(self, graph: ViewGraph) -> None:
        self._graph = graph
        self._get_features = lru_cache(maxsize=_CACHED_ANCHOR_COUNT)(self._extract_features)

    def match_knots(self, estimate: Estimate, pairs: Int64Array) -> FeatureMatches:
        """Match the `pairs` of knots."""
        queries = {index: self._pose_knot(estimate, index) for index in np.unique(pairs[:, 1]).tolist()}
        return self.match_frames(estimate, pairs, queries)

    def match_frames(self, estimate: Estimate, pairs: Int64Array, queries: dict[int, Frame]) -> FeatureMatches:
        """Match `pairs` of a knot's index and a key of `queries`, whose cameras are in the world of `estimate`."""
        shape = len(pairs), _MAX_CORNERS
        matches = FeatureMatches(
            pairs=pairs,
            anchor_coordinates=np.zeros((shape[0], 2, shape[1]), np.float32),
            query_coordinates=np.zeros((shape[0], 2, shape[1]), np.float32),
            is_expected=np.zeros(shape, np.bool_),
            is_tracked=np.zeros(shape, np.bool_),
        )

        def match_query(query_index: int) -> None:
            query = queries[query_index]
            grey = convert_to_matching_grey(self._graph.views.read_rgb(query))
            is_moving = self._graph.read_motion_mask(self._graph.knots[query_index]) if query.stream == "wide" else None
            for row in np.flatnonzero(pairs[:, 1] == query_index).tolist():
                self._match_pair(estimate, query.camera, grey, matches, row)
                if is_moving is not None:
                    _exclude_masked_corners(matches, row, is_moving)

        for _ in track(parallel_map(match_query, queries), "match features", len(queries)):
            pass
        return matches

    def _pose_knot(self, estimate: Estimate, index: int) -> Frame:
        knot = self._graph.knots[index]
        return replace(knot, camera=Camera(knot.camera.pinhole, estimate.poses[index]))

    def _match_pair(
        self, estimate: Estimate, query_camera: Camera, query_grey: UInt8Array, matches: FeatureMatches, row: int
    ) -> None:
        """Track the anchor's corners into the query, and write them to `row` of `matches`."""
        anchor_index = int(matches.pairs[row, 0])
        features = self._get_features(anchor_index)
        corners = features.corner_pixels
        if not len(corners):
            return
        anchor_size, query_size = get_image_size(features.normalised_grey), get_image_size(query_grey)
        depth_m = features.depth_m * (1 + estimate.calibration.depth_correction.scale)
        points_world = self._pose_knot(estimate, anchor_index).camera.unproject_depth(depth_m)
        column_map, row_map = (
            cv2.resize(coordinates, anchor_size)
            for coordinates in query_camera.scale_to_size(*query_size).project_points(points_world)[:2]
        )

        def map_to_query(pixels: cv2.typing.MatLike) -> tuple[Float64Array, BoolArray]:
            mapped = np.c_[_sample_bilinear(column_map, pixels), _sample_bilinear(row_map, pixels)]
            margin = _KLT_WINDOW_SIZE / 2
            return mapped, np.asarray(((mapped > margin) & (mapped < np.array(query_size) - margin)).all(1))

        _, is_visible = map_to_query(corners)
        corners = corners[is_visible]
        if not (count := len(corners)):
            return
        warped_grey = cv2.remap(query_grey, column_map, row_map, cv2.INTER_LINEAR, borderMode=cv2.BORDER_REPLICATE)
        warped_pixels, status, errors = cv2.calcOpticalFlowPyrLK(
            features.normalised_grey,
            _normalise_local_contrast(warped_grey),
            corners,
            corners.copy(),
            winSize=(_KLT_WINDOW_SIZE, _KLT_WINDOW_SIZE),
            maxLevel=2,
        )
        pixels, is_inside = map_to_query(warped_pixels)
        is_tracked = (
            is_inside & (status[:, 0] > 0) & (errors[:, 0] < _MAX_RELATIVE_KLT_ERROR * features.contrasts[is_visible])
        )
        matches.anchor_coordinates[row, :, :count] = convert_to_image_coordinates(corners, anchor_size).T
        matches.query_coordinates[row, :, :count] = convert_to_image_coordinates(pixels, query_size).T * is_tracked
        matches.is_expected[row, :count] = features.is_strong[is_visible]
        matches.is_tracked[row, :count] = is_tracked

    def _extract_features(self, knot_index: int) -> _AnchorFeatures:
        """Detect corners where the LiDAR depth is measured, static and continuous."""
        frame = self._graph.knots[knot_index]
        depth_m = self._graph.views.read_lidar(frame).depth_m
        grey = convert_to_matching_grey(self._graph.views.read_rgb(frame))
        size = get_image_size(grey)
        min_depth_m, max_depth_m = compute_local_depth_range(depth_m, 4)
        is_continuous = max_depth_m < (1 + _MAX_RELATIVE_DEPTH_STEP) * min_depth_m
        mask = resize_nearest((self._graph.read_static_depth_m(frame) > 0) & is_continuous, size).astype(np.uint8)
        margin = _KLT_WINDOW_SIZE
        mask[:margin] = mask[-margin:] = mask[:, :margin] = mask[:, -margin:] = 0
        corners, strengths = cv2.goodFeaturesToTrackWithQuality(
            grey, _MAX_CORNERS, qualityLevel=0.003, minDistance=max(size) / 24, mask=mask, blockSize=5
        )
        corner_pixels = np.asarray([] if corners is None else corners, np.float32).reshape(-1, 2)
        coordinates = convert_to_image_coordinates(corner_pixels, size).T[None]
        _, has_plane = evaluate_planes(self._graph.look_up_planes(np.array([knot_index]), coordinates)[0], coordinates)
        normalised_grey = _normalise_local_contrast(grey)
        contrasts = cv2.blur(abs(normalised_grey - np.float32(128)), (_KLT_WINDOW_SIZE, _KLT_WINDOW_SIZE))
        return _AnchorFeatures(
            normalised_grey=normalised_grey,
            depth_m=_fill_holes(depth_m),
            corner_pixels=corner_pixels,
            contrasts=np.minimum(_sample_bilinear(contrasts, corner_pixels), _NORMALISED_CONTRAST),
            is_strong=has_plane[0] & (np.ravel([] if corners is None else strengths) > _MIN_CORNER_STRENGTH),
        )


def _fill_holes(depth_m: Float32Array) -> Float32Array:
    """Return `depth_m` with the nearest depth in its holes, which would otherwise tear the warped image."""
    if depth_m.all() or not depth_m.any():
        return depth_m
    rows, columns = distance_transform_edt(depth_m == 0, return_distances=False, return_indices=True)
    return np.asarray(depth_m[rows, columns])


def _exclude_masked_corners(matches: FeatureMatches, row: int, query_mask: BoolArray) -> None:
    columns, rows = (matches.query_coordinates[row] + 0.5) * np.array(get_image_size(query_mask))[:, None] - 0.5
    is_masked = matches.is_tracked[row] & (sample_nearest(query_mask.astype(np.float32), columns, rows) > 0)
    matches.is_tracked[row, is_masked] = matches.is_expected[row, is_masked] = False


def convert_to_matching_grey(rgb: UInt8Array) -> UInt8Array:
    grey = np.asarray(cv2.cvtColor(rgb, cv2.COLOR_RGB2GRAY), np.uint8)
    return resize_colour(grey, scale_size_to_long_side(*get_image_size(grey), min(_MATCHING_SIZE, max(grey.shape))))


def _normalise_local_contrast(grey: cv2.typing.MatLike) -> UInt8Array:
    """Return `grey` with a uniform local mean and contrast, because the exposure differs between views."""
    levels = grey.astype(np.float32)
    window = (2 * _KLT_WINDOW_SIZE + 1,) * 2
    high_pass = levels - cv2.blur(levels, window)
    normalised = _NORMALISED_CONTRAST * high_pass / (cv2.blur(abs(high_pass), window) + 1) + 128
    return np.asarray(normalised.clip(0, 255), np.uint8)


def _sample_bilinear(image: cv2.typing.MatLike, pixels: cv2.typing.MatLike) -> Float64Array:
    """Return `image` at `pixels`, (N, 2). `cv2.remap` would round the coordinates to 1/32 of a pixel."""
    clipped = np.nan_to_num(pixels).clip(0, np.array(get_image_size(image)) - 1.001)
    x, y = clipped.astype(int).T
    x_fraction, y_fraction = (clipped % 1).T
    upper, lower = (image[row, x] * (1 - x_fraction) + image[row, x + 1] * x_fraction for row in (y, y + 1))
    return np.asarray(upper * (1 - y_fraction) + lower * y_fraction, np.float64)
