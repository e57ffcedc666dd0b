"""Rigid bodies: groups of solids with an arbitrary pose, whose texture moves with them."""

from dataclasses import dataclass
from enum import IntEnum

import numpy as np
from scipy.spatial.transform import Rotation

from splatlabel.common.array_types import Float32Array, Float64Array
from splatlabel.common.geometry.trajectory import make_se3_matrix
from splatlabel.simulate.room import Shape, Vector3


class Role(IntEnum):
    AT_REST = 0
    MOVING = 1
    MIRROR = 2
    """The body's plane y = 0 reflects."""


@dataclass(frozen=True, eq=False)
class Body:
    solids: Float32Array
    """Rows as in `Room.solids`, in the body's frame."""
    world_from_body: Float64Array
    role: Role = Role.MOVING


def make_solid(
    centre_m: Vector3, half_extents_m: Vector3, colour: Float64Array, shape: Shape = Shape.BOX, contrast: float = 0.3
) -> Float32Array:
    """Return one axis-aligned solid, shape (1, 13)."""
    return np.array([[*centre_m, *half_extents_m, 1, 0, shape, *colour, contrast]], np.float32)


def make_capsule(length_m: float, radius_m: float, colour: Float64Array, contrast: float) -> Float32Array:
    """Return the solids of a capsule from the origin to z = -`length_m`."""
    shaft = make_solid((0, 0, -length_m / 2), (radius_m, radius_m, length_m / 2), colour, Shape.CYLINDER, contrast)
    radii_m = (radius_m, radius_m, radius_m)
    caps = [make_solid((0, 0, z), radii_m, colour, Shape.ELLIPSOID, contrast) for z in (0, -length_m)]
    return np.vstack([shaft, *caps])


def make_pose(position_m: Vector3 | Float64Array, *, yaw: float = 0, pitch: float = 0) -> Float64Array:
    """Return the (4, 4) transform that rotates by `pitch` about x, then by `yaw` about z, and then translates."""
    return make_se3_matrix(Rotation.from_euler("ZX", (yaw, pitch)), np.asarray(position_m, np.float64))
