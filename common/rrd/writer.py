"""Building Rerun chunks in the corpus's encodings, and writing them to layer files."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import batched
from pathlib import Path
from typing import Any, Literal

import numpy as np
import pyarrow as pa
import rerun as rr
from rerun.chunk import Chunk
from rerun.error_utils import catch_and_log_exceptions
from scipy.spatial.transform import Rotation

from splatlabel.common.array_types import Float64Array
from splatlabel.common.errors import InputError, TransientError
from splatlabel.common.geometry.camera import Pinhole
from splatlabel.common.rrd.entities import APPLICATION_ID, TIMELINE, WORLD
from splatlabel.common.rrd.reader import LayerFile

ImageEncoding = Literal["depth", "png", "jpeg"]
IMAGES_PER_CHUNK = 16
"""Small, so that reading one frame loads few others."""
_DEPTH_UNITS_PER_METRE = 1000.0
_DEPTH_DISPLAY_RANGE_MM = (0.0, 4000.0)


@contextmanager
def enable_strict_mode() -> Iterator[None]:
    """Make Rerun raise on a malformed component, which by default it drops with a warning.

    This affects the current thread only, unlike `rr.set_strict_mode`. It also works as a decorator.
    """
    with catch_and_log_exceptions(strict=True):
        yield


@enable_strict_mode()
def _build_next_chunk(chunks: Iterator[Chunk]) -> Chunk | None:
    return next(chunks, None)


def write_layer(path: Path, segment: str, chunks: Iterable[Chunk]) -> int:
    """Write `chunks` to `path` as the recording `segment`, and return the number of chunks read back from it.

    If `chunks` is a generator, it runs in strict mode. Build archetypes there, or under `enable_strict_mode`.
    """
    failures: list[BaseException] = []

    def generate_chunks() -> Iterator[Chunk]:
        # Rerun iterates on its own thread, and would wrap our exceptions and lose their exit codes.
        try:
            chunk_iterator = iter(chunks)
            while (chunk := _build_next_chunk(chunk_iterator)) is not None:
                yield chunk
        except BaseException as error:
            failures.append(error)

    stream = rr.chunk.LazyChunkStream.from_iter(generate_chunks())
    stream.write_rrd(path, application_id=APPLICATION_ID, recording_id=segment)
    if failures:
        raise failures[0]
    try:  # Rerun only warns when its last write fails, and a catalog accepts a truncated file
        return sum(1 for _ in LayerFile(path).iter_batches())
    except InputError as error:
        raise TransientError(f"{path}: the file was not written completely", "free some space on its disk") from error


@enable_strict_mode()
def make_static_chunk(entity: str, *archetypes: rr.AsComponents) -> Chunk:
    batches = [batch for archetype in archetypes for batch in archetype.as_component_batches()]
    return Chunk.from_columns(entity, [], [batch.partition([len(batch.as_arrow_array())]) for batch in batches])


@enable_strict_mode()
def make_temporal_chunk(entity: str, times_ns: Sequence[int] | Any, columns: Iterable[Any]) -> Chunk:
    # Plain integers would be read as seconds, and layers join only on identical nanosecond timestamps.
    time_column = rr.TimeColumn(TIMELINE, duration=np.asarray(times_ns, np.int64).view("timedelta64[ns]"))
    return Chunk.from_columns(entity, [time_column], columns)


def make_blob_array(blobs: Sequence[bytes]) -> pa.Array:
    """Return `blobs` as the Arrow type of Rerun's `Blob` component."""
    offsets = np.cumsum([0, *map(len, blobs)], dtype=np.int32)
    values = np.frombuffer(b"".join(blobs), np.uint8)
    return pa.ListArray.from_arrays(offsets, values, pa.list_(pa.field("item", pa.uint8(), nullable=False)))


def make_image_chunks(entity: str, encoding: ImageEncoding, rows: Iterable[tuple[int, bytes]]) -> Iterator[Chunk]:
    """Yield the chunks of `rows`, each of which is (time_ns, encoded image)."""
    for batch in batched(rows, IMAGES_PER_CHUNK):
        times_ns, blobs = zip(*batch, strict=True)
        yield make_temporal_chunk(entity, times_ns, _make_image_columns(encoding, blobs))


@enable_strict_mode()
def _make_image_columns(encoding: ImageEncoding, blobs: Sequence[bytes]) -> Iterable[Any]:
    media_types = ["image/jpeg" if encoding == "jpeg" else "image/png"] * len(blobs)
    if encoding != "depth":
        return rr.EncodedImage.columns(blob=make_blob_array(blobs), media_type=media_types)
    return rr.EncodedDepthImage.columns(
        blob=make_blob_array(blobs),
        media_type=media_types,
        meter=np.full(len(blobs), _DEPTH_UNITS_PER_METRE),
        depth_range=np.tile(_DEPTH_DISPLAY_RANGE_MM, (len(blobs), 1)),
    )


@enable_strict_mode()
def make_pinhole_chunk(entity: str, times_ns: Sequence[int] | Any, pinholes: Sequence[Pinhole]) -> Chunk:
    columns = rr.Pinhole.columns(
        image_from_camera=np.array([pinhole.to_matrix() for pinhole in pinholes], np.float32),
        resolution=np.array([pinhole.size for pinhole in pinholes], np.float32),
    )
    return make_temporal_chunk(entity, times_ns, columns)


@enable_strict_mode()
def make_pose_chunk(entity: str, times_ns: Sequence[int] | Any, parent_from_child: Float64Array) -> Chunk:
    quaternions_xyzw = Rotation.from_matrix(parent_from_child[:, :3, :3]).as_quat()
    columns = rr.Transform3D.columns(translation=parent_from_child[:, :3, 3], quaternion=quaternions_xyzw)
    return make_temporal_chunk(entity, times_ns, columns)


@enable_strict_mode()
def make_world_axes_chunk(world_up: Float64Array) -> Chunk:
    axis = int(abs(world_up).argmax())
    coordinates = getattr(rr.ViewCoordinates, f"RIGHT_HAND_{'XYZ'[axis]}_{'UP' if world_up[axis] > 0 else 'DOWN'}")
    return make_static_chunk(WORLD, rr.ViewCoordinates(coordinates))
