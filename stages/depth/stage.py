"""Run the depth model that `depth.model` selects, validate its output and store it.

A model is the module in `models/` that has its registry entry's name. The module defines
`predict_depth(views, frames, settings, device)`, which yields one `DepthPrediction` for each of `frames`.
"""

import importlib
from collections.abc import Iterable
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from splatlabel.common.array_types import Float32Array
from splatlabel.common.concurrency import parallel_map
from splatlabel.common.image import codecs
from splatlabel.common.image.ops import apply_mask, get_image_size
from splatlabel.common.image.resize import resize_depth, resize_nearest
from splatlabel.common.models import registry
from splatlabel.common.models.lidar_check import LidarCheck, order_probe_frames_first
from splatlabel.common.models.prompt import mask_invalid_fill
from splatlabel.common.models.selection import select_model
from splatlabel.common.pipeline import artifacts
from splatlabel.common.pipeline.artifacts import DepthResult
from splatlabel.common.pipeline.job import Job
from splatlabel.common.progress import track
from splatlabel.common.scan.frames import Frame
from splatlabel.common.scan.image_table import ImageTableRow, write_image_table
from splatlabel.common.scan.views import Views
from splatlabel.stages.depth import DepthSettings
from splatlabel.stages.depth.lidar_alignment import align_globally, align_locally

type DepthPrediction = tuple[Frame, NDArray[Any]]
"""A frame and its z-depth: float32 metres or uint16 millimetres, 0 where invalid.

The image has any size (H, W), and covers the frame's field of view in the sensor's orientation. If it
will be aligned to the LiDAR, it can be any affine function of depth or of inverse depth.
"""

_MAX_ERROR_PERCENT = 8
_UNIT_HINT = "check that it is in metres (millimetres in a PNG), set depth.alignment=local for relative depth"


def run(job: Job[DepthSettings]) -> DepthResult:
    settings = job.settings
    views = Views(job)
    frames = order_probe_frames_first(views.get_chosen_frames("wide"))
    spec = select_model("depth", settings)
    default_alignment = "local" if spec.name == "transformers" else "none"
    alignment = default_alignment if settings.alignment == "auto" else settings.alignment
    # Imported on demand, because torch takes seconds to import.
    model = importlib.import_module(f"splatlabel.stages.depth.models.{spec.name}")
    predictions: Iterable[DepthPrediction] = model.predict_depth(views, frames, settings, job.device)
    if spec.layer and alignment == "none":
        encode_and_score = partial(_encode_and_score, views)
    else:
        encode_and_score = partial(_align_and_score, views, alignment)
    results = track(parallel_map(encode_and_score, predictions), "depth", len(frames))
    check = LidarCheck(
        stage="depth",
        model=settings.model,
        max_error=_MAX_ERROR_PERCENT,
        unit="%",
        enabled=settings.check_against_lidar,
        hint=None if spec.checkpoint_files or alignment != "none" else _UNIT_HINT,
    )
    output_path = job.create_output_path(artifacts.get_image_table_name("wide"))
    write_image_table(output_path, ["depth"], check.validate_results(results))
    layer = None if spec.layer else registry.make_layer_name("depth", settings.model)
    return DepthResult(
        summary=f"{len(frames)} views, {layer or spec.name}",
        method=spec.name,
        layer=layer,
        off_lidar_percent=check.median_error,
        flags=check.flags,
    )


def _encode_and_score(views: Views, prediction: DepthPrediction) -> tuple[ImageTableRow, float | None]:
    """Return the row to store, and its median relative error from the high-confidence LiDAR in percent."""
    frame, depth = prediction
    depth = views.get_border(frame).zero_border(depth)
    reference_m = views.read_lidar(frame).high_confidence_depth_m
    sampled_depth = resize_nearest(depth, get_image_size(reference_m))
    if depth.dtype == np.uint16:
        encoded_depth = codecs.encode_png(depth)
        sampled_depth_m = sampled_depth.astype(np.float32) / np.float32(1000)
    else:
        encoded_depth = codecs.encode_depth(depth)
        sampled_depth_m = sampled_depth
    return (frame.time_ns, {"depth": encoded_depth}), _compute_error_percent(sampled_depth_m, reference_m)


def _align_and_score(views: Views, alignment: str, prediction: DepthPrediction) -> tuple[ImageTableRow, float | None]:
    """Like `_encode_and_score`, for a prediction that may be relative, non-finite, or of another size in each frame."""
    frame, values = prediction
    lidar = views.read_lidar(frame)
    depth_m = np.asarray(values / 1000 if values.dtype == np.uint16 else values, np.float32)
    depth_m = views.get_border(frame).zero_border(apply_mask(depth_m, np.isfinite(depth_m)))
    depth_m = depth_m.clip(0) if alignment == "none" else align_globally(depth_m, lidar)
    # Scored before the local alignment, which would fit even a constant image to the LiDAR.
    reference_m = lidar.high_confidence_depth_m
    error_percent = _compute_error_percent(resize_nearest(depth_m, get_image_size(reference_m)), reference_m)
    if alignment == "local":
        depth_m = align_locally(depth_m, lidar)
    depth_m = mask_invalid_fill(resize_depth(depth_m, frame.camera.pinhole.size), lidar)
    return (frame.time_ns, {"depth": codecs.encode_depth(views.get_border(frame).zero_border(depth_m))}), error_percent


def _compute_error_percent(depth_m: Float32Array, reference_m: Float32Array) -> float | None:
    """Return the median relative error, or None if `reference_m` is all 0. A hole in `depth_m` counts as 100%."""
    has_reference = reference_m > 0
    if not has_reference.any():
        return None
    ratios = depth_m[has_reference] / reference_m[has_reference]
    return 100 * float(np.median(abs(ratios - 1)))
