"""Cost aggregation by "more global matching" (Facciolo et al., 2015), and winner-takes-all.

It is semi-global matching in which each pixel averages the messages of two neighbours, which removes the streaks.
"""

from typing import NamedTuple

import cv2
import numpy as np

from splatlabel.common.array_types import Float32Array, Int64Array
from splatlabel.common.kernels.jit import jit, to_float32, to_int64
from splatlabel.common.kernels.simd import (
    LANE_COUNT,
    Float32x16,
    broadcast,
    load,
    load_at,
    minimum,
    reduce_min,
    select_greater,
    store,
    store_at,
)
from splatlabel.common.stereo.reference import ReferenceView
from splatlabel.common.stereo.search_space import LANE_INDICES, SearchSpace, locate_pixel

_STEP_PENALTY = 2.0  # for a change of one hypothesis between neighbours
_JUMP_PENALTY = 35.0  # for a larger change, between pixels of one colour
_MIN_JUMP_PENALTY = 1.5
_COLOUR_SIGMA = 2.3
_DATA_WEIGHT = 0.25  # in each pass
_INFINITY = 1e4


class Solution(NamedTuple):
    """Images that are 0 at the pixels that were not searched."""

    hypotheses: Float32Array
    """The fractional index of the best."""
    prior_margins: Float32Array
    """How much more the prior depth costs."""


class _Smoothness(NamedTuple):
    priors: Int64Array
    """The nearest hypothesis to the prior depth."""
    horizontal_penalties: Float32Array
    """For a jump between a pixel and its right neighbour."""
    vertical_penalties: Float32Array


def solve_hypotheses(view: ReferenceView, space: SearchSpace, volume: Float32Array) -> Solution:
    priors = np.rint(view.inverse_depth / space.step).astype(np.int64)
    smoothness = _Smoothness(priors, _compute_jump_penalties(view, axis=1), _compute_jump_penalties(view, axis=0))
    sums = space.create_volume()
    for direction in 1, -1:
        _aggregate_costs(volume, space, smoothness, direction, sums)
    solution = Solution(*np.zeros((2, *priors.shape), np.float32))
    _find_minima(sums, space, priors, solution)
    return solution


def _compute_jump_penalties(view: ReferenceView, *, axis: int) -> Float32Array:
    differences = cv2.absdiff(view.guide, np.roll(view.guide, -1, axis))
    distances = np.arange(256, dtype=np.float32)
    penalties = _MIN_JUMP_PENALTY + _JUMP_PENALTY / (1 + np.square(distances / _COLOUR_SIGMA))
    return np.asarray(cv2.LUT(cv2.transform(differences, np.ones((1, 3))), penalties), np.float32)


@jit(cache=True, nogil=True, fastmath=True)
def _aggregate_costs(
    volume: Float32Array, space: SearchSpace, smoothness: _Smoothness, direction: int, sums: Float32Array
) -> None:
    """Add to `sums` the messages of one pass in raster order, or in reverse if `direction` is -1.

    `messages` has the last message of each column, indexed by hypothesis, and is infinite outside `ranges`.
    """
    height, width = smoothness.priors.shape
    stride = (space.first_hypotheses + LANE_COUNT * space.block_counts).max() + LANE_COUNT
    messages = np.full((width, stride), _INFINITY, np.float32)
    ranges = np.zeros((width, 2), np.int64)
    path_costs = np.full(stride + 2 * LANE_COUNT, _INFINITY, np.float32)
    for row in range(height):
        y = row if direction > 0 else height - 1 - row
        for column in range(width):
            x = column if direction > 0 else width - 1 - column
            location = locate_pixel(space, x, y)
            if location[1] > 0:
                neighbours = x - direction * (column > 0), y - direction * (row > 0)
                _receive_messages(x, y, neighbours, location, smoothness, messages, ranges, volume, sums, path_costs)
            _send_message(x, location, path_costs, messages, ranges)


@jit(forceinline=True, fastmath=True, _nrt=False)
def _receive_messages(
    x: int,
    y: int,
    neighbours: tuple[int, int],
    location: tuple[int, int, int],
    smoothness: _Smoothness,
    messages: Float32Array,
    ranges: Int64Array,
    volume: Float32Array,
    sums: Float32Array,
    path_costs: Float32Array,
) -> None:
    """Fill `path_costs` from its second block on. A neighbour that was not searched lies at the prior depth."""
    first, block_count, offset = location
    previous_x, previous_y = neighbours
    prior = smoothness.priors[y, x]
    stride = messages.shape[1]
    # Following the prior's slope is free, so that a slanted, blank surface stays where it is.
    horizontal_start = previous_x * stride + first + _get_slope(smoothness.priors[y, previous_x] - prior)
    vertical_start = x * stride + first + _get_slope(smoothness.priors[previous_y, x] - prior)
    has_horizontal, has_vertical = previous_x != x and ranges[previous_x, 1] > 0, ranges[x, 1] > 0
    horizontal_limit = broadcast(smoothness.horizontal_penalties[y, min(x, previous_x)])
    vertical_limit = broadcast(smoothness.vertical_penalties[min(y, previous_y), x])
    for block in range(block_count):
        start = block * LANE_COUNT
        distances = load(LANE_INDICES, 0) + (first + start - prior)
        prior_message = distances * distances * _STEP_PENALTY
        horizontal = load_at(messages, horizontal_start + start) if has_horizontal else prior_message
        vertical = load_at(messages, vertical_start + start) if has_vertical else prior_message
        message = (minimum(horizontal, horizontal_limit) + minimum(vertical, vertical_limit)) * 0.5
        costs = load(volume, offset + block)
        store(sums, offset + block, load(sums, offset + block) + message + costs * _DATA_WEIGHT)
        store(path_costs, block + 1, costs + message)
    store(path_costs, block_count + 1, broadcast(_INFINITY))


@jit(forceinline=True, _nrt=False)
def _get_slope(difference: int) -> int:
    return difference if abs(difference) <= 1 else 0


@jit(forceinline=True, fastmath=True, _nrt=False)
def _send_message(
    x: int, location: tuple[int, int, int], path_costs: Float32Array, messages: Float32Array, ranges: Int64Array
) -> None:
    """Replace the message of column `x`. The receiver applies the jump penalty."""
    first, block_count, _ = location
    column_start = x * messages.shape[1]
    if ranges[x, 0] != first or ranges[x, 1] != block_count:
        for block in range(ranges[x, 1]):
            store_at(messages, column_start + ranges[x, 0] + block * LANE_COUNT, broadcast(_INFINITY))
        ranges[x, 0], ranges[x, 1] = first, block_count
    lowest = broadcast(_INFINITY)
    for block in range(block_count):
        lowest = minimum(lowest, load(path_costs, block + 1))
    lowest_cost = reduce_min(lowest)
    for block in range(block_count):
        start = (block + 1) * LANE_COUNT
        adjacent = minimum(load_at(path_costs, start - 1), load_at(path_costs, start + 1)) + _STEP_PENALTY
        message = minimum(load_at(path_costs, start), adjacent) - lowest_cost
        store_at(messages, column_start + first + block * LANE_COUNT, message)


@jit(cache=True, nogil=True, fastmath=True)
def _find_minima(sums: Float32Array, space: SearchSpace, priors: Int64Array, solution: Solution) -> None:
    for y in range(priors.shape[0]):
        for x in range(priors.shape[1]):
            first, block_count, offset = locate_pixel(space, x, y)
            if block_count == 0:
                continue
            costs = sums[offset * LANE_COUNT : (offset + block_count) * LANE_COUNT]
            best = _find_minimum(costs)
            prior = priors[y, x] - first
            solution.hypotheses[y, x] = first + best + _fit_subpixel_offset(costs, best)
            solution.prior_margins[y, x] = costs[prior] - costs[best] if 0 <= prior < len(costs) else 0


@jit(forceinline=True, fastmath=True, _nrt=False)
def _find_minimum(costs: Float32Array) -> int:
    """Return the index of the lowest of `costs`."""
    lowest: Float32x16 = broadcast(_INFINITY)
    indices = best_indices = load(LANE_INDICES, 0)
    for block in range(len(costs) // LANE_COUNT):
        block_costs = load(costs, block)
        best_indices = select_greater(lowest, block_costs, indices, best_indices)
        lowest = minimum(lowest, block_costs)
        indices = indices + LANE_COUNT
    return to_int64(reduce_min(select_greater(lowest, reduce_min(lowest), _INFINITY, best_indices)))


@jit(forceinline=True, fastmath=True, _nrt=False)
def _fit_subpixel_offset(costs: Float32Array, best: int) -> float:
    """Return the offset of the minimum from `best`, by equiangular line fitting."""
    if not 0 < best < len(costs) - 1:
        return to_float32(0)
    left_rise, right_rise = costs[best - 1] - costs[best], costs[best + 1] - costs[best]
    return to_float32((left_rise - right_rise) / (2 * max(left_rise, right_rise) + 1e-6))
