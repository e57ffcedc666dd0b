"""Depth from any checkpoint that `AutoModelForDepthEstimation` loads. Its output may be relative, inverse or metric."""

from collections.abc import Iterator
from functools import lru_cache, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import AutoModelForDepthEstimation
from transformers.models.auto.image_processing_auto import AutoImageProcessor

from splatlabel.common.array_types import Float32Array
from splatlabel.common.concurrency import parallel_map
from splatlabel.common.image.resize import resize_colour
from splatlabel.common.models import inference, registry
from splatlabel.common.models.checkpoints import make_checkpoint_error, resolve_checkpoint_files
from splatlabel.common.scan.frames import Frame
from splatlabel.common.scan.views import Views
from splatlabel.stages.depth import DepthSettings
from splatlabel.stages.depth.models.pretrained import read_pretrained_model


def predict_depth(
    views: Views, frames: list[Frame], settings: DepthSettings, device: str
) -> Iterator[tuple[Frame, Float32Array]]:
    """Yield each frame with the model's output, at the resolution that the checkpoint's image processor chooses."""
    processor, model = load_network(settings.model, settings.revision, device)
    # Without padding, the network would crop the image to a multiple of this.
    divisor = getattr(processor, "size_divisor", None) or 1
    width, height = (max(1, round(side / divisor)) * divisor for side in frames[0].camera.pinhole.size)

    def create_request(frame: Frame) -> inference.InferenceRequest[Frame]:
        rot90_count = frame.camera.compute_upright_rot90_count(views.world_up)
        rgb = np.rot90(resize_colour(views.read_rgb(frame), (width, height)), rot90_count).copy()
        pixels = processor(images=rgb, return_tensors="pt").pixel_values[0].numpy()
        return inference.InferenceRequest(tag=frame, images=(pixels,), rot90_count=rot90_count)

    return inference.run_batches(
        partial(_predict_batch, processor, model),
        parallel_map(create_request, frames),
        stage="depth",
        device=device,
        batch_size=1 if device == "cpu" else settings.batch_size,
    )


def _predict_batch(processor: Any, model: Any, rot90_count: int, upright_pixels: Tensor) -> tuple[Tensor, Tensor]:
    """Return the (B, h, w) output in the sensor's orientation, and upright."""
    results = processor.post_process_depth_estimation(model(pixel_values=upright_pixels))
    upright_depth = torch.stack([result["predicted_depth"] for result in results])
    return inference.rotate_images(upright_depth, -rot90_count), upright_depth


@lru_cache(maxsize=1)
def load_network(checkpoint: str, revision: str, device: str) -> tuple[Any, Any]:
    """Return the image processor, and the float32 model on `device`."""
    spec = registry.get_model(registry.DEPTH_MODELS, "transformers")
    directory = resolve_checkpoint_files(checkpoint, revision, spec.checkpoint_files)[0].parent
    model = read_pretrained_model(AutoModelForDepthEstimation, checkpoint, directory, "depth estimation")
    try:
        processor = AutoImageProcessor.from_pretrained(directory, trust_remote_code=False)
    except (OSError, ValueError, ImportError) as error:
        first_line = str(error).strip().partition("\n")[0]
        raise make_checkpoint_error(checkpoint, f"its image processor does not load ({first_line})") from error
    processor.do_pad = False  # the output must have the image's field of view
    return processor, model.to(device)
