"""A furnished room as a table of solids. The world frame is in metres, with z up and the floor at z = 0."""

from collections.abc import Callable
from dataclasses import dataclass, field
from enum import IntEnum

import numpy as np
from numpy.random import Generator

from splatlabel.common.array_types import Float32Array, Float64Array
from splatlabel.simulate import Simulation

type Vector3 = tuple[float, float, float]

HEIGHT_M = 2.6
FLOOR_INDEX = 0  # row of `Room.solids`

# Columns of `Room.solids`. They are integers, not slices, because the ray tracer's kernels read scalars.
CENTRE_X, CENTRE_Y, CENTRE_Z = 0, 1, 2
HALF_EXTENT_X, HALF_EXTENT_Y, HALF_EXTENT_Z = 3, 4, 5
COS_YAW, SIN_YAW = 6, 7
SHAPE = 8
RED, GREEN, BLUE = 9, 10, 11
TEXTURE_CONTRAST = 12

_TEXTURELESS_WALL = 0
_SCREEN_WALL = 1


class Shape(IntEnum):
    BOX = 0
    CYLINDER = 1
    ELLIPSOID = 2


@dataclass(frozen=True, eq=False)
class Room:
    half_size_m: Float64Array
    """Half the side lengths along x and y."""
    solids: Float32Array
    """One row per solid, shape (N, 13); the columns are this module's constants."""
    screen_index: int
    """Row of a dark screen, which returns little light to the LiDAR and none to the laser scanner."""
    mirror_index: int | None
    """Row of the mirror on the wall at positive y."""
    wall_indices: list[int]
    has_glossy_floor: bool


@dataclass
class _RoomBuilder:
    """Adds solids in a local frame (`origin_m`, `yaw`), with x along a wall and y pointing into the room."""

    rng: Generator
    origin_m: Float64Array = field(default_factory=lambda: np.zeros(2))
    yaw: float = 0.0
    rows: list[list[float]] = field(default_factory=list)

    def set_wall_frame(self, wall_index: int) -> None:
        """Centre the local frame in the room, with the wall `wall_index` at negative y."""
        self.origin_m = np.zeros(2)
        self.yaw = wall_index * np.pi / 2

    def sample_colour(self) -> Float64Array:
        return self.rng.uniform(0.2, 0.85, 3)

    def add_solid(
        self,
        centre_m: Vector3,
        half_extents_m: Vector3,
        colour: Float64Array,
        shape: Shape = Shape.BOX,
        contrast: float = 0.3,
    ) -> None:
        cos, sin = np.cos(self.yaw), np.sin(self.yaw)
        x, y = self.origin_m + np.array([[cos, -sin], [sin, cos]]) @ centre_m[:2]
        self.rows.append([x, y, centre_m[2], *half_extents_m, cos, sin, shape, *colour, contrast])

    def add_legs(
        self, half_x_m: float, half_y_m: float, height_m: float, radius_m: float, colour: Float64Array
    ) -> None:
        for x in (-half_x_m, half_x_m):
            for y in (-half_y_m, half_y_m):
                self.add_solid((x, y, height_m / 2), (radius_m, radius_m, height_m / 2), colour, Shape.CYLINDER)

    def add_ornament(self, x: float, y: float, base_z: float) -> None:
        radius_m = self.rng.uniform(0.05, 0.11)
        half_height_m = self.rng.uniform(0.06, 0.14)
        colour = self.sample_colour()
        shape = Shape(int(self.rng.integers(len(Shape))))
        self.add_solid((x, y, base_z + half_height_m), (radius_m, radius_m, half_height_m), colour, shape)


def _add_table(builder: _RoomBuilder) -> None:
    colour = builder.sample_colour()
    half_width_m = builder.rng.uniform(0.4, 0.6)
    height_m = builder.rng.uniform(0.5, 0.78)
    builder.add_solid((0, 0, height_m), (half_width_m, 0.35, 0.018), colour)
    builder.add_legs(half_width_m - 0.05, 0.3, height_m, 0.025, colour)
    builder.add_ornament(-0.2, 0.05, height_m)
    builder.add_ornament(0.2, -0.1, height_m)


def _add_chair(builder: _RoomBuilder) -> None:
    colour = builder.sample_colour()
    builder.add_solid((0, 0, 0.45), (0.22, 0.22, 0.015), colour)
    builder.add_legs(0.19, 0.19, 0.45, 0.016, colour)
    for x in (-0.19, 0.0, 0.19):
        builder.add_solid((x, -0.2, 0.68), (0.018, 0.01, 0.23), colour)
    builder.add_solid((0, -0.2, 0.92), (0.22, 0.012, 0.04), colour)


def _add_shelves(builder: _RoomBuilder) -> None:
    colour = builder.sample_colour()
    height_m = builder.rng.uniform(1.2, 1.9)
    for x in (-0.45, 0.45):
        builder.add_solid((x, -0.2, height_m / 2), (0.012, 0.17, height_m / 2), colour)
    for z in np.linspace(0.08, height_m, 4):
        builder.add_solid((0, -0.2, z), (0.45, 0.17, 0.012), colour)
        builder.add_ornament(builder.rng.uniform(-0.3, 0.3), -0.2, z)


def _add_lamp(builder: _RoomBuilder) -> None:
    colour = builder.sample_colour()
    height_m = builder.rng.uniform(1.2, 1.6)
    builder.add_solid((0, 0, 0.015), (0.14, 0.14, 0.015), colour, Shape.CYLINDER)
    builder.add_solid((0, 0, height_m / 2), (0.012, 0.012, height_m / 2), colour, Shape.CYLINDER)
    builder.add_solid((0, 0, height_m), (0.17, 0.17, 0.11), builder.sample_colour(), Shape.CYLINDER)


def _add_armchair(builder: _RoomBuilder) -> None:
    colour = builder.sample_colour()
    builder.add_solid((0, 0, 0.21), (0.4, 0.35, 0.21), colour)
    builder.add_solid((0, -0.28, 0.6), (0.4, 0.08, 0.25), colour)
    for x in (-0.42, 0.42):
        builder.add_solid((x, 0, 0.3), (0.07, 0.36, 0.3), colour)
    builder.add_solid((0, -0.1, 0.55), (0.2, 0.09, 0.16), builder.sample_colour(), Shape.ELLIPSOID)


_FURNITURE: tuple[Callable[[_RoomBuilder], None], ...] = (
    _add_table,
    _add_chair,
    _add_shelves,
    _add_lamp,
    _add_armchair,
    _add_chair,
)


def _add_clutter(builder: _RoomBuilder, half_size_m: Float64Array, object_count: int) -> None:
    """Add pictures, blocks, poles and rugs. Pictures and rugs are thin, to expose plane fitting that removes them."""
    for index in range(object_count):
        wall_index = int(builder.rng.integers(4))
        width, height, lateral_offset, inward_offset = builder.rng.uniform(0.3, 1, 4)
        builder.set_wall_frame(wall_index)
        wall_y = -half_size_m[1 - wall_index % 2]
        x = (lateral_offset - 0.65) * 2.2 * half_size_m[wall_index % 2]
        y = wall_y * (1 - 0.4 * inward_offset)
        picture = (x, wall_y + 0.01, 0.6 + inward_offset), (0.35 * width, 0.01, 0.3 * height), Shape.BOX
        block = (x, y, 0.25 * height), (0.2 * width, 0.15, 0.25 * height), Shape(index // 4 % len(Shape))
        pole = (x, y, 0.7 * height), (0.02 * width, 0.02 * width, 0.7 * height), Shape.CYLINDER
        rug = (x, y, 0.007 * height), (0.6 * width, 0.4, 0.007 * height), Shape.BOX
        centre_m, half_extents_m, shape = (picture, block, pole, rug)[index % 4]
        builder.add_solid(centre_m, half_extents_m, builder.sample_colour(), shape)


def generate_room(rng: Generator, simulation: Simulation) -> Room:
    half_size_m = rng.uniform(1.9, 3.0, 2) * simulation.room_scale
    builder = _RoomBuilder(rng)
    for z in (-0.05, HEIGHT_M + 0.05):  # floor and ceiling
        builder.add_solid((0, 0, z), (half_size_m[0], half_size_m[1], 0.05), builder.sample_colour())
    furniture_indices = iter(np.resize(rng.permutation(len(_FURNITURE)), 64))
    wall_indices = []
    for wall_index in range(4):
        half_length_m = half_size_m[wall_index % 2]
        distance_m = half_size_m[1 - wall_index % 2]
        builder.set_wall_frame(wall_index)
        wall_indices.append(len(builder.rows))
        contrast = 0.02 if wall_index == _TEXTURELESS_WALL else 0.2
        builder.add_solid(
            (0, -distance_m - 0.05, HEIGHT_M / 2),
            (half_length_m + 0.1, 0.05, HEIGHT_M / 2),
            builder.sample_colour(),
            contrast=0 if simulation.blank_walls else contrast,
        )
        if wall_index == _SCREEN_WALL:
            screen_index = len(builder.rows)
            builder.add_solid((0, 0.03 - distance_m, 1.5), (0.45, 0.03, 0.26), np.full(3, 0.04), contrast=0.05)
        cos, sin = np.cos(builder.yaw), np.sin(builder.yaw)
        tangent, normal = np.array([[cos, sin], [-sin, cos]])
        for offset_m in np.arange(0.7 - half_length_m, half_length_m - 1.2, 1.25):
            builder.origin_m = tangent * offset_m + normal * (rng.uniform(0.45, 0.6) - distance_m)
            builder.yaw = wall_index * np.pi / 2 + rng.uniform(-0.25, 0.25)
            _FURNITURE[next(furniture_indices)](builder)
    _add_clutter(builder, half_size_m, simulation.clutter)
    mirror_index = None
    if simulation.mirror:
        mirror_index = len(builder.rows)
        builder.set_wall_frame(0)
        builder.add_solid((0, half_size_m[1] - 0.015, 1.3), (0.45, 0.015, 0.55), np.zeros(3))
    solids = np.array(builder.rows, np.float32)
    return Room(half_size_m, solids, screen_index, mirror_index, wall_indices, simulation.glossy_floor)
