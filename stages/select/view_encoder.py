"""Encoding a source's frames as the rows of `select`'s image tables."""

import av
import numpy as np

from splatlabel.common.geometry.trajectory import SAME_FRAME_TOLERANCE_NS, find_nearest_timestamps
from splatlabel.common.image import codecs
from splatlabel.common.image.border_mask import BorderMask
from splatlabel.common.rrd import video
from splatlabel.common.rrd.scan_reader import ScanReader
from splatlabel.common.scan.frames import Stream
from splatlabel.common.scan.image_table import ImageTableRow
from splatlabel.common.scan.views import USER_MASK_COLUMN, VIEW_IMAGE_COLUMNS


class ViewEncoder:
    """Encodes the frames of one `stream`. It is thread-safe."""

    def __init__(self, scan: ScanReader, stream: Stream) -> None:
        self._scan = scan
        self._rectifier = scan.rectifier if stream == "ultrawide" else None
        self._lidar = scan.lidar
        self._border = BorderMask(scan.valid_mask)
        mask_times_ns = scan.user_masks.times_ns.tolist() if stream == "wide" else []
        self._mask_rows = {time_ns: row for row, time_ns in enumerate(mask_times_ns)}
        self.columns = (*VIEW_IMAGE_COLUMNS, USER_MASK_COLUMN) if self._mask_rows else VIEW_IMAGE_COLUMNS

    def encode_video_frame(self, time_ns: int, image: av.VideoFrame, size: tuple[int, int]) -> ImageTableRow:
        """Return the rectified ultrawide `image`, or the wide one at `size` with its LiDAR and the user's mask."""
        if self._rectifier:
            return time_ns, {"rgb": codecs.encode_jpeg(self._rectifier.rectify_image(video.convert_to_rgb(image)))}
        images = {"rgb": video.encode_frame_jpeg(image, size, self._border), **self.encode_lidar(time_ns)}
        if time_ns in self._mask_rows:
            images[USER_MASK_COLUMN] = self._scan.user_masks[self._mask_rows[time_ns]]
        return time_ns, images

    def encode_lidar(self, time_ns: int) -> dict[str, bytes]:
        """Return the images of the LiDAR frame at `time_ns` by column, or none if the source has no such frame."""
        (row,) = find_nearest_timestamps(self._lidar.times_ns, np.array([time_ns]), SAME_FRAME_TOLERANCE_NS)
        return self._lidar[row].encode_images(self._border) if row >= 0 else {}
