"""Conversion of another program's normals to the stored encoding."""

import numpy as np

from splatlabel.common.array_types import Float32Array, UInt8Array
from splatlabel.common.image import codecs
from splatlabel.common.image.resize import resize_nearest
from splatlabel.common.scan.frames import Frame


def encode_external_normals(normals: Float32Array, frame: Frame, signs: str, *, rot90_count: int = 0) -> UInt8Array:
    """Return codes at the size of `frame`, from (h, w, 3) vectors of any length. Zero or non-finite ones are invalid.

    `signs` is the setting `normals.signs`. `normals` are those of the image rotated by `rot90_count`.
    """
    x, y, z = np.moveaxis(normals * np.array([-1 if sign == "-" else 1 for sign in signs], np.float32), -1, 0)
    for _ in range(rot90_count):
        x, y = -y, x
    vectors = resize_nearest(np.rot90(np.dstack([x, y, z]), -rot90_count).copy(), frame.camera.pinhole.size)
    with np.errstate(invalid="ignore", divide="ignore"):
        unit_vectors = vectors / np.linalg.norm(vectors, axis=-1, keepdims=True)
    is_valid = np.isfinite(unit_vectors).all(-1, keepdims=True)
    return codecs.quantise_normals(np.where(is_valid, unit_vectors, np.float32(0)))
