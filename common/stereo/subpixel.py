"""Sub-pixel depth on every textured pixel: a Gauss-Newton step on the photometric error, weighed against the prior."""

from typing import NamedTuple

import cv2
import numpy as np
from numpy.typing import NDArray

from splatlabel.common.array_types import BoolArray, Float32Array
from splatlabel.common.image.edge_aware_filter import smooth_within_surfaces
from splatlabel.common.image.ops import dilate_image, dilate_mask
from splatlabel.common.kernels.jit import jit
from splatlabel.common.kernels.simd import (
    LANE_COUNT,
    Float32x16,
    broadcast,
    gather_bytes,
    load_at,
    load_bytes,
    minimum,
    select_greater,
    store_at,
    truncate,
)
from splatlabel.common.stereo.matching import OCCLUSION_CODE_FACTOR
from splatlabel.common.stereo.reference import ReferenceView
from splatlabel.common.stereo.registration import RegisteredSources

_EDGE_RATIO = 1.02
_EDGE_RADIUS = 2
_WINDOW_SIGMA = 4.0  # in pixels
_NOISE_VARIANCE_FACTOR = 0.4
_POSITION_VARIANCE = 1.0  # in squared source pixels; it limits the weight of a high-contrast edge
_OUTLIER_VARIANCES = 10.0
# Variances are in squared hypotheses.
_MATCH_VARIANCE_FACTOR = 0.4
_POSE_VARIANCE = 0.004
_MAX_CORRECTION = 2.0


class Correction(NamedTuple):
    offsets: Float32Array
    """In hypotheses."""
    gains: Float32Array
    """The weight of the photographs against the prior, from 0 to 1."""


class PhotometricError:
    """The error of each pixel at an inverse depth, linearised."""

    def __init__(self, view: ReferenceView, sources: RegisteredSources, step: float) -> None:
        """Linearise at the prior depth."""
        self._view, self._sources, self._step = view, sources, step
        self._terms = np.zeros((3, *view.inverse_depth.shape), np.float32)
        self.update(view.inverse_depth, view.is_matchable)

    def update(self, inverse_depth: Float32Array, mask: BoolArray) -> None:
        """Linearise at `inverse_depth`, which differs from the previous one only in `mask`."""
        self._inverse_depth = inverse_depth
        view = self._view
        _linearise_pixels(view.columns, view.rows, inverse_depth, mask, self._sources, self._step, self._terms)

    def compute_mismatch(self) -> Float32Array:
        """Return how much the sources contradict each pixel's depth: about their fraction that shows another colour."""
        return np.asarray(cv2.blur(self._terms[2] * self._view.is_matchable, (3, 3)), np.float32)

    def estimate_correction(self, prior_variances: Float32Array) -> Correction:
        """Return the correction of the inverse depth, whose errors have `prior_variances`."""
        inverse_depth, is_matchable = self._inverse_depth, self._view.is_matchable
        # The background next to an occlusion boundary matches best at the foreground's depth.
        is_background = dilate_image(inverse_depth, _EDGE_RADIUS + 1) > _EDGE_RATIO * inverse_depth
        is_background &= dilate_mask(dilate_image(inverse_depth, 1) > _EDGE_RATIO * inverse_depth, _EDGE_RADIUS)
        terms = self._terms[:2] * (is_matchable & ~is_background)
        information, gradients = smooth_within_surfaces(terms, inverse_depth, _WINDOW_SIGMA)
        information += 1e-6
        gains = (
            is_matchable * prior_variances / (prior_variances + _MATCH_VARIANCE_FACTOR / information + _POSE_VARIANCE)
        )
        return Correction((gains * gradients / information).clip(-_MAX_CORRECTION, _MAX_CORRECTION), gains)


@jit(cache=True, nogil=True, fastmath=True)
def _linearise_pixels(
    columns: Float32Array,
    rows: Float32Array,
    inverse_depth: Float32Array,
    mask: BoolArray,
    sources: RegisteredSources,
    step: float,
    terms: Float32Array,
) -> None:
    """Store each pixel's robustly weighted J^T J, J^T r and mismatch in `terms`. Each SIMD lane is one pixel."""
    p = sources.projections  # the projection matrices P
    noise_variance = _NOISE_VARIANCE_FACTOR * max(sources.noise, 2.0) ** 2
    flat_mask = mask.ravel()
    for start in range(0, columns.size - LANE_COUNT + 1, LANE_COUNT):
        if not flat_mask[start : start + LANE_COUNT].any():
            continue
        x, y, q = load_at(columns, start), load_at(rows, start), load_at(inverse_depth, start)
        information = gradient = mismatch = broadcast(0.0)
        visible_count = broadcast(1.0)
        for view in range(len(p)):
            image = sources.images[view]
            scale = 1.0 / (x * p[view, 2, 0] + y * p[view, 2, 1] + q * p[view, 2, 3] + p[view, 2, 2])
            u = (x * p[view, 0, 0] + y * p[view, 0, 1] + q * p[view, 0, 3] + p[view, 0, 2]) * scale
            v = (x * p[view, 1, 0] + y * p[view, 1, 1] + q * p[view, 1, 3] + p[view, 1, 2]) * scale
            margin = minimum(minimum(minimum(u, image.shape[1] - 1 - u), minimum(v, image.shape[0] - 1 - v)), scale)
            margin = select_greater(u + v, 0.0, margin, 0.0)
            u, v, scale = (
                select_greater(margin, 0.0, u, 0.0),
                select_greater(margin, 0.0, v, 0.0),
                select_greater(margin, 0.0, scale, 0.0),
            )
            du = (p[view, 0, 3] - u * p[view, 2, 3]) * scale * step
            dv = (p[view, 1, 3] - v * p[view, 2, 3]) * scale * step
            jj, jr, rr, depth_code = _linearise_source(image, u, v, du, dv, load_bytes(sources.references[view], start))
            variance = noise_variance + jj * _POSITION_VARIANCE / (du * du + dv * dv + 1e-6)
            margin = minimum(margin, q * scale * OCCLUSION_CODE_FACTOR - depth_code * depth_code)
            is_visible = select_greater(margin, 0.0, 1.0, 0.0)
            weight = is_visible / (rr + variance)
            information, gradient = information + weight * jj, gradient + weight * jr
            outlier_ratio = rr / (variance * _OUTLIER_VARIANCES)
            mismatch = mismatch + is_visible * (1.0 - 1.0 / (1.0 + outlier_ratio * outlier_ratio))
            visible_count = visible_count + is_visible
        store_at(terms, start, information)
        store_at(terms, columns.size + start, gradient)
        store_at(terms, 2 * columns.size + start, mismatch / visible_count)


@jit(forceinline=True, fastmath=True, _nrt=False)
def _linearise_source(
    image: NDArray[np.uint32],
    u: Float32x16,
    v: Float32x16,
    du: Float32x16,
    dv: Float32x16,
    reference: tuple[Float32x16, ...],
) -> tuple[Float32x16, Float32x16, Float32x16, Float32x16]:
    """Return J^T J, J^T r and r^T r of the colour at (`u`, `v`), moving by (`du`, `dv`); and the depth code."""
    left, top = truncate(u), truncate(v)
    a, b = u - left, v - top
    top_left, top_right = gather_bytes(image, left, top), gather_bytes(image, left + 1.0, top)
    bottom_left, bottom_right = gather_bytes(image, left, top + 1.0), gather_bytes(image, left + 1.0, top + 1.0)
    jj = jr = rr = broadcast(0.0)
    for channel in range(3):
        top_slope, bottom_slope = top_right[channel] - top_left[channel], bottom_right[channel] - bottom_left[channel]
        upper, lower = top_left[channel] + a * top_slope, bottom_left[channel] + a * bottom_slope
        jacobian = du * (top_slope + b * (bottom_slope - top_slope)) + dv * (lower - upper)
        residual = reference[channel] - (upper + b * (lower - upper))
        jj, jr, rr = jj + jacobian * jacobian, jr + jacobian * residual, rr + residual * residual
    return jj, jr, rr, top_left[3]
