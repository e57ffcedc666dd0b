"""Refine a scan's poses and calibrate its sensors."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from splatlabel.common.array_types import Float64Array
from splatlabel.common.geometry.camera import Camera, Pinhole
from splatlabel.common.geometry.sensor_model import convert_to_transforms
from splatlabel.common.pipeline.calibration import AlignmentReport, ImagingCalibration, SensorCalibration
from splatlabel.common.pipeline.job import Job
from splatlabel.common.scan.frames import Frame
from splatlabel.common.scan.views import Views
from splatlabel.stages.fuse import FuseSettings
from splatlabel.stages.fuse.alignment.bundle_adjustment import BundleAdjustment
from splatlabel.stages.fuse.alignment.calibration_prior import CalibrationPrior
from splatlabel.stages.fuse.alignment.feature_matching import FeatureMatcher
from splatlabel.stages.fuse.alignment.parameters import Estimate
from splatlabel.stages.fuse.alignment.trajectory_correction import compute_gauge_transform, interpolate_corrections
from splatlabel.stages.fuse.alignment.ultrawide_calibration import UltrawideCalibration, calibrate_ultrawide
from splatlabel.stages.fuse.alignment.validation import compare_depth_errors
from splatlabel.stages.fuse.alignment.view_graph import MotionMaskGetter, ViewGraph

_MAX_ERROR_RATIO = 1.03  # colour may cost this much agreement in depth, whose errors the validation pairs share
_MIN_ERROR_PERCENT = 0.05  # smaller errors are the quantisation of the depth


@dataclass(frozen=True, kw_only=True)
class Alignment:
    frames: list[Frame]
    """The input frames, with refined cameras."""
    calibration: SensorCalibration
    report: AlignmentReport
    flags: list[str]
    median_shift_mm: float
    mount_degrees: float
    lag_ms: float


def align_scan(job: Job[FuseSettings], views: Views, distance_m: float, get_motion_mask: MotionMaskGetter) -> Alignment:
    """Align the tracked `views`. `distance_m` is the scan's median depth.

    Colour and depth are tried first, then depth alone. If neither passes validation, the tracker's poses are kept.
    """
    known_depth_scale = None if job.settings.depth_scale == "auto" else job.settings.depth_scale
    graph = ViewGraph(views, distance_m, get_motion_mask)
    prior_mean = CalibrationPrior(known_depth_scale=known_depth_scale).compute_mean()
    tracked = Estimate(poses=graph.tracked_poses, calibration_vector=prior_mean)
    fields: dict[str, Any] = {}  # of the report
    flags: list[str] = []
    for matcher in (FeatureMatcher(graph), None):
        adjustment = BundleAdjustment(graph, matcher, known_depth_scale)
        adjustment.optimise_locally()
        if colour := adjustment.register_colour_to_depth():
            fields |= {"colour_match_fraction": colour.match_fraction, "edge_alignment": colour.edge_alignment}
            if colour.is_mismatch:
                flags.append("colour_mismatch")
                continue
        adjustment.optimise_globally()
        if scale := adjustment.select_calibration():
            fields |= {"lidar_scale_to_tracker": scale.ratio, "lidar_scale_to_tracker_sigma": scale.sigma}
            if scale.is_mismatch and "scale_mismatch" not in flags:
                flags.append("scale_mismatch")
        if not job.settings.refine_poses:
            break
        if not (errors := compare_depth_errors(graph, tracked, adjustment.estimate, adjustment.depth_pairs)):
            break
        tracked_error, refined_error = errors
        fields["tracked_error_percent"] = tracked_error
        if refined_error <= max(_MAX_ERROR_RATIO * tracked_error, _MIN_ERROR_PERCENT):
            report = AlignmentReport(**fields, refined_error_percent=refined_error)
            return _apply_refinement(graph, matcher, adjustment, report, flags)
    return Alignment(
        frames=views.frames,
        calibration=tracked.calibration,
        report=AlignmentReport(**fields),
        flags=flags,
        median_shift_mm=0,
        mount_degrees=0,
        lag_ms=0,
    )


def _apply_refinement(
    graph: ViewGraph,
    matcher: FeatureMatcher | None,
    adjustment: BundleAdjustment,
    report: AlignmentReport,
    flags: list[str],
) -> Alignment:
    knot_poses = adjustment.localise_held_out_knots()
    estimate = adjustment.estimate
    colour = estimate.calibration.colour
    ultrawide = calibrate_ultrawide(graph, matcher, estimate)
    frames = graph.views.frames
    poses = _compute_camera_poses(graph, knot_poses, colour, ultrawide)
    is_reference = [frame.stream == "wide" and frame.is_training for frame in frames]
    tracked_poses = np.array([frame.camera.world_from_camera for frame in frames])[is_reference]
    poses = compute_gauge_transform(tracked_poses, poses[is_reference]) @ poses
    shifts_m = np.linalg.norm((poses[is_reference] - tracked_poses)[:, :3, 3], axis=1)
    has_ultrawide = any(frame.stream == "ultrawide" for frame in frames)
    return Alignment(
        frames=[
            replace(frame, camera=Camera(_calibrate_pinhole(frame, colour), pose))
            for frame, pose in zip(frames, poses, strict=True)
        ],
        calibration=estimate.calibration,
        report=report.model_copy(
            update={
                "refinement": "colour_and_depth" if matcher else "depth",
                "trajectory_scale": estimate.trajectory_scale,
                "loop_closure_count": adjustment.loop_closure_count,
            }
        ),
        flags=flags,
        median_shift_mm=1000 * float(np.median(shifts_m)),
        mount_degrees=ultrawide.mount_degrees,
        lag_ms=1000 * (ultrawide.lag_s - colour.time_offset_s) if has_ultrawide else 0,
    )


def _compute_camera_poses(
    graph: ViewGraph, knot_poses: Float64Array, colour: ImagingCalibration, ultrawide: UltrawideCalibration
) -> Float64Array:
    """Return the pose of every frame's ideal camera: its colour camera, when the image centre was exposed."""
    frames = graph.views.frames
    is_held_out = np.array([frame.held_out for frame in frames])[:, None, None]
    is_ultrawide = np.array([frame.stream == "ultrawide" for frame in frames])[:, None, None]
    rig_poses = np.where(
        is_held_out,
        interpolate_corrections(graph, knot_poses, np.ones_like(graph.is_training), frames),
        interpolate_corrections(graph, knot_poses, graph.is_training, frames),
    )
    twists = graph.motion.compute_twists([frame.time_ns for frame in frames])
    increments = colour.time_offset_s * twists + (0, 0, colour.roll, colour.baseline_x_m, colour.baseline_y_m, 0)
    return np.where(
        is_ultrawide, ultrawide.correct_poses(rig_poses, twists), rig_poses @ convert_to_transforms(increments)
    )


def _calibrate_pinhole(frame: Frame, colour: ImagingCalibration) -> Pinhole:
    pinhole = frame.camera.pinhole
    if frame.stream == "ultrawide":
        return pinhole
    return replace(
        pinhole,
        fx=pinhole.fx * (1 + colour.focal_error),
        fy=pinhole.fy * (1 + colour.focal_error),
        cx=pinhole.cx + pinhole.fx * colour.shift_x,
        cy=pinhole.cy + pinhole.fy * colour.shift_y,
    )
