"""The time of the gauss-surf baseline's fit and render, extrapolated from a sample of its steps and frames."""

from functools import partial
from itertools import batched
from typing import Any

from benchmarks.gauss_surf_baseline import BaselineSplat, schedule
from benchmarks.gauss_surf_baseline.fit import create_trainer, iter_shuffled_frames
from benchmarks.gauss_surf_baseline.inputs import BaselineInputs, BaselineTrainingView, FusedSurface
from benchmarks.gauss_surf_baseline.trainer import BaselineTrainer
from benchmarks.gpu.device_meter import DeviceMeter
from benchmarks.gpu.scan import SimulatedScan
from benchmarks.gpu.workload import Workload
from splatlabel.common.concurrency import parallel_map, sample_evenly
from splatlabel.common.image import codecs
from splatlabel.common.pipeline import artifacts
from splatlabel.common.scan.frames import CAMERAS, Frame
from splatlabel.common.scan.image_table import ImageTableReader

_VOXEL_M = 0.015
_VIEWS_PER_LOAD = 32


def measure_baseline(scan: SimulatedScan, workload: Workload, device: str) -> dict[str, Any]:
    """The recipe keeps every view on the device, so loading the views is not timed."""
    meter = DeviceMeter(device)
    inputs = _create_inputs(scan, workload, device)
    initialisation_s, trainer = meter.time_call(
        partial(create_trainer, inputs, steps=schedule.STEP_COUNT, device=device)
    )

    def load_view(step_and_frame: tuple[int, Frame]) -> tuple[int, BaselineTrainingView]:
        step, frame = step_and_frame
        return step, inputs.load_view(frame, schedule.get_downscale_factor(step))

    trainer.train_step(*load_view((0, inputs.frames[0])))  # loads the kernels
    steps = range(workload.baseline_step_stride - 1, schedule.STEP_COUNT, workload.baseline_step_stride)
    training_s = 0.0
    for chunk in batched(zip(steps, iter_shuffled_frames(inputs.frames), strict=False), _VIEWS_PER_LOAD):
        training_s += meter.measure_seconds(partial(_run_steps, trainer, list(parallel_map(load_view, chunk))))
    splat = trainer.export_splat(schedule.STEP_COUNT)
    render_s = sum(_measure_render_seconds(splat, scan.get_frames(stream), workload, meter) for stream in CAMERAS)
    return {
        "seconds": {"fit": initialisation_s + training_s * schedule.STEP_COUNT / len(steps), "render": render_s},
        "gaussian_count": len(trainer),
        "sampled_step_count": len(steps),
        "step_count": schedule.STEP_COUNT,
    }


def _create_inputs(scan: SimulatedScan, workload: Workload, device: str) -> BaselineInputs:
    job = scan.create_segment().create_job("fit")
    depth_table = ImageTableReader(job.fetch_input("fuse", artifacts.get_image_table_name("ultrawide")))
    surface = FusedSurface(
        mesh=scan.surface_samples.create_mesh(workload.voxel_scale * _VOXEL_M),
        get_ultrawide_depth_m=lambda frame: codecs.decode_depth(depth_table.read(frame.time_ns, "depth")),
    )
    return BaselineInputs(job, surface, scale=workload.baseline_resolution_scale, device=device)


def _run_steps(trainer: BaselineTrainer, steps_and_views: list[tuple[int, BaselineTrainingView]]) -> None:
    for step, view in steps_and_views:
        trainer.train_step(step, view)


def _measure_render_seconds(splat: BaselineSplat, frames: list[Frame], workload: Workload, meter: DeviceMeter) -> float:
    """Render depth and normals at the size of our labels, and encode them with our encoders on all cores."""
    sample = sample_evenly(frames, workload.baseline_frame_count)
    splat.render(sample[0].camera)
    rendered = (splat.render(frame.camera) for frame in sample)
    encoded = parallel_map(lambda labels: (codecs.encode_depth(labels[0]), codecs.encode_normals(labels[1])), rendered)
    return meter.measure_seconds(lambda: list(encoded)) * len(frames) / len(sample)
