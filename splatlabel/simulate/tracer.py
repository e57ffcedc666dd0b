"""An analytic ray tracer for the simulated room. It shares no code with the rasteriser that it evaluates."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import cv2
import numpy as np
from numpy.random import Generator
from numpy.typing import NDArray

from splatlabel.common.array_types import BoolArray, Float32Array, Float64Array
from splatlabel.common.geometry.camera import transform_vectors
from splatlabel.simulate.bodies import Body, Role
from splatlabel.simulate.ray_kernel import generate_texture, trace_rays
from splatlabel.simulate.room import (
    CENTRE_X,
    CENTRE_Y,
    CENTRE_Z,
    FLOOR_INDEX,
    HALF_EXTENT_X,
    HALF_EXTENT_Y,
    HALF_EXTENT_Z,
    Room,
)

type _Window = tuple[slice, slice]

_CULLING_STRIDE = 8
_CULLING_MARGIN_M = 0.01  # covers the camera's translation during the readout
_MIRROR_REFLECTANCE = 0.9
_FLOOR_REFLECTANCE = 0.15  # at normal incidence
_FLOOR_BLUR_RATIO = 0.004  # of the image's long side
_REFLECT_Y, _REFLECT_Z = np.diag([1.0, -1, 1, 1]), np.diag([1.0, 1, -1, 1])


@dataclass(frozen=True, eq=False)
class Rays:
    directions: Float32Array
    """In the camera frame, shape (H, W, 3)."""
    origins_m: Float64Array
    """Of each row, in the camera frame, shape (H, 3). They differ only with a rolling shutter."""
    near_m: Float32Array
    """Ray parameter below which hits are ignored, shape (H, W)."""
    world_from_camera: Float64Array

    @classmethod
    def from_directions(cls, directions: Float32Array, world_from_camera: Float64Array) -> "Rays":
        near_m = np.zeros(directions.shape[:2], np.float32)
        return cls(directions, np.zeros((len(directions), 3)), near_m, world_from_camera)

    def crop(self, window: _Window) -> "Rays":
        return Rays(self.directions[window], self.origins_m[window[0]], self.near_m[window], self.world_from_camera)

    def transform(self, new_from_world: Float64Array) -> "Rays":
        return replace(self, world_from_camera=new_from_world @ self.world_from_camera)

    def compute_incidence_cosines(self, normals_world: Float32Array) -> Float32Array:
        directions_world = transform_vectors(self.directions, self.world_from_camera[:3, :3])
        dot_products = np.einsum("ijk,ijk->ij", directions_world, normals_world)
        return np.asarray(np.abs(dot_products) / np.sqrt(np.einsum("ijk,ijk->ij", directions_world, directions_world)))


@dataclass(frozen=True, eq=False)
class RayHits:
    depth_m: Float32Array
    """Ray parameter, shape (H, W): z-depth if the rays have z = 1, and 0 for a miss."""
    normals_world: Float32Array
    """Unit normals that face the camera, shape (H, W, 3)."""
    radiance: Float32Array
    """RGB, shape (H, W, 3)."""
    solid_index: NDArray[np.int32]
    """Row of `Room.solids`, shape (H, W); -1 for a miss, and `RayTracer.get_role_index` for a body."""


class RayTracer:
    def __init__(self, room: Room, rng: Generator) -> None:
        self._room = room
        self._texture = generate_texture(rng)

    def get_role_index(self, role: Role) -> int:
        """Return the `solid_index` of the bodies that have `role`."""
        return len(self._room.solids) + role

    def trace_surfaces(self, rays: Rays, bodies: Sequence[Body]) -> RayHits:
        """Return the first hit of each ray, treating mirrors as opaque."""
        return self.draw_bodies(self._cast_rays(rays, self._room.solids), rays, bodies)

    def trace_with_reflections(self, rays: Rays, bodies: Sequence[Body]) -> RayHits:
        """Return what a sensor measures: mirror pixels have the depth and radiance of the reflected scene."""
        hits = self.trace_surfaces(rays, bodies)
        if self._room.mirror_index is not None:
            self._reflect_wall_mirror(hits, rays, bodies, self._room.mirror_index)
        for body in bodies:
            if body.role == Role.MIRROR:
                reflection = body.world_from_body @ _REFLECT_Y @ np.linalg.inv(body.world_from_body)
                reflected_rays = replace(rays.transform(reflection), near_m=hits.depth_m)
                mask = hits.solid_index == self.get_role_index(Role.MIRROR)
                other_bodies = [other for other in bodies if other is not body]
                self._draw_reflection(hits, mask, reflected_rays, self._room.solids, other_bodies)
        return hits

    def draw_bodies(self, hits: RayHits, rays: Rays, bodies: Sequence[Body]) -> RayHits:
        """Overwrite `hits` wherever one of `bodies` is nearer, and return it."""
        for body in bodies:
            body_rays = rays.transform(np.linalg.inv(body.world_from_body))
            if (window := _find_visible_window(body_rays, body.solids)) is None:
                continue
            body_hits = self._cast_rays(body_rays.crop(window), body.solids)
            mask = (body_hits.solid_index >= 0) & (body_hits.depth_m < hits.depth_m[window])
            hits.depth_m[window][mask] = body_hits.depth_m[mask]
            hits.normals_world[window][mask] = transform_vectors(
                body_hits.normals_world[mask], body.world_from_body[:3, :3]
            )
            hits.radiance[window][mask] = body_hits.radiance[mask]
            hits.solid_index[window][mask] = self.get_role_index(body.role)
        return hits

    def compute_silhouette(self, rays: Rays, bodies: Sequence[Body]) -> BoolArray:
        """Return the rays that hit one of `bodies`, ignoring occlusion."""
        mask = np.zeros(rays.near_m.shape, np.bool_)
        for body in bodies:
            mask |= self._cast_rays(rays.transform(np.linalg.inv(body.world_from_body)), body.solids).solid_index >= 0
        return mask

    def draw_floor_gloss(self, hits: RayHits, rays: Rays, bodies: Sequence[Body]) -> None:
        """Blend a blurred reflection into the floor's radiance, weighted by Schlick's Fresnel approximation."""
        floor_mask = hits.solid_index == FLOOR_INDEX
        if (window := _find_bounding_window(floor_mask)) is None:
            return
        near_m = np.where(floor_mask, hits.depth_m, np.float32(0))
        reflected_rays = replace(rays.transform(_REFLECT_Z), near_m=near_m).crop(window)
        mask = floor_mask[window]
        # Dividing by the blurred mask keeps the rays of other surfaces out of the blur.
        weighted = np.dstack([self.trace_surfaces(reflected_rays, bodies).radiance * mask[..., None], mask])
        blurred = cv2.GaussianBlur(weighted, (0, 0), _FLOOR_BLUR_RATIO * max(floor_mask.shape))[mask]
        cosines = rays.crop(window).compute_incidence_cosines(hits.normals_world[window])[mask, None]
        reflectance = _FLOOR_REFLECTANCE + (1 - _FLOOR_REFLECTANCE) * (1 - cosines) ** 5
        radiance = hits.radiance[window]
        radiance[mask] += reflectance * (blurred[:, :3] / blurred[:, 3:] - radiance[mask])

    def _reflect_wall_mirror(self, hits: RayHits, rays: Rays, bodies: Sequence[Body], mirror_index: int) -> None:
        mask = (hits.solid_index == mirror_index) & (hits.normals_world[..., 1] < -0.9)
        solids = self._room.solids.copy()
        plane_y = solids[mirror_index, CENTRE_Y] - solids[mirror_index, HALF_EXTENT_Y]
        reflection = _REFLECT_Y.copy()
        reflection[1, 3] = 2 * plane_y
        # Solids behind the mirror would occlude the virtual camera. They are moved, not deleted, because a solid's
        # row index determines its texture.
        solids[solids[:, CENTRE_Y] >= plane_y, CENTRE_Z] += 1000
        self._draw_reflection(hits, mask, rays.transform(reflection), solids, bodies)

    def _draw_reflection(
        self, hits: RayHits, mirror_mask: BoolArray, reflected_rays: Rays, solids: Float32Array, bodies: Sequence[Body]
    ) -> None:
        if (window := _find_bounding_window(mirror_mask)) is None:
            return
        rays, mask = reflected_rays.crop(window), mirror_mask[window]
        reflected_hits = self.draw_bodies(self._cast_rays(rays, solids), rays, bodies)
        hits.depth_m[window][mask] = reflected_hits.depth_m[mask]
        hits.radiance[window][mask] = _MIRROR_REFLECTANCE * reflected_hits.radiance[mask]

    def _cast_rays(self, rays: Rays, solids: Float32Array) -> RayHits:
        rotation, translation_m = rays.world_from_camera[:3, :3], rays.world_from_camera[:3, 3]
        directions_world = transform_vectors(rays.directions, rotation)
        origins_world_m = rays.origins_m @ rotation.T + translation_m
        near_m = np.ascontiguousarray(rays.near_m)
        return RayHits(*trace_rays(directions_world, origins_world_m, near_m, solids, self._texture))


def _find_bounding_window(mask: BoolArray, stride: int = 1) -> _Window | None:
    """Return the pixels around `mask`, which samples every `stride`th pixel, or None if it is empty."""
    rows, columns = np.flatnonzero(mask.any(1)), np.flatnonzero(mask.any(0))
    if len(rows) == 0:
        return None
    top, left = (max(0, stride * indices[0] - _CULLING_STRIDE) for indices in (rows, columns))
    bottom, right = (stride * indices[-1] + _CULLING_STRIDE for indices in (rows, columns))
    return slice(top, bottom), slice(left, right)


def _find_visible_window(rays: Rays, solids: Float32Array) -> _Window | None:
    """Return the pixels whose rays may hit the bounding sphere of `solids`, or None if there are none."""
    centres_m, half_extents_m = solids[:, CENTRE_X : CENTRE_Z + 1], solids[:, HALF_EXTENT_X : HALF_EXTENT_Z + 1]
    lower_m, upper_m = (centres_m - half_extents_m).min(0), (centres_m + half_extents_m).max(0)
    radius_m = np.linalg.norm(upper_m - lower_m) / 2 + _CULLING_MARGIN_M
    offset_camera_m = ((lower_m + upper_m) / 2 - rays.world_from_camera[:3, 3]) @ rays.world_from_camera[:3, :3]
    distance_m = np.linalg.norm(offset_camera_m)
    directions = rays.directions[::_CULLING_STRIDE, ::_CULLING_STRIDE]
    sample_spacing = np.linalg.norm(np.diff(directions[:2], axis=0), axis=-1).max(initial=0)
    max_angle = np.arcsin(radius_m / distance_m) + 1.5 * sample_spacing if distance_m > radius_m else np.pi
    lengths = np.sqrt(np.einsum("ijk,ijk->ij", directions, directions))
    mask = directions @ offset_camera_m >= np.cos(max_angle) * distance_m * lengths
    return _find_bounding_window(mask, _CULLING_STRIDE)
