"""The true path of the wide camera, and the drift that its tracker accumulates."""

import numpy as np
from numpy.random import Generator
from scipy.spatial.transform import Rotation

from splatlabel.common.array_types import Float64Array
from splatlabel.common.geometry.trajectory import make_se3_matrix
from splatlabel.simulate import Simulation
from splatlabel.simulate.noise import SmoothNoise, create_effect_rng
from splatlabel.simulate.room import Room

DESK_HEIGHT_M = 0.74
ORBIT_RADIUS_RATIO = 0.3  # of the room's half size

_ORBIT_PERIOD_S = 26.0
_REVISIT_TURN_COUNT = 1.15
_DESK_DISTANCE_M, _CLOSE_UP_DISTANCE_M = 0.9, 0.19
_SWAY_TRANSLATION, _SWAY_ROTATION = slice(0, 3), slice(3, 6)
_DRIFT_HARMONICS = 2 * np.pi * np.arange(1, 5)


class Trajectory:
    def __init__(self, simulation: Simulation, room: Room, rng: Generator) -> None:
        self._simulation = simulation
        self._half_size_m = room.half_size_m
        self._start_angle = rng.uniform(0, 2 * np.pi)
        self._sway = SmoothNoise(rng, 6, (3, 8))
        self._shake = SmoothNoise(rng, 3, (0.3, 0.9))
        self.is_at_desk = simulation.trajectory not in ("orbit", "revisit")

    def get_heading(self, time_s: float) -> float:
        """Return the azimuth of the optical axis without sway, in radians."""
        if self.is_at_desk:
            return self._start_angle
        is_revisit = self._simulation.trajectory == "revisit"
        period_s = self._simulation.seconds / _REVISIT_TURN_COUNT if is_revisit else _ORBIT_PERIOD_S
        return self._start_angle + 2 * np.pi * time_s / period_s

    def get_view_azimuth(self, time_s: float) -> float:
        """Return the approximate azimuth, from the room's centre, of the free floor in the middle of the view."""
        return self.get_heading(time_s) + (0 if self.is_at_desk else 0.45)

    def get_pose(self, time_s: float) -> Float64Array:
        """Return `world_from_camera`, shape (4, 4)."""
        return self._get_desk_pose(time_s) if self.is_at_desk else self._get_orbit_pose(time_s)

    def _get_orbit_pose(self, time_s: float) -> Float64Array:
        """Orbit the centre of the room, facing the furniture along the walls."""
        angle = self.get_heading(time_s)
        sway = self._sway(time_s)
        orbit_xy_m = ORBIT_RADIUS_RATIO * self._half_size_m * (np.cos(angle + 1.4), np.sin(angle + 1.4))
        position_m = np.array([*orbit_xy_m, 1.4]) + 0.08 * sway[_SWAY_TRANSLATION]
        yaw, pitch, roll = (
            (angle - np.pi / 2, -np.pi / 2 - 0.33, 0)
            + sway[_SWAY_ROTATION] * (0.15, 0.12, 0.03)
            + 0.003 * self._shake(time_s)
        )
        return make_se3_matrix(Rotation.from_euler("ZXZ", (yaw, pitch, roll)), position_m)

    def _get_desk_pose(self, time_s: float) -> Float64Array:
        """Face the centre of the desk. A close-up approaches it until halfway through the scan, and then retreats."""
        sway_gain = float(self._simulation.trajectory != "tripod")
        approach = np.sin(np.pi * time_s / self._simulation.seconds) ** 2 * (self._simulation.trajectory == "close_up")
        sway = sway_gain * self._sway(time_s)
        rotation = Rotation.from_euler(
            "ZXZ",
            (self._start_angle - np.pi / 2, -np.pi / 2 - 0.7 - 0.4 * approach, 0)
            + sway[_SWAY_ROTATION] * (0.3, 0.06, 0.03)
            + 0.003 * sway_gain * self._shake(time_s),
        )
        target_m = sway[_SWAY_TRANSLATION] * (0.06, 0.06, 0.005) * (1 - 0.7 * approach) + (0, 0, DESK_HEIGHT_M)
        distance_m = _DESK_DISTANCE_M + approach * (_CLOSE_UP_DISTANCE_M - _DESK_DISTANCE_M)
        return make_se3_matrix(rotation, target_m - rotation.apply((0, 0, distance_m)))


class AccumulatedDrift:
    """Drift that grows at an irregular rate. The rotation is about the vertical, because a tracker observes gravity."""

    def __init__(self, simulation: Simulation) -> None:
        rng = create_effect_rng(simulation.seed, "drift")
        azimuth = rng.uniform(0, 2 * np.pi)
        direction = np.array([np.cos(azimuth), np.sin(azimuth), rng.uniform(-0.2, 0.2)])
        self._translation_m = simulation.accumulated_drift_m * direction / np.linalg.norm(direction)
        self._rotation_vector = np.radians([0, 0, rng.choice((-1, 1)) * simulation.accumulated_drift_degrees])
        self._rate_amplitudes = rng.uniform(-0.25, 0.25, (2, len(_DRIFT_HARMONICS)))
        self._duration_s = simulation.seconds

    def __call__(self, time_s: float) -> tuple[Float64Array, Float64Array]:
        """Return the world-frame rotation vector and translation in metres."""
        fraction = time_s / self._duration_s
        progress = fraction + self._rate_amplitudes @ (np.sin(_DRIFT_HARMONICS * fraction) / _DRIFT_HARMONICS)
        return progress[0] * self._rotation_vector, progress[1] * self._translation_m
