"""Sparse Adam: a step updates only the visible rows, and the others keep their values and moments."""

import torch
from torch import Tensor

from splatlabel.common.kernels.elementwise import TensorOrScalar, elementwise, sqrt

BETA1 = 0.9
BETA2 = 0.99
EPSILON = 1e-12


@elementwise
def compute_bias_correction(step_counts: TensorOrScalar) -> TensorOrScalar:
    return sqrt(1 - BETA2**step_counts) / (1 - BETA1**step_counts)


class SparseAdam:
    def __init__(self, parameters: Tensor) -> None:
        self.state = [
            torch.zeros_like(parameters),
            torch.zeros_like(parameters),
            parameters.new_zeros(len(parameters), 1),
        ]
        """The first moments, the second moments, and each row's step count."""


def compute_adam_update(state: list[Tensor], gradient: Tensor) -> tuple[Tensor, list[Tensor]]:
    """Return the update to subtract at a learning rate of 1, and the next value of these rows of `SparseAdam.state`."""
    first_moment, second_moment, step_counts = state
    first_moment = first_moment.lerp(gradient, 1 - BETA1)
    second_moment = second_moment.lerp(gradient.square(), 1 - BETA2)
    step_counts = step_counts + 1
    update = first_moment / (second_moment.sqrt() + EPSILON) * compute_bias_correction(step_counts)
    return update, [first_moment, second_moment, step_counts]
