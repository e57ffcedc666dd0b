"""The photometric matching cost of each hypothesis. Each SIMD lane is one hypothesis."""

from splatlabel.common.array_types import BoolArray, Float32Array
from splatlabel.common.kernels.jit import jit, to_float32
from splatlabel.common.kernels.simd import (
    LANE_COUNT,
    Float32x16,
    broadcast,
    gather_colour_distances,
    load,
    maximum,
    minimum,
    select_greater,
    store,
)
from splatlabel.common.stereo.reference import ReferenceView
from splatlabel.common.stereo.registration import RegisteredSources
from splatlabel.common.stereo.search_space import LANE_INDICES, SearchSpace, locate_pixel
from splatlabel.common.stereo.source_views import DEPTH_CODE_SCALE, SOURCE_COUNT

OCCLUSION_CODE_FACTOR = 1.07 * DEPTH_CODE_SCALE**2
"""A point is occluded in a source if the squared depth code there exceeds this factor times its inverse depth."""
# A cost is a sum of absolute differences over the three channels, scaled down in images with more than this noise.
_NOMINAL_NOISE = 5.0
_MAX_COST = 50.0
_OCCLUDED_COST = 16.0
_UNOBSERVED_COST = 14.0
# The three best sources count, since the others may be occluded by a structure that their LiDAR missed.
_BEST_WEIGHT, _SECOND_WEIGHT, _THIRD_WEIGHT = 0.38, 0.38, 0.24


def compute_matching_costs(view: ReferenceView, sources: RegisteredSources, space: SearchSpace) -> Float32Array:
    """Return the cost volume. It is 0 at the pixels that cannot be matched."""
    projections = sources.projections.copy()
    projections[:, :2] += projections[:, 2:] / 2  # so that truncation rounds to the nearest pixel
    projections[..., 3] *= space.step
    cost_scale = _NOMINAL_NOISE / max(sources.noise, _NOMINAL_NOISE)
    volume = space.create_volume()
    sources = sources._replace(projections=projections)
    _fill_costs(view.columns, view.rows, view.is_matchable, sources, space, cost_scale, volume)
    return volume


@jit(cache=True, nogil=True, fastmath=True)
def _fill_costs(
    columns: Float32Array,
    rows: Float32Array,
    is_matchable: BoolArray,
    sources: RegisteredSources,
    space: SearchSpace,
    cost_scale: float,
    volume: Float32Array,
) -> None:
    for y in range(columns.shape[0]):
        for x in range(columns.shape[1]):
            first, block_count, offset = locate_pixel(space, x, y)
            for block in range(block_count * is_matchable[y, x]):
                hypotheses = load(LANE_INDICES, 0) + (first + block * LANE_COUNT)
                cost = _match_block(x, y, columns[y, x], rows[y, x], hypotheses, sources, space.step, cost_scale)
                store(volume, offset + block, cost)


@jit(forceinline=True, fastmath=True, _nrt=False)
def _match_block(
    x: int,
    y: int,
    column: float,
    row: float,
    hypotheses: Float32x16,
    sources: RegisteredSources,
    step: float,
    cost_scale: float,
) -> Float32x16:
    p = sources.projections  # the projection matrices P
    occlusion_limits = hypotheses * (OCCLUSION_CODE_FACTOR * step)
    best = second = third = broadcast(_MAX_COST if len(p) == SOURCE_COUNT else _UNOBSERVED_COST)
    for view in range(len(p)):
        image = sources.images[view]
        scale = 1.0 / (hypotheses * p[view, 2, 3] + (p[view, 2, 0] * column + p[view, 2, 1] * row + p[view, 2, 2]))
        u = (hypotheses * p[view, 0, 3] + (p[view, 0, 0] * column + p[view, 0, 1] * row + p[view, 0, 2])) * scale
        v = (hypotheses * p[view, 1, 3] + (p[view, 1, 0] * column + p[view, 1, 1] * row + p[view, 1, 2])) * scale
        # Positive where the point is in front of the camera and inside its image. NaN counts as outside.
        margin = minimum(minimum(minimum(u, image.shape[1] - u), minimum(v, image.shape[0] - v)), scale)
        margin = select_greater(u + v, 0.0, margin, 0.0)
        distance, depth_code = gather_colour_distances(
            image,
            select_greater(margin, 0.0, u, 0.0),
            select_greater(margin, 0.0, v, 0.0),
            sources.references[view, y, x],
        )
        limit = select_greater(depth_code * depth_code, occlusion_limits * scale, _OCCLUDED_COST, _MAX_COST)
        cost = select_greater(margin, 0.0, minimum(distance * to_float32(cost_scale), limit), _UNOBSERVED_COST)
        best, cost = minimum(best, cost), maximum(best, cost)
        second, cost = minimum(second, cost), maximum(second, cost)
        third = minimum(third, cost)
    return best * _BEST_WEIGHT + second * _SECOND_WEIGHT + third * _THIRD_WEIGHT
