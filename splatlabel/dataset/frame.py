"""Reading and decoding one frame's images and camera."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple, Self, get_args

import numpy as np

from splatlabel.common.array_types import BoolArray, Float32Array, UInt8Array
from splatlabel.common.errors import InputError
from splatlabel.common.geometry.camera import Camera
from splatlabel.common.image import codecs
from splatlabel.common.image.laser_normals import compute_edge_mask, compute_laser_normals
from splatlabel.common.image.ops import apply_mask, get_image_size
from splatlabel.common.image.resize import resize_depth
from splatlabel.common.layers import index
from splatlabel.common.layers.filters import validate_choice
from splatlabel.common.layers.registry import Series
from splatlabel.common.scan.lidar import Lidar
from splatlabel.common.storage.keys import get_layer_key
from splatlabel.common.storage.store import Store

CameraName = Literal["wide", "ultrawide"]
LabelTarget = Literal["splat", "per_frame", "laser"]

TARGET_IMAGES: dict[LabelTarget, tuple[str, ...]] = {
    "splat": ("depth", "normals", "confidence"),
    "per_frame": ("per_frame", "normals", "confidence"),
    "laser": ("depth",),
}
"""The images of each target. Per-frame depth uses the splat's normals and confidence; the laser's are computed."""


@dataclass(frozen=True, kw_only=True, eq=False)
class Labels:
    """Label images of the camera's size. All are 0 where there is no label."""

    camera: Camera
    depth_m: Float32Array
    """(H, W) z-depth."""
    normals: Float32Array
    """(H, W, 3) in the camera frame, pointing away from the camera."""
    confidence: UInt8Array
    """(H, W); 255 is the highest."""

    @property
    def mask(self) -> BoolArray:
        return self.depth_m > 0

    def trusted(self, min_confidence: int = index.DEFAULT_MIN_CONFIDENCE) -> Self:
        """Return a copy whose labels are 0 where the confidence is below `min_confidence`."""
        return self._mask_labels(self.compute_trusted_mask(min_confidence))

    def compute_trusted_mask(self, min_confidence: int) -> BoolArray:
        return (self.confidence >= min_confidence) & self.mask

    def _mask_labels(self, is_kept: BoolArray) -> Self:
        return replace(
            self,
            depth_m=apply_mask(self.depth_m, is_kept),
            normals=apply_mask(self.normals, is_kept),
            confidence=apply_mask(self.confidence, is_kept),
        )


@dataclass(frozen=True, kw_only=True, eq=False)
class LabelledFrame(Labels):
    time_ns: int
    """The video frame's `video_time`."""
    rgb: UInt8Array | None
    """(H, W, 3)."""
    lidar: Lidar | None
    """At the sensor's resolution."""
    motion_mask: BoolArray | None = None
    """(H, W), true outside the static scene. None for a laser frame, and for a scan without that layer."""

    def exclude_moving(self) -> Self:
        """Return a copy whose labels are 0 in `motion_mask`."""
        return self._mask_labels(self.compute_static_mask())

    def compute_static_mask(self) -> BoolArray:
        if self.motion_mask is None:
            raise InputError(
                f"the frame at time_ns={self.time_ns} has no motion mask",
                "use a target other than 'laser'; if an earlier version labelled the scan, `splatlabel run` adds one",
            )
        return ~self.motion_mask


@dataclass(frozen=True, kw_only=True, eq=False)
class RenderedView(Labels):
    rgb: UInt8Array
    """(H, W, 3): the splat's colour, also where there is no label."""


class FrameLocation(NamedTuple):
    """Where a frame's images are stored."""

    segment: str
    layers: Mapping[str, str]
    """The layer that contains each image, by image name."""
    row: np.void
    """The frame's row of the index."""


def get_series(camera: CameraName, target: LabelTarget) -> Series:
    validate_choice("camera", camera, get_args(CameraName))
    validate_choice("target", target, get_args(LabelTarget))
    if target != "splat" and camera != "wide":
        raise InputError(f"target={target!r}: only the wide camera has it", "use camera='wide' or target='splat'")
    return "laser" if target == "laser" else camera


def has_images(rows: index.IndexRows, image_names: Collection[str]) -> BoolArray:
    """Return for each of `rows` whether its frame has all of `image_names`."""
    return np.asarray(np.logical_and.reduce([rows[name]["length"] > 0 for name in image_names]))


def read_blobs(store: Store, frames: Sequence[FrameLocation], image_names: Collection[str]) -> list[dict[str, bytes]]:
    """Return those of `image_names` that each frame has, encoded. One batched read hides object storage's latency."""
    names_per_frame = [[name for name in image_names if frame.row[name]["length"]] for frame in frames]
    locations = [
        (get_layer_key(frame.layers[name], frame.segment), frame.row[name])
        for frame, names in zip(frames, names_per_frame, strict=True)
        for name in names
    ]
    blobs = iter(index.read_images(store, locations))
    return [{name: next(blobs) for name in names} for names in names_per_frame]


def decode_frame(row: np.void, blobs: Mapping[str, bytes], *, with_normals: bool = True) -> LabelledFrame:
    """Without `with_normals`, the frame's `normals` is an empty array."""
    camera = index.get_row_camera(row)
    depth_m = codecs.decode_depth(blobs.get("per_frame") or blobs["depth"])
    if get_image_size(depth_m) != camera.pinhole.size:
        depth_m = resize_depth(depth_m, camera.pinhole.size)
    if not with_normals:
        normals = np.zeros((0, 0, 3), np.float32)
    elif "normals" in blobs:
        normals = codecs.decode_normals(blobs["normals"])
    else:
        normals = compute_laser_normals(depth_m, camera.pinhole, compute_edge_mask(depth_m))
    confidence = codecs.decode_grey(blobs["confidence"]) if "confidence" in blobs else (depth_m > 0) * np.uint8(255)
    return LabelledFrame(
        camera=camera,
        depth_m=depth_m,
        normals=normals,
        confidence=confidence,
        time_ns=int(row["time_ns"]),
        rgb=codecs.decode_rgb(blobs["rgb"]) if "rgb" in blobs else None,
        lidar=Lidar.from_encoded(blobs["lidar"], blobs["lidar_confidence"]) if "lidar" in blobs else None,
        motion_mask=codecs.decode_grey(blobs["motion"]) > 0 if "motion" in blobs else None,
    )
