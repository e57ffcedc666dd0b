"""The byte ranges of the encoded images in an `.rrd` file."""

from collections.abc import Iterator, MutableMapping
from pathlib import Path

import pyarrow as pa

from splatlabel.common.layers.index import compute_checksum
from splatlabel.common.rrd import messages
from splatlabel.common.rrd.entities import TIMELINE

BlobOffsets = MutableMapping[str, dict[int, tuple[int, ...]]]
"""The fields of `index.BYTE_RANGE_DTYPE`, by entity and `time_ns`."""


def find_blob_offsets(path: Path) -> BlobOffsets:
    blob_offsets: BlobOffsets = {}
    for chunk in _iter_chunk_payloads(path):
        file_offset, payload, uncompressed_size = chunk
        block = chunk.decompress()
        batch = pa.ipc.open_stream(block).read_next_batch()
        blob_column = next((name for name in batch.schema.names if name.endswith(":blob")), None)
        if blob_column is None:
            continue
        byte_ranges = blob_offsets.setdefault(messages.get_entity_path(batch.schema), {})
        times_ns = batch[TIMELINE].cast(pa.int64()).to_pylist()
        for time_ns, blob in zip(times_ns, batch[blob_column].flatten(), strict=True):
            # Arrow reads without copying, so the difference of the addresses is the blob's offset in the block.
            start = blob.values.buffers()[1].address + blob.values.offset - block.address
            size = len(blob.values)
            checksum = compute_checksum(memoryview(block)[start : start + size])
            if uncompressed_size:
                byte_ranges[time_ns] = (file_offset, len(payload), uncompressed_size, start, size, checksum)
            else:
                byte_ranges[time_ns] = (file_offset + start, size, 0, 0, size, checksum)
    return blob_offsets


def _iter_chunk_payloads(path: Path) -> Iterator[messages.ChunkPayload]:
    with path.open("rb") as file:
        yield from messages.iter_chunk_payloads(file)
