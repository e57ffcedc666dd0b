"""The loss terms in torch. Image terms are means over all pixels, in which masked pixels have zero weight."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from splatlabel.common.splat.gaussians import Splat
from splatlabel.common.splat.surface import RenderedSurface
from splatlabel.stages.fit.targets import NORMAL_PRIOR_SCALE, TrainingView

EDGE_SINE_SQUARED = 0.2  # a tangent at a larger angle to its plane crosses a depth edge
MAX_ASPECT_RATIO = 2  # above it, the anisotropy penalty applies
SSIM_WEIGHT = 0.2
SSIM_CELL_SIZE = 4


@dataclass(frozen=True, kw_only=True)
class LossWeights:
    """The weights of the loss terms at one step."""

    colour: float
    depth_per_m: float
    depth_tolerance_scale: float
    coverage: float
    consistency: float
    flatness_per_m: float
    anisotropy: float
    normal_prior: float
    min_cosine: float
    """The prior is ignored as an outlier where its cosine to the rendered normal is lower."""


def compute_image_loss(surface: RenderedSurface, target: TrainingView, weights: LossWeights) -> Tensor:
    tolerance_m = target.depth_tolerance_m.float() * weights.depth_tolerance_scale
    loss = (
        weights.colour * _compute_colour_loss(surface, target.rgb, target.valid_mask)
        + weights.depth_per_m * _compute_depth_loss(surface, target.depth_m, tolerance_m)
        + weights.coverage * _compute_coverage_loss(surface, target.depth_m)
        + weights.consistency * _compute_consistency_loss(surface)
    )
    if target.normal_prior is None:
        return loss
    prior = target.normal_prior / NORMAL_PRIOR_SCALE
    return loss + weights.normal_prior * _compute_prior_loss(surface, prior, weights.min_cosine)


def _compute_colour_loss(surface: RenderedSurface, rgb: Tensor, valid_mask: Tensor | None) -> Tensor:
    """Return the L1 and DSSIM loss against `rgb`, after per-channel exposure compensation."""
    weight = (surface.valid if valid_mask is None else surface.valid & valid_mask).float()
    rendered = surface.features * weight
    photo = rgb * (weight / 255)
    rendered = rendered * compute_exposure_gains(
        rendered.detach().sum((1, 2), keepdim=True), photo.sum((1, 2), keepdim=True)
    )
    a, b = rendered.mean(0), photo.mean(0)
    cells = functional.avg_pool2d(torch.stack([a, b, a * a + b * b, a * b]), SSIM_CELL_SIZE)
    return (1 - SSIM_WEIGHT) * functional.l1_loss(rendered, photo) + SSIM_WEIGHT * compute_dssim(cells)


def compute_exposure_gains(rendered_sums: Tensor, photo_sums: Tensor) -> Tensor:
    return (photo_sums + 1) / (rendered_sums + 1)


def compute_dssim(cells: Tensor) -> Tensor:
    """Return 1 - SSIM of luminance, on windows of 2x2 cells, which is much cheaper than a window per pixel.

    `cells` is (4, rows, columns): the cell means of a, b, a² + b² and ab, for the two images a and b.
    """
    rows = cells[:, 1:] + cells[:, :-1]
    mean_a, mean_b, squares, product = (rows[..., 1:] + rows[..., :-1]) / 4
    mean_product = mean_a * mean_b
    mean_squares = mean_a * mean_a + mean_b * mean_b
    luminance_term = (2 * mean_product + 1e-4) / (mean_squares + 1e-4)
    return torch.mean(1 - luminance_term * (2 * (product - mean_product) + 9e-4) / (squares - mean_squares + 9e-4))


def _compute_depth_loss(surface: RenderedSurface, target_m: Tensor, tolerance_m: Tensor) -> Tensor:
    """Return the L1 error outside the signed `tolerance_m`. A robust loss would not move a misplaced edge."""
    half_tolerance_m = tolerance_m / 2
    errors_m = ((surface.depth_m - target_m - half_tolerance_m).abs() - half_tolerance_m.abs()).relu()
    return (errors_m * (surface.valid & (target_m > 0))).mean()


def _compute_coverage_loss(surface: RenderedSurface, target_m: Tensor) -> Tensor:
    """Penalise transmittance only where there is depth, so that the splat does not grow into unobserved regions."""
    return ((1 - surface.alpha) * (target_m > 0)).mean()


def _compute_prior_loss(surface: RenderedSurface, normals: Tensor, min_cosine: float) -> Tensor:
    """Return the cosine distance to the prior `normals`, where they exist and the cosine exceeds `min_cosine`."""
    cosine = (surface.normals * normals).sum(0)
    return ((1 - cosine) * (surface.valid & (normals.square().sum(0) > 0.25) & (cosine > min_cosine))).mean()


def _compute_consistency_loss(surface: RenderedSurface) -> Tensor:
    """Return the depth-normal consistency loss, away from depth edges. Both depth and normals receive gradients.

    To second order, half the sum of the squared sines between the plane and the two tangents equals 1 - cosine.
    """
    points = surface.rays * surface.depth_m
    total = surface.alpha.new_zeros(())
    for axis in (-1, -2):
        count = points.shape[axis] - 2
        tangent = points.narrow(axis, 2, count) - points.narrow(axis, 0, count)
        valid = surface.valid.narrow(axis, 2, count) & surface.valid.narrow(axis, 0, count)
        normal_component = (tangent * surface.normals.narrow(axis, 1, count)).sum(0)
        sine_squared = normal_component.square() / (tangent.detach().square().sum(0) + 1e-12)
        total = total + (sine_squared * (valid & (sine_squared < EDGE_SINE_SQUARED))).mean() / 2
    return total


def compute_shape_penalties(splat: Splat, weights: LossWeights) -> Tensor:
    """Return the (N,) penalties on thickness and anisotropy. The loss is their mean over the visible Gaussians."""
    log_scale_x, log_scale_y, log_thickness = splat.log_scales.T
    anisotropy = ((log_scale_x - log_scale_y).abs().exp() - MAX_ASPECT_RATIO).relu()
    return torch.add(weights.flatness_per_m * log_thickness.exp(), weights.anisotropy * anisotropy)
