"""A recursive filter that does not smooth across depth edges, after Gastal and Oliveira's domain transform (2011)."""

import numpy as np

from splatlabel.common.array_types import Float32Array
from splatlabel.common.kernels.jit import jit, to_float32

_EDGE_STEP = 0.02  # the relative difference between neighbours that halves the feedback


@jit(cache=True, nogil=True, fastmath=True)
def smooth_within_surfaces(images: Float32Array, depth: Float32Array, sigma: float) -> Float32Array:
    """Return the (C, H, W) `images` smoothed over `sigma` pixels. `depth` may also be inverse depth."""
    feedback = np.exp(-np.sqrt(2) / sigma)
    # Filtering down the columns vectorises, so the rows are filtered as the columns of the transpose.
    smoothed = images.copy()
    _filter_columns(smoothed, depth, feedback)
    smoothed = smoothed.transpose(0, 2, 1).copy()
    _filter_columns(smoothed, depth.T.copy(), feedback)
    return smoothed.transpose(0, 2, 1).copy()


@jit(forceinline=True, fastmath=True)
def _filter_columns(images: Float32Array, depth: Float32Array, feedback: float) -> None:
    height, width = depth.shape
    weights = np.empty_like(depth)
    for y in range(1, height):
        for x in range(width):
            step = (depth[y, x] - depth[y - 1, x]) / (to_float32(_EDGE_STEP) * depth[y, x] + to_float32(1e-6))
            weights[y, x] = to_float32(feedback) / (to_float32(1) + (step * step) * (step * step))
    for image in images:
        for y in range(1, height):
            for x in range(width):
                image[y, x] += weights[y, x] * (image[y - 1, x] - image[y, x])
        for y in range(height - 1, 0, -1):
            for x in range(width):
                image[y - 1, x] += weights[y, x] * (image[y, x] - image[y - 1, x])
