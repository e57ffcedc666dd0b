"""Turn per-pixel votes into regions of moving and unmeasured pixels, by hysteresis thresholding."""

import cv2
import numpy as np

from splatlabel.common.array_types import BoolArray, Float32Array
from splatlabel.common.image.ops import (
    compute_local_depth_range,
    compute_relative_laplacian,
    dilate_mask,
    erode_mask,
    open_mask,
)
from splatlabel.common.scan.lidar import MAX_SURFACE_LAPLACIAN
from splatlabel.stages.fuse.motion.reference_views import VotingView
from splatlabel.stages.fuse.motion.voting import Votes

_MIN_VOTES = 2
_MIN_FREE_SPACE_RATIO = 0.2
_MIN_SEED_PIXELS = 10
_MAX_GROWTH_STEPS = 12
_MAX_RELATIVE_DEPTH_STEP = 0.03
_MIN_OTHER_COLOUR_FRACTION = 0.75
_MIN_WEAK_OTHER_COLOUR_FRACTION = 0.4
_MIN_OUTLIER_VOTE_RATIO = 1.5
_OCCLUDER_OPENING_RADIUS = 2
_MIN_LIDAR_RANGE_M = 0.3  # a low-confidence return within this range is from an object too near to measure


def find_moving_pixels(view: VotingView, votes: Votes) -> BoolArray:
    """Return the pixels at which `view` measured a surface in space that other views observed as free."""
    static_counts = votes.same_depth + votes.other_depth
    depth_m = view.depth_m if view.filled_mask is None else view.depth_m * ~view.filled_mask
    is_free = (votes.free_space >= _MIN_VOTES) & (depth_m > 0) & _is_unmixed(depth_m)
    # An object that was moved has many votes at both of its positions. So has a thin static object.
    seeds = open_mask(is_free & (votes.free_space >= _MIN_FREE_SPACE_RATIO * static_counts), 2)
    is_thin_seed = (
        is_free & view.measured_mask & (votes.parallel_free_space >= np.maximum(votes.parallel_static, _MIN_VOTES))
    )
    seeds |= _remove_small_components(is_thin_seed, _MIN_SEED_PIXELS)
    if not seeds.any():
        return seeds
    is_plausible = (votes.free_space > _MIN_FREE_SPACE_RATIO / 2 * static_counts) | (static_counts == 0)
    return _complete_surfaces(_grow_along_surface(seeds, is_plausible, depth_m), depth_m)


def find_too_near_pixels(view: VotingView, votes: Votes) -> BoolArray:
    """Return the pixels of occluders that are too near for the LiDAR to measure."""
    is_too_near = ~view.measured_mask & (view.depth_m > 0) & (view.depth_m < _MIN_LIDAR_RANGE_M)
    if view.filled_mask is not None:
        is_too_near &= ~view.filled_mask
    return open_mask(is_too_near & (votes.same_depth <= votes.free_space), 1)


def find_colour_occluders(votes: Votes) -> BoolArray:
    """Return the pixels that have the depth of the static scene, but not its colour."""
    colour_vote_counts = votes.same_colour + votes.other_colour
    has_other_colour = votes.other_colour >= np.maximum(_MIN_VOTES, _MIN_OTHER_COLOUR_FRACTION * colour_vote_counts)
    seeds = open_mask(has_other_colour & (votes.free_space < _MIN_VOTES), _OCCLUDER_OPENING_RADIUS)
    if seeds.any():
        is_plausible = votes.other_colour >= _MIN_WEAK_OTHER_COLOUR_FRACTION * colour_vote_counts
        for _ in range(_MAX_GROWTH_STEPS):
            seeds = dilate_mask(seeds, 1) & is_plausible
        seeds = erode_mask(dilate_mask(seeds, _OCCLUDER_OPENING_RADIUS), _OCCLUDER_OPENING_RADIUS)
    return seeds


def find_lidar_outliers(votes: Votes) -> BoolArray:
    """Return the regions in which most views contradict the depth. The lines along depth edges are not outliers."""
    min_votes = np.maximum(_MIN_VOTES, _MIN_OUTLIER_VOTE_RATIO * (votes.same_depth + votes.free_space))
    return open_mask(votes.other_depth > min_votes, 2)


def _is_unmixed(depth_m: Float32Array) -> BoolArray:
    """Return the pixels with no much nearer neighbour. The mixed pixels along a static edge are in free space too."""
    min_depth_m, _ = compute_local_depth_range(depth_m, 2)
    return np.asarray(depth_m / (1 + 2 * _MAX_RELATIVE_DEPTH_STEP) < min_depth_m)


def _remove_small_components(mask: BoolArray, min_pixel_count: int) -> BoolArray:
    _, labels, statistics, _ = cv2.connectedComponentsWithStats(mask.view(np.uint8))
    return np.asarray(mask & (statistics[:, cv2.CC_STAT_AREA] >= min_pixel_count)[np.asarray(labels, np.int32)])


def _grow_along_surface(seeds: BoolArray, is_plausible: BoolArray, depth_m: Float32Array) -> BoolArray:
    """Dilate `seeds` within `is_plausible`, but not onto a farther surface."""
    mask = seeds
    for _ in range(_MAX_GROWTH_STEPS):
        farthest_neighbour_m = cv2.dilate(depth_m * mask, np.ones((3, 3), np.uint8))
        mask = mask | (is_plausible & (depth_m > 0) & (depth_m < (1 + _MAX_RELATIVE_DEPTH_STEP) * farthest_neighbour_m))
    return mask


def _complete_surfaces(mask: BoolArray, depth_m: Float32Array) -> BoolArray:
    """Add the rest of each smooth surface that is mostly in `mask`. An object that slides over itself seems static."""
    is_smooth = (compute_relative_laplacian(depth_m) < MAX_SURFACE_LAPLACIAN) & (depth_m > 0)
    label_count, label_image = cv2.connectedComponents(is_smooth.view(np.uint8), connectivity=4)
    labels = np.asarray(label_image, np.int32)
    is_mostly_masked = 2 * np.bincount(labels[mask], minlength=label_count) > np.bincount(labels.ravel())
    return np.asarray(mask | (is_smooth & is_mostly_masked[labels]))
