"""Batched inference that keeps the device busy: float16 weights, and batches that overlap with the host's work."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from splatlabel.common.errors import InputError

type BatchPredictor = Callable[..., tuple[Tensor, Tensor]]
"""Maps `(rot90_count, *image_batches)` to (pixels to store, raw network output) without a device synchronisation."""

_IMAGENET_MEAN = (0.485, 0.456, 0.406)
_IMAGENET_STD = (0.229, 0.224, 0.225)
# Both decoders hold 16,384 values per token, and CUDA's interpolation kernels index them with 31 bits.
_MAX_BATCH_TOKEN_COUNT = 128_000
# Matched by name, because these modules are slow to import.
_COMPILER_MODULES = ("torch._dynamo", "torch._inductor")


@dataclass(frozen=True, kw_only=True, eq=False)
class InferenceRequest[T]:
    """The network inputs of one frame."""

    tag: T
    """Returned with the frame's result."""
    images: tuple[NDArray[Any], ...]
    """Each of shape (H, W, ...), in the sensor's orientation."""
    rot90_count: int
    """The `k` for which `np.rot90(image, k)` is upright."""


def is_half_precision(device: str, precision: str) -> bool:
    return precision == "half" or (precision == "auto" and device != "cpu")


def compute_batch_size(device: str, batch_size: int, *, token_count: int) -> int:
    """Return `batch_size`, capped for frames of `token_count` tokens each; 1 on a CPU."""
    return 1 if device == "cpu" else min(batch_size, _MAX_BATCH_TOKEN_COUNT // token_count)


class _Float16Cast(nn.Module):
    def forward(self, values: Tensor) -> Tensor:
        return values.half()


def convert_to_float16(model: nn.Module, *, float32_layers: Sequence[nn.Module]) -> None:
    """Convert the linear and convolution weights of `model` to float16 and channels-last layout, in place.

    Layer norms, the residual stream and `float32_layers` stay in float32. Autocast would cast every weight on each
    call and interpolate in float32. bfloat16 would visibly quantise the depth.
    """
    for parent in list(model.modules()):
        for name, layer in list(parent.named_children()):
            if isinstance(layer, nn.LayerNorm):
                parent.add_module(name, nn.Sequential(layer, _Float16Cast()))
            elif isinstance(layer, nn.Linear):
                layer.half()
            elif isinstance(layer, nn.Conv2d | nn.ConvTranspose2d):
                layer.register_forward_pre_hook(_cast_input_to_weight_dtype)
                layer.weight.data = layer.weight.data.to(memory_format=torch.channels_last)
                if layer not in float32_layers:
                    layer.half()


def _cast_input_to_weight_dtype(layer: Any, inputs: tuple[Tensor]) -> Tensor:
    return inputs[0].to(layer.weight.dtype)


def normalise_image(image: Tensor) -> Tensor:
    """Return a (B, 3, H, W) RGB batch in [0, 1] normalised with ImageNet's mean and standard deviation."""
    mean, std = _get_imagenet_statistics(image.device)
    return image.sub(mean).div_(std)


@cache  # an upload from pageable memory blocks until the device's queue is empty
def _get_imagenet_statistics(device: torch.device) -> Tensor:
    return torch.tensor([_IMAGENET_MEAN, _IMAGENET_STD], device=device)[..., None, None]


def rotate_images(images: Tensor, rot90_count: int) -> Tensor:
    """Return `np.rot90(image, rot90_count)` for each image of a (B, H, W, ...) batch."""
    return (images.rot90(rot90_count, (1, 2)) if rot90_count else images).contiguous()


def run_batches[T](
    predict_batch: BatchPredictor,
    requests: Iterable[InferenceRequest[T]],
    *,
    stage: str,
    device: str,
    batch_size: int,
    pad_batches: bool = False,
) -> Iterator[tuple[T, NDArray[Any]]]:
    """Yield each request's (tag, pixels). The order can change, because batches are grouped by `rot90_count`.

    Each batch is enqueued on the device before the results of the previous one are yielded. `pad_batches` fills
    incomplete batches by repeating a frame, since a compiled network would compile again for each batch size.
    """
    previous_results: Iterable[tuple[T, NDArray[Any]]] = ()
    for batch in _group_into_batches(requests, batch_size):
        pending_results = _enqueue_batch(predict_batch, batch, stage, device, batch_size if pad_batches else len(batch))
        yield from previous_results
        previous_results = pending_results
    yield from previous_results


def _group_into_batches[T](
    requests: Iterable[InferenceRequest[T]], batch_size: int
) -> Iterator[list[InferenceRequest[T]]]:
    batches_by_rotation: defaultdict[int, list[InferenceRequest[T]]] = defaultdict(list)
    for request in requests:
        batches_by_rotation[request.rot90_count].append(request)
        if len(batches_by_rotation[request.rot90_count]) == batch_size:
            yield batches_by_rotation.pop(request.rot90_count)
    yield from batches_by_rotation.values()


def _enqueue_batch[T](
    predict_batch: BatchPredictor, batch: list[InferenceRequest[T]], stage: str, device: str, padded_size: int
) -> Iterator[tuple[T, NDArray[Any]]]:
    """Enqueue the upload, the forward pass and the download. Only the returned iterator blocks on them."""
    padded_batch = batch + batch[-1:] * (padded_size - len(batch))
    images_by_input = zip(*(request.images for request in padded_batch), strict=True)
    inputs = [_upload_images(images, device) for images in images_by_input]
    try:
        with torch.inference_mode():
            pixels, raw_output = predict_batch(batch[0].rot90_count, *inputs)
            pixels = pixels.to("cpu", non_blocking=True)
            is_finite = raw_output.isfinite().all().to("cpu", non_blocking=True)
    except RuntimeError as error:
        if not type(error).__module__.startswith(_COMPILER_MODULES):
            raise
        first_line = str(error).strip().partition("\n")[0]
        raise InputError(
            f"torch.compile failed ({first_line})", f"install a compiler, or set {stage}.compile=false"
        ) from error
    download_event = None
    if device != "cpu":
        download_event = torch.cuda.current_stream().record_event(torch.cuda.Event(blocking=True))

    def iterate_results() -> Iterator[tuple[T, NDArray[Any]]]:
        if download_event is not None:
            download_event.synchronize()
        if not is_finite:
            raise InputError(
                f"the {stage} network's output is not finite", f"check {stage}.model, or set {stage}.precision=full"
            )
        yield from zip((request.tag for request in batch), pixels.numpy()[: len(batch)], strict=True)

    return iterate_results()


def _upload_images(images: Sequence[NDArray[Any]], device: str) -> Tensor:
    """Stack `images` in pinned memory and start an asynchronous copy to `device`."""
    first_image = torch.from_numpy(images[0])
    staging_buffer = torch.empty(len(images), *first_image.shape, dtype=first_image.dtype, pin_memory=device != "cpu")
    np.stack(images, out=staging_buffer.numpy())
    return staging_buffer.to(device, non_blocking=True)
