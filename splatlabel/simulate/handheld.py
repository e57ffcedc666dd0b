"""What moves with the camera: the operator's hand, and a gripper."""

import numpy as np
from numpy.random import Generator

from splatlabel.common.array_types import Float64Array
from splatlabel.simulate.bodies import Body, make_capsule, make_pose, make_solid
from splatlabel.simulate.noise import SmoothNoise, compute_smoothstep
from splatlabel.simulate.person import sample_skin_colour
from splatlabel.simulate.room import Shape

_REACH_PERIOD_S = 3.0
_REACH_COUNT = 8
_FINGER_LENGTHS_M = (0.07, 0.08, 0.074, 0.056)


class Hand:
    """Reaches into the view from below, stays and withdraws. In its frame, the fingers point along -z."""

    def __init__(self, rng: Generator) -> None:
        skin = sample_skin_colour(rng)
        self._targets_camera_m = rng.uniform((-0.1, -0.03, 0.42), (0.1, 0.04, 0.6), (_REACH_COUNT, 3))
        self._yaw = rng.choice((-1, 1)) * rng.uniform(0.2, 0.6)
        self._tremor = SmoothNoise(rng, 3, (0.8, 2))
        self._palm = make_solid((0, 0, -0.05), (0.048, 0.018, 0.065), skin, Shape.ELLIPSOID, 0.06)
        self._forearm = make_capsule(0.45, 0.029, skin, 0.06)
        self._fingers = [make_capsule(length_m, 0.009, skin, 0.06) for length_m in _FINGER_LENGTHS_M]

    def get_bodies(self, time_s: float, world_from_camera: Float64Array) -> list[Body]:
        cycle, fraction = divmod(time_s / _REACH_PERIOD_S, 1)
        reach = compute_smoothstep((fraction - 0.05) / 0.3) * compute_smoothstep((1 - fraction) / 0.3)
        wrist_camera_m = self._targets_camera_m[int(cycle) % _REACH_COUNT] + 0.005 * self._tremor(time_s)
        wrist_camera_m += (1 - reach) * np.array([-0.5 * np.sin(self._yaw), 0.5 * np.cos(self._yaw), -0.05])
        wrist = world_from_camera @ make_pose(wrist_camera_m, yaw=self._yaw, pitch=-1.95)
        flexion = -0.35 - 0.25 * np.sin(4 * np.pi * fraction)
        thumb = wrist @ make_pose((0.035, 0, -0.035), yaw=-np.pi / 2, pitch=0.7)
        return [
            Body(self._palm, wrist),
            Body(self._forearm, wrist @ make_pose((0, 0, 0), pitch=np.pi)),
            Body(self._fingers[-1], thumb),
            *(
                Body(finger, wrist @ make_pose((0.033 - 0.022 * index, 0, -0.09), pitch=flexion))
                for index, finger in enumerate(self._fingers)
            ),
        ]


class Gripper:
    """Two jaws at the bottom of the view, at most 0.17 m from the camera, which slowly open and close."""

    def __init__(self, rng: Generator) -> None:
        colour = rng.uniform(0.1, 0.7, 3)
        self._jaw = make_solid((0, 0, 0.11), (0.008, 0.008, 0.055), colour, contrast=0.15)
        self._opening = SmoothNoise(rng, 1, (5, 10))

    def get_bodies(self, time_s: float, world_from_camera: Float64Array) -> list[Body]:
        half_gap_m = 0.03 + 0.005 * self._opening(time_s)[0]
        poses = (make_pose((side * half_gap_m, 0.06, 0), pitch=0.2) for side in (-1, 1))
        return [Body(self._jaw, world_from_camera @ camera_from_jaw) for camera_from_jaw in poses]
