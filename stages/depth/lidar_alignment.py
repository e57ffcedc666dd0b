"""Conversion of a monocular prediction to metres, by robust fits to its frame's LiDAR."""

import cv2
import numpy as np
from scipy import ndimage

from splatlabel.common.array_types import BoolArray, Float32Array, Float64Array
from splatlabel.common.image.ops import apply_mask, compute_local_depth_range, get_image_size, replace_zeros_with_nan
from splatlabel.common.scan.lidar import Lidar

_MAX_SURFACE_RANGE = 0.1  # relative, within 3x3 LiDAR pixels; a larger range means mixed pixels
_MIN_SAMPLE_COUNT = 32
_MAX_SAMPLE_COUNT = 4096
_HYPOTHESIS_COUNT = 64
_IRLS_ITERATION_COUNT = 4
_CAUCHY_SCALE = 0.05  # relative; about the error of a monocular network after an affine fit
_MAX_EXTRAPOLATION = 2  # factor beyond the measured range; an affine fit of inverse depth diverges far from it
_GRID_CELL_COUNT = 32  # along the image's long side
_GRID_LOG_DEPTH_STEP = 0.05
_GRID_PRIOR_WEIGHT = 0.002  # in samples; where there are none, the correction decays to 0


def align_globally(prediction: Float32Array, lidar: Lidar) -> Float32Array:
    """Return (H, W) depth in metres from a `prediction` that is affine in either depth or inverse depth.

    In both images, 0 is invalid. The result is all 0 if too few pixels have a prediction and a measurement.
    """
    values = _resample_to_lidar(prediction, lidar)
    is_sample = _find_surface_samples(lidar) & np.isfinite(values)
    if is_sample.sum() < _MIN_SAMPLE_COUNT:
        return np.zeros_like(prediction)
    stride = 1 + int(is_sample.sum()) // _MAX_SAMPLE_COUNT
    samples = values[is_sample][::stride].astype(np.float64)
    reference_m = lidar.depth_m[is_sample][::stride].astype(np.float64)
    fits = {exponent: _fit_line(samples, reference_m**exponent) for exponent in (1, -1)}
    exponent = min(fits, key=lambda exponent: fits[exponent][0])
    scale, shift = fits[exponent][1]
    with np.errstate(divide="ignore"):
        depth_m = np.asarray((scale * prediction + shift) ** exponent, np.float32)
    measured_m = lidar.depth_m[lidar.measured_mask]
    is_in_range = (depth_m > measured_m.min() / _MAX_EXTRAPOLATION) & (depth_m < measured_m.max() * _MAX_EXTRAPOLATION)
    return apply_mask(depth_m, is_in_range & (prediction != 0))


def align_locally(depth_m: Float32Array, lidar: Lidar) -> Float32Array:
    """Return `depth_m` scaled by its smoothed ratio to the LiDAR, which removes a network's low-frequency error.

    The ratio is smoothed in a bilateral grid over position and log depth, so it does not spread across depth edges.
    """
    sampled_m = np.nan_to_num(_resample_to_lidar(depth_m, lidar))
    is_sample = _find_surface_samples(lidar) & _is_smooth(sampled_m)
    if is_sample.sum() < _MIN_SAMPLE_COUNT:
        return depth_m
    is_valid = depth_m > 0
    min_depth_m = float(depth_m[is_valid].min())
    sample_coordinates = _compute_grid_coordinates(sampled_m, is_sample, min_depth_m)
    pixel_coordinates = _compute_grid_coordinates(depth_m, is_valid, min_depth_m)
    grid_shape = tuple(np.maximum(pixel_coordinates.max(1), sample_coordinates.max(1)).astype(int) + 2)
    log_ratios = np.log(lidar.depth_m[is_sample] / sampled_m[is_sample])
    grid = np.zeros(grid_shape)
    for _ in range(_IRLS_ITERATION_COUNT):
        weights = _compute_cauchy_weights(log_ratios - _sample_grid(grid, sample_coordinates))
        total_weights = _splat_and_blur(weights, sample_coordinates, grid_shape) + _GRID_PRIOR_WEIGHT
        grid = _splat_and_blur(weights * log_ratios, sample_coordinates, grid_shape) / total_weights
    corrected_m = depth_m.copy()
    corrected_m[is_valid] *= np.exp(_sample_grid(grid, pixel_coordinates))
    return corrected_m


def _resample_to_lidar(image: Float32Array, lidar: Lidar) -> Float32Array:
    """Return the mean of `image` in each LiDAR pixel, or NaN where that includes an invalid pixel."""
    size = get_image_size(lidar.depth_m)
    return np.asarray(cv2.resize(replace_zeros_with_nan(image), size, interpolation=cv2.INTER_AREA), np.float32)


def _find_surface_samples(lidar: Lidar) -> BoolArray:
    return lidar.measured_mask & _is_smooth(lidar.depth_m)


def _is_smooth(depth_m: Float32Array) -> BoolArray:
    min_depth_m, max_depth_m = compute_local_depth_range(depth_m, 1)
    return (depth_m > 0) & (max_depth_m - min_depth_m < _MAX_SURFACE_RANGE * depth_m)


def _fit_line(samples: Float64Array, targets: Float64Array) -> tuple[float, Float64Array]:
    """Return the Cauchy loss and the (scale, shift) that map `samples` to `targets`, by RANSAC and then IRLS."""
    # Each row is divided by its target, so that the residuals are relative.
    design = np.c_[samples, np.ones_like(samples)] / targets[:, None]
    pair_indices = np.random.default_rng(0).integers(len(samples), size=(_HYPOTHESIS_COUNT, 2))
    hypotheses = np.linalg.pinv(design[pair_indices]).sum(-1)
    line = hypotheses[_compute_cauchy_loss(hypotheses @ design.T - 1).argmin()]
    for _ in range(_IRLS_ITERATION_COUNT):
        root_weights = np.sqrt(_compute_cauchy_weights(design @ line - 1))
        line = np.linalg.lstsq(design * root_weights[:, None], root_weights)[0]
    return float(_compute_cauchy_loss(design @ line - 1)), line


def _compute_cauchy_loss(residuals: Float64Array) -> Float64Array:
    return np.asarray(np.log1p((residuals / _CAUCHY_SCALE) ** 2).mean(-1))


def _compute_cauchy_weights(residuals: Float64Array) -> Float64Array:
    return 1 / (1 + (residuals / _CAUCHY_SCALE) ** 2)


def _compute_grid_coordinates(depth_m: Float32Array, mask: BoolArray, min_depth_m: float) -> Float64Array:
    """Return the (3, N) row, column and log depth, in grid cells, of the pixels in `mask`."""
    positions = (np.array(np.nonzero(mask)) + 0.5) * (_GRID_CELL_COUNT / max(mask.shape))
    return np.vstack([positions, np.log(depth_m[mask] / min_depth_m).clip(0) / _GRID_LOG_DEPTH_STEP])


def _splat_and_blur(values: Float64Array, coordinates: Float64Array, grid_shape: tuple[int, ...]) -> Float64Array:
    sums = np.zeros(grid_shape)
    np.add.at(sums, tuple(coordinates.round().astype(int)), values)
    return np.asarray(ndimage.gaussian_filter(sums, 1, mode="constant"))


def _sample_grid(grid: Float64Array, coordinates: Float64Array) -> Float64Array:
    return np.asarray(ndimage.map_coordinates(grid, coordinates, order=1, mode="nearest"))
