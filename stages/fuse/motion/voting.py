"""Count what the reference views observed at the points that one frame measured."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from splatlabel.common.array_types import Float32Array, Int64Array, UInt8Array
from splatlabel.common.kernels.jit import jit, to_float32
from splatlabel.common.scan.lidar import MAX_OUTLIER_TOLERANCES
from splatlabel.stages.fuse.motion.colour_comparison import estimate_level_mapping, is_same_material

FREE_SPACE_RADII = (1, 2, 4)
"""In pixels. The smallest absorbs the LiDAR's blur and small pose errors."""
_MAX_SCALE_RATIO = 1.5
_MAX_PARALLEL_SINE = 0.2
_MIN_INCIDENCE_COSINE = 0.4  # the LiDAR misses a sheet that it sees edge-on


class Votes(NamedTuple):
    """(H, W) counts of reference views, by what they observed at each pixel's point."""

    free_space: UInt8Array
    """The view measured a surface behind the point."""
    same_depth: UInt8Array
    other_depth: UInt8Array
    """The view saw the same colour at a slightly different depth, so one of the two measurements is wrong."""
    same_colour: UInt8Array
    """Of the views with the same depth and a similar scale, those with the same colour."""
    other_colour: UInt8Array
    parallel_free_space: UInt8Array
    """The `free_space` votes from nearly the same direction. Such views share the LiDAR's errors on a thin object."""
    parallel_static: UInt8Array
    """Likewise for `same_depth` and `other_depth`."""


_FREE_SPACE, _SAME_DEPTH, _OTHER_DEPTH, _SAME_COLOUR, _OTHER_COLOUR, _PARALLEL_FREE_SPACE, _PARALLEL_STATIC = range(7)


class ReferenceArrays(NamedTuple):
    projections: Float32Array
    """(N, 3, 4), from world points to homogeneous pixels."""
    positions_m: Float32Array
    depths_mm: NDArray[np.uint16]
    """(N, H, W, 4): the measured depth, then the minimum depth within each of `FREE_SPACE_RADII`. 0 for none."""
    colours: UInt8Array


class QueryPoints(NamedTuple):
    """The M pixels of the frame that is voted on."""

    points_world: Float32Array
    directions: Float32Array
    """(M, 3) unit rays in the world frame."""
    normals: Float32Array
    depths_m: Float32Array
    tolerances_m: Float32Array
    """Two depths agree within this distance."""
    colours: UInt8Array
    """(M, 3), or empty."""
    focal_length: float


@jit(cache=True, nogil=True, fastmath=True)
def count_votes(query: QueryPoints, references: ReferenceArrays, voters: Int64Array, counts: UInt8Array) -> None:
    """Add the votes of the reference views with the indices `voters` to `counts`, whose rows are those of `Votes`."""
    depths_mm = references.depths_mm
    _, height, width, _ = depths_mm.shape
    # A point's index, its row and column in the voter, the vote by depth alone, `is_parallel` and `is_close`.
    matches = np.empty((len(query.depths_m), 6), np.int64)
    for voter in voters:
        p = references.projections[voter]  # the projection matrix P
        position_m = references.positions_m[voter]
        match_count = 0
        for index, depth_m in enumerate(query.depths_m):
            x, y, z = query.points_world[index, 0], query.points_world[index, 1], query.points_world[index, 2]
            z_m = p[2, 0] * x + p[2, 1] * y + p[2, 2] * z + p[2, 3]
            # From much farther away, the LiDAR misses a thin static object.
            if not 0 < z_m < _MAX_SCALE_RATIO**2 * depth_m:
                continue
            u = (p[0, 0] * x + p[0, 1] * y + p[0, 2] * z + p[0, 3]) / z_m + 0.5
            v = (p[1, 0] * x + p[1, 1] * y + p[1, 2] * z + p[1, 3]) / z_m + 0.5
            if not (1 <= u < width - 1 and 1 <= v < height - 1):
                continue
            row, column = int(v), int(u)
            ray = x - position_m[0], y - position_m[1], z - position_m[2]
            sine = np.sqrt(max(1 - max(_compute_cosine(query.directions, index, ray), 0.0) ** 2, 0.0))
            is_parallel = sine < _MAX_PARALLEL_SINE
            tolerance_m = query.tolerances_m[index] * max(z_m / depth_m, 1.0)
            gap_m = depths_mm[voter, row, column, 0] * 1e-3 - z_m
            incidence_cosine = 1.0 if is_parallel else _compute_cosine(query.normals, index, ray)
            # The two sides of a thin wall are different surfaces.
            is_close = abs(gap_m) < MAX_OUTLIER_TOLERANCES * tolerance_m and incidence_cosine > 0
            if abs(gap_m) < tolerance_m:
                vote = _SAME_DEPTH
                needs_colour = is_close and z_m < _MAX_SCALE_RATIO * depth_m and depth_m < _MAX_SCALE_RATIO * z_m
            elif abs(incidence_cosine) < _MIN_INCIDENCE_COSINE:
                continue
            else:
                # From the side, an error in the point's depth moves its projection.
                radius = 1 + sine * tolerance_m * query.focal_length / z_m
                level = 1 + (radius > 1.5 * FREE_SPACE_RADII[0]) + (radius > 1.5 * FREE_SPACE_RADII[1])
                vote = _FREE_SPACE if depths_mm[voter, row, column, level] * 1e-3 > z_m + tolerance_m else _OTHER_DEPTH
                needs_colour = is_close or (vote == _FREE_SPACE and not is_parallel)
            if needs_colour and len(query.colours):
                for field, value in enumerate((index, row, column, vote, int(is_parallel), int(is_close))):
                    matches[match_count, field] = value
                match_count += 1
            elif vote != _OTHER_DEPTH:
                _add_depth_vote(counts, index, vote, int(is_parallel))
        if match_count:
            _count_colour_votes(query.colours, references.colours[voter], matches[:match_count], counts)


@jit(forceinline=True, fastmath=True, _nrt=False)
def _compute_cosine(unit_vectors: Float32Array, index: int, ray: tuple[float, float, float]) -> float:
    x, y, z = ray
    dot = unit_vectors[index, 0] * x + unit_vectors[index, 1] * y + unit_vectors[index, 2] * z
    return float(dot / np.sqrt(x * x + y * y + z * z))


@jit(forceinline=True, _nrt=False)
def _add_depth_vote(counts: UInt8Array, index: int, vote: int, is_parallel: int) -> None:
    counts[vote, index] += 1
    counts[_PARALLEL_FREE_SPACE if vote == _FREE_SPACE else _PARALLEL_STATIC, index] += is_parallel


@jit()
def _count_colour_votes(colours: UInt8Array, reference: UInt8Array, matches: Int64Array, counts: UInt8Array) -> None:
    """Count the votes of `matches`. The colour is the same if one of 3x3 pixels has it, after exposure compensation."""
    levels = estimate_level_mapping(colours, reference, matches)
    for match in range(len(matches)):
        index, row, column, vote = matches[match, 0], matches[match, 1], matches[match, 2], matches[match, 3]
        colour = to_float32(colours[index, 0]), to_float32(colours[index, 1]), to_float32(colours[index, 2])
        is_same = False
        for neighbour in range(4, 13):  # the centre first
            y, x = row + neighbour % 9 // 3 - 1, column + neighbour % 3 - 1
            other = levels[0, reference[y, x, 0]], levels[1, reference[y, x, 1]], levels[2, reference[y, x, 2]]
            is_same = is_same_material(colour, other)
            if is_same:
                break
        if vote == _SAME_DEPTH:
            counts[_SAME_COLOUR if is_same else _OTHER_COLOUR, index] += 1
        elif is_same and matches[match, 5]:
            vote = _OTHER_DEPTH
        elif is_same or vote == _OTHER_DEPTH:  # the voter's LiDAR missed the point, or it is occluded
            continue
        _add_depth_vote(counts, index, vote, matches[match, 4])
