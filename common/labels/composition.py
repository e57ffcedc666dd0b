"""Compose a wide frame's labels: the splat where the frame's own measurements agree with it, and those elsewhere."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import cv2
import numpy as np

from splatlabel.common.array_types import BoolArray, Float32Array, UInt8Array
from splatlabel.common.geometry.camera import Pinhole
from splatlabel.common.image.border_mask import BorderMask
from splatlabel.common.image.ops import (
    apply_mask,
    compute_normals_from_depth,
    compute_pixel_dot,
    compute_relative_laplacian,
    dilate_mask,
    get_image_size,
    open_mask,
)
from splatlabel.common.image.resize import resize_nearest
from splatlabel.common.labels import error_model
from splatlabel.common.labels.contradictions import find_bridged_pixels, find_contradictions
from splatlabel.common.labels.edge_refinement import EdgeRefinement, refine_edges
from splatlabel.common.labels.user_masks import find_measured_objects
from splatlabel.common.scan.lidar import (
    BLUR_RADIUS,
    MAX_OUTLIER_TOLERANCES,
    MAX_SURFACE_LAPLACIAN,
    Lidar,
    compute_tolerance_m,
)
from splatlabel.common.scan.pixel_classes import PixelClass, compute_motion_margin, compute_specular_mask
from splatlabel.common.splat.label_renderer import RenderedLabels
from splatlabel.common.stereo.estimator import StereoDepth
from splatlabel.common.stereo.reference import DepthPrior

_MAX_SPECULAR_CONFIDENCE = np.uint8(96)
_MIN_HOLE_RADIUS = 3  # in LiDAR pixels; the lines along depth edges are narrower
_NORMAL_WINDOW = (5, 5)  # in LiDAR pixels


@dataclass(frozen=True, kw_only=True, eq=False)
class FrameMeasurements:
    """What one frame measured. All images but `lidar` have the labels' size."""

    pinhole: Pinhole
    lidar: Lidar
    depth_m: Float32Array
    """The per-frame depth."""
    rgb: UInt8Array | None
    classes: UInt8Array | None = None
    """Each pixel's `PixelClass`, or None if all are static."""
    normals: Float32Array | None = None
    """A network's normals. Without them, they are computed from `depth_m`."""
    refine_by_stereo: Callable[[DepthPrior], StereoDepth] | None = None


@dataclass(frozen=True, kw_only=True, eq=False)
class FrameLabels:
    labels: RenderedLabels
    motion_mask: BoolArray
    per_frame_mask: BoolArray | None = None
    """Where the label is the frame's own measurement, and not the splat's."""

    def mask_border(self, border: BorderMask) -> "FrameLabels":
        return replace(self, labels=self.labels.mask_border(border), motion_mask=border.zero_border(self.motion_mask))


def compose_labels(splat: RenderedLabels, frame: FrameMeasurements) -> FrameLabels:
    classes = np.zeros(splat.depth_m.shape, np.uint8) if frame.classes is None else frame.classes
    is_moving = _find_moving_pixels(splat.depth_m, frame.depth_m, classes)
    is_user_masked = classes == PixelClass.USER_MASKED.value
    is_per_frame = is_moving | is_user_masked | _find_replaced_pixels(splat, frame, classes)
    is_occluded = _find_occluded_pixels(classes) | _find_occluders_in_holes(splat, frame, classes)
    is_occluded = (is_occluded & ~is_moving) | _find_unmeasured_objects(splat.depth_m, frame, is_user_masked)
    depth_m = apply_mask(np.where(is_per_frame, frame.depth_m, splat.depth_m), ~is_occluded)
    has_label = depth_m > 0
    prior_error = error_model.estimate_prior_error(splat.confidence, is_per_frame, frame.lidar)
    stereo = _run_stereo(frame, depth_m, prior_error, is_moving | is_user_masked, classes)
    depth_m = stereo.depth_m
    normals = apply_mask(splat.normals, has_label)
    _replace_normals(normals, frame, depth_m, (is_per_frame | stereo.changed_mask) & has_label)
    edges = EdgeRefinement.create_identity(depth_m.shape) if frame.rgb is None else refine_edges(depth_m, frame.rgb)
    for image in (depth_m, normals, is_per_frame, is_moving):
        edges.apply(image)
    features = error_model.compute_features(
        depth_m,
        prior_error=prior_error,
        is_per_frame=is_per_frame,
        stereo=stereo.evidence,
        edges=edges,
        per_frame_depth_m=frame.depth_m,
    )
    confidence = apply_mask(error_model.estimate_confidence(features), has_label)
    confidence = _limit_specular_confidence(confidence, classes)
    return FrameLabels(
        labels=RenderedLabels(depth_m, normals, confidence, splat.rgb),
        motion_mask=is_moving | is_occluded | is_user_masked,
        per_frame_mask=is_per_frame,
    )


def mask_unmeasured_motion(splat: RenderedLabels, classes: UInt8Array | None) -> FrameLabels:
    """Return the labels of a frame without LiDAR, whose moving pixels cannot be labelled."""
    if classes is None:
        return FrameLabels(labels=splat, motion_mask=np.zeros(splat.depth_m.shape, np.bool_))
    is_occluded = _find_occluded_pixels(classes)
    labels = replace(splat, confidence=_limit_specular_confidence(splat.confidence, classes))
    return FrameLabels(labels=labels.mask_pixels(is_occluded), motion_mask=is_occluded)


def _run_stereo(
    frame: FrameMeasurements, depth_m: Float32Array, error: Float32Array, is_moving: BoolArray, classes: UInt8Array
) -> StereoDepth:
    if frame.rgb is None or frame.refine_by_stereo is None:
        return StereoDepth.from_prior(depth_m)
    prior = DepthPrior(
        rgb=frame.rgb,
        depth_m=depth_m,
        relative_error=error,
        lidar=frame.lidar,
        moving_mask=is_moving,
        fixed_mask=compute_specular_mask(classes),
    )
    return frame.refine_by_stereo(prior)


def _limit_specular_confidence(confidence: UInt8Array, classes: UInt8Array) -> UInt8Array:
    """Keep mirrors and screens below the default mask's threshold: no sensor measured them."""
    return np.where(compute_specular_mask(classes), np.minimum(confidence, _MAX_SPECULAR_CONFIDENCE), confidence)


def _find_moving_pixels(splat_depth_m: Float32Array, depth_m: Float32Array, classes: UInt8Array) -> BoolArray:
    """Return the detected mask, with the outline at which the per-frame `depth_m` is in front of the splat."""
    is_detected = classes == PixelClass.MOVING.value
    if not is_detected.any():
        return np.asarray(is_detected)
    margin = compute_motion_margin(classes)
    is_interior = ~dilate_mask(~is_detected, margin // 3)
    gap_m = splat_depth_m - depth_m
    tolerance_m = compute_tolerance_m(depth_m)
    is_in_front = dilate_mask(is_detected, margin) & (depth_m > 0) & (gap_m > tolerance_m)
    return np.asarray(is_interior | is_in_front | (is_detected & (abs(gap_m) > tolerance_m / 4)))


def _find_occluded_pixels(classes: UInt8Array) -> BoolArray:
    return dilate_mask(classes == PixelClass.UNMEASURED.value, compute_motion_margin(classes) // 3)


def _find_occluders_in_holes(splat: RenderedLabels, frame: FrameMeasurements, classes: UInt8Array) -> BoolArray:
    """Return the regions without any LiDAR depth in which the photograph does not show the splat."""
    is_hole = resize_nearest(open_mask(frame.lidar.depth_m == 0, _MIN_HOLE_RADIUS), get_image_size(classes))
    if frame.rgb is None or not is_hole.any():
        return np.zeros_like(is_hole)
    return is_hole & splat.find_colour_outliers(frame.rgb) & ~compute_specular_mask(classes)


def _find_unmeasured_objects(splat_depth_m: Float32Array, frame: FrameMeasurements, user_mask: BoolArray) -> BoolArray:
    """Return the pixels of `user_mask` at which the LiDAR may have measured the background."""
    if not user_mask.any():
        return user_mask
    is_in_front = splat_depth_m - frame.depth_m > compute_tolerance_m(frame.depth_m)
    return user_mask & ~is_in_front & ~find_measured_objects(user_mask, frame.lidar)


def _find_replaced_pixels(splat: RenderedLabels, frame: FrameMeasurements, classes: UInt8Array) -> BoolArray:
    """Return the static pixels at which the LiDAR is valid, and the splat contradicts it or has no surface."""
    splat_depth_m = splat.depth_m
    is_replaced = find_contradictions(splat_depth_m, frame.lidar)
    if frame.rgb is not None and is_replaced.any():
        is_replaced &= ~find_bridged_pixels(splat, frame.lidar, frame.rgb)
    indices = np.flatnonzero(is_replaced)
    depths_m = frame.depth_m.take(indices)
    differences = abs(splat_depth_m.take(indices) - depths_m) / compute_tolerance_m(depths_m)
    is_outlier = classes.take(indices) == PixelClass.LIDAR_OUTLIER.value
    is_replaced.put(indices, differences > np.where(is_outlier, MAX_OUTLIER_TOLERANCES, 1))
    is_measured = resize_nearest(dilate_mask(frame.lidar.measured_mask, BLUR_RADIUS), get_image_size(splat_depth_m))
    is_replaced |= (splat_depth_m == 0) & is_measured
    return np.asarray(is_replaced & (classes != PixelClass.SPECULAR.value))


def _replace_normals(normals: Float32Array, frame: FrameMeasurements, depth_m: Float32Array, mask: BoolArray) -> None:
    """Overwrite `normals` in `mask` with the network's, or else with those of `depth_m`."""
    indices = np.flatnonzero(mask)
    if len(indices) == 0:
        return
    own_normals = (
        cv2.resize(_estimate_coarse_normals(frame, depth_m, mask), get_image_size(mask)).reshape(-1, 3).take(indices, 0)
    )
    if frame.normals is not None:
        network_normals = frame.normals.reshape(-1, 3).take(indices, 0)
        own_normals = np.where(network_normals.any(1, keepdims=True), network_normals, own_normals)
    normals.reshape(-1, 3)[indices] = own_normals / np.linalg.norm(own_normals, axis=1, keepdims=True)


def _estimate_coarse_normals(frame: FrameMeasurements, depth_m: Float32Array, mask: BoolArray) -> Float32Array:
    """Return smoothed, unnormalised normals at the LiDAR's size, extended from the smooth pixels, mostly of `mask`."""
    size = get_image_size(frame.lidar.depth_m)
    depth_m = resize_nearest(depth_m, size)
    rays = frame.pinhole.scale_to_size(*size).compute_rays()
    normals = compute_normals_from_depth(depth_m, rays)
    is_smooth = compute_relative_laplacian(depth_m) < MAX_SURFACE_LAPLACIAN
    weights = (
        np.float32(is_smooth) * (compute_pixel_dot(normals, rays) > 0) * (resize_nearest(mask, size) + np.float32(0.02))
    )
    # Without a smooth pixel nearby, the normal faces the camera.
    return np.asarray(cv2.blur(normals * weights[..., None], _NORMAL_WINDOW) + 1e-4 * rays, np.float32)
