"""Decoding the images of a stored selection again: after `clean`, or at the rate and size that `render` asks for."""

from collections.abc import Collection, Iterator
from typing import Any

import av

from splatlabel.common.concurrency import parallel_map
from splatlabel.common.pipeline import artifacts
from splatlabel.common.pipeline.job import Job
from splatlabel.common.pipeline.label_format import LabelFormat
from splatlabel.common.progress import track
from splatlabel.common.rrd.scan_reader import ScanReader
from splatlabel.common.scan.frames import Frame, Stream
from splatlabel.common.scan.image_table import ImageTableRow, write_image_table
from splatlabel.common.scan.views import Views
from splatlabel.stages.select.view_encoder import ViewEncoder


def extract_images(job: Job[Any], table_names: Collection[str], label_format: LabelFormat) -> None:
    """Write the image tables `table_names`. `job.upstream` must include the result of `select` itself."""
    scan = ScanReader(job.segment, job.fetch_source_layers())
    views = Views(job)
    frames_by_table = {
        artifacts.get_image_table_name("wide"): views.get_chosen_frames("wide"),
        artifacts.get_image_table_name("lidar"): views.get_chosen_frames("lidar"),
        artifacts.get_image_table_name("ultrawide"): views.get_labelled_frames("ultrawide"),
        label_format.table_name: Views(job, views.frames, label_format).get_labelled_frames("wide"),
    }
    for name in table_names:
        frames = frames_by_table[name]
        stream = frames[0].stream if frames else "lidar"
        encoder = ViewEncoder(scan, stream)
        rows = track(_iter_rows(scan, encoder, stream, frames), f"decode {stream}", len(frames))
        write_image_table(job.create_output_path(name), encoder.columns, rows)


def _iter_rows(scan: ScanReader, encoder: ViewEncoder, stream: Stream, frames: list[Frame]) -> Iterator[ImageTableRow]:
    sizes_by_time_ns = {frame.time_ns: frame.camera.pinhole.size for frame in frames}
    if stream == "lidar":
        return parallel_map(lambda time_ns: (time_ns, encoder.encode_lidar(time_ns)), sizes_by_time_ns)

    def encode_row(timed_image: tuple[int, av.VideoFrame]) -> ImageTableRow:
        time_ns, image = timed_image
        return encoder.encode_video_frame(time_ns, image, sizes_by_time_ns[time_ns])

    timed_images = zip(scan.get_video_times_ns(stream).tolist(), scan.decode_video(stream), strict=True)
    return parallel_map(
        encode_row, ((time_ns, image) for time_ns, image in timed_images if time_ns in sizes_by_time_ns)
    )
