"""A coarse surfel map of the keyframes, with a spatial hash for constant-time association."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from splatlabel.common.array_types import Float32Array, Float64Array, Int64Array
from splatlabel.common.kernels.jit import jit
from splatlabel.stages.fuse.mirrors.keyframes import Keyframes

_VOXEL_SIZE = 0.05  # as a fraction of the scan's median depth
_PIXEL_STRIDE = 3
_TABLE_SIZE = 1 << 22
_HASH_FACTORS = (73856093, 19349663, 83492791, 2654435761)
_MIN_AXIS_COSINE = 0.35  # a surfel is stored under each axis that may dominate a similar normal
MIN_NORMAL_COSINE = 0.9


class SurfelMap(NamedTuple):
    """The mean of the points in each voxel that face the same coordinate axis. It includes reflections and people."""

    voxel_m: float
    points_m: Float32Array
    normals: Float32Array
    log_colours: Float32Array
    table: NDArray[np.int32]
    """Surfel indices by hash. A lookup verifies its result, so collisions need no resolution."""


def build_surfel_map(keyframes: Keyframes) -> SurfelMap:
    voxel_m = _VOXEL_SIZE * keyframes.distance_m
    pixels = np.flatnonzero(keyframes.is_measured)[::_PIXEL_STRIDE]
    points_m, normals = keyframes.points_m[pixels], keyframes.normals[pixels]
    _, labels, counts = np.unique(_hash_points(points_m, normals, voxel_m), return_inverse=True, return_counts=True)
    points_m, normals, log_colours = (
        np.stack([np.bincount(labels, column) / counts for column in values.T], axis=1).astype(np.float32)
        for values in (points_m, normals, keyframes.log_colours[pixels])
    )
    normals /= np.maximum(np.linalg.norm(normals, axis=1, keepdims=True), 1e-6)
    table = np.zeros(_TABLE_SIZE, np.int32)
    for offset_m in (-voxel_m, voxel_m, 0):
        for axis in np.r_[np.eye(3), -np.eye(3)].astype(np.float32):
            indices = np.flatnonzero(normals @ axis > _MIN_AXIS_COSINE)
            offset_points_m = points_m[indices] + np.float32(offset_m) * normals[indices]
            table[_hash_points(offset_points_m, np.tile(axis, (len(indices), 1)), voxel_m) % _TABLE_SIZE] = indices
    return SurfelMap(voxel_m, points_m, normals, log_colours, table)


def find_surfels(
    surfels: SurfelMap, points_m: Float32Array | Float64Array, normals: Float32Array | Float64Array
) -> Int64Array:
    """Return the index of a surfel near each of `points_m`, (N, 3), that has a similar normal, or -1."""
    return _find_surfels(surfels, np.ascontiguousarray(points_m, np.float32), np.ascontiguousarray(normals, np.float32))


@jit(cache=True, nogil=True)
def _find_surfels(surfels: SurfelMap, points_m: Float32Array, normals: Float32Array) -> Int64Array:
    indices = np.empty(len(points_m), np.int64)
    for row in range(len(points_m)):
        indices[row] = find_surfel(surfels, get_vector(points_m, row), get_vector(normals, row))
    return indices


type Vector = tuple[float, float, float]


@jit(_nrt=False)
def get_vector(array: Float32Array, row: int) -> Vector:
    return array[row, 0], array[row, 1], array[row, 2]


@jit()
def compute_dot(first: Vector, second: Vector) -> float:
    return first[0] * second[0] + first[1] * second[1] + first[2] * second[2]


@jit()
def add_scaled(first: Vector, scale: float, second: Vector) -> Vector:
    return first[0] + scale * second[0], first[1] + scale * second[1], first[2] + scale * second[2]


@jit(_nrt=False)
def find_surfel(surfels: SurfelMap, point_m: Vector, normal: Vector) -> int:
    index = surfels.table[_hash_point(point_m, normal, surfels.voxel_m) % _TABLE_SIZE]
    offset_m = add_scaled(point_m, -1.0, get_vector(surfels.points_m, index))
    is_close = compute_dot(offset_m, offset_m) < (2 * surfels.voxel_m) ** 2
    return index if is_close and compute_dot(normal, get_vector(surfels.normals, index)) > MIN_NORMAL_COSINE else -1


@jit(cache=True, nogil=True)
def _hash_points(points_m: Float32Array, normals: Float32Array, voxel_m: float) -> Int64Array:
    keys = np.empty(len(points_m), np.int64)
    for row in range(len(points_m)):
        keys[row] = _hash_point(get_vector(points_m, row), get_vector(normals, row), voxel_m)
    return keys


@jit()
def _hash_point(point_m: Vector, normal: Vector, voxel_m: float) -> int:
    """Return a hash of the voxel of `point_m` and of the signed axis that dominates `normal`."""
    key = 0
    dominant_axis = 0
    for axis in range(3):
        key += int(np.floor(point_m[axis] / voxel_m)) * _HASH_FACTORS[axis]
        if abs(normal[axis]) > abs(normal[dominant_axis]):
            dominant_axis = axis
    return key + (2 * dominant_axis + (normal[dominant_axis] > 0)) * _HASH_FACTORS[3]
