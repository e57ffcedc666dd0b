"""The frames with laser depth, which `publish` passes on to the dataset."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from splatlabel.common.concurrency import parallel_map
from splatlabel.common.image import codecs
from splatlabel.common.pipeline import artifacts
from splatlabel.common.pipeline.job import Job
from splatlabel.common.progress import track
from splatlabel.common.rrd.scan_reader import ScanReader
from splatlabel.common.scan.frames import save_frames
from splatlabel.common.scan.image_table import ImageTableReader, ImageTableRow, write_image_table
from splatlabel.common.scan.views import VIEW_IMAGE_COLUMNS
from splatlabel.stages.evaluate.candidates import CandidateRenderer, LaserFrame


def write_laser_frames(
    job: Job[Any], renderer: CandidateRenderer, laser_frames: Sequence[LaserFrame]
) -> ImageTableReader:
    """Write the refined cameras and the images of `laser_frames`, and return the image table.

    They must be recorded frames with distinct timestamps. `select` stored few of them, so the video is decoded again.
    """
    laser_by_time_ns = {laser.frame.time_ns: laser for laser in laser_frames}

    def encode_row(image: tuple[int, bytes]) -> ImageTableRow:
        time_ns, jpeg = image
        laser = laser_by_time_ns[time_ns]
        border = renderer.views.get_border(laser.frame)
        depth_blob = codecs.encode_depth(border.zero_border(laser.read_depth_m()))
        return time_ns, {"rgb": jpeg, "depth": depth_blob, **laser.read_lidar().encode_images(border)}

    frames = [replace(laser.frame, camera=renderer.get_refined_camera(laser.frame)) for laser in laser_frames]
    save_frames(job.create_output_path(artifacts.LASER_FRAMES), frames)
    scan = ScanReader(job.segment, job.fetch_source_layers(["calibration", "video_wide"]))
    rows = parallel_map(encode_row, track(scan.iter_frame_jpegs(frames), "laser frames", len(frames)))
    path = job.create_output_path(artifacts.get_image_table_name("laser"))
    write_image_table(path, ["depth", *VIEW_IMAGE_COLUMNS], rows)
    return ImageTableReader(path)
