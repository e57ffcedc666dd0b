"""Run the normal model that `normals.model` selects, validate its output and store it.

A model is the module in `models/` that has its registry entry's name. The module defines
`predict_normals(views, frames, settings, device)`, which yields one `NormalsPrediction` for each of `frames`.
"""

import importlib
from collections.abc import Iterable
from functools import partial

import cv2
import numpy as np

from splatlabel.common.array_types import UInt8Array
from splatlabel.common.concurrency import parallel_map
from splatlabel.common.geometry.camera import Pinhole
from splatlabel.common.image import codecs
from splatlabel.common.image.ops import compute_normals_from_depth, get_image_size, replace_zeros_with_nan
from splatlabel.common.image.resize import resize_nearest
from splatlabel.common.models import registry
from splatlabel.common.models.lidar_check import LidarCheck, order_probe_frames_first
from splatlabel.common.models.selection import select_model
from splatlabel.common.pipeline import artifacts
from splatlabel.common.pipeline.artifacts import NormalsResult
from splatlabel.common.pipeline.job import Job
from splatlabel.common.progress import track
from splatlabel.common.scan.frames import CAMERAS, Frame
from splatlabel.common.scan.image_table import ImageTableRow, write_image_table
from splatlabel.common.scan.lidar import Lidar
from splatlabel.common.scan.views import Views
from splatlabel.stages.normals import NO_MODEL, NormalsSettings

type NormalsPrediction = tuple[Frame, UInt8Array]
"""A frame and its (H, W, 3) normals as `codecs.quantise_normals` gives them: camera frame, pointing away from it."""

_MAX_ERROR_DEGREES = 35
_REFERENCE_LONG_SIDE = 32  # in pixels; at full resolution the LiDAR is too noisy to give normals


def run(job: Job[NormalsSettings]) -> NormalsResult:
    settings = job.settings
    if settings.model == NO_MODEL:
        return NormalsResult(summary="not needed")
    spec = select_model("normals", settings)
    # Imported on demand, because torch takes seconds to import.
    model = importlib.import_module(f"splatlabel.stages.normals.models.{spec.name}")
    views = Views(job)
    check = LidarCheck(
        stage="normals",
        model=settings.model,
        max_error=_MAX_ERROR_DEGREES,
        unit=" degrees",
        enabled=settings.check_against_lidar,
        hint=None if spec.checkpoint_files else "set normals.signs to convert its axes",
    )
    view_count = 0
    # The ultrawide's frames are rectified, so no image of a source frame fits them.
    for stream in CAMERAS[:1] if spec.name == registry.IMAGES_MODEL else CAMERAS:
        frames = order_probe_frames_first(views.get_chosen_frames(stream))
        if not frames:
            continue
        predictions: Iterable[NormalsPrediction] = model.predict_normals(views, frames, settings, job.device)
        results = parallel_map(partial(_encode_and_score, views), track(predictions, f"normals {stream}", len(frames)))
        output_path = job.create_output_path(artifacts.get_image_table_name(stream))
        write_image_table(output_path, ["normals"], check.validate_results(results))
        view_count += len(frames)
    return NormalsResult(
        summary=f"{view_count} views",
        method=spec.name,
        layer=None if spec.layer else registry.make_layer_name("normals", settings.model),
        off_lidar_degrees=check.median_error,
        flags=check.flags,
    )


def _encode_and_score(views: Views, prediction: NormalsPrediction) -> tuple[ImageTableRow, float | None]:
    """Return the row to store and, for a wide frame, its median angle to the LiDAR's normals in degrees."""
    frame, codes = prediction
    valid_mask = views.get_border(frame).get_valid_mask(get_image_size(codes))
    invalid_code = np.uint8(codecs.INVALID_NORMAL_CODE)
    masked_codes = codes if valid_mask is None else np.where(valid_mask[..., None], codes, invalid_code)
    row = (frame.time_ns, {"normals": codecs.encode_png(masked_codes)})
    if frame.stream != "wide":
        return row, None
    return row, _compute_error_degrees(codes, views.read_lidar(frame), frame.camera.pinhole)


def _compute_error_degrees(codes: UInt8Array, lidar: Lidar, pinhole: Pinhole) -> float | None:
    """Return the median angle to the LiDAR's normals, or None if it has none. A missing normal counts as 90."""
    coarse_pinhole = pinhole.scale_to_long_side(_REFERENCE_LONG_SIDE)
    depth_m = replace_zeros_with_nan(lidar.high_confidence_depth_m)
    coarse_depth_m = np.asarray(cv2.resize(depth_m, coarse_pinhole.size, interpolation=cv2.INTER_AREA), np.float32)
    reference_normals = compute_normals_from_depth(coarse_depth_m, coarse_pinhole.compute_rays())
    normals = codecs.dequantise_normals(resize_nearest(codes, coarse_pinhole.size))
    normals /= np.linalg.norm(normals, axis=-1, keepdims=True).clip(0.5)
    cosines = (normals * reference_normals).sum(-1)[reference_normals.any(-1)]
    return float(np.degrees(np.arccos(np.median(cosines).clip(-1, 1)))) if cosines.size else None
