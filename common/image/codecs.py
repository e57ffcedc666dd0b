"""Image encodings. Intermediates use the same ones as the published layers, so publishing only copies bytes."""

from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray

from splatlabel.common.array_types import Float32Array, UInt8Array
from splatlabel.common.image import png

JPEG_QUALITY = 90
INVALID_NORMAL_CODE = 128
_DEPTH_OVERFLOW_M = 65.5355  # rounds to 65,536 mm
encode_png = png.encode_image
_CONVERSION_FREE_FLAGS = {
    (2, 1): (cv2.IMREAD_GRAYSCALE, cv2.IMREAD_ANYDEPTH),
    (2, 2): (cv2.IMREAD_ANYDEPTH,),
    (3, 1): (cv2.IMREAD_COLOR_RGB,),
}
"""By (ndim, itemsize) of a stored image, the `cv2.imdecode` flags that return it unconverted."""
_CODES = np.arange(256)
_NORMAL_COMPONENT_BY_CODE = np.where(_CODES == INVALID_NORMAL_CODE, 0, _CODES / 127.5 - 1).astype(np.float32)


def _decode_image(blob: bytes, flags: int) -> NDArray[Any]:
    """Decode with the fast PNG path if it applies, and otherwise with OpenCV. Raises ValueError if unreadable."""
    fast_image = png.decode_up_filtered(blob)
    if fast_image is not None and flags in _CONVERSION_FREE_FLAGS[fast_image.ndim, fast_image.itemsize]:
        return fast_image
    image = cv2.imdecode(np.frombuffer(blob, np.uint8), flags | cv2.IMREAD_IGNORE_ORIENTATION) if blob else None
    if image is None:
        raise ValueError("not a readable image")
    return image


def encode_jpeg(rgb: UInt8Array) -> bytes:
    options = (cv2.IMWRITE_JPEG_QUALITY, JPEG_QUALITY)
    return cv2.imencode(".jpg", cv2.cvtColor(rgb, cv2.COLOR_RGB2BGR), options)[1].tobytes()


def decode_rgb(blob: bytes) -> UInt8Array:
    return _decode_image(blob, cv2.IMREAD_COLOR_RGB)


def decode_grey(blob: bytes) -> UInt8Array:
    return _decode_image(blob, cv2.IMREAD_GRAYSCALE)


def decode_single_channel(blob: bytes) -> NDArray[Any]:
    """Return an (H, W) image at its stored bit depth."""
    return _decode_image(blob, cv2.IMREAD_ANYDEPTH)


def encode_depth(depth_m: Float32Array) -> bytes:
    """Return a 16-bit PNG in millimetres. Out-of-range depth becomes 0, because a clamped value would be wrong."""
    depth_mm = cv2.multiply(depth_m, 1000.0, dtype=cv2.CV_16U)
    return encode_png(depth_mm * (depth_m < _DEPTH_OVERFLOW_M))


def decode_depth(blob: bytes, *, units_per_metre: float = 1000.0) -> Float32Array:
    """Return (H, W) depth in metres from a 16-bit image."""
    depth_units = decode_single_channel(blob)
    if depth_units.dtype != np.uint16:
        raise ValueError("not a 16-bit depth image")
    return np.asarray(np.divide(depth_units, np.float32(units_per_metre), dtype=np.float32))


def encode_normals(normals: Float32Array) -> bytes:
    """Return (H, W, 3) unit vectors as an 8-bit PNG. The zero vector, meaning invalid, becomes (128, 128, 128)."""
    return encode_png(quantise_normals(normals))


def quantise_normals(normals: Float32Array) -> UInt8Array:
    return np.asarray(cv2.convertScaleAbs(normals, alpha=127.5, beta=127.5), np.uint8)


def decode_normals(blob: bytes) -> Float32Array:
    return dequantise_normals(decode_rgb(blob))


def dequantise_normals(codes: UInt8Array) -> Float32Array:
    return np.asarray(cv2.LUT(codes, _NORMAL_COMPONENT_BY_CODE), np.float32)
