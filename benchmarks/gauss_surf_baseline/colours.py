"""Spherical-harmonic (SH) colour and its Adam optimiser, in plain PyTorch."""

import numpy as np
import torch
from torch import Tensor

from benchmarks.gauss_surf_baseline import harmonics, schedule
from benchmarks.gauss_surf_baseline.adam import BETA1, BETA2, EPSILON, FIRST_MOMENT, VALUES

LEARNING_RATES = np.array([0.0025] + [0.000125] * (harmonics.BASIS_SIZE - 1), np.float32)
"""Per SH coefficient."""


class DenseShColours:
    """Each training step calls `compute_rgb` and then `apply_gradient`."""

    def __init__(self, rgb: Tensor) -> None:
        # The axes are Gaussian, Adam state, colour channel and SH coefficient.
        self.state = rgb.new_zeros(len(rgb), 3, 3, harmonics.BASIS_SIZE)
        self.state[:, VALUES, :, 0] = (rgb - 0.5) / harmonics.DC_BASIS

    def compute_rgb(self, indices: Tensor, offsets_m: Tensor, step: int) -> Tensor:
        """Return the (V, 3) colours of the Gaussians `indices`, at (3, V) world-frame `offsets_m` from the camera."""
        active_count = schedule.get_sh_coefficient_count(step)
        self._indices = indices
        self._offsets_m = offsets_m.detach().requires_grad_()
        self._coefficients = self.state[indices, VALUES].requires_grad_()
        directions = self._offsets_m / self._offsets_m.norm(dim=0)
        basis = torch.stack(harmonics.evaluate_basis(*directions)[:active_count], dim=1)
        self._rgb = ((self._coefficients[..., :active_count] * basis[:, None]).sum(2) + 0.5).clamp_min(0)
        return self._rgb.detach()

    def apply_gradient(self, d_rgb: Tensor, step: int) -> Tensor:
        """Take an Adam step, and return the (3, V) gradient with respect to the offsets."""
        d_coefficients, d_offsets = torch.autograd.grad(self._rgb, (self._coefficients, self._offsets_m), d_rgb)
        values, first_moment, second_moment = self.state.unbind(1)
        first_moment.mul_(BETA1).index_add_(0, self._indices, d_coefficients, alpha=1 - BETA1)
        second_moment.mul_(BETA2).index_add_(0, self._indices, d_coefficients.square(), alpha=1 - BETA2)
        denominator = (second_moment / (1 - BETA2 ** (step + 1))).sqrt_().add_(EPSILON)
        step_sizes = values.new_tensor(LEARNING_RATES / (1 - BETA1 ** (step + 1)))
        values.addcdiv_(first_moment * step_sizes, denominator, value=-1)
        return d_offsets

    def get_coefficients(self, step_count: int) -> Tensor:
        """Return the (N, 3, 16) SH coefficients after `step_count` steps."""
        return self.state[:, VALUES]

    def reindex_gaussians(self, parent_indices: Tensor, *, unchanged_count: int, step_count: int) -> None:
        """Gather the rows `parent_indices`, and reset the moments of all but the first `unchanged_count`."""
        self.state = self.state[parent_indices]
        self.state[unchanged_count:, FIRST_MOMENT:] = 0
