"""The LiDAR stream, subsampled to 10 Hz regardless of image sharpness.

The LiDAR has no motion blur, measures textureless walls, and reveals wrong poses.
"""

from pathlib import Path

import numpy as np

from splatlabel.common.concurrency import parallel_map
from splatlabel.common.geometry import consistency_check
from splatlabel.common.geometry.reprojection import select_confident_depth
from splatlabel.common.image.border_mask import BorderMask
from splatlabel.common.rrd.scan_reader import ScanReader
from splatlabel.common.scan.frames import Frame
from splatlabel.common.scan.image_table import ImageTableRow, write_image_table
from splatlabel.common.scan.lidar import Lidar
from splatlabel.common.scan.views import VIEW_IMAGE_COLUMNS
from splatlabel.stages.select.frame_scoring import compute_window_indices
from splatlabel.stages.select.jump_detection import DepthSequence
from splatlabel.stages.select.trajectory_repair import TrajectoryRepair

_SAMPLING_PERIOD_S = 0.1


class LidarFrames:
    """The first LiDAR frame with a pose in each sampling period."""

    def __init__(self, scan: ScanReader) -> None:
        times_ns = scan.lidar.times_ns
        cameras_by_row = {row: camera for row, camera in enumerate(scan.get_cameras("wide", times_ns)) if camera}
        posed_rows = np.array(list(cameras_by_row), np.int64)
        window_indices = compute_window_indices(times_ns[posed_rows], _SAMPLING_PERIOD_S)
        _, first_in_window = np.unique(window_indices, return_index=True)
        self._stream = scan.lidar
        self._stream_rows = posed_rows[first_in_window].tolist()
        self._times_ns = times_ns[self._stream_rows]
        self._cameras = [cameras_by_row[row] for row in self._stream_rows]

    def check_geometry(self, scan_name: str) -> None:
        """Raise `InputError` if the poses, intrinsics and depth are inconsistent."""
        consistency_check.check_geometry(
            self._times_ns, self._cameras, self._read_lidar, name=scan_name, stage="select"
        )

    def repair_trajectory(self) -> TrajectoryRepair:
        depths = DepthSequence(self._cameras, lambda index: select_confident_depth(self._read_lidar(index)))
        return TrajectoryRepair(self._times_ns, depths)

    def write_images(self, path: Path, repair: TrajectoryRepair, border: BorderMask) -> list[Frame]:
        """Write the frames that `repair` retains to an image table at `path`, and return them with corrected poses."""
        frames = {
            index: Frame(stream="lidar", time_ns=int(self._times_ns[index]), camera=camera)
            for index, camera in enumerate(repair.correct_cameras(self._times_ns, self._cameras))
            if camera
        }

        def encode_row(index: int) -> ImageTableRow:
            return frames[index].time_ns, self._read_lidar(index).encode_images(border)

        write_image_table(path, VIEW_IMAGE_COLUMNS, parallel_map(encode_row, frames))
        return list(frames.values())

    def _read_lidar(self, index: int) -> Lidar:
        return self._stream[self._stream_rows[index]]
