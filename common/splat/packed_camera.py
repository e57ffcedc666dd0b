"""A camera as one vector, so that a CUDA graph reads it from device memory instead of capturing it as constants."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from splatlabel.common.geometry.camera import Camera, Pinhole
from splatlabel.common.splat.surface import DevicePose, compute_frustum_bounds, is_in_frustum

_INTRINSIC_MATRIX = slice(0, 9)
_INTRINSICS = slice(9, 13)
_FRUSTUM_BOUNDS = slice(13, 19)
_QUATERNION_MATRIX = slice(19, 35)
_CAMERA_FROM_WORLD = slice(35, 47)


def pack_camera(camera: Camera) -> Tensor:
    """Return the `PackedCamera.values` of `camera`, on the host."""
    pose, pinhole = DevicePose.from_camera(camera, torch.device("cpu")), camera.pinhole
    parts: list[Any] = [
        pinhole.to_matrix(centre_offset=0.5),
        (pinhole.fx, pinhole.fy, pinhole.cx, pinhole.cy),
        compute_frustum_bounds(pinhole),
        pose.quaternion_matrix.numpy(),
        pose.camera_from_world.numpy(),
    ]
    return torch.from_numpy(np.concatenate(parts, axis=None, dtype=np.float32))


@dataclass(frozen=True, eq=False)
class PackedCamera:
    values: Tensor

    @property
    def intrinsic_matrix(self) -> Tensor:
        """(3, 3), with pixel centres at +0.5."""
        return self.values[_INTRINSIC_MATRIX].view(3, 3)

    @property
    def pose(self) -> DevicePose:
        return DevicePose(self.values[_QUATERNION_MATRIX].view(4, 4), self.values[_CAMERA_FROM_WORLD].view(3, 4))

    def get_pinhole(self, width: int, height: int) -> Pinhole:
        """Return a `Pinhole` whose intrinsics are scalar tensors. It is valid only in tensor arithmetic."""
        intrinsics: Any = self.values[_INTRINSICS]
        return Pinhole(intrinsics[0], intrinsics[1], intrinsics[2], intrinsics[3], width, height)

    def compute_visibility(self, means: Tensor, radii_m: Tensor) -> Tensor:
        """Return the (N,) mask of the Gaussians that `find_visible_gaussians` selects."""
        x, y, z = self.pose.transform_to_camera(means.detach())
        bounds = [axis.unbind() for axis in self.values[_FRUSTUM_BOUNDS].view(2, 3)]
        is_visible: Tensor = is_in_frustum(x, y, z, radii_m, bounds)
        return is_visible
