"""One CUDA graph for each image size, captured again whenever its rasteriser needs a larger capacity."""

from collections.abc import Callable, Mapping
from functools import partial

import torch
from torch import Tensor

from splatlabel.common.kernels.cuda_graph import CapturedFunction
from splatlabel.common.splat.raster.static import StaticRasteriser

type ImageSize = tuple[int, int]
type RasterFunction = Callable[[StaticRasteriser, Mapping[str, Tensor]], tuple[Tensor, ...]]
_INITIAL_CAPACITY = 1 << 19
_CAPACITY_HEADROOM = 1.3


class RasterGraphCache:
    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._capacities: dict[ImageSize, int] = {}
        self._graphs: dict[ImageSize, dict[tuple[str, ...], CapturedFunction]] = {}

    def run_graph(self, function: RasterFunction, size: ImageSize, inputs: Mapping[str, Tensor]) -> tuple[Tensor, ...]:
        """Run the graph for this image `size` and these input names, capturing it from `function` if there is none."""
        graphs, input_names = self._graphs.setdefault(size, {}), tuple(inputs)
        if input_names not in graphs:
            rasteriser = StaticRasteriser(size, self._capacities.setdefault(size, _INITIAL_CAPACITY), self._device)
            graphs[input_names] = CapturedFunction(partial(function, rasteriser), self._device)
        return graphs[input_names](inputs)

    def reserve_capacity(self, size: ImageSize, pair_count: int) -> None:
        """Make later runs at this image `size` hold at least `pair_count` (Gaussian, tile) pairs."""
        if pair_count > self._capacities[size]:
            self._capacities[size] = round(_CAPACITY_HEADROOM * pair_count)
            self._graphs.pop(size, None)

    def release_graphs(self) -> None:
        """Call this before replacing a tensor that the graphs read or write. The capacities are kept."""
        self._graphs.clear()
