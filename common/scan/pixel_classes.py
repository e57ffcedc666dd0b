"""The pixels at which a frame does not show the static, diffuse scene, as `fuse` classified them."""

from enum import IntEnum
from typing import Any

import numpy as np

from splatlabel.common.array_types import BoolArray, UInt8Array
from splatlabel.common.image import codecs
from splatlabel.common.image.resize import resize_nearest
from splatlabel.common.pipeline import artifacts
from splatlabel.common.pipeline.job import Job
from splatlabel.common.scan.frames import CAMERAS, Frame
from splatlabel.common.scan.image_table import ImageTableReader

CLASS_COLUMN = "classes"
_MOTION_MARGIN_FRACTION = 6 / 256  # of the long side


class PixelClass(IntEnum):
    STATIC = 0
    MOVING = 1
    """Not part of the static scene, and measured by the frame's LiDAR."""
    UNMEASURED = 2
    """Not part of the static scene, and without a measurement of its own, such as a finger in front of the lens."""
    SPECULAR = 3
    """A mirror or screen that the mesh has a patch for. The LiDAR is wrong there."""
    SUSPECTED_MIRROR = 4
    """Probably a mirror, whose plane is not known."""
    LIDAR_OUTLIER = 5
    """Static by its colour, but most other views measured a slightly different depth."""
    USER_MASKED = 6
    """In the user's mask. Unlike the other classes, its outline is exact."""


def compute_motion_mask(classes: UInt8Array) -> BoolArray:
    return np.asarray(
        (classes == PixelClass.MOVING.value)
        | (classes == PixelClass.UNMEASURED.value)
        | (classes == PixelClass.USER_MASKED.value)
    )


def compute_specular_mask(classes: UInt8Array) -> BoolArray:
    return np.asarray((classes == PixelClass.SPECULAR.value) | (classes == PixelClass.SUSPECTED_MIRROR.value))


def compute_motion_margin(image: UInt8Array | BoolArray) -> int:
    """Return how far, in pixels of `image`, a moving object and its blur in the LiDAR may extend beyond its mask."""
    return round(_MOTION_MARGIN_FRACTION * int(max(image.shape)))


class PixelClassReader:
    def __init__(self, job: Job[Any]) -> None:
        names = {stream: artifacts.get_class_table_name(stream) for stream in CAMERAS}
        self._tables = {
            stream: ImageTableReader(job.fetch_input("fuse", name))
            for stream, name in names.items()
            if job.has_input("fuse", name)
        }

    def read(self, frame: Frame, size: tuple[int, int]) -> UInt8Array | None:
        """Return the `PixelClass` of each pixel of `frame` at `size`, or None if all are `STATIC`."""
        table = self._tables.get(frame.stream)
        blob = table.get(frame.time_ns, CLASS_COLUMN) if table else None
        return None if blob is None else resize_nearest(codecs.decode_grey(blob), size)
