"""The tests that tell a mirror from a doorway, a gap between furniture, and a room's own plane of symmetry."""

from dataclasses import dataclass, replace

import numpy as np

from splatlabel.common.array_types import BoolArray, Int64Array
from splatlabel.common.image.ops import dilate_mask
from splatlabel.stages.fuse.mirrors.geometry import find_crossing_rays, intersect_rays, reflect_points, reflect_vectors
from splatlabel.stages.fuse.mirrors.keyframes import Keyframes, observe_points, subsample_evenly
from splatlabel.stages.fuse.mirrors.outline import sample_rays
from splatlabel.stages.fuse.mirrors.ray_classes import ClassifiedRays, RayClass, classify_rays
from splatlabel.stages.fuse.plane_fitting import Plane
from splatlabel.stages.fuse.specular_region import SpecularRegion

_PATH_COUNT = 150
_SAMPLES_PER_PATH = 40
_PATH_CLEARANCE_TOLERANCES = 2.5
_MIN_SURFACE_PER_FREE_COUNT = 4
_MARGIN_CELLS = 3
_MIN_REFLECTED_RAY_COUNT = 50
MIN_FRAME_COUNT = 3
_MIN_REFLECTED_FRACTION = 0.1
MAX_CONTRADICTING_FRACTION = 0.3
_REFUTING_FRACTION = 0.5
_MAX_INCONCLUSIVE_DIRECT_FRACTION = 0.05
MIN_EDGE_FRACTION = 0.45
_MIN_TEXTURED_EDGE_FRACTION = 0.35
_MIN_CORRELATION = 0.3
_CONCLUSIVE_CORRELATION = 0.7


@dataclass(frozen=True, kw_only=True)
class MirrorEvidence:
    """Statistics of the rays through a region."""

    frame_count: int
    """The number of keyframes with a reflected ray."""
    reflected_count: int
    reflected_fraction: float
    conflict_fraction: float
    """Of the rays that are reflected, opaque or transmitted: the latter two."""
    blocked_fraction: float
    """Of the reflected rays: those that a surface in front of the mirror would have stopped."""
    directly_seen_fraction: float
    """Of the reflected rays: those whose end a keyframe also measured, but not through the region."""
    edge_fraction: float
    """Of the rays through the outline: those at a depth discontinuity."""
    lower_edge_fraction: float
    """The same along the bottom of the outline, where a doorway has no discontinuity."""
    texture_correlation: float
    """Between the colours in the region and those of their reflections, within each surface."""

    @property
    def is_contradicted(self) -> bool:
        """A person who walks about contradicts even a true mirror in part, so that alone does not refute it."""
        return (
            self.directly_seen_fraction > MAX_CONTRADICTING_FRACTION
            or max(self.conflict_fraction, self.blocked_fraction) > _REFUTING_FRACTION
        )

    @property
    def is_probable(self) -> bool:
        return (
            self.frame_count >= MIN_FRAME_COUNT
            and self.reflected_count >= _MIN_REFLECTED_RAY_COUNT
            and self.reflected_fraction >= _MIN_REFLECTED_FRACTION
            and not self.is_contradicted
            and (self.is_conclusive or self.directly_seen_fraction <= _MAX_INCONCLUSIVE_DIRECT_FRACTION)
            and self.edge_fraction >= (_MIN_TEXTURED_EDGE_FRACTION if self._has_same_texture else MIN_EDGE_FRACTION)
            and (self._has_same_texture or (self._is_consistent and self.texture_correlation >= _MIN_CORRELATION))
        )

    @property
    def is_conclusive(self) -> bool:
        """A probable mirror may be a doorway into a similar room, unless it has a lower edge or the same texture."""
        has_lower_edge = self.lower_edge_fraction >= MIN_EDGE_FRACTION
        return self._is_consistent and (has_lower_edge or self._has_same_texture)

    @property
    def _has_same_texture(self) -> bool:
        return self.texture_correlation >= _CONCLUSIVE_CORRELATION

    @property
    def _is_consistent(self) -> bool:
        return max(self.conflict_fraction, self.blocked_fraction) <= MAX_CONTRADICTING_FRACTION


def collect_evidence(keyframes: Keyframes, region: SpecularRegion) -> MirrorEvidence | None:
    """Return the evidence for a mirror in `region`, or None if it reflects no ray."""
    plane = region.plane
    rays = classify_rays(keyframes, plane, sample_rays(keyframes, region)[1])
    reflected_pixels = np.unique(rays.select_pixels(RayClass.REFLECTED))
    if not len(reflected_pixels):
        return None
    pixels = subsample_evenly(reflected_pixels, _PATH_COUNT)
    conflict_fraction = rays.compute_fraction(RayClass.OPAQUE) + rays.compute_fraction(RayClass.TRANSMITTED)
    reflected_fraction = rays.compute_fraction(RayClass.REFLECTED)
    return MirrorEvidence(
        frame_count=len(np.unique(keyframes.get_frame_indices(reflected_pixels))),
        reflected_count=len(reflected_pixels),
        reflected_fraction=reflected_fraction,
        conflict_fraction=conflict_fraction / (conflict_fraction + reflected_fraction),
        blocked_fraction=_measure_blocked_fraction(keyframes, plane, pixels),
        directly_seen_fraction=measure_directly_seen_fraction(keyframes, region, pixels),
        edge_fraction=measure_edge_fraction(keyframes, region, get_boundary_mask(region.cell_mask)),
        lower_edge_fraction=measure_edge_fraction(
            keyframes, region, region.cell_mask & (region.cell_mask.cumsum(0) == 1)
        ),
        texture_correlation=correlate_textures(keyframes, rays),
    )


def correlate_textures(keyframes: Keyframes, rays: ClassifiedRays) -> float:
    """Return the correlation between the colours of the `REFLECTED` rays and those at their reflections.

    Each keyframe's mean for each surface orientation is removed: two rooms often share their paint and their floor.
    """
    is_reflected = rays.classes == RayClass.REFLECTED
    pixels = rays.pixel_indices[is_reflected]
    normals = keyframes.normals[pixels]
    keys = 6 * keyframes.get_frame_indices(pixels) + np.c_[normals, -normals].argmax(1)
    _, groups, counts = np.unique(keys, return_inverse=True, return_counts=True)
    observed, expected = (
        np.concatenate([channel - (np.bincount(groups, channel) / counts)[groups] for channel in log_colours.T])
        for log_colours in (keyframes.log_colours[pixels], rays.reflected_log_colours[is_reflected])
    )
    return float(observed @ expected / (np.linalg.norm(observed) * np.linalg.norm(expected) + 1e-9))


def _measure_blocked_fraction(keyframes: Keyframes, plane: Plane, pixel_indices: Int64Array) -> float:
    """Return the fraction of the rays whose reflection about `plane` crosses a persistent surface before it ends."""
    points_m = keyframes.points_m[pixel_indices]
    starts_m = intersect_rays(plane, keyframes.get_camera_positions(pixel_indices), points_m)
    ends_m = reflect_points(plane, points_m)
    end_normals = reflect_vectors(plane, keyframes.normals[pixel_indices])
    tolerances_m = keyframes.compute_tolerances_m(pixel_indices)
    samples_m = np.linspace(starts_m, ends_m, _SAMPLES_PER_PATH)  # (sample, path, 3)
    clearances_m = np.minimum(np.linalg.norm(samples_m - starts_m, axis=2), ((samples_m - ends_m) * end_normals).sum(2))
    samples, paths = np.nonzero(clearances_m > _PATH_CLEARANCE_TOLERANCES * tolerances_m)
    observations = observe_points(keyframes, samples_m[samples, paths], tolerances_m[paths])
    return len(
        np.unique(paths[observations.surface_counts > _MIN_SURFACE_PER_FREE_COUNT * observations.free_counts + 1])
    ) / len(pixel_indices)


def measure_directly_seen_fraction(keyframes: Keyframes, region: SpecularRegion, pixel_indices: Int64Array) -> float:
    points_m = keyframes.points_m[pixel_indices]
    observations = observe_points(keyframes, points_m, keyframes.compute_tolerances_m(pixel_indices))
    frames, points = np.nonzero(observations.is_surface)
    is_through_region = find_crossing_rays(
        region.dilate_cells(_MARGIN_CELLS), keyframes.positions_m[frames], points_m[points]
    )
    return len(np.unique(points[~is_through_region])) / len(points_m)


def get_boundary_mask(mask: BoolArray) -> BoolArray:
    return mask & dilate_mask(~np.pad(mask, 1), 1)[1:-1, 1:-1]


def measure_edge_fraction(keyframes: Keyframes, region: SpecularRegion, cell_mask: BoolArray) -> float:
    _, pixel_indices = sample_rays(keyframes, replace(region, cell_mask=cell_mask))
    return np.count_nonzero(keyframes.is_edge[pixel_indices]) / max(1, len(pixel_indices))
