"""Colour-mapped depth, normal and error images, for visual inspection of a fit."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple, Self

import cv2
import numpy as np

from splatlabel.common.array_types import BoolArray, Float32Array, UInt8Array
from splatlabel.common.image.codecs import quantise_normals
from splatlabel.common.image.ops import apply_mask, compute_pixel_dot

_TURBO_RGB = cv2.applyColorMap(np.arange(256, dtype=np.uint8), cv2.COLORMAP_TURBO).reshape(256, 1, 3)[..., ::-1].copy()


def apply_turbo_colormap(values: Float32Array, maximum: float, valid_mask: BoolArray) -> UInt8Array:
    """Return `values` from 0 to `maximum` as RGB in the Turbo colour map, and black outside `valid_mask`."""
    levels = cv2.convertScaleAbs(values, alpha=255 / maximum)
    return apply_mask(np.asarray(cv2.applyColorMap(levels, _TURBO_RGB), np.uint8), valid_mask)


def colourise_normals(normals: Float32Array) -> UInt8Array:
    """Return (H, W, 3) `normals` of any length as RGB, and black where they are zero."""
    lengths = np.sqrt(compute_pixel_dot(normals, normals))
    return apply_mask(quantise_normals(normals / lengths.clip(1e-12)[..., None]), lengths > 0)


class DepthRange(NamedTuple):
    """The legend of a depth image."""

    near_m: float
    far_m: float

    @classmethod
    def from_depths(cls, depths_m: Iterable[Float32Array]) -> Self:
        """Return the 1st and 99th percentiles of the valid depth."""
        samples_m = np.concatenate([depth_m[::4, ::4].ravel() for depth_m in depths_m])
        return cls(*np.percentile(samples_m[samples_m > 0], [1, 99]).tolist()) if samples_m.any() else cls(0.0, 1.0)

    def colourise_depth(self, depth_m: Float32Array) -> UInt8Array:
        return apply_turbo_colormap((depth_m - self.near_m).clip(0), max(self.far_m - self.near_m, 1e-3), depth_m > 0)


@dataclass(frozen=True)
class ErrorScale:
    """The legend of an error image. Its fields are published with the image."""

    quantity: str
    maximum: float
    """The error, in `unit`, at which the colour map saturates."""
    unit: str

    def colourise_error(self, error: Float32Array, valid_mask: BoolArray) -> UInt8Array:
        return apply_turbo_colormap(error, self.maximum, valid_mask)

    def colourise_depth_difference(self, depth_m: Float32Array, reference_m: Float32Array) -> UInt8Array:
        return self.colourise_error(abs(depth_m - reference_m), (depth_m > 0) & (reference_m > 0))


LABEL_ERROR_SCALE = ErrorScale("depth difference from the frame's own high-confidence LiDAR", 0.05, "m")
ERROR_SCALES = {
    "error_rgb": ErrorScale("mean colour difference from the photograph", 0.5, "full scale"),
    "error_depth": ErrorScale("depth difference from the mesh", 0.5, "m"),
    "error_normal": ErrorScale("angle to MoGe-2's normal", 45.0, "degrees"),
}
