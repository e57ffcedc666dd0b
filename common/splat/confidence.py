"""Label confidence: the estimated relative depth error, on a logarithmic 8-bit scale."""

import cv2
import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from splatlabel.common.array_types import Float32Array, UInt8Array
from splatlabel.common.kernels.elementwise import TensorOrScalar, clamp_min, elementwise, sqrt

_MIN_RELATIVE_ERROR = 0.0005
_LEVELS_PER_DOUBLING = 32
_ERROR_BY_LEVEL = (_MIN_RELATIVE_ERROR * 2 ** ((255 - np.arange(256)) / _LEVELS_PER_DOUBLING)).astype(np.float32)
_QUANTISED_LEVELS = np.r_[0, np.arange(1, 256) // 8 * 8 + 4].astype(np.uint8)
_SINGLE_VIEW_ERROR = 0.004
_VIEW_COUNT_EPSILON = 0.05
_NORMAL_DISPERSION_WEIGHT = 0.008
_TRANSMITTANCE_WEIGHT = 0.05


def decode_confidence(confidence: UInt8Array) -> Float32Array:
    """Return the relative error that each level of `confidence` stands for."""
    return np.asarray(cv2.LUT(confidence, _ERROR_BY_LEVEL), np.float32)


def encode_confidence(relative_error: Float32Array) -> UInt8Array:
    """Return the confidence, from 1 to 255, of a positive `relative_error`."""
    return _compute_levels(torch.from_numpy(relative_error).clone()).byte().numpy()


def quantise_confidence(confidence: UInt8Array) -> UInt8Array:
    """Return the middle of each group of 8 levels, which is within 9% of the error and makes a PNG 60% smaller."""
    return np.asarray(cv2.LUT(confidence, _QUANTISED_LEVELS), np.uint8)


def compute_uncertainty(view_count: Tensor) -> Tensor:
    """Return each Gaussian's relative depth error, shape (N,), from its weighted `view_count`."""
    return _SINGLE_VIEW_ERROR * (view_count + _VIEW_COUNT_EPSILON).rsqrt()


@elementwise
def estimate_relative_error(
    uncertainty: TensorOrScalar, normal_length: TensorOrScalar, alpha: TensorOrScalar
) -> TensorOrScalar:
    """Return a pixel's relative depth error. The mean normal's `normal_length` falls as the normals disperse."""
    dispersion = sqrt(clamp_min(1 - normal_length, 0))
    transmittance = 1 - alpha
    return (
        _MIN_RELATIVE_ERROR
        + uncertainty
        + _NORMAL_DISPERSION_WEIGHT * dispersion
        + _TRANSMITTANCE_WEIGHT * transmittance * transmittance
    )


def compute_confidence(depth_m: Tensor, error: Tensor) -> Tensor:
    """Return (H, W) uint8 confidence: 1 to 255 where `depth_m` is positive, and 0 elsewhere.

    `error` comes from `estimate_relative_error`, and is overwritten.
    """
    inverse_depth = functional.pad(depth_m.reciprocal().nan_to_num_(posinf=0)[None], (1, 1, 1, 1), "replicate")[0]
    vertical_sums = (inverse_depth[:-2] + inverse_depth[2:]).add_(inverse_depth[1:-1])
    window_sums = (vertical_sums[:, :-2] + vertical_sums[:, 2:]).add_(vertical_sums[:, 1:-1])
    # The Laplacian of inverse depth: 0 on a plane, and a fraction of the step next to a depth edge.
    error += window_sums.mul_(depth_m).div_(9).sub_(1).abs_()
    return _compute_levels(error).mul_(depth_m.sign()).byte()


def _compute_levels(error: Tensor) -> Tensor:
    """Overwrite `error` with its confidence plus 0.5, which truncation then rounds."""
    return error.div_(_MIN_RELATIVE_ERROR).log2_().mul_(-_LEVELS_PER_DOUBLING).add_(255.5).clamp_(1, 255)
