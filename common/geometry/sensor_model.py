"""Projection through a calibrated, moving rolling-shutter sensor, for a batch of B views with N points each.

The *rig frame* of a view is its camera frame at the time of its pose. *Image coordinates* run from -0.5 to 0.5 across
the image, at any resolution. A *twist* is an angular velocity (rad/s) and a linear velocity (m/s), in the rig frame.
"""

from collections.abc import Sequence

import numpy as np
from scipy.spatial.transform import Rotation

from splatlabel.common.array_types import Float32Array, Float64Array
from splatlabel.common.geometry.camera import Pinhole
from splatlabel.common.geometry.trajectory import make_se3_matrix
from splatlabel.common.pipeline.calibration import ImagingCalibration

ROTATION = slice(0, 3)
TRANSLATION = slice(3, 6)
_NEAR_PLANE_M = np.float32(1e-3)


def pack_intrinsics(pinholes: Sequence[Pinhole]) -> Float32Array:
    """Return (B, 3, 2): the focal lengths and principal point in image coordinates, and the readout direction."""
    sizes = np.array([pinhole.size for pinhole in pinholes])
    focal_lengths = np.array([(pinhole.fx, pinhole.fy) for pinhole in pinholes]) / sizes
    centres = convert_to_image_coordinates(np.array([(pinhole.cx, pinhole.cy) for pinhole in pinholes]), sizes)
    # A sensor's lines run along its long side, however the image was rotated for storage.
    is_portrait = sizes[:, 0] < sizes[:, 1]
    return np.stack([focal_lengths, centres, np.c_[is_portrait, ~is_portrait]], 1).astype(np.float32)


def convert_to_image_coordinates(pixels: np.typing.ArrayLike, size: np.typing.ArrayLike) -> Float32Array:
    """Return (..., 2) `pixels`, as (column, row) in an image of `size` (width, height), in image coordinates."""
    return np.asarray((np.asarray(pixels) + 0.5) / np.asarray(size) - 0.5, np.float32)


def create_coordinate_grid(size: tuple[int, int]) -> Float32Array:
    """Return the (2, H, W) image coordinates of the pixel centres of an image of `size` (width, height)."""
    return np.array(np.meshgrid(*(convert_to_image_coordinates(np.arange(length), length) for length in size)))


def convert_to_transforms(increments: Float64Array) -> Float64Array:
    """Return (B, 4, 4) rigid transforms from (B, 6) `increments`: a rotation vector, then a translation."""
    return make_se3_matrix(Rotation.from_rotvec(increments[:, ROTATION]), increments[:, TRANSLATION])


def compute_cross_products(first: Float32Array, second: Float32Array) -> Float32Array:
    """Return the cross products of (B, 3, N) vectors. `np.cross` is several times slower on this layout."""
    (ax, ay, az), (bx, by, bz) = first.swapaxes(0, 1), second.swapaxes(0, 1)
    return np.stack([ay * bz - az * by, az * bx - ax * bz, ax * by - ay * bx], 1)


class SensorModel:
    def __init__(self, calibration: ImagingCalibration, intrinsics: Float32Array, twists: Float64Array) -> None:
        """`intrinsics` are the stated ones, from `pack_intrinsics`, and `twists` are (B, 6)."""
        focal_lengths, centres, readout_directions = intrinsics.swapaxes(0, 1)[..., None]
        self._calibration = calibration
        self._focal_scale = 1 + calibration.focal_error
        self._focal_lengths = focal_lengths * self._focal_scale
        self._centres = centres + focal_lengths * np.array([[calibration.shift_x], [calibration.shift_y]], np.float32)
        self._baseline_m = np.array([[calibration.baseline_x_m], [calibration.baseline_y_m], [0]], np.float32)
        self._roll = Rotation.from_rotvec([0, 0, calibration.roll]).as_matrix().astype(np.float32)
        self._readout_directions = readout_directions.swapaxes(1, 2)
        self._twists = twists.astype(np.float32)
        # (B, 3, 3): multiplying by it is the cross product with the angular velocity.
        self._angular_velocities = np.cross(np.eye(3, dtype=np.float32), self._twists[:, None, ROTATION])

    def unproject(self, coordinates: Float32Array, depth_m: Float32Array) -> Float32Array:
        """Return the (B, 3, N) points in the rig frame, from (B, 2, N) image `coordinates` and (B, N) z-depth."""
        z_m = depth_m[:, None]
        points_m = np.concatenate([(coordinates - self._centres) / self._focal_lengths * z_m, z_m], 1)
        return self._move_points(self._roll @ points_m + self._baseline_m, self._compute_times_s(coordinates))

    def project(self, points_m: Float32Array) -> tuple[Float32Array, Float32Array]:
        """Return the image coordinates and z-depth of `points_m`. It is the inverse of `unproject`."""
        # A point's exposure time depends on its line, so this is a fixed-point iteration from the central line.
        times_s = np.full((1, 1, 1), self._calibration.time_offset_s, np.float32)
        for _ in range(2 if self._calibration.readout_s else 1):
            sensor_points_m = self._roll.T @ (self._move_points(points_m, -times_s) - self._baseline_m)
            z_m = np.maximum(sensor_points_m[:, 2:], _NEAR_PLANE_M)
            coordinates = sensor_points_m[:, :2] / z_m * self._focal_lengths + self._centres
            times_s = self._compute_times_s(coordinates.clip(-1, 1))
        return coordinates, z_m[:, 0]

    def compute_jacobians(
        self, coordinates: Float32Array, points_m: Float32Array, directions: Float32Array
    ) -> tuple[Float32Array, Float32Array]:
        """Return the derivatives of the unprojected `points_m` along `directions`, both (B, 3, N) in the rig frame.

        They are by an increment of the pose, (B, 6, N), and by the fields of `ImagingCalibration`, (B, 8, N).
        """
        by_pose = np.concatenate([compute_cross_products(points_m, directions), directions], 1)
        by_baseline = directions[:, :2]
        by_focal = (by_baseline * points_m[:, :2]).sum(1, keepdims=True) / -self._focal_scale
        by_shift = by_baseline * (points_m[:, 2:] / -self._focal_scale)
        by_time = self._twists[:, None] @ by_pose
        by_readout = by_time * (self._readout_directions @ coordinates)
        return by_pose, np.concatenate([by_focal, by_shift, by_time, by_readout, by_baseline, by_pose[:, 2:3]], 1)

    def _compute_times_s(self, coordinates: Float32Array) -> Float32Array:
        lines = self._readout_directions @ coordinates
        return np.asarray(self._calibration.time_offset_s + self._calibration.readout_s * lines, np.float32)

    def _move_points(self, points_m: Float32Array, times_s: Float32Array) -> Float32Array:
        """Transform `points_m` from the camera frame at `times_s` to the rig frame, to second order in time."""
        steps_m = (self._angular_velocities @ points_m + self._twists[:, TRANSLATION, None]) * times_s
        return np.asarray(points_m + steps_m + (self._angular_velocities @ steps_m) * (times_s / 2), np.float32)
