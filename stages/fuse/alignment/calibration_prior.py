"""The prior on the calibration, and the selection of the errors that the data show.

The prior is Gaussian and independent in the *error sources*. They are the calibration vector, but with the depth sensor
relative to the colour camera, because a phone derives its depth image from the colour image.
"""

from dataclasses import dataclass, replace

import numpy as np

from splatlabel.common.array_types import Float64Array
from splatlabel.common.pipeline.calibration import DepthCorrection, ImagingCalibration
from splatlabel.stages.fuse.alignment.parameters import CALIBRATION_DOF, COLOUR, DEPTH, LIDAR_SCALE, TRACKER_SCALE

# Standard deviations.
_COLOUR_SIGMAS = ImagingCalibration(
    focal_error=0.01, shift_x=0.003, shift_y=0.003, time_offset_s=0.03, readout_s=0.015, roll=0.003
)
_REGISTRATION_SIGMAS = ImagingCalibration(
    focal_error=0.005,
    shift_x=0.004,
    shift_y=0.004,
    time_offset_s=0.02,
    readout_s=0.01,
    baseline_x_m=0.003,
    baseline_y_m=0.003,
    roll=0.003,
)
# Published biases of Apple's LiDAR are up to 1 to 2%, or about 12 mm. Its tracker's scale is no more accurate.
DEPTH_CORRECTION_SIGMAS = DepthCorrection(
    scale=0.01,
    offset_m=0.01,
    range_per_m=0.001,
    incidence=0.005,
    tilt_x=0.003,
    tilt_y=0.003,
    curvature_x=0.01,
    curvature_y=0.01,
)
_TRACKER_SCALE_SIGMA = 0.01
_GROSS_SCALE_SIGMA = 0.2  # a wrong unit
# For separate colour and depth cameras, as on a Kinect.
_GROSS_REGISTRATION_FACTORS = ImagingCalibration(focal_error=15, shift_x=5, shift_y=5, baseline_x_m=8, baseline_y_m=8)

# In standard deviations. The imaging parameters are many, and their estimates have correlated errors.
_MIN_IMAGING_SIGNIFICANCE = 3.5
_MIN_DEPTH_SIGNIFICANCE = 2.5
# What the LiDAR's smoothing and other unmodelled effects can mimic. Each changes a typical depth by about 0.05%.
_IMAGING_MODEL_ERRORS = ImagingCalibration(
    focal_error=0.001,
    shift_x=0.0005,
    shift_y=0.0005,
    time_offset_s=0.001,
    readout_s=0.001,
    baseline_x_m=0.001,
    baseline_y_m=0.001,
    roll=0.0005,
)
_DEPTH_MODEL_ERRORS = DepthCorrection(
    scale=0.0005,
    offset_m=0.001,
    range_per_m=0.0003,
    incidence=0.002,
    tilt_x=0.002,
    tilt_y=0.002,
    curvature_x=0.01,
    curvature_y=0.01,
)


@dataclass(frozen=True, kw_only=True)
class CalibrationPrior:
    known_depth_scale: float | None
    allows_gross_scale: bool = False
    """Whether the LiDAR's scale may differ from the tracker's by far more than either's usual error."""
    allows_gross_registration: bool = False
    absent_sources: frozenset[int] = frozenset()
    """The indices of the error sources that are fixed at their mean."""

    def compute_mean(self) -> Float64Array:
        mean = np.zeros(CALIBRATION_DOF)
        mean[LIDAR_SCALE] = (self.known_depth_scale or 1) - 1
        return mean

    def compute_parametrisation(self) -> Float64Array:
        """Return the matrix A for which calibration vector = mean + A x, with x standard normal."""
        return _create_source_basis() * self._compute_source_sigmas()

    def select_sources(self, vector: Float64Array, covariance: Float64Array) -> "CalibrationPrior":
        """Return this prior without the sources that are insignificant in the posterior (`vector`, `covariance`).

        Many devices have no measurable error of a given kind, and there a noisy estimate would only add one. The
        sources are removed one at a time (backward elimination), because correlated ones can explain the same effect.
        """
        to_sources = np.linalg.inv(_create_source_basis())
        means = to_sources @ (vector - self.compute_mean())
        covariance = to_sources @ covariance @ to_sources.T
        model_errors = _stack_sources(_IMAGING_MODEL_ERRORS, _IMAGING_MODEL_ERRORS, _DEPTH_MODEL_ERRORS, 0)
        # The data show only how the two scales differ, so that difference is tested, and then shared by their priors.
        tests = np.eye(CALIBRATION_DOF)
        tests[LIDAR_SCALE, TRACKER_SCALE] = -1
        thresholds = np.where(
            np.arange(CALIBRATION_DOF) < DEPTH.stop, _MIN_IMAGING_SIGNIFICANCE, _MIN_DEPTH_SIGNIFICANCE
        )
        candidates = np.flatnonzero(self._compute_source_sigmas()[:TRACKER_SCALE] > 0).tolist()
        absent = set(range(TRACKER_SCALE)) - set(candidates)
        while candidates:
            variances = np.diag(tests @ covariance @ tests.T) + np.square(model_errors)
            significances = abs(tests @ means / thresholds)[candidates] / np.sqrt(variances[candidates])
            if significances.min() >= 1:
                break
            # The scale goes last: the tracker's scale would take its part, and make the LiDAR the reference.
            significances[np.equal(candidates, LIDAR_SCALE)] = np.nextafter(1, 0)
            index = candidates.pop(int(significances.argmin()))
            absent.add(index)
            gain = covariance[index] / covariance[index, index]
            means, covariance = means - gain * means[index], covariance - np.outer(gain, covariance[index])
        return replace(self, absent_sources=frozenset(absent))

    def _compute_source_sigmas(self) -> Float64Array:
        sigmas = _stack_sources(_COLOUR_SIGMAS, _REGISTRATION_SIGMAS, DEPTH_CORRECTION_SIGMAS, _TRACKER_SCALE_SIGMA)
        if self.allows_gross_registration:
            sigmas *= _stack_sources(
                _GROSS_REGISTRATION_FACTORS, _GROSS_REGISTRATION_FACTORS, DepthCorrection(), 0
            ).clip(1)
        if self.known_depth_scale:
            sigmas[LIDAR_SCALE] = 0
        if self.allows_gross_scale:
            free, fixed = (TRACKER_SCALE, LIDAR_SCALE) if self.known_depth_scale else (LIDAR_SCALE, TRACKER_SCALE)
            sigmas[[free, fixed]] = _GROSS_SCALE_SIGMA, 0
        sigmas[list(self.absent_sources)] = 0
        return sigmas


def _create_source_basis() -> Float64Array:
    """Return the matrix from the error sources to the calibration vector."""
    basis = np.eye(CALIBRATION_DOF)
    basis[DEPTH, COLOUR] = basis[COLOUR, COLOUR]
    return basis


def _stack_sources(
    colour: ImagingCalibration, registration: ImagingCalibration, depth: DepthCorrection, tracker_scale: float
) -> Float64Array:
    values = [value for model in (colour, registration, depth) for value in model.model_dump().values()]
    return np.array([*values, tracker_scale])
