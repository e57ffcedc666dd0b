"""Smooth functions of time, and the random streams of the optional effects."""

from typing import Literal

import numpy as np
from numpy.random import Generator

from splatlabel.common.array_types import Float64Array

_SINUSOID_COUNT = 4

type Effect = Literal["calibration", "drift", "desk", "person", "hand", "box", "gripper", "mirror"]


def create_effect_rng(seed: int, effect: Effect) -> Generator:
    """Return a generator for `effect` alone, so that enabling one effect changes neither the room nor another."""
    return np.random.default_rng([seed, *effect.encode()])


def compute_smoothstep(fraction: float) -> float:
    """Return 0 below a `fraction` of 0, 1 above 1, and a cubic with zero end slopes in between."""
    fraction = min(1.0, max(0.0, fraction))
    return fraction**2 * (3 - 2 * fraction)


class SmoothNoise:
    """Random sums of sinusoids in time, each channel with a standard deviation of 1."""

    def __init__(self, rng: Generator, channel_count: int, period_range_s: tuple[float, float]) -> None:
        shape = (channel_count, _SINUSOID_COUNT)
        self._angular_frequencies = 2 * np.pi / rng.uniform(*period_range_s, shape)
        self._phases = rng.uniform(0, 2 * np.pi, shape)

    def __call__(self, time_s: float) -> Float64Array:
        return np.asarray(np.sin(self._angular_frequencies * time_s + self._phases).sum(1) / 2**0.5)
