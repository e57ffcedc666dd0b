"""Refine a frame's prior depth by multi-view stereo."""

from typing import NamedTuple

import cv2
import numpy as np

from splatlabel.common.array_types import BoolArray, Float32Array
from splatlabel.common.image.edge_aware_filter import smooth_within_surfaces
from splatlabel.common.image.ops import apply_mask, compute_inverse_depth, get_image_size
from splatlabel.common.image.resize import resize_depth, resize_nearest
from splatlabel.common.scan.frames import Frame
from splatlabel.common.scan.image_warp import ImageWarp
from splatlabel.common.scan.views import Views
from splatlabel.common.stereo import colour_prior
from splatlabel.common.stereo.matching import compute_matching_costs
from splatlabel.common.stereo.prior_costs import add_prior_costs
from splatlabel.common.stereo.reference import DepthPrior, ReferenceView, create_reference_view
from splatlabel.common.stereo.registration import RegisteredSources, register_sources
from splatlabel.common.stereo.search_space import DISPARITY_STEP, SearchPlanner, SearchSpace
from splatlabel.common.stereo.semi_global import solve_hypotheses
from splatlabel.common.stereo.source_views import SOURCE_COUNT, SourceViewSelector
from splatlabel.common.stereo.subpixel import PhotometricError

_MIN_SOURCE_COUNT = 2
_MIN_PRIOR_FRACTION = 0.1
_MIN_CHANGE = 1.5  # in hypotheses; the prior is more precise than a smaller change
_MIN_PRIOR_MARGIN = 8.0
_CHANGED_VARIANCE = np.float32(1)  # in squared hypotheses
_PRIOR_SIGMA_PER_ERROR = 2.0
_SMOOTHING_SIGMA = 2.0


class StereoEvidence(NamedTuple):
    """Images at the matching size, from which the error of the refined depth is estimated."""

    prior_weights: Float32Array
    """The prior's weight against the photographs, from 0 to 1."""
    corrections: Float32Array
    """The magnitude of the sub-pixel correction, relative to the depth."""
    changed_fractions: Float32Array
    """The fraction of nearby pixels that are on another surface than the prior."""
    mismatches: Float32Array
    """See `PhotometricError.compute_mismatch`."""


class StereoDepth(NamedTuple):
    depth_m: Float32Array
    """Of the prior's size, like `changed_mask`."""
    changed_mask: BoolArray
    """Where the depth is on another surface than the prior."""
    evidence: StereoEvidence

    @staticmethod
    def from_prior(depth_m: Float32Array) -> "StereoDepth":
        """Return the result for a frame that cannot be matched."""
        zeros = np.zeros((1, 1), np.float32)
        return StereoDepth(depth_m, np.zeros(depth_m.shape, np.bool_), StereoEvidence(zeros + 1, zeros, zeros, zeros))


class StereoEstimator:
    """It is thread-safe."""

    def __init__(self, views: Views) -> None:
        self._selector = SourceViewSelector(views)

    def refine_depth(self, frame: Frame, prior: DepthPrior, warp: ImageWarp | None = None) -> StereoDepth:
        """Return the refined `prior`. `warp` maps its pixels to those of `frame.camera`."""
        view = create_reference_view(prior, frame.camera, warp)
        if (view.inverse_depth[::4, ::4] > 0).mean() < _MIN_PRIOR_FRACTION:
            return StereoDepth.from_prior(prior.depth_m)
        planner = SearchPlanner(view)
        ideal_baseline_m = DISPARITY_STEP / (view.camera.pinhole.fx * planner.step)
        source_views = self._selector.select_views(view, frame.time_ns, ideal_baseline_m)
        if len(source_views) < _MIN_SOURCE_COUNT:
            return StereoDepth.from_prior(prior.depth_m)
        sources = register_sources(view, source_views, SOURCE_COUNT)
        error = PhotometricError(view, sources, planner.step)
        inverse_depth, is_changed = _search_surfaces(view, sources, planner.create_space(error.compute_mismatch()))
        error.update(inverse_depth, is_changed)
        prior_sigmas = _PRIOR_SIGMA_PER_ERROR * view.relative_error * inverse_depth / planner.step
        correction = error.estimate_correction(np.where(is_changed, _CHANGED_VARIANCE, np.square(prior_sigmas)))
        offsets = correction.offsets * planner.step
        evidence = StereoEvidence(
            prior_weights=1 - correction.gains,
            corrections=abs(offsets) * compute_inverse_depth(inverse_depth),
            changed_fractions=np.asarray(cv2.blur(is_changed.astype(np.float32), (5, 5)), np.float32),
            mismatches=error.compute_mismatch(),
        )
        return StereoDepth(*_upsample_changes(prior, inverse_depth, is_changed, offsets), evidence)


def _search_surfaces(
    view: ReferenceView, sources: RegisteredSources, space: SearchSpace
) -> tuple[Float32Array, BoolArray]:
    """Return the inverse depth, and the pixels at which it replaces the prior's."""
    volume = compute_matching_costs(view, sources, space)
    samples = colour_prior.sample_surfaces(view, space)
    colour_prior.add_colour_prior(view.guide, samples, space, volume)
    add_prior_costs(view, space, volume)
    solution = solve_hypotheses(view, space, volume)
    hypotheses = np.asarray(cv2.medianBlur(solution.hypotheses, 3), np.float32)
    is_changed = abs(hypotheses - view.inverse_depth / space.step) > _MIN_CHANGE
    is_changed &= (hypotheses > 0) & (solution.prior_margins >= _MIN_PRIOR_MARGIN) & ~view.is_fixed
    colour_prior.snap_to_surfaces(view.guide, samples, is_changed, hypotheses)
    inverse_depth = np.where(is_changed, hypotheses * space.step, view.inverse_depth)
    (smoothed,) = smooth_within_surfaces(inverse_depth[None], inverse_depth, _SMOOTHING_SIGMA)
    return np.where(is_changed, smoothed, inverse_depth), is_changed


def _upsample_changes(
    prior: DepthPrior, inverse_depth: Float32Array, is_changed: BoolArray, offsets: Float32Array
) -> tuple[Float32Array, BoolArray]:
    """Return the depth and the changed pixels at the size of `prior`, whose other pixels keep their finer edges."""
    size = get_image_size(prior.depth_m)
    is_free = (prior.depth_m > 0) & ~prior.fixed_mask
    changed_mask = resize_nearest(is_changed, size) & is_free
    refined = np.where(changed_mask, resize_depth(inverse_depth, size), compute_inverse_depth(prior.depth_m))
    refined += apply_mask(np.maximum(np.asarray(cv2.resize(offsets, size), np.float32), -refined / 2), is_free)
    return compute_inverse_depth(refined), changed_mask
