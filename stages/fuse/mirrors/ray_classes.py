"""Classification of LiDAR rays under the hypothesis that a plane reflects them."""

from dataclasses import dataclass
from enum import IntEnum

import numpy as np

from splatlabel.common.array_types import BoolArray, Float32Array, Float64Array, Int64Array
from splatlabel.stages.fuse.mirrors.geometry import reflect_points
from splatlabel.stages.fuse.mirrors.keyframes import Keyframes, observe_points
from splatlabel.stages.fuse.mirrors.plane_search import (
    MAX_INVARIANT_COSINE,
    compute_colour_distance,
)
from splatlabel.stages.fuse.plane_fitting import Plane

_MAX_SURROUND_TOLERANCES = 2.0  # how far behind a mirror the wall that it hangs on may be
_MIN_FREE_COUNT = 2
_OPERATOR_RADIUS_M = 0.6


class RayClass(IntEnum):
    OCCLUDED = 0
    """It ends in front of the plane."""
    OPAQUE = 1
    """It ends on the plane."""
    UNKNOWN = 2
    """It crosses the plane, but no keyframe observed its reflection."""
    INVARIANT = 3
    """It is consistent with a reflection, but ends on a surface that is its own reflection, such as the floor."""
    REFLECTED = 4
    """Its reflection ends on a measured surface of similar colour."""
    TRANSMITTED = 5
    """Its reflection ends in free space or on another colour, or a camera behind the plane measured its end."""


@dataclass(frozen=True, eq=False)
class ClassifiedRays:
    pixel_indices: Int64Array
    classes: Int64Array
    reflected_log_colours: Float32Array
    """(N, 3): the colour that was seen directly at the reflection of each `REFLECTED` or `INVARIANT` ray."""

    def compute_fraction(self, ray_class: RayClass) -> float:
        return np.count_nonzero(self.classes == ray_class) / max(1, len(self.classes))

    def select_pixels(self, *ray_classes: RayClass) -> Int64Array:
        return self.pixel_indices[np.isin(self.classes, ray_classes)]


def classify_ray_ends(keyframes: Keyframes, plane: Plane, pixel_indices: Int64Array) -> ClassifiedRays:
    """Classify rays from cameras in front of `plane` as `OCCLUDED`, `OPAQUE` or `UNKNOWN`.

    The LiDAR blurs depth edges, so each ray is replaced by that of the nearest smooth pixel.
    """
    pixel_indices = pixel_indices + keyframes.smooth_offsets[pixel_indices]
    heights = _compute_normalised_heights(keyframes, plane, pixel_indices)
    is_behind = _find_crossing_pixels(keyframes, plane, pixel_indices)
    classes = np.select(
        [heights > 1, ~is_behind & keyframes.is_measured[pixel_indices]],
        [RayClass.OCCLUDED, RayClass.OPAQUE],
        RayClass.UNKNOWN,
    )
    return ClassifiedRays(pixel_indices, classes, np.zeros((len(pixel_indices), 3), np.float32))


def classify_rays(keyframes: Keyframes, plane: Plane, pixel_indices: Int64Array) -> ClassifiedRays:
    """Classify rays as `classify_ray_ends` does, and those that cross `plane` by their reflections."""
    rays = classify_ray_ends(keyframes, plane, pixel_indices)
    mask = _find_crossing_pixels(keyframes, plane, rays.pixel_indices) & keyframes.is_smooth[rays.pixel_indices]
    rays.classes[mask], rays.reflected_log_colours[mask] = _classify_crossing_rays(
        keyframes, plane, rays.pixel_indices[mask]
    )
    return rays


def _compute_normalised_heights(keyframes: Keyframes, plane: Plane, pixel_indices: Int64Array) -> Float64Array:
    """Return the signed distance of each pixel's point from `plane`, in units of its tolerance."""
    heights_m = (keyframes.points_m[pixel_indices] - plane.origin_m) @ plane.normal
    return np.asarray(heights_m / keyframes.compute_tolerances_m(pixel_indices))


def _find_invariant_pixels(keyframes: Keyframes, plane: Plane, pixel_indices: Int64Array) -> BoolArray:
    return np.asarray(abs(keyframes.normals[pixel_indices] @ plane.normal) < MAX_INVARIANT_COSINE)


def _find_crossing_pixels(keyframes: Keyframes, plane: Plane, pixel_indices: Int64Array) -> BoolArray:
    thresholds = np.where(_find_invariant_pixels(keyframes, plane, pixel_indices), 0, -_MAX_SURROUND_TOLERANCES)
    return np.asarray(_compute_normalised_heights(keyframes, plane, pixel_indices) < thresholds)


def _classify_crossing_rays(
    keyframes: Keyframes, plane: Plane, pixel_indices: Int64Array
) -> tuple[Int64Array, Float32Array]:
    points_m = keyframes.points_m[pixel_indices]
    is_invariant = _find_invariant_pixels(keyframes, plane, pixel_indices)
    tolerances_m = keyframes.compute_tolerances_m(pixel_indices)
    reflected_m = reflect_points(plane, points_m)
    reflection = observe_points(keyframes, reflected_m, tolerances_m)
    is_free = reflection.free_counts >= np.maximum(_MIN_FREE_COUNT, 2 * reflection.surface_counts)
    is_surface = ~is_free & (reflection.surface_counts > 0)
    is_similar = compute_colour_distance(*(keyframes.log_colours[pixel_indices] - reflection.log_colours).T) < 1
    is_match = is_surface & is_similar
    is_conflict = (is_free | (is_surface & ~is_similar)) & keyframes.is_measured[pixel_indices]
    # The person who holds the camera appears only in the mirror, in space that other keyframes measured as free.
    horizontal_offsets_m = np.cross(reflected_m - keyframes.get_camera_positions(pixel_indices), keyframes.world_up)
    is_conflict &= (np.linalg.norm(horizontal_offsets_m, axis=1) > _OPERATOR_RADIUS_M) | is_invariant
    classes = np.select(
        [is_match & is_invariant, is_match, is_conflict],
        [RayClass.INVARIANT, RayClass.REFLECTED, RayClass.TRANSMITTED],
        RayClass.UNKNOWN,
    )
    return classes, reflection.log_colours
