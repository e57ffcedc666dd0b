"""The CPU back end: the Numba kernels as one torch autograd function."""

from dataclasses import astuple
from typing import Any

import numba
import numpy as np
import torch
from torch import Tensor

from splatlabel.common.array_types import Float32Array
from splatlabel.common.geometry.camera import Pinhole
from splatlabel.common.kernels.simd import LANE_COUNT
from splatlabel.common.splat.raster import blending, projection
from splatlabel.common.splat.raster.tiles import bin_tiles


def _to_numpy(tensor: Tensor) -> Float32Array:
    return tensor.detach().float().contiguous().numpy()


class RasterContext:
    """The forward pass of one render, and the state that its backward pass needs."""

    def __init__(self, pinhole: Pinhole, *tensors: Tensor) -> None:
        means, quaternions, scales, opacities, self.features = map(_to_numpy, tensors)
        intrinsics = np.array(astuple(pinhole), np.float64)
        self.ellipses, self.boxes = projection.project_gaussians(means, quaternions, scales, opacities, intrinsics)
        self._projection_inputs = means, quaternions, scales, intrinsics
        self.tiles = bin_tiles(self.boxes, means[:, 2], pinhole.width, pinhole.height)
        self._channels = tuple(range(self.features.shape[1]))
        self.image = np.empty((len(self._channels), pinhole.height, pinhole.width), np.float32)
        blending.blend_tiles(
            self.tiles, self.ellipses, self.features, self.image, self._channels, numba.get_num_threads()
        )

    def backward(self, d_image: Float32Array) -> tuple[Tensor, ...]:
        """Return the gradients of the five input tensors from the (C, H, W) gradient `d_image`."""
        column_count = -(-(blending.MOMENT_COUNT + len(self._channels)) // LANE_COUNT) * LANE_COUNT
        slot_gradients = np.empty((len(self.tiles.pairs), column_count), np.float32)
        thread_count = numba.get_num_threads()
        blending.blend_tiles_backward(
            self.tiles, self.ellipses, self.features, self.image, d_image, slot_gradients, self._channels, thread_count
        )
        return self.compute_input_gradients(
            blending.compute_ellipse_gradients(self.tiles.slot_offsets, self.ellipses, slot_gradients)
        )

    def compute_input_gradients(self, gradients: Float32Array) -> tuple[Tensor, ...]:
        """Return the gradients of the five input tensors from the result of `compute_ellipse_gradients`."""
        d_geometry = projection.project_gaussians_backward(
            *self._projection_inputs, self.ellipses, self.boxes, gradients
        )
        d_features = gradients[:, blending.MOMENT_COUNT : blending.MOMENT_COUNT + len(self._channels)]
        return tuple(map(torch.from_numpy, (*d_geometry, gradients[:, projection.OPACITY], d_features)))


class _Rasterise(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, pinhole: Pinhole, *tensors: Tensor) -> Tensor:
        ctx.raster_context = RasterContext(pinhole, *tensors)
        image = torch.from_numpy(ctx.raster_context.image)
        ctx.save_for_backward(image)  # so that autograd detects in-place modification
        return image

    @staticmethod
    def backward(ctx: Any, *d_outputs: Tensor) -> tuple[Tensor | None, ...]:
        _ = ctx.saved_tensors  # raises if the image was modified
        return None, *ctx.raster_context.backward(_to_numpy(d_outputs[0]))


def rasterise(
    means: Tensor, quaternions: Tensor, scales: Tensor, opacities: Tensor, features: Tensor, pinhole: Pinhole
) -> Tensor:
    image: Tensor = _Rasterise.apply(pinhole, means, quaternions, scales, opacities, features)
    return image
