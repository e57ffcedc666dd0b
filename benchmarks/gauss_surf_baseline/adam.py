"""Functional Adam, on a tensor that stacks the parameters and their two moments."""

import torch
from torch import Tensor
from torch.optim.adam import adam

BETA1, BETA2 = 0.9, 0.999
EPSILON = 1e-15
VALUES, FIRST_MOMENT, SECOND_MOMENT = range(3)
"""Indices along the axis that stacks an optimiser state."""


def apply_adam_step(state: Tensor, gradient: Tensor, *, learning_rate: float, step: int) -> None:
    """Update `state`, shape (3, ...), in place. Each of its three slices must be contiguous."""
    values, first_moment, second_moment = state
    options = {"beta1": BETA1, "beta2": BETA2, "eps": EPSILON, "weight_decay": 0.0, "amsgrad": False, "maximize": False}
    step_count = torch.full((), float(step), device=state.device)
    adam(
        [values], [gradient], [first_moment], [second_moment], [], [step_count], fused=True, lr=learning_rate, **options
    )
