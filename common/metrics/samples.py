"""The definitions of the metrics, as per-pixel samples for `MetricMeans`. Depth is 0 where it is unknown."""

import numpy as np

from splatlabel.common.array_types import BoolArray, Float32Array
from splatlabel.common.image.ops import compute_pixel_dot, dilate_mask
from splatlabel.common.metrics.means import SamplesByMetric
from splatlabel.common.metrics.reference import DepthReference

_DELTA1_RATIO = 1.25
_WRONG_ERROR_MM = 30
_WRONG_RELATIVE_ERROR = 0.03
_BOUNDARY_DEPTH_RATIO = 1.05
_BOUNDARY_RADIUS_PX = 2
_NORMAL_THRESHOLDS_DEGREES = {"normal_within_11": 11.25, "normal_within_30": 30.0}


def compute_depth_samples(reference: DepthReference, depth_m: Float32Array, mask: BoolArray) -> SamplesByMetric:
    """Return the depth errors at the pixels of `mask`, where `reference` must have depth."""
    values_m = depth_m[mask]
    reference_m = reference.depth_m[mask]
    errors_mm = 1000 * abs(values_m - reference_m)
    samples = {
        "l1_mm": errors_mm,
        "rmse_mm": np.square(errors_mm),
        "absrel": errors_mm / reference_m / 1000,
        "delta1": np.maximum(values_m, reference_m) < _DELTA1_RATIO * np.minimum(values_m, reference_m),
    }
    if reference.edge_mask is None:
        return samples
    is_edge = reference.edge_mask[mask]
    return samples | {"surface_l1_mm": errors_mm[~is_edge], "edge_l1_mm": errors_mm[is_edge]}


def find_wrong_pixels(errors_mm: Float32Array, reference_mm: Float32Array) -> BoolArray:
    """Return where the absolute `errors_mm` exceed both 30 mm and 3% of `reference_mm`."""
    return (errors_mm > _WRONG_ERROR_MM) & (errors_mm > _WRONG_RELATIVE_ERROR * reference_mm)


def compute_wrong_samples(reference: DepthReference, depth_m: Float32Array, mask: BoolArray) -> SamplesByMetric:
    reference_mm = 1000 * reference.depth_m[mask]
    return {"wrong": find_wrong_pixels(abs(1000 * depth_m[mask] - reference_mm), reference_mm)}


def find_boundaries(depth: Float32Array) -> BoolArray:
    """Return the pixels whose depth differs by over 5% from that of the next pixel in their row or column."""
    boundary_mask = np.zeros(depth.shape, np.bool_)
    # Transposed views cover the columns.
    for image, mask in ((depth, boundary_mask), (depth.T, boundary_mask.T)):
        min_depth = np.minimum(image[:-1], image[1:])
        mask[:-1] |= (np.maximum(image[:-1], image[1:]) > _BOUNDARY_DEPTH_RATIO * min_depth) & (min_depth > 0)
    return boundary_mask


def compute_boundary_samples(
    reference_depth: Float32Array, depth: Float32Array, scored_mask: BoolArray
) -> SamplesByMetric:
    """Match the occlusion boundaries of two depth images within 2 pixels.

    A boundary near a pixel outside `scored_mask` is no sample, because its counterpart may be at that pixel.
    """
    reference_boundaries = find_boundaries(reference_depth)
    boundaries = find_boundaries(depth)
    is_matchable = ~dilate_mask(~scored_mask, _BOUNDARY_RADIUS_PX)
    return {
        "boundary_recall": dilate_mask(boundaries, _BOUNDARY_RADIUS_PX)[reference_boundaries & is_matchable],
        "boundary_precision": dilate_mask(reference_boundaries, _BOUNDARY_RADIUS_PX)[boundaries & is_matchable],
    }


def compute_angles_degrees(first_normals: Float32Array, second_normals: Float32Array) -> Float32Array:
    """Return the (H, W) angle between two (H, W, 3) vector images, and NaN where either vector is zero."""
    squared_lengths = compute_pixel_dot(first_normals, first_normals) * compute_pixel_dot(
        second_normals, second_normals
    )
    with np.errstate(invalid="ignore", divide="ignore"):
        cosines = compute_pixel_dot(first_normals, second_normals) / np.sqrt(squared_lengths)
    return np.asarray(np.arccos(cosines.clip(-1, 1)) * np.float32(180 / np.pi))


def compute_normal_samples(angles_degrees: Float32Array, mask: BoolArray) -> SamplesByMetric:
    """Return the normal errors at the pixels of `mask` where `angles_degrees` is not NaN."""
    angles_degrees = angles_degrees[mask & ~np.isnan(angles_degrees)]
    inliers = {metric: angles_degrees < threshold for metric, threshold in _NORMAL_THRESHOLDS_DEGREES.items()}
    return {"normal_degrees": angles_degrees, **inliers}
