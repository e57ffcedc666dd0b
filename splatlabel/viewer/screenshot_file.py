"""The PNG file of `--screenshot`. A text chunk marks it as splatlabel's, so that a later screenshot may replace it."""

import struct
import zlib
from pathlib import Path

from splatlabel.common.storage import ownership

_IHDR_END_OFFSET = 33
_CHUNK_TYPE = b"tEXt"
_CHUNK_DATA = b"Software\0splatlabel"
_MARKER_CHUNK = b"".join(
    [
        struct.pack(">I", len(_CHUNK_DATA)),
        _CHUNK_TYPE,
        _CHUNK_DATA,
        struct.pack(">I", zlib.crc32(_CHUNK_TYPE + _CHUNK_DATA)),
    ]
)


def require_replaceable_screenshot(path: Path) -> None:
    """Raise `InputError` if `path` is a file other than an earlier screenshot."""
    store, key = ownership.open_local_output(path)
    ownership.require_replaceable(store, [key], _is_screenshot, option="--screenshot")


def write_screenshot(path: Path, png: bytes) -> None:
    require_replaceable_screenshot(path)
    store, key = ownership.open_local_output(path)
    store.write(key, png[:_IHDR_END_OFFSET] + _MARKER_CHUNK + png[_IHDR_END_OFFSET:])


def _is_screenshot(file: ownership.ExistingFile) -> bool:
    return file.read_head(_IHDR_END_OFFSET + len(_MARKER_CHUNK)).endswith(_MARKER_CHUNK)
