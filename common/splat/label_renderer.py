"""Render the labels of one view, and mask the pixels that the view's own measurements contradict."""

from dataclasses import dataclass
from functools import partial

import cv2
import numpy as np
import torch
from torch import Tensor

from splatlabel.common.array_types import BoolArray, Float32Array, UInt8Array
from splatlabel.common.geometry.camera import Camera
from splatlabel.common.image.border_mask import BorderMask
from splatlabel.common.image.ops import apply_mask, get_image_size
from splatlabel.common.splat import label_kernels
from splatlabel.common.splat.confidence import compute_confidence, compute_uncertainty
from splatlabel.common.splat.gaussians import Splat
from splatlabel.common.splat.surface import (
    DevicePose,
    compute_gaussian_radii,
    find_visible_gaussians,
    render_feature_sums,
)

_COLOUR_TOLERANCE = 0.12


@dataclass(frozen=True, eq=False)
class RenderedLabels:
    """Images with channels last, and normals in the camera frame. All but `rgb` are 0 where there is no label."""

    depth_m: Float32Array
    normals: Float32Array
    confidence: UInt8Array
    rgb: UInt8Array

    def mask_pixels(self, pixels: BoolArray) -> "RenderedLabels":
        if not pixels.any():
            return self
        keep_mask = ~pixels
        return RenderedLabels(
            apply_mask(self.depth_m, keep_mask),
            apply_mask(self.normals, keep_mask),
            apply_mask(self.confidence, keep_mask),
            self.rgb,
        )

    def mask_border(self, border: BorderMask) -> "RenderedLabels":
        valid_mask = border.get_valid_mask(get_image_size(self.depth_m))
        return self if valid_mask is None else self.mask_pixels(~valid_mask)

    def mask_colour_outliers(self, rgb: UInt8Array) -> "RenderedLabels":
        """Mask regions that differ from the photograph `rgb`: the ultrawide sees objects that the LiDAR did not."""
        return self.mask_pixels(self.find_colour_outliers(rgb))

    def find_colour_outliers(self, rgb: UInt8Array) -> BoolArray:
        outliers = (cv2.blur(self.compute_colour_error(rgb), (5, 5)) > _COLOUR_TOLERANCE).view(np.uint8)
        # Opening removes thin outliers, which come from one-pixel misalignment along image edges.
        regions = cv2.morphologyEx(outliers, cv2.MORPH_OPEN, np.ones((9, 9), np.uint8))
        return np.asarray(cv2.dilate(regions, np.ones((5, 5), np.uint8)) > 0)

    def match_exposure(self, rgb: UInt8Array) -> UInt8Array:
        """Return the rendered colours at the exposure and white balance of the photograph `rgb`."""
        label_mask = (self.depth_m > 0).view(np.uint8)
        gains = np.array(cv2.mean(rgb, label_mask)[:3]) / np.maximum(cv2.mean(self.rgb, label_mask)[:3], 1)
        return np.asarray(cv2.transform(self.rgb, np.diag(gains)), np.uint8)

    def compute_colour_error(self, rgb: UInt8Array) -> Float32Array:
        """Return the mean absolute difference from `rgb` in 0..1, exposure-matched; 0 where there is no label."""
        difference = cv2.absdiff(self.match_exposure(rgb), rgb).astype(np.float32)
        label_mask = self.depth_m > 0
        return np.asarray(cv2.transform(difference, np.full((1, 3), 1 / (3 * 255))) * label_mask, np.float32)


class LabelRenderer:
    def __init__(self, splat: Splat, support: Tensor) -> None:
        self._splat = splat
        self._radii_m = compute_gaussian_radii(splat)
        self._uncertainty = compute_uncertainty(support)

    @torch.no_grad()
    def __call__(self, camera: Camera) -> RenderedLabels:
        pose = DevicePose.from_camera(camera, self._splat.means.device)
        rows = find_visible_gaussians(self._splat.means, self._radii_m, pose, camera.pinhole)
        splat = self._splat[rows]
        image = render_feature_sums(
            splat,
            pose,
            camera.pinhole,
            partial(label_kernels.build_blend_features, colours=splat.colours, uncertainty=self._uncertainty[rows]),
        )
        compute_pixels = (
            label_kernels.compute_label_pixels_torch if image.is_cuda else label_kernels.compute_label_pixels_cpu
        )
        pixels = compute_pixels(image, camera.pinhole)
        images = pixels.depth_m, pixels.normals, compute_confidence(pixels.depth_m, pixels.relative_error), pixels.rgb
        return RenderedLabels(*(image.cpu().numpy() for image in images))
