"""Apertures: image regions that lie behind a depth edge along most of their boundary.

To the LiDAR, a mirror is an aperture into a virtual room. So is a doorway, a window, or a gap between furniture.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import cv2
import numpy as np

from splatlabel.common.array_types import BoolArray, Float32Array, Int64Array
from splatlabel.common.image.ops import compute_local_depth_range, dilate_mask
from splatlabel.stages.fuse.mirrors.geometry import find_crossing_rays
from splatlabel.stages.fuse.mirrors.keyframes import EDGE_RADIUS, Keyframes, subsample_evenly
from splatlabel.stages.fuse.specular_region import SpecularRegion

_THRESHOLD_RATIO = 1.2  # between consecutive depth thresholds
_MIN_EDGE_FRACTION = 0.5
_MIN_PIXELS = 100
_MIN_CROSSING_FRACTION = 0.3
_MAX_APERTURES = 300
_MAX_APERTURES_PER_FRAME = 3
_MAX_INTERSECTION_OVER_UNION = 0.5


@dataclass(frozen=True, eq=False)
class Aperture:
    pixel_indices: Int64Array
    """The smooth pixels inside it, which all belong to one keyframe."""
    contour_m: Float32Array
    """(N, 3) world points on the near side of its depth edges."""
    saliency: float
    """It grows with the length of the depth edges, and with their fraction of the boundary."""


def find_apertures(keyframes: Keyframes) -> list[Aperture]:
    """Return a bounded number of apertures, by decreasing saliency."""
    frame_count = len(keyframes.depth_m)
    apertures = [aperture for index in range(frame_count) for aperture in _find_frame_apertures(keyframes, index)]
    return sorted(apertures, key=lambda aperture: -aperture.saliency)[:_MAX_APERTURES]


def _find_frame_apertures(keyframes: Keyframes, frame_index: int) -> list[Aperture]:
    """Return the most salient extremal regions of one keyframe's depth, as in MSER."""
    depth_m = keyframes.depth_m[frame_index]
    pixels = np.s_[frame_index * depth_m.size : (frame_index + 1) * depth_m.size]
    is_smooth = keyframes.is_smooth[pixels].reshape(depth_m.shape)
    is_edge = keyframes.is_edge[pixels].reshape(depth_m.shape)
    min_depth_m, _ = compute_local_depth_range(depth_m, EDGE_RADIUS)
    selected_masks: list[BoolArray] = []
    apertures = []
    for saliency, mask in sorted(_find_extremal_regions(depth_m, is_edge, is_smooth), key=lambda pair: -pair[0]):
        if any((mask & other).sum() > _MAX_INTERSECTION_OVER_UNION * (mask | other).sum() for other in selected_masks):
            continue
        is_contour = dilate_mask(mask, 1) & ~mask & is_edge & (depth_m > 0)
        if not is_contour.any():
            continue
        position_m = keyframes.positions_m[frame_index]
        rays_m = keyframes.points_m[pixels][is_contour.ravel()] - position_m
        contour_m = position_m + rays_m * (min_depth_m[is_contour] / depth_m[is_contour])[:, None]
        selected_masks.append(mask)
        apertures.append(Aperture(pixels.start + np.flatnonzero(mask & is_smooth), contour_m, saliency))
        if len(apertures) == _MAX_APERTURES_PER_FRAME:
            break
    return apertures


def is_seen_through(keyframes: Keyframes, aperture: Aperture, regions: Sequence[SpecularRegion]) -> bool:
    """Return whether a substantial part of `aperture` lies behind one of `regions`."""
    pixels = subsample_evenly(aperture.pixel_indices, _MIN_PIXELS)
    rays = keyframes.get_camera_positions(pixels), keyframes.points_m[pixels]
    return any(find_crossing_rays(region, *rays).mean() > _MIN_CROSSING_FRACTION for region in regions)


def _find_extremal_regions(
    depth_m: Float32Array, is_edge: BoolArray, is_smooth: BoolArray
) -> list[tuple[float, BoolArray]]:
    """Return the saliency and mask of the components beyond each depth threshold that depth edges mostly bound."""
    regions = []
    threshold_m = depth_m[is_edge & (depth_m > 0)].min(initial=np.inf)
    while (threshold_m := threshold_m * _THRESHOLD_RATIO) < depth_m.max():
        is_far = depth_m > threshold_m
        label_count, labels = cv2.connectedComponents(is_far.view(np.uint8), connectivity=4)
        is_boundary = is_far & dilate_mask(~is_far, 1)
        areas, boundary_lengths, edge_lengths = (
            np.bincount(labels[mask].astype(np.int64), minlength=label_count)
            for mask in (is_far & is_smooth, is_boundary, is_boundary & is_edge)
        )
        edge_fractions = edge_lengths / np.maximum(boundary_lengths, 1)
        for label in np.flatnonzero((areas >= _MIN_PIXELS) & (edge_fractions >= _MIN_EDGE_FRACTION)):
            regions.append((float(edge_lengths[label] * edge_fractions[label] ** 2), labels == label))
    return regions
