"""One training step with static shapes: it processes all Gaussians, and masks those outside the view.

The losses, the optimiser and the constraints are those of the eager step. `torch.compile` fuses them.
"""

from dataclasses import fields
from typing import Any

import torch
from torch import Tensor

from splatlabel.common.kernels.compilation import compile_function
from splatlabel.common.splat.gaussians import Splat
from splatlabel.common.splat.packed_camera import PackedCamera
from splatlabel.common.splat.raster.static import StaticRasteriser
from splatlabel.common.splat.surface import RenderedSurface, transform_gaussians
from splatlabel.stages.fit import losses
from splatlabel.stages.fit.parameters import GaussianParameters, apply_gradient
from splatlabel.stages.fit.targets import TrainingView

_WEIGHT_NAMES = tuple(field.name for field in fields(losses.LossWeights))


def pack_weights(weights: losses.LossWeights) -> Tensor:
    """Return `weights` as a vector on the host."""
    return torch.tensor([getattr(weights, name) for name in _WEIGHT_NAMES], dtype=torch.float32)


def run_static_step(
    parameters: GaussianParameters,
    rasteriser: StaticRasteriser,
    view: TrainingView,
    camera: PackedCamera,
    packed_weights: Tensor,
    learning_rates: Tensor,
) -> Tensor:
    """Update `parameters` in place and return 0, or leave them unchanged and return the capacity that is required."""
    values = parameters.values.detach().requires_grad_()
    gaussians, is_visible, shape_loss = _compiled_prepare(values, parameters.max_radii_m, camera, packed_weights)
    image, required_capacity = rasteriser(gaussians, camera.intrinsic_matrix)
    loss = _compiled_image_loss(image, view, camera, packed_weights) + shape_loss
    (gradient,) = torch.autograd.grad(loss, values)
    _compiled_update(
        parameters.state,
        gradient,
        learning_rates,
        parameters.max_radii_m,
        parameters.padded_planes,
        is_visible & (required_capacity == 0),
    )
    return required_capacity


def _unpack_weights(packed_weights: Tensor) -> losses.LossWeights:
    """The fields are scalar tensors, so that one graph serves the whole schedule."""
    weights: dict[str, Any] = {name: packed_weights[index] for index, name in enumerate(_WEIGHT_NAMES)}
    return losses.LossWeights(**weights)


def _prepare_gaussians(
    values: Tensor, max_radii_m: Tensor, camera: PackedCamera, packed_weights: Tensor
) -> tuple[tuple[Tensor, ...], Tensor, Tensor]:
    """Return the rasteriser's inputs, the (N,) visibility mask, and the shape loss of the visible Gaussians."""
    splat = Splat.from_packed(values)
    is_visible = camera.compute_visibility(splat.means, max_radii_m)
    means, quaternions, scales, opacities, features = transform_gaussians(splat, camera.pose, lambda _: splat.colours)
    gaussians = means.contiguous(), quaternions.contiguous(), scales.contiguous(), opacities * is_visible
    penalties = losses.compute_shape_penalties(splat, _unpack_weights(packed_weights))
    shape_loss = (penalties * is_visible).sum() / is_visible.sum().clamp_min(1)
    return (*gaussians, features.contiguous()), is_visible, shape_loss


def _compute_image_loss(image: Tensor, view: TrainingView, camera: PackedCamera, packed_weights: Tensor) -> Tensor:
    height, width, _ = image.shape
    surface = RenderedSurface.from_feature_sums(image.permute(2, 0, 1), camera.get_pinhole(width, height))
    return losses.compute_image_loss(surface, view, _unpack_weights(packed_weights))


def _update_masked_rows(
    state: list[Tensor], gradient: Tensor, learning_rates: Tensor, max_radii_m: Tensor, planes: Tensor, mask: Tensor
) -> None:
    for tensor, updated in zip(
        state, apply_gradient(state, gradient, learning_rates, max_radii_m, planes), strict=True
    ):
        tensor.copy_(torch.where(mask[:, None], updated, tensor))


# The Gaussian count differs between scans, while a corpus has only a few image sizes.
_compiled_prepare = compile_function(_prepare_gaussians, dynamic=True)
_compiled_image_loss = compile_function(_compute_image_loss, dynamic=False)
_compiled_update = compile_function(_update_masked_rows, dynamic=True)
