"""LiDAR depth with its confidence."""

from dataclasses import dataclass

import numpy as np

from splatlabel.common.array_types import BoolArray, Float32Array, UInt8Array
from splatlabel.common.image import codecs
from splatlabel.common.image.border_mask import BorderMask

_LOW_CONFIDENCE = 0
_HIGH_CONFIDENCE = 2
_TOLERANCE_M = 0.008
_RELATIVE_TOLERANCE = 0.02
MAX_OUTLIER_TOLERANCES = 5
"""A difference in depth of more than this many tolerances is no measurement error."""
BLUR_RADIUS = 2
"""How far the LiDAR mixes two surfaces, in its pixels."""
MAX_SURFACE_LAPLACIAN = 0.004
"""The largest relative Laplacian of the LiDAR's inverse depth on a smooth surface."""


def compute_tolerance_m(depth_m: Float32Array) -> Float32Array:
    """Return the largest difference between two valid measurements of one surface at `depth_m`."""
    return np.asarray(_TOLERANCE_M + _RELATIVE_TOLERANCE * depth_m, np.float32)


@dataclass(frozen=True, eq=False)
class Lidar:
    """One LiDAR frame. It covers the wide camera's field of view."""

    depth_m: Float32Array
    """(H, W) z-depth, 0 in holes."""
    confidence: UInt8Array
    """(H, W): 0 low, 1 medium, 2 high."""

    @property
    def measured_mask(self) -> BoolArray:
        """Pixels with a measurement. Low-confidence depth is the phone's estimate, so it does not count."""
        return (self.confidence > _LOW_CONFIDENCE) & (self.depth_m > 0)

    @property
    def high_confidence_depth_m(self) -> Float32Array:
        """The depth, with 0 wherever confidence is not high."""
        return np.where(self.confidence == _HIGH_CONFIDENCE, self.depth_m, np.float32(0))

    @staticmethod
    def from_encoded(depth: bytes, confidence: bytes) -> "Lidar":
        return Lidar(codecs.decode_depth(depth), codecs.decode_grey(confidence))

    def encode_images(self, border: BorderMask | None = None) -> dict[str, bytes]:
        """Return the PNGs by column name. `border` gets low confidence, which excludes it from matching and scoring."""
        confidence = border.zero_border(self.confidence) if border else self.confidence
        return {"lidar": codecs.encode_depth(self.depth_m), "confidence": codecs.encode_png(confidence)}
