"""The Gaussians' geometry parameters, their frustum culling and their transform to the camera frame.

The parameters are one (11, N) tensor, whose rows are the columns of `common.splat.gaussians` without the colour.
"""

from dataclasses import dataclass

import numpy as np
import torch
from scipy.spatial import KDTree
from scipy.spatial.transform import Rotation
from torch import Tensor

from splatlabel.common.array_types import Float32Array
from splatlabel.common.geometry.camera import Camera
from splatlabel.common.splat.gaussians import LOG_SCALE, MEAN, OPACITY_LOGIT, QUATERNION

_PARAMETER_COUNT = OPACITY_LOGIT.stop
_INITIAL_OPACITY = 0.1
_NEAR_M = 0.01
_CULLING_RADIUS_SIGMAS = 3.33
_CULLING_MARGIN_PX = 3  # exceeds what the rasteriser's low-pass filter adds


@dataclass(frozen=True, kw_only=True, eq=False)
class CameraSpaceGaussians:
    """Gaussians in a camera's frame, as channel-first tensors."""

    means_m: Tensor
    wxyz: Tensor
    scales_m: Tensor
    opacities: Tensor
    planes: Tensor
    """(4, V): the shortest axis, pointing away from the camera, and the plane's offset along it in metres."""

    @property
    def rasteriser_inputs(self) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        return self.means_m.T, self.wxyz.T, self.scales_m.T, self.opacities


def initialize_geometry(points_m: Float32Array, generator: torch.Generator) -> Tensor:
    """Return isotropic Gaussians at (N, 3) `points_m`, scaled to the mean distance of their 3 nearest neighbours."""
    distances_m, _ = KDTree(points_m).query(points_m, k=4)
    spacing_m = distances_m[:, 1:].mean(1).clip(min=1e-7)
    wxyz = torch.randn(4, len(points_m), generator=generator)
    parameters = torch.empty(_PARAMETER_COUNT, len(points_m))
    parameters[MEAN] = torch.from_numpy(points_m).T
    parameters[QUATERNION] = wxyz / wxyz.square().sum(0).sqrt()
    parameters[LOG_SCALE] = torch.from_numpy(np.log(spacing_m))
    parameters[OPACITY_LOGIT] = torch.tensor(_INITIAL_OPACITY).logit()
    return parameters


def compute_max_scale_m(parameters: Tensor) -> Tensor:
    x, y, z = parameters[LOG_SCALE]
    return x.maximum(y).maximum(z).exp_()


def gather_columns(parameters: Tensor, indices: Tensor) -> Tensor:
    return parameters.gather(1, indices.expand(len(parameters), -1))


def rotate_vectors(wxyz: Tensor, vectors: Tensor) -> Tensor:
    """Rotate each of the (3, N) `vectors` by its quaternion in (4, N) `wxyz`, which need not be normalised."""
    w, x, y, z = wxyz
    vx, vy, vz = vectors
    factor = 2 / wxyz.square().sum(0)
    cross_x, cross_y, cross_z = y * vz - z * vy, z * vx - x * vz, x * vy - y * vx
    return vectors + factor * torch.stack(
        [
            w * cross_x + y * cross_z - z * cross_y,
            w * cross_y + z * cross_x - x * cross_z,
            w * cross_z + x * cross_y - y * cross_x,
        ]
    )


def _transform_points(points_world_m: Tensor, camera: Camera) -> Tensor:
    camera_from_world = points_world_m.new_tensor(camera.camera_from_world[:3])
    return torch.addmm(camera_from_world[:, 3:], camera_from_world[:, :3], points_world_m)


def find_visible_indices(parameters: Tensor, camera: Camera) -> Tensor:
    """Cull conservatively: return indices that include every Gaussian that overlaps the image."""
    x, y, z = _transform_points(parameters[MEAN], camera)
    pinhole = camera.pinhole
    max_scale_m = compute_max_scale_m(parameters)
    outside_distance_m = _NEAR_M - z
    for offset_m, focal_px, principal_point_px, size_px in (
        (x, pinhole.fx, pinhole.cx, pinhole.width),
        (y, pinhole.fy, pinhole.cy, pinhole.height),
    ):
        half_fov_tangent = (size_px / 2 + _CULLING_MARGIN_PX) / focal_px
        centre_tangent = ((size_px - 1) / 2 - principal_point_px) / focal_px
        # The largest factor by which the linearised projection enlarges a Gaussian.
        max_stretch = (1 + (1.3 * half_fov_tangent + abs(centre_tangent)) ** 2) ** 0.5
        offset_m.sub_(z, alpha=centre_tangent).abs_().sub_(z, alpha=half_fov_tangent)
        offset_m.sub_(max_scale_m, alpha=_CULLING_RADIUS_SIGMAS * max_stretch)
        torch.maximum(outside_distance_m, offset_m, out=outside_distance_m)
    return (outside_distance_m <= 0).nonzero()[:, 0]


def transform_to_camera(parameters: Tensor, camera: Camera) -> CameraSpaceGaussians:
    means_world_m, wxyz_world, log_scales, opacity_logits = parameters.split([3, 4, 3, 1])
    x, y, z, w = Rotation.from_matrix(camera.camera_from_world[:3, :3]).as_quat()
    wxyz = parameters.new_tensor([[w, -x, -y, -z], [x, w, -z, y], [y, z, w, -x], [z, -y, x, w]]) @ wxyz_world
    means_m = _transform_points(means_world_m, camera)
    normals = rotate_vectors(wxyz, _find_shortest_axis(log_scales.detach()))
    offsets_m = (normals * means_m).sum(0, keepdim=True)
    planes = torch.cat([normals, offsets_m]) * offsets_m.new_ones(1).copysign(offsets_m.detach())
    return CameraSpaceGaussians(
        means_m=means_m, wxyz=wxyz, scales_m=log_scales.exp(), opacities=opacity_logits[0].sigmoid(), planes=planes
    )


def _find_shortest_axis(log_scales: Tensor) -> Tensor:
    """Return a (3, N) one-hot encoding; ties select the first axis. `argmin` is many times slower across channels."""
    x, y, z = log_scales
    is_x = x <= y.minimum(z)
    is_y = ~is_x & (y <= z)
    return torch.stack([is_x, is_y, ~(is_x | is_y)]).float()
