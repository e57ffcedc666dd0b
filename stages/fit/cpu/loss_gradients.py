"""The analytic gradient of `losses.compute_image_loss` in three Numba passes, six times as fast as autograd on a CPU.

`sums` is the (8, H, W) image of blended feature sums, and `d_x` is the gradient of the loss with respect to `x`.
`buffers`, `ray_x` and `ray_y` are padded by one pixel. `is_vertical` is 0 or 1, and selects a tangent's axis.
"""

from typing import Any

import numba
import numpy as np
import torch
from torch import Tensor

from splatlabel.common.array_types import BoolArray, Float32Array, UInt8Array
from splatlabel.common.kernels.jit import jit, to_float32, to_int64, to_uint64
from splatlabel.common.splat.channels import ALPHA, BLUE, GREEN, NORMAL_X, NORMAL_Y, NORMAL_Z, PLANE_DISTANCE, RED
from splatlabel.common.splat.surface import MIN_ALPHA, compute_axis_rays, intersect_ray_plane
from splatlabel.stages.fit import losses
from splatlabel.stages.fit.targets import NORMAL_PRIOR_SCALE, TrainingView

_DEPTH, _VALID, _INVERSE_LENGTH, _COLOUR_SCALE, _RESIDUAL_X, _RESIDUAL_Y = range(6)
"""Indices into `buffers`. `_INVERSE_LENGTH` is 1 / |normal|; `_COLOUR_SCALE` is 1 / alpha, or 0 if masked."""
_BUFFER_COUNT = _RESIDUAL_Y + 1
_L1_WEIGHT, _DEPTH_WEIGHT, _COVERAGE_WEIGHT, _PRIOR_WEIGHT, _TANGENT_X_WEIGHT, _, _MIN_COSINE, _GAINS = range(8)
"""Offsets into `factors`. The y tangent's weight follows that of x, and there are three gains."""
_MEAN_A, _MEAN_B, _SQUARES, _PRODUCT = range(4)
"""The SSIM moments, as in `losses.compute_dssim`."""
_MOMENT_COUNT = _PRODUCT + 1
_D_DEPTH = 3
"""The row of `d_surface` that follows the normal's three."""
_FIXED_POINT_SCALE = 1 << 24
# No fastmath: with it, a cached kernel would round differently from a newly compiled one.
_parallel_kernel = jit(cache=True, nogil=True, parallel=True)
_row_kernel = jit(_nrt=False)


def compute_image_gradient(image: Tensor, target: TrainingView, weights: losses.LossWeights) -> Tensor:
    """Return the gradient of the image loss with respect to the (8, H, W) feature sums in `image`."""
    _, height, width = image.shape
    sums = image.numpy()
    rgb = target.rgb.numpy()
    ray_x, ray_y = (rays.numpy() for rays in compute_axis_rays(target.camera.pinhole, image.device, padding=1))
    valid_mask = np.ones((height, width), np.bool_) if target.valid_mask is None else target.valid_mask.numpy()
    buffers = np.empty((_BUFFER_COUNT, height + 2, width + 2), np.float32)
    buffers[:, (0, -1)] = buffers[:, :, (0, -1)] = 0
    colour_sums = np.empty((height, 2, 3), np.float32)
    _compute_surface(sums, rgb, valid_mask, ray_x, ray_y, buffers, colour_sums)

    exposure_gains = losses.compute_exposure_gains(*torch.from_numpy(colour_sums.sum(0, np.float64)))
    gains = np.broadcast_to(exposure_gains, 3).astype(np.float32)
    cells = torch.empty(_MOMENT_COUNT, height // losses.SSIM_CELL_SIZE, width // losses.SSIM_CELL_SIZE)
    _compute_neighbourhood_terms(sums, rgb, gains, ray_x, ray_y, buffers, cells.numpy())

    d_cells = _compute_ssim_gradient(cells, weights.colour)
    prior = np.zeros((3, 1, width), np.int8) if target.normal_prior is None else target.normal_prior.numpy()
    half_tolerance_m = (target.depth_tolerance_m.float() * (weights.depth_tolerance_scale / 2)).numpy()
    targets: tuple[Any, Any, Any, Any] = rgb, target.depth_m.numpy(), half_tolerance_m, prior
    factors = _compute_factors(weights, gains, width, height)
    d_image = torch.empty_like(image)
    _compute_gradient(sums, *targets, ray_x, ray_y, buffers, d_cells, factors, d_image.numpy())
    return d_image


def _compute_ssim_gradient(cells: Tensor, colour_weight: float) -> Float32Array:
    """Return the gradient of the DSSIM term by moment, cell row and pixel column. It is 0 in partial cells."""
    _, row_count, column_count = cells.shape
    d_cells = np.zeros((_MOMENT_COUNT, row_count + 1, column_count + 1), np.float32)
    with torch.enable_grad():
        d_cells[:, :-1, :-1] = torch.autograd.grad(losses.compute_dssim(cells.requires_grad_()), cells)[0]
    d_cells *= colour_weight * losses.SSIM_WEIGHT / losses.SSIM_CELL_SIZE**2 / 3
    return d_cells.repeat(losses.SSIM_CELL_SIZE, 2)


def _compute_factors(weights: losses.LossWeights, gains: Float32Array, width: int, height: int) -> Float32Array:
    """Return the kernels' scalar arguments, with each weight divided by the number of terms in its mean."""
    l1_weight = weights.colour * (1 - losses.SSIM_WEIGHT) / 3
    per_pixel = np.divide([l1_weight, weights.depth_per_m, weights.coverage, weights.normal_prior], height * width)
    per_tangent = [weights.consistency / (height * (width - 2)), weights.consistency / ((height - 2) * width)]
    return np.array([*per_pixel, *per_tangent, weights.min_cosine, *gains], np.float32)


@_row_kernel
def _compute_surface_row(
    y: int,
    sums: Float32Array,
    rgb: UInt8Array,
    valid_mask: BoolArray,
    ray_x: Float32Array,
    ray_y: float,
    buffers: Float32Array,
    colour_sums: Float32Array,
) -> None:
    for x in range(sums.shape[2]):
        plane = (sums[NORMAL_X, y, x], sums[NORMAL_Y, y, x], sums[NORMAL_Z, y, x], sums[PLANE_DISTANCE, y, x])
        alpha = sums[ALPHA, y, x]
        depth_m, length, is_hit = intersect_ray_plane(plane, (ray_x[x + 1], ray_y))
        valid = to_float32((alpha > to_float32(MIN_ALPHA)) & is_hit)
        buffers[_DEPTH, y + 1, x + 1] = depth_m
        buffers[_VALID, y + 1, x + 1] = valid
        buffers[_INVERSE_LENGTH, y + 1, x + 1] = to_float32(1) / length
        buffers[_COLOUR_SCALE, y + 1, x + 1] = valid * to_float32(valid_mask[y, x]) / max(alpha, to_float32(1e-3))
    for channel in range(3):
        rendered, photo = _sum_row_colours(y, channel, sums, rgb, buffers)
        colour_sums[y, 0, channel] = rendered / _FIXED_POINT_SCALE
        colour_sums[y, 1, channel] = photo / 255


@_row_kernel
def _sum_row_colours(
    y: int, channel: int, sums: Float32Array, rgb: UInt8Array, buffers: Float32Array
) -> tuple[int, int]:
    """Return row `y`'s rendered and target sums in fixed point, whose addition is associative and vectorises."""
    rendered = photo = 0
    for x in range(sums.shape[2]):
        colour_scale = buffers[_COLOUR_SCALE, y + 1, x + 1]
        rendered += to_int64(sums[RED + channel, y, x] * colour_scale * to_float32(_FIXED_POINT_SCALE))
        photo += rgb[channel, y, x] * (colour_scale > 0)
    return rendered, photo


@_parallel_kernel
def _compute_surface(
    sums: Float32Array,
    rgb: UInt8Array,
    valid_mask: BoolArray,
    ray_x: Float32Array,
    ray_y: Float32Array,
    buffers: Float32Array,
    colour_sums: Float32Array,
) -> None:
    """Fill `buffers` with each pixel's depth and validity, and `colour_sums` with each row's sums."""
    for y in numba.prange(sums.shape[1]):
        _compute_surface_row(to_int64(y), sums, rgb, valid_mask, ray_x, ray_y[y + 1], buffers, colour_sums)


@jit(forceinline=True, _nrt=False)
def _compute_tangent(
    buffers: Float32Array, ray_x: Float32Array, ray_y: Float32Array, y: int, x: int, is_vertical: int
) -> tuple[float, float, float, float]:
    """Return the central difference of the unprojected points at a pixel, and 1 if both neighbours are valid."""
    y0, x0, y1, x1 = y + 1 - is_vertical, x + is_vertical, y + 1 + is_vertical, x + 2 - is_vertical
    before = buffers[_DEPTH, y0, x0]
    after = buffers[_DEPTH, y1, x1]
    valid = buffers[_VALID, y0, x0] * buffers[_VALID, y1, x1]
    return after * ray_x[x1] - before * ray_x[x0], after * ray_y[y1] - before * ray_y[y0], after - before, valid


@jit(forceinline=True, _nrt=False)
def _compute_luminances(
    sums: Float32Array, rgb: UInt8Array, red: float, green: float, blue: float, colour_scale: float, y: int, x: int
) -> tuple[float, float]:
    """Return the rendered luminance, with the exposure gains `red`, `green` and `blue`, and the target luminance."""
    rendered = (
        (sums[RED, y, x] * red + sums[GREEN, y, x] * green + sums[BLUE, y, x] * blue) * colour_scale * to_float32(1 / 3)
    )
    photo_sum = to_float32(rgb[0, y, x]) + to_float32(rgb[1, y, x]) + to_float32(rgb[2, y, x])
    return rendered, photo_sum * to_float32(1 / (3 * 255)) * to_float32(colour_scale > 0)


@_row_kernel
def _compute_residual_row(
    y: int,
    is_vertical: int,
    sums: Float32Array,
    ray_x: Float32Array,
    ray_y: Float32Array,
    buffers: Float32Array,
    residuals: Float32Array,
) -> None:
    """Fill `residuals` with (tangent . normal) / |tangent|², or with 0 across a depth edge."""
    for x in range(sums.shape[2]):
        tx, ty, tz, valid = _compute_tangent(buffers, ray_x, ray_y, y, x, is_vertical)
        normal_component = (
            tx * sums[NORMAL_X, y, x] + ty * sums[NORMAL_Y, y, x] + tz * sums[NORMAL_Z, y, x]
        ) * buffers[_INVERSE_LENGTH, y + 1, x + 1]
        residual = normal_component / (tx * tx + ty * ty + tz * tz + to_float32(1e-12))
        residuals[x + 1] = (
            residual * valid if residual * normal_component < to_float32(losses.EDGE_SINE_SQUARED) else to_float32(0)
        )


@_row_kernel
def _add_moments_row(
    y: int,
    sums: Float32Array,
    rgb: UInt8Array,
    gains: Float32Array,
    buffers: Float32Array,
    column_moments: Float32Array,
) -> None:
    for x in range(sums.shape[2]):
        a, b = _compute_luminances(sums, rgb, gains[0], gains[1], gains[2], buffers[_COLOUR_SCALE, y + 1, x + 1], y, x)
        column_moments[_MEAN_A, x] += a
        column_moments[_MEAN_B, x] += b
        column_moments[_SQUARES, x] += a * a + b * b
        column_moments[_PRODUCT, x] += a * b


@_parallel_kernel
def _compute_neighbourhood_terms(
    sums: Float32Array,
    rgb: UInt8Array,
    gains: Float32Array,
    ray_x: Float32Array,
    ray_y: Float32Array,
    buffers: Float32Array,
    cells: Float32Array,
) -> None:
    """Compute the tangents' residuals into `buffers`, and the SSIM moments into `cells`."""
    for row in numba.prange(-(-sums.shape[1] // losses.SSIM_CELL_SIZE)):
        column_moments = np.zeros((_MOMENT_COUNT, sums.shape[2]), np.float32)
        for y in range(row * losses.SSIM_CELL_SIZE, min(sums.shape[1], (row + 1) * losses.SSIM_CELL_SIZE)):
            for is_vertical in range(2):
                _compute_residual_row(
                    y, is_vertical, sums, ray_x, ray_y, buffers, buffers[_RESIDUAL_X + is_vertical, y + 1]
                )
            _add_moments_row(y, sums, rgb, gains, buffers, column_moments)
        for moment in range(_MOMENT_COUNT if row < cells.shape[1] else 0):
            for cell in range(cells.shape[2]):
                total = to_float32(0)
                for x in range(losses.SSIM_CELL_SIZE):
                    total += column_moments[moment, cell * losses.SSIM_CELL_SIZE + x]
                cells[moment, row, cell] = total * to_float32(1 / losses.SSIM_CELL_SIZE**2)


@jit(forceinline=True, _nrt=False)
def _compute_sign(value: float) -> float:
    return to_float32(value > 0) - to_float32(value < 0)


@_row_kernel
def _compute_colour_gradient_row(
    y: int,
    sums: Float32Array,
    rgb: UInt8Array,
    depth_m: Float32Array,
    buffers: Float32Array,
    d_cells: Float32Array,
    factors: Float32Array,
    d_sums: Float32Array,
) -> None:
    """Write the gradients of the colour and alpha channels of row `y`."""
    l1_weight = factors[_L1_WEIGHT]
    coverage_weight = factors[_COVERAGE_WEIGHT]
    row = y // losses.SSIM_CELL_SIZE
    red = factors[_GAINS]
    green = factors[_GAINS + 1]
    blue = factors[_GAINS + 2]
    for x in range(sums.shape[2]):
        colour_scale = buffers[_COLOUR_SCALE, y + 1, x + 1]
        a, b = _compute_luminances(sums, rgb, red, green, blue, colour_scale, y, x)
        d_ssim = (
            d_cells[_MEAN_A, row, x] + to_float32(2) * a * d_cells[_SQUARES, row, x] + b * d_cells[_PRODUCT, row, x]
        )
        d_alpha = -coverage_weight * to_float32(depth_m[y, x] > 0)
        for channel in range(3):
            gain = factors[_GAINS + channel]
            value = sums[RED + channel, y, x] * colour_scale
            d_sum = (
                (
                    l1_weight * _compute_sign(value * gain - to_float32(rgb[channel, y, x]) * to_float32(1 / 255))
                    + d_ssim
                )
                * gain
                * colour_scale
            )
            d_sums[RED + channel, y, x] = d_sum
            d_alpha = d_alpha - d_sum * value
        d_sums[ALPHA, y, x] = d_alpha


@_row_kernel
def _add_consistency_gradient_row(
    y: int,
    is_vertical: int,
    sums: Float32Array,
    ray_x: Float32Array,
    ray_y: Float32Array,
    buffers: Float32Array,
    factor: float,
    d_surface: Float32Array,
) -> None:
    """Add the consistency loss's gradients to `d_surface`. That of the depth comes from the neighbours' tangents."""
    residual_index = _RESIDUAL_X + is_vertical
    height = sums.shape[1]
    width = sums.shape[2]
    for x in range(width):
        tx, ty, tz, _ = _compute_tangent(buffers, ray_x, ray_y, y, x, is_vertical)
        residual = buffers[residual_index, y + 1, x + 1] * factor
        d_surface[NORMAL_X, x] += residual * tx
        d_surface[NORMAL_Y, x] += residual * ty
        d_surface[NORMAL_Z, x] += residual * tz
    for side in (-1, 1):
        v = y + side * is_vertical
        shift = side * (1 - is_vertical)
        for index in range(width - 1 + is_vertical if 0 <= v < height else 0):
            # Unsigned indices need no wraparound check.
            x, u = to_uint64(index + (shift < 0)), to_uint64(index + (shift > 0))
            incidence = sums[NORMAL_X, v, u] * ray_x[1:][x] + sums[NORMAL_Y, v, u] * ray_y[y + 1] + sums[NORMAL_Z, v, u]
            d_surface[_D_DEPTH, x] -= (
                to_float32(side)
                * factor
                * buffers[residual_index, v + 1, 1:][u]
                * buffers[_INVERSE_LENGTH, v + 1, 1:][u]
                * incidence
            )


@_row_kernel
def _compute_plane_gradient_row(
    y: int,
    sums: Float32Array,
    depth_m: Float32Array,
    half_tolerance_m: Float32Array,
    prior: UInt8Array,
    ray_x: Float32Array,
    ray_y: float,
    buffers: Float32Array,
    d_surface: Float32Array,
    factors: Float32Array,
    d_sums: Float32Array,
) -> None:
    """Write the gradients of the plane channels of row `y`, from `d_surface` and the depth and prior losses."""
    depth_weight = factors[_DEPTH_WEIGHT]
    prior_weight = factors[_PRIOR_WEIGHT]
    min_cosine = factors[_MIN_COSINE]
    prior_row = y % prior.shape[1]
    for x in range(sums.shape[2]):
        z_m = buffers[_DEPTH, y + 1, x + 1]
        valid = buffers[_VALID, y + 1, x + 1]
        inverse_length = buffers[_INVERSE_LENGTH, y + 1, x + 1]
        nx, ny, nz = (
            sums[NORMAL_X, y, x] * inverse_length,
            sums[NORMAL_Y, y, x] * inverse_length,
            sums[NORMAL_Z, y, x] * inverse_length,
        )
        px = to_float32(prior[0, prior_row, x])
        py = to_float32(prior[1, prior_row, x])
        pz = to_float32(prior[2, prior_row, x])
        is_inlier = (px * px + py * py + pz * pz > to_float32(NORMAL_PRIOR_SCALE**2 / 4)) & (
            nx * px + ny * py + nz * pz > to_float32(NORMAL_PRIOR_SCALE) * min_cosine
        )
        prior_factor = valid * to_float32(is_inlier) * prior_weight * to_float32(1 / NORMAL_PRIOR_SCALE)
        gx, gy, gz = (
            d_surface[NORMAL_X, x] - prior_factor * px,
            d_surface[NORMAL_Y, x] - prior_factor * py,
            d_surface[NORMAL_Z, x] - prior_factor * pz,
        )
        error_m = z_m - depth_m[y, x] - half_tolerance_m[y, x]
        exceeds_tolerance = (depth_m[y, x] > 0) & (abs(error_m) > abs(half_tolerance_m[y, x]))
        incidence = sums[NORMAL_X, y, x] * ray_x[x + 1] + sums[NORMAL_Y, y, x] * ray_y + sums[NORMAL_Z, y, x]
        d_offset = (
            d_surface[_D_DEPTH, x] + depth_weight * valid * to_float32(exceeds_tolerance) * _compute_sign(error_m)
        ) / max(incidence, to_float32(1e-4))
        d_incidence = -d_offset * z_m
        normal_component = gx * nx + gy * ny + gz * nz
        d_sums[NORMAL_X, y, x] = (gx - normal_component * nx) * inverse_length + d_incidence * ray_x[x + 1]
        d_sums[NORMAL_Y, y, x] = (gy - normal_component * ny) * inverse_length + d_incidence * ray_y
        d_sums[NORMAL_Z, y, x] = (gz - normal_component * nz) * inverse_length + d_incidence
        d_sums[PLANE_DISTANCE, y, x] = d_offset


@_parallel_kernel
def _compute_gradient(
    sums: Float32Array,
    rgb: UInt8Array,
    depth_m: Float32Array,
    half_tolerance_m: Float32Array,
    prior: UInt8Array,
    ray_x: Float32Array,
    ray_y: Float32Array,
    buffers: Float32Array,
    d_cells: Float32Array,
    factors: Float32Array,
    d_sums: Float32Array,
) -> None:
    for row in numba.prange(sums.shape[1]):
        y = to_int64(row)
        d_surface = np.zeros((4, sums.shape[2]), np.float32)
        _compute_colour_gradient_row(y, sums, rgb, depth_m, buffers, d_cells, factors, d_sums)
        for is_vertical in range(2):
            _add_consistency_gradient_row(
                y, is_vertical, sums, ray_x, ray_y, buffers, factors[_TANGENT_X_WEIGHT + is_vertical], d_surface
            )
        _compute_plane_gradient_row(
            y, sums, depth_m, half_tolerance_m, prior, ray_x, ray_y[y + 1], buffers, d_surface, factors, d_sums
        )
