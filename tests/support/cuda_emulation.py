"""CPU substitutes for CUDA graphs and gsplat's kernels, so that the code around them is tested without a GPU."""

from itertools import pairwise
from types import SimpleNamespace

import gsplat
import torch
from gsplat.cuda import _torch_impl
from torch.utils._python_dispatch import _disable_current_modes

from splatlabel.common.kernels.cuda_graph import CapturedFunction


def emulate_cuda(monkeypatch):
    monkeypatch.setattr(gsplat, "fully_fused_projection", _project_gaussians)
    monkeypatch.setattr(gsplat, "rasterize_to_pixels", _blend_tiles)
    monkeypatch.setattr(CapturedFunction, "_capture_graph", _capture_graph)
    monkeypatch.setattr(torch.Tensor, "pin_memory", torch.Tensor.detach)
    monkeypatch.setattr(torch.cuda, "Event", lambda **_: SimpleNamespace(record=int, synchronize=int))


def _capture_graph(captured):
    """Like a real replay, this one reads the static inputs, overwrites the outputs and bypasses the dispatcher."""

    def replay():
        with _disable_current_modes():
            outputs = captured._function(captured._inputs)
            captured._outputs = captured._outputs or outputs
            for static_output, output in zip(captured._outputs, outputs, strict=True):
                static_output.copy_(output)

    captured._graph = SimpleNamespace(replay=replay)


def _project_gaussians(means, _covariances, quaternions, scales, poses, matrices, width, height, *, opacities):
    covariances, _ = _torch_impl._quat_scale_to_covar_preci(quaternions, scales, compute_preci=False)
    radii, *projected = _torch_impl._fully_fused_projection(means, covariances, poses, matrices, width, height)
    return radii * (opacities[:, None] >= 1 / 255), *projected


def _blend_tiles(centres, conics, features, opacities, width, height, tile_size, tile_offsets, gaussian_indices):
    """Blend only the Gaussians that the binning lists for each tile, in the listed order."""
    _, row_count, column_count = tile_offsets.shape
    with _disable_current_modes():  # the real kernel reads the offsets on the device
        slot_ranges = pairwise([*tile_offsets.flatten().tolist(), len(gaussian_indices)])
    pixels, tiles = torch.cartesian_prod(torch.arange(tile_size), torch.arange(tile_size)).flip(1) + 0.5, []
    for tile_index, (start, end) in enumerate(slot_ranges):
        indices = gaussian_indices[start:end]
        origin = tile_size * torch.tensor([tile_index % column_count, tile_index // column_count])
        dx, dy = (origin + pixels - centres[0, indices, None]).unbind(-1)
        xx, xy, yy = conics[0, indices, None].unbind(-1)
        falloff = torch.exp(-0.5 * (xx * dx * dx + yy * dy * dy) - xy * dx * dy)
        alpha = (opacities[0, indices, None] * falloff).clamp_max(0.999)
        alpha = alpha * (alpha >= 1 / 255)
        transmittance = (1 - alpha).log().cumsum(0).exp()
        tiles.append((alpha * transmittance / (1 - alpha) * (transmittance > 1e-4)).T @ features[0, indices])
    image = torch.stack(tiles).view(row_count, column_count, tile_size, tile_size, -1).transpose(1, 2)
    return image.reshape(1, row_count * tile_size, column_count * tile_size, -1)[:, :height, :width].contiguous(), None
