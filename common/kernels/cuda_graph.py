"""Capture of a function as a CUDA graph, and transfers that do not stall the stream that replays it."""

import os
from collections.abc import Callable, Mapping
from functools import cache

import torch
from torch import Tensor

type GraphFunction = Callable[[Mapping[str, Tensor]], tuple[Tensor, ...]]
"""A function of named tensors, with static shapes and no host synchronisation."""
GRAPHS_VARIABLE = "SPLATLABEL_CUDA_GRAPHS"


def should_use_graphs(device: torch.device) -> bool:
    """Return whether `fit` and `render` take the CUDA graph path. It is opt-in: set the variable to 1."""
    return device.type == "cuda" and os.environ.get(GRAPHS_VARIABLE, "0") == "1"


class CapturedFunction:
    """Runs `function` and captures it at the first call, and replays the graph at each later call.

    Each call overwrites the outputs of the previous one.
    """

    def __init__(self, function: GraphFunction, device: torch.device) -> None:
        self._function = function
        self._device = device
        self._graph: torch.cuda.CUDAGraph | None = None
        self._inputs: dict[str, Tensor] = {}
        self._outputs: tuple[Tensor, ...] = ()

    def __call__(self, inputs: Mapping[str, Tensor]) -> tuple[Tensor, ...]:
        """`inputs` may be on the host. Their names, shapes and dtypes must be those of the first call."""
        if self._graph is None:
            self._inputs = {name: tensor.to(self._device, copy=True) for name, tensor in inputs.items()}
            outputs = self._function(self._inputs)  # compiles and autotunes, which a capture does not allow
            self._capture_graph()
            return outputs
        sources = [tensor if tensor.is_cuda else tensor.pin_memory() for tensor in inputs.values()]
        torch._foreach_copy_([self._inputs[name] for name in inputs], sources, non_blocking=True)
        self._graph.replay()
        return self._outputs

    def _capture_graph(self) -> None:
        graph = torch.cuda.CUDAGraph()
        # `thread_local` lets the loader's threads allocate and upload during the capture.
        with torch.cuda.graph(graph, stream=_get_capture_stream(self._device), capture_error_mode="thread_local"):
            self._outputs = self._function(self._inputs)
        self._graph = graph


def upload_tensor(tensor: Tensor, device: torch.device) -> Tensor:
    """Copy `tensor` to `device` from a loader thread, without waiting for the work queued on the current stream."""
    if not should_use_graphs(device):
        return tensor.to(device)
    with torch.cuda.stream(_get_upload_stream(device)):
        uploaded = tensor.pin_memory().to(device)
    uploaded.record_stream(torch.cuda.current_stream(device))
    return uploaded


@cache
def _get_upload_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


@cache
def _get_capture_stream(device: torch.device) -> torch.cuda.Stream:
    """Each priority has its own pool of streams, so this is never the upload stream."""
    return torch.cuda.Stream(device, priority=-1)
