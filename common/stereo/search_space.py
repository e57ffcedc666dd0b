"""The depth hypotheses of each pixel. Hypothesis k is the inverse depth k x `step`.

Only the tiles near a depth edge, a crease or a mismatch are searched, each over its own range.
"""

from typing import NamedTuple

import cv2
import numpy as np

from splatlabel.common.array_types import BoolArray, Float32Array, Int64Array
from splatlabel.common.image.ops import compute_inverse_depth, compute_relative_laplacian, dilate_image, erode_image
from splatlabel.common.image.resize import resize_nearest
from splatlabel.common.kernels.jit import jit
from splatlabel.common.kernels.simd import LANE_COUNT
from splatlabel.common.scan.lidar import BLUR_RADIUS
from splatlabel.common.stereo.reference import ReferenceView

TILE_SIZE = 8
LANE_INDICES = np.arange(LANE_COUNT, dtype=np.float32)
DISPARITY_STEP = 0.6
"""The displacement between consecutive hypotheses, in pixels, in a source view with the ideal baseline."""
_MAX_TRIANGULATION_ANGLE = 0.3  # radians, for the ideal baseline
_MAX_CELL_COUNT = 4_000_000  # bounds the time and memory of a cluttered frame
_MAX_HYPOTHESIS_INDEX = 1000
_MAX_LIDAR_LAPLACIAN = 0.006
_MAX_CURVATURE = 0.003
_EDGE_RADIUS = 4
_RANGE_RADIUS = 12
_NEAR_MARGIN_FACTOR = 1.3
_FAR_MARGIN_FACTOR = 0.97
# A structure that both the prior and the LiDAR missed shows only as a mismatch between the photographs.
_MIN_MISMATCH = 0.4
_MAX_MISMATCH_FRACTION = 0.02  # of the tiles
_MISSED_STRUCTURE_FACTOR = 1.8
_LIDAR_PEAK_WINDOW = np.ones((9, 9), np.uint8)
_MAX_LIDAR_ATTENUATION = 6


class SearchSpace(NamedTuple):
    """The layout of a ragged cost volume, with one array element for each tile. A block is `LANE_COUNT` hypotheses."""

    step: float
    first_hypotheses: Int64Array
    block_counts: Int64Array
    block_offsets: Int64Array
    """The index of the tile's first block in a cost volume."""

    def create_volume(self) -> Float32Array:
        return np.zeros(self.block_counts.sum() * TILE_SIZE**2 * LANE_COUNT, np.float32)


@jit(forceinline=True, _nrt=False)
def locate_pixel(space: SearchSpace, x: int, y: int) -> tuple[int, int, int]:
    """Return a pixel's first hypothesis, its block count, and the index of its first block in a cost volume."""
    tile = y // TILE_SIZE, x // TILE_SIZE
    block_count = space.block_counts[tile]
    offset = space.block_offsets[tile] + (y % TILE_SIZE * TILE_SIZE + x % TILE_SIZE) * block_count
    return space.first_hypotheses[tile], block_count, offset


class SearchPlanner:
    def __init__(self, view: ReferenceView) -> None:
        """`view` must have a prior depth somewhere."""
        inverse_depth = view.inverse_depth
        lidar_edges = resize_nearest(compute_relative_laplacian(view.lidar.depth_m) > _MAX_LIDAR_LAPLACIAN, view.size)
        self._is_free = _compute_tile_maxima((~view.is_fixed).view(np.uint8)) > 0
        self._has_edge = self._find_tiles(~view.is_smooth | lidar_edges | (view.curvature > _MAX_CURVATURE))
        self._maxima = _compute_tile_maxima(dilate_image(inverse_depth, _RANGE_RADIUS))
        lidar_bounds = _compute_tile_maxima(compute_lidar_near_bound(view))
        self._upper_bounds = np.maximum(_NEAR_MARGIN_FACTOR * self._maxima, lidar_bounds)
        far_bound = compute_far_bound(view, _RANGE_RADIUS + _EDGE_RADIUS)
        self._lower_bounds = _FAR_MARGIN_FACTOR * -_compute_tile_maxima(-far_bound)
        median_inverse_depth = np.median(inverse_depth[::4, ::4][inverse_depth[::4, ::4] > 0])
        self.step = float(
            max(
                DISPARITY_STEP * median_inverse_depth / (view.camera.pinhole.fx * _MAX_TRIANGULATION_ANGLE),
                (self._upper_bounds - self._lower_bounds)[self._has_edge].sum() * TILE_SIZE**2 / _MAX_CELL_COUNT,
                self._upper_bounds.max() / _MAX_HYPOTHESIS_INDEX,
            )
        )

    def create_space(self, mismatch: Float32Array) -> SearchSpace:
        """Return the hypotheses of the tiles with an edge, and of those whose prior has the greatest `mismatch`."""
        tile_mismatches = _compute_tile_maxima(mismatch)
        limit = max(_MIN_MISMATCH, float(np.quantile(tile_mismatches * ~self._has_edge, 1 - _MAX_MISMATCH_FRACTION)))
        is_mismatched = self._find_tiles(mismatch > limit) & ~self._has_edge
        upper_bounds = np.where(is_mismatched, _MISSED_STRUCTURE_FACTOR * self._maxima, self._upper_bounds)
        first_hypotheses = np.maximum(self._lower_bounds / self.step - 2, 1).astype(np.int64)
        block_counts = np.ceil((upper_bounds / self.step + 1 - first_hypotheses) / LANE_COUNT).astype(np.int64)
        block_counts *= self._has_edge | is_mismatched
        block_offsets = (block_counts.cumsum().reshape(block_counts.shape) - block_counts) * TILE_SIZE**2
        return SearchSpace(self.step, first_hypotheses, block_counts, block_offsets)

    def _find_tiles(self, mask: BoolArray) -> BoolArray:
        """Return the tiles within `_EDGE_RADIUS` of `mask` whose depth may change."""
        return (_compute_tile_maxima(dilate_image(mask.view(np.uint8), _EDGE_RADIUS)) > 0) & self._is_free


def compute_far_bound(view: ReferenceView, radius: int) -> Float32Array:
    """Return the smallest prior inverse depth within `radius` pixels, ignoring holes."""
    return erode_image(np.where(view.inverse_depth > 0, view.inverse_depth, view.inverse_depth.max()), radius)


def compute_lidar_near_bound(view: ReferenceView) -> Float32Array:
    """Return the largest inverse depth that the LiDAR allows. Its blur attenuates a thin structure's peak."""
    inverse_depth = compute_inverse_depth(view.lidar.depth_m)
    peaks = np.asarray(cv2.morphologyEx(inverse_depth, cv2.MORPH_TOPHAT, _LIDAR_PEAK_WINDOW), np.float32)
    np.minimum(peaks, inverse_depth / 2, out=peaks)
    return resize_nearest(dilate_image(inverse_depth + _MAX_LIDAR_ATTENUATION * peaks, BLUR_RADIUS), view.size)


def _compute_tile_maxima(image: np.ndarray) -> np.ndarray:
    return cv2.dilate(image, np.ones((TILE_SIZE, TILE_SIZE), np.uint8), anchor=(0, 0))[::TILE_SIZE, ::TILE_SIZE]
