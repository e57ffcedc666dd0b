"""The baseline's loss terms."""

import math
from typing import Any

import cv2
import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from benchmarks.gauss_surf_baseline.filters import apply_separable_filter
from benchmarks.gauss_surf_baseline.geometry import RenderedGeometry, compute_dot, compute_geometry
from benchmarks.gauss_surf_baseline.inputs import BaselineTrainingView
from benchmarks.gauss_surf_baseline.schedule import LossWeights

_SSIM_RADIUS = 5
_SSIM_WINDOW = cv2.getGaussianKernel(2 * _SSIM_RADIUS + 1, 1.5).ravel().astype(np.float32)
_SSIM_C1, _SSIM_C2 = 0.01**2, 0.03**2
_SOBEL_DERIVATIVE = np.array([-1, 0, 1], np.float32)
_SOBEL_SMOOTHING = np.array([1, 2, 1], np.float32)
_PRIOR_GATE_COSINE = math.cos(math.radians(30))
_MIN_PRIOR_LENGTH = 0.5
_MAX_SCALE_RATIO = 2


def compute_image_loss(image: Tensor, view: BaselineTrainingView, background: Tensor, weights: LossWeights) -> Tensor:
    """Return the sum of the terms that depend on the (8, H, W) render `image`."""
    colour_sums, alpha, normal_sums, offset_sums_m = image.split([3, 1, 3, 1])
    rgb = torch.addcmul(colour_sums, 1 - alpha, background[:, None, None]).clamp(0, 1)
    target_rgb = view.rgb / 255
    geometry = compute_geometry(alpha.detach()[0], normal_sums, offset_sums_m.squeeze(0), view.camera.pinhole)
    loss = 0.8 * (rgb - target_rgb).abs().mean() + 0.2 * (1 - compute_ssim(rgb, target_rgb))
    depth_errors_m = (geometry.depth_m - view.depth_m).abs()
    loss = loss + weights.depth_per_m * _compute_masked_mean(depth_errors_m, view.depth_m.sign())
    if weights.consistency:
        cosine = compute_dot(geometry.normals, _compute_depth_normals(geometry))
        loss = loss + weights.consistency * _compute_masked_mean(1 - cosine, geometry.valid_mask)
    if weights.normal_prior and view.normal_prior is not None:
        prior_loss = _compute_prior_loss(geometry, view.normal_prior, is_gated=weights.is_prior_gated)
        loss = loss + weights.normal_prior * prior_loss
    return loss


def _compute_masked_mean(values: Tensor, mask: Tensor) -> Tensor:
    return (values * mask).sum() / mask.sum().clamp_min(1)


def _compute_prior_loss(geometry: RenderedGeometry, prior: Tensor, *, is_gated: bool) -> Tensor:
    length = compute_dot(prior, prior).sqrt()
    cosine = compute_dot(geometry.normals, prior / length.clamp_min(_MIN_PRIOR_LENGTH))
    mask = length > _MIN_PRIOR_LENGTH
    if is_gated:
        mask = mask & (cosine.detach() >= _PRIOR_GATE_COSINE)
    return _compute_masked_mean(1 - cosine, geometry.valid_mask * mask)


def _compute_depth_normals(geometry: RenderedGeometry) -> Tensor:
    """Return the (3, H, W) normalised cross product of the point map's Sobel derivatives along u and v."""
    points_m = pad(geometry.depth_m * geometry.rays, (1, 1, 1, 1), mode="replicate")
    ux, uy, uz = apply_separable_filter(points_m, _SOBEL_DERIVATIVE, _SOBEL_SMOOTHING)
    vx, vy, vz = apply_separable_filter(points_m, _SOBEL_SMOOTHING, _SOBEL_DERIVATIVE)
    normals = torch.stack([uy * vz - uz * vy, uz * vx - ux * vz, ux * vy - uy * vx])
    return (normals * compute_dot(normals, normals).clamp_min(1e-12).rsqrt())[:, 1:-1, 1:-1]


def compute_ssim(rendered: Tensor, target: Tensor) -> Tensor:
    """Return the mean SSIM of two (C, H, W) images, differentiable with respect to `rendered` only."""
    return _Ssim.apply(rendered, target)


def _blur_images(images: Tensor) -> Tensor:
    return apply_separable_filter(images, _SSIM_WINDOW, _SSIM_WINDOW)


def _compute_ssim_and_gradient(x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
    """Return the mean SSIM and its gradient with respect to `x`, in a third of the passes that autograd would make."""
    mean_x, mean_y = _blur_images(x), _blur_images(y)
    mean_product = mean_x * mean_y
    mean_squares = mean_x.square().addcmul_(mean_y, mean_y)
    contrast_numerator = _blur_images(x * y).sub_(mean_product).mul_(2).add_(_SSIM_C2)
    contrast_denominator = _blur_images(x.square().addcmul_(y, y)).sub_(mean_squares).add_(_SSIM_C2)
    luminance_numerator = mean_product.mul_(2).add_(_SSIM_C1)
    luminance_denominator = mean_squares.add_(_SSIM_C1)
    pixel_weights = torch.zeros_like(x[0])
    interior = pixel_weights[_SSIM_RADIUS:-_SSIM_RADIUS, _SSIM_RADIUS:-_SSIM_RADIUS]
    interior.fill_(1 / (len(x) * interior.numel()))
    common_factor = pixel_weights / (luminance_denominator * contrast_denominator)
    # Partial derivatives with respect to the blurred x * y, x * x and x, each up to a constant factor.
    d_product = luminance_numerator * common_factor
    ssim = d_product * contrast_numerator
    d_squares = ssim / contrast_denominator
    d_mean = contrast_numerator.sub_(luminance_numerator).mul_(common_factor).mul_(mean_y)
    d_mean.addcmul_(mean_x, d_squares.addcdiv(ssim, luminance_denominator, value=-1))
    gradient = _blur_images(d_mean).addcmul_(_blur_images(d_product), y).addcmul_(_blur_images(d_squares), x, value=-1)
    return ssim.sum(), gradient.mul_(2)


class _Ssim(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rendered: Tensor, target: Tensor) -> Tensor:
        ssim, ctx.gradient = _compute_ssim_and_gradient(rendered, target)
        return ssim

    @staticmethod
    def backward(ctx: Any, *d_outputs: Tensor) -> tuple[Tensor | None, ...]:
        return ctx.gradient * d_outputs[0], None


def add_regulariser_gradients(log_scales: Tensor, gradient: Tensor, weights: LossWeights) -> None:
    """Add to the (3, N) `gradient` that of the flatness and anisotropy terms, which include invisible Gaussians."""
    x, y, z = log_scales
    gaussian_count = len(x)
    if weights.flatness_per_m:
        minimum = x.minimum(y).minimum(z)
        minimum_mask = _compute_equality_mask(log_scales, minimum)
        d_minimum = minimum.exp_().div_(minimum_mask.sum(0))
        gradient.addcmul_(minimum_mask, d_minimum, value=weights.flatness_per_m / gaussian_count)
    if weights.anisotropy:
        max_xy, min_xy = x.maximum(y), x.minimum(y)
        maximum = max_xy.maximum(z)
        median = min_xy.maximum(max_xy.minimum(z))
        ratio = (maximum - median).exp_()
        median_mask = _compute_equality_mask(log_scales, median)
        d_log_ratio = _compute_equality_mask(log_scales, maximum).addcdiv_(median_mask, median_mask.sum(0), value=-1)
        gradient.addcmul_(d_log_ratio, ratio.mul_(ratio > _MAX_SCALE_RATIO), value=weights.anisotropy / gaussian_count)


def _compute_equality_mask(rows: Tensor, row: Tensor) -> Tensor:
    """Return `rows == row` as floats."""
    return torch.eq(rows, row, out=torch.empty_like(rows))
