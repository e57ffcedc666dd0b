"""Normals from precomputed images: 8-bit PNGs or NumPy arrays."""

from collections.abc import Iterator

import numpy as np

from splatlabel.common.array_types import Float32Array, UInt8Array
from splatlabel.common.image import codecs
from splatlabel.common.image.ops import apply_mask
from splatlabel.common.models.precomputed_images import read_images
from splatlabel.common.scan.frames import Frame
from splatlabel.common.scan.views import Views
from splatlabel.stages.normals import NormalsSettings
from splatlabel.stages.normals.encoding import encode_external_normals


def predict_normals(
    views: Views, frames: list[Frame], settings: NormalsSettings, _device: str
) -> Iterator[tuple[Frame, UInt8Array]]:
    images = read_images(views, frames, settings.model, decode_png=_decode_png, channel_shape=(3,))
    return ((frame, encode_external_normals(normals, frame, settings.signs)) for frame, normals in images)


def _decode_png(content: bytes) -> Float32Array:
    """Return zero vectors for black pixels, which other programs write where they have no normal."""
    codes = codecs.decode_rgb(content)
    return apply_mask(codecs.dequantise_normals(codes), np.asarray(codes.any(2)))
