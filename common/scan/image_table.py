"""A scan's encoded images in one Parquet file, with one row group per frame for random access."""

import threading
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Self

import pyarrow as pa
import pyarrow.parquet as pq

ImageTableRow = tuple[int, Mapping[str, bytes]]
"""A frame's timestamp in nanoseconds, and its encoded images by column name."""


class ImageTableWriter:
    def __init__(self, path: Path, columns: Sequence[str]) -> None:
        self._schema = pa.schema([("time_ns", pa.int64()), *((name, pa.binary()) for name in columns)])
        self._writer = pq.ParquetWriter(
            path, self._schema, compression="none", use_dictionary=False, write_statistics=False
        )

    def add_row(self, time_ns: int, images: Mapping[str, bytes]) -> None:
        self._writer.write_table(pa.Table.from_pylist([{"time_ns": time_ns, **images}], self._schema))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._writer.close()


def write_image_table(path: Path, columns: Sequence[str], rows: Iterable[ImageTableRow]) -> None:
    with ImageTableWriter(path, columns) as writer:
        for row in rows:
            writer.add_row(*row)


class ImageTableReader:
    """Reads images by timestamp. It is thread-safe."""

    def __init__(self, path: Path) -> None:
        self._file = pq.ParquetFile(path)
        self._columns = frozenset(self._file.schema_arrow.names)
        self._lock = threading.Lock()
        times_ns = self._file.read(["time_ns"])["time_ns"].to_pylist()
        self._row_indices = {time_ns: index for index, time_ns in enumerate(times_ns)}

    def __contains__(self, time_ns: int) -> bool:
        return time_ns in self._row_indices

    def has_column(self, column: str) -> bool:
        return column in self._columns

    def get(self, time_ns: int, column: str) -> bytes | None:
        """Return the encoded image in `column` at `time_ns`, or None if there is none."""
        if time_ns not in self._row_indices:
            return None
        with self._lock:
            row_group = self._file.read_row_group(self._row_indices[time_ns], [column], use_threads=False)
        blob: bytes | None = row_group[column][0].as_py()
        return blob

    def read(self, time_ns: int, column: str) -> bytes:
        """Return the encoded image in `column` at `time_ns`. Raises KeyError if there is none."""
        blob = self.get(time_ns, column)
        if blob is None:
            raise KeyError(f"no {column} at {time_ns} ns")
        return blob
