"""Render a splat's surface by ray-plane intersection. The fit and the labels share this model."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from scipy.spatial.transform import Rotation
from torch import Tensor

from splatlabel.common.array_types import Float32Array, Int64Array
from splatlabel.common.geometry.camera import Camera, Pinhole
from splatlabel.common.kernels.elementwise import TensorOrScalar, clamp_min, elementwise, sqrt
from splatlabel.common.kernels.jit import jit
from splatlabel.common.splat import channels
from splatlabel.common.splat.gaussians import Splat, compute_gaussian_normals
from splatlabel.common.splat.raster import rasterise

MIN_ALPHA = 0.5
MIN_INCIDENCE = 0.02  # cosine; the intersection with a grazing ray is ill-conditioned
_NEAR_M = 0.05


def _multiply_matrices(matrix: Tensor, columns: Tensor) -> Tensor:
    """Return `matrix @ columns` without matmul, which a caller's autocast or TF32 would round by centimetres."""
    return (matrix[:, :, None] * columns).sum(1)


def _make_left_quaternion_matrix(w: float, x: float, y: float, z: float) -> list[list[float]]:
    """Return the 4x4 matrix that left-multiplies a wxyz quaternion by this one."""
    return [[w, -x, -y, -z], [x, w, -z, y], [y, z, w, -x], [z, -y, x, w]]


@dataclass(frozen=True, eq=False)
class DevicePose:
    """A camera's pose on the device."""

    quaternion_matrix: Tensor
    """(4, 4) matrix that rotates a wxyz quaternion from the world frame to the camera frame."""
    camera_from_world: Tensor
    """(3, 4)."""

    @staticmethod
    def from_camera(camera: Camera, device: torch.device) -> "DevicePose":
        matrix = camera.camera_from_world[:3]
        wxyz = Rotation.from_matrix(matrix[:, :3]).as_quat(scalar_first=True)
        rows = np.concatenate([_make_left_quaternion_matrix(*wxyz), matrix], dtype=np.float32)
        return DevicePose(*torch.from_numpy(rows).to(device).split([4, 3]))

    def transform_to_camera(self, points_world: Tensor) -> Tensor:
        """Return (3, N) points in the camera frame from (N, 3) `points_world`."""
        return _multiply_matrices(self.camera_from_world[:, :3], points_world.T) + self.camera_from_world[:, 3:]


@dataclass(frozen=True, eq=False)
class GaussianPlanes:
    """Each Gaussian's plane in the camera frame."""

    is_front_facing: Tensor
    """Whether the observed side faces the camera."""
    z_m: Tensor
    planes: Tensor
    """(4, N) the normal, pointing away from the camera, and the offset along it."""


@dataclass(frozen=True, eq=False)
class RenderedSurface:
    """Images with channels first. Where `valid` is false, only `alpha` is defined."""

    alpha: Tensor
    valid: Tensor
    depth_m: Tensor
    """Each ray's intersection with the blended plane. Blending the centres' depths would terrace a slanted surface."""
    normals: Tensor
    """Unit length, in the camera frame, pointing away from the camera."""
    features: Tensor
    """The alpha-normalised extra features."""
    rays: Tensor

    @staticmethod
    def from_feature_sums(image: Tensor, pinhole: Pinhole) -> "RenderedSurface":
        """Build the surface from the result of `render_feature_sums`."""
        # One split has a cheaper backward pass than three slices.
        sizes = [channels.PLANE_DISTANCE, channels.RED - channels.PLANE_DISTANCE, len(image) - channels.RED]
        normal_sums, (offsets, alpha), feature_sums = image.split(sizes)
        x, y = compute_axis_rays(pinhole, image.device)
        rays = torch.stack(torch.broadcast_tensors(x, y[:, None], x.new_ones(1)))
        depth_m, length, is_hit = intersect_ray_plane((*normal_sums, offsets), (x, y[:, None]))
        valid = (alpha > MIN_ALPHA) & is_hit
        return RenderedSurface(alpha, valid, depth_m, normal_sums / length, feature_sums / alpha.clamp_min(1e-3), rays)


def find_visible_gaussians(means: Tensor, radii_m: Tensor, pose: DevicePose, pinhole: Pinhole) -> Tensor:
    """Return the ascending indices of the Gaussians that pass frustum culling."""
    bounds = compute_frustum_bounds(pinhole)
    if means.is_cuda:
        x, y, z = pose.transform_to_camera(means.detach())
        return torch.nonzero(is_in_frustum(x, y, z, radii_m, bounds))[:, 0]
    return torch.from_numpy(
        _find_visible_rows(means.detach().numpy(), radii_m.numpy(), pose.camera_from_world.numpy(), bounds)
    )


def compute_frustum_bounds(pinhole: Pinhole) -> tuple[tuple[float, float, float], ...]:
    """Return the `bounds` of `is_in_frustum`, for the x axis and the y axis."""
    return (
        _compute_axis_bounds(pinhole.fx, pinhole.cx, pinhole.width),
        _compute_axis_bounds(pinhole.fy, pinhole.cy, pinhole.height),
    )


def _compute_axis_bounds(focal: float, centre: float, size_px: int) -> tuple[float, float, float]:
    """Return the image's centre and half extent along one axis at z = 1, and the length of the ray to its edge."""
    half_extent = (size_px / 2 + 2) / focal
    return float(((size_px - 1) / 2 - centre) / focal), float(half_extent), math.hypot(1, half_extent)


@elementwise
def is_in_frustum(
    x: TensorOrScalar, y: TensorOrScalar, z: TensorOrScalar, radius: TensorOrScalar, bounds: Any
) -> TensorOrScalar:
    (centre_x, half_x, ray_length_x), (centre_y, half_y, ray_length_y) = bounds
    excess_x, excess_y = abs(x - z * centre_x) - z * half_x, abs(y - z * centre_y) - z * half_y
    return (z > _NEAR_M) & (excess_x < radius * ray_length_x) & (excess_y < radius * ray_length_y)


@jit(forceinline=True, _nrt=False)
def transform_coordinate(matrix: Float32Array, axis: int, point: tuple[float, float, float]) -> float:
    """Return coordinate `axis` of `point` after the (3, 4) rigid transform `matrix`."""
    x, y, z = point
    coordinate: float = matrix[axis, 0] * x + matrix[axis, 1] * y + matrix[axis, 2] * z + matrix[axis, 3]
    return coordinate


@jit(cache=True, nogil=True)
def _find_visible_rows(
    means: Float32Array, radii_m: Float32Array, camera_from_world: Float32Array, bounds: Any
) -> Int64Array:
    rows = np.empty(len(means), np.int64)
    count = 0
    for i in range(len(means)):
        mean = means[i, 0], means[i, 1], means[i, 2]
        x = transform_coordinate(camera_from_world, 0, mean)
        y = transform_coordinate(camera_from_world, 1, mean)
        z = transform_coordinate(camera_from_world, 2, mean)
        rows[count] = i
        count += is_in_frustum(x, y, z, radii_m[i], bounds)
    return rows[:count]


def compute_gaussian_radii(splat: Splat) -> Tensor:
    """Return each Gaussian's three-sigma radius in metres, shape (N,)."""
    return splat.log_scales.detach().amax(1).exp().mul(3)


def compute_axis_rays(pinhole: Pinhole, device: torch.device, *, padding: int = 0) -> tuple[Tensor, Tensor]:
    """Return the ray x of each column and the ray y of each row, at z = 1."""
    x = (torch.arange(-padding, pinhole.width + padding, device=device) - pinhole.cx) / pinhole.fx
    return x, (torch.arange(-padding, pinhole.height + padding, device=device) - pinhole.cy) / pinhole.fy


def render_feature_sums(
    splat: Splat, pose: DevicePose, pinhole: Pinhole, build_features: Callable[[GaussianPlanes], Tensor]
) -> Tensor:
    """Return the (5 + K, H, W) blended sums of the planes, of 1, and of the (N, K) result of `build_features`.

    `channels` names the layout.
    """
    return rasterise(*transform_gaussians(splat, pose, build_features), pinhole)


def transform_gaussians(
    splat: Splat, pose: DevicePose, build_features: Callable[[GaussianPlanes], Tensor]
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    """Return the camera-frame tensors from which `rasterise` computes the result of `render_feature_sums`."""
    means = pose.transform_to_camera(splat.means)
    quaternions = _multiply_matrices(pose.quaternion_matrix, splat.quaternions.T).T
    normals = compute_gaussian_normals(quaternions).T
    offsets = (normals * means).sum(0, keepdim=True)
    is_front_facing = offsets[0] < 0
    planes = torch.cat([normals, offsets]) * torch.where(is_front_facing, -1.0, 1.0)
    features = torch.cat(
        [planes, torch.ones_like(offsets), build_features(GaussianPlanes(is_front_facing, means[2], planes)).T]
    ).T
    opacities = splat.opacity_logits[:, 0].sigmoid()
    return means.T, quaternions, splat.log_scales.exp(), opacities, features


@elementwise
def intersect_ray_plane(
    plane: tuple[TensorOrScalar, ...], ray: tuple[TensorOrScalar, TensorOrScalar]
) -> tuple[TensorOrScalar, TensorOrScalar, TensorOrScalar]:
    """Return the depth, the normal's length, and whether the angle of incidence is usable.

    `plane` is (normal x, y, z, offset) at any scale, and `ray` is (x, y) at z = 1.
    """
    x, y, z, offset = plane
    incidence = x * ray[0] + y * ray[1] + z
    length = sqrt(clamp_min(x * x + y * y + z * z, 1e-12))
    return offset / clamp_min(incidence, 1e-4), length, incidence > MIN_INCIDENCE * length
