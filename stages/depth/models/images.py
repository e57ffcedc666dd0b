"""Depth from precomputed images: PNGs in millimetres, or NumPy arrays in metres."""

from collections.abc import Iterator

import numpy as np

from splatlabel.common.array_types import Float32Array
from splatlabel.common.image import codecs
from splatlabel.common.models.precomputed_images import read_images
from splatlabel.common.scan.frames import Frame
from splatlabel.common.scan.views import Views
from splatlabel.stages.depth import DepthSettings


def predict_depth(
    views: Views, frames: list[Frame], settings: DepthSettings, _device: str
) -> Iterator[tuple[Frame, Float32Array]]:
    return read_images(views, frames, settings.model, decode_png=_decode_png, channel_shape=())


def _decode_png(content: bytes) -> Float32Array:
    """Unlike `codecs.decode_depth`, it accepts 8 bits, in which relative depth is often saved."""
    return np.asarray(codecs.decode_single_channel(content) / 1000, np.float32)
