"""Recognising splatlabel's layer files by ranged reads, even if they are truncated."""

import io
import struct

import pyarrow as pa

from splatlabel.common.rrd import entities, messages
from splatlabel.common.storage.ownership import ExistingFile

_PROPERTY_HEAD_BYTES = 1 << 14
_SOURCE_HEAD_BYTES = 1 << 24  # the first chunk of `depth` has 16 images
_STORE_INFO_BYTES = 512
_APPLICATION_ID_FIELD = b"\x1a\x0d\x0a\x0b" + entities.APPLICATION_ID.encode()
"""The protobuf field that follows the recording id in a file's first message."""
_TRAILER = struct.Struct("<QQ4x8s4x")  # footer offset, footer length, magic number
_TRAILER_MAGIC = b"RRF2FOOT"
_FIRST_SOURCE_ENTITIES = {
    "base": entities.WORLD,
    "calibration": entities.RIG,
    "depth": entities.LIDAR,
    "video_wide": entities.get_video_entity("wide"),
    "video_ultrawide": entities.get_video_entity("ultrawide"),
}
"""The entity of the first chunk that `write_source_layers` writes to each layer."""


def is_derived_layer(file: ExistingFile, layer: str) -> bool:
    """Return whether `file` has the property `layer_<layer>`.

    `publish` writes it as the first chunk. `rerun rrd optimize` may move it, but the footer lists every entity.
    """
    entity = f"/__properties/layer_{layer}"
    return _parse_first_entity(file.read_head(_PROPERTY_HEAD_BYTES)) == entity or entity.encode() in _read_footer(file)


def resembles_source_layer(file: ExistingFile, layer: str, segment: str) -> bool:
    """Return whether `file` starts as `write_source_layers` starts `layer` of `segment`. These have no marker."""
    store_id = segment.encode() + _APPLICATION_ID_FIELD
    if layer not in _FIRST_SOURCE_ENTITIES or store_id not in file.read_head(_STORE_INFO_BYTES):
        return False
    return _parse_first_entity(file.read_head(_SOURCE_HEAD_BYTES)) == _FIRST_SOURCE_ENTITIES[layer]


def _parse_first_entity(head: bytes) -> str | None:
    """Return the entity path of the first chunk, or None if `head` does not contain a valid one."""
    try:
        payload = next(messages.iter_chunk_payloads(io.BytesIO(head)))
        return messages.get_entity_path(pa.ipc.open_stream(payload.decompress()).schema)
    except (StopIteration, struct.error, LookupError, OverflowError, TypeError, ValueError, OSError):
        return None


def _read_footer(file: ExistingFile) -> bytes:
    """Return the table of chunks, which is not compressed, or no bytes if the file has none."""
    trailer = file.read_tail(_TRAILER.size)
    if len(trailer) < _TRAILER.size:
        return b""
    offset, length, magic = _TRAILER.unpack(trailer)
    is_valid = magic == _TRAILER_MAGIC and offset < offset + length <= file.size
    return file.read_range(offset, offset + length) if is_valid else b""
