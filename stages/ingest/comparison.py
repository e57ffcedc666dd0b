"""Comparison of an export with stored source layers, for segments that were ingested without a content digest."""

import zlib
from collections.abc import Iterator
from dataclasses import astuple
from functools import cached_property
from pathlib import Path
from typing import Self

import cv2
import numpy as np

from splatlabel.common.array_types import Float32Array, Float64Array
from splatlabel.common.concurrency import sample_evenly
from splatlabel.common.pipeline.records import Manifest
from splatlabel.common.rrd import video
from splatlabel.common.rrd.scan_reader import ScanReader
from splatlabel.common.storage.store import Store
from splatlabel.stages.ingest import IngestSettings, content
from splatlabel.stages.ingest.capture import Capture
from splatlabel.stages.ingest.conversion import write_capture_layers

_THUMBNAIL_SIZE = (16, 12)
_COLOUR_TOLERANCE = 8
"""Per thumbnail pixel, in 8-bit levels. It covers the differences between two AV1 encodings of one image."""
_CAMERA_TOLERANCE = 1e-5
_MATCHED_THUMBNAIL_COUNT = 32


class IngestedScan:
    """The decoded content of an export's source layers. The files' bytes differ between any two conversions."""

    def __init__(self, segment: str, layer_paths: dict[str, Path]) -> None:
        self._reader = ScanReader(segment, {layer: (path, str(path)) for layer, path in layer_paths.items()})

    @classmethod
    def from_capture(cls, capture: Capture, segment: str, crf: int, scratch_directory: Path) -> Self:
        layer_paths: dict[str, Path] = {}

        def create_layer_path(layer: str) -> Path:
            return layer_paths.setdefault(layer, scratch_directory / f"{layer}.rrd")

        scratch_directory.mkdir(parents=True, exist_ok=True)
        settings = IngestSettings(crf=crf, check_geometry=False)
        write_capture_layers(capture, segment, create_layer_path, scratch_directory, settings)
        return cls(segment, layer_paths)

    @classmethod
    def from_manifest(cls, store: Store, segment: str, manifest: Manifest, scratch_directory: Path) -> Self | None:
        """Open the layers in the `ingest` manifest of `segment`, or return None if one is missing."""
        paths = {layer: store.fetch(file.key, scratch_directory) for layer, file in manifest.files.items()}
        existing_paths = {layer: path for layer, path in paths.items() if path}
        return cls(segment, existing_paths) if paths and existing_paths == paths else None

    def is_equivalent(self, other: Self) -> bool:
        """Return whether both have the same content: depth exactly, and colour up to the encoding error."""
        return (
            self._reader.read_frame_names("wide") == other._reader.read_frame_names("wide")
            and np.array_equal(self._reader.world_up, other._reader.world_up)
            and _is_close(self._read_cameras(), other._read_cameras(), _CAMERA_TOLERANCE)
            and self._depth_checksums == other._depth_checksums
            and list(self._iter_auxiliary_checksums()) == list(other._iter_auxiliary_checksums())
            and _is_close(self._thumbnails, other._thumbnails, _COLOUR_TOLERANCE)
        )

    def is_same_capture(self, other: Self) -> bool:
        """Apply the criterion of `content.is_same_capture` to decoded images."""
        depth_sketches = ({"depth": content.compute_sketch(scan._depth_checksums)} for scan in (self, other))
        if content.is_same_capture(*depth_sketches):
            return True
        shorter, longer = sorted((self._thumbnails, other._thumbnails), key=len)
        textured = [thumbnail for thumbnail in shorter if np.ptp(thumbnail, axis=0).max() > 4 * _COLOUR_TOLERANCE]
        samples = sample_evenly(textured, _MATCHED_THUMBNAIL_COUNT)
        match_count = sum(abs(longer - sample).max(axis=(1, 2)).min() <= _COLOUR_TOLERANCE for sample in samples)
        return bool(samples) and bool(match_count >= content.MIN_SHARED_FRACTION * len(samples))

    @cached_property
    def _depth_checksums(self) -> list[int]:
        lidar = self._reader.lidar
        return [zlib.crc32(lidar[row].depth_m.tobytes()) for row in range(len(lidar.times_ns))]

    @cached_property
    def _thumbnails(self) -> Float32Array:
        """(frame count, pixel count, 3) RGB."""
        images = map(video.convert_to_rgb, self._reader.decode_video("wide"))
        thumbnails = [cv2.resize(rgb, _THUMBNAIL_SIZE, interpolation=cv2.INTER_AREA) for rgb in images]
        return np.array(thumbnails, np.float32).reshape(len(thumbnails), -1, 3)

    def _iter_auxiliary_checksums(self) -> Iterator[int]:
        """Yield the checksum of each confidence image, laser depth image and user mask."""
        lidar = self._reader.lidar
        laser = self._reader.laser
        yield from (zlib.crc32(lidar[row].confidence.tobytes()) for row in range(len(lidar.times_ns)))
        yield from (zlib.crc32(laser.read_depth_m(row).tobytes()) for row in range(len(laser.times_ns)))
        masks = self._reader.user_masks
        yield from (zlib.crc32(masks[row]) for row in range(len(masks)))

    def _read_cameras(self) -> Float64Array:
        """Return the intrinsics and the flattened pose of each tracked frame, one row per frame."""
        times_ns = np.union1d(self._reader.get_video_times_ns("wide"), self._reader.lidar.times_ns)
        cameras = filter(None, self._reader.get_cameras("wide", times_ns))
        return np.array([[*astuple(camera.pinhole), *camera.world_from_camera.ravel()] for camera in cameras])


def _is_close(first: Float32Array | Float64Array, second: Float32Array | Float64Array, tolerance: float) -> bool:
    return first.shape == second.shape and np.allclose(first, second, atol=tolerance)
