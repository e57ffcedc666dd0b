"""The depth images of a source layer."""

import struct

import numpy as np

from splatlabel.common.array_types import Float32Array
from splatlabel.common.geometry.trajectory import SAME_FRAME_TOLERANCE_NS, find_nearest_timestamps
from splatlabel.common.image import codecs
from splatlabel.common.rrd import entities
from splatlabel.common.rrd.reader import LayerFile
from splatlabel.common.scan.lidar import Lidar

_PNG_SIZE_FIELDS = struct.Struct(">16xII")


class DepthStream:
    """The depth images of one entity. A first row that the converter moved to time 0 is skipped."""

    def __init__(self, file: LayerFile, entity: str) -> None:
        self._file = file
        self._blobs = file.read_blobs(entity, "EncodedDepthImage:blob")
        self._first_row = int(np.searchsorted(self._blobs.times_ns, 0, "right"))
        self.times_ns = self._blobs.times_ns[self._first_row :]
        _, scales = file.read_values(entity, "EncodedDepthImage:meter")
        scales = scales or file.read_static(entity).get("EncodedDepthImage:meter", [])
        self._units_per_metre = float(scales[0]) if scales else 1000.0

    def get_image_size(self, row: int) -> tuple[int, ...]:
        """Return (width, height) from the PNG header, without decoding the image."""
        header = self._blobs[row + self._first_row][: _PNG_SIZE_FIELDS.size]
        return _PNG_SIZE_FIELDS.unpack(header.ljust(_PNG_SIZE_FIELDS.size))

    def read_depth_m(self, row: int) -> Float32Array:
        try:
            return codecs.decode_depth(self._blobs[row + self._first_row], units_per_metre=self._units_per_metre)
        except ValueError as error:
            raise self._file.make_error(f"the depth at {self.times_ns[row] * 1e-9:.3f} s is {error}") from error


class LidarStream:
    """The LiDAR frames that have both depth and confidence."""

    def __init__(self, file: LayerFile) -> None:
        self._file = file
        self._depth = DepthStream(file, entities.LIDAR)
        self._confidence = file.read_blobs(entities.LIDAR_CONFIDENCE, "SegmentationImage:buffer")
        confidence_rows = find_nearest_timestamps(
            self._confidence.times_ns, self._depth.times_ns, SAME_FRAME_TOLERANCE_NS
        )
        self._depth_rows = np.flatnonzero(confidence_rows >= 0)
        self._confidence_rows = confidence_rows[self._depth_rows]
        self.times_ns = self._depth.times_ns[self._depth_rows]
        if len(self._depth_rows) == 0:
            raise file.make_error("it contains no LiDAR depth with confidence")

    def __getitem__(self, row: int) -> Lidar:
        depth_m = self._depth.read_depth_m(self._depth_rows[row])
        confidence = np.frombuffer(self._confidence[self._confidence_rows[row]], np.uint8)
        if confidence.size != depth_m.size:
            raise self._file.make_error(f"confidence and depth differ in size at {self.times_ns[row] * 1e-9:.3f} s")
        return Lidar(depth_m, confidence.reshape(depth_m.shape))
