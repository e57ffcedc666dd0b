"""Estimation of the plane that reflects an aperture's points onto the scene: RANSAC, then point-to-plane ICP."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from splatlabel.common.array_types import Float32Array, Int64Array
from splatlabel.common.kernels.jit import jit
from splatlabel.stages.fuse.mirrors.apertures import Aperture
from splatlabel.stages.fuse.mirrors.geometry import (
    create_upright_plane,
    intersect_rays,
    reflect_points,
    reflect_vectors,
)
from splatlabel.stages.fuse.mirrors.keyframes import Keyframes
from splatlabel.stages.fuse.mirrors.surfels import (
    MIN_NORMAL_COSINE,
    SurfelMap,
    Vector,
    add_scaled,
    compute_dot,
    find_surfel,
    find_surfels,
    get_vector,
)
from splatlabel.stages.fuse.plane_fitting import Plane

MAX_INVARIANT_COSINE = 0.25
"""A surface whose normal is this perpendicular to a mirror's, such as the floor, is its own reflection."""
MAX_UP_COSINE = 0.87
"""A mirror leans by at most 60 degrees, which excludes glossy floors and table tops."""
_POINT_COUNT = 96
_CONTOUR_POINT_COUNT = 24
_ANCHOR_COUNT = 6
_MAX_PAIRED_SURFELS = 6_000
_PREEMPTION_INTERVAL = 12
_MIN_SCORE = 0.12
_INVARIANT_WEIGHT = 0.3
_MIN_UNOCCLUDED_CONTOUR_FRACTION = 0.4
_CHROMA_TOLERANCE = 0.2  # of logarithmic colours
_LUMINANCE_TOLERANCE = 0.7
_ICP_DAMPING = 1e-3


@dataclass(frozen=True, eq=False)
class Hypothesis:
    plane: Plane
    """Its origin is the centre of the aperture."""
    aperture: Aperture
    score: float


def search_mirror_plane(keyframes: Keyframes, surfels: SurfelMap, aperture: Aperture) -> Hypothesis | None:
    """Return the best of the planes that bisect a point of `aperture` and a surfel of similar colour."""
    rng = np.random.default_rng(0)
    pixels = rng.choice(aperture.pixel_indices, _POINT_COUNT)
    points_m = keyframes.points_m[pixels]
    position_m = keyframes.get_camera_positions(pixels[:1])
    samples = points_m, keyframes.normals[pixels], keyframes.log_colours[pixels]
    contour_m = rng.choice(aperture.contour_m, _CONTOUR_POINT_COUNT)
    score, normal, offset_m = _run_ransac(surfels, samples, contour_m, tuple(position_m[0]), tuple(keyframes.world_up))
    if score <= _MIN_SCORE:
        return None
    plane = create_upright_plane(offset_m * np.array(normal), np.array(normal), keyframes.world_up)
    centre_m = intersect_rays(plane, position_m, points_m.mean(0, keepdims=True))[0]
    return Hypothesis(create_upright_plane(centre_m, plane.normal, keyframes.world_up), aperture, score)


def refine_mirror_plane(
    keyframes: Keyframes, surfels: SurfelMap, plane: Plane, pixel_indices: Int64Array, iterations: int = 5
) -> Plane:
    """Return `plane` after robust ICP between the reflected points of `pixel_indices` and `surfels`."""
    points_m = keyframes.points_m[pixel_indices]
    tolerances_m = keyframes.compute_tolerances_m(pixel_indices)
    for _ in range(iterations):
        reflected_m = reflect_points(plane, points_m)
        reflected_normals = reflect_vectors(plane, keyframes.normals[pixel_indices])
        matches = find_surfels(surfels, reflected_m, reflected_normals)
        for sign in (-1, 1):  # widens the basin of convergence
            offset_matches = find_surfels(
                surfels, reflected_m + 2 * sign * surfels.voxel_m * reflected_normals, reflected_normals
            )
            matches = np.where(matches < 0, offset_matches, matches)
        is_matched = matches >= 0
        normals = surfels.normals[matches[is_matched]]
        residuals_m = ((reflected_m - surfels.points_m[matches])[is_matched] * normals).sum(1)
        local_m = plane.to_local_coordinates(points_m[is_matched])
        normals_local = normals @ plane.axes.T
        # The parameters are the tilt of the normal towards each tangent, and the plane's shift along its normal.
        tilt_jacobian = local_m[:, :2] * normals_local[:, 2:] + local_m[:, 2:] * normals_local[:, :2]
        jacobian = 2 * np.c_[-tilt_jacobian, normals_local[:, 2]]
        weighted = jacobian.T / (1 + (residuals_m / tolerances_m[is_matched]) ** 2)
        hessian = weighted @ jacobian + _ICP_DAMPING * (1 + len(pixel_indices)) * np.eye(3)
        step = np.linalg.solve(hessian, -weighted @ residuals_m)
        origin_m = plane.origin_m + step[2] * plane.normal
        plane = create_upright_plane(origin_m, plane.normal + step[:2] @ plane.tangents, keyframes.world_up)
    return plane


type _Samples = tuple[Float32Array, Float32Array, Float32Array]
"""Points, normals and logarithmic colours."""


@jit(cache=True, nogil=True, fastmath=True)
def _run_ransac(
    surfels: SurfelMap, samples: _Samples, contour_m: Float32Array, position_m: Vector, world_up: Vector
) -> tuple[float, Vector, float]:
    """Return the best score, and its plane's normal and offset."""
    points_m, normals, log_colours = samples
    best_score = _MIN_SCORE
    best_normal, best_offset_m = (0.0, 0.0, 0.0), 0.0
    stride = 1 + len(surfels.points_m) // _MAX_PAIRED_SURFELS
    for anchor in range(_ANCHOR_COUNT):
        point_m, point_normal = get_vector(points_m, anchor), get_vector(normals, anchor)
        for index in range(anchor % stride, len(surfels.points_m), stride):
            chord_m = add_scaled(get_vector(surfels.points_m, index), -1.0, point_m)
            length_m = np.sqrt(compute_dot(chord_m, chord_m)) + 1e-9
            normal = add_scaled((0.0, 0.0, 0.0), 1 / length_m, chord_m)
            offset_m = compute_dot(normal, point_m) + length_m / 2
            reflected_normal = add_scaled(point_normal, -2 * compute_dot(point_normal, normal), normal)
            if (
                compute_dot(reflected_normal, get_vector(surfels.normals, index)) < MIN_NORMAL_COSINE
                or compute_dot(normal, position_m) < offset_m + surfels.voxel_m
                or abs(compute_dot(normal, world_up)) > MAX_UP_COSINE
                or _compare_colours(get_vector(log_colours, anchor), get_vector(surfels.log_colours, index)) == 0
            ):
                continue
            weight = _score_contour(contour_m, normal, offset_m, surfels.voxel_m)
            if weight > 0:
                score = weight * _score_reflection(surfels, samples, normal, offset_m, best_score / weight)
                if score > best_score:
                    best_score, best_normal, best_offset_m = score, normal, offset_m
    return best_score, best_normal, best_offset_m


@jit(_nrt=False, fastmath=True)
def _score_contour(contour_m: Float32Array, normal: Vector, offset_m: float, tolerance_m: float) -> float:
    """Return 1 for a contour in the plane, 0.5 for one behind it (a frameless mirror), and 0 for one in front."""
    unoccluded_count = coplanar_count = 0
    for index in range(len(contour_m)):
        height_m = compute_dot(get_vector(contour_m, index), normal) - offset_m
        unoccluded_count += height_m < tolerance_m
        coplanar_count += abs(height_m) < tolerance_m
    if unoccluded_count < _MIN_UNOCCLUDED_CONTOUR_FRACTION * len(contour_m):
        return 0.0
    return 0.5 + 0.5 * coplanar_count / len(contour_m)


@jit(_nrt=False, fastmath=True)
def _score_reflection(
    surfels: SurfelMap, samples: _Samples, normal: Vector, offset_m: float, best_score: float
) -> float:
    """Return the mean agreement of the reflected `samples` with `surfels`, or 0 once it is far below `best_score`."""
    points_m, normals, log_colours = samples
    total = 0.0
    for index in range(len(points_m)):
        if index % _PREEMPTION_INTERVAL == 0 and total < best_score * (index - 2 * np.sqrt(index)):
            return 0.0
        point_m, point_normal = get_vector(points_m, index), get_vector(normals, index)
        height_m = compute_dot(point_m, normal) - offset_m
        cosine = compute_dot(point_normal, normal)
        if height_m > -surfels.voxel_m:
            continue
        reflected_m = add_scaled(point_m, -2 * height_m, normal)
        match = find_surfel(surfels, reflected_m, add_scaled(point_normal, -2 * cosine, normal))
        if match >= 0:
            weight = _INVARIANT_WEIGHT if abs(cosine) < MAX_INVARIANT_COSINE else 1.0
            total += weight * _compare_colours(get_vector(log_colours, index), get_vector(surfels.log_colours, match))
    return total / len(points_m)


@jit(_nrt=False, fastmath=True)
def _compare_colours(first: Vector, second: Vector) -> float:
    """Return the similarity of two logarithmic colours, in [0, 1]."""
    red, green, blue = add_scaled(first, -1.0, second)
    return max(0.0, 1 - _compute_colour_distance(red, green, blue))


def compute_colour_distance[T: (float, NDArray[np.floating])](red: T, green: T, blue: T) -> T:
    """Return the squared norm of a difference of logarithmic colours. A change of exposure leaves it below 1."""
    luminance = (red + green + blue) / 3
    squared_chroma = (red - luminance) ** 2 + (green - luminance) ** 2 + (blue - luminance) ** 2
    distance: T = squared_chroma / _CHROMA_TOLERANCE**2 + (luminance / _LUMINANCE_TOLERANCE) ** 2
    return distance


_compute_colour_distance = jit(fastmath=True)(compute_colour_distance)
