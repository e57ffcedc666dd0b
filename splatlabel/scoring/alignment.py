"""Per-frame alignment of relative depth to the reference."""

from typing import Literal

import numpy as np

from splatlabel.common.array_types import Float32Array, Float64Array

Alignment = Literal["none", "scale", "scale_shift", "disparity"]

_MAX_DEPTH_RATIO = 2
"""Aligned inverse depth is clamped at this multiple of the reference's maximum depth, because it diverges near 0."""


def align_depth(values: Float32Array, reference_m: Float32Array, alignment: Alignment) -> Float32Array:
    """Return (H, W) `values` as depth in metres. It is 0 where they are 0, or where the result is not positive."""
    is_valid = values > 0 if alignment in ("none", "scale") else values != 0
    fit_mask = is_valid & (reference_m > 0)
    if alignment == "none" or not fit_mask.any():
        return values.clip(0)
    sources = values[fit_mask].astype(np.float64)
    targets_m = reference_m[fit_mask].astype(np.float64)
    if alignment == "scale":
        depth_m = values * float(np.median(targets_m / sources))
    elif alignment == "scale_shift":
        scale, shift = _fit_affine(sources, targets_m)
        depth_m = scale * values + shift
    else:
        scale, shift = _fit_affine(sources, 1 / targets_m)
        depth_m = 1 / (scale * values + shift).clip(1 / (_MAX_DEPTH_RATIO * float(targets_m.max())))
    return np.asarray(depth_m.clip(0) * is_valid, np.float32)


def _fit_affine(sources: Float64Array, targets: Float64Array) -> tuple[float, float]:
    """Return the least-squares scale and shift. The scale is not negative, so inverted depth does not score well."""
    variance = float(sources.var())
    scale = max(0.0, float(((sources - sources.mean()) * targets).mean()) / variance) if variance else 0.0
    return scale, float(targets.mean() - scale * sources.mean())
