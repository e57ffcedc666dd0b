"""The metrics of one frame's prediction."""

from dataclasses import dataclass

import numpy as np

from splatlabel.common.array_types import BoolArray, Float32Array
from splatlabel.common.image.laser_normals import compute_edge_mask
from splatlabel.common.image.ops import compute_normals_from_depth, compute_pixel_dot, fill_holes
from splatlabel.common.metrics import samples
from splatlabel.common.metrics.means import MetricMeans
from splatlabel.common.metrics.reference import DepthReference
from splatlabel.scoring.alignment import Alignment, align_depth
from splatlabel.scoring.prediction import ScanFrame, upsample_depth

_MAX_ANGLE_DEGREES = 180
_RATIO_SAMPLES = np.s_[::4, ::4]


@dataclass(frozen=True, kw_only=True, eq=False)
class FrameImages:
    """A frame, its reference and its prediction, all of one size."""

    frame: ScanFrame
    reference: DepthReference
    depth_m: Float32Array | None
    normals: Float32Array | None


@dataclass(frozen=True, kw_only=True, eq=False)
class FrameScores:
    images: FrameImages
    """With the aligned depth, and with normals from that depth if none were predicted."""
    means: MetricMeans
    lidar_means: MetricMeans
    """Those of the bilinearly upsampled LiDAR, on the same pixels."""
    depth_ratio: float | None
    """The median ratio of the aligned depth to the reference."""


def build_reference(frame: ScanFrame, min_confidence: int, *, exclude_moving: bool) -> DepthReference:
    """Return the labels of `frame` as the dataset delivers them. Their edges are found before masking."""
    labels = (frame.exclude_moving() if exclude_moving else frame).trusted(min_confidence)
    return DepthReference(labels.depth_m, frame.camera.pinhole, compute_edge_mask(frame.depth_m), labels.normals)


def score_frame(images: FrameImages, alignment: Alignment, *, allow_missing: bool) -> FrameScores:
    """Score a frame. A missing pixel counts as a depth of 0 and an angle of 180 degrees, unless `allow_missing`."""
    reference = images.reference
    depth_m = None if images.depth_m is None else align_depth(images.depth_m, reference.depth_m, alignment)
    normals = _get_normals(reference, depth_m, images.normals)
    has_normal = compute_pixel_dot(normals, normals) > 0
    is_predicted = has_normal if depth_m is None else depth_m > 0
    if images.normals is not None:
        is_predicted = is_predicted & has_normal
    reference_mask = reference.depth_m > 0
    scored_mask = reference_mask & is_predicted if allow_missing else reference_mask
    # Normals from depth are also unknown next to a hole, which is not penalised.
    lacks_normal = ~is_predicted if images.normals is None else ~has_normal
    means = _compute_means(reference, depth_m, normals, lacks_normal, scored_mask)
    means.add_samples({"coverage": is_predicted[reference_mask]})
    return FrameScores(
        images=FrameImages(frame=images.frame, reference=reference, depth_m=depth_m, normals=normals),
        means=means,
        lidar_means=_score_lidar(images.frame, reference, scored_mask),
        depth_ratio=None if depth_m is None else _compute_median_ratio(depth_m, reference.depth_m),
    )


def _get_normals(reference: DepthReference, depth_m: Float32Array | None, normals: Float32Array | None) -> Float32Array:
    if normals is not None:
        return normals
    assert depth_m is not None
    return compute_normals_from_depth(depth_m, reference.pinhole.compute_rays())


def _compute_means(
    reference: DepthReference,
    depth_m: Float32Array | None,
    normals: Float32Array,
    lacks_normal: BoolArray,
    scored_mask: BoolArray,
) -> MetricMeans:
    means = MetricMeans()
    if depth_m is not None:
        means.add_samples(samples.compute_depth_samples(reference, depth_m, scored_mask))
        means.add_samples(samples.compute_wrong_samples(reference, depth_m, scored_mask))
        means.add_samples(samples.compute_boundary_samples(reference.depth_m, depth_m, scored_mask))
    assert reference.normals is not None
    angles_degrees = samples.compute_angles_degrees(normals, reference.normals)
    angles_degrees[lacks_normal & (compute_pixel_dot(reference.normals, reference.normals) > 0)] = _MAX_ANGLE_DEGREES
    means.add_samples(samples.compute_normal_samples(angles_degrees, scored_mask))
    return means


def _score_lidar(frame: ScanFrame, reference: DepthReference, scored_mask: BoolArray) -> MetricMeans:
    if frame.lidar is None:
        return MetricMeans()
    depth_m = upsample_depth(fill_holes(frame.lidar.depth_m), reference.pinhole.size)
    return _compute_means(reference, depth_m, _get_normals(reference, depth_m, None), depth_m == 0, scored_mask)


def _compute_median_ratio(depth_m: Float32Array, reference_m: Float32Array) -> float | None:
    sampled_m = depth_m[_RATIO_SAMPLES]
    sampled_reference_m = reference_m[_RATIO_SAMPLES]
    mask = (sampled_m > 0) & (sampled_reference_m > 0)
    return float(np.median(sampled_m[mask] / sampled_reference_m[mask])) if mask.any() else None
