"""The table of a scan's frames: timestamp, camera and selection state."""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from splatlabel.common.geometry.camera import Camera, Pinhole

Stream = Literal["wide", "ultrawide", "lidar"]
CAMERAS: tuple[Stream, ...] = ("wide", "ultrawide")


@dataclass(frozen=True, kw_only=True)
class Frame:
    """A frame with a known pose."""

    stream: Stream
    time_ns: int
    """The exact `video_time` of the frame's row in the source."""
    camera: Camera
    """Wide frames have the labels' resolution; ultrawide frames are rectified."""
    chosen: bool = True
    """Selected for labelling."""
    held_out: bool = False
    """Labelled, but used neither for fusion nor for fitting."""

    @property
    def is_training(self) -> bool:
        return self.chosen and not self.held_out


def save_frames(path: Path, frames: Iterable[Frame]) -> None:
    pq.write_table(pa.Table.from_pylist([_convert_to_row(frame) for frame in frames]), path)


def _convert_to_row(frame: Frame) -> dict[str, object]:
    pinhole = frame.camera.pinhole
    return {
        "stream": frame.stream,
        "time_ns": frame.time_ns,
        "chosen": frame.chosen,
        "held_out": frame.held_out,
        "world_from_camera": frame.camera.world_from_camera.ravel(),
        "fx_fy_cx_cy": [float(value) for value in (pinhole.fx, pinhole.fy, pinhole.cx, pinhole.cy)],
        "width_height": pinhole.size,
    }


def load_frames(path: Path) -> list[Frame]:
    frames = []
    for row in pq.ParquetFile(path).read().to_pylist():
        pinhole = Pinhole(*row.pop("fx_fy_cx_cy"), *row.pop("width_height"))
        camera = Camera(pinhole, np.reshape(row.pop("world_from_camera"), (4, 4)))
        frames.append(Frame(camera=camera, **row))
    return frames
