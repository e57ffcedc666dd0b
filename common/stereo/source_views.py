"""Select and load the source views of multi-view stereo."""

from dataclasses import dataclass
from functools import lru_cache

import cv2
import numpy as np

from splatlabel.common.array_types import BoolArray, Float64Array, Int64Array, UInt8Array
from splatlabel.common.geometry.camera import Camera
from splatlabel.common.image.ops import compute_inverse_depth, dilate_image, get_image_size
from splatlabel.common.image.resize import resize_colour, resize_nearest
from splatlabel.common.scan.frames import Frame
from splatlabel.common.scan.views import Views
from splatlabel.common.stereo.reference import MATCHING_SIZE, ReferenceView

SOURCE_COUNT = 6
DEPTH_CODE_SCALE = 100
"""A source pixel's fourth byte is this factor times the square root of the LiDAR's inverse depth."""
_NARROW_SOURCE_COUNT = 2  # they see the background next to an occlusion boundary
_NARROW_BASELINE_FRACTION = 1 / 3
_CANDIDATE_COUNT = 120  # the nearest in time
_CACHED_VIEW_COUNT = 40
_TIME_CONSTANT_NS = 20e9  # poses drift and objects move
_MAX_SCALE_RATIO = 1.4
_MIN_BASELINE_FRACTION = 0.02
_SAMPLE_GRID_SIZE = (8, 6)
_DIRECTIONS = np.array([[np.cos(angle), np.sin(angle)] for angle in np.arange(6) * np.pi / 3]).T
_INITIAL_COVERAGE = 0.3
_BLUR_SIGMA = 0.95


@dataclass(frozen=True, kw_only=True, eq=False)
class SourceView:
    camera: Camera
    pixels: UInt8Array
    """(H, W, 4): the slightly blurred colour, and a depth code of at least 1 for the occlusion test."""

    def compute_projection(self, reference: Camera) -> Float64Array:
        """Return the (3, 4) matrix from (column, row, 1, 1 / z) in `reference` to this view's homogeneous pixels."""
        source_from_reference = self.camera.camera_from_world @ reference.world_from_camera
        rays_from_pixels = source_from_reference[:3, :3] @ np.linalg.inv(reference.pinhole.to_matrix())
        return np.asarray(self.camera.pinhole.to_matrix() @ np.c_[rays_from_pixels, source_from_reference[:3, 3]])


class SourceViewSelector:
    """Selects among the wide training views. It is thread-safe."""

    def __init__(self, views: Views) -> None:
        self._views = views
        self._frames = views.get_training_frames("wide")
        self._times_ns = np.array([frame.time_ns for frame in self._frames])
        self._cameras_from_world = np.array([frame.camera.camera_from_world for frame in self._frames])
        self._get_source_view = lru_cache(maxsize=_CACHED_VIEW_COUNT)(self._load_source_view)

    def select_views(self, view: ReferenceView, time_ns: int, ideal_baseline_m: float) -> list[SourceView]:
        """Return up to `SOURCE_COUNT` views with parallax.

        Selection is greedy on the sum of log coverage, over sample points and epipolar directions. It thus surrounds
        the reference view, and an occlusion boundary of any orientation leaves its background visible to some source.
        """
        time_gaps_ns = abs(self._times_ns - time_ns)
        indices = np.argsort(time_gaps_ns, kind="stable")[:_CANDIDATE_COUNT]
        indices = indices[time_gaps_ns[indices] > 0]
        baselines_m, is_visible = self._compute_baselines(view, indices)
        ratios = np.maximum(np.linalg.norm(baselines_m, axis=-1) / ideal_baseline_m, 1e-6)
        weights = (
            is_visible * (ratios > _MIN_BASELINE_FRACTION) * np.exp(-time_gaps_ns[indices, None] / _TIME_CONSTANT_NS)
        )
        directions = np.maximum(baselines_m @ _DIRECTIONS, 0) * (weights / (ratios * ideal_baseline_m))[..., None]
        narrow_ratios = ratios / _NARROW_BASELINE_FRACTION
        wide_gains = directions * np.minimum(ratios**1.3, ratios**-2)[..., None]
        narrow_gains = directions * np.minimum(narrow_ratios, 1 / narrow_ratios)[..., None]
        coverage = np.full(directions.shape[1:], _INITIAL_COVERAGE)
        is_available = weights.any(1)
        selected = []
        for gains, count in (wide_gains, SOURCE_COUNT - _NARROW_SOURCE_COUNT), (narrow_gains, _NARROW_SOURCE_COUNT):
            for _ in range(min(count, is_available.sum())):
                best = np.where(is_available, np.log(coverage + gains).sum((1, 2)), -np.inf).argmax()
                selected.append(self._get_source_view(self._frames[indices[best]]))
                coverage += gains[best]
                is_available[best] = False
            coverage *= _INITIAL_COVERAGE
        return selected

    def _compute_baselines(self, view: ReferenceView, indices: Int64Array) -> tuple[Float64Array, BoolArray]:
        """Return, for V frames and N sample points, the (V, N, 2) baselines across the rays, and the visibility."""
        pinhole = view.camera.pinhole
        rays = pinhole.scale_to_size(*_SAMPLE_GRID_SIZE).compute_rays().reshape(-1, 3)
        inverse_depths = resize_nearest(view.inverse_depth, _SAMPLE_GRID_SIZE).ravel()
        sources_from_reference = self._cameras_from_world[indices] @ view.camera.world_from_camera
        x, y, z = np.einsum("vab,nb->avn", sources_from_reference[:, :3], np.c_[rays, inverse_depths])
        columns, rows = pinhole.fx * x + pinhole.cx * z, pinhole.fy * y + pinhole.cy * z
        is_visible = (columns > 0) & (columns < pinhole.width * z) & (rows > 0) & (rows < pinhole.height * z)
        is_visible &= (z > 1 / _MAX_SCALE_RATIO) & (z < _MAX_SCALE_RATIO)
        centres_m = np.linalg.inv(sources_from_reference)[:, None, :3, 3]
        return centres_m[..., :2] - rays[:, :2] * centres_m[..., 2:], is_visible

    def _load_source_view(self, frame: Frame) -> SourceView:
        """A source has up to twice the matching size, so that the nearest pixel is within a quarter of a pixel."""
        rgb = self._views.read_rgb(frame)
        camera = frame.camera.scale_to_long_side(min(2 * MATCHING_SIZE, max(get_image_size(rgb))))
        size = camera.pinhole.size
        pixels = cv2.cvtColor(cv2.GaussianBlur(resize_colour(rgb, size), (5, 5), _BLUR_SIGMA), cv2.COLOR_RGB2RGBA)
        depth_codes = DEPTH_CODE_SCALE * np.sqrt(compute_inverse_depth(self._views.read_lidar(frame).depth_m))
        cv2.insertChannel(cv2.resize(dilate_image(depth_codes.clip(1, 255).astype(np.uint8), 1), size), pixels, 3)
        return SourceView(camera=camera, pixels=np.asarray(pixels, np.uint8))
