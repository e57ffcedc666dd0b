"""`GaussianParameters.run_training_step` for a CPU: one Numba pass before the render, and one after it.

`d_x` is the gradient of the loss with respect to `x`. `i` indexes the visible Gaussians, and `row` all of them.
"""

import math

import numba
import numpy as np
import torch
from torch import Tensor

from splatlabel.common.array_types import Float32Array, Int64Array
from splatlabel.common.kernels.jit import jit, to_float32, to_int64
from splatlabel.common.kernels.simd import allocate_stack
from splatlabel.common.splat.channels import ALPHA, FIT_CHANNEL_COUNT, NORMAL_X, NORMAL_Y, NORMAL_Z, PLANE_DISTANCE, RED
from splatlabel.common.splat.gaussians import (
    COLOUR_OFFSET,
    LOG_SCALE_OFFSET,
    LOG_SCALE_X,
    LOG_SCALE_Y,
    LOG_THICKNESS,
    MEAN_OFFSET,
    OPACITY_LOGIT_OFFSET,
    PARAMETER_COUNT,
    QUATERNION_OFFSET,
    quaternion_to_normal,
)
from splatlabel.common.splat.raster.cpu import RasterContext
from splatlabel.common.splat.surface import DevicePose, transform_coordinate
from splatlabel.stages.fit import losses, parameters, sparse_adam
from splatlabel.stages.fit.cpu import loss_gradients
from splatlabel.stages.fit.plane_constraints import (
    BASIS_A_OFFSET,
    BASIS_B_OFFSET,
    PLANE_DISTANCE_OFFSET,
    PLANE_NORMAL_OFFSET,
)
from splatlabel.stages.fit.targets import TrainingView

_FLATNESS_WEIGHT, _ANISOTROPY_WEIGHT = range(2)
"""Indices into `shape_weights`."""
_parallel_kernel = jit(cache=True, nogil=True, parallel=True)
_inline_kernel = jit(forceinline=True, _nrt=False)


def run_training_step(
    state: parameters.GaussianParameters,
    rows: Tensor,
    pose: DevicePose,
    target: TrainingView,
    weights: losses.LossWeights,
    learning_rates: Tensor,
) -> None:
    """Update the visible `rows` of `state` in place."""
    values = state.values.numpy()
    quaternion_matrix = pose.quaternion_matrix.numpy()
    camera_from_world = pose.camera_from_world.numpy()
    inputs = _compute_raster_inputs(values, rows.numpy(), quaternion_matrix, camera_from_world)
    raster_context = RasterContext(target.camera.pinhole, *map(torch.from_numpy, inputs))
    d_image = loss_gradients.compute_image_gradient(torch.from_numpy(raster_context.image), target, weights)
    d_inputs = (gradient.numpy() for gradient in raster_context.backward(d_image.numpy()))
    shape_weights = np.array([weights.flatness_per_m, weights.anisotropy], np.float32) / to_float32(len(rows))
    row_state = (
        tensor.numpy()
        for tensor in (*state.optimiser.state, state.max_radii_m, state.plane_constraints.planes, learning_rates)
    )
    *geometry, _features = inputs
    _update_rows(
        values, rows.numpy(), quaternion_matrix, camera_from_world, shape_weights, *geometry, *d_inputs, *row_state
    )


@_parallel_kernel
def _compute_raster_inputs(
    values: Float32Array, rows: Int64Array, quaternion_matrix: Float32Array, camera_from_world: Float32Array
) -> tuple[Float32Array, ...]:
    """Return the five arrays that `surface.render_feature_sums` passes to the rasteriser."""
    means = np.empty((len(rows), 3), np.float32)
    quaternions = np.empty((len(rows), 4), np.float32)
    scales = np.empty((len(rows), 3), np.float32)
    opacities = np.empty(len(rows), np.float32)
    features = np.empty((len(rows), FIT_CHANNEL_COUNT), np.float32)
    for i in numba.prange(len(rows)):
        row = rows[i]
        for k in range(4):
            quaternions[i, k] = (
                quaternion_matrix[k, 0] * values[row, QUATERNION_OFFSET]
                + quaternion_matrix[k, 1] * values[row, QUATERNION_OFFSET + 1]
                + quaternion_matrix[k, 2] * values[row, QUATERNION_OFFSET + 2]
                + quaternion_matrix[k, 3] * values[row, QUATERNION_OFFSET + 3]
            )
        mean = values[row, MEAN_OFFSET], values[row, MEAN_OFFSET + 1], values[row, MEAN_OFFSET + 2]
        for k in range(3):
            means[i, k] = transform_coordinate(camera_from_world, k, mean)
            scales[i, k] = math.exp(values[row, LOG_SCALE_OFFSET + k])
            features[i, RED + k] = values[row, COLOUR_OFFSET + k]
        x, y, z = quaternion_to_normal(quaternions[i, 0], quaternions[i, 1], quaternions[i, 2], quaternions[i, 3])
        offset = x * means[i, 0] + y * means[i, 1] + z * means[i, 2]
        sign = -1 if offset < 0 else 1
        features[i, NORMAL_X] = sign * x
        features[i, NORMAL_Y] = sign * y
        features[i, NORMAL_Z] = sign * z
        features[i, PLANE_DISTANCE] = sign * offset
        features[i, ALPHA] = 1
        opacities[i] = 1 / (1 + math.exp(-values[row, OPACITY_LOGIT_OFFSET]))
    return means, quaternions, scales, opacities, features


@_inline_kernel
def _compute_pose_gradient(
    i: int,
    quaternion_matrix: Float32Array,
    camera_from_world: Float32Array,
    means: Float32Array,
    quaternions: Float32Array,
    d_means: Float32Array,
    d_quaternions: Float32Array,
    d_features: Float32Array,
    d_row: Float32Array,
) -> None:
    """Write the gradients of the world mean and quaternion to `d_row`, through the projection and the plane."""
    w, x, y, z = quaternions[i, 0], quaternions[i, 1], quaternions[i, 2], quaternions[i, 3]
    mean = (means[i, 0], means[i, 1], means[i, 2])
    normal = quaternion_to_normal(w, x, y, z)
    sign = -1 if normal[0] * mean[0] + normal[1] * mean[1] + normal[2] * mean[2] < 0 else 1
    d_offset = d_features[i, PLANE_DISTANCE]
    scale = 2 * sign / (w * w + x * x + y * y + z * z)
    gx = d_features[i, NORMAL_X] + d_offset * mean[0]
    gy = d_features[i, NORMAL_Y] + d_offset * mean[1]
    gz = d_features[i, NORMAL_Z] + d_offset * mean[2]
    radial = gx * normal[0] + gy * normal[1] + gz * normal[2]
    dw, dx = y * gx - x * gy + w * (gz - radial), z * gx - w * gy - x * (gz + radial)
    dy, dz = w * gx + z * gy - y * (gz + radial), x * gx + y * gy + z * (gz - radial)
    for k in range(LOG_SCALE_OFFSET):
        d_row[k] = 0
    for j, d_component in enumerate((dw, dx, dy, dz)):
        for k in range(4):
            d_row[QUATERNION_OFFSET + k] += quaternion_matrix[j, k] * (d_quaternions[i, j] + scale * d_component)
    for j in range(3):
        for k in range(3):
            d_row[MEAN_OFFSET + k] += camera_from_world[j, k] * (d_means[i, j] + sign * d_offset * normal[j])


@_inline_kernel
def _compute_shape_gradient(
    i: int,
    shape_weights: Float32Array,
    scales: Float32Array,
    opacities: Float32Array,
    d_scales: Float32Array,
    d_opacities: Float32Array,
    d_features: Float32Array,
    d_row: Float32Array,
) -> None:
    """Write the gradients of the scales, opacity and colour to `d_row`, including `losses.compute_shape_penalties`."""
    ratio = scales[i, 0] / scales[i, 1]
    d_anisotropy = shape_weights[_ANISOTROPY_WEIGHT] * (
        ratio if ratio > losses.MAX_ASPECT_RATIO else -1 / ratio if ratio * losses.MAX_ASPECT_RATIO < 1 else 0.0
    )
    d_row[LOG_SCALE_X] = d_scales[i, 0] * scales[i, 0] + d_anisotropy
    d_row[LOG_SCALE_Y] = d_scales[i, 1] * scales[i, 1] - d_anisotropy
    d_row[LOG_THICKNESS] = (d_scales[i, 2] + shape_weights[_FLATNESS_WEIGHT]) * scales[i, 2]
    d_row[OPACITY_LOGIT_OFFSET] = d_opacities[i] * opacities[i] * (1 - opacities[i])
    for k in range(3):
        d_row[COLOUR_OFFSET + k] = d_features[i, RED + k]


@_inline_kernel
def _apply_adam_update(
    row: int,
    d_row: Float32Array,
    first_moments: Float32Array,
    second_moments: Float32Array,
    step_counts: Float32Array,
    learning_rates: Float32Array,
    values: Float32Array,
) -> None:
    step_counts[row, 0] += 1
    bias_correction = to_float32(sparse_adam.compute_bias_correction(step_counts[row, 0]))
    for k in range(PARAMETER_COUNT):
        gradient = d_row[k] if math.isfinite(d_row[k]) else to_float32(0)
        first_moments[row, k] += (gradient - first_moments[row, k]) * to_float32(1 - sparse_adam.BETA1)
        second_moments[row, k] += (gradient * gradient - second_moments[row, k]) * to_float32(1 - sparse_adam.BETA2)
        values[row, k] -= (
            learning_rates[k]
            * bias_correction
            * first_moments[row, k]
            / (math.sqrt(second_moments[row, k]) + to_float32(sparse_adam.EPSILON))
        )


@_inline_kernel
def _apply_constraints(row: int, values: Float32Array, max_radii_m: Float32Array, planes: Float32Array) -> None:
    """Apply `GaussianParameters.clamp_parameters`, then `PlaneConstraints.project_onto_planes`, to `row`."""
    max_log_scale = math.log(max_radii_m[row] / to_float32(3))
    for k in (LOG_SCALE_X, LOG_SCALE_Y):
        values[row, k] = min(max(values[row, k], max_log_scale - parameters.LOG_MAX_WIDTH_RATIO), max_log_scale)
    values[row, LOG_THICKNESS] = min(
        max(values[row, LOG_THICKNESS], max_log_scale - parameters.LOG_MAX_THICKNESS_RATIO),
        min(values[row, LOG_SCALE_X], values[row, LOG_SCALE_Y]) - 1,
    )
    for k in range(COLOUR_OFFSET, PARAMETER_COUNT):
        values[row, k] = min(max(values[row, k], to_float32(0)), to_float32(1))
    if row < len(planes):
        distance_m = -planes[row, PLANE_DISTANCE_OFFSET]
        weight_a = to_float32(0)
        weight_b = to_float32(0)
        for k in range(3):
            distance_m += planes[row, PLANE_NORMAL_OFFSET + k] * values[row, MEAN_OFFSET + k]
        for k in range(4):
            weight_a, weight_b = (
                weight_a + planes[row, BASIS_A_OFFSET + k] * values[row, QUATERNION_OFFSET + k],
                weight_b + planes[row, BASIS_B_OFFSET + k] * values[row, QUATERNION_OFFSET + k],
            )
        for k in range(3):
            values[row, MEAN_OFFSET + k] -= distance_m * planes[row, PLANE_NORMAL_OFFSET + k]
        for k in range(4):
            values[row, QUATERNION_OFFSET + k] = (
                weight_a * planes[row, BASIS_A_OFFSET + k] + weight_b * planes[row, BASIS_B_OFFSET + k]
            )


@jit(_nrt=False)
def _update_row(
    i: int,
    row: int,
    values: Float32Array,
    constants: tuple[Float32Array, ...],
    inputs: tuple[Float32Array, ...],
    d_inputs: tuple[Float32Array, ...],
    row_state: tuple[Float32Array, ...],
) -> None:
    d_row = allocate_stack(1)
    quaternion_matrix, camera_from_world, shape_weights = constants
    means, quaternions, scales, opacities = inputs
    d_means, d_quaternions, d_scales, d_opacities, d_features = d_inputs
    first_moments, second_moments, step_counts, max_radii_m, planes, learning_rates = row_state
    _compute_pose_gradient(
        i, quaternion_matrix, camera_from_world, means, quaternions, d_means, d_quaternions, d_features, d_row
    )
    _compute_shape_gradient(i, shape_weights, scales, opacities, d_scales, d_opacities, d_features, d_row)
    _apply_adam_update(row, d_row, first_moments, second_moments, step_counts, learning_rates, values)
    _apply_constraints(row, values, max_radii_m, planes)


@_parallel_kernel
def _update_rows(
    values: Float32Array,
    rows: Int64Array,
    quaternion_matrix: Float32Array,
    camera_from_world: Float32Array,
    shape_weights: Float32Array,
    means: Float32Array,
    quaternions: Float32Array,
    scales: Float32Array,
    opacities: Float32Array,
    d_means: Float32Array,
    d_quaternions: Float32Array,
    d_scales: Float32Array,
    d_opacities: Float32Array,
    d_features: Float32Array,
    first_moments: Float32Array,
    second_moments: Float32Array,
    step_counts: Float32Array,
    max_radii_m: Float32Array,
    planes: Float32Array,
    learning_rates: Float32Array,
) -> None:
    for i in numba.prange(len(rows)):
        inputs = (means, quaternions, scales, opacities)
        d_inputs = (d_means, d_quaternions, d_scales, d_opacities, d_features)
        _update_row(
            to_int64(i),
            rows[i],
            values,
            (quaternion_matrix, camera_from_world, shape_weights),
            inputs,
            d_inputs,
            (first_moments, second_moments, step_counts, max_radii_m, planes, learning_rates),
        )
