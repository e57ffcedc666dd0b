"""A labelled scan's index: its frames, and the byte range of each of their images in the layers.

With the index, an image is one ranged read from a directory or object storage, without a server or Rerun.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from isal import isal_zlib
from numpy.typing import NDArray

from splatlabel.common.array_types import BoolArray, Float64Array
from splatlabel.common.errors import InputError
from splatlabel.common.geometry.camera import Camera, Pinhole
from splatlabel.common.layers.registry import INDEXED_IMAGE_NAMES, Series
from splatlabel.common.pipeline.records import Record
from splatlabel.common.storage.store import Store

DEFAULT_MIN_CONFIDENCE = 128
"""Occlusion boundaries and specular surfaces have a lower confidence than this."""
BYTE_RANGE_DTYPE = np.dtype(
    [("offset", "<i8"), ("length", "<u4"), ("unpacked", "<u4"), ("start", "<u4"), ("size", "<u4"), ("crc", "<u4")]
)
"""The `length` bytes at `offset` are the image. If `unpacked` is not 0, they are instead an LZ4 block that decompresses
to that many bytes, of which the image is the `size` bytes at `start`."""
INDEX_ROW_DTYPE = np.dtype(
    [
        ("time_ns", "<i8"),
        ("sharpness", "<f4"),
        ("trusted_share", "<f4"),
        ("held_out", "?"),
        ("fx_fy_cx_cy", "<f8", 4),
        ("width_height", "<i4", 2),
        ("world_from_camera", "<f8", (3, 4)),
        *((image_name, BYTE_RANGE_DTYPE) for image_name in INDEXED_IMAGE_NAMES),
    ]
)
"""One frame. A missing image has a `length` of 0."""
IndexRows = NDArray[np.void]

_METADATA_KEY = b"splatlabel"
_FRAME_COLUMNS = [name for name in INDEX_ROW_DTYPE.names or () if name not in INDEXED_IMAGE_NAMES]
_IMAGE_COLUMNS = [f"{name}.{field}" for name in INDEXED_IMAGE_NAMES for field in BYTE_RANGE_DTYPE.names or ()]


def compute_trusted_fraction(confidence: NDArray[Any]) -> float:
    """Return the `trusted_share` of a frame with the image `confidence`."""
    return int(np.count_nonzero(confidence >= DEFAULT_MIN_CONFIDENCE)) / confidence.size


def compute_checksum(content: bytes | memoryview) -> int:
    return int(isal_zlib.crc32(content))


class IndexSummary(Record):
    """The index's metadata, which describes the whole scan."""

    fingerprint: str
    flags: list[str]
    scores: dict[str, float]
    split: str | None
    """The corpus's official split: `Training` or `Validation`."""
    visit_id: str | None
    world_up: list[float]
    voxel_m: float
    splat_crc: dict[str, int]
    """The CRC-32 of each splat file, by extension."""
    layers: dict[Series, dict[str, str]]
    """The layer that contains each image, by series and image name."""

    @property
    def has_motion_mask(self) -> bool:
        return any("motion" in image_layers for image_layers in self.layers.values())


@dataclass(frozen=True, eq=False)
class ScanIndex:
    summary: IndexSummary
    rows: Mapping[Series, IndexRows]
    """In time order."""
    frame_names: Mapping[Series, Sequence[str]]
    """Each frame's name in the user's export, or an empty string."""

    def save(self, path: Path) -> None:
        rows = np.concatenate(list(self.rows.values()))
        columns = {
            "series": [series for series, series_rows in self.rows.items() for _ in series_rows],
            "name": [name for series in self.rows for name in self.frame_names[series]],
            **{column: _convert_to_arrow(_get_field(rows, column)) for column in _FRAME_COLUMNS + _IMAGE_COLUMNS},
        }
        table = pa.table(columns).replace_schema_metadata({_METADATA_KEY: self.summary.model_dump_json()})
        pq.write_table(table, path, use_dictionary=False, write_statistics=False, store_schema=True)

    @classmethod
    def parse(cls, content: bytes, url: str) -> Self:
        try:
            table = pq.ParquetFile(pa.BufferReader(content), pre_buffer=False).read(use_threads=False)
            summary = IndexSummary.parse(table.schema.metadata[_METADATA_KEY], url)
            rows = _read_rows(table)
            row_series = np.asarray(table["series"])
            row_names = np.asarray(table["name"])
        except (pa.ArrowException, OSError, KeyError, TypeError, ValueError) as error:
            raise InputError(f"{url}: damaged", "repair it with `splatlabel verify` and `splatlabel run`") from error
        assert summary
        masks = {series: row_series == series for series in summary.layers}
        return cls(
            summary,
            rows={series: select_rows(rows, mask) for series, mask in masks.items()},
            frame_names={series: row_names[mask].tolist() for series, mask in masks.items()},
        )


def select_rows(rows: IndexRows, mask: BoolArray) -> IndexRows:
    """Return `rows[mask]`. NumPy would copy a structured array field by field, which is several times slower."""
    return rows.view(f"V{rows.itemsize}")[mask].view(rows.dtype)


def _read_rows(table: pa.Table) -> IndexRows:
    rows = np.zeros(len(table), INDEX_ROW_DTYPE)
    (batch,) = table.combine_chunks().to_batches()  # a chunked array has several times the overhead per column
    columns = dict(zip(batch.schema.names, batch.columns, strict=True))
    # An index lacks the columns of any image that joined the registry after it was written.
    for column in [*_FRAME_COLUMNS, *columns.keys() & _IMAGE_COLUMNS]:
        field = _get_field(rows, column)
        values = columns[column].flatten() if field.ndim > 1 else columns[column]
        field[...] = values.to_numpy(zero_copy_only=False).reshape(field.shape)
    return rows


def _get_field(rows: IndexRows, column: str) -> NDArray[Any]:
    """Return a view of the field of `rows` that a column such as `time_ns` or `depth.offset` stores."""
    name, _, subfield = column.partition(".")
    return rows[name][subfield] if subfield else rows[name]


def _convert_to_arrow(values: NDArray[Any]) -> pa.Array:
    return pa.FixedSizeListArray.from_arrays(values.ravel(), values[0].size) if values.ndim > 1 else pa.array(values)


def set_row_camera(row: np.void, camera: Camera) -> None:
    pinhole = camera.pinhole
    row["fx_fy_cx_cy"] = pinhole.fx, pinhole.fy, pinhole.cx, pinhole.cy
    row["width_height"] = pinhole.size
    row["world_from_camera"] = camera.world_from_camera[:3]


def get_row_camera(row: np.void) -> Camera:
    world_from_camera: Float64Array = np.r_[row["world_from_camera"], [[0, 0, 0, 1]]]
    return Camera(Pinhole(*row["fx_fy_cx_cy"].tolist(), *row["width_height"].tolist()), world_from_camera)


def read_images(store: Store, locations: Sequence[tuple[str, np.void]]) -> list[bytes]:
    """Return the encoded image at each pair of store key and byte range. The CRC rejects another run's bytes."""
    ranges = [
        (key, int(byte_range["offset"]), int(byte_range["offset"] + byte_range["length"]))
        for key, byte_range in locations
    ]
    images = []
    for (key, byte_range), content in zip(locations, store.read_ranges(ranges), strict=True):
        image = _extract_image(content or b"", byte_range)
        if compute_checksum(image) != byte_range["crc"]:
            raise make_stale_index_error(store, key)
        images.append(image)
    return images


def make_stale_index_error(store: Store, key: str) -> InputError:
    return InputError(
        f"{store.get_url(key)}: replaced, removed or damaged since the scan's index was read",
        "open the scan again, and if the error persists, repair it with `splatlabel verify` and `splatlabel run`",
    )


def _extract_image(content: bytes, byte_range: np.void) -> bytes:
    """Return the image in `content`, or no bytes if its LZ4 block is corrupt."""
    if not byte_range["unpacked"]:
        return content
    try:
        block = pa.decompress(content, int(byte_range["unpacked"]), codec="lz4_raw")
    except (pa.ArrowException, OSError):
        return b""
    start = int(byte_range["start"])
    return bytes(block[start : start + int(byte_range["size"])])
