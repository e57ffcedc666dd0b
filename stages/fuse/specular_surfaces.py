"""Detection of dark screens: holes in a wall where the LiDAR had no confident return.

The LiDAR frames vote on a 2D grid in each wall's plane. A screen is a convex region that the wall encloses.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import compress

import cv2
import numpy as np

from splatlabel.common.array_types import BoolArray, Float32Array, Float64Array
from splatlabel.common.geometry.mesh import Mesh
from splatlabel.common.image.ops import compute_local_depth_range, dilate_mask, get_image_size, sample_nearest
from splatlabel.common.image.resize import resize_nearest
from splatlabel.common.scan.frames import Frame
from splatlabel.common.scan.views import Views
from splatlabel.stages.fuse.plane_fitting import Plane
from splatlabel.stages.fuse.specular_region import SpecularRegion, fill_convex_hull

_CELL_SIZE_VOXELS = 2.0
_MAX_WALLS = 40
_MIN_WALL_VERTICES = 2000
_MAX_WALL_UP_COSINE = 0.5
_MIN_REGION_CELLS = 30
_MAX_VOTING_FRAMES = 300
_MAX_OBSERVING_FRAMES = 10
_MIN_VOTES = 3
_RELATIVE_DEPTH_TOLERANCE = 0.08  # a return within this fraction of the wall's depth belongs to the wall
_MAX_LIDAR_RANGE_M = 4.0  # Apple rates the LiDAR to 5 m, so beyond this even a bright wall may give no return
_MIN_PARALLEL_COSINE = 0.9
_SECTOR_COUNT = 24
_MARGIN_CELLS = 8
_MAX_DISAGREEING_FRACTION = 0.15
_MIN_ENCLOSED_FRACTION = 0.6
_MAX_WALL_OFFSET_VOXELS = 10.0  # how far a screen may protrude from its wall
_MAX_WALL_OFFSET_CELLS = _MAX_WALL_OFFSET_VOXELS / _CELL_SIZE_VOXELS
_MAX_COST_RATIO = 0.95
# The classes of `_classify_lidar_returns`.
_MEASURED, _LOW_CONFIDENCE, _BEHIND_WALL = range(3)

type _SignedDepths = dict[Frame, Float32Array]
"""Each frame's result of `_read_signed_depth_m`."""


def find_specular_regions(mesh: Mesh, planes: Sequence[Plane], views: Views, voxel_m: float) -> list[SpecularRegion]:
    """Return the dark screens in the largest walls among `planes`."""
    frames = views.get_training_frames("wide")
    frames = frames[:: 1 + len(frames) // _MAX_VOTING_FRAMES]
    signed_depths = {frame: _read_signed_depth_m(views, frame) for frame in frames}
    regions: list[SpecularRegion] = []
    for wall in _select_walls(planes, views.world_up):
        for candidate in _iter_candidate_regions(mesh, wall, signed_depths, voxel_m):
            if any(_is_overlapping(region, candidate) for region in regions):
                continue
            observers = _select_observing_frames(candidate, signed_depths)
            origin_m = candidate.plane.origin_m + _estimate_wall_offset(candidate, observers, views, voxel_m)
            regions.append(replace(candidate, plane=replace(candidate.plane, origin_m=origin_m)))
    return regions


def _select_walls(planes: Sequence[Plane], world_up: Float64Array) -> list[Plane]:
    """Return the large, roughly vertical `planes`, largest first."""
    walls = [
        plane
        for plane in planes
        if len(plane.vertex_indices) >= _MIN_WALL_VERTICES and abs(plane.normal @ world_up) < _MAX_WALL_UP_COSINE
    ]
    return sorted(walls, key=lambda wall: -len(wall.vertex_indices))[:_MAX_WALLS]


def _is_in_front_of(plane: Plane, frame: Frame) -> bool:
    return bool(plane.to_local_coordinates(frame.camera.position[None])[0, 2] > 0)


def _is_overlapping(region: SpecularRegion, candidate: SpecularRegion) -> bool:
    local_m = region.plane.to_local_coordinates(candidate.sample_points())
    is_close = abs(local_m[:, 2]).min() < _MAX_WALL_OFFSET_CELLS * region.cell_size_m
    return bool(is_close and region.contains_points(local_m).any())


def _read_signed_depth_m(views: Views, frame: Frame) -> Float32Array:
    """Return the LiDAR depth at half resolution, negated where its confidence is low."""
    lidar = views.read_lidar(frame)
    width, height = get_image_size(lidar.depth_m)
    return resize_nearest(np.where(lidar.measured_mask, lidar.depth_m, -lidar.depth_m), (width // 2, height // 2))


def _classify_lidar_returns(frame: Frame, signed_depth_m: Float32Array, points_world: Float32Array) -> BoolArray:
    """Return (3, N) masks of `points_world`: the return is `_MEASURED` there, `_LOW_CONFIDENCE`, or `_BEHIND_WALL`."""
    columns, rows, z_m = frame.camera.scale_to_size(*get_image_size(signed_depth_m)).project_points(points_world)
    returns_m = sample_nearest(signed_depth_m, columns, rows)
    is_at_point = abs(abs(returns_m) - z_m) < _RELATIVE_DEPTH_TOLERANCE * z_m
    is_measured = is_at_point & (returns_m > 0)
    has_low_confidence = is_at_point & (returns_m < 0) & (z_m < _MAX_LIDAR_RANGE_M)
    is_behind = (z_m > 0) & ~is_at_point & (abs(returns_m) > z_m)
    return np.array([is_measured, has_low_confidence, is_behind])


def _iter_candidate_regions(
    mesh: Mesh, wall: Plane, signed_depths: _SignedDepths, voxel_m: float
) -> Iterator[SpecularRegion]:
    """Yield the convex holes in `wall` whose LiDAR returns suggest a screen."""
    grid = _find_empty_cells(mesh, wall, _CELL_SIZE_VOXELS * voxel_m)
    wall_mask = _compute_wall_mask(mesh, grid)
    points_world = grid.sample_points()
    votes = np.zeros((3, *wall_mask.shape), np.int64)
    votes[:, grid.cell_mask] = sum(
        _classify_lidar_returns(frame, signed_depth_m, points_world).astype(np.int32)
        for frame, signed_depth_m in signed_depths.items()
        if _is_in_front_of(wall, frame)
    )
    majority_classes = votes.argmax(0)
    is_dark = majority_classes == _LOW_CONFIDENCE
    for component in _iter_components(is_dark & (votes[_LOW_CONFIDENCE] >= _MIN_VOTES)):
        if component.sum() < _MIN_REGION_CELLS or not _is_enclosed_by_wall(component, wall_mask):
            continue
        # A screen is convex, even if partly occluded. The dark frame of a door or a niche is rejected here, because
        # the interior of its hull was measured.
        hull = fill_convex_hull(component)
        if (~is_dark)[hull & votes.any(0)].mean() <= _MAX_DISAGREEING_FRACTION:
            yield replace(grid, cell_mask=hull)


def _find_empty_cells(mesh: Mesh, wall: Plane, cell_size_m: float) -> SpecularRegion:
    """Return the cells that contain no vertex of `wall`, on a grid that covers it with a margin."""
    local_m = wall.to_local_coordinates(mesh.vertices_m[wall.vertex_indices])[:, :2]
    corner_m = local_m.min(0) - _MARGIN_CELLS * cell_size_m
    columns, rows = np.rint((local_m - corner_m) / cell_size_m).astype(int).T
    is_empty = np.ones((rows.max() + _MARGIN_CELLS, columns.max() + _MARGIN_CELLS), np.bool_)
    is_empty[rows, columns] = False
    plane = replace(wall, origin_m=wall.origin_m + corner_m @ wall.tangents)
    return SpecularRegion(plane=plane, cell_size_m=cell_size_m, cell_mask=is_empty)


def _compute_wall_mask(mesh: Mesh, grid: SpecularRegion) -> BoolArray:
    """Return which cells of `grid` contain the wall, or a parallel surface close to it."""
    is_parallel = np.einsum("nc,c->n", mesh.normals, grid.plane.normal) > _MIN_PARALLEL_COSINE
    local_m = grid.plane.to_local_coordinates(mesh.vertices_m[is_parallel])
    columns, rows, _ = (local_m[abs(local_m[:, 2]) < _MAX_WALL_OFFSET_CELLS * grid.cell_size_m] / grid.cell_size_m).T
    bin_edges = [np.arange(length + 1) - 0.5 for length in grid.cell_mask.shape]
    return np.asarray(np.histogram2d(rows, columns, bin_edges)[0] > 0)


def _iter_components(mask: BoolArray) -> Iterator[BoolArray]:
    """Yield the connected components of `mask`. Morphological opening first removes the lines along depth edges."""
    opened = cv2.morphologyEx(mask.view(np.uint8), cv2.MORPH_OPEN, np.ones((4, 4), np.uint8))
    label_count, labels = cv2.connectedComponents(opened)
    for label in range(1, label_count):
        yield labels == label


def _is_enclosed_by_wall(cell_mask: BoolArray, wall_mask: BoolArray) -> bool:
    """Return whether wall borders `cell_mask` in most directions."""
    surrounding_cells = np.argwhere(wall_mask & dilate_mask(cell_mask, _MARGIN_CELLS))
    directions = (surrounding_cells - np.argwhere(cell_mask).mean(0))[:, ::-1]
    sectors = np.floor(np.arctan2(*directions.T) / (2 * np.pi) * _SECTOR_COUNT) % _SECTOR_COUNT
    return len(np.unique(sectors)) >= _MIN_ENCLOSED_FRACTION * _SECTOR_COUNT


def _select_observing_frames(region: SpecularRegion, signed_depths: _SignedDepths) -> list[Frame]:
    """Return frames, evenly spaced over the scan, that see most of `region`."""
    points_world = region.sample_points()
    visible_fractions = np.array(
        [
            _classify_lidar_returns(frame, depth_m, points_world).any(0).mean()
            for frame, depth_m in signed_depths.items()
        ]
    )
    visible_fractions *= [_is_in_front_of(region.plane, frame) for frame in signed_depths]
    frames = list(compress(signed_depths, visible_fractions >= 0.7 * visible_fractions.max()))
    return frames[:: 1 + len(frames) // _MAX_OBSERVING_FRAMES]


def _estimate_wall_offset(
    screen: SpecularRegion, frames: Sequence[Frame], views: Views, voxel_m: float
) -> Float64Array:
    """Return the translation of `screen` off its wall, (3,), by a plane sweep of its outline's intensity variance."""
    kernel = np.ones((3, 3), np.uint8)
    outline_mask = cv2.morphologyEx(screen.cell_mask.view(np.uint8), cv2.MORPH_GRADIENT, kernel, iterations=2) > 0
    points_world = screen.sample_points(outline_mask, subdivisions=3)
    to_cameras = np.mean([frame.camera.position for frame in frames], axis=0) - points_world.mean(0)
    heights_m = np.arange(0, _MAX_WALL_OFFSET_VOXELS, 0.5) * voxel_m
    offsets_m = np.outer(heights_m, to_cameras / (to_cameras @ screen.plane.normal))
    hypotheses = (points_world + offsets_m[:, None]).astype(np.float32)
    intensities = np.array(
        [_sample_intensities(views, frame, hypotheses) for frame in frames]
    )  # (frame, offset, point)
    is_visible = (intensities > 0).all(1, keepdims=True)
    means = (intensities * is_visible).sum(0) / np.maximum(is_visible.sum(0), 1)
    costs = (np.square(intensities - means) * is_visible).sum((0, 2))
    has_minimum = costs.min() < _MAX_COST_RATIO * costs[-1]  # a cost that decreases up to the last offset has none
    return np.asarray(offsets_m[costs.argmin()] * has_minimum)


def _sample_intensities(views: Views, frame: Frame, points_world: Float32Array) -> Float32Array:
    """Return the grey level plus 1 at each of `points_world`, or 0 where it is occluded or outside the image."""
    grey = cv2.GaussianBlur(cv2.cvtColor(views.read_rgb(frame), cv2.COLOR_RGB2GRAY), (0, 0), 1.0).astype(np.float32) + 1
    min_depth_m, _ = compute_local_depth_range(views.read_lidar(frame).depth_m, 2)
    columns, rows, z_m = frame.camera.project_points(points_world)
    occluder_depth_m = sample_nearest(resize_nearest(min_depth_m, get_image_size(grey)), columns, rows)
    return sample_nearest(grey, columns, rows) * (occluder_depth_m > (1 - _RELATIVE_DEPTH_TOLERANCE / 2) * z_m)
