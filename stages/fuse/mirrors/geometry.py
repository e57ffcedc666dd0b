"""Reflection about a plane, and the intersection of rays with it."""

import numpy as np

from splatlabel.common.array_types import BoolArray, Float32Array, Float64Array
from splatlabel.stages.fuse.plane_fitting import Plane
from splatlabel.stages.fuse.specular_region import SpecularRegion


def create_upright_plane(origin_m: Float64Array, normal: Float64Array, world_up: Float64Array) -> Plane:
    """Return the plane whose first axis is horizontal, and whose second points upwards."""
    normal = normal / np.linalg.norm(normal)
    horizontal = np.cross(world_up, normal)
    horizontal /= np.linalg.norm(horizontal)
    return Plane(origin_m, np.array([horizontal, np.cross(normal, horizontal), normal]), np.zeros(0, np.int64))


def reflect_points(plane: Plane, points_m: Float32Array) -> Float64Array:
    return plane.origin_m + reflect_vectors(plane, points_m - plane.origin_m)


def reflect_vectors(plane: Plane, vectors: Float32Array | Float64Array) -> Float64Array:
    return np.asarray(vectors - 2 * np.outer(vectors @ plane.normal, plane.normal))


def intersect_rays(plane: Plane, starts_m: Float32Array, ends_m: Float32Array | Float64Array) -> Float64Array:
    """Return the points, (N, 3), at which the lines from `starts_m` to `ends_m` cross `plane`."""
    fractions = ((plane.origin_m - starts_m) @ plane.normal) / ((ends_m - starts_m) @ plane.normal)
    return np.asarray(starts_m + fractions[:, None] * (ends_m - starts_m))


def find_crossing_rays(
    region: SpecularRegion, starts_m: Float32Array, ends_m: Float32Array | Float64Array
) -> BoolArray:
    """Return which of the rays from `starts_m` to `ends_m`, (N, 3), pass through `region` from its front."""
    plane = region.plane
    mask = (plane.to_local_coordinates(starts_m)[:, 2] > 0) & (plane.to_local_coordinates(ends_m)[:, 2] < 0)
    mask[mask] = region.contains_points(plane.to_local_coordinates(intersect_rays(plane, starts_m[mask], ends_m[mask])))
    return np.asarray(mask)
