"""One frame's images at the labels' resolution, for the pages of `score` and `compare`."""

from typing import NamedTuple

import numpy as np

from splatlabel.common.array_types import Float32Array, UInt8Array
from splatlabel.common.image import codecs
from splatlabel.common.image.colormap import DepthRange, ErrorScale, colourise_normals


class Picture(NamedTuple):
    title: str
    jpeg: bytes
    legend: tuple[str, str] | None
    """The values at the two ends of the colour map."""


class FramePictures:
    """Collects upright pictures that share one depth range."""

    def __init__(self, rot90_count: int, depth_range: DepthRange) -> None:
        self._rot90_count = rot90_count
        self._depth_range = depth_range
        self.pictures: list[Picture] = []

    def add_image(self, title: str, rgb: UInt8Array, legend: tuple[str, str] | None = None) -> None:
        upright_rgb = np.ascontiguousarray(np.rot90(rgb, self._rot90_count))
        self.pictures.append(Picture(title, codecs.encode_jpeg(upright_rgb), legend))

    def add_depth(self, title: str, depth_m: Float32Array) -> None:
        near_m, far_m = self._depth_range
        self.add_image(title, self._depth_range.colourise_depth(depth_m), (f"{near_m:.2f}", f"{far_m:.2f} m"))

    def add_normals(self, title: str, normals: Float32Array) -> None:
        self.add_image(title, colourise_normals(normals))

    def add_error(self, title: str, error: Float32Array, scale: ErrorScale) -> None:
        """`error` is NaN where it is unknown."""
        rgb = scale.colourise_error(np.nan_to_num(error), ~np.isnan(error))
        self.add_image(title, rgb, ("0", f"{scale.maximum:g} {scale.unit}"))
