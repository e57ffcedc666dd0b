"""The choice of the pairs of views to compare. A pair is an (anchor, query) row of knot indices."""

from dataclasses import dataclass

import numpy as np

from splatlabel.common.array_types import BoolArray, Float64Array, Int64Array
from splatlabel.common.concurrency import sample_evenly
from splatlabel.common.scan.depth_correction import normalise_vectors
from splatlabel.stages.fuse.alignment.view_graph import ViewGraph, evaluate_planes

LOCAL_WINDOW_NS = 5_000_000_000
"""Views further apart in time form a loop closure."""
_SEQUENTIAL_ANCHOR_COUNT = 2
_MAX_LOOP_ANCHORS = 150  # only these are compared outside the local window, to keep the Hessian sparse
_PROBE_COUNT = 24
_MIN_OVERLAP_FRACTION = 0.2


@dataclass(frozen=True, kw_only=True)
class OverlapCriteria:
    needs_colour: bool
    min_viewing_cosine: float
    """Between the two rays to a point."""
    max_scale_ratio: float
    local_anchor_count: int
    """The number of pairs of an anchor within the local window, in addition to the sequential ones."""
    loop_anchor_count: int


# Depth can be compared across any change of viewpoint, and the calibration is observable only from large ones.
DEPTH_CRITERIA = OverlapCriteria(
    needs_colour=False, min_viewing_cosine=0, max_scale_ratio=6, local_anchor_count=3, loop_anchor_count=6
)
COLOUR_CRITERIA = OverlapCriteria(
    needs_colour=True, min_viewing_cosine=0.8, max_scale_ratio=1.7, local_anchor_count=3, loop_anchor_count=3
)


class PairSelector:
    """Selects pairs by the overlap of their frusta under `poses`, (K, 4, 4)."""

    def __init__(self, graph: ViewGraph, poses: Float64Array, criteria: OverlapCriteria) -> None:
        self._graph = graph
        self._poses = poses
        self._criteria = criteria
        self._is_eligible = graph.has_colour | (not criteria.needs_colour)
        self._anchors = np.flatnonzero(graph.is_anchor & self._is_eligible)
        self._loop_anchors = self._anchors[:: 1 + len(self._anchors) // _MAX_LOOP_ANCHORS]
        coordinates = graph.samples.coordinates[..., :_PROBE_COUNT]
        depth_m, self._has_probe = evaluate_planes(graph.samples.coefficients[..., :_PROBE_COUNT], coordinates)
        focal_lengths, centres, _ = graph.intrinsics.swapaxes(0, 1)[..., None]
        points_m = np.concatenate([(coordinates - centres) / focal_lengths * depth_m[:, None], depth_m[:, None]], 1)
        self._probe_rays_m = poses[:, :3, :3] @ points_m  # (K, 3, N): from each camera, in world axes

    def select_local_pairs(self, query_mask: BoolArray) -> Int64Array:
        """Pair each query with the anchors nearest in time, and each anchor also with others in the local window."""
        pairs = []
        for query in np.flatnonzero(query_mask & self._is_eligible).tolist():
            candidates = self._anchors[self._anchors != query]
            intervals_ns = abs(self._graph.times_ns[candidates] - self._graph.times_ns[query])
            order = np.argsort(intervals_ns, kind="stable")
            count = max(2 * _SEQUENTIAL_ANCHOR_COUNT, int((intervals_ns < LOCAL_WINDOW_NS).sum()))
            overlapping = self._filter_overlapping(candidates[order[:count]], query)
            anchors = overlapping[:_SEQUENTIAL_ANCHOR_COUNT]
            if self._graph.is_anchor[query] or not self._graph.is_training[query]:
                others = sorted(overlapping[_SEQUENTIAL_ANCHOR_COUNT:])
                anchors += _sample_group_centres(others, self._criteria.local_anchor_count)
            pairs += [(anchor, query) for anchor in anchors]
        return np.array(pairs, np.int64).reshape(-1, 2)

    def select_loop_pairs(self) -> Int64Array:
        """Pair each anchor with anchors outside its local window."""
        pairs = []
        for query in self._anchors.tolist():
            is_distant = abs(self._graph.times_ns[self._loop_anchors] - self._graph.times_ns[query]) >= LOCAL_WINDOW_NS
            overlapping = self._filter_overlapping(self._loop_anchors[is_distant], query)
            anchors = _sample_group_centres(overlapping, self._criteria.loop_anchor_count)
            pairs += [(anchor, query) for anchor in anchors]
        return np.array(pairs, np.int64).reshape(-1, 2)

    def select_validation_pairs(self, used_pairs: Int64Array, query_count: int) -> Int64Array:
        """Return overlapping pairs that are not in `used_pairs`, in either order."""
        used = {frozenset(pair) for pair in used_pairs.tolist()}
        pairs = []
        for query in sample_evenly(np.flatnonzero(self._graph.is_training).tolist(), query_count):
            overlapping = self._filter_overlapping(self._anchors[self._anchors != query], query)
            unused = [anchor for anchor in overlapping if frozenset((anchor, query)) not in used]
            pairs += [(anchor, query) for anchor in _sample_group_centres(unused, self._criteria.local_anchor_count)]
        return np.array(pairs, np.int64).reshape(-1, 2)

    def _filter_overlapping(self, anchors: Int64Array, query: int) -> list[int]:
        """Return the `anchors` that see enough of the query's points, at a similar scale and direction."""
        query_rays_m = self._probe_rays_m[query]
        anchor_rays_m = query_rays_m + (self._poses[query, :3, 3:] - self._poses[anchors, :3, 3:])
        points_m = self._poses[anchors, :3, :3].swapaxes(1, 2) @ anchor_rays_m
        focal_lengths, centres, _ = self._graph.intrinsics[anchors].swapaxes(0, 1)[..., None]
        coordinates = points_m[:, :2] / np.maximum(points_m[:, 2:], 1e-6) * focal_lengths + centres
        scale_ratios = np.linalg.norm(anchor_rays_m, axis=1) / np.linalg.norm(query_rays_m, axis=0)
        cosines = (normalise_vectors(anchor_rays_m) * normalise_vectors(query_rays_m[None])).sum(1)
        is_shared = self._has_probe[query] & (abs(coordinates).max(1) < 0.5)
        is_shared &= cosines > self._criteria.min_viewing_cosine
        is_shared &= (scale_ratios < self._criteria.max_scale_ratio) & (
            scale_ratios * self._criteria.max_scale_ratio > 1
        )
        return [int(anchor) for anchor in anchors[is_shared.mean(1) >= _MIN_OVERLAP_FRACTION]]


def _sample_group_centres(items: list[int], group_count: int) -> list[int]:
    """Split `items` into at most `group_count` runs, and return the middle item of each."""
    count = min(len(items), group_count)
    return [items[(2 * index + 1) * len(items) // (2 * count)] for index in range(count)]
