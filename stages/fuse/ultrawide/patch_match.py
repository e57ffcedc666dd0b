"""PatchMatch multi-view stereo with one slanted plane for each square cell of pixels.

A plane is (a, b, c), and gives the inverse depth a x + b y + c at pixel (x, y) of the reference view.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import cv2
import numpy as np

from splatlabel.common.array_types import BoolArray, Float32Array, Float64Array, UInt8Array
from splatlabel.common.geometry.camera import Camera
from splatlabel.common.image.ops import apply_mask, compute_inverse_depth
from splatlabel.common.kernels.jit import jit

CELL_SIZE_PX = 4
MIN_SOURCE_COUNT = 2
_WINDOW_SAMPLES = 7  # along each side
_SAMPLE_STRIDE_PX = 2
_BLUR_SIGMA_PX = 0.8
_MIN_CONTRAST = 1.5  # standard deviation of a window, in grey levels
_PASS_COUNT = 4
_RANDOM_TRIAL_COUNT = 4
_MAX_DEPTH_PERTURBATION = 0.1
_MAX_SLOPE_PERTURBATION = 8.0  # the relative change of inverse depth across the image
_MAX_SOURCE_COST = 0.4  # 1 - ZNCC
_MAX_COST = -0.5  # takes two good sources
_DEPTH_RANGE = (0.15, 4.0)  # relative to the scan's median depth
_UNIQUENESS_OFFSET = 0.05  # relative to the depth
_MIN_UNIQUENESS_MARGIN = 0.1  # the increase of the cost at that offset

type _CentredPlane = tuple[float, float, float]
"""The slopes of inverse depth along x and y, and its value at a cell's centre."""


@dataclass(frozen=True, eq=False)
class StereoView:
    camera: Camera
    grey: Float32Array

    @staticmethod
    def from_rgb(camera: Camera, rgb: UInt8Array) -> "StereoView":
        grey = cv2.cvtColor(rgb.astype(np.float32), cv2.COLOR_RGB2GRAY)
        return StereoView(camera, np.asarray(cv2.GaussianBlur(grey, (0, 0), _BLUR_SIGMA_PX), np.float32))


def estimate_depth(
    reference: StereoView,
    sources: Sequence[StereoView],
    known_depth_m: Float32Array,
    mask: BoolArray,
    distance_m: float,
) -> Float32Array:
    """Return the depth of the pixels in `mask` that have a unique, photoconsistent match, and 0 elsewhere.

    The surfaces of `known_depth_m` seed the search. `distance_m` is the scan's median depth.
    """
    height, width = mask.shape
    centres = np.s_[CELL_SIZE_PX // 2 :: CELL_SIZE_PX, CELL_SIZE_PX // 2 :: CELL_SIZE_PX]
    planes = _compute_tangent_planes(known_depth_m, centres)
    is_matched = _search_planes(
        reference.grey,
        np.stack([source.grey for source in sources]),
        np.stack([_compute_transfer_matrix(reference.camera, source.camera) for source in sources]),
        planes,
        np.ascontiguousarray(mask[centres]),
        1 / (_DEPTH_RANGE[1] * distance_m),
        1 / (_DEPTH_RANGE[0] * distance_m),
    )
    rows, columns = np.ogrid[:height, :width]
    cells = np.minimum(rows // CELL_SIZE_PX, len(planes) - 1), np.minimum(columns // CELL_SIZE_PX, planes.shape[1] - 1)
    a, b, c = np.moveaxis(apply_mask(planes, is_matched)[cells], -1, 0)
    return apply_mask(compute_inverse_depth((a * columns + b * rows + c).clip(0).astype(np.float32)), mask)


def _compute_tangent_planes(depth_m: Float32Array, centres: tuple[slice, slice]) -> Float32Array:
    """Return the plane of `depth_m` at the pixels `centres`, (rows, columns, 3), and zeros next to a hole."""
    inverse_depth = np.where(depth_m > 0, compute_inverse_depth(depth_m), np.float32("nan"))[centres]
    b, a = np.gradient(inverse_depth, CELL_SIZE_PX)
    rows, columns = np.indices(inverse_depth.shape) * CELL_SIZE_PX + CELL_SIZE_PX // 2
    planes = np.dstack([a, b, inverse_depth - a * columns - b * rows]).astype(np.float32)
    return np.where(np.isnan(planes[..., 2:]), np.float32(0), planes)


def _compute_transfer_matrix(reference: Camera, source: Camera) -> Float64Array:
    """Return the (3, 4) map from (x, y, 1, inverse depth) in `reference` to homogeneous pixels of `source`."""
    projection = source.pinhole.to_matrix() @ (source.camera_from_world @ reference.world_from_camera)[:3]
    return np.column_stack([projection[:, :3] @ np.linalg.inv(reference.pinhole.to_matrix()), projection[:, 3]])


@jit(cache=True, nogil=True, fastmath=True)
def _search_planes(
    reference: Float32Array,
    sources: Float32Array,
    transfers: Float64Array,
    planes: Float32Array,
    is_requested: BoolArray,
    min_inverse_depth: float,
    max_inverse_depth: float,
) -> BoolArray:
    """Optimise the `planes` of the cells in `is_requested` in place, and return which of them have a valid match."""
    np.random.seed(0)  # Numba has one generator per thread
    row_count, column_count = is_requested.shape
    costs = np.zeros(is_requested.shape)
    is_matched = np.zeros_like(is_requested)
    window = np.empty((_WINDOW_SAMPLES, _WINDOW_SAMPLES), np.float32)
    for pass_index in range(_PASS_COUNT):
        step = -1 if pass_index % 2 else 1
        for row in range(row_count) if step > 0 else range(row_count - 1, -1, -1):
            for column in range(column_count) if step > 0 else range(column_count - 1, -1, -1):
                x, y = column * CELL_SIZE_PX + CELL_SIZE_PX // 2, row * CELL_SIZE_PX + CELL_SIZE_PX // 2
                if not (is_requested[row, column] and _read_window(reference, x, y, window)):
                    continue
                best = _centre_plane(planes[row, column], x, y)
                for trial in range(-2, _RANDOM_TRIAL_COUNT):  # the two neighbours that this pass visited come first
                    if trial == -2:
                        candidate = _centre_plane(planes[min(max(row - step, 0), row_count - 1), column], x, y)
                    elif trial == -1:
                        candidate = _centre_plane(planes[row, min(max(column - step, 0), column_count - 1)], x, y)
                    elif costs[row, column] > _MAX_COST and trial < _RANDOM_TRIAL_COUNT // 2:
                        depth_ratio = (max_inverse_depth / min_inverse_depth) ** np.random.random()
                        candidate = 0.0, 0.0, min_inverse_depth * depth_ratio
                    else:
                        scale = 0.5 ** (pass_index + trial)
                        candidate = _perturb_plane(best, scale, reference.shape[1], trial % 2 == 0)
                    if min_inverse_depth < candidate[2] < max_inverse_depth:
                        cost = _compute_cost(window, sources, transfers, x, y, candidate)
                        if cost < costs[row, column]:
                            costs[row, column] = cost
                            best = candidate
                planes[row, column] = best[0], best[1], best[2] - best[0] * x - best[1] * y
                if pass_index == _PASS_COUNT - 1 and costs[row, column] < _MAX_COST:
                    margin = 1.0
                    for factor in (1 - _UNIQUENESS_OFFSET, 1 + _UNIQUENESS_OFFSET):
                        offset = best[0] * factor, best[1] * factor, best[2] * factor
                        cost = _compute_cost(window, sources, transfers, x, y, offset)
                        margin = min(margin, cost - costs[row, column])
                    is_matched[row, column] = margin > _MIN_UNIQUENESS_MARGIN
    return is_matched


@jit(forceinline=True, fastmath=True)
def _centre_plane(plane: Float32Array, x: int, y: int) -> _CentredPlane:
    return np.float64(plane[0]), np.float64(plane[1]), plane[0] * x + plane[1] * y + plane[2]


@jit(forceinline=True, fastmath=True)
def _perturb_plane(plane: _CentredPlane, scale: float, image_width: int, should_tilt: bool) -> _CentredPlane:
    """Return `plane` with a random change of its slopes, or else of its depth. `scale` is at most 1."""
    slope_x, slope_y, inverse_depth = plane
    if not should_tilt:
        return slope_x, slope_y, inverse_depth * (1 + _MAX_DEPTH_PERTURBATION * scale * np.random.uniform(-1, 1))
    max_change = _MAX_SLOPE_PERTURBATION * scale * inverse_depth / image_width
    return (
        slope_x + max_change * np.random.uniform(-1, 1),
        slope_y + max_change * np.random.uniform(-1, 1),
        inverse_depth,
    )


@jit(forceinline=True, fastmath=True)
def _read_window(image: Float32Array, x: int, y: int, window: Float32Array) -> bool:
    """Write the samples around (`x`, `y`) to `window`, with mean 0 and norm 1, and return whether they have texture."""
    radius = _WINDOW_SAMPLES // 2 * _SAMPLE_STRIDE_PX
    if not (radius <= x < image.shape[1] - radius and radius <= y < image.shape[0] - radius):
        return False
    total = square_total = 0.0
    for j, i in np.ndindex(window.shape):
        window[j, i] = image[y - radius + j * _SAMPLE_STRIDE_PX, x - radius + i * _SAMPLE_STRIDE_PX]
        total += float(window[j, i])
        square_total += float(window[j, i]) ** 2
    mean = total / window.size
    square_norm = square_total - total * mean
    if square_norm < window.size * _MIN_CONTRAST**2:
        return False
    for j, i in np.ndindex(window.shape):
        window[j, i] = (window[j, i] - mean) / np.sqrt(square_norm)
    return True


@jit(forceinline=True, fastmath=True)
def _compute_cost(
    window: Float32Array,
    sources: Float32Array,
    transfers: Float64Array,
    x: int,
    y: int,
    plane: _CentredPlane,
) -> float:
    """Return minus the sum of the sources' margins below `_MAX_SOURCE_COST`, which an occluded source exceeds."""
    total = 0.0
    for index in range(len(sources)):
        total += min(_compute_source_cost(window, sources[index], transfers[index], x, y, plane) - _MAX_SOURCE_COST, 0)
    return total


@jit(forceinline=True, fastmath=True)
def _compute_source_cost(
    window: Float32Array, source: Float32Array, transfer: Float64Array, x: int, y: int, plane: _CentredPlane
) -> float:
    """Return 1 - ZNCC, at most 1, of `window` and its image in `source`, with the homography linearised at (x, y)."""
    slope_x, slope_y, inverse_depth = plane
    w = transfer[2, 0] * x + transfer[2, 1] * y + transfer[2, 2] + transfer[2, 3] * inverse_depth
    if w <= 0:
        return 1.0
    u = (transfer[0, 0] * x + transfer[0, 1] * y + transfer[0, 2] + transfer[0, 3] * inverse_depth) / w
    v = (transfer[1, 0] * x + transfer[1, 1] * y + transfer[1, 2] + transfer[1, 3] * inverse_depth) / w
    dw_x, dw_y = transfer[2, 0] + transfer[2, 3] * slope_x, transfer[2, 1] + transfer[2, 3] * slope_y
    scale = _SAMPLE_STRIDE_PX / w
    du_x = np.float32(scale * (transfer[0, 0] + transfer[0, 3] * slope_x - u * dw_x))
    du_y = np.float32(scale * (transfer[0, 1] + transfer[0, 3] * slope_y - u * dw_y))
    dv_x = np.float32(scale * (transfer[1, 0] + transfer[1, 3] * slope_x - v * dw_x))
    dv_y = np.float32(scale * (transfer[1, 1] + transfer[1, 3] * slope_y - v * dw_y))
    radius = _WINDOW_SAMPLES // 2
    extent_u, extent_v = radius * (abs(du_x) + abs(du_y)) + 0.01, radius * (abs(dv_x) + abs(dv_y)) + 0.01
    is_inside = extent_u <= u < source.shape[1] - 1 - extent_u and extent_v <= v < source.shape[0] - 1 - extent_v
    if not is_inside or du_x * dv_y <= du_y * dv_x:  # a mirrored window shows the plane's back
        return 1.0
    total = square_total = product_total = np.float32(0)
    offset = source[int(v), int(u)]  # keeps the float32 variance accurate
    for j in range(_WINDOW_SAMPLES):
        sample_u = np.float32(u + (j - radius) * du_y - radius * du_x)
        sample_v = np.float32(v + (j - radius) * dv_y - radius * dv_x)
        for i in range(_WINDOW_SAMPLES):
            value = _sample_bilinear(source, sample_u, sample_v) - offset
            total += value
            square_total += value * value
            product_total += value * window[j, i]
            sample_u += du_x
            sample_v += dv_x
    square_norm = float(square_total - total * total / window.size)
    return min(1.0, 1 - float(product_total / np.sqrt(max(square_norm, 1e-3))))


@jit(fastmath=True, inline="always")
def _sample_bilinear(image: Float32Array, u: np.float32, v: np.float32) -> np.float32:
    left, top = np.uint32(u), np.uint32(v)
    right, bottom = left + np.uint32(1), top + np.uint32(1)
    fraction_u, fraction_v = u - np.float32(left), v - np.float32(top)
    upper = image[top, left] + fraction_u * (image[top, right] - image[top, left])
    lower = image[bottom, left] + fraction_u * (image[bottom, right] - image[bottom, left])
    return np.float32(upper + fraction_v * (lower - upper))
