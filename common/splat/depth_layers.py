"""Two-layer depth unmixing: select the dominant layer of a mixed pixel, since the mean depth lies on neither.

By the method of moments, three moments of depth determine two layers and their weights, and the covariance of the
planes with depth determines their planes. All of these are weighted sums, so any rasteriser can render them.
"""

import torch
from torch import Tensor

from splatlabel.common.kernels.elementwise import TensorOrScalar, clamp_min, elementwise, sqrt, where
from splatlabel.common.splat.surface import GaussianPlanes, intersect_ray_plane

SINGLE_LAYER_RELATIVE_STD = 0.012
"""The relative standard deviation of depth among the Gaussians of a single slanted surface."""
_POWER_COUNT = 3


def compute_depth_moments(gaussian_planes: GaussianPlanes) -> Tensor:
    """Return (N, 7) features: three powers of log depth, then the plane times log depth.

    The log depth is centred, because its cube is summed in float32.
    """
    log_depth = gaussian_planes.z_m.log()
    log_depth = log_depth - log_depth.mean()
    return torch.stack([log_depth, log_depth**2, log_depth**3, *(gaussian_planes.planes * log_depth)]).T


@elementwise
def estimate_dominant_plane(
    plane: tuple[TensorOrScalar, ...],
    moment_sums: tuple[TensorOrScalar, ...],
    inverse_alpha: TensorOrScalar,
    ray: tuple[TensorOrScalar, TensorOrScalar],
    single_layer_std: float,
) -> tuple[TensorOrScalar, ...]:
    """Return the dominant layer's plane, scaled by alpha like `plane`, or `plane` itself if there is one layer.

    `moment_sums` are the blended channels of `compute_depth_moments`.
    """
    mean = moment_sums[0] * inverse_alpha
    mean_square = moment_sums[1] * inverse_alpha
    mean_cube = moment_sums[2] * inverse_alpha
    variance = clamp_min(mean_square - mean * mean, 1e-6)
    plane_moments = moment_sums[_POWER_COUNT:]
    # Skewness times standard deviation gives each layer's offset from the mean. The dominant one has the smaller.
    scaled_skew = (mean_cube - mean * (variance + variance + variance + mean * mean)) / variance
    root = sqrt(scaled_skew * scaled_skew + 4 * variance)
    coefficient = (scaled_skew - where(scaled_skew < 0, -root, root)) / (
        2 * (variance + single_layer_std * single_layer_std)
    )
    dominant = (
        plane[0] + (plane_moments[0] - plane[0] * mean) * coefficient,
        plane[1] + (plane_moments[1] - plane[1] * mean) * coefficient,
        plane[2] + (plane_moments[2] - plane[2] * mean) * coefficient,
        plane[3] + (plane_moments[3] - plane[3] * mean) * coefficient,
    )
    _, _, is_hit = intersect_ray_plane(dominant, ray)
    is_dominant = (4 * variance > single_layer_std * single_layer_std) & is_hit & (dominant[3] > 0)
    return (
        where(is_dominant, dominant[0], plane[0]),
        where(is_dominant, dominant[1], plane[1]),
        where(is_dominant, dominant[2], plane[2]),
        where(is_dominant, dominant[3], plane[3]),
    )
