"""An articulated person who walks back and forth in front of the camera, and pauses."""

import numpy as np
from numpy.random import Generator

from splatlabel.common.array_types import Float64Array
from splatlabel.simulate.bodies import Body, make_capsule, make_pose, make_solid
from splatlabel.simulate.noise import compute_smoothstep
from splatlabel.simulate.room import BLUE, FLOOR_INDEX, RED, Room, Shape
from splatlabel.simulate.trajectory import ORBIT_RADIUS_RATIO, Trajectory

_WALK_DURATION_S, _PAUSE_DURATION_S = 2.2, 1.3
_CYCLE_DURATION_S = _WALK_DURATION_S + _PAUSE_DURATION_S
_TURN_DURATION_S = 0.6
_STRIDE_M = 1.2
_CAMOUFLAGE_PROBABILITY = 0.5


def sample_skin_colour(rng: Generator) -> Float64Array:
    return np.asarray(rng.uniform(0.45, 1) * np.array([0.88, 0.66, 0.54]))


def _sample_clothing(rng: Generator, room: Room, background_index: int) -> tuple[Float64Array, float]:
    """Return a colour and a texture contrast, sometimes close to those of the solid `background_index`."""
    if rng.random() < _CAMOUFLAGE_PROBABILITY:
        return room.solids[background_index, RED : BLUE + 1] + rng.normal(0, 0.015, 3), 0.1
    return rng.uniform(0.1, 0.85, 3), rng.uniform(0.05, 0.3)


class Person:
    """Walks on an ellipse between the camera's orbit and the furniture. The body frame has y forward and z up."""

    def __init__(self, rng: Generator, room: Room, trajectory: Trajectory) -> None:
        self._trajectory = trajectory
        self._radii_m = np.maximum(room.half_size_m - 1.45, ORBIT_RADIUS_RATIO * room.half_size_m + 0.6)
        self._waypoint_offsets = rng.uniform((-0.1, -1.2), (0.4, -0.3), (8, 2)).ravel()
        skin = sample_skin_colour(rng)
        shirt, shirt_contrast = _sample_clothing(rng, room, int(rng.choice(room.wall_indices)))
        trousers, trousers_contrast = _sample_clothing(rng, room, FLOOR_INDEX)
        self._trunk = np.vstack(
            [
                make_solid((0, 0, 1.2), (0.17, 0.105, 0.22), shirt, Shape.CYLINDER, shirt_contrast),
                make_solid((0, 0, 1.41), (0.22, 0.11, 0.08), shirt, Shape.ELLIPSOID, shirt_contrast),
                make_solid((0, 0, 0.96), (0.18, 0.12, 0.13), trousers, Shape.ELLIPSOID, trousers_contrast),
                make_solid((0, 0, 1.5), (0.05, 0.05, 0.06), skin, Shape.CYLINDER, 0.05),
                make_solid((0, 0.01, 1.63), (0.08, 0.1, 0.115), skin, Shape.ELLIPSOID, 0.05),
            ]
        )
        self._thigh = make_capsule(0.43, 0.075, trousers, trousers_contrast)
        self._shin = make_capsule(0.43, 0.055, trousers, trousers_contrast)
        self._upper_arm = make_capsule(0.29, 0.045, shirt, shirt_contrast)
        self._forearm = make_capsule(0.34, 0.034, skin, 0.05)

    def get_bodies(self, time_s: float) -> list[Body]:
        world_from_trunk, gait_phase, swing_amplitude = self._get_gait(time_s)
        bodies = [Body(self._trunk, world_from_trunk)]
        for side in (-1, 1):
            swing = side * swing_amplitude * np.sin(gait_phase)
            knee_flexion = 1.5 * swing_amplitude * max(0, side * np.cos(gait_phase))
            hip = world_from_trunk @ make_pose((0.09 * side, 0, 0.915), pitch=swing)
            shoulder = world_from_trunk @ make_pose((0.22 * side, 0, 1.4), pitch=-swing)
            bodies += [
                Body(self._thigh, hip),
                Body(self._shin, hip @ make_pose((0, 0, -0.43), pitch=-knee_flexion)),
                Body(self._upper_arm, shoulder),
                Body(self._forearm, shoulder @ make_pose((0, 0, -0.29), pitch=0.25 + swing_amplitude)),
            ]
        return bodies

    def _get_gait(self, time_s: float) -> tuple[Float64Array, float, float]:
        """Return `world_from_trunk`, the phase of the gait cycle and the amplitude of the limbs' swing, in radians."""
        cycle, elapsed_s = divmod(time_s, _CYCLE_DURATION_S)
        previous, start, end = (self._get_waypoint_azimuth(int(cycle) + step) for step in (-1, 0, 1))
        fraction = min(1.0, elapsed_s / _WALK_DURATION_S)
        azimuth = start + compute_smoothstep(fraction) * (end - start)
        turn = compute_smoothstep(elapsed_s / _TURN_DURATION_S)
        yaw = azimuth + np.pi * ((1 - turn) * (start < previous) + turn * (end < start))
        x_m, y_m = self._radii_m * (np.cos(azimuth), np.sin(azimuth))
        gait_phase = 2 * np.pi * abs(azimuth - start) * self._radii_m.mean() / _STRIDE_M
        return make_pose((x_m, y_m, 0), yaw=yaw), gait_phase, 0.45 * np.sin(np.pi * fraction)

    def _get_waypoint_azimuth(self, index: int) -> float:
        """Return where the pause before cycle `index` is: alternately in the view and at or beyond its right edge."""
        azimuth = self._trajectory.get_view_azimuth(index * _CYCLE_DURATION_S - _PAUSE_DURATION_S / 2)
        return float(azimuth + self._waypoint_offsets[index % len(self._waypoint_offsets)])
