"""A fast codec for one PNG layout: the Up filter on every row, and a single IDAT chunk deflated by ISA-L.

Any PNG decoder reads the files. Encoding takes a fifth of OpenCV's time, and decoding less than half.
"""

import struct
from typing import Any

import numpy as np
from isal import isal_zlib
from numpy.typing import NDArray

from splatlabel.common.array_types import UInt8Array

_SIGNATURE = b"\x89PNG\r\n\x1a\n"
_UP_FILTER = 2
_COLOUR_TYPE_GREY = 0
_COLOUR_TYPE_RGB = 2
_IHDR_FIELDS = struct.Struct(">IIBB3x")  # width, height, bit depth, colour type
_IHDR_DATA_OFFSET = 16
_IDAT_DATA_OFFSET = 41
_TRAILER_BYTE_COUNT = 16  # IDAT's CRC and the IEND chunk
_PIXEL_DTYPES: dict[tuple[int, int], np.dtype[Any]] = {
    (8, _COLOUR_TYPE_GREY): np.dtype("u1"),
    (16, _COLOUR_TYPE_GREY): np.dtype(">u2"),
    (8, _COLOUR_TYPE_RGB): np.dtype("3u1"),
}
_MAX_INFLATED_BYTE_COUNT = 1 << 26
_ROWS_PER_BLOCK = 16
_HEAD_BYTE_COUNT = 16


def encode_image(image: NDArray[Any]) -> bytes:
    """Return the PNG of an (H, W) uint8 or uint16 image, or of an (H, W, 3) uint8 RGB image."""
    height, width = image.shape[:2]
    rows = np.ascontiguousarray(image, image.dtype.newbyteorder(">")).view(np.uint8).reshape(height, -1)
    scanlines = np.empty((height, 1 + rows.shape[1]), np.uint8)
    scanlines[:, 0] = _UP_FILTER
    scanlines[0, 1:] = rows[0]
    np.subtract(rows[1:], rows[:-1], out=scanlines[1:, 1:])
    header = _make_header(width, height, 8 * image.itemsize, _COLOUR_TYPE_RGB if image.ndim == 3 else _COLOUR_TYPE_GREY)
    return b"".join([header, _make_chunk(b"IDAT", _deflate(scanlines)), _make_chunk(b"IEND", b"")])


def _deflate(scanlines: UInt8Array) -> bytes:
    """Return a zlib stream. ISA-L's output can depend on memory addresses; flushing a short head makes that rare."""
    data = scanlines.ravel().data
    compressor = isal_zlib.compressobj(1)
    head = compressor.compress(data[:_HEAD_BYTE_COUNT]) + compressor.flush(isal_zlib.Z_SYNC_FLUSH)
    return b"".join([head, compressor.compress(data[_HEAD_BYTE_COUNT:]), compressor.flush()])


def _make_header(width: int, height: int, bit_depth: int, colour_type: int) -> bytes:
    return _SIGNATURE + _make_chunk(b"IHDR", _IHDR_FIELDS.pack(width, height, bit_depth, colour_type))


def _make_chunk(chunk_type: bytes, data: bytes) -> bytes:
    crc = isal_zlib.crc32(data, isal_zlib.crc32(chunk_type))
    return b"".join([struct.pack(">I", len(data)), chunk_type, data, struct.pack(">I", crc)])


def decode_up_filtered(blob: bytes) -> NDArray[Any] | None:
    """Return the image, or None unless `blob` is a complete PNG in this module's layout."""
    idat_length = len(blob) - _IDAT_DATA_OFFSET - _TRAILER_BYTE_COUNT
    if idat_length <= 0:
        return None
    width, height, bit_depth, colour_type = _IHDR_FIELDS.unpack_from(blob, _IHDR_DATA_OFFSET)
    expected_prefix = _make_header(width, height, bit_depth, colour_type) + struct.pack(">I4s", idat_length, b"IDAT")
    if (bit_depth, colour_type) not in _PIXEL_DTYPES or not blob.startswith(expected_prefix):
        return None
    pixel_dtype = _PIXEL_DTYPES[bit_depth, colour_type]
    idat_data = memoryview(blob)[_IDAT_DATA_OFFSET:-_TRAILER_BYTE_COUNT]
    scanlines = _inflate_scanlines(idat_data, height, 1 + width * pixel_dtype.itemsize)
    if scanlines is None or not width or (scanlines[:, 0] != _UP_FILTER).any():
        return None
    image = _reverse_up_filter(scanlines[:, 1:]).view(pixel_dtype.base).reshape(height, width, *pixel_dtype.shape)
    return image.astype(pixel_dtype.base.newbyteorder("="), copy=False)


def _inflate_scanlines(data: memoryview, height: int, bytes_per_scanline: int) -> UInt8Array | None:
    """Return (height, bytes_per_scanline) bytes, or None if `data` is corrupt or inflates to another size."""
    byte_count = height * bytes_per_scanline
    if not 0 < byte_count <= _MAX_INFLATED_BYTE_COUNT:
        return None
    decompressor = isal_zlib.decompressobj()
    try:
        inflated = decompressor.decompress(data, byte_count + 1)
    except isal_zlib.error:  # type: ignore[misc]  # the stub declares it as an instance
        return None
    if not decompressor.eof or len(inflated) != byte_count:
        return None
    return np.frombuffer(inflated, np.uint8).reshape(height, -1)


def _reverse_up_filter(rows: UInt8Array) -> UInt8Array:
    """Return the prefix sum down each column, modulo 256. It is blocked because `np.cumsum` is not vectorised."""
    sums = np.empty(rows.shape, np.uint8)
    sums[::_ROWS_PER_BLOCK] = rows[::_ROWS_PER_BLOCK]
    for row in range(1, _ROWS_PER_BLOCK):
        addends = rows[row::_ROWS_PER_BLOCK]
        np.add(sums[row - 1 :: _ROWS_PER_BLOCK][: len(addends)], addends, out=sums[row::_ROWS_PER_BLOCK])
    for start in range(_ROWS_PER_BLOCK, len(rows), _ROWS_PER_BLOCK):
        sums[start : start + _ROWS_PER_BLOCK] += sums[start - 1]
    return sums
