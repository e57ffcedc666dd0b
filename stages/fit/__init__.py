"""Fit one splat of flat Gaussians to both cameras."""

from pydantic import Field

from splatlabel.common.pipeline.stage import Resources, Settings, Stage


class FitSettings(Settings):
    steps: int = Field(3000, ge=0)
    """Number of optimiser steps. Each step renders one training view."""
    max_passes: int = Field(25, ge=1)
    """Maximum steps per training view, which shortens the fit of a short scan."""
    image_size: int = Field(1008, ge=32, le=4096)
    """Long side of the training views in pixels. The first half of the steps run at half this size."""
    max_gaussians: int = Field(1_000_000, ge=100)
    """Maximum number of Gaussians. The initial spacing is increased until they fit."""
    max_memory_gb: float = Field(10.0, ge=0.01)
    """Device memory budget. It bounds the Gaussian count and the view cache, and is a hard limit on CUDA."""
    colour_weight: float = Field(1.0, ge=0)
    """Weight of the colour loss: 0.8 L1 + 0.2 (1 - SSIM)."""
    depth_weight: float = Field(8.0, ge=0)
    """Weight of the L1 depth loss, relative to the scan's median depth."""
    slack: float = Field(1.0, ge=0, le=10)
    """Scale of the depth loss's tolerance at occlusion boundaries and creases, which depth sensors smooth."""
    prior_weight: float = Field(0.3, ge=0)
    """Weight of the cosine loss against the normal prior (MoGe-2)."""
    prior_gate_degrees: float = Field(30.0, gt=0, le=180)
    """After a warm-up, the normal prior applies only where it is within this angle of the rendered normal."""
    consistency_weight: float = Field(0.3, ge=0)
    """Weight of the consistency loss between the rendered normals and the normals of the rendered depth."""
    flatness_weight: float = Field(1.0, ge=0)
    """Weight of the penalty on the Gaussians' thickness, relative to the scan's median depth."""
    needle_weight: float = Field(0.1, ge=0)
    """Weight of the anisotropy penalty on Gaussians with an aspect ratio above 2."""
    seed: int = Field(0, ge=0)
    """Random seed for the order of the training views."""


STAGE = Stage(
    name="fit",
    version=5,
    upstream=("select", "normals", "fuse"),
    settings=FitSettings,
    node_type="gpu",
    resources=Resources(cpus=4, memory_gb=8),
    uses_rasterizer=True,
)
