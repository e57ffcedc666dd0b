"""Differentiable separable filters. On the CPU, PyTorch's convolutions are many times slower than OpenCV's."""

from typing import Any

import cv2
import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import conv2d

from splatlabel.common.array_types import Float32Array


def apply_separable_filter(images: Tensor, kernel_x: Float32Array, kernel_y: Float32Array) -> Tensor:
    """Correlate (C, H, W) `images` with two kernels of odd length, with zero padding."""
    if not images.is_cuda:
        return _SeparableFilter.apply(images, kernel_x, kernel_y)
    filtered_x = conv2d(images[:, None], images.new_tensor(kernel_x).view(1, 1, 1, -1), padding="same")
    return conv2d(filtered_x, images.new_tensor(kernel_y).view(1, 1, -1, 1), padding="same")[:, 0]


def _correlate_cpu(images: Tensor, kernel_x: Float32Array, kernel_y: Float32Array) -> Tensor:
    result = torch.empty(images.shape)
    for source, destination in zip(images.detach().contiguous().numpy(), result.numpy(), strict=True):
        cv2.sepFilter2D(source, -1, kernel_x, kernel_y, dst=destination, borderType=cv2.BORDER_CONSTANT)
    return result


class _SeparableFilter(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, images: Tensor, kernel_x: Float32Array, kernel_y: Float32Array) -> Tensor:
        ctx.flipped_kernels = np.flip(kernel_x).copy(), np.flip(kernel_y).copy()
        return _correlate_cpu(images, kernel_x, kernel_y)

    @staticmethod
    def backward(ctx: Any, *d_outputs: Tensor) -> tuple[Tensor | None, ...]:
        return _correlate_cpu(d_outputs[0], *ctx.flipped_kernels), None, None
