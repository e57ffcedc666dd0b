"""Lazy Adam for SH colour on the CPU, where dense Adam on 48 coefficients per Gaussian would cost more than rendering.

Without a gradient both moments decay geometrically, so the update of any run of such steps has a closed form.
"""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from benchmarks.gauss_surf_baseline import harmonics, schedule
from benchmarks.gauss_surf_baseline.adam import BETA1, BETA2, EPSILON, FIRST_MOMENT, SECOND_MOMENT
from benchmarks.gauss_surf_baseline.colours import LEARNING_RATES, DenseShColours
from benchmarks.gauss_surf_baseline.harmonics import BASIS_SIZE
from splatlabel.common.array_types import Float32Array, Float64Array, Int64Array
from splatlabel.common.kernels import simd
from splatlabel.common.kernels.jit import jit
from splatlabel.common.kernels.simd import Float32x16, load, reduce_sum, store

_inline = jit(inline="always")
_kernel = jit(cache=True, fastmath=True)
_evaluate_basis = jit(forceinline=True, fastmath=True)(harmonics.evaluate_basis)
_compute_basis_gradient = jit(fastmath=True)(harmonics.compute_basis_gradient)

# The kernels address the optimiser state as rows of 16 SH coefficients.
_CHANNEL_COUNT = 3
_ROWS_PER_GAUSSIAN = 3 * _CHANNEL_COUNT
_FIRST_MOMENT_OFFSET = FIRST_MOMENT * _CHANNEL_COUNT
_SECOND_MOMENT_OFFSET = SECOND_MOMENT * _CHANNEL_COUNT

_UPDATE_DECAY_PER_STEP = BETA1 / math.sqrt(BETA2)
_TAIL_STEP_COUNT = 400  # `_UPDATE_DECAY_PER_STEP` to this power is below float64 precision
_FIRST_DECAY, _SECOND_DECAY, _UPDATE_DECAY, _BIAS_CORRECTION, _CORRECTED_EPSILON, _TAIL_SUM = range(6)
"""The columns of the decay table. `_TAIL_SUM` is the total of all later updates, if no gradient follows."""


def _build_decay_table(step_count: int) -> Float64Array:
    """Return the decay table, which has one row per number of steps."""
    counts = np.arange(step_count + _TAIL_STEP_COUNT)
    second_correction = np.sqrt(1 - BETA2**counts)
    bias_correction = second_correction / (1 - BETA1 ** counts.clip(min=1))
    tail_sum = np.zeros(len(counts))
    for count in counts[-2::-1]:
        tail_sum[count] = _UPDATE_DECAY_PER_STEP * (bias_correction[count + 1] + tail_sum[count + 1])
    epsilon = EPSILON * second_correction.clip(min=second_correction[1])
    columns = [BETA1**counts, BETA2**counts, _UPDATE_DECAY_PER_STEP**counts, bias_correction, epsilon, tail_sum]
    return np.stack(columns, axis=1)


@simd.intrinsic
def _compute_sqrt(_: Any, value: Any) -> Any:
    return value(value), simd._make_codegen(lambda builder, x: simd._call_llvm_intrinsic(builder, "sqrt", x.type, x))


@_inline
def _load_current_state(
    state: Float32Array, row: int, table: Float64Array, stored_step: int, step: int
) -> tuple[Float32x16, Float32x16, Float32x16]:
    """Return one channel's coefficients and moments after `step` steps, from those stored after `stored_step`."""
    first_moment = load(state, row + _FIRST_MOMENT_OFFSET)
    second_moment = load(state, row + _SECOND_MOMENT_OFFSET)
    skipped_count = step - stored_step
    update_sum = table[stored_step, _TAIL_SUM] - table[skipped_count, _UPDATE_DECAY] * table[step, _TAIL_SUM]
    denominator = _compute_sqrt(second_moment) + table[stored_step, _CORRECTED_EPSILON]
    return (
        load(state, row) - load(LEARNING_RATES, 0) * update_sum * first_moment / denominator,
        first_moment * table[skipped_count, _FIRST_DECAY],
        second_moment * table[skipped_count, _SECOND_DECAY],
    )


@_inline
def _store_state(
    state: Float32Array, row: int, values: Float32x16, first_moment: Float32x16, second_moment: Float32x16
) -> None:
    store(state, row, values)
    store(state, row + _FIRST_MOMENT_OFFSET, first_moment)
    store(state, row + _SECOND_MOMENT_OFFSET, second_moment)


@_inline
def _normalise_offset(offsets_m: Float32Array, j: int) -> tuple[float, float, float, float]:
    """Return the unit vector of column `j`, and the inverse of its length."""
    x, y, z = offsets_m[0, j], offsets_m[1, j], offsets_m[2, j]
    inverse_length = 1 / math.sqrt(x * x + y * y + z * z)
    return x * inverse_length, y * inverse_length, z * inverse_length, inverse_length


@_kernel
def _evaluate_bases(offsets_m: Float32Array, active_count: int) -> Float32Array:
    bases = np.empty((offsets_m.shape[1], BASIS_SIZE), np.float32)
    for j in range(len(bases)):
        x, y, z, _ = _normalise_offset(offsets_m, j)
        basis = _evaluate_basis(x, y, z)
        for k in range(BASIS_SIZE):
            bases[j, k] = basis[k] if k < active_count else 0.0
    return bases


@_kernel
def _compute_rgb(
    state: Float32Array,
    stored_steps: Int64Array,
    table: Float64Array,
    indices: Int64Array,
    bases: Float32Array,
    step: int,
) -> Float32Array:
    rgb = np.empty((len(indices), _CHANNEL_COUNT), np.float32)
    for j in range(len(indices)):
        for channel in range(_CHANNEL_COUNT):
            row = _ROWS_PER_GAUSSIAN * indices[j] + channel
            values = _load_current_state(state, row, table, stored_steps[indices[j]], step)[0]
            rgb[j, channel] = max(0.0, reduce_sum(values * load(bases, j)) + 0.5)
    return rgb


@_kernel
def _apply_sparse_step(
    state: Float32Array,
    stored_steps: Int64Array,
    table: Float64Array,
    indices: Int64Array,
    bases: Float32Array,
    d_rgb: Float32Array,
    step: int,
) -> Float32Array:
    """Take an Adam step on the Gaussians with a non-zero `d_rgb`, and return the gradient with respect to `bases`."""
    d_bases = np.zeros_like(bases)
    for j in range(len(indices)):
        if d_rgb[j, 0] == 0 and d_rgb[j, 1] == 0 and d_rgb[j, 2] == 0:
            continue
        for channel in range(_CHANNEL_COUNT):
            row = _ROWS_PER_GAUSSIAN * indices[j] + channel
            gradient = load(bases, j) * d_rgb[j, channel]
            values, first_moment, second_moment = _load_current_state(state, row, table, stored_steps[indices[j]], step)
            store(d_bases, j, load(d_bases, j) + values * d_rgb[j, channel])
            first_moment = first_moment * BETA1 + gradient * (1 - BETA1)
            second_moment = second_moment * BETA2 + gradient * gradient * (1 - BETA2)
            denominator = _compute_sqrt(second_moment) + table[step + 1, _CORRECTED_EPSILON]
            update = first_moment * table[step + 1, _BIAS_CORRECTION] / denominator
            _store_state(state, row, values - load(LEARNING_RATES, 0) * update, first_moment, second_moment)
        stored_steps[indices[j]] = step + 1
    return d_bases


@_kernel
def _compute_offset_gradients(offsets_m: Float32Array, d_bases: Float32Array) -> Float32Array:
    """Return the (3, V) gradient. Inactive SH bands contribute nothing, because their coefficients are still zero."""
    d_offsets = np.empty_like(offsets_m)
    for j in range(len(d_bases)):
        x, y, z, inverse_length = _normalise_offset(offsets_m, j)
        dx, dy, dz = _compute_basis_gradient(x, y, z, d_bases[j])
        d_radial = dx * x + dy * y + dz * z
        d_offsets[0, j] = (dx - d_radial * x) * inverse_length
        d_offsets[1, j] = (dy - d_radial * y) * inverse_length
        d_offsets[2, j] = (dz - d_radial * z) * inverse_length
    return d_offsets


@_kernel
def _flush_pending_steps(state: Float32Array, stored_steps: Int64Array, table: Float64Array, step: int) -> None:
    for i in range(len(state)):
        for row in range(_ROWS_PER_GAUSSIAN * i, _ROWS_PER_GAUSSIAN * i + _CHANNEL_COUNT):
            values, first_moment, second_moment = _load_current_state(state, row, table, stored_steps[i], step)
            _store_state(state, row, values, first_moment, second_moment)
        stored_steps[i] = step


class LazyShColours(DenseShColours):
    def __init__(self, rgb: Tensor, *, steps: int) -> None:
        super().__init__(rgb)
        self._stored_steps = np.zeros(len(rgb), np.int64)  # per Gaussian, the number of steps that `state` includes
        self._decay_table = _build_decay_table(steps)

    def compute_rgb(self, indices: Tensor, offsets_m: Tensor, step: int) -> Tensor:
        self._indices = indices
        self._offsets_m = offsets_m
        self._bases = _evaluate_bases(offsets_m.numpy(), schedule.get_sh_coefficient_count(step))
        self._rgb = torch.from_numpy(_compute_rgb(*self._get_kernel_state(), indices.numpy(), self._bases, step))
        return self._rgb.detach()

    def apply_gradient(self, d_rgb: Tensor, step: int) -> Tensor:
        d_unclamped = (d_rgb * self._rgb.sign()).contiguous().numpy()
        d_bases = _apply_sparse_step(*self._get_kernel_state(), self._indices.numpy(), self._bases, d_unclamped, step)
        return torch.from_numpy(_compute_offset_gradients(self._offsets_m.numpy(), d_bases))

    def get_coefficients(self, step_count: int) -> Tensor:
        _flush_pending_steps(*self._get_kernel_state(), step_count)
        return super().get_coefficients(step_count)

    def reindex_gaussians(self, parent_indices: Tensor, *, unchanged_count: int, step_count: int) -> None:
        _flush_pending_steps(*self._get_kernel_state(), step_count)
        super().reindex_gaussians(parent_indices, unchanged_count=unchanged_count, step_count=step_count)
        self._stored_steps = np.full(len(parent_indices), step_count)

    def _get_kernel_state(self) -> tuple[Float32Array, Int64Array, Float64Array]:
        return self.state.numpy(), self._stored_steps, self._decay_table
