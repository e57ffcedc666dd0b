"""A fitted baseline splat, and the labels that it renders."""

from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors.torch import load_file, save
from torch import Tensor

from benchmarks.gauss_surf_baseline.geometry import compute_geometry
from benchmarks.gauss_surf_baseline.parameters import find_visible_indices, gather_columns, transform_to_camera
from splatlabel.common.array_types import Float32Array
from splatlabel.common.geometry.camera import Camera
from splatlabel.common.splat.raster import rasterise

_ALPHA, _NORMAL, _PLANE_OFFSET = 0, slice(1, 4), 4
"""The channels of the label render."""


@dataclass(frozen=True, kw_only=True, eq=False)
class BaselineSplat:
    geometry_parameters: Tensor
    """(11, N): world-frame mean in metres, wxyz quaternion, log scales and opacity logit."""
    sh_coefficients: Tensor
    """(N, 3, 16) spherical-harmonic coefficients of red, green and blue."""

    def __len__(self) -> int:
        return len(self.sh_coefficients)

    def save(self, path: Path) -> None:
        path.write_bytes(save({name: tensor.cpu().contiguous() for name, tensor in vars(self).items()}))

    @staticmethod
    def load(path: Path, device: str) -> "BaselineSplat":
        return BaselineSplat(**load_file(path, device=device))

    def render(self, camera: Camera) -> tuple[Float32Array, Float32Array]:
        """Return (H, W) depth in metres and (H, W, 3) normals that point away from the camera; 0 where invalid."""
        indices = find_visible_indices(self.geometry_parameters, camera)
        gaussians = transform_to_camera(gather_columns(self.geometry_parameters, indices), camera)
        features = torch.cat([torch.ones_like(gaussians.planes[:1]), gaussians.planes]).T
        image = rasterise(*gaussians.rasteriser_inputs, features, camera.pinhole)
        geometry = compute_geometry(image[_ALPHA], image[_NORMAL], image[_PLANE_OFFSET], camera.pinhole)
        return geometry.depth_m.cpu().numpy(), geometry.normals.permute(1, 2, 0).contiguous().cpu().numpy()
