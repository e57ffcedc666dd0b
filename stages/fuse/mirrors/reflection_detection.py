"""Detection of mirrors that reflect the scanned scene: apertures propose planes, and the best ones are verified."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from splatlabel.common.concurrency import parallel_map
from splatlabel.common.image.ops import dilate_mask
from splatlabel.stages.fuse.mirrors.apertures import Aperture, is_seen_through
from splatlabel.stages.fuse.mirrors.keyframes import Keyframes, observe_points, subsample_evenly
from splatlabel.stages.fuse.mirrors.outline import (
    SEARCH_RADIUS,
    create_search_grid,
    crop_region,
    estimate_outline,
    refine_grid,
    sample_rays,
)
from splatlabel.stages.fuse.mirrors.plane_search import Hypothesis, refine_mirror_plane, search_mirror_plane
from splatlabel.stages.fuse.mirrors.ray_classes import RayClass, classify_rays
from splatlabel.stages.fuse.mirrors.surfels import SurfelMap, build_surfel_map
from splatlabel.stages.fuse.mirrors.verification import collect_evidence, correlate_textures
from splatlabel.stages.fuse.plane_fitting import Plane
from splatlabel.stages.fuse.specular_region import SpecularRegion

_MAX_CANDIDATES = 12
_SCREENING_RAY_COUNT = 200
_ICP_RAY_COUNT = 3000
_MIN_SCORE = 0.03
_MIN_REFLECTED_FRACTION = 0.1
_MAX_TRANSMITTED_RATIO = 0.3
_MAX_SEEN_FROM_BEHIND_FRACTION = 0.5
_MIN_COPLANAR_COSINE = 0.99
_MAX_COPLANAR_OFFSET = 0.08  # as a fraction of the scan's median depth


def detect_by_reflection(keyframes: Keyframes, apertures: Sequence[Aperture]) -> list[SpecularRegion]:
    """Return the mirrors among `apertures`. The best plane is tested first, together with those coplanar with it."""
    surfels = build_surfel_map(keyframes)
    proposals = parallel_map(lambda aperture: _propose_plane(keyframes, surfels, aperture), apertures)
    hypotheses = sorted(filter(None, proposals), key=lambda hypothesis: -hypothesis.score)
    mirrors: list[SpecularRegion] = []
    for _ in range(_MAX_CANDIDATES):
        if not hypotheses:
            break
        plane = hypotheses[0].plane
        members = [other for other in hypotheses if _is_coplanar(plane, other.plane, keyframes.distance_m)]
        if regions := _fit_mirror(keyframes, surfels, plane, [member.aperture for member in members]):
            mirrors += regions
            # A second mirror may hang beside the first, so only the apertures that this one explains are discarded.
            hypotheses = [other for other in hypotheses[1:] if not is_seen_through(keyframes, other.aperture, regions)]
        else:
            hypotheses = [other for other in hypotheses if other not in members]
    return mirrors


def _propose_plane(keyframes: Keyframes, surfels: SurfelMap, aperture: Aperture) -> Hypothesis | None:
    """Return the plane that best explains `aperture` as a reflection, unless the keyframes contradict it."""
    hypothesis = search_mirror_plane(keyframes, surfels, aperture)
    if hypothesis is None:
        return None
    pixel_indices = subsample_evenly(aperture.pixel_indices, _SCREENING_RAY_COUNT)
    plane = refine_mirror_plane(keyframes, surfels, hypothesis.plane, pixel_indices, iterations=2)
    rays = classify_rays(keyframes, plane, pixel_indices)
    reflected_fraction = rays.compute_fraction(RayClass.REFLECTED)
    max_transmitted_fraction = _MAX_TRANSMITTED_RATIO * (reflected_fraction + rays.compute_fraction(RayClass.INVARIANT))
    if (
        reflected_fraction < _MIN_REFLECTED_FRACTION
        or rays.compute_fraction(RayClass.TRANSMITTED) > max_transmitted_fraction
    ):
        return None
    pixel_indices = rays.select_pixels(RayClass.REFLECTED)
    observations = observe_points(
        keyframes, keyframes.points_m[pixel_indices], keyframes.compute_tolerances_m(pixel_indices)
    )
    is_behind_plane = plane.to_local_coordinates(keyframes.positions_m)[:, 2] < 0
    if observations.is_surface[is_behind_plane].any(0).mean() > _MAX_SEEN_FROM_BEHIND_FRACTION:
        return None
    score = hypothesis.score * correlate_textures(keyframes, rays)
    return replace(hypothesis, plane=plane, score=score) if score >= _MIN_SCORE else None


def _is_coplanar(plane: Plane, other: Plane, distance_m: float) -> bool:
    offsets = abs(plane.to_local_coordinates(other.origin_m[None])[0]) / distance_m
    is_close = offsets[2] < _MAX_COPLANAR_OFFSET and offsets[:2].max() < SEARCH_RADIUS
    return bool(is_close and plane.normal @ other.normal > _MIN_COPLANAR_COSINE)


def _fit_mirror(
    keyframes: Keyframes, surfels: SurfelMap, plane: Plane, apertures: list[Aperture]
) -> list[SpecularRegion]:
    """Return the regions of the mirror around the origin of `plane`: none, or a verified or unverified one, or both."""
    aperture_pixels = np.concatenate([aperture.pixel_indices for aperture in apertures])
    plane = refine_mirror_plane(keyframes, surfels, plane, subsample_evenly(aperture_pixels, _ICP_RAY_COUNT))
    outline = estimate_outline(keyframes, create_search_grid(keyframes, plane), plane.origin_m, aperture_pixels)
    evidence = outline and collect_evidence(keyframes, outline.core)
    if not (outline and evidence) or evidence.is_contradicted:
        return []
    _, pixel_indices = sample_rays(keyframes, outline.core)
    pixel_indices = subsample_evenly(pixel_indices[keyframes.is_smooth[pixel_indices]], _ICP_RAY_COUNT)
    plane = refine_mirror_plane(keyframes, surfels, plane, pixel_indices)
    outline = estimate_outline(
        keyframes, refine_grid(keyframes, plane, outline.extent), plane.origin_m, aperture_pixels
    )
    evidence = outline and collect_evidence(keyframes, outline.core)
    if not (outline and evidence and evidence.is_probable):
        return []
    if not evidence.is_conclusive:
        return [crop_region(replace(outline.extent, is_verified=False))]
    if not (outline.extent.cell_mask & ~dilate_mask(outline.core.cell_mask, 1)).any():
        return [crop_region(outline.extent)]
    remainder = replace(outline.extent, cell_mask=outline.extent.cell_mask & ~outline.core.cell_mask, is_verified=False)
    return [crop_region(outline.core), crop_region(remainder)]
