"""ScanNet++'s `depth.bin`, which has every depth image of a scan.

It is either a sequence of length-prefixed blocks, each LZ4-compressed uint16 millimetres or deflated float32 metres, or
a single deflate stream of float32 metres.
"""

import io
import tempfile
import threading
import zlib
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

from splatlabel.stages.ingest.directory import File

_SHAPE = (192, 256)
_UINT16_BYTES = 2 * _SHAPE[0] * _SHAPE[1]
_FLOAT32_BYTES = 2 * _UINT16_BYTES
_LENGTH_BYTES = 4
_READ_BYTES = 1 << 16


class PackedDepth:
    """Random access to the images of `file`, which is opened on first use. It is thread-safe."""

    def __init__(self, file: File, frame_count: int) -> None:
        self.file = file
        self._frame_count = frame_count
        self._lock = threading.Lock()

    def get_image_file(self, number: int) -> File:
        return _PackedImage(self.file.store, f"frame_{number:06}.npy", _UINT16_BYTES, self, number)

    def read_image(self, number: int) -> NDArray[Any]:
        """Return (H, W) uint16 millimetres or float32 metres. Raises ValueError if the image is unreadable."""
        with self._lock:
            stream, ranges = self._index
            if number >= len(ranges):
                raise ValueError(f"the file is damaged, or ends after {len(ranges)} images")
            offset, length = ranges[number]
            stream.seek(offset)
            block = stream.read(length)
        return _decode_block(block)

    @cached_property
    def _index(self) -> tuple[IO[bytes], list[tuple[int, int]]]:
        """A seekable stream, and the offset and length of each image's block in it."""
        stream = self.file.store.open(self.file.name)
        ranges = _index_blocks(stream, self.file.size, self._frame_count)
        if len(ranges) > 1:
            return stream, ranges
        with stream:
            inflated = _inflate_to_file(stream, self._frame_count * _FLOAT32_BYTES)
        offsets = range(0, inflated.tell() - _FLOAT32_BYTES + 1, _FLOAT32_BYTES)
        return inflated, [(offset, _FLOAT32_BYTES) for offset in offsets]


@dataclass(frozen=True, eq=False)
class _PackedImage(File):
    """One image of a `PackedDepth`, which reads as a `.npy` file."""

    packed_depth: PackedDepth
    number: int

    @property
    def stored_file(self) -> File:
        return self.packed_depth.file

    @property
    def url(self) -> str:
        return f"{self.stored_file.url}, frame {self.number}"

    def read[T](self, decode: Callable[[bytes], T]) -> T:
        try:
            np.save(content := io.BytesIO(), self.packed_depth.read_image(self.number))
            return decode(content.getvalue())
        except ValueError as error:
            raise self.make_error(str(error)) from error


def _index_blocks(stream: IO[bytes], size: int, max_count: int) -> list[tuple[int, int]]:
    """Return the offset and length of each block, up to the first that is implausible or truncated."""
    ranges: list[tuple[int, int]] = []
    offset = _LENGTH_BYTES
    while offset < size and len(ranges) < max_count:
        stream.seek(offset - _LENGTH_BYTES)
        length = int.from_bytes(stream.read(_LENGTH_BYTES), "little")
        if not 0 < length <= min(2 * _FLOAT32_BYTES, size - offset):
            break
        ranges.append((offset, length))
        offset += length + _LENGTH_BYTES
    return ranges


def _inflate_to_file(stream: IO[bytes], max_bytes: int) -> IO[bytes]:
    """Return a temporary file with what can be inflated from `stream`, positioned at its end."""
    inflated = tempfile.TemporaryFile()  # noqa: SIM115 - the caller owns it
    decompressor = zlib.decompressobj(-zlib.MAX_WBITS)
    stream.seek(0)
    try:
        while inflated.tell() < max_bytes and not decompressor.eof and (chunk := stream.read(_READ_BYTES)):
            inflated.write(decompressor.decompress(chunk))
    except zlib.error:
        pass  # each later image is reported as unreadable
    return inflated


def _decode_block(block: bytes) -> NDArray[Any]:
    import imagecodecs  # discovery imports this module, and need not have the decoders

    if len(block) == _FLOAT32_BYTES:
        return np.frombuffer(block, "<f4").reshape(_SHAPE)
    try:
        return np.frombuffer(imagecodecs.lz4_decode(block, out=_UINT16_BYTES), "<u2").reshape(_SHAPE)
    except (RuntimeError, ValueError):
        pass
    try:
        return np.frombuffer(zlib.decompressobj(-zlib.MAX_WBITS).decompress(block, _FLOAT32_BYTES), "<f4").reshape(
            _SHAPE
        )
    except (zlib.error, ValueError) as error:
        raise ValueError("it is not a 256x192 image compressed with LZ4 or deflate") from error
