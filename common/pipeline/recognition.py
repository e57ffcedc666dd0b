"""Recognising a segment's published files by their format, where no signature was recorded for them."""

import json
import struct
from pathlib import PurePosixPath

import numpy as np

from splatlabel.common.image import codecs
from splatlabel.common.layers.registry import find_layer
from splatlabel.common.rrd.recognition import is_derived_layer, resembles_source_layer
from splatlabel.common.scan.source import SOURCE_LAYERS
from splatlabel.common.storage import keys
from splatlabel.common.storage.ownership import ExistingFile, find_file

_HEAD_BYTES = 1024
_PARQUET_MAGIC = b"PAR1"
_PARQUET_TRAILER = struct.Struct("<I4s")  # footer length, magic number
_INDEX_MARKER = b"\x18\x0asplatlabel"
"""The index's metadata key, as Thrift encodes it in the Parquet footer."""
_SAFETENSORS_LENGTH_BYTES = 8
_SPLAT_TENSOR_NAMES = {"__metadata__", "means", "quaternions", "log_scales", "opacity_logits", "colours", "support"}
_PLY_PROPERTY_COUNT = 17
_JPEG_FRAME_MARKER = b"\xff\xc0"


def has_marker(file: ExistingFile, segment: str) -> bool:
    """Return whether `file` is a derived layer or an index. These name splatlabel in their content."""
    if file.key == keys.get_index_key(segment):
        return _is_index(file)
    layer = find_layer(PurePosixPath(file.key).parent.name)
    return layer is not None and _is_layer_key(file, layer.name, segment) and is_derived_layer(file, layer.name)


def has_expected_format(file: ExistingFile, segment: str) -> bool:
    """Return whether `file` is laid out as splatlabel writes its key. This is weaker evidence than a marker."""
    for layer in SOURCE_LAYERS:
        if _is_layer_key(file, layer, segment):
            return resembles_source_layer(file, layer, segment)
    # Other programs write the same PLY and JPEG headers, so those count only beside the segment's lossless splat.
    tensors_key = keys.get_splat_key(segment, "safetensors")
    if file.key not in (tensors_key, keys.get_splat_key(segment, "ply"), keys.get_preview_key(segment)):
        return False
    tensors_file = find_file(file.store, tensors_key)
    if tensors_file is None or (gaussian_count := _read_gaussian_count(tensors_file)) is None:
        return False
    if file.key == tensors_key:
        return True
    head = file.read_head(_HEAD_BYTES)
    if file.key == keys.get_preview_key(segment):
        return head.startswith(_make_jpeg_header())
    return _is_splat_ply(head, gaussian_count)


def _is_layer_key(file: ExistingFile, layer: str, segment: str) -> bool:
    return file.key == keys.get_layer_key(layer, segment)


def _is_index(file: ExistingFile) -> bool:
    """Return whether `file` has the index's metadata, or is a truncated Parquet file, which no program can read."""
    if file.read_head(len(_PARQUET_MAGIC)) != _PARQUET_MAGIC:
        return False
    trailer = file.read_tail(_PARQUET_TRAILER.size)
    if len(trailer) < _PARQUET_TRAILER.size:
        return True
    footer_length, magic = _PARQUET_TRAILER.unpack(trailer)
    return magic != _PARQUET_MAGIC or _INDEX_MARKER in file.read_tail(footer_length + _PARQUET_TRAILER.size)


def _read_gaussian_count(file: ExistingFile) -> int | None:
    """Return the number of Gaussians, or None if `file` does not have the tensors of `Splat.save`."""
    head = file.read_head(_HEAD_BYTES)
    header_length = int.from_bytes(head[:_SAFETENSORS_LENGTH_BYTES], "little")
    try:
        header = json.loads(head[_SAFETENSORS_LENGTH_BYTES:][:header_length])
        return int(header["means"]["shape"][0]) if set(header) == _SPLAT_TENSOR_NAMES else None
    except (ValueError, TypeError, LookupError):
        return None


def _make_jpeg_header() -> bytes:
    """Return the JFIF segment and quantisation tables that `encode_jpeg` writes for any image."""
    return codecs.encode_jpeg(np.zeros((1, 1, 3), np.uint8)).partition(_JPEG_FRAME_MARKER)[0]


def _is_splat_ply(head: bytes, gaussian_count: int) -> bool:
    first_lines = f"ply\nformat binary_little_endian 1.0\nelement vertex {gaussian_count}\n".encode()
    return head.startswith(first_lines) and head.count(b"\nproperty float ") == _PLY_PROPERTY_COUNT
