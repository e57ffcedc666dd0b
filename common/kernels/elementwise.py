"""Elementwise arithmetic that is written once, and runs on torch tensors or on scalars inside Numba kernels."""

import math
from collections.abc import Callable
from typing import Any, cast

import numpy as np
from numba.extending import overload, register_jitable

from splatlabel.common.kernels.jit import record_source_digest

TensorOrScalar = Any
"""A tensor, or a scalar inside a kernel."""


def elementwise[F: Callable[..., Any]](function: F) -> F:
    """Make `function` callable from kernels. It may use operators, this module and other `elementwise` functions."""
    record_source_digest(function)
    return cast(F, register_jitable(forceinline=True, error_model="numpy", _nrt=False)(function))


def clamp_min(value: TensorOrScalar, limit: float) -> TensorOrScalar:
    return value.clamp_min(limit)


def where(condition: TensorOrScalar, then: TensorOrScalar, otherwise: TensorOrScalar) -> TensorOrScalar:
    return then.where(condition, otherwise)


def sqrt(value: TensorOrScalar) -> TensorOrScalar:
    return value.sqrt()


def clamp_max(value: TensorOrScalar, limit: float) -> TensorOrScalar:
    return value.clamp_max(limit)


def _register_scalar_overload(function: Callable[..., Any], implementation: Callable[..., Any]) -> None:
    record_source_digest(function)
    overload(function, inline="never", strict=False, jit_options={"forceinline": True})(lambda *_: implementation)


_register_scalar_overload(clamp_min, lambda value, limit: max(value, np.float32(limit)))
_register_scalar_overload(where, lambda condition, then, otherwise: then if condition else otherwise)
_register_scalar_overload(sqrt, lambda value: math.sqrt(value))
_register_scalar_overload(clamp_max, lambda value, limit: min(value, np.float32(limit)))
