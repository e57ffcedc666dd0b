"""Move depth edges onto the photograph's edges.

A pixel near a depth step belongs to the near or the far surface. A logistic model decides which, from a linear
discriminant of the two surfaces' local colours, as in alpha matting, and from the surface of its neighbours. Without
colour contrast, the edge therefore stays where it is.
"""

from typing import Any, NamedTuple

import cv2
import numpy as np
from numpy.typing import NDArray

from splatlabel.common.array_types import BoolArray, Float32Array, Int64Array, UInt8Array
from splatlabel.common.image.ops import (
    apply_mask,
    compute_inverse_depth,
    compute_relative_laplacian,
    convert_to_guide_colours,
)
from splatlabel.common.kernels.jit import jit
from splatlabel.common.kernels.simd import (
    LANE_COUNT,
    Float32x16,
    broadcast,
    compare_greater_mask,
    load_at,
    load_bytes,
    maximum,
    minimum,
    select_greater,
    store_at,
)

_REFERENCE_SIZE = 1008  # the long side at which the lengths below are in pixels
_PASS_COUNT = 2
_RADIUS = 3
_COLOUR_SPACING = 2
_MIN_STEP = 0.03
_MAX_SURFACE_LAPLACIAN = 0.008
_PURE_DISTANCE = 4.0  # nearer to an edge, a pixel's depth and colour may be mixed
_PURITY_BY_DISTANCE = (5 + 250 * np.square(np.minimum(np.arange(256) / _PURE_DISTANCE, 1))).astype(np.uint8)
_SQUARED_OFFSETS = np.square(np.indices((2 * _RADIUS + 1,) * 2) - _RADIUS).sum(0)
_COLOUR_WEIGHTS = ((1 + _SQUARED_OFFSETS / 8) ** -2).astype(np.float32)
_NEIGHBOUR_WEIGHTS = (1 + _SQUARED_OFFSETS / 2) ** -2.0
# The logit's term for the neighbours is the sum of these over the window, each with the sign of its agreement.
_NEIGHBOUR_LOGITS = (0.6 * _NEIGHBOUR_WEIGHTS / _NEIGHBOUR_WEIGHTS.sum() + 1.5 / _NEIGHBOUR_WEIGHTS.size).astype(
    np.float32
)
_DISCRIMINANT_GAIN = 1.15
_MAX_DISCRIMINANT = 4.0
_MIN_COLOUR_VARIANCE = 10.0
_MIXING_VARIANCE_FRACTION = 0.1  # of the squared contrast
_LIGHTNESS_WEIGHT = 0.5  # on top of the guide's


class EdgeRefinement(NamedTuple):
    """Indices are into the flattened image."""

    indices: Int64Array
    """The pixels that change their surface."""
    source_indices: Int64Array
    """The nearby pixel whose label each should take."""
    steps: Float32Array
    """(H, W): the relative depth step next to each pixel, or 0."""
    logits: Float32Array
    """(H, W): where there is a step, the log odds that the pixel is now on the right surface."""

    @staticmethod
    def create_identity(shape: tuple[int, ...]) -> "EdgeRefinement":
        return EdgeRefinement(*np.zeros((2, 0), np.int64), *np.zeros((2, *shape), np.float32))

    def apply(self, image: NDArray[Any]) -> None:
        """Copy each source pixel of the contiguous `image` to its target, in place."""
        pixels = image.reshape(-1, *image.shape[2:])
        pixels[self.indices] = pixels[self.source_indices]


def refine_edges(depth_m: Float32Array, rgb: UInt8Array) -> EdgeRefinement:
    """Return the corrections of `depth_m` that the photograph `rgb` supports."""
    scale = get_length_scale(depth_m)
    spacings = max(round(scale), 1), max(round(_COLOUR_SPACING * scale), 1)
    margin = _RADIUS * spacings[1]
    borders = margin, margin, margin, margin + LANE_COUNT
    interior = np.s_[margin:-margin, margin : -margin - LANE_COUNT]
    inverse_depth = np.asarray(
        cv2.copyMakeBorder(compute_inverse_depth(depth_m), *borders, cv2.BORDER_REPLICATE), np.float32
    )
    guide = cv2.cvtColor(
        cv2.copyMakeBorder(convert_to_guide_colours(rgb), *borders, cv2.BORDER_REPLICATE), cv2.COLOR_RGB2RGBA
    )
    origins = np.zeros(inverse_depth.shape, np.int32)  # the flat offset of each pixel's source, after all passes
    for _ in range(_PASS_COUNT):
        cv2.insertChannel(_compute_purities(inverse_depth, scale), guide, 3)
        steps, logits, offsets = results = np.zeros((3, *inverse_depth.shape), np.float32)
        _classify_pixels(inverse_depth, guide.view(np.uint32), *spacings, results)
        targets = np.flatnonzero(logits < 0)
        shifts = offsets.take(targets).astype(np.int64)
        inverse_depth.put(targets, inverse_depth.take(targets + shifts))
        origins.put(targets, origins.take(targets + shifts) + shifts)
    height, width = depth_m.shape
    rows, columns = np.divmod(np.flatnonzero(origins[interior]), width)
    targets = (rows + margin) * origins.shape[1] + columns + margin
    source_rows, source_columns = np.divmod(targets + origins.take(targets), origins.shape[1])
    source_indices = (source_rows - margin).clip(0, height - 1) * width + (source_columns - margin).clip(0, width - 1)
    return EdgeRefinement(rows * width + columns, source_indices, steps[interior], abs(logits[interior]))


def get_length_scale(image: NDArray[Any]) -> float:
    """Return the factor from lengths at `_REFERENCE_SIZE` to those in `image`."""
    return int(max(image.shape)) / _REFERENCE_SIZE


def compute_edge_distances(is_interior: BoolArray, scale: float) -> UInt8Array:
    """Return each pixel's distance from the nearest that is not interior, divided by a `scale` above 1."""
    distances = cv2.distanceTransform(is_interior.view(np.uint8), cv2.DIST_L1, 3, dstType=cv2.CV_8U)
    return np.asarray(cv2.convertScaleAbs(distances, alpha=1 / max(scale, 1)), np.uint8)


def _compute_purities(inverse_depth: Float32Array, scale: float) -> UInt8Array:
    """Return each pixel's weight as a colour sample: 255 far from a depth edge, and 0 in a hole."""
    is_smooth = compute_relative_laplacian(compute_inverse_depth(inverse_depth)) <= _MAX_SURFACE_LAPLACIAN
    purities = cv2.LUT(compute_edge_distances(is_smooth, scale), _PURITY_BY_DISTANCE)
    return apply_mask(np.asarray(purities, np.uint8), inverse_depth > 0)


@jit(cache=True, nogil=True, fastmath=True)
def _classify_pixels(
    inverse_depth: Float32Array, guide: NDArray[np.uint32], spacing: int, colour_spacing: int, results: Float32Array
) -> None:
    """Store the step, the logit of keeping its surface and the flat offset of the other surface, for each pixel.

    The images are padded, and `guide` packs the colour and the purity. Each SIMD lane is one pixel.
    """
    height, width = inverse_depth.shape
    margin = _RADIUS * colour_spacing
    for y in range(margin, height - margin):
        for start in range(y * width + margin, (y + 1) * width - margin - LANE_COUNT, LANE_COUNT):
            purity = load_bytes(guide, start)[3]
            is_near_edge = select_greater(purity, 0.0, 255.0 - purity, 0.0)
            if not compare_greater_mask(is_near_edge, 0.0):
                continue
            nearest, farthest = _find_range(inverse_depth, start, spacing)
            step = select_greater(is_near_edge, 0.0, nearest / farthest - 1.0, 0.0)
            if not compare_greater_mask(step, _MIN_STEP):
                continue
            threshold = (nearest + farthest) * 0.5
            side = select_greater(load_at(inverse_depth, start), threshold, 1.0, -1.0)
            discriminant, offset = _compare_colours(inverse_depth, guide, start, colour_spacing, threshold, side)
            logit = discriminant * _DISCRIMINANT_GAIN + _count_neighbours(
                inverse_depth, start, spacing, threshold, side
            )
            store_at(results, start, select_greater(step, _MIN_STEP, step, 0.0))
            store_at(results, height * width + start, select_greater(step, _MIN_STEP, logit, 0.0))
            store_at(results, 2 * height * width + start, offset)


@jit(forceinline=True, fastmath=True, _nrt=False)
def _find_range(inverse_depth: Float32Array, start: int, spacing: int) -> tuple[Float32x16, Float32x16]:
    """Return the largest and the smallest inverse depth in the window, ignoring holes."""
    nearest = farthest = maximum(load_at(inverse_depth, start), broadcast(1e-6))
    for dy in range(-_RADIUS, _RADIUS + 1):
        for dx in range(-_RADIUS, _RADIUS + 1):
            sample = load_at(inverse_depth, start + (dy * inverse_depth.shape[1] + dx) * spacing)
            nearest = maximum(nearest, sample)
            farthest = minimum(farthest, select_greater(sample, 0.0, sample, farthest))
    return nearest, farthest


@jit(forceinline=True, fastmath=True, _nrt=False)
def _count_neighbours(
    inverse_depth: Float32Array, start: int, spacing: int, threshold: Float32x16, side: Float32x16
) -> Float32x16:
    """Return the neighbours' term of the logit. `side` is 1 for a pixel in front of `threshold`, and else -1."""
    logit = broadcast(0.0)
    for dy in range(-_RADIUS, _RADIUS + 1):
        for dx in range(-_RADIUS, _RADIUS + 1):
            sample = load_at(inverse_depth, start + (dy * inverse_depth.shape[1] + dx) * spacing)
            agreement = select_greater(sample, 0.0, select_greater(sample, threshold, side, 0.0 - side), 1.0)
            logit = logit + agreement * _NEIGHBOUR_LOGITS[dy + _RADIUS, dx + _RADIUS]
    return logit


@jit(forceinline=True, fastmath=True, _nrt=False)
def _compare_colours(
    inverse_depth: Float32Array,
    guide: NDArray[np.uint32],
    start: int,
    spacing: int,
    threshold: Float32x16,
    side: Float32x16,
) -> tuple[Float32x16, Float32x16]:
    """Return how much the colour resembles the pixel's own surface, and the offset of the other's best sample."""
    zero = broadcast(0.0)
    own = other = (broadcast(1e-6), zero, zero, zero, zero)
    best_weight = best_offset = zero
    centre = load_bytes(guide, start)
    for dy in range(-_RADIUS, _RADIUS + 1):
        for dx in range(-_RADIUS, _RADIUS + 1):
            offset = (dy * inverse_depth.shape[1] + dx) * spacing
            pixel = load_bytes(guide, start + offset)
            difference = (pixel[0] - centre[0]) * _LIGHTNESS_WEIGHT, pixel[1] - centre[1], pixel[2] - centre[2]
            weight = pixel[3] * _COLOUR_WEIGHTS[dy + _RADIUS, dx + _RADIUS]
            own_weight = select_greater((load_at(inverse_depth, start + offset) - threshold) * side, 0.0, weight, 0.0)
            other_weight = weight - own_weight
            own, other = _add_moments(own, difference, own_weight), _add_moments(other, difference, other_weight)
            best_offset = select_greater(other_weight, best_weight, offset, best_offset)
            best_weight = maximum(best_weight, other_weight)
    return select_greater(best_weight, 0.0, _compute_discriminant(own, other), 0.0), best_offset


@jit(forceinline=True, fastmath=True, _nrt=False)
def _add_moments(
    moments: tuple[Float32x16, ...], colour: tuple[Float32x16, ...], weight: Float32x16
) -> tuple[Float32x16, Float32x16, Float32x16, Float32x16, Float32x16]:
    """`moments` are the sums of the weights, of each channel, and of the squared colours."""
    return (
        moments[0] + weight,
        moments[1] + weight * colour[0],
        moments[2] + weight * colour[1],
        moments[3] + weight * colour[2],
        moments[4] + weight * (colour[0] * colour[0] + colour[1] * colour[1] + colour[2] * colour[2]),
    )


@jit(forceinline=True, fastmath=True, _nrt=False)
def _compute_discriminant(own: tuple[Float32x16, ...], other: tuple[Float32x16, ...]) -> Float32x16:
    """Return the linear discriminant of two surfaces' moments, which are about the pixel's own colour."""
    own_distance = other_distance = contrast = broadcast(0.0)
    for channel in range(1, 4):
        own_mean, other_mean = own[channel] / own[0], other[channel] / other[0]
        own_distance, other_distance = own_distance + own_mean * own_mean, other_distance + other_mean * other_mean
        contrast = contrast + (own_mean - other_mean) * (own_mean - other_mean)
    variance = own[4] / own[0] - own_distance + other[4] / other[0] - other_distance
    spread = variance + contrast * _MIXING_VARIANCE_FRACTION + _MIN_COLOUR_VARIANCE
    discriminant = (other_distance - own_distance) * 0.5 / spread
    return minimum(maximum(discriminant, broadcast(-_MAX_DISCRIMINANT)), broadcast(_MAX_DISCRIMINANT))
