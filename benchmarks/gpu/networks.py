"""The two networks alone: their random weights, PromptDA's speed and rounding error, and the eager baseline."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers.utils import logging

from benchmarks.gpu.device_meter import DeviceMeter
from benchmarks.gpu.workload import Workload
from splatlabel.common.concurrency import sample_evenly
from splatlabel.common.models import inference
from splatlabel.common.models.prompt import fill_prompt
from splatlabel.common.scan.frames import CAMERAS, Stream
from splatlabel.common.scan.views import Views
from splatlabel.stages.depth import DepthSettings
from splatlabel.stages.depth.models import promptda
from splatlabel.stages.depth.models.promptda_network import PromptDA
from splatlabel.stages.normals.models import moge
from tests.support import random_weights


class NetworkBenchmark:
    def __init__(self, directory: Path, views: Views, workload: Workload, device: str) -> None:
        self._views = views
        self._workload = workload
        self._device = device
        self._is_compiled = device == "cuda"
        self._meter = DeviceMeter(device)
        self._promptda_checkpoint = str(directory / "promptda")
        self._moge_checkpoint = str(directory / "moge")
        frames = sample_evenly(views.get_chosen_frames("wide"), DepthSettings().batch_size)
        prompts_m = [fill_prompt(views.read_lidar(frame)) for frame in frames]
        self._rgb = torch.from_numpy(np.stack([views.read_rgb(frame) for frame in frames])).to(device)
        self._prompt_m = torch.from_numpy(np.stack(prompts_m)).to(device)
        logging.disable_progress_bar()
        model = random_weights.create_promptda(workload.promptda_size).to(device)
        self._calibrate_weights(model)
        model.save_pretrained(self._promptda_checkpoint)
        random_weights.save_moge(directory / "moge", random_weights.create_moge_config(workload.moge_size))

    def get_settings(self, stage: str) -> dict[str, Any]:
        settings_by_stage = {
            "depth": {"model": self._promptda_checkpoint, "network_size": self._workload.wide_size},
            "normals": {"model": self._moge_checkpoint, "tokens": self._workload.token_count},
        }
        return {
            **settings_by_stage[stage],
            "precision": "half",
            "check_against_lidar": False,
            "compile": self._is_compiled,
        }

    def measure_promptda(self) -> dict[str, float]:
        """Time the network of the `depth` stage on a batch that is already on the device."""
        network = promptda.load_network(
            self._promptda_checkpoint, "main", self._device, half=True, compiled=self._is_compiled
        )
        predict_depth = partial(network, self._rgb, self._prompt_m)
        batch_count = self._workload.timed_batch_count
        with torch.inference_mode():
            predict_depth()  # the first call of a compiled network returns the eager result
            depth_m, reference_m = predict_depth(), self._predict_float32_depth()
            seconds = self._meter.measure_seconds(lambda: [predict_depth() for _ in range(batch_count)])
        valid_mask = (depth_m > 0) & (reference_m > 0)
        return {
            "frame_ms": 1000 * seconds / (batch_count * len(self._rgb)),
            "difference_mm": 1000 * float((depth_m - reference_m)[valid_mask].abs().mean()),
            "deviation_mm": 1000 * float(torch.stack([frame[frame > 0].std() for frame in reference_m]).mean()),
        }

    @torch.no_grad()  # under inference mode, autocast would cast the weights again for each frame
    def measure_eager_seconds(self) -> float:
        """Return the time for a whole scan under autocast, one frame at a time, without decoding and encoding."""
        depth_model = promptda.read_checkpoint(self._promptda_checkpoint, "main").to(self._device)
        normal_model = moge.read_checkpoint(self._moge_checkpoint, "main").to(self._device)
        predict_normals = partial(moge.run_network, normal_model, token_count=self._workload.token_count)

        def predict_depth(rgb: Tensor) -> Tensor:
            pixels = inference.normalise_image(rgb.permute(0, 3, 1, 2) / 255)
            return depth_model(pixels, prompt_depth=self._prompt_m[:1, None]).predicted_depth

        with torch.autocast(self._device, torch.float16):
            normals_s = sum(self._measure_unbatched_seconds(predict_normals, stream) for stream in CAMERAS)
            return normals_s + self._measure_unbatched_seconds(predict_depth, "wide")

    def _measure_unbatched_seconds(self, network: Callable[[Tensor], Tensor], stream: Stream) -> float:
        frames = self._views.get_chosen_frames(stream)
        sample = sample_evenly(frames, self._workload.eager_frame_count)
        images = [torch.from_numpy(self._views.read_rgb(frame))[None] for frame in sample]
        network(images[0].to(self._device))
        seconds = self._meter.measure_seconds(lambda: [network(image.to(self._device)).cpu().shape for image in images])
        return seconds * len(frames) / len(images)

    def _predict_float32_depth(self) -> Tensor:
        network = PromptDA(promptda.read_checkpoint(self._promptda_checkpoint, "main").to(self._device))
        with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):  # TF32 has only the 10-bit mantissa of float16
            return torch.cat(list(map(network, self._rgb.split(1), self._prompt_m.split(1))))

    @torch.no_grad()
    def _calibrate_weights(self, model: Any) -> None:
        """Rescale the convolutions so that depth spans the prompt's range. Constant depth would hide rounding error."""
        layers = (layer for layer in model.modules() if isinstance(layer, torch.nn.Conv2d | torch.nn.ConvTranspose2d))
        hooks = [layer.register_forward_hook(_standardise_layer) for layer in layers]
        PromptDA(model)(self._rgb[:1], self._prompt_m[:1])
        for hook in hooks:
            hook.remove()


def _standardise_layer(layer: Any, _inputs: object, output: Tensor) -> Tensor:
    """Rescale `layer` so that `output` has a mean of 0 in each channel and a standard deviation of 1."""
    mean = output.mean((0, 2, 3), keepdim=True) * (layer.bias is not None)
    deviation = (output - mean).std()
    layer.weight /= deviation
    if layer.bias is not None:
        layer.bias.sub_(mean.flatten()).div_(deviation)
    return (output - mean) / deviation
