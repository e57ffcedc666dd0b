"""Depth from PromptDA. All per-pixel work runs on the device; the host only decodes and encodes images."""

from collections.abc import Iterator
from functools import lru_cache, partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from transformers import PromptDepthAnythingForDepthEstimation

from splatlabel.common.concurrency import parallel_map
from splatlabel.common.geometry.camera import scale_size_to_long_side
from splatlabel.common.image.resize import resize_colour, resize_nearest
from splatlabel.common.models import inference, registry
from splatlabel.common.models.checkpoints import resolve_checkpoint_files
from splatlabel.common.models.prompt import compute_min_fill_depth, fill_prompt
from splatlabel.common.scan.frames import Frame
from splatlabel.common.scan.views import Views
from splatlabel.stages.depth import DepthSettings
from splatlabel.stages.depth.models.pretrained import read_pretrained_model
from splatlabel.stages.depth.models.promptda_network import PATCH_SIZE, PromptDA

_MAX_DEPTH_MM = 65535


def predict_depth(
    views: Views, frames: list[Frame], settings: DepthSettings, device: str
) -> Iterator[tuple[Frame, NDArray[np.uint16]]]:
    """Yield each frame with its depth in millimetres. Frames without LiDAR measurements come last, and are all 0."""
    half = inference.is_half_precision(device, settings.precision)
    network = load_network(settings.model, settings.revision, device, half=half, compiled=settings.compile)
    width, height = compute_input_size(*frames[0].camera.pinhole.size, settings.network_size)
    frames_without_prompt: set[Frame] = set()

    def create_request(frame: Frame) -> inference.InferenceRequest[Frame] | None:
        lidar = views.read_lidar(frame)
        if (prompt_m := fill_prompt(lidar)) is None:
            frames_without_prompt.add(frame)
            return None
        return inference.InferenceRequest(
            tag=frame,
            images=(resize_colour(views.read_rgb(frame), (width, height)), prompt_m, compute_min_fill_depth(lidar)),
            rot90_count=frame.camera.compute_upright_rot90_count(views.world_up),
        )

    batch_size = inference.compute_batch_size(device, settings.batch_size, token_count=width * height // PATCH_SIZE**2)
    requests = filter(None, parallel_map(create_request, frames))
    yield from inference.run_batches(
        partial(predict_batch, network),
        requests,
        stage="depth",
        device=device,
        batch_size=batch_size,
        pad_batches=settings.compile,
    )
    for frame in frames:
        if frame in frames_without_prompt:
            yield frame, np.zeros((height, width), np.uint16)


def compute_input_size(width: int, height: int, long_side: int) -> tuple[int, int]:
    """Return the network's input (width, height) in whole patches. Any other size would be cropped silently."""
    column_count, row_count = scale_size_to_long_side(width, height, long_side // PATCH_SIZE)
    return column_count * PATCH_SIZE, row_count * PATCH_SIZE


def predict_batch(
    network: PromptDA, rot90_count: int, rgb: Tensor, prompt_m: Tensor, min_depth_m: Tensor
) -> tuple[Tensor, Tensor]:
    """Return (B, H, W) uint16 millimetres to store, and the network's unmasked depth in metres.

    The millimetres equal those of `mask_invalid_fill` followed by `encode_depth`. Inputs and outputs are in the
    sensor's orientation; the network sees them rotated by `rot90_count`.
    """
    upright_depth_m = network(inference.rotate_images(rgb, rot90_count), inference.rotate_images(prompt_m, rot90_count))
    depth_m = inference.rotate_images(upright_depth_m, -rot90_count)
    resize_indices = _compute_resize_indices(min_depth_m.shape[1:], depth_m.shape[1:], min_depth_m.device)
    min_depth_m = min_depth_m.flatten(1)[:, resize_indices]
    depth_mm = (depth_m * 1000).round_()
    depth_mm = torch.where((depth_m >= min_depth_m) & (depth_mm <= _MAX_DEPTH_MM), depth_mm, 0)
    return depth_mm.int().short().view(torch.uint16), depth_m  # torch has few kernels for unsigned types


@lru_cache(maxsize=2)
def _compute_resize_indices(source_shape: torch.Size, target_shape: torch.Size, device: torch.device) -> Tensor:
    """Return the flat source index that `resize_nearest` reads for each target pixel. torch breaks ties differently."""
    indices = np.arange(source_shape.numel(), dtype=np.int32).reshape(source_shape)
    height, width = target_shape
    return torch.from_numpy(resize_nearest(indices, (width, height))).long().to(device)


@lru_cache(maxsize=1)
def load_network(
    checkpoint: str, revision: str, device: str, *, half: bool = False, compiled: bool = False
) -> PromptDA:
    """Return the network on `device`. `checkpoint` is a Hub repository or a directory."""
    model = read_checkpoint(checkpoint, revision)
    if half:
        inference.convert_to_float16(model, float32_layers=[model.head.conv3])
    if compiled:
        from splatlabel.common.models.compilation import compile_modules  # imports Dynamo

        for module in model.backbone.encoder.modules():
            module._forward_hooks.clear()  # transformers' hooks collect unused outputs and would cause graph breaks
        compile_modules([*model.backbone.encoder.layer, model.neck, model.head], stage="depth")
    return PromptDA(model.to(device))


def read_checkpoint(checkpoint: str, revision: str) -> Any:
    """Return the transformers model, on the CPU in float32."""
    file_names = registry.get_model(registry.DEPTH_MODELS, "promptda").checkpoint_files
    directory = resolve_checkpoint_files(checkpoint, revision, file_names)[0].parent
    return read_pretrained_model(PromptDepthAnythingForDepthEstimation, checkpoint, directory, "PromptDA")
