"""A frame as a dictionary of tensors."""

from typing import NotRequired, TypedDict

import numpy as np
import torch
from torch import Tensor

from splatlabel.common.array_types import BoolArray
from splatlabel.common.image.ops import apply_mask, to_channels_first
from splatlabel.dataset.frame import LabelledFrame, LabelTarget


class Sample(TypedDict):
    """One frame. The labels are 0 outside `mask`."""

    rgb: NotRequired[Tensor]
    """(3, H, W) uint8."""
    lidar_m: NotRequired[Tensor]
    """(1, h, w) with the same field of view, and a long side of 256."""
    lidar_confidence: NotRequired[Tensor]
    """(1, h, w) uint8: 0 low, 1 medium, 2 high."""
    prompt_m: NotRequired[Tensor]
    """(1, h, w) hole-filled LiDAR, only with `input="promptda"`. All three then have the sensor's resolution."""
    depth_m: Tensor
    """(1, H, W) z-depth."""
    normals: NotRequired[Tensor]
    """(3, H, W) in the camera frame, pointing away from the camera. `normals=False` omits it and its mask."""
    mask: Tensor
    """(1, H, W) bool."""
    normals_mask: NotRequired[Tensor]
    """(1, H, W) bool. It equals `mask` for the splat; laser depth has no normals near its edges and holes."""
    confidence: Tensor
    """(1, H, W) uint8; 255 is the highest."""
    motion_mask: NotRequired[Tensor]
    """(1, H, W) bool, true where a pixel is not part of the static scene. See `LabelDataset.has_motion_mask`."""
    intrinsics: Tensor
    """(3, 3), with pixel centres at integer coordinates."""
    world_from_camera: Tensor
    """(4, 4), with OpenCV's camera axes."""
    segment: str
    time_ns: int


def make_sample(segment: str, frame: LabelledFrame, mask: BoolArray, target: LabelTarget) -> Sample:
    """Return `frame` with its labels set to 0 outside the (H, W) `mask`."""
    sample = Sample(
        depth_m=convert_to_tensor(apply_mask(frame.depth_m, mask)),
        mask=convert_to_tensor(mask),
        confidence=convert_to_tensor(frame.confidence * mask),
        intrinsics=torch.from_numpy(frame.camera.pinhole.to_matrix()).float(),
        world_from_camera=torch.from_numpy(frame.camera.world_from_camera).float(),
        segment=segment,
        time_ns=frame.time_ns,
    )
    if frame.normals.size:
        normals = to_channels_first(frame.normals)
        normals *= mask.astype(np.float32)  # on planes, this is faster than `apply_mask`
        sample["normals"] = torch.from_numpy(normals)
        sample["normals_mask"] = convert_to_tensor(mask.copy() if target == "splat" else np.asarray(normals.any(0)))
    if frame.rgb is not None:
        sample["rgb"] = convert_to_tensor(frame.rgb)
    if frame.lidar:
        sample["lidar_m"] = convert_to_tensor(frame.lidar.depth_m)
        sample["lidar_confidence"] = convert_to_tensor(frame.lidar.confidence)
    if frame.motion_mask is not None:
        sample["motion_mask"] = convert_to_tensor(frame.motion_mask)
    return sample


def convert_to_tensor(image: np.ndarray) -> Tensor:
    """Return an (H, W) or (H, W, 3) `image` as a (C, H, W) tensor."""
    return torch.from_numpy(to_channels_first(image)).view(-1, *image.shape[:2])
