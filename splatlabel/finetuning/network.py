"""PromptDA as a trainable module, its loss, and its predictions for `splatlabel.score`."""

import os
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from splatlabel.common.array_types import Float32Array
from splatlabel.common.device import choose_device
from splatlabel.common.errors import SplatlabelError
from splatlabel.dataset import promptda_input
from splatlabel.scoring.prediction import ScanFrame
from splatlabel.stages.depth.models.promptda import read_checkpoint
from splatlabel.stages.depth.models.promptda_network import PromptDA

_REVISION = "main"


class TrainablePromptDA(nn.Module):
    """The `depth` stage's forward pass, with gradients."""

    def __init__(self, checkpoint: str) -> None:
        super().__init__()
        try:
            self.model: Any = read_checkpoint(checkpoint, _REVISION)
        except SplatlabelError as error:  # its remedy names the settings of `run`
            remedy = "give a PromptDA directory or a reachable Hub repository as --model (model)"
            raise type(error)(error.cause, remedy) from error

    def forward(self, rgb: Tensor, prompt_m: Tensor) -> Tensor:
        """Return (1, H, W) depth in metres, 0 where it saturates, from (3, H, W) `rgb` and (1, h, w) `prompt_m`."""
        # A `PromptDA` caches the position embeddings, which each step changes.
        return PromptDA(self.model)(rgb.permute(1, 2, 0)[None], prompt_m)


def compute_loss(depth_m: Tensor, label_m: Tensor, gradient_weight: float) -> Tensor:
    """Return the L1 error of the depth plus `gradient_weight` times that of its x and y gradients, in metres.

    The gradient term penalises blurred occlusion boundaries. A pixel counts only if both (1, H, W) images have depth.
    """
    mask = (label_m > 0) & (depth_m > 0)
    errors_m = depth_m - label_m
    total_m = (errors_m.abs() * mask).sum()
    for image_m, image_mask in ((errors_m, mask), (errors_m.mT, mask.mT)):
        total_m = (
            total_m + gradient_weight * (image_m.diff().abs() * (image_mask[..., 1:] & image_mask[..., :-1])).sum()
        )
    return total_m / mask.sum().clamp_min(1)


def fill_with_lidar(depth_m: Tensor, lidar_m: Tensor) -> Tensor:
    """Return (1, H, W) `depth_m` with bilinearly upsampled (1, h, w) `lidar_m` where it is 0."""
    bilinear_m = nn.functional.interpolate(lidar_m[None], depth_m.shape[1:], mode="bilinear")[0]
    return torch.where(depth_m > 0, depth_m, bilinear_m)


def load_promptda(
    model: str | os.PathLike[str], *, network_size: int = promptda_input.DEFAULT_NETWORK_SIZE, device: str = "auto"
) -> Callable[[ScanFrame], Float32Array | None]:
    """Return a predictor for `splatlabel.score`. Where the network saturates, it returns bilinear LiDAR.

    It returns None for a frame without LiDAR, which `render.frames=all` can label.

    Args:
        model: PromptDA's Hub repository or directory, such as the `model` directory of `splatlabel finetune`.
        network_size: The long side of the input, as in the setting `depth.network_size`.
        device: `auto`, `cpu` or `cuda`.
    """
    promptda_input.validate_network_size(network_size)
    device = choose_device(device)
    network = TrainablePromptDA(os.fspath(model)).to(device)

    @torch.inference_mode()
    def predict_depth_m(frame: ScanFrame) -> Float32Array | None:
        if frame.lidar is None:
            return None
        upright, prompt_m = promptda_input.make_promptda_input(frame, frame.world_up, network_size)
        assert upright.rgb is not None and upright.lidar
        images = np.moveaxis(upright.rgb, 2, 0), prompt_m[None], upright.lidar.depth_m[None]
        rgb, prompt, lidar = (torch.from_numpy(image.copy()).to(device) for image in images)
        depth_m = fill_with_lidar(network(rgb, prompt) * prompt.any(), lidar)[0].cpu().numpy()
        return np.rot90(depth_m, -frame.camera.compute_upright_rot90_count(frame.world_up)).copy()

    return predict_depth_m
