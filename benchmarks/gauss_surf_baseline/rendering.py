"""The training render, which also returns the per-Gaussian statistics that densification needs."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numba
import torch
from torch import Tensor

from benchmarks.gauss_surf_baseline import absgrad
from benchmarks.gauss_surf_baseline.parameters import CameraSpaceGaussians
from splatlabel.common.geometry.camera import Pinhole
from splatlabel.common.splat.raster import blending, cpu, rasterise


@dataclass(frozen=True, kw_only=True, eq=False)
class ScreenSpaceStatistics:
    radii_px: Tensor
    """(V,); 0 for a Gaussian outside the image."""
    abs_gradients_per_px: Tensor
    """(V, 2) sums over pixels of the colour term's absolute gradient with respect to the projected centre."""


def render_training_view(
    gaussians: CameraSpaceGaussians, rgb: Tensor, pinhole: Pinhole
) -> tuple[Tensor, Callable[[], ScreenSpaceStatistics]]:
    """Return the (8, H, W) sums of colour, alpha and planes, and a function to call after the backward pass."""
    if rgb.is_cuda:
        return _render_cuda(gaussians, rgb, pinhole)
    statistics: list[ScreenSpaceStatistics] = []
    features = torch.cat([rgb, rgb.new_ones(len(rgb), 1), gaussians.planes.T], dim=1)
    return _RenderCpu.apply(pinhole, statistics.append, *gaussians.rasteriser_inputs, features), statistics.pop


def _render_cuda(
    gaussians: CameraSpaceGaussians, rgb: Tensor, pinhole: Pinhole
) -> tuple[Tensor, Callable[[], ScreenSpaceStatistics]]:
    import gsplat

    view_matrices = torch.eye(4, device=rgb.device)[None]
    intrinsics = rgb.new_tensor(pinhole.to_matrix(centre_offset=0.5))[None]
    colour, alpha, metadata = gsplat.rasterization(
        *gaussians.rasteriser_inputs, rgb, view_matrices, intrinsics, *pinhole.size, packed=False, absgrad=True
    )
    planes = rasterise(*gaussians.rasteriser_inputs, gaussians.planes.T, pinhole)
    image = torch.cat([colour[0].permute(2, 0, 1), alpha[..., 0], planes])
    return image, lambda: ScreenSpaceStatistics(
        radii_px=metadata["radii"][0].amax(1), abs_gradients_per_px=metadata["means2d"].absgrad[0]
    )


class _RenderCpu(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, pinhole: Pinhole, report_statistics: Callable[[ScreenSpaceStatistics], None], *tensors: Tensor
    ) -> Tensor:
        ctx.raster_context = cpu.RasterContext(pinhole, *tensors)
        ctx.report_statistics = report_statistics
        return torch.from_numpy(ctx.raster_context.image)

    @staticmethod
    def backward(ctx: Any, *d_outputs: Tensor) -> tuple[Tensor | None, ...]:
        raster = ctx.raster_context
        d_image = d_outputs[0].contiguous().numpy()
        slot_gradients = absgrad.blend_tiles_backward(
            raster.tiles, raster.ellipses, raster.features, raster.image, d_image, numba.get_num_threads()
        )
        gradients = blending.compute_ellipse_gradients(raster.tiles.slot_offsets, raster.ellipses, slot_gradients)
        ctx.report_statistics(
            ScreenSpaceStatistics(
                radii_px=torch.from_numpy(absgrad.compute_radii_px(raster.ellipses, raster.boxes)),
                abs_gradients_per_px=torch.from_numpy(gradients[:, absgrad.ABS_GRADIENT]),
            )
        )
        *d_geometry, d_opacities, d_features = raster.compute_input_gradients(gradients)
        # The copies are channel-major, to match the memory layout of the parameters.
        return None, None, *(gradient.T.contiguous().T for gradient in d_geometry), d_opacities, d_features
