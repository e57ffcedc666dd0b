"""The evidence by which a refinement is kept or rejected: depth pairs that the optimisation did not use."""

import numpy as np

from splatlabel.common.array_types import Int64Array
from splatlabel.stages.fuse.alignment.factors import DepthFactor, create_depth_noise_model
from splatlabel.stages.fuse.alignment.pair_selection import DEPTH_CRITERIA, PairSelector
from splatlabel.stages.fuse.alignment.parameters import Estimate
from splatlabel.stages.fuse.alignment.view_graph import ViewGraph

_QUERY_COUNT = 100
_MIN_PAIR_COUNT = 10
_ERROR_TRUNCATION = 0.03  # a fraction of the depth


def compare_depth_errors(
    graph: ViewGraph, tracked: Estimate, refined: Estimate, used_pairs: Int64Array
) -> tuple[float, float] | None:
    """Return the mean truncated point-to-plane distance under both estimates, in percent of the depth.

    A very short scan has too few pairs besides `used_pairs`, so those are scored. The result is None without overlap.
    """
    pairs = PairSelector(graph, refined.poses, DEPTH_CRITERIA).select_validation_pairs(used_pairs, _QUERY_COUNT)
    if len(pairs) < _MIN_PAIR_COUNT:
        pairs = np.r_[pairs, used_pairs]
    if not len(pairs):
        return None
    factor = DepthFactor(graph, pairs, create_depth_noise_model())
    errors = np.array([np.concatenate(list(factor.compute_magnitudes(estimate))) for estimate in (tracked, refined)])
    # A point that neither estimate explains is occluded or has moved.
    is_scored = np.isfinite(errors).all(0) & (errors.min(0) < _ERROR_TRUNCATION)
    if not is_scored.any():
        return None
    tracked_error, refined_error = 100 * np.minimum(errors[:, is_scored], _ERROR_TRUNCATION).mean(1, dtype=np.float64)
    return float(tracked_error), float(refined_error)
