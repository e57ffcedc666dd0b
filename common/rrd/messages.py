"""The chunk messages of an `.rrd` file. Rerun has no API for their offsets, or for reading part of a file."""

import struct
from collections.abc import Iterator
from typing import IO, NamedTuple

import pyarrow as pa

_FILE_HEADER_BYTES = 12
_MESSAGE_HEADER = struct.Struct("<QQ")  # message kind, length in bytes
_END_MESSAGE = 0
_CHUNK_MESSAGE = 2

# The protobuf of a chunk message.
_COMPRESSION_FIELD = 2
_UNCOMPRESSED_SIZE_FIELD = 3
_PAYLOAD_FIELD = 5
_LZ4_COMPRESSION = 2
_LENGTH_DELIMITED_WIRE_TYPE = 2


class ChunkPayload(NamedTuple):
    file_offset: int
    content: pa.Buffer
    uncompressed_size: int
    """0 if `content` is not compressed."""

    def decompress(self) -> pa.Buffer:
        """Return the chunk's Arrow IPC stream."""
        if not self.uncompressed_size:
            return self.content
        return pa.decompress(self.content, self.uncompressed_size, codec="lz4_raw")


class _ProtobufField(NamedTuple):
    value: int
    """An integer field's value, or a byte string's length."""
    data_offset: int
    """The offset after `value`, where a byte string's data starts."""


def get_entity_path(schema: pa.Schema) -> str:
    return str(schema.metadata[b"rerun:entity_path"].decode())


def iter_chunk_payloads(file: IO[bytes]) -> Iterator[ChunkPayload]:
    file.seek(_FILE_HEADER_BYTES)
    while True:
        kind, length = _MESSAGE_HEADER.unpack(file.read(_MESSAGE_HEADER.size))
        if kind == _END_MESSAGE:
            return
        message_offset = file.tell()
        message = file.read(length)
        if kind == _CHUNK_MESSAGE:
            fields = _parse_protobuf(message)
            size, start = fields[_PAYLOAD_FIELD]
            is_compressed = fields[_COMPRESSION_FIELD].value == _LZ4_COMPRESSION
            yield ChunkPayload(
                file_offset=message_offset + start,
                content=pa.py_buffer(message[start : start + size]),
                uncompressed_size=fields[_UNCOMPRESSED_SIZE_FIELD].value if is_compressed else 0,
            )


def _parse_protobuf(message: bytes) -> dict[int, _ProtobufField]:
    """Return the fields, by number, of a message that has only varints and byte strings."""
    fields = {}
    offset = 0
    while offset < len(message):
        tag, offset = _read_varint(message, offset)
        field_number, wire_type = divmod(tag, 8)
        value, offset = _read_varint(message, offset)
        fields[field_number] = _ProtobufField(value, offset)
        if wire_type == _LENGTH_DELIMITED_WIRE_TYPE:
            offset += value
    return fields


def _read_varint(message: bytes, offset: int) -> tuple[int, int]:
    """Return the base-128 varint at `offset`, and the offset after it."""
    has_continuation, low_bits = divmod(message[offset], 128)
    if not has_continuation:
        return low_bits, offset + 1
    high_bits, end = _read_varint(message, offset + 1)
    return low_bits | high_bits << 7, end
