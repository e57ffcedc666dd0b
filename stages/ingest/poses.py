"""Validation of an export's timestamps and poses, and their conversion to 4x4 camera-to-world matrices."""

from collections.abc import Callable, Sequence

import numpy as np
from scipy.spatial.transform import Rotation

from splatlabel.common.array_types import Float64Array
from splatlabel.common.errors import InputError
from splatlabel.common.geometry.camera import OPENGL_FROM_OPENCV
from splatlabel.common.geometry.trajectory import make_se3_matrix

Y_UP = np.array([0.0, 1.0, 0.0])
Z_UP = np.array([0.0, 0.0, 1.0])
UNTRACKED_POSE = np.full((4, 4), np.nan)
_MAX_POSITION_M = 1e6
_ORTHONORMALITY_TOLERANCE = 1e-2
_QUATERNION_NORM_TOLERANCE = 0.02

type MatrixRow = tuple[float | None, float | None, float | None, float | None]
"""One row of a pose in a JSON file, where NaN can be null."""
type ErrorFactory = Callable[[str], InputError]
"""Builds an error that names the file or row from a cause."""


def require_finite_time(time_s: float, make_error: ErrorFactory) -> float:
    if not np.isfinite(time_s):
        raise make_error(f"the timestamp {time_s} is not finite")
    return time_s


def parse_matrix_pose(
    values: Sequence[float | None], make_error: ErrorFactory, *, is_opengl: bool = True
) -> Float64Array:
    """Return the pose with OpenCV camera axes from 12 or 16 row-major `values`, whose axes `is_opengl` specifies."""
    pose = np.array([*values[:12], 0, 0, 0, 1], np.float64).reshape(4, 4)
    if not (abs(pose) < _MAX_POSITION_M).all():
        return UNTRACKED_POSE
    if is_opengl:
        pose = pose @ OPENGL_FROM_OPENCV
    pose[3] = (0, 0, 0, 1)
    rotation = pose[:3, :3]
    if abs(rotation @ rotation.T - np.eye(3)).max() > _ORTHONORMALITY_TOLERANCE or np.linalg.det(rotation) < 0:
        raise make_error("the pose is not a rigid transform")
    return pose


def parse_quaternion_pose(values: Sequence[float | None], make_error: ErrorFactory) -> Float64Array:
    """Return the pose from `values` in the order x, y, z, qx, qy, qz, qw."""
    position, quaternion = np.split(np.array(values, np.float64), [3])
    if not (abs(np.r_[position, quaternion]) < _MAX_POSITION_M).all() or not quaternion.any():
        return UNTRACKED_POSE
    if abs(np.linalg.norm(quaternion) - 1) > _QUATERNION_NORM_TOLERANCE:
        raise make_error("the quaternion does not have unit length")
    return make_se3_matrix(Rotation.from_quat(quaternion), position)
