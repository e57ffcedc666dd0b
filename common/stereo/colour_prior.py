"""A pixel probably lies on the plane of a nearby surface of its own colour.

Matching cannot tell this for a blank wall, which is photoconsistent at the depth of anything in front of it.
"""

from typing import Any

import cv2
import numpy as np

from splatlabel.common.array_types import BoolArray, Float32Array, UInt8Array
from splatlabel.common.image.ops import compute_inverse_depth
from splatlabel.common.image.resize import resize_nearest
from splatlabel.common.kernels.jit import jit, to_float32, to_uint64
from splatlabel.common.kernels.simd import LANE_COUNT, broadcast, load, load_at, reduce_sum, store
from splatlabel.common.stereo.reference import ReferenceView
from splatlabel.common.stereo.search_space import TILE_SIZE, SearchSpace, locate_pixel

_SPACING = 4  # of the samples, in pixels
_WINDOW_MARGIN = 6  # around a tile, in samples
_WINDOW_SIZE = 2 * _WINDOW_MARGIN + TILE_SIZE // _SPACING
_ROW_BLOCKS = -(-(_WINDOW_SIZE**2) // LANE_COUNT)  # SIMD vectors that hold one field of a window's samples
_MAX_SAMPLE_COUNT = _ROW_BLOCKS * LANE_COUNT
_COLOUR_SIGMA = 8.0
_DISTANCE_SIGMA = 6.0
_MAX_BONUS = 18.0
_NO_SURFACE_WEIGHT = 0.1  # competes with the samples, so that a pixel of a new colour gets no bonus
_UNMEASURED_WEIGHT = 0.4
_CURVED_WEIGHT = 0.2
_CURVATURE_SIGMA = 0.0007
_LIDAR_TOLERANCE = 0.02
_PLANE_TOLERANCE = 1.5  # in hypotheses
# The fields of a sample.
_X, _Y, _HYPOTHESIS, _SLOPE_X, _SLOPE_Y, _WEIGHT, _COLOUR = range(7)
_FIELD_COUNT = _COLOUR + 3


def sample_surfaces(view: ReferenceView, space: SearchSpace) -> Float32Array:
    """Return a (h, w, `_FIELD_COUNT`) grid of the prior's planes. Their depths are fractional hypothesis indices."""
    hypotheses = view.inverse_depth / space.step
    measurements = resize_nearest(compute_inverse_depth(view.lidar.high_confidence_depth_m), view.size)
    is_measured = abs(measurements - view.inverse_depth) < _LIDAR_TOLERANCE * view.inverse_depth
    slopes = [np.asarray(cv2.Sobel(hypotheses, -1, *order, scale=1 / 8)) for order in ((1, 0), (0, 1))]
    weights = view.is_smooth * np.where(is_measured, np.float32(1), np.float32(_UNMEASURED_WEIGHT))
    weights *= _CURVED_WEIGHT + (1 - _CURVED_WEIGHT) / (1 + np.square(view.curvature / _CURVATURE_SIGMA))
    grid = np.s_[_SPACING // 2 :: _SPACING, _SPACING // 2 :: _SPACING]
    fields: list[Any] = [*np.indices(hypotheses.shape, np.float32)[::-1], hypotheses, *slopes, weights, view.guide]
    return np.dstack([field[grid] for field in fields])


@jit(cache=True, nogil=True, fastmath=True)
def add_colour_prior(guide: UInt8Array, samples: Float32Array, space: SearchSpace, volume: Float32Array) -> None:
    """Reduce each hypothesis's cost by the fraction of the samples' votes that it gets."""
    window = np.empty((_FIELD_COUNT, _MAX_SAMPLE_COUNT), np.float32)
    votes = np.empty((2, _MAX_SAMPLE_COUNT), np.float32)
    histogram = np.empty((space.block_counts.max() + 2) * LANE_COUNT, np.float32)
    for top in range(0, guide.shape[0], TILE_SIZE):
        for left in range(0, guide.shape[1], TILE_SIZE):
            if locate_pixel(space, left, top)[1] == 0:
                continue
            count = _collect_samples(samples, left, top, window)
            for y in range(top, min(top + TILE_SIZE, guide.shape[0])):
                for x in range(left, min(left + TILE_SIZE, guide.shape[1])):
                    bonus = _MAX_BONUS / (_compute_votes(guide, x, y, window, count, votes) + _NO_SURFACE_WEIGHT)
                    _subtract_votes(votes, count, bonus, locate_pixel(space, x, y), histogram, volume)


@jit(cache=True, nogil=True, fastmath=True)
def snap_to_surfaces(guide: UInt8Array, samples: Float32Array, mask: BoolArray, hypotheses: Float32Array) -> None:
    """Move the fractional `hypotheses` in `mask` onto the planes of the samples that voted for them."""
    window = np.empty((_FIELD_COUNT, _MAX_SAMPLE_COUNT), np.float32)
    votes = np.empty((2, _MAX_SAMPLE_COUNT), np.float32)
    for top in range(0, guide.shape[0], TILE_SIZE):
        for left in range(0, guide.shape[1], TILE_SIZE):
            count = -1
            for y in range(top, min(top + TILE_SIZE, guide.shape[0])):
                for x in range(left, min(left + TILE_SIZE, guide.shape[1])):
                    if mask[y, x]:
                        count = _collect_samples(samples, left, top, window) if count < 0 else count
                        _compute_votes(guide, x, y, window, count, votes)
                        hypotheses[y, x] += _compute_mean_shift(votes, count, hypotheses[y, x])


@jit(_nrt=False)
def _collect_samples(samples: Float32Array, left: int, top: int, window: Float32Array) -> int:
    """Copy the samples around the tile at (`left`, `top`) into the columns of `window`, and return their count."""
    count = 0
    first_row, first_column = top // _SPACING - _WINDOW_MARGIN, left // _SPACING - _WINDOW_MARGIN
    for row in range(max(first_row, 0), min(first_row + _WINDOW_SIZE, samples.shape[0])):
        for column in range(max(first_column, 0), min(first_column + _WINDOW_SIZE, samples.shape[1])):
            if samples[row, column, _WEIGHT] > 0:
                for field in range(_FIELD_COUNT):
                    window[field, count] = samples[row, column, field]
                count += 1
    for padding in range(count, -(-count // LANE_COUNT) * LANE_COUNT):
        for field in range(_FIELD_COUNT):
            window[field, padding] = 0
    return count


@jit(forceinline=True, fastmath=True, _nrt=False)
def _compute_votes(guide: UInt8Array, x: int, y: int, window: Float32Array, count: int, votes: Float32Array) -> float:
    """Store each sample's hypothesis at (`x`, `y`) and its weight in the rows of `votes`. Return the total weight."""
    weight_sums = broadcast(0.0)
    for block in range(-(-count // LANE_COUNT)):
        dx, dy = x - load(window, _X * _ROW_BLOCKS + block), y - load(window, _Y * _ROW_BLOCKS + block)
        falloff = broadcast(1.0)
        for channel in range(3):
            difference = load(window, (_COLOUR + channel) * _ROW_BLOCKS + block) - guide[y, x, channel]
            falloff = falloff + difference * difference * _COLOUR_SIGMA**-2
        falloff = falloff * falloff
        weights = load(window, _WEIGHT * _ROW_BLOCKS + block) / (
            falloff * falloff * (1.0 + (dx * dx + dy * dy) * _DISTANCE_SIGMA**-2)
        )
        rise = dx * load(window, _SLOPE_X * _ROW_BLOCKS + block) + dy * load(window, _SLOPE_Y * _ROW_BLOCKS + block)
        store(votes, block, load(window, _HYPOTHESIS * _ROW_BLOCKS + block) + rise)
        store(votes, _ROW_BLOCKS + block, weights)
        weight_sums = weight_sums + weights
    return to_float32(reduce_sum(weight_sums))


@jit(forceinline=True, fastmath=True, _nrt=False)
def _subtract_votes(
    votes: Float32Array,
    count: int,
    bonus: float,
    location: tuple[int, int, int],
    histogram: Float32Array,
    volume: Float32Array,
) -> None:
    """Subtract `bonus` times the smoothed histogram of `votes`, which has a block of padding at each end."""
    first, block_count, offset = location
    for block in range(block_count + 2):
        store(histogram, block, broadcast(0.0))
    shift, last_bin = to_float32(LANE_COUNT + 0.5 - first), to_float32((block_count + 2) * LANE_COUNT - 1)
    for sample in range(count):
        histogram[to_uint64(min(max(votes[0, sample] + shift, to_float32(0)), last_bin))] += votes[1, sample]
    for block in range(block_count):
        start = (block + 1) * LANE_COUNT
        smoothed = load_at(histogram, start) + (load_at(histogram, start - 1) + load_at(histogram, start + 1)) * 0.8
        smoothed = smoothed + (load_at(histogram, start - 2) + load_at(histogram, start + 2)) * 0.4
        store(volume, offset + block, load(volume, offset + block) - smoothed * bonus)


@jit(forceinline=True, fastmath=True, _nrt=False)
def _compute_mean_shift(votes: Float32Array, count: int, hypothesis: float) -> float:
    shift_sum, weight_sum = to_float32(0), to_float32(_NO_SURFACE_WEIGHT)
    for sample in range(count):
        shift = votes[0, sample] - hypothesis
        weight = votes[1, sample] * to_float32(abs(shift) < _PLANE_TOLERANCE)
        shift_sum += weight * shift
        weight_sum += weight
    return shift_sum / weight_sum
