"""A mirror's outline: rays vote on a grid in its plane, and the rectangle with the most votes is carved to a hull."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import cv2
import numpy as np

from splatlabel.common.array_types import BoolArray, Float64Array, Int64Array
from splatlabel.stages.fuse.mirrors.geometry import reflect_vectors
from splatlabel.stages.fuse.mirrors.keyframes import Keyframes, project_into_keyframes
from splatlabel.stages.fuse.mirrors.ray_classes import ClassifiedRays, RayClass, classify_rays
from splatlabel.stages.fuse.plane_fitting import Plane
from splatlabel.stages.fuse.specular_region import OCCLUSION_TOLERANCE, SpecularRegion, fill_convex_hull

# Fractions of the scan's median depth.
SEARCH_RADIUS = 1.2
_COARSE_CELL_SIZE = 1 / 30
_CELL_SIZE = 1 / 85

_RAYS_PER_CELL = 6
_MAX_GRAZING_COSINE = 0.2
# The votes of rays whose reflection decides nothing.
_APERTURE_VOTE = 0.7
_FLOOR_VOTE = 0.1
_OUTSIDE_VOTE = -0.3
_MIN_CORE_SCORE = 0.25
_MIN_FLOOR_COSINE = 0.95


def create_search_grid(keyframes: Keyframes, plane: Plane) -> SpecularRegion:
    """Return a coarse grid around the origin of `plane`."""
    radius_m = np.full(2, SEARCH_RADIUS * keyframes.distance_m)
    return _create_grid(plane, -radius_m, radius_m, _COARSE_CELL_SIZE * keyframes.distance_m)


def refine_grid(keyframes: Keyframes, plane: Plane, coarse_region: SpecularRegion) -> SpecularRegion:
    """Return a fine grid in `plane` that covers `coarse_region` with a margin."""
    local_m = plane.to_local_coordinates(coarse_region.dilate_cells(2).sample_points())[:, :2]
    return _create_grid(plane, local_m.min(0), local_m.max(0), _CELL_SIZE * keyframes.distance_m)


def _create_grid(
    plane: Plane, min_corner_m: Float64Array, max_corner_m: Float64Array, cell_size_m: float
) -> SpecularRegion:
    """Return the rectangle between two corners, (2,) in `plane`'s coordinates, as a region."""
    column_count, row_count = np.ceil((max_corner_m - min_corner_m) / cell_size_m).astype(int) + 1
    return SpecularRegion(
        plane=replace(plane, origin_m=plane.origin_m + min_corner_m @ plane.tangents),
        cell_size_m=cell_size_m,
        cell_mask=np.ones((row_count, column_count), np.bool_),
        is_mirror=True,
    )


def sample_rays(keyframes: Keyframes, region: SpecularRegion) -> tuple[Int64Array, Int64Array]:
    """Return the flat cell indices and the pixel indices of rays that reach `region`, from evenly spaced keyframes."""
    pixel_indices, z_m = project_into_keyframes(keyframes, region.sample_points())
    heights_m = region.plane.to_local_coordinates(keyframes.positions_m)[:, 2:].astype(np.float32)
    cells, frames = np.nonzero(((pixel_indices >= 0) & (heights_m > _MAX_GRAZING_COSINE * z_m)).T)
    pixel_indices = pixel_indices[frames, cells]
    is_reached = keyframes.depth_m.ravel()[pixel_indices] > (1 - 2 * OCCLUSION_TOLERANCE) * z_m[frames, cells]
    cells, pixel_indices = cells[is_reached], pixel_indices[is_reached]
    counts = np.bincount(cells, minlength=1)
    ranks = np.arange(len(cells)) - (counts.cumsum() - counts)[cells]
    is_selected = (ranks * _RAYS_PER_CELL) % counts[cells] < _RAYS_PER_CELL
    return np.flatnonzero(region.cell_mask)[cells[is_selected]], pixel_indices[is_selected]


@dataclass(frozen=True, eq=False)
class Outline:
    """Two regions on one grid."""

    core: SpecularRegion
    """The convex hull of the cells that most rays attest."""
    extent: SpecularRegion
    """The core and what may belong to it: where a mirror reflects only the floor, depth cannot reveal it."""


def estimate_outline(
    keyframes: Keyframes,
    grid: SpecularRegion,
    seed_m: Float64Array,
    aperture_pixels: Int64Array,
    classify: Callable[[Keyframes, Plane, Int64Array], ClassifiedRays] = classify_rays,
) -> Outline | None:
    """Return the outline on `grid` around the world point `seed_m`. `aperture_pixels` probably show the mirror."""
    cell_indices, pixel_indices = sample_rays(keyframes, grid)
    rays = classify(keyframes, grid.plane, pixel_indices)
    is_visible = rays.classes != RayClass.OCCLUDED
    votes = _compute_votes(keyframes, grid.plane, rays, aperture_pixels)
    scores = _compute_cell_means(grid, cell_indices[is_visible], votes[is_visible])
    seed_cell = np.rint(grid.plane.to_local_coordinates(seed_m[None])[0, 1::-1] / grid.cell_size_m).astype(int)
    rectangle = _find_best_rectangle(scores, *seed_cell.clip(0, np.subtract(scores.shape, 1)))
    smoothed_scores = cv2.medianBlur(scores.astype(np.float32), 3)
    core_mask = rectangle & (smoothed_scores > _MIN_CORE_SCORE)
    if not core_mask.any():
        return None
    extent_mask = core_mask | (rectangle & (smoothed_scores > _OUTSIDE_VOTE))
    return Outline(*(replace(grid, cell_mask=fill_convex_hull(mask)) for mask in (core_mask, extent_mask)))


def _compute_votes(
    keyframes: Keyframes, plane: Plane, rays: ClassifiedRays, aperture_pixels: Int64Array
) -> Float64Array:
    """Return each ray's vote for a mirror, in [-1, 1]."""
    reflected_normals = reflect_vectors(plane, keyframes.normals[rays.pixel_indices])
    return np.select(
        [
            rays.classes == RayClass.REFLECTED,
            np.isin(rays.classes, [RayClass.OPAQUE, RayClass.TRANSMITTED]),
            np.isin(rays.pixel_indices, aperture_pixels, kind="table"),
            reflected_normals @ keyframes.world_up > _MIN_FLOOR_COSINE,
        ],
        [1.0, -1.0, _APERTURE_VOTE, _FLOOR_VOTE],
        _OUTSIDE_VOTE,
    )


def _compute_cell_means(
    grid: SpecularRegion, cell_indices: Int64Array, votes: Float64Array | BoolArray
) -> Float64Array:
    """Return the mean of `votes` in each cell of `grid`, and 0 in a cell without votes."""
    sums, counts = (np.bincount(cell_indices, weights, grid.cell_mask.size) for weights in (votes, None))
    return np.asarray(sums / np.maximum(counts, 1), np.float64).reshape(grid.cell_mask.shape)


def _find_best_rectangle(scores: Float64Array, row: int, column: int) -> BoolArray:
    """Return the smallest rectangle around cell (`row`, `column`) with the largest sum of `scores`, as a mask."""
    integral = np.pad(scores - 1e-4, ((1, 0), (1, 0))).cumsum(0).cumsum(1)
    strips = integral[None, row + 1 :] - integral[: row + 1, None]  # (top, bottom, column)
    left_sums, right_sums = strips[..., : column + 1], strips[..., column + 1 :]
    totals = right_sums.max(2) - left_sums.min(2)
    top, bottom = np.unravel_index(totals.argmax(), totals.shape)
    mask = np.zeros(scores.shape, np.bool_)
    mask[top : row + 1 + bottom, left_sums[top, bottom].argmin() : column + 1 + right_sums[top, bottom].argmax()] = True
    return mask


def crop_region(region: SpecularRegion) -> SpecularRegion:
    """Return the non-empty `region` on the smallest grid that contains it."""
    left, top, width, height = cv2.boundingRect(region.cell_mask.view(np.uint8))
    origin_m = region.plane.origin_m + region.cell_size_m * np.array([left, top]) @ region.plane.tangents
    cell_mask = region.cell_mask[top : top + height, left : left + width].copy()
    return replace(region, plane=replace(region.plane, origin_m=origin_m), cell_mask=cell_mask)
