"""Reading and rendering one labelled scan."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Literal

import numpy as np

from splatlabel.common.array_types import Float64Array
from splatlabel.common.device import choose_device
from splatlabel.common.errors import InputError
from splatlabel.common.geometry.camera import Camera
from splatlabel.common.layers import index
from splatlabel.common.layers.filters import ScanFilter, ScanSelection, validate_choice
from splatlabel.common.layers.registry import Series
from splatlabel.common.process_settings import prefer_openmp_threading
from splatlabel.common.scan.frame_names import format_default_frame_name
from splatlabel.common.storage.keys import get_splat_key
from splatlabel.common.storage.store import Store
from splatlabel.dataset.frame import (
    TARGET_IMAGES,
    CameraName,
    FrameLocation,
    LabelledFrame,
    LabelTarget,
    RenderedView,
    decode_frame,
    get_series,
    has_images,
    read_blobs,
)
from splatlabel.dataset.index_loader import iter_selected_scans

if TYPE_CHECKING:
    from splatlabel.common.splat.label_renderer import LabelRenderer

_MAX_SIDE_PX = 8192


@dataclass(frozen=True, kw_only=True, eq=False)
class FrameInfo:
    """A frame's metadata. `LabelledScan.read` loads its images."""

    name: str
    """The name of an export's colour image, or else `time_ns` in 13 digits."""
    time_ns: int
    camera: Camera
    """The camera that the labels were rendered with."""
    sharpness: float
    held_out: bool
    """Whether the frame was excluded from fusion and fitting."""
    _row: np.void = field(repr=False)
    _series: Series = field(repr=False)
    _target: LabelTarget = field(repr=False)

    def has_image(self, image_name: str) -> bool:
        """Return whether `LabelledScan.read_encoded_images` has `image_name` for this frame."""
        return bool(self._row[image_name]["length"])


class LabelledScan:
    """A published scan, as `open_scan` returns it."""

    def __init__(self, store: Store, segment: str, scan_index: index.ScanIndex, *, device: str = "auto") -> None:
        self._store = store
        self._index = scan_index
        self._device = device
        self.segment = segment
        self.fingerprint: str = scan_index.summary.fingerprint
        """Identifies the run that published the scan."""
        self.flags: list[str] = scan_index.summary.flags
        self.scores: dict[str, float] = scan_index.summary.scores
        """By names such as `held_out_lidar.splat_median_mm`."""
        self.has_motion_mask: bool = scan_index.summary.has_motion_mask
        """False if an earlier version labelled the scan."""
        self.world_up: list[float] = scan_index.summary.world_up
        self.voxel_m: float = scan_index.summary.voxel_m
        """The voxel size of the TSDF fusion."""

    def frames(self, camera: CameraName = "wide", *, target: LabelTarget = "splat") -> list[FrameInfo]:
        """Return the frames of `camera` that have the `target` labels, in time order."""
        series = get_series(camera, target)
        if series not in self._index.rows:
            return []
        rows = self._index.rows[series]
        has_labels = has_images(rows, TARGET_IMAGES[target])
        return [
            FrameInfo(
                name=name or format_default_frame_name(row["time_ns"]),
                time_ns=int(row["time_ns"]),
                camera=index.get_row_camera(row),
                sharpness=float(row["sharpness"]),
                held_out=bool(row["held_out"]),
                _row=row,
                _series=series,
                _target=target,
            )
            for row, name, is_labelled in zip(rows, self._index.frame_names[series], has_labels, strict=True)
            if is_labelled
        ]

    def read(self, frame: FrameInfo) -> LabelledFrame:
        """Return the images of `frame`, with its labels unmasked. `LabelledFrame.trusted` masks them."""
        image_names = ["rgb", "lidar", "lidar_confidence", "motion", *TARGET_IMAGES[frame._target]]
        return decode_frame(frame._row, self.read_encoded_images(frame, image_names))

    def read_encoded_images(self, frame: FrameInfo, image_names: Sequence[str]) -> dict[str, bytes]:
        """Return the stored bytes of those of `image_names` that `frame` has: a JPEG for `rgb`, and otherwise PNGs."""
        location = FrameLocation(self.segment, self._index.summary.layers[frame._series], frame._row)
        return read_blobs(self._store, [location], image_names)[0]

    def read_splat_file(self, extension: Literal["ply", "safetensors"]) -> bytes:
        if extension not in self._index.summary.splat_crc:
            raise InputError(
                f"{self._store.uri}: the splat of {self.segment} is not in this copy", "use the original store"
            )
        key = get_splat_key(self.segment, extension)
        content = self._store.read(key) or b""
        if index.compute_checksum(content) != self._index.summary.splat_crc[extension]:
            raise index.make_stale_index_error(self._store, key)
        return content

    def render(self, camera: Camera) -> RenderedView:
        """Render the splat's colour and labels for any camera. Unlike stored labels, no sensor data checks them."""
        with prefer_openmp_threading():
            labels = self._renderer(_validate_camera(camera))
        return RenderedView(
            camera=camera, depth_m=labels.depth_m, normals=labels.normals, confidence=labels.confidence, rgb=labels.rgb
        )

    @cached_property
    def _renderer(self) -> "LabelRenderer":
        # These import torch, which reading does not need.
        from splatlabel.common.splat.gaussians import Splat
        from splatlabel.common.splat.label_renderer import LabelRenderer

        device = choose_device(self._device)
        if device == "cuda":
            from splatlabel.common.splat.raster.cuda import require_kernels

            require_kernels()
        return LabelRenderer(*Splat.parse(self.read_splat_file("safetensors"), device))


def _validate_camera(camera: Camera) -> Camera:
    """Return `camera` with a float64 pose."""
    world_from_camera = np.asarray(camera.world_from_camera, np.float64)
    if not _is_rigid_transform(world_from_camera):
        raise InputError("world_from_camera is not a pose", "give a 4x4 rigid transform, with its position in metres")
    pinhole = camera.pinhole
    has_valid_size = all(isinstance(side, int | np.integer) and 0 < side <= _MAX_SIDE_PX for side in pinhole.size)
    if not (has_valid_size and np.isfinite(pinhole.to_matrix()).all() and min(pinhole.fx, pinhole.fy) > 0):
        raise InputError(
            f"{pinhole} is not a valid pinhole",
            f"give focal lengths above 0, and an integer width and height of 1 to {_MAX_SIDE_PX} pixels",
        )
    return Camera(pinhole, world_from_camera)


def _is_rigid_transform(matrix: Float64Array) -> bool:
    if matrix.shape != (4, 4) or not np.isfinite(matrix).all() or not np.allclose(matrix[3], [0, 0, 0, 1]):
        return False
    rotation = matrix[:3, :3]
    return bool(np.allclose(rotation.T @ rotation, np.eye(3), atol=1e-3) and np.linalg.det(matrix) > 0)


def open_scan(uri: str | os.PathLike[str], segment: str | None = None, *, device: str = "auto") -> LabelledScan:
    """Open a labelled scan, whether or not it is flagged.

    Args:
        uri: The `out` of a run: a directory or an `s3://` URI.
        segment: The scan's id. Optional if the store has only one labelled scan.
        device: `auto`, `cpu` or `cuda`, for `LabelledScan.render`.
    """
    store = Store(os.fspath(uri))
    validate_choice("device", device, ("auto", "cpu", "cuda"))
    segments = None if segment is None else [str(segment)]
    scans = iter_selected_scans(store, ScanSelection(ScanFilter(allow_flags=["all"])), segments, include_skipped=True)
    first_segment, scan_index = next(scans)
    if second_scan := next(scans, None):
        second_segment, _ = second_scan
        raise InputError(
            f"{store.uri} has several labelled scans", f"name one, such as {first_segment} or {second_segment}"
        )
    return LabelledScan(store, first_segment, scan_index, device=device)
