"""Read access to the output of `select`, for every later stage."""

import json
import threading
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from splatlabel.common.array_types import BoolArray, Float64Array, UInt8Array
from splatlabel.common.image import codecs
from splatlabel.common.image.border_mask import BorderMask
from splatlabel.common.pipeline import artifacts
from splatlabel.common.pipeline.artifacts import SelectResult
from splatlabel.common.pipeline.job import Job
from splatlabel.common.pipeline.label_format import DEFAULT_LABEL_FORMAT, LabelFormat
from splatlabel.common.scan.frame_names import format_default_frame_name
from splatlabel.common.scan.frames import Frame, Stream, load_frames
from splatlabel.common.scan.image_table import ImageTableReader
from splatlabel.common.scan.lidar import Lidar

VIEW_IMAGE_COLUMNS = ("rgb", "lidar", "confidence")
USER_MASK_COLUMN = "user_mask"
"""Only the wide table of a scan with masks has this column."""


class Views:
    """Frames and their images. Each image table is fetched on first use."""

    def __init__(
        self, job: Job[Any], frames: list[Frame] | None = None, label_format: LabelFormat = DEFAULT_LABEL_FORMAT
    ) -> None:
        """`frames` overrides the frames that `select` wrote, to supply refined poses.

        The wide frames and their images get the size of `label_format`.
        """
        self._job = job
        self._label_format = label_format
        self._image_tables: dict[Stream, ImageTableReader] = {}
        self._lock = threading.Lock()
        frames = frames or load_frames(job.fetch_input("select", artifacts.FRAMES))
        size = label_format.size
        self.frames = [
            replace(frame, camera=frame.camera.scale_to_long_side(size)) if size and frame.stream == "wide" else frame
            for frame in frames
        ]

    @cached_property
    def world_up(self) -> Float64Array:
        """(3,) unit vector in the world frame."""
        return np.array(self._job.get_result(SelectResult).world_up, np.float64)

    @property
    def segment(self) -> str:
        return self._job.segment

    def get_frame_name(self, frame: Frame) -> str:
        """Return the name of a wide frame: that of its colour image in an export, or else its timestamp."""
        return self._frame_names.get(str(frame.time_ns)) or format_default_frame_name(frame.time_ns)

    @cached_property
    def _frame_names(self) -> dict[str, str]:
        return dict(json.loads(self._job.fetch_input("select", artifacts.FRAME_NAMES).read_text()))

    def get_border(self, frame: Frame) -> BorderMask:
        return self._border if frame.stream == "wide" else BorderMask()

    @cached_property
    def _border(self) -> BorderMask:
        if not self._job.has_input("select", artifacts.VALID_MASK):
            return BorderMask()
        mask_path = self._job.fetch_input("select", artifacts.VALID_MASK)
        return BorderMask(codecs.decode_grey(mask_path.read_bytes()) > 0)

    def get_chosen_frames(self, stream: Stream) -> list[Frame]:
        return [frame for frame in self.frames if frame.stream == stream and frame.chosen]

    def get_labelled_frames(self, stream: Stream) -> list[Frame]:
        include_all = stream == "ultrawide" or self._label_format.frames == "all"
        return [frame for frame in self.frames if frame.stream == stream and (frame.chosen or include_all)]

    def get_training_frames(self, stream: Stream) -> list[Frame]:
        return [frame for frame in self.get_chosen_frames(stream) if frame.is_training]

    def get_image_table(self, stream: Stream) -> ImageTableReader:
        with self._lock:
            if stream not in self._image_tables:
                name = self._label_format.table_name if stream == "wide" else artifacts.get_image_table_name(stream)
                self._image_tables[stream] = ImageTableReader(self._job.fetch_input("select", name))
        return self._image_tables[stream]

    def read_rgb(self, frame: Frame) -> UInt8Array:
        return codecs.decode_rgb(self.get_image_table(frame.stream).read(frame.time_ns, "rgb"))

    def read_lidar(self, frame: Frame) -> Lidar:
        table = self.get_image_table(frame.stream)
        return Lidar.from_encoded(table.read(frame.time_ns, "lidar"), table.read(frame.time_ns, "confidence"))

    def has_lidar(self, frame: Frame) -> bool:
        """Return whether `read_lidar` can read `frame`. It can for every chosen wide frame."""
        return frame.stream != "ultrawide" and bool(self.get_image_table(frame.stream).get(frame.time_ns, "confidence"))

    def read_user_mask(self, frame: Frame) -> BoolArray | None:
        """Return the user's mask of `frame`, which is true on moving pixels, or None if the frame has none.

        It has the frame's field of view, at any resolution.
        """
        table = self.get_image_table(frame.stream)
        encoded_mask = table.get(frame.time_ns, USER_MASK_COLUMN) if table.has_column(USER_MASK_COLUMN) else None
        return None if encoded_mask is None else codecs.decode_grey(encoded_mask) > 0
