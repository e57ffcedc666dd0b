"""The systematic errors of one simulated device. A recording does not contain them."""

from dataclasses import dataclass

import numpy as np
from scipy.spatial.transform import Rotation

from splatlabel.common.array_types import Float32Array, Float64Array
from splatlabel.common.geometry.trajectory import make_se3_matrix
from splatlabel.simulate import Simulation
from splatlabel.simulate.noise import create_effect_rng

_SHORT_LIDAR_PROBABILITY = 0.8
_NEAR_RANGE_M = 0.25
_NEAR_RAMP_M = 0.03


@dataclass(frozen=True, eq=False)
class TrueCalibration:
    focal_ratio: float
    """The recorded focal length divided by the true one."""
    wide_from_lidar: Float64Array
    """Pose of the camera that the LiDAR's depth is really rendered from, shape (4, 4)."""
    time_offset_s: float
    """The pose recorded at time t is that of the image and LiDAR frame recorded at t + `time_offset_s`."""
    readout_time_s: float
    """Delay from the top row to the bottom row. A frame's timestamp is that of its middle row."""
    tracker_scale: float
    """The tracked path's length divided by the true one."""
    lidar_offset_m: float
    lidar_scale_error: float
    """Bias divided by depth."""
    lidar_range_error_per_m: float
    """Bias divided by squared depth."""
    lidar_incidence_error: float
    """Bias divided by depth and by one minus the cosine of the angle of incidence."""
    lidar_near_error_m: float
    """Additional bias under 22 cm, which falls to 0 at 25 cm."""

    def compute_lidar_bias_m(self, depth_m: Float32Array, incidence_cosines: Float32Array) -> Float32Array:
        """Return measured minus true depth, without noise."""
        relative_bias = (
            self.lidar_scale_error
            + self.lidar_range_error_per_m * depth_m
            + self.lidar_incidence_error * (1 - incidence_cosines)
        )
        near_weights = ((_NEAR_RANGE_M - depth_m) / _NEAR_RAMP_M).clip(0, 1)
        bias_m = self.lidar_offset_m + relative_bias * depth_m + self.lidar_near_error_m * near_weights
        return np.asarray(bias_m, np.float32)


def sample_calibration(simulation: Simulation) -> TrueCalibration:
    """Draw each error's sign and size. Published measurements bound the LiDAR's bias, which is mostly negative."""
    rng = create_effect_rng(simulation.seed, "calibration")

    def sample_signed(minimum: float, maximum: float) -> float:
        return float(rng.choice((-1, 1)) * rng.uniform(minimum, maximum))

    def sample_vector(max_length: float) -> Float64Array:
        vector = rng.normal(size=3)
        return np.asarray(vector / np.linalg.norm(vector) * rng.uniform(0.5, 1) * max_length)

    # Sources disagree on whether the bias of 1 to 2% at 1 m is an offset or a scale, so it is split at random.
    bias_sign = -1 if rng.random() < _SHORT_LIDAR_PROBABILITY else 1
    offset_share = rng.uniform(0.2, 0.8)
    return TrueCalibration(
        focal_ratio=1 + simulation.focal_error * sample_signed(0.003, 0.01),
        wide_from_lidar=make_se3_matrix(
            Rotation.from_rotvec(simulation.registration_error * sample_vector(np.radians(0.4))),
            simulation.registration_error * sample_vector(0.005),
        ),
        time_offset_s=simulation.time_offset * sample_signed(0.005, 0.075),
        readout_time_s=simulation.rolling_shutter * rng.uniform(0.008, 0.02),
        tracker_scale=1 + simulation.tracker_scale_error * sample_signed(0.004, 0.012),
        lidar_offset_m=simulation.lidar_bias * bias_sign * offset_share * rng.uniform(0.01, 0.015),
        lidar_scale_error=simulation.lidar_bias * bias_sign * (1 - offset_share) * rng.uniform(0.01, 0.02),
        lidar_range_error_per_m=simulation.lidar_bias * sample_signed(0.0003, 0.0015),
        lidar_incidence_error=simulation.lidar_bias * sample_signed(0.002, 0.008),
        lidar_near_error_m=simulation.lidar_near_error * sample_signed(0.025, 0.035),
    )
