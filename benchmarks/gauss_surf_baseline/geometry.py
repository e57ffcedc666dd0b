"""Depth and normals from alpha-blended planes, by ray-plane intersection."""

from dataclasses import dataclass

import torch
from torch import Tensor

from splatlabel.common.geometry.camera import Pinhole

_MIN_ALPHA = 0.01
_MIN_LENGTH = 1e-4
_NEAR_M, _FAR_M = 0.01, 10_000.0


@dataclass(frozen=True, kw_only=True, eq=False)
class RenderedGeometry:
    """Channel-first images. Depth and normals are zero at invalid pixels."""

    valid_mask: Tensor
    """(H, W) floats, 1 or 0, because the CPU multiplies much faster than it selects."""
    depth_m: Tensor
    normals: Tensor
    """(3, H, W) unit vectors in the camera frame, pointing away from the camera."""
    rays: Tensor
    """(3, H, W), with z = 1."""


def compute_dot(a: Tensor, b: Tensor) -> Tensor:
    """Return the dot product along the first axis."""
    return (a * b).sum(0)


def compute_geometry(alpha: Tensor, normal_sums: Tensor, offset_sums_m: Tensor, pinhole: Pinhole) -> RenderedGeometry:
    x = (torch.arange(pinhole.width, device=alpha.device) - pinhole.cx) / pinhole.fx
    y = (torch.arange(pinhole.height, device=alpha.device) - pinhole.cy) / pinhole.fy
    rays = torch.stack(torch.broadcast_tensors(x, y[:, None], x.new_ones(1)))
    incidence = compute_dot(normal_sums, rays)
    squared_length = compute_dot(normal_sums, normal_sums)
    with torch.no_grad():
        depth_m = offset_sums_m / incidence
        is_defined = (alpha >= _MIN_ALPHA) & (incidence.abs() >= _MIN_LENGTH) & (squared_length >= _MIN_LENGTH**2)
        valid_mask = (is_defined & (depth_m >= _NEAR_M) & (depth_m <= _FAR_M)).float()
        invalid_mask = 1 - valid_mask
    return RenderedGeometry(
        valid_mask=valid_mask,
        depth_m=offset_sums_m * valid_mask / (incidence * valid_mask + invalid_mask),
        normals=normal_sums * (valid_mask * (squared_length + invalid_mask).rsqrt()),
        rays=rays,
    )
