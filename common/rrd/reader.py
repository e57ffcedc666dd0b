"""Reading the columns of one .rrd file, without a server."""

import os
import tempfile
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import rerun as rr

from splatlabel.common.array_types import Float64Array, Int64Array
from splatlabel.common.errors import InputError
from splatlabel.common.geometry.camera import Pinhole
from splatlabel.common.rrd.entities import TIMELINE

# Into a flattened intrinsic matrix, which Rerun stores column-major.
FOCAL_LENGTH_INDICES = [0, 4]
_PRINCIPAL_POINT_INDICES = [6, 7]


def parse_pinhole_components(image_from_camera: Float64Array, resolution: Float64Array) -> Pinhole:
    """Return the intrinsics from a row's (9,) `image_from_camera` and (2,) `resolution` components."""
    fx, fy = image_from_camera[FOCAL_LENGTH_INDICES].tolist()
    cx, cy = image_from_camera[_PRINCIPAL_POINT_INDICES].tolist()
    return Pinhole(fx, fy, cx, cy, int(resolution[0]), int(resolution[1]))


@dataclass(frozen=True, eq=False)
class BlobColumn:
    """A column of byte strings in time order. They are spooled to a temporary file, because chunks are unordered."""

    times_ns: Int64Array
    _byte_ranges: Int64Array
    """(N, 2) offset and length in `_file`."""
    _file: IO[bytes]

    def __len__(self) -> int:
        return len(self.times_ns)

    def __getitem__(self, row: int) -> bytes:
        offset, length = self._byte_ranges[row]
        return os.pread(self._file.fileno(), length, offset)


class LayerFile:
    def __init__(self, path: Path, *, name: str | None = None) -> None:
        """`name` identifies the file in error messages, and defaults to `path`."""
        self.name = name or str(path)
        try:
            with warnings.catch_warnings(action="ignore"):  # Rerun warns about a missing footer before it raises
                reader = rr.chunk.RrdReader(path)
            self._store = reader.store()
            self.recording_id = reader.recordings()[0].recording_id
        except (ValueError, RuntimeError, OSError, IndexError) as error:
            raise self.make_error("truncated, or not a Rerun recording") from error

    def make_error(self, cause: str) -> InputError:
        return InputError(f"{self.name}: {cause}", "download or copy the file again")

    def iter_batches(self, **filters: Any) -> Iterator[pa.RecordBatch]:
        try:
            for chunk in self._store.stream().filter(**filters):
                yield chunk.to_record_batch()
        except (ValueError, RuntimeError, OSError) as error:
            raise self.make_error("a chunk is corrupt") from error

    def read_static(self, entity: str) -> dict[str, list[Any]]:
        """Return the instances of each static component of `entity`, merged across chunks."""
        batches = self.iter_batches(content=entity, is_static=True)
        return {name: batch[name][-1].as_py() for batch in batches for name in batch.schema.names[1:]}

    def iter_cells(self, entity: str, component: str) -> Iterator[tuple[Int64Array, pa.Array]]:
        """Yield the unsorted (times_ns, values) of each chunk, for a `component` with one instance per row."""
        for batch in self.iter_batches(content=entity, components=component, has_timeline=TIMELINE):
            # Flattening omits the empty rows without a copy. A filter would take several times a blob column's size.
            times = batch[TIMELINE].filter(pc.greater(batch[component].value_lengths(), 0))
            yield times.cast(pa.int64()).to_numpy(), batch[component].flatten()

    def read_values(self, entity: str, component: str) -> tuple[Int64Array, list[Any]]:
        """Return the sorted timestamps and the Python values of a `component` that is small enough for memory."""
        values_by_time_ns = {
            int(time_ns): value
            for times_ns, values in self.iter_cells(entity, component)
            for time_ns, value in zip(times_ns, values.to_pylist(), strict=True)
        }
        sorted_times_ns = sorted(values_by_time_ns)
        return np.array(sorted_times_ns, np.int64), [values_by_time_ns[time_ns] for time_ns in sorted_times_ns]

    def read_numbers(self, entity: str, component: str) -> tuple[Int64Array, Float64Array]:
        times_ns, values = self.read_values(entity, component)
        return times_ns, np.array(values, np.float64)

    def read_blobs(self, entity: str, component: str) -> BlobColumn:
        spool = tempfile.TemporaryFile()  # noqa: SIM115 - the returned column owns it
        rows: list[tuple[int, int, int]] = []
        for times_ns, values in self.iter_cells(entity, component):
            lengths = values.value_lengths().to_numpy()
            end_offsets = spool.tell() + np.cumsum(lengths, dtype=np.int64)
            rows.extend(zip(times_ns, end_offsets - lengths, lengths, strict=True))
            spool.write(values.flatten().to_numpy())
        spool.flush()
        table = np.array(sorted(rows), np.int64).reshape(-1, 3)  # time_ns, offset, length
        return BlobColumn(table[:, 0], table[:, 1:], spool)
