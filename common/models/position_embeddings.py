"""DINOv2's interpolation of position embeddings, which both PromptDA and MoGe-2 were trained with."""

import math
from collections.abc import Sequence

from torch import Tensor
from torch.nn import functional

_INTERPOLATE_OFFSET = 0.1  # in patches; it shifts every sample slightly, and transformers omits it


def interpolate_position_embeddings(embeddings: Tensor, grid_shape: Sequence[int]) -> Tensor:
    """Return (1, width, rows, columns) embeddings from the (N, width) `embeddings` of a square grid of patches."""
    training_side = math.isqrt(len(embeddings))
    training_grid = embeddings.T.reshape(1, -1, training_side, training_side)
    if tuple(grid_shape) == training_grid.shape[2:]:
        return training_grid
    scale_factors = [(side + _INTERPOLATE_OFFSET) / training_side for side in grid_shape]
    return functional.interpolate(training_grid, scale_factor=scale_factors, mode="bicubic")
