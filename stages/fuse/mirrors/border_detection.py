"""Detection of a standing mirror whose reflection was never scanned, from the thin border that holds its glass.

The LiDAR measures one wall on both sides of the border, well behind it, and yet passes through that wall between them.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from scipy.optimize import least_squares

from splatlabel.common.array_types import Float32Array
from splatlabel.stages.fuse.mirrors.apertures import Aperture, is_seen_through
from splatlabel.stages.fuse.mirrors.geometry import create_upright_plane
from splatlabel.stages.fuse.mirrors.keyframes import Keyframes, find_nearest_pixels, subsample_evenly
from splatlabel.stages.fuse.mirrors.outline import (
    create_search_grid,
    crop_region,
    estimate_outline,
    refine_grid,
    sample_rays,
)
from splatlabel.stages.fuse.mirrors.plane_search import MAX_UP_COSINE
from splatlabel.stages.fuse.mirrors.ray_classes import RayClass, classify_ray_ends
from splatlabel.stages.fuse.mirrors.verification import (
    MAX_CONTRADICTING_FRACTION,
    MIN_EDGE_FRACTION,
    MIN_FRAME_COUNT,
    get_boundary_mask,
    measure_directly_seen_fraction,
    measure_edge_fraction,
)
from splatlabel.stages.fuse.plane_fitting import Plane
from splatlabel.stages.fuse.specular_region import SpecularRegion

_MAX_CANDIDATES = 4
_WALL_DISTANCE_PIXELS = 11  # from the aperture to where the wall is sampled, which bounds the border's width
_MAX_WALL_UP_COSINE = 0.5
_MIN_BORDER_HEIGHT_TOLERANCES = 2.0
_MIN_INTERIOR_DEPTH_TOLERANCES = 5.0
_MIN_BORDER_FRACTION = 0.4
_MIN_BORDER_POINTS = 15
_MIN_SIDE_FRACTION = 0.1
_MIN_BORDER_PER_CONTOUR = 0.2
_RAY_COUNT = 300
# Fractions of the scan's median depth.
_CLUSTER_RADIUS = 0.5
_BORDER_NOISE = 0.03


def detect_by_border(keyframes: Keyframes, apertures: Sequence[Aperture]) -> list[SpecularRegion]:
    """Return the unverified mirrors among `apertures`."""
    borders_m = {aperture: _find_border_points(keyframes, aperture) for aperture in apertures}
    candidates = [aperture for aperture in apertures if len(borders_m[aperture]) >= _MIN_BORDER_POINTS]
    mirrors = []
    for _ in range(_MAX_CANDIDATES):
        if not candidates:
            break
        centre_m = borders_m[candidates[0]].mean(0)
        distances_m = {
            other: np.linalg.norm(np.cross(borders_m[other].mean(0) - centre_m, keyframes.world_up))
            for other in candidates
        }
        members = [other for other in candidates if distances_m[other] < _CLUSTER_RADIUS * keyframes.distance_m]
        candidates = [other for other in candidates if other not in members]
        if region := _fit_mirror(keyframes, members, np.concatenate([borders_m[member] for member in members])):
            mirrors.append(region)
            candidates = [other for other in candidates if not is_seen_through(keyframes, other, [region])]
    return mirrors


def _find_border_points(keyframes: Keyframes, aperture: Aperture) -> Float32Array:
    """Return the world points, (N, 3), of a thin border around `aperture`; none unless it lines much of the wall."""
    frame_index = int(keyframes.get_frame_indices(aperture.pixel_indices[0]))
    depth_m = keyframes.depth_m[frame_index]
    first_pixel = frame_index * depth_m.size
    mask = np.zeros(depth_m.shape, np.bool_)
    mask.flat[aperture.pixel_indices - first_pixel] = True
    nearest = find_nearest_pixels(mask)
    offsets = np.indices(mask.shape) - nearest
    is_ring = np.rint(np.hypot(*offsets)) == _WALL_DISTANCE_PIXELS
    steps = np.linspace(0, 1, _WALL_DISTANCE_PIXELS + 1)[:, None]
    rows, columns = np.rint(nearest[:, None, is_ring] + steps * offsets[:, None, is_ring]).astype(int)
    profiles = first_pixel + rows * depth_m.shape[1] + columns  # (step, N): from the aperture to the wall
    is_wall = keyframes.is_measured[profiles[-1]] & (
        abs(keyframes.normals[profiles[-1]] @ keyframes.world_up) < _MAX_WALL_UP_COSINE
    )
    profiles = profiles[:, is_wall & (depth_m[rows, columns] > 0).all(0)]
    points_m = keyframes.points_m[profiles]
    heights = ((points_m - points_m[-1]) * keyframes.normals[profiles[-1]]).sum(2) / keyframes.compute_tolerances_m(
        profiles[-1]
    )
    is_border = (heights[0] < -_MIN_INTERIOR_DEPTH_TOLERANCES) & (heights.max(0) > _MIN_BORDER_HEIGHT_TOLERANCES)
    is_border &= is_border.sum() >= max(
        _MIN_BORDER_FRACTION * len(is_border), _MIN_BORDER_PER_CONTOUR * len(aperture.contour_m)
    )
    return np.asarray(points_m[heights.argmax(0)[is_border], np.flatnonzero(is_border)])


def _fit_mirror(keyframes: Keyframes, apertures: Sequence[Aperture], border_m: Float32Array) -> SpecularRegion | None:
    """Return the region that `apertures` share in the plane of `border_m`, if it may be a mirror."""
    # Of the nested apertures of one keyframe, the larger ones include part of the wall.
    by_size = sorted((aperture.pixel_indices for aperture in apertures), key=len, reverse=True)
    pixels_by_frame = {int(keyframes.get_frame_indices(pixels[0])): pixels for pixels in by_size}
    if len(pixels_by_frame) < MIN_FRAME_COUNT:
        return None
    aperture_pixels = np.concatenate(list(pixels_by_frame.values()))
    plane = _fit_plane(keyframes, border_m, keyframes.get_camera_positions(aperture_pixels).mean(0))
    outline = plane and estimate_outline(
        keyframes, create_search_grid(keyframes, plane), plane.origin_m, aperture_pixels, classify_ray_ends
    )
    if not (plane and outline):
        return None
    outline = estimate_outline(
        keyframes, refine_grid(keyframes, plane, outline.extent), plane.origin_m, aperture_pixels, classify_ray_ends
    )
    if not (outline and _is_probable_mirror(keyframes, crop_region(outline.core), border_m)):
        return None
    return crop_region(replace(outline.extent, is_verified=False))


def _fit_plane(keyframes: Keyframes, points_m: Float32Array, viewpoint_m: Float32Array) -> Plane | None:
    """Return the plane of `points_m` by robust regression of their noisy depth from `viewpoint_m`."""
    centre_m = np.median(points_m, axis=0).astype(np.float64)
    direction = viewpoint_m - centre_m
    if abs(direction @ keyframes.world_up) >= MAX_UP_COSINE * np.linalg.norm(direction):
        return None
    horizontal = direction - (direction @ keyframes.world_up) * keyframes.world_up
    frontal = create_upright_plane(centre_m, horizontal, keyframes.world_up)
    local_m = frontal.to_local_coordinates(points_m)
    design = np.c_[local_m[:, :2], np.ones(len(local_m))]
    solution = least_squares(
        lambda parameters: design @ parameters - local_m[:, 2],
        np.zeros(3),
        loss="cauchy",
        f_scale=_BORDER_NOISE * keyframes.distance_m,
    ).x
    normal = frontal.normal - solution[:2] @ frontal.tangents
    return create_upright_plane(centre_m + solution[2] * frontal.normal, normal, keyframes.world_up)


def _is_probable_mirror(keyframes: Keyframes, region: SpecularRegion, border_m: Float32Array) -> bool:
    """Return whether `border_m` is on both sides of `region`, and what lies behind it is seen only through it."""
    width_m = region.cell_mask.shape[1] * region.cell_size_m
    columns = region.plane.to_local_coordinates(border_m)[:, 0] / width_m
    side_fraction = min((columns < 0.25).mean(), (columns > 0.75).mean())  # an open door has one such side
    rays = classify_ray_ends(keyframes, region.plane, sample_rays(keyframes, region)[1])
    pixels = subsample_evenly(rays.select_pixels(RayClass.UNKNOWN), _RAY_COUNT)
    return bool(
        side_fraction >= _MIN_SIDE_FRACTION
        and len(pixels) > 0
        and rays.compute_fraction(RayClass.OPAQUE) <= MAX_CONTRADICTING_FRACTION
        and measure_directly_seen_fraction(keyframes, region, pixels) <= MAX_CONTRADICTING_FRACTION
        and measure_edge_fraction(keyframes, region, get_boundary_mask(region.cell_mask)) >= MIN_EDGE_FRACTION
    )
