"""The camera's velocity, from the tracker's poses."""

from collections.abc import Sequence

import numpy as np
from scipy.spatial.transform import Rotation

from splatlabel.common.array_types import Float64Array
from splatlabel.common.geometry.sensor_model import ROTATION, TRANSLATION
from splatlabel.common.geometry.trajectory import SAME_FRAME_TOLERANCE_NS
from splatlabel.common.scan.frames import Frame

_MAX_INTERVAL_S = 0.25  # a hand changes its velocity within a longer interval
_MAX_SPEED_M_S = 6.0
_MAX_ANGULAR_SPEED_RAD_S = 10.0


class CameraMotion:
    """Twists by finite differences. They are 0 where the poses are too sparse to show them, as between keyframes."""

    def __init__(self, tracked_frames: Sequence[Frame]) -> None:
        frames = sorted((frame for frame in tracked_frames if frame.stream != "ultrawide"), key=lambda f: f.time_ns)
        times_ns = np.array([frame.time_ns for frame in frames])
        is_distinct = np.r_[True, np.diff(times_ns) > SAME_FRAME_TOLERANCE_NS]
        poses = np.array([frame.camera.world_from_camera for frame in frames])[is_distinct]
        self._start_ns = times_ns[0]
        times_s = (times_ns[is_distinct] - self._start_ns) * 1e-9
        intervals_s = np.diff(times_s)
        steps = np.linalg.inv(poses[:-1]) @ poses[1:]
        rotation_vectors = Rotation.from_matrix(steps[:, :3, :3]).as_rotvec()
        # The chord of a step points along the velocity at its midpoint.
        translations_m = Rotation.from_rotvec(-rotation_vectors / 2).apply(steps[:, :3, 3])
        twists = np.c_[rotation_vectors, translations_m] / intervals_s[:, None]
        is_valid = intervals_s <= _MAX_INTERVAL_S
        is_valid &= np.linalg.norm(twists[:, ROTATION], axis=1) <= _MAX_ANGULAR_SPEED_RAD_S
        is_valid &= np.linalg.norm(twists[:, TRANSLATION], axis=1) <= _MAX_SPEED_M_S
        # Differencing and then interpolating attenuates hand tremor. This gives the five-point stencil instead.
        has_neighbours = is_valid[:-2] & is_valid[2:]
        twists[1:-1] -= np.diff(twists, 2, axis=0) / 6 * has_neighbours[:, None]
        self._times_s = (times_s[:-1] + intervals_s / 2)[is_valid]
        self._twists = twists[is_valid]

    def compute_twists(self, times_ns: Sequence[int]) -> Float64Array:
        """Return the (N, 6) angular and linear velocities at `times_ns`, in the camera frame."""
        if not len(self._times_s):
            return np.zeros((len(times_ns), 6))
        times_s = (np.array(times_ns) - self._start_ns) * 1e-9
        next_indices = np.searchsorted(self._times_s, times_s)
        neighbours = np.c_[next_indices - 1, next_indices].clip(0, len(self._times_s) - 1)
        distances_s = abs(self._times_s[neighbours] - times_s[:, None])
        # Inverse distance weighting of two neighbours is linear interpolation.
        weights = (distances_s <= _MAX_INTERVAL_S) / (distances_s + 1e-9)
        weights /= np.maximum(weights.sum(1, keepdims=True), 1e-9)
        return np.asarray((self._twists[neighbours] * weights[..., None]).sum(1))
