"""The ray tracer's Numba kernel, which intersects rays with a table of solids and shades the hits."""

import math

import cv2
import numpy as np
from numpy.random import Generator
from numpy.typing import NDArray

from splatlabel.common.array_types import Float32Array, Float64Array
from splatlabel.common.kernels.jit import jit
from splatlabel.simulate.room import (
    CENTRE_X,
    CENTRE_Y,
    CENTRE_Z,
    COS_YAW,
    HALF_EXTENT_X,
    HALF_EXTENT_Y,
    HALF_EXTENT_Z,
    RED,
    SHAPE,
    SIN_YAW,
    TEXTURE_CONTRAST,
    Shape,
    Vector3,
)

_TILE_SIZE = 16
_TEXTURE_SIZE = 512
_TEXELS_PER_M = 130.0
_BOX, _CYLINDER = int(Shape.BOX), int(Shape.CYLINDER)
_inline = jit(forceinline=True)


def generate_texture(rng: Generator) -> Float32Array:
    """Return periodic 1/f noise, which has detail at every scale, with one wrapped row and column for interpolation."""
    frequency = np.hypot(*np.meshgrid(np.fft.fftfreq(_TEXTURE_SIZE), np.fft.rfftfreq(_TEXTURE_SIZE), indexing="ij"))
    spectrum = np.fft.rfft2(rng.normal(size=(_TEXTURE_SIZE, _TEXTURE_SIZE)))
    noise = np.fft.irfft2(spectrum / np.maximum(frequency, 0.02))
    return np.asarray(cv2.copyMakeBorder(noise / noise.std(), 0, 1, 0, 1, cv2.BORDER_WRAP), np.float32)


@_inline
def _compute_dot(a: Vector3, b: Vector3) -> float:
    return a[0] * b[0] + a[1] * b[1] + a[2] * b[2]


@_inline
def _compute_angle(a: Vector3, b: Vector3) -> float:
    cosine = _compute_dot(a, b) / math.sqrt(_compute_dot(a, a) * _compute_dot(b, b))
    return math.acos(min(1.0, max(-1.0, cosine)))


@_inline
def _get_vector(vectors: Float32Array, y: int, x: int) -> Vector3:
    return np.float64(vectors[y, x, 0]), np.float64(vectors[y, x, 1]), np.float64(vectors[y, x, 2])


@_inline
def _get_tile_origin(origins: Float64Array, y: int) -> Vector3:
    """Return the origin of the middle row of the tiles that contain row `y`."""
    row = min(y - y % _TILE_SIZE + _TILE_SIZE // 2, len(origins) - 1)
    return origins[row, 0], origins[row, 1], origins[row, 2]


@_inline
def _to_local_frame(vector: Vector3, solids: Float32Array, index: int) -> Vector3:
    """Rotate and scale a world-frame vector into the frame in which the solid spans -1 to 1."""
    cos, sin = solids[index, COS_YAW], solids[index, SIN_YAW]
    return (
        (cos * vector[0] + sin * vector[1]) / solids[index, HALF_EXTENT_X],
        (cos * vector[1] - sin * vector[0]) / solids[index, HALF_EXTENT_Y],
        vector[2] / solids[index, HALF_EXTENT_Z],
    )


@_inline
def _compute_world_normal(normals_local: Float32Array, y: int, x: int, solids: Float32Array, index: int) -> Vector3:
    nx = normals_local[y, x, 0] / solids[index, HALF_EXTENT_X]
    ny = normals_local[y, x, 1] / solids[index, HALF_EXTENT_Y]
    nz = normals_local[y, x, 2] / solids[index, HALF_EXTENT_Z]
    cos, sin = solids[index, COS_YAW], solids[index, SIN_YAW]
    length = math.sqrt(nx * nx + ny * ny + nz * nz)
    return np.float64(cos * nx - sin * ny) / length, np.float64(sin * nx + cos * ny) / length, np.float64(nz) / length


@_inline
def _intersect_slab(origin: float, direction: float) -> tuple[float, float]:
    """Return the ray parameters of entry into and exit from the interval -1 to 1 on one axis."""
    t_lower, t_upper = (-1 - origin) / direction, (1 - origin) / direction
    return min(t_lower, t_upper), max(t_lower, t_upper)


@_inline
def _intersect_solid(origin: Vector3, direction: Vector3, shape: int) -> tuple[float, Vector3]:
    """Return the ray parameter of the hit on a unit solid (infinity for a miss), and the local normal."""
    t_near, t_far = _intersect_slab(origin[2], direction[2])
    normal = (0.0, 0.0, -math.copysign(1.0, direction[2]))
    if shape == _BOX:
        for axis in range(2):
            t_entry, t_exit = _intersect_slab(origin[axis], direction[axis])
            if t_entry > t_near:
                sign = -math.copysign(1.0, direction[axis])
                t_near = t_entry
                normal = (sign * (1 - axis), sign * axis, 0.0)
            t_far = min(t_far, t_exit)
    else:
        if shape == _CYLINDER:
            origin = (origin[0], origin[1], 0.0)
            direction = (direction[0], direction[1], 0.0)
        a = _compute_dot(direction, direction)
        half_b = _compute_dot(origin, direction)
        discriminant = half_b * half_b - a * (_compute_dot(origin, origin) - 1)
        if discriminant <= 0:
            return math.inf, normal
        t_entry = (-half_b - math.sqrt(discriminant)) / a
        if t_entry > t_near:
            t_near = t_entry
            normal = (
                origin[0] + t_entry * direction[0],
                origin[1] + t_entry * direction[1],
                origin[2] + t_entry * direction[2],
            )
        t_far = min(t_far, (math.sqrt(discriminant) - half_b) / a)
    return (t_near if 0 < t_near < t_far else math.inf), normal


@_inline
def _is_outside_cone(
    offset_world: Vector3,
    origin_local: Vector3,
    cone_axis: Vector3,
    cone_angle: float,
    solids: Float32Array,
    index: int,
) -> bool:
    """Test conservatively whether all rays of a cone miss a solid: its axis misses the dilated bounding box."""
    bounding_radius_m = math.sqrt(
        solids[index, HALF_EXTENT_X] ** 2 + solids[index, HALF_EXTENT_Y] ** 2 + solids[index, HALF_EXTENT_Z] ** 2
    )
    margin_m = cone_angle * (math.sqrt(_compute_dot(offset_world, offset_world)) + bounding_radius_m)
    direction_local = _to_local_frame(cone_axis, solids, index)
    t_near, t_far = 0.0, math.inf
    for axis in range(3):
        dilation = 1 + margin_m / solids[index, HALF_EXTENT_X + axis]
        t_entry, t_exit = _intersect_slab(origin_local[axis] / dilation, direction_local[axis] / dilation)
        t_near, t_far = max(t_near, t_entry), min(t_far, t_exit)
    return t_near > t_far


@_inline
def _shade_point(point: Vector3, normal: Vector3, solids: Float32Array, index: int, texture: Float32Array) -> float:
    """Return the Lambertian, and so view-independent, intensity at the world-frame `point`."""
    u, v = (point[0], point[1]) if abs(normal[2]) > 0.7 else (point[0] + 0.6 * point[1], point[2])
    if abs(normal[2]) <= 0.7 and abs(normal[0] + 0.6 * normal[1]) > 0.9:
        u = point[1] - 0.6 * point[0]
    u, v = (u + 100 + index) * _TEXELS_PER_M, (v + 100) * _TEXELS_PER_M
    x, y = int(u) & (_TEXTURE_SIZE - 1), int(v) & (_TEXTURE_SIZE - 1)
    fraction_x, fraction_y = u - int(u), v - int(v)
    upper = texture[y, x] + fraction_x * (texture[y, x + 1] - texture[y, x])
    lower = texture[y + 1, x] + fraction_x * (texture[y + 1, x + 1] - texture[y + 1, x])
    albedo = 1 + 0.6 * solids[index, TEXTURE_CONTRAST] * (upper + fraction_y * (lower - upper))
    return float(albedo * (0.75 + _compute_dot(normal, (0.16, 0.09, 0.2))))


@jit(cache=True, nogil=True)
def trace_rays(
    rays: Float32Array, origins: Float64Array, near_m: Float32Array, solids: Float32Array, texture: Float32Array
) -> tuple[Float32Array, Float32Array, Float32Array, NDArray[np.int32]]:
    """Return the fields of `RayHits` for world-frame `rays`, shape (H, W, 3), culling solids per image tile.

    `origins`, shape (H, 3), is sampled once per row of tiles. Hits nearer than `near_m`, shape (H, W), are ignored.
    """
    height, width = rays.shape[:2]
    depth_m = np.full((height, width), np.inf, np.float32)
    solid_index = np.full((height, width), -1, np.int32)
    normals = np.zeros_like(rays)  # in each solid's local frame until the shading pass
    radiance = np.zeros_like(rays)
    for top in range(0, height, _TILE_SIZE):
        origin = _get_tile_origin(origins, top)
        for left in range(0, width, _TILE_SIZE):
            bottom, right = min(top + _TILE_SIZE, height), min(left + _TILE_SIZE, width)
            cone_axis = _get_vector(rays, (top + bottom) // 2, (left + right) // 2)
            cone_angle = 1.5 * _compute_angle(_get_vector(rays, top, left), _get_vector(rays, bottom - 1, right - 1))
            for index in range(len(solids)):
                offset_world = (
                    origin[0] - solids[index, CENTRE_X],
                    origin[1] - solids[index, CENTRE_Y],
                    origin[2] - solids[index, CENTRE_Z],
                )
                origin_local = _to_local_frame(offset_world, solids, index)
                if _is_outside_cone(offset_world, origin_local, cone_axis, cone_angle, solids, index):
                    continue
                shape = int(solids[index, SHAPE])
                for y in range(top, bottom):
                    for x in range(left, right):
                        direction_local = _to_local_frame(_get_vector(rays, y, x), solids, index)
                        t_hit, normal = _intersect_solid(origin_local, direction_local, shape)
                        if t_hit < depth_m[y, x] and t_hit > near_m[y, x]:
                            depth_m[y, x] = t_hit
                            solid_index[y, x] = index
                            normals[y, x, 0], normals[y, x, 1], normals[y, x, 2] = normal
    for y in range(height):
        origin = _get_tile_origin(origins, y)
        for x in range(width):
            index = solid_index[y, x]
            if index < 0:
                depth_m[y, x] = 0
                continue
            t = depth_m[y, x]
            ray = _get_vector(rays, y, x)
            point = (origin[0] + t * ray[0], origin[1] + t * ray[1], origin[2] + t * ray[2])
            normal = _compute_world_normal(normals, y, x, solids, index)
            intensity = _shade_point(point, normal, solids, index, texture)
            for channel in range(3):
                normals[y, x, channel] = normal[channel]
                radiance[y, x, channel] = intensity * solids[index, RED + channel]
    return depth_m, normals, radiance, solid_index
