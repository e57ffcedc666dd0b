"""Simulated depth and normal networks: a room's ground truth, plus errors of the size that their papers report."""

from collections.abc import Callable, Iterable
from typing import Any

import cv2
import numpy as np

from benchmarks.accuracy.ground_truth import get_simulation_rig, get_true_camera
from benchmarks.accuracy.results import rerun_stage
from splatlabel.common.array_types import Float32Array
from splatlabel.common.concurrency import parallel_map
from splatlabel.common.geometry.camera import transform_vectors
from splatlabel.common.image import codecs
from splatlabel.common.pipeline import artifacts
from splatlabel.common.pipeline.artifacts import DepthResult, NormalsResult
from splatlabel.common.pipeline.job import Job
from splatlabel.common.rrd.scan_reader import ScanReader
from splatlabel.common.scan.frames import CAMERAS, Frame, Stream
from splatlabel.common.scan.image_table import write_image_table
from splatlabel.common.scan.views import Views
from splatlabel.simulate.rig import Rig

_RELATIVE_BIAS_STD = 0.0035
_RELATIVE_WARP_STD = 0.003
_EDGE_SHIFT_STD_PX = 0.8
_DEPTH_BLUR_STD_PX = 0.9
_NORMAL_NOISE_STD = 0.06
_NORMAL_OUTLIER_STD = 0.9
_NORMAL_OUTLIER_THRESHOLD = 0.95  # in standard deviations; makes 15% of the pixels outliers
_CORRELATION_TIME_NS = 500_000_000  # a network repeats its errors on similar frames
_EDGE_SHIFT_SEED, _WARP_SEED, _OUTLIER_MASK_SEED, _OUTLIER_SEED, _NORMAL_NOISE_SEED = range(5)


def refit_with_simulated_networks(job: Job[Any], **fit_settings: Any) -> Job[Any]:
    rig = get_simulation_rig(ScanReader(job.segment, job.fetch_source_layers()))
    assert rig

    def run_depth(depth_job: Job[Any]) -> DepthResult:
        _write_predictions(depth_job, ["wide"], "depth", lambda frame: _simulate_depth(rig, frame))
        return DepthResult(method="simulated")

    def run_normals(normals_job: Job[Any]) -> NormalsResult:
        _write_predictions(normals_job, CAMERAS, "normals", lambda frame: _simulate_normals(rig, frame))
        return NormalsResult()

    job = rerun_stage(job, "depth", run_depth)
    job = rerun_stage(job, "normals", run_normals)
    job = rerun_stage(job, "fuse")
    return rerun_stage(job, "fit", **fit_settings)


def _write_predictions(
    job: Job[Any], streams: Iterable[Stream], column: str, predict_image: Callable[[Frame], bytes]
) -> None:
    views = Views(job)
    for stream in streams:
        frames = views.get_chosen_frames(stream)
        rows = parallel_map(lambda frame: (frame.time_ns, {column: predict_image(frame)}), frames)
        write_image_table(job.create_output_path(artifacts.get_image_table_name(stream)), [column], rows)


def _sample_noise_field(frame: Frame, seed: int, grid_size: int, channel_count: int = 1) -> Float32Array:
    """Return a grid of standard normal noise, upsampled bicubically to the size of `frame`."""
    rng = np.random.default_rng([frame.time_ns // _CORRELATION_TIME_NS, seed])
    noise = rng.standard_normal((grid_size, grid_size, channel_count), np.float32)
    return np.asarray(cv2.resize(noise, frame.camera.pinhole.size, interpolation=cv2.INTER_CUBIC))


def _simulate_depth(rig: Rig, frame: Frame) -> bytes:
    """Return encoded depth with blurred and shifted edges, a low-frequency warp and a per-frame scale bias."""
    true_depth_m = rig.trace_with_reflections(get_true_camera(rig, frame)).depth_m
    shifts_px = _EDGE_SHIFT_STD_PX * _sample_noise_field(frame, _EDGE_SHIFT_SEED, 30, 2).transpose(2, 0, 1)
    rows, columns = np.indices(true_depth_m.shape, np.float32) + shifts_px
    shifted_depth_m = cv2.remap(true_depth_m, columns, rows, cv2.INTER_NEAREST, borderMode=cv2.BORDER_REPLICATE)
    bias = _RELATIVE_BIAS_STD * np.random.default_rng(frame.time_ns).normal()
    warp = _RELATIVE_WARP_STD * _sample_noise_field(frame, _WARP_SEED, 8)
    return codecs.encode_depth(cv2.GaussianBlur(shifted_depth_m, (0, 0), _DEPTH_BLUR_STD_PX) * (1 + bias + warp))


def _simulate_normals(rig: Rig, frame: Frame) -> bytes:
    """Return encoded normals with errors of a few degrees everywhere, and of tens of degrees in patches."""
    camera = get_true_camera(rig, frame)
    true_normals = -transform_vectors(rig.trace_ground_truth(camera).normals_world, camera.world_from_camera[:3, :3].T)
    outlier_mask = (_sample_noise_field(frame, _OUTLIER_MASK_SEED, 7) > _NORMAL_OUTLIER_THRESHOLD)[..., None]
    outlier_errors = outlier_mask * np.float32(_NORMAL_OUTLIER_STD) * _sample_noise_field(frame, _OUTLIER_SEED, 3, 3)
    noise = _NORMAL_NOISE_STD * _sample_noise_field(frame, _NORMAL_NOISE_SEED, 10, 3)
    normals = cv2.GaussianBlur(true_normals, (0, 0), 1.5) + noise + outlier_errors
    return codecs.encode_normals(normals / np.maximum(np.linalg.norm(normals, axis=2, keepdims=True), 1e-6))
