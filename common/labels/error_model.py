"""The expected relative depth error of a composed label: a weighted sum of non-negative features.

An edge that lies within a pixel of its true position counts as correct.
"""

from typing import NamedTuple

import cv2
import numpy as np

from splatlabel.common.array_types import BoolArray, Float32Array, UInt8Array
from splatlabel.common.image.edge_aware_filter import smooth_within_surfaces
from splatlabel.common.image.ops import apply_mask, dilate_image, erode_image, get_image_size
from splatlabel.common.labels.edge_refinement import EdgeRefinement, compute_edge_distances, get_length_scale
from splatlabel.common.scan.lidar import Lidar
from splatlabel.common.splat.confidence import decode_confidence, encode_confidence
from splatlabel.common.stereo.estimator import StereoEvidence

MIN_ERROR = 0.0005
# A larger value makes a feature no more informative.
_MAX_SPLAT_ERROR = np.float32(0.03)
_MAX_FEATURE = np.float32(0.1)
_LIDAR_NOISE = np.float32(0.015)
_PER_FRAME_ERROR = np.float32(0.005)
_LOW_CONFIDENCE_ERROR = np.float32(0.02)
# Lengths are in pixels, times `get_length_scale`.
_EDGE_WIDTH = 3
_INTERIOR_SIGMA = 4.0
_INTERIOR_WEIGHTS = (0.01 + np.square(np.minimum(np.arange(256) / 4, 1))).astype(np.float32)  # by distance from a step


class ErrorFeatures[T](NamedTuple):
    splat_error: T
    """The splat's own estimate, without its ridges along depth edges, where the label is the splat's."""
    per_frame: T
    """1 where the label is the per-frame depth."""
    interior_error: T
    """The error of the prior and of its correction by stereo, from the nearby interior of the pixel's surface."""
    changed: T
    """The fraction of nearby pixels that stereo moved to another surface."""
    mismatch: T
    """The squared fraction of source views that contradict the depth."""
    side_doubt: T
    """The squared probability that the pixel is on the wrong side of its edge."""
    edge_doubt: T
    """The mean of that probability nearby."""
    ramp: T
    """The relative distance to both the nearest and the farthest neighbour, which is large on a flying pixel."""
    disagreement: T
    """The relative difference from the per-frame depth, beyond the LiDAR's noise and a displacement of one pixel."""


FEATURE_WEIGHTS = ErrorFeatures(
    splat_error=0.33,
    per_frame=0.003,
    interior_error=0.45,
    changed=0.003,
    mismatch=0.011,
    side_doubt=0.005,
    edge_doubt=0.011,
    ramp=0.01,
    disagreement=0.07,
)
"""From `python -m benchmarks.accuracy.error_model`."""


def estimate_prior_error(splat_confidence: UInt8Array, is_per_frame: BoolArray, lidar: Lidar) -> Float32Array:
    """Return the relative error of the labels before stereo and edge refinement."""
    low_confidence = cv2.blur((lidar.high_confidence_depth_m == 0).astype(np.float32), (3, 3)) ** 4
    per_frame_error = cv2.resize(
        _PER_FRAME_ERROR + _LOW_CONFIDENCE_ERROR * low_confidence, get_image_size(is_per_frame)
    )
    splat_error = np.minimum(decode_confidence(splat_confidence), _MAX_SPLAT_ERROR)
    return np.asarray(cv2.copyTo(per_frame_error, is_per_frame.view(np.uint8), splat_error), np.float32)


def compute_features(
    depth_m: Float32Array,
    *,
    prior_error: Float32Array,
    is_per_frame: BoolArray,
    stereo: StereoEvidence,
    edges: EdgeRefinement,
    per_frame_depth_m: Float32Array,
) -> ErrorFeatures[Float32Array]:
    """Return the features of the labels `depth_m`. All images but those of `stereo` have its size."""
    size = get_image_size(depth_m)
    scale = get_length_scale(depth_m)
    edge_width = max(round(_EDGE_WIDTH * scale), 1)
    prior_weights, corrections, changed, mismatch = (np.asarray(cv2.resize(x, size), np.float32) for x in stereo)
    side_errors = np.zeros_like(depth_m)
    edge_indices = np.flatnonzero(edges.steps > 0)
    side_errors.put(edge_indices, 1 / (1 + np.exp(edges.logits.take(edge_indices))))
    inverse_depth = 1 / np.maximum(depth_m, np.float32(1e-3))
    ramp_m = np.minimum(dilate_image(depth_m, 1) - depth_m, depth_m - erode_image(depth_m, 1))
    difference = erode_image(cv2.absdiff(depth_m, per_frame_depth_m) * inverse_depth, 1)
    return ErrorFeatures(
        splat_error=apply_mask(dilate_image(erode_image(prior_error, edge_width), edge_width), ~is_per_frame),
        per_frame=is_per_frame.astype(np.float32),
        interior_error=_extend_from_interior(
            prior_error * prior_weights + corrections, depth_m, edges.steps == 0, scale
        ),
        changed=changed,
        mismatch=np.square(mismatch),
        side_doubt=np.square(side_errors),
        edge_doubt=np.asarray(cv2.blur(side_errors, (2 * edge_width - 1,) * 2), np.float32),
        ramp=np.minimum(ramp_m * inverse_depth, _MAX_FEATURE),
        disagreement=apply_mask(difference.clip(_LIDAR_NOISE, _MAX_FEATURE) - _LIDAR_NOISE, per_frame_depth_m > 0),
    )


def estimate_confidence(features: ErrorFeatures[Float32Array]) -> UInt8Array:
    error = np.full_like(features.per_frame, MIN_ERROR)
    for feature, weight in zip(features, FEATURE_WEIGHTS, strict=True):
        cv2.scaleAdd(feature, weight, error, error)
    return encode_confidence(error)


def _extend_from_interior(
    error: Float32Array, depth_m: Float32Array, is_interior: BoolArray, scale: float
) -> Float32Array:
    """Return the local mean of `error` on each surface. Edge pixels count little, as theirs includes the step."""
    weights = np.asarray(cv2.LUT(compute_edge_distances(is_interior, scale), _INTERIOR_WEIGHTS), np.float32)
    sums = smooth_within_surfaces(np.stack([weights * error, weights]), depth_m, _INTERIOR_SIGMA * scale)
    return np.asarray(sums[0] / sums[1])
