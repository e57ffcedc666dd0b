"""Adaptive density control (clone, split, prune): gsplat's default strategy with the thresholds of `gauss-surf`."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from benchmarks.gauss_surf_baseline.parameters import compute_max_scale_m, gather_columns, rotate_vectors
from benchmarks.gauss_surf_baseline.rendering import ScreenSpaceStatistics
from benchmarks.gauss_surf_baseline.schedule import DENSIFICATION_PERIOD
from splatlabel.common.geometry.camera import Pinhole
from splatlabel.common.splat.gaussians import LOG_SCALE, MEAN, OPACITY_LOGIT_OFFSET, QUATERNION

_GRADIENT_THRESHOLD = 0.0008
# Scales are fractions of the scene scale; radii are fractions of the image's long side.
_SPLIT_SCALE = 0.01
_SPLIT_RADIUS = 0.05
_PRUNE_SCALE = 0.5
_PRUNE_RADIUS = 0.15
_PRUNE_OPACITY = 0.1
_SPLIT_SCALE_DIVISOR = 1.6


@dataclass(frozen=True, kw_only=True, eq=False)
class DensificationResult:
    geometry_parameters: Tensor
    parent_indices: Tensor
    """For each Gaussian, its index before densification, or that of its parent."""
    unchanged_count: int
    """The number of leading Gaussians that are neither clones nor split."""


class DensityController:
    """Accumulates each Gaussian's screen-space statistics since the last densification."""

    def __init__(self, parameters: Tensor) -> None:
        self._gradient_norm_sums, self._view_counts, self._max_radii = parameters.new_zeros(3, parameters.shape[1])

    def accumulate_statistics(self, indices: Tensor, statistics: ScreenSpaceStatistics, pinhole: Pinhole) -> None:
        x, y = statistics.abs_gradients_per_px.T
        gradient_norms_ndc = ((x * (pinhole.width / 2)).square_() + (y * (pinhole.height / 2)).square_()).sqrt_()
        radii = statistics.radii_px / max(pinhole.size)
        self._gradient_norm_sums.scatter_add_(0, indices, gradient_norms_ndc)
        self._view_counts.scatter_add_(0, indices, radii.sign())
        self._max_radii.scatter_reduce_(0, indices, radii, "amax")

    def densify_and_prune(
        self, parameters: Tensor, *, step: int, scene_scale_m: float, generator: torch.Generator
    ) -> DensificationResult:
        has_high_gradient = self._gradient_norm_sums / self._view_counts.clamp_min(1) > _GRADIENT_THRESHOLD
        is_large = compute_max_scale_m(parameters) > _SPLIT_SCALE * scene_scale_m
        split_mask = (has_high_gradient & is_large) | (self._max_radii > _SPLIT_RADIUS)
        clone_mask = has_high_gradient & ~is_large
        unsplit_indices, clone_indices, split_indices = (
            mask.nonzero()[:, 0] for mask in (~split_mask, clone_mask, split_mask)
        )
        parent_indices = torch.cat([unsplit_indices, clone_indices, split_indices, split_indices])
        densified = gather_columns(parameters, parent_indices)
        _resample_split_gaussians(densified[:, len(unsplit_indices) + len(clone_indices) :], generator)
        keep_mask = densified[OPACITY_LOGIT_OFFSET].sigmoid() >= _PRUNE_OPACITY
        if step > DENSIFICATION_PERIOD:
            keep_mask &= compute_max_scale_m(densified) <= _PRUNE_SCALE * scene_scale_m
            keep_mask &= self._max_radii[parent_indices] <= _PRUNE_RADIUS
        keep_indices = keep_mask.nonzero()[:, 0]
        return DensificationResult(
            geometry_parameters=gather_columns(densified, keep_indices),
            parent_indices=parent_indices[keep_indices],
            unchanged_count=int(keep_mask[: len(unsplit_indices)].sum()),
        )


def _resample_split_gaussians(children: Tensor, generator: torch.Generator) -> None:
    """Move each of `children` to a sample of its parent's distribution and shrink it, in place."""
    samples = torch.randn(3, children.shape[1], generator=generator).to(children.device)
    children[MEAN] += rotate_vectors(children[QUATERNION], samples * children[LOG_SCALE].exp())
    children[LOG_SCALE] -= math.log(_SPLIT_SCALE_DIVISOR)
