"""Optional furniture that is positioned relative to the trajectory, so that the camera sees it."""

import numpy as np
from numpy.random import Generator

from splatlabel.common.array_types import Float64Array
from splatlabel.simulate.bodies import Body, Role, make_pose, make_solid
from splatlabel.simulate.noise import compute_smoothstep
from splatlabel.simulate.room import Room, Shape
from splatlabel.simulate.trajectory import DESK_HEIGHT_M, ORBIT_RADIUS_RATIO, Trajectory

_MOVE_DURATION_S = 1.0


def _get_floor_position_m(room: Room, azimuth: float) -> Float64Array:
    """Return a point, shape (3,), on the ellipse just inside the furniture along the walls."""
    radii_m = np.maximum(room.half_size_m - 1.05, ORBIT_RADIUS_RATIO * room.half_size_m + 0.6)
    return np.append(radii_m * (np.cos(azimuth), np.sin(azimuth)), 0)


def _get_desk_pose(trajectory: Trajectory) -> Float64Array:
    """Return `world_from_desk`. The origin is the centre of the desk's top, and y points away from the camera."""
    return make_pose((0, 0, DESK_HEIGHT_M), yaw=trajectory.get_heading(0) - np.pi / 2)


def generate_desk(rng: Generator, trajectory: Trajectory) -> Body:
    """Return a desk with an object of each shape. Its centre is bare, for close-ups."""
    colour = rng.uniform(0.3, 0.8, 3)
    solids = [make_solid((0, 0, -0.015), (0.6, 0.4, 0.015), colour, contrast=0.15)]
    leg_half_height_m = DESK_HEIGHT_M / 2 - 0.01
    solids += [
        make_solid((x, y, -0.02 - leg_half_height_m), (0.025, 0.025, leg_half_height_m), colour)
        for x in (-0.55, 0.55)
        for y in (-0.35, 0.35)
    ]
    for shape, x in zip(Shape, rng.permutation((-0.35, 0, 0.35)), strict=True):
        radius_m, half_height_m = rng.uniform(0.04, 0.08, 2)
        half_extents_m = (radius_m, radius_m, half_height_m)
        solids.append(make_solid((x, 0.28, half_height_m), half_extents_m, rng.uniform(0.2, 0.85, 3), shape))
    return Body(np.vstack(solids), _get_desk_pose(trajectory), Role.AT_REST)


def generate_standing_mirror(rng: Generator, room: Room, trajectory: Trajectory, time_s: float) -> list[Body]:
    """Return the frame and the glass of a mirror that leans back, and roughly faces the camera at `time_s`."""
    position_m = _get_floor_position_m(room, trajectory.get_view_azimuth(time_s))
    yaw = trajectory.get_heading(time_s) + np.pi / 2 + rng.uniform(-0.4, 0.4)
    world_from_mirror = make_pose(position_m, yaw=yaw, pitch=rng.uniform(0.08, 0.22))
    half_width_m, half_height_m = rng.uniform((0.22, 0.65), (0.35, 0.85))
    frame = make_solid((0, -0.017, half_height_m), (half_width_m, 0.015, half_height_m), rng.uniform(0.2, 0.85, 3))
    glass = make_solid((0, -0.001, half_height_m), (half_width_m - 0.03, 0.001, half_height_m - 0.03), np.zeros(3))
    return [Body(frame, world_from_mirror, Role.AT_REST), Body(glass, world_from_mirror, Role.MIRROR)]


class MovedBox:
    """A box, on the desk or on the floor in the first view, that is lifted, turned and set down at `move_time_s`."""

    def __init__(self, rng: Generator, room: Room, trajectory: Trajectory, move_time_s: float) -> None:
        if trajectory.is_at_desk:
            x, y, z = rng.uniform(0.04, 0.07, 3)
            positions_m = [(_get_desk_pose(trajectory) @ (side, 0.03, 0, 1))[:3] for side in (-0.2, 0.2)]
        else:
            x, y, z = rng.uniform((0.15, 0.15, 0.3), (0.25, 0.25, 0.4))
            azimuth = trajectory.get_view_azimuth(0)
            positions_m = [_get_floor_position_m(room, azimuth + offset) for offset in (0.15, 0.5)]
        self._solids = make_solid((0, 0, z), (x, y, z), rng.uniform(0.2, 0.85, 3))
        self._start_m, self._end_m = rng.permutation(positions_m)
        self._start_yaw, self._turn = rng.uniform(-0.8, 0.8, 2)
        self._start_time_s = move_time_s - _MOVE_DURATION_S / 2

    def get_bodies(self, time_s: float) -> list[Body]:
        progress = compute_smoothstep((time_s - self._start_time_s) / _MOVE_DURATION_S)
        lift_m = 0.4 * progress * (1 - progress)
        position_m = self._start_m + progress * (self._end_m - self._start_m) + (0, 0, lift_m)
        world_from_box = make_pose(position_m, yaw=self._start_yaw + progress * self._turn)
        return [Body(self._solids, world_from_box, Role.MOVING if 0 < progress < 1 else Role.AT_REST)]
