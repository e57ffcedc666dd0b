"""The baseline's optimiser state and training step."""

import torch
from torch import Tensor

from benchmarks.gauss_surf_baseline import losses, schedule
from benchmarks.gauss_surf_baseline.adam import FIRST_MOMENT, SECOND_MOMENT, VALUES, apply_adam_step
from benchmarks.gauss_surf_baseline.colours import DenseShColours
from benchmarks.gauss_surf_baseline.densification import DensityController
from benchmarks.gauss_surf_baseline.inputs import BaselineTrainingView
from benchmarks.gauss_surf_baseline.lazy_colours import LazyShColours
from benchmarks.gauss_surf_baseline.parameters import (
    find_visible_indices,
    gather_columns,
    initialize_geometry,
    transform_to_camera,
)
from benchmarks.gauss_surf_baseline.rendering import render_training_view
from benchmarks.gauss_surf_baseline.splat import BaselineSplat
from splatlabel.common.geometry.mesh import Mesh
from splatlabel.common.splat.gaussians import LOG_SCALE, MEAN, OPACITY_LOGIT_OFFSET, QUATERNION

SEED = 42
_MIN_EXPORTED_OPACITY = 1 / 255


class BaselineTrainer:
    def __init__(self, mesh: Mesh, *, scene_scale_m: float, training_view_count: int, steps: int, device: str) -> None:
        self._scene_scale_m = scene_scale_m
        self._densification_steps = schedule.get_densification_steps(training_view_count)
        self._generator = torch.Generator().manual_seed(SEED)
        rgb = torch.from_numpy(mesh.colours).to(device) / 255
        self._colours = DenseShColours(rgb) if rgb.is_cuda else LazyShColours(rgb, steps=steps)
        self._reset_state(initialize_geometry(mesh.vertices_m, self._generator).to(device))

    def __len__(self) -> int:
        return self._state.shape[2]

    def train_step(self, step: int, view: BaselineTrainingView) -> Tensor:
        """Take one optimiser step on `view`, and return the loss without the scale regularisers."""
        weights = schedule.get_loss_weights(step, self._scene_scale_m)
        loss = self._backpropagate_view(step, view, weights)
        losses.add_regulariser_gradients(self._state[VALUES, LOG_SCALE], self._gradient[LOG_SCALE], weights)
        for rows, learning_rate in (
            (MEAN, schedule.get_position_learning_rate_m(step, self._scene_scale_m)),
            (QUATERNION, 0.001),
            (LOG_SCALE, 0.005),
            (OPACITY_LOGIT_OFFSET, 0.05),
        ):
            apply_adam_step(self._state[:, rows], self._gradient[rows], learning_rate=learning_rate, step=step)
        self._gradient.zero_()
        if step in self._densification_steps:
            self._densify_gaussians(step)
        return loss

    def export_splat(self, step_count: int) -> BaselineSplat:
        """Return the splat after `step_count` steps, without its transparent Gaussians."""
        parameters = self._state[VALUES]
        keep_mask = parameters[OPACITY_LOGIT_OFFSET].sigmoid() >= _MIN_EXPORTED_OPACITY
        return BaselineSplat(
            geometry_parameters=parameters[:, keep_mask],
            sh_coefficients=self._colours.get_coefficients(step_count)[keep_mask],
        )

    def _backpropagate_view(self, step: int, view: BaselineTrainingView, weights: schedule.LossWeights) -> Tensor:
        """Update the colours, write the geometry's gradient to `_gradient`, and return the image loss."""
        camera = view.camera
        indices = find_visible_indices(self._state[VALUES], camera)
        parameters = gather_columns(self._state[VALUES], indices)
        offsets_m = parameters[MEAN] - parameters.new_tensor(camera.position)[:, None]
        rgb = self._colours.compute_rgb(indices, offsets_m, step)
        image, get_statistics = render_training_view(
            transform_to_camera(parameters.requires_grad_(), camera), rgb.requires_grad_(), camera.pinhole
        )
        background = torch.rand(3, generator=self._generator).to(rgb.device)
        loss = losses.compute_image_loss(image, view, background, weights)
        if not loss.isfinite():
            raise FloatingPointError(f"the gauss-surf baseline's loss is not finite at step {step}")
        d_parameters, d_rgb = torch.autograd.grad(loss, (parameters, rgb))
        d_parameters[MEAN] += self._colours.apply_gradient(d_rgb, step)
        self._gradient.scatter_(1, indices.expand_as(d_parameters), d_parameters)
        if self._densification_steps and step <= self._densification_steps[-1]:
            self._density_controller.accumulate_statistics(indices, get_statistics(), camera.pinhole)
        return loss.detach()

    def _reset_state(self, parameters: Tensor) -> None:
        """Start from `parameters`, with zero Adam moments and no densification statistics."""
        self._state = parameters.new_zeros(3, *parameters.shape)
        self._state[VALUES] = parameters
        self._gradient = torch.zeros_like(parameters)
        self._density_controller = DensityController(parameters)

    def _densify_gaussians(self, step: int) -> None:
        previous_state = self._state
        result = self._density_controller.densify_and_prune(
            previous_state[VALUES], step=step, scene_scale_m=self._scene_scale_m, generator=self._generator
        )
        self._reset_state(result.geometry_parameters)
        unchanged_indices = result.parent_indices[: result.unchanged_count]
        for moment in (FIRST_MOMENT, SECOND_MOMENT):
            self._state[moment, :, : result.unchanged_count] = gather_columns(previous_state[moment], unchanged_indices)
        self._colours.reindex_gaussians(
            result.parent_indices, unchanged_count=result.unchanged_count, step_count=step + 1
        )
