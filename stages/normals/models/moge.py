"""Normals from MoGe-2. All per-pixel work runs on the device; the host only decodes and encodes images."""

import pickle
from collections.abc import Iterator
from functools import lru_cache, partial

import torch
from torch import Tensor

from splatlabel.common.array_types import UInt8Array
from splatlabel.common.concurrency import parallel_map
from splatlabel.common.models import inference, registry
from splatlabel.common.models.checkpoints import make_checkpoint_error, resolve_checkpoint_files
from splatlabel.common.scan.frames import Frame
from splatlabel.common.scan.views import Views
from splatlabel.stages.normals import NormalsSettings
from splatlabel.stages.normals.models.moge_network import MoGe


def predict_normals(
    views: Views, frames: list[Frame], settings: NormalsSettings, device: str
) -> Iterator[tuple[Frame, UInt8Array]]:
    """Yield each frame with its quantised normals, at the size of its colour image."""
    half = inference.is_half_precision(device, settings.precision)
    network = load_network(settings.model, settings.revision, device, half=half, compiled=settings.compile)

    def create_request(frame: Frame) -> inference.InferenceRequest[Frame]:
        rot90_count = frame.camera.compute_upright_rot90_count(views.world_up)
        return inference.InferenceRequest(tag=frame, images=(views.read_rgb(frame),), rot90_count=rot90_count)

    return inference.run_batches(
        partial(predict_batch, network, token_count=settings.tokens),
        parallel_map(create_request, frames),
        stage="normals",
        device=device,
        batch_size=inference.compute_batch_size(device, settings.batch_size, token_count=settings.tokens),
        pad_batches=settings.compile,
    )


def predict_batch(network: MoGe, rot90_count: int, rgb: Tensor, *, token_count: int) -> tuple[Tensor, Tensor]:
    """Return (B, H, W, 3) uint8 normals to store, and the float normals of the upright images.

    The former are quantised as by `encode_normals`, and rotated back to the sensor's orientation and camera frame.
    """
    upright_normals = run_network(network, inference.rotate_images(rgb, rot90_count), token_count=token_count)
    x, y, z = upright_normals.unbind(-1)
    for _ in range(rot90_count):
        x, y = -y, x
    codes = torch.stack([x, y, z], dim=-1).mul_(127.5).add_(128).clamp_(0, 255).byte()
    return inference.rotate_images(codes, -rot90_count), upright_normals


def run_network(network: MoGe, rgb: Tensor, *, token_count: int) -> Tensor:
    """Return (B, H, W, 3) normals that point away from the camera, 0 where invalid, from (B, H, W, 3) uint8 `rgb`."""
    facing_normals, validity_logits = network(rgb.permute(0, 3, 1, 2) / 255, token_count)
    # Unlike `torch.where`, a product propagates NaN to the check for non-finite output.
    return torch.mul(-facing_normals, validity_logits > 0).permute(0, 2, 3, 1)


@lru_cache(maxsize=1)
def load_network(checkpoint: str, revision: str, device: str, *, half: bool = False, compiled: bool = False) -> MoGe:
    """Return the network on `device`. `checkpoint` is a Hub repository, a directory or a `model.pt` file."""
    network = read_checkpoint(checkpoint, revision)
    if half:
        output_layers = [network.normal_head.last_layer, network.mask_head.last_layer]
        inference.convert_to_float16(network, float32_layers=output_layers)
    if compiled:
        from splatlabel.common.models.compilation import compile_modules  # imports Dynamo

        decoders = network.neck, network.normal_head, network.mask_head
        compile_modules([*network.encoder.backbone.blocks, *decoders], stage="normals")
    return network.to(device)


def read_checkpoint(checkpoint: str, revision: str) -> MoGe:
    """Return the network, on the CPU in float32."""
    file_names = registry.get_model(registry.NORMAL_MODELS, "moge").checkpoint_files
    (path,) = resolve_checkpoint_files(checkpoint, revision, file_names)
    try:
        contents = torch.load(path, map_location="cpu", weights_only=True)
        with torch.device("meta"):
            network = MoGe(contents["model_config"])
        network.load_state_dict({key: contents["model"][key].float() for key in network.state_dict()}, assign=True)
    except KeyError as error:
        raise make_checkpoint_error(checkpoint, f"not a MoGe-2 checkpoint with normals: it lacks {error}") from error
    except (OSError, EOFError, TypeError, ValueError, RuntimeError, pickle.UnpicklingError) as error:
        first_sentence = str(error).partition(".")[0]
        raise make_checkpoint_error(checkpoint, f"not a valid MoGe-2 checkpoint ({first_sentence})") from error
    return network.eval()
