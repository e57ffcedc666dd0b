"""Numba kernels for the EWA projection of 3D Gaussians, with gsplat's conventions, and its backward pass."""

import math

import numba
import numpy as np
from numpy.typing import NDArray

from splatlabel.common.array_types import Float32Array, Float64Array
from splatlabel.common.kernels.jit import jit

NEAR_M = 0.01
BLUR_PX2 = 0.3
MIN_ALPHA = 1 / 255

CENTRE_X, CENTRE_Y, CONIC_XX, CONIC_XY, CONIC_YY, OPACITY, LOG2_OPACITY, MIN_LOG2_FALLOFF = range(8)
"""The columns of an ellipse. The conic is the inverse 2D covariance, in pixels.

The Gaussian cannot contribute to a 4x4 block at whose centre the log2 of its falloff is below `MIN_LOG2_FALLOFF`.
"""
_ELLIPSE_COLUMN_COUNT = MIN_LOG2_FALLOFF + 1
LEFT, RIGHT, TOP, BOTTOM = range(4)
"""The columns of a bounding box."""

Vector = tuple[float, float, float]
BoundingBoxes = NDArray[np.int32]
_inline_kernel = jit(forceinline=True, fastmath=True)
_parallel_kernel = jit(cache=True, nogil=True, parallel=True, fastmath=True)


@_inline_kernel
def _compute_dot(a: Vector, b: Vector) -> float:
    return a[0] * b[0] + a[1] * b[1] + a[2] * b[2]


@_inline_kernel
def _combine_linearly(p: float, a: Vector, q: float, b: Vector) -> Vector:
    return p * a[0] + q * b[0], p * a[1] + q * b[1], p * a[2] + q * b[2]


@_inline_kernel
def _scale_axes(a: Vector, scales: Float32Array, i: int) -> Vector:
    return a[0] * scales[i, 0], a[1] * scales[i, 1], a[2] * scales[i, 2]


@_inline_kernel
def _normalise_quaternion(quaternions: Float32Array, i: int) -> tuple[float, float, float, float, float]:
    """Return the unit w, x, y, z of quaternion `i`, and its inverse norm."""
    w, x, y, z = quaternions[i, 0], quaternions[i, 1], quaternions[i, 2], quaternions[i, 3]
    inverse_norm = 1 / math.sqrt(w * w + x * x + y * y + z * z)
    return w * inverse_norm, x * inverse_norm, y * inverse_norm, z * inverse_norm, inverse_norm


@_inline_kernel
def _compute_rotation_rows(w: float, x: float, y: float, z: float) -> tuple[Vector, Vector, Vector]:
    return (
        (1 - 2 * (y * y + z * z), 2 * (x * y - w * z), 2 * (x * z + w * y)),
        (2 * (x * y + w * z), 1 - 2 * (x * x + z * z), 2 * (y * z - w * x)),
        (2 * (x * z - w * y), 2 * (y * z + w * x), 1 - 2 * (x * x + y * y)),
    )


@_inline_kernel
def _clamp_to_frustum(coordinate: float, focal: float, centre: float, size_px: float) -> float:
    """Clamp x/z or y/z to 15% of the image size outside the image, beyond which the linearisation diverges."""
    return min(max(coordinate, (-centre - 0.5 - 0.15 * size_px) / focal), (1.15 * size_px - centre - 0.5) / focal)


@_parallel_kernel
def project_gaussians(
    means: Float32Array, quaternions: Float32Array, scales: Float32Array, opacities: Float32Array, pinhole: Float64Array
) -> tuple[Float32Array, BoundingBoxes]:
    """Return (N, 8) ellipses and (N, 4) inclusive pixel bounding boxes. A culled Gaussian's `RIGHT` is -1.

    `means` and `quaternions` are in the camera frame, and `pinhole` is (fx, fy, cx, cy, width, height).
    """
    fx, fy, cx, cy, width, height = pinhole[0], pinhole[1], pinhole[2], pinhole[3], pinhole[4], pinhole[5]
    ellipses = np.empty((len(means), _ELLIPSE_COLUMN_COUNT), np.float32)
    boxes = np.empty((len(means), 4), np.int32)
    for i in numba.prange(len(means)):
        boxes[i, LEFT] = 0
        boxes[i, RIGHT] = -1
        boxes[i, TOP] = 0
        boxes[i, BOTTOM] = -1
        depth = means[i, 2]
        if not (depth >= NEAR_M and opacities[i] >= MIN_ALPHA):
            continue
        w, x, y, z, _ = _normalise_quaternion(quaternions, i)
        row0, row1, row2 = _compute_rotation_rows(w, x, y, z)
        ray_x, ray_y = means[i, 0] / depth, means[i, 1] / depth
        clamped_x, clamped_y = _clamp_to_frustum(ray_x, fx, cx, width), _clamp_to_frustum(ray_y, fy, cy, height)
        # The rows of the Jacobian times the scaled axes: the 2D covariance is their Gram matrix.
        a = _scale_axes(_combine_linearly(fx / depth, row0, -fx * clamped_x / depth, row2), scales, i)
        b = _scale_axes(_combine_linearly(fy / depth, row1, -fy * clamped_y / depth, row2), scales, i)
        xx = _compute_dot(a, a) + BLUR_PX2
        xy = _compute_dot(a, b)
        yy = _compute_dot(b, b) + BLUR_PX2
        determinant = xx * yy - xy * xy
        u = fx * ray_x + cx
        v = fy * ray_y + cy
        ellipses[i, LOG2_OPACITY] = math.log2(opacities[i])
        radius_sigmas = math.sqrt(max(0.0, 2 * (math.log(2) * ellipses[i, LOG2_OPACITY] - math.log(MIN_ALPHA))))
        left, right = max(0.0, u - radius_sigmas * math.sqrt(xx)), min(width - 1, u + radius_sigmas * math.sqrt(xx))
        top, bottom = max(0.0, v - radius_sigmas * math.sqrt(yy)), min(height - 1, v + radius_sigmas * math.sqrt(yy))
        if determinant > 0 and left <= right and top <= bottom:
            ellipses[i, CENTRE_X] = u
            ellipses[i, CENTRE_Y] = v
            ellipses[i, OPACITY] = opacities[i]
            ellipses[i, CONIC_XX] = yy / determinant
            ellipses[i, CONIC_XY] = -xy / determinant
            ellipses[i, CONIC_YY] = xx / determinant
            # The Mahalanobis distance from a block's centre to its farthest pixel.
            corner_sigmas = 1.5 * math.sqrt((xx + yy + 2 * abs(xy)) / determinant)
            ellipses[i, MIN_LOG2_FALLOFF] = -0.5 / math.log(2) * (1.001 * radius_sigmas + corner_sigmas) ** 2
            boxes[i, LEFT] = int(left)
            boxes[i, RIGHT] = int(right)
            boxes[i, TOP] = int(top)
            boxes[i, BOTTOM] = int(bottom)
    return ellipses, boxes


@_parallel_kernel
def project_gaussians_backward(
    means: Float32Array,
    quaternions: Float32Array,
    scales: Float32Array,
    pinhole: Float64Array,
    ellipses: Float32Array,
    boxes: BoundingBoxes,
    d_ellipses: Float32Array,
) -> tuple[Float32Array, Float32Array, Float32Array]:
    """Return the gradients of `means`, `quaternions` and `scales`. `d_ellipses` starts with the ellipses' columns."""
    fx, fy, cx, cy, width, height = pinhole[0], pinhole[1], pinhole[2], pinhole[3], pinhole[4], pinhole[5]
    d_means = np.empty_like(means)
    d_quaternions = np.empty_like(quaternions)
    d_scales = np.empty_like(scales)
    for i in numba.prange(len(means)):
        if boxes[i, RIGHT] < 0:
            for axis in range(3):
                d_means[i, axis] = d_scales[i, axis] = d_quaternions[i, axis] = d_quaternions[i, 3] = 0
            continue
        w, x, y, z, inverse_norm = _normalise_quaternion(quaternions, i)
        row0, row1, row2 = _compute_rotation_rows(w, x, y, z)
        depth = np.float64(means[i, 2])
        ray_x, ray_y, jx, jy = means[i, 0] / depth, means[i, 1] / depth, fx / depth, fy / depth
        clamped_x, clamped_y = _clamp_to_frustum(ray_x, fx, cx, width), _clamp_to_frustum(ray_y, fy, cy, height)
        unscaled_a, unscaled_b = (
            _combine_linearly(jx, row0, -jx * clamped_x, row2),
            _combine_linearly(jy, row1, -jy * clamped_y, row2),
        )
        a, b = _scale_axes(unscaled_a, scales, i), _scale_axes(unscaled_b, scales, i)

        # For the conic Q with gradient G, the covariance's gradient is -Q G Q.
        p, q, r = (
            np.float64(ellipses[i, CONIC_XX]),
            np.float64(ellipses[i, CONIC_XY]),
            np.float64(ellipses[i, CONIC_YY]),
        )
        d_xx = -(p * p * d_ellipses[i, CONIC_XX] + p * q * d_ellipses[i, CONIC_XY] + q * q * d_ellipses[i, CONIC_YY])
        d_xy = -(
            2 * p * q * d_ellipses[i, CONIC_XX]
            + (p * r + q * q) * d_ellipses[i, CONIC_XY]
            + 2 * q * r * d_ellipses[i, CONIC_YY]
        )
        d_yy = -(q * q * d_ellipses[i, CONIC_XX] + q * r * d_ellipses[i, CONIC_XY] + r * r * d_ellipses[i, CONIC_YY])
        d_a, d_b = _combine_linearly(2 * d_xx, a, d_xy, b), _combine_linearly(d_xy, a, 2 * d_yy, b)
        for axis in range(3):
            d_scales[i, axis] = d_a[axis] * unscaled_a[axis] + d_b[axis] * unscaled_b[axis]

        d_unscaled_a, d_unscaled_b = _scale_axes(d_a, scales, i), _scale_axes(d_b, scales, i)
        d_ray_x = fx * d_ellipses[i, CENTRE_X] - (jx * _compute_dot(d_unscaled_a, row2) if clamped_x == ray_x else 0.0)
        d_ray_y = fy * d_ellipses[i, CENTRE_Y] - (jy * _compute_dot(d_unscaled_b, row2) if clamped_y == ray_y else 0.0)
        d_means[i, 0] = d_ray_x / depth
        d_means[i, 1] = d_ray_y / depth
        d_means[i, 2] = -(d_ray_x * ray_x + d_ray_y * ray_y + _compute_dot(d_a, a) + _compute_dot(d_b, b)) / depth

        d_row0 = _combine_linearly(jx, d_unscaled_a, 0.0, d_unscaled_b)
        d_row1 = _combine_linearly(0.0, d_unscaled_a, jy, d_unscaled_b)
        d_row2 = _combine_linearly(-clamped_x, d_row0, -clamped_y, d_row1)
        dw = x * (d_row2[1] - d_row1[2]) + y * (d_row0[2] - d_row2[0]) + z * (d_row1[0] - d_row0[1])
        dx = (
            w * (d_row2[1] - d_row1[2])
            + y * (d_row0[1] + d_row1[0])
            + z * (d_row0[2] + d_row2[0])
            - 2 * x * (d_row1[1] + d_row2[2])
        )
        dy = (
            w * (d_row0[2] - d_row2[0])
            + x * (d_row0[1] + d_row1[0])
            + z * (d_row1[2] + d_row2[1])
            - 2 * y * (d_row0[0] + d_row2[2])
        )
        dz = (
            w * (d_row1[0] - d_row0[1])
            + x * (d_row0[2] + d_row2[0])
            + y * (d_row1[2] + d_row2[1])
            - 2 * z * (d_row0[0] + d_row1[1])
        )
        # The rotation is invariant to the quaternion's norm, so the radial component is projected out.
        radial = dw * w + dx * x + dy * y + dz * z
        d_quaternions[i, 0] = 2 * inverse_norm * (dw - radial * w)
        d_quaternions[i, 1] = 2 * inverse_norm * (dx - radial * x)
        d_quaternions[i, 2] = 2 * inverse_norm * (dy - radial * y)
        d_quaternions[i, 3] = 2 * inverse_norm * (dz - radial * z)
    return d_means, d_quaternions, d_scales
