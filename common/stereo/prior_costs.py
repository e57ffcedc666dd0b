"""The cost of each hypothesis for departing from the prior depth, and from the range that the LiDAR allows."""

import numpy as np

from splatlabel.common.array_types import Float32Array
from splatlabel.common.kernels.jit import jit
from splatlabel.common.kernels.simd import LANE_COUNT, broadcast, load, maximum, minimum, store
from splatlabel.common.stereo.reference import ReferenceView
from splatlabel.common.stereo.search_space import (
    LANE_INDICES,
    SearchSpace,
    compute_far_bound,
    compute_lidar_near_bound,
    locate_pixel,
)

_MIN_PRIOR_COST = 1.0
_RELIABLE_PRIOR_COST = 3.0
_RELIABLE_ERROR = 0.004
_FIXED_COST = 100.0
_OUT_OF_RANGE_COST = 20.0  # above an occluded pixel's matching cost, or a blank foreground would grow over it
_COST_SLOPE = 0.3  # the fraction of a cost that each hypothesis of distance adds
_FAR_BOUND_RADIUS = 12
_NEAR_BOUND_FACTOR = 1.02


def add_prior_costs(view: ReferenceView, space: SearchSpace, volume: Float32Array) -> None:
    reliability = np.square(_RELIABLE_ERROR / np.maximum(view.relative_error, _RELIABLE_ERROR))
    costs = np.where(view.is_fixed, np.float32(_FIXED_COST), _MIN_PRIOR_COST + _RELIABLE_PRIOR_COST * reliability)
    lower_bounds = compute_far_bound(view, _FAR_BOUND_RADIUS) / space.step - 1
    upper_bounds = np.maximum(compute_lidar_near_bound(view) * _NEAR_BOUND_FACTOR, view.inverse_depth) / space.step
    _add_costs(view.inverse_depth / space.step, costs, lower_bounds, upper_bounds, space, volume)


@jit(cache=True, nogil=True, fastmath=True)
def _add_costs(
    priors: Float32Array,
    costs: Float32Array,
    lower_bounds: Float32Array,
    upper_bounds: Float32Array,
    space: SearchSpace,
    volume: Float32Array,
) -> None:
    """`priors` and the bounds are fractional hypothesis indices."""
    zero, one = broadcast(0.0), broadcast(1.0)
    for y in range(priors.shape[0]):
        for x in range(priors.shape[1]):
            first, block_count, offset = locate_pixel(space, x, y)
            for block in range(block_count):
                hypotheses = load(LANE_INDICES, 0) + (first + block * LANE_COUNT)
                distances = maximum(hypotheses - priors[y, x], priors[y, x] - hypotheses)
                excesses = maximum(maximum(lower_bounds[y, x] - hypotheses, hypotheses - upper_bounds[y, x]), zero)
                cost = minimum(distances * _COST_SLOPE, one) * costs[y, x]
                cost = cost + minimum(excesses * _COST_SLOPE, one) * _OUT_OF_RANGE_COST
                store(volume, offset + block, load(volume, offset + block) + cost)
