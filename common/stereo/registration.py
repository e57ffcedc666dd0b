"""Register each source view to the reference view, at the prior depth: first its position, then its colours.

This absorbs what the poses do not model, such as image stabilisation, exposure, vignetting and gloss.
"""

from collections.abc import Sequence
from typing import NamedTuple

import cv2
import numpy as np
from numpy.typing import NDArray

from splatlabel.common.array_types import BoolArray, Float32Array, Float64Array, UInt8Array
from splatlabel.common.image.ops import erode_mask, get_image_size
from splatlabel.common.stereo.reference import ReferenceView
from splatlabel.common.stereo.source_views import SourceView

_STRIDE = 5
_WINDOW = (11, 11)  # in samples
_DAMPING = 10.0
_INTENSITY_VARIANCE = 4.0
_POSITION_VARIANCE = 0.3  # in squared source pixels
_OUTLIER_DISTANCE = 20.0  # a sum over the three channels, like the noise
_MIN_INLIER_FRACTION = 0.05
_MIN_SAMPLE_COUNT = 30
_CHANNEL_SUM = np.array([[1, 1, 1, 0]], np.float32)


class RegisteredSources(NamedTuple):
    """V source views, in a form that Numba accepts."""

    images: tuple[NDArray[np.uint32], ...]
    """`SourceView.pixels`, with each pixel packed. The tuple is padded to a fixed length, to compile only once."""
    projections: Float32Array
    """(V, 3, 4), as from `SourceView.compute_projection`."""
    references: NDArray[np.uint32]
    """(V, H, W): the reference view's pixels, as each source would show them."""
    noise: float
    """The median colour distance of matching pixels."""


class _Samples(NamedTuple):
    """A regular grid of the reference view's pixels."""

    coordinates: Float32Array
    """(h, w, 4): column, row, 1 and inverse depth."""
    colours: Float32Array
    is_valid: BoolArray


def register_sources(view: ReferenceView, sources: Sequence[SourceView], padded_count: int) -> RegisteredSources:
    grid = np.s_[_STRIDE // 2 :: _STRIDE, _STRIDE // 2 :: _STRIDE]
    columns = view.columns[grid]
    samples = _Samples(
        coordinates=np.dstack([columns, view.rows[grid], np.ones_like(columns), view.inverse_depth[grid]]),
        colours=view.rgba[grid].astype(np.float32),
        is_valid=erode_mask(view.is_smooth & view.is_matchable, 1)[grid],
    )
    projections = [_align(samples, source.pixels, source.compute_projection(view.camera)) for source in sources]
    references = np.empty((len(sources), *view.rgba.shape), np.uint8)
    noises = [
        _match_colours(samples, source.pixels, projection, view.rgba, reference)
        for source, projection, reference in zip(sources, projections, references, strict=True)
    ]
    images = [source.pixels.view(np.uint32).reshape(source.pixels.shape[:2]) for source in sources]
    return RegisteredSources(
        images=tuple(images + images[:1] * (padded_count - len(images))),
        projections=np.array(projections, np.float32),
        references=references.view(np.uint32).reshape(references.shape[:3]),
        noise=float(np.median(noises)),
    )


def _project(samples: _Samples, projection: Float64Array, size: tuple[int, int]) -> tuple[Float32Array, BoolArray]:
    """Return the (h, w, 2) positions of `samples` in a source of `size`, and which of them are usable."""
    x, y, z = cv2.split(cv2.transform(samples.coordinates, projection))
    columns, rows = (coordinate / np.maximum(z, 1e-3) for coordinate in (x, y))
    is_inside = (columns > 2) & (rows > 2) & (columns < size[0] - 3) & (rows < size[1] - 3)
    return np.asarray(cv2.merge([columns, rows]), np.float32), samples.is_valid & is_inside


def _sample(pixels: UInt8Array, positions: Float32Array) -> Float32Array:
    columns, rows = cv2.split(positions)
    return np.asarray(cv2.remap(pixels, columns, rows, cv2.INTER_LINEAR), np.float32)


def _align(samples: _Samples, pixels: UInt8Array, projection: Float64Array) -> Float64Array:
    """Return `projection`, followed by the affine map of the source from one step of Lucas-Kanade alignment."""
    width, height = size = get_image_size(pixels)
    normalisation = np.array([[1, 0, -width / 2], [0, 1, -height / 2], [0, 0, width]]) / width
    reference = cv2.transform(samples.colours, _CHANNEL_SUM / 3)
    positions, is_valid = _project(samples, projection, size)
    right, left, below, above = (
        cv2.transform(_sample(pixels, positions + np.array(shift, np.float32)), _CHANNEL_SUM / 3)
        for shift in ((1, 0), (-1, 0), (0, 1), (0, -1))
    )
    residuals = reference - (right + left + below + above) / 4
    residuals = (residuals - _compute_local_mean(residuals, is_valid.astype(np.float32), 1e-3))[is_valid]
    gradients = np.stack([(right - left)[is_valid], (below - above)[is_valid]]) / 2
    points = np.r_[positions[is_valid].T, np.ones((1, len(residuals)), np.float32)]
    jacobian = (gradients[:, None] * np.einsum("ab,bn->an", normalisation.astype(np.float32), points)).reshape(6, -1)
    weighted = jacobian / (_INTENSITY_VARIANCE + residuals**2 + _POSITION_VARIANCE * (gradients**2).sum(0))
    update = np.linalg.solve(
        np.einsum("an,bn->ab", weighted, jacobian) + _DAMPING * np.eye(6), np.einsum("an,n->a", weighted, residuals)
    )
    return np.asarray((np.eye(3) + np.r_[update, 0, 0, 0].reshape(3, 3) @ normalisation) @ projection)


def _match_colours(
    samples: _Samples, pixels: UInt8Array, projection: Float64Array, rgba: UInt8Array, output: UInt8Array
) -> float:
    """Store in `output` the reference's `rgba`, with the source's gains and smooth offsets. Return the noise."""
    positions, is_valid = _project(samples, projection, get_image_size(pixels))
    if is_valid.sum() < _MIN_SAMPLE_COUNT:
        output[...] = rgba
        return _OUTLIER_DISTANCE
    colours = _sample(pixels, positions)
    source_means, reference_means = (np.array(cv2.mean(x, is_valid.view(np.uint8))) for x in (colours, samples.colours))
    gains = np.diag((source_means + 1) / (reference_means + 1))
    residuals = colours - cv2.transform(samples.colours, gains)
    weights = is_valid / (1 + np.square(np.square(cv2.transform(abs(residuals), _CHANNEL_SUM) / _OUTLIER_DISTANCE)))
    offsets = _compute_local_mean(residuals, weights.astype(np.float32)[..., None], _MIN_INLIER_FRACTION)
    biased_offsets = cv2.resize(cv2.convertScaleAbs(offsets, beta=128), get_image_size(rgba))
    cv2.addWeighted(cv2.transform(rgba, gains), 1, biased_offsets, 1, -128, output)
    return float(np.median(cv2.transform(abs(residuals - offsets), _CHANNEL_SUM)[is_valid]))


def _compute_local_mean(values: np.ndarray, weights: Float32Array, zero_weight: float) -> Float32Array:
    """Return the weighted mean in `_WINDOW`, which includes a sample of 0 with `zero_weight`."""
    weight_means = cv2.blur(weights, _WINDOW).reshape(weights.shape)
    return np.asarray(cv2.blur(values * weights, _WINDOW) / (weight_means + zero_weight), np.float32)
