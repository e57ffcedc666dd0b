"""The stored results of aligning a scan: the sensor's calibration, and the measurements made on the way."""

from pydantic import BaseModel, ConfigDict


class _StoredModel(BaseModel):
    model_config = ConfigDict(frozen=True, allow_inf_nan=False)


class ImagingCalibration(_StoredModel):
    """How the colour or the depth images deviate from the camera that the capture states."""

    focal_error: float = 0.0
    """True focal length / stated focal length - 1."""
    shift_x: float = 0.0
    """Shift of the principal point, as a fraction of the stated focal length."""
    shift_y: float = 0.0
    time_offset_s: float = 0.0
    """Exposure time of the image centre, minus the time of its pose."""
    readout_s: float = 0.0
    """Rolling shutter: the time from the first to the last line, along the image's short side."""
    baseline_x_m: float = 0.0
    """Position of the optical centre in the camera frame."""
    baseline_y_m: float = 0.0
    roll: float = 0.0
    """Rotation about the optical axis, in radians."""


class DepthCorrection(_StoredModel):
    """Corrected depth = depth x (1 + the sum of these coefficients times `compute_correction_basis`)."""

    scale: float = 0.0
    offset_m: float = 0.0
    range_per_m: float = 0.0
    """Times the depth."""
    incidence: float = 0.0
    """Times 1 - the cosine of the angle of incidence."""
    tilt_x: float = 0.0
    """Times the image coordinate, which runs from -0.5 to 0.5."""
    tilt_y: float = 0.0
    curvature_x: float = 0.0
    """Times the square of the image coordinate, minus its mean."""
    curvature_y: float = 0.0


class SensorCalibration(_StoredModel):
    """The corrections that `CalibratedViews` applies to the images. The defaults change nothing."""

    colour: ImagingCalibration = ImagingCalibration()
    depth: ImagingCalibration = ImagingCalibration()
    depth_correction: DepthCorrection = DepthCorrection()


class AlignmentReport(_StoredModel):
    """Measurements of the scan's alignment, which no later stage applies. None means not measurable."""

    refinement: str = "none"
    """The evidence behind the poses that were kept: `colour_and_depth`, `depth` or `none`."""
    lidar_scale_to_tracker: float | None = None
    """A length by the raw LiDAR, divided by the same length by the tracker."""
    lidar_scale_to_tracker_sigma: float | None = None
    """The standard deviation of `lidar_scale_to_tracker`."""
    trajectory_scale: float = 1.0
    """The factor that was applied to the tracker's path."""
    loop_closure_count: int = 0
    """Pairs of depth frames, over 5 s apart, that agree after refinement."""
    tracked_error_percent: float | None = None
    """Mean truncated point-to-plane distance between the validation pairs, in percent of depth, before refinement."""
    refined_error_percent: float | None = None
    """The same, with the poses and the calibration that were kept."""
    colour_match_fraction: float | None = None
    """The fraction of corners that other views see where the depth predicts, in the better pairs of views."""
    edge_alignment: float | None = None
    """Colour contrast at depth edges, relative to the contrast near them. It is about 1 for unrelated images."""
