"""The packed parameters of the Gaussians being optimised, and one training step in torch."""

import math

import torch
from torch import Tensor

from splatlabel.common.splat.gaussians import (
    COLOUR,
    LOG_TANGENT_SCALE,
    LOG_THICKNESS,
    MEAN,
    OPACITY_LOGIT,
    QUATERNION,
    Splat,
)
from splatlabel.common.splat.surface import DevicePose, RenderedSurface, compute_gaussian_radii, render_feature_sums
from splatlabel.stages.fit import losses
from splatlabel.stages.fit.plane_constraints import PlaneConstraints, project_onto_planes
from splatlabel.stages.fit.sparse_adam import SparseAdam, compute_adam_update
from splatlabel.stages.fit.targets import TrainingView

_MAX_GROWTH_FACTOR = 1.6  # relative to a Gaussian's initial radius
# The ratios of a Gaussian's maximum scale to its minimum width and thickness.
LOG_MAX_WIDTH_RATIO = math.log(40)
LOG_MAX_THICKNESS_RATIO = math.log(400)


class GaussianParameters:
    def __init__(self, initial_splat: Splat, *, constrained_count: int) -> None:
        self.values = initial_splat.to_packed().contiguous()
        self.max_radii_m = compute_gaussian_radii(initial_splat) * _MAX_GROWTH_FACTOR
        self.optimiser = SparseAdam(self.values)
        self.plane_constraints = PlaneConstraints(self.values[:constrained_count])
        self.padded_planes = self.plane_constraints.pad_planes(len(self.values))

    @property
    def state(self) -> list[Tensor]:
        """The tensors that a training step changes: the packed values, then the optimiser's state."""
        return [self.values, *self.optimiser.state]

    def run_training_step(
        self, rows: Tensor, pose: DevicePose, target: TrainingView, weights: losses.LossWeights, learning_rates: Tensor
    ) -> None:
        """Update the visible `rows` with autograd. This is the reference for `cpu.step` and `cuda.step`."""
        visible = self.values.index_select(0, rows).requires_grad_()
        pinhole = target.camera.pinhole
        splat = Splat.from_packed(visible)
        surface = RenderedSurface.from_feature_sums(
            render_feature_sums(splat, pose, pinhole, lambda _: splat.colours), pinhole
        )
        shape_loss = losses.compute_shape_penalties(splat, weights).mean()
        (gradient,) = torch.autograd.grad(losses.compute_image_loss(surface, target, weights) + shape_loss, visible)
        state = [tensor.index_select(0, rows) for tensor in self.state]
        updated = apply_gradient(state, gradient, learning_rates, self.max_radii_m[rows], self.padded_planes[rows])
        for tensor, updated_rows in zip(self.state, updated, strict=True):
            tensor.index_put_((rows,), updated_rows)


def apply_gradient(
    state: list[Tensor], gradient: Tensor, learning_rates: Tensor, max_radii_m: Tensor, planes: Tensor
) -> list[Tensor]:
    """Return rows of `GaussianParameters.state` after one Adam update and the projection onto their constraints."""
    values, *optimiser_state = state
    update, optimiser_state = compute_adam_update(optimiser_state, gradient.nan_to_num(0, 0, 0))
    values = values - update * learning_rates
    means, quaternions = project_onto_planes(values[:, MEAN], values[:, QUATERNION], planes)
    log_scales = _clamp_log_scales(values, max_radii_m)
    splat = Splat(means, quaternions, log_scales, values[:, OPACITY_LOGIT], values[:, COLOUR].clamp(0, 1))
    return [splat.to_packed(), *optimiser_state]


def _clamp_log_scales(values: Tensor, max_radii_m: Tensor) -> Tensor:
    """Return the (N, 3) log scales of the packed `values`: growth is bounded, and the third axis stays the shortest."""
    max_log_scale = (max_radii_m[:, None] / 3).log()
    log_widths = values[:, LOG_TANGENT_SCALE].clamp(max_log_scale - LOG_MAX_WIDTH_RATIO, max_log_scale)
    max_log_thickness = log_widths.amin(1, keepdim=True) - 1
    log_thickness = values[:, LOG_THICKNESS, None].clamp(max_log_scale - LOG_MAX_THICKNESS_RATIO, max_log_thickness)
    return torch.cat([log_widths, log_thickness], 1)
