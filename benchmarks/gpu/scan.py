"""A simulated room, stored as the results of `select`, `depth`, `normals` and `fuse`."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.gpu.surface_samples import SurfaceSamples
from benchmarks.gpu.workload import Workload
from splatlabel.common.concurrency import parallel_map, sample_evenly
from splatlabel.common.geometry.camera import Camera, transform_vectors
from splatlabel.common.image import codecs
from splatlabel.common.image.resize import resize_colour
from splatlabel.common.pipeline import artifacts
from splatlabel.common.pipeline.job import Job
from splatlabel.common.scan.frames import CAMERAS, Frame, Stream, load_frames, save_frames
from splatlabel.common.scan.image_table import ImageTableReader, write_image_table
from splatlabel.common.scan.views import VIEW_IMAGE_COLUMNS
from splatlabel.simulate import Simulation
from splatlabel.simulate.rig import Rig
from splatlabel.stages.depth import GUIDED_MODEL
from tests.support.stage_harness import StageHarness

_FRAME_PERIOD_NS = 100_000_000
_HELD_OUT_SPAN_FRAMES = 5
_HELD_OUT_SPAN_STRIDE = 10
_VOXELS_PER_DISTANCE = 170  # as in `fuse`, whose module needs Open3D
_SCORED_FRAME_COUNT = 64
_IMAGE_COLUMNS = {"select": VIEW_IMAGE_COLUMNS, "depth": ("depth",), "normals": ("normals",), "fuse": ("depth",)}


class SimulatedScan:
    """Depth comes from guided upsampling. Poses, normals and the mesh are exact: random weights give no surface."""

    def __init__(self, directory: Path, workload: Workload, device: str) -> None:
        self._rig = Rig(Simulation(size=max(workload.wide_size, 128), clutter=40, drift=0))
        self._workload = workload
        self._harness = StageHarness(directory, device, "quality")
        self._frames = [self._create_frame(stream, index) for stream in CAMERAS for index in range(workload.view_count)]
        self.surface_samples = SurfaceSamples(self._rig, self.get_frames("wide"))
        self._harness.run("select", self._write_select_result)
        self._harness.run("depth", model=GUIDED_MODEL)
        self._harness.run("normals", self._write_normals_result)
        self._harness.run("fuse", self._write_fuse_result)

    def get_frames(self, stream: Stream) -> list[Frame]:
        return [frame for frame in self._frames if frame.stream == stream]

    def create_segment(self) -> StageHarness:
        """Return a segment with these inputs, whose results replace nothing in another segment."""
        segment = StageHarness(self._harness.root, self._harness.device, self._harness.preset)
        segment.manifests.update(self._harness.manifests)
        return segment

    def create_repeated_segment(self, repeat_count: int) -> StageHarness:
        """Return the inputs of `fit` and `render` for a scan that follows the trajectory `repeat_count` times."""
        segment, duration_ns = self.create_segment(), self._workload.view_count * _FRAME_PERIOD_NS
        for stage in _IMAGE_COLUMNS:
            segment.run(stage, partial(_write_repeated_result, self._harness, repeat_count, duration_ns))
        return segment

    def compute_label_error_mm(self, segment: StageHarness) -> float:
        """Return the L1 error of the wide depth labels of `segment`, on a sample of the frames."""
        labels = _open_image_table(segment, "render", "wide")

        def compute_frame_error_m(frame: Frame) -> float:
            depth_m = codecs.decode_depth(labels.read(frame.time_ns, "depth"))
            return float(abs(depth_m - self._rig.trace_ground_truth(frame.camera).depth_m)[depth_m > 0].mean())

        frames = sample_evenly(self.get_frames("wide"), _SCORED_FRAME_COUNT)
        return 1000 * float(np.mean(list(parallel_map(compute_frame_error_m, frames))))

    def _create_frame(self, stream: Stream, index: int) -> Frame:
        time_ns = index * _FRAME_PERIOD_NS + (stream == "ultrawide") * _FRAME_PERIOD_NS // 2
        if stream == "wide":
            camera = self._rig.get_true_camera(time_ns / 1e9).scale_to_long_side(self._workload.wide_size)
        else:
            pinhole = self._rig.ultrawide_pinhole.scale_to_long_side(self._workload.ultrawide_size)
            camera = Camera(pinhole, self._rig.get_true_ultrawide_pose(time_ns / 1e9))
        held_out = index // _HELD_OUT_SPAN_FRAMES % _HELD_OUT_SPAN_STRIDE == _HELD_OUT_SPAN_STRIDE - 1
        return Frame(stream=stream, time_ns=time_ns, camera=camera, held_out=held_out)

    def _write_select_result(self, job: Job[Any]) -> dict[str, Any]:
        def encode_view(frame: Frame) -> dict[str, bytes]:
            if frame.stream == "ultrawide":
                radiance = self._rig.trace_ground_truth(frame.camera).radiance
                return {"rgb": codecs.encode_jpeg((255 * radiance.clip(0, 1)).astype(np.uint8))}
            rgb = resize_colour(self._rig.render_wide(frame.time_ns / 1e9), frame.camera.pinhole.size)
            return {"rgb": codecs.encode_jpeg(rgb), **self._rig.render_lidar(frame.time_ns / 1e9).encode_images()}

        save_frames(job.create_output_path(artifacts.FRAMES), self._frames)
        _write_image_tables(job, self._frames, encode_view)
        return {"world_up": [0, 0, 1]}

    def _write_normals_result(self, job: Job[Any]) -> dict[str, Any]:
        def encode_normals(frame: Frame) -> dict[str, bytes]:
            normals_world = self._rig.trace_ground_truth(frame.camera).normals_world
            normals_camera = transform_vectors(normals_world, -frame.camera.camera_from_world[:3, :3])
            return {"normals": codecs.encode_normals(normals_camera)}

        _write_image_tables(job, self._frames, encode_normals)
        return {}

    def _write_fuse_result(self, job: Job[Any]) -> dict[str, Any]:
        guided_depth = _open_image_table(self._harness, "depth", "wide")

        def encode_depth(frame: Frame) -> dict[str, bytes]:
            if frame.stream == "wide":
                return {"depth": guided_depth.read(frame.time_ns, "depth")}
            depth_m = self._rig.trace_ground_truth(frame.camera).depth_m
            coverage_mask = self.surface_samples.compute_coverage_mask(frame.camera, depth_m)
            return {"depth": codecs.encode_depth(depth_m * coverage_mask)}

        distance_m = self.surface_samples.median_depth_m
        voxel_m = self._workload.voxel_scale * distance_m / _VOXELS_PER_DISTANCE
        self.surface_samples.create_mesh(voxel_m).save(job.create_output_path(artifacts.MESH))
        save_frames(job.create_output_path(artifacts.FRAMES), self._frames)
        _write_image_tables(job, self._frames, encode_depth)
        return {"voxel_m": voxel_m, "distance_m": distance_m}


def _open_image_table(segment: StageHarness, stage: str, stream: Stream) -> ImageTableReader:
    return ImageTableReader(segment.get_file_path(stage, artifacts.get_image_table_name(stream)))


def _write_image_tables(job: Job[Any], frames: Sequence[Frame], encode: Callable[[Frame], dict[str, Any]]) -> None:
    for stream in CAMERAS:
        stream_frames = (frame for frame in frames if frame.stream == stream)
        rows = parallel_map(lambda frame: (frame.time_ns, encode(frame)), stream_frames)
        path = job.create_output_path(artifacts.get_image_table_name(stream))
        write_image_table(path, _IMAGE_COLUMNS[job.stage], rows)


def _write_repeated_result(source: StageHarness, repeat_count: int, duration_ns: int, job: Job[Any]) -> dict[str, Any]:
    source_frames = load_frames(source.get_file_path("select", artifacts.FRAMES))
    offsets_ns = range(0, repeat_count * duration_ns, duration_ns)
    frames = [replace(frame, time_ns=frame.time_ns + offset_ns) for offset_ns in offsets_ns for frame in source_frames]
    streams = CAMERAS[:1] if job.stage == "depth" else CAMERAS
    tables = {stream: _open_image_table(source, job.stage, stream) for stream in streams}

    def read_images(frame: Frame) -> dict[str, bytes | None]:
        return {name: tables[frame.stream].get(frame.time_ns % duration_ns, name) for name in _IMAGE_COLUMNS[job.stage]}

    _write_image_tables(job, [frame for frame in frames if frame.stream in streams], read_images)
    save_frames(job.create_output_path(artifacts.FRAMES), frames)
    if job.stage == "fuse":
        job.create_output_path(artifacts.MESH).write_bytes(source.get_file_path("fuse", artifacts.MESH).read_bytes())
    return source.manifests[job.stage].facts
