"""Choosing between CUDA and the CPU."""

import ctypes
import os
import re
from functools import cache

from splatlabel.common.errors import DeviceError, InputError

VISIBLE_GPUS_VARIABLE = "CUDA_VISIBLE_DEVICES"
DEVICE_TYPES = ("auto", "cpu", "cuda")


@cache
def choose_device(requested: str) -> str:
    """Return `cuda` or `cpu` for a `requested` device of `auto`, `cpu` or `cuda`. `cuda` never falls back."""
    if requested not in DEVICE_TYPES:
        raise InputError(
            f"device={requested!r} is not supported", f"give auto, cpu or cuda; {VISIBLE_GPUS_VARIABLE} selects the GPU"
        )
    if requested != "cpu" and _has_cuda():
        return "cuda"
    if requested == "cuda":
        raise DeviceError(
            "--device cuda: PyTorch sees no GPU",
            "check the driver, that PyTorch is a CUDA build and that a container was given the GPU, "
            "or use --device cpu",
        )
    return "cpu"


def get_gpu_ids(requested: str) -> list[str]:
    """Return each GPU of `requested` as a value of `VISIBLE_GPUS_VARIABLE`.

    `requested` is one of `DEVICE_TYPES`, which selects all GPUs or none, or a list such as `cuda:0,cuda:2`.
    """
    is_list = re.fullmatch(r"cuda:[0-9]+(,cuda:[0-9]+)*", requested)
    if not is_list and requested not in DEVICE_TYPES:
        raise InputError(
            f"device={requested!r} is not a device", "give auto, cpu, cuda, or GPUs such as cuda:1 or cuda:0,cuda:1"
        )
    if choose_device("cuda" if is_list else requested) == "cpu":
        return []
    import torch

    gpu_count = torch.cuda.device_count()
    indices = list(map(int, re.findall("[0-9]+", requested) or range(gpu_count)))
    if max(indices) >= gpu_count:
        raise InputError(f"--device {requested}: PyTorch sees {gpu_count} GPUs", "count from cuda:0")
    # Indices refer to the GPUs that this process was given, as by Slurm.
    visible_ids = os.environ.get(VISIBLE_GPUS_VARIABLE)
    return [visible_ids.split(",")[index] if visible_ids else str(index) for index in indices]


def _has_cuda() -> bool:
    try:
        ctypes.CDLL("libcuda.so.1")  # Without a driver, this avoids the seconds that importing torch takes.
        import torch
    except (OSError, ImportError):
        return False
    return torch.cuda.is_available()


def has_sticky_cuda_error(device: str) -> bool:
    """Return whether the CUDA context has a sticky error, which fails every later call in this process."""
    if device != "cuda":
        return False
    import torch

    try:
        torch.cuda.synchronize()
    except RuntimeError:
        return True
    return False
