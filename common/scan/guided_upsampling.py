"""Colour-guided upsampling of the LiDAR.

Smooth surfaces are interpolated bilinearly, because colour guidance would copy texture into them. Near a depth
discontinuity the sensor returns mixed pixels, so a joint bilateral weighted median is used there: it favours the
nearby samples that have the pixel's colour and are not mixed.
"""

import cv2
import numpy as np

from splatlabel.common.array_types import BoolArray, Float32Array, UInt8Array
from splatlabel.common.image.ops import (
    apply_mask,
    compute_inverse_depth,
    compute_local_depth_range,
    convert_to_guide_colours,
    dilate_mask,
    get_image_size,
    to_channels_first,
)
from splatlabel.common.image.resize import resize_colour, resize_nearest
from splatlabel.common.kernels.jit import jit, to_float32
from splatlabel.common.kernels.simd import (
    allocate_stack,
    broadcast,
    load,
    load_block,
    reduce_sum,
    select_greater,
    store,
)
from splatlabel.common.scan.lidar import Lidar

_WINDOW_RADIUS = 3  # in LiDAR pixels
_COLOUR_SIGMA = 8.0
_MIN_EDGE_LAPLACIAN = 0.012  # relative to inverse depth; separates discontinuities from noise and creases
_MEDIAN_TOLERANCE_M = 5e-4
_WEIGHT_BY_CONFIDENCE = np.array([0.3, 0.6, 1.0], np.float32)

# The 7x7 window is padded to 8x8 and split into four 4x4 blocks, each of which is one SIMD vector.
_BLOCK_COUNT = 4
_WINDOW_OFFSETS = np.indices((8, 8)).reshape(2, 2, 4, 2, 4).swapaxes(2, 3) - _WINDOW_RADIUS
_ROW_OFFSETS, _COLUMN_OFFSETS = np.array(_WINDOW_OFFSETS, np.float32, order="C")
_WINDOW_MASK = np.array((_WINDOW_OFFSETS <= _WINDOW_RADIUS).all(0), np.float32, order="C")

# Planes 0 to 2 of the samples are the colour channels.
_DEPTH_PLANE = 3
_WEIGHT_PLANE = 4


def upsample_depth(rgb: UInt8Array, lidar: Lidar) -> Float32Array:
    """Return depth in metres at the size of `rgb`, with 0 where the window contains no measurement."""
    output_size = get_image_size(rgb)
    inverse_depth = compute_inverse_depth(lidar.depth_m)
    is_edge = _compute_laplacian_magnitude(inverse_depth) > _MIN_EDGE_LAPLACIAN * inverse_depth
    filter_mask = dilate_mask(is_edge, 1) | (lidar.depth_m == 0)
    depth_m = np.asarray(cv2.resize(lidar.depth_m, output_size, interpolation=cv2.INTER_LINEAR), np.float32)
    guide = convert_to_guide_colours(rgb)
    window = np.ones((2 * _WINDOW_RADIUS + 1,) * 2, np.uint8)
    _apply_weighted_median_filter(
        depth_m,
        resize_nearest(filter_mask, output_size),
        guide,
        _stack_sample_planes(resize_colour(guide, get_image_size(lidar.depth_m)), lidar),
        np.asarray(cv2.erode(lidar.depth_m, window), np.float32),
        np.asarray(cv2.dilate(lidar.depth_m, window), np.float32),
    )
    return apply_mask(depth_m, resize_nearest(dilate_mask(lidar.measured_mask, _WINDOW_RADIUS), output_size))


def _compute_laplacian_magnitude(image: Float32Array) -> Float32Array:
    """Return the absolute difference between each pixel and the mean of its 5x5 neighbourhood."""
    padded = np.pad(image, 2, mode="reflect", reflect_type="odd")  # extrapolates linearly past the border
    return np.asarray(abs(cv2.blur(padded, (5, 5))[2:-2, 2:-2] - image), np.float32)


def _compute_sample_weights(lidar: Lidar) -> Float32Array:
    """Return each LiDAR pixel's weight, which is low for mixed pixels between two surfaces."""
    min_depth_m, max_depth_m = compute_local_depth_range(lidar.depth_m, 1)
    distance_to_extreme_m = np.minimum(lidar.depth_m - min_depth_m, max_depth_m - lidar.depth_m).clip(0)
    distance_percent = distance_to_extreme_m / np.maximum(0.01 * lidar.depth_m, 1e-6)
    weights = _WEIGHT_BY_CONFIDENCE[lidar.confidence.clip(0, 2)] / (1 + distance_percent**2)
    return np.where(lidar.depth_m > 0, weights, 0).astype(np.float32)


def _stack_sample_planes(guide: UInt8Array, lidar: Lidar) -> Float32Array:
    """Return (5, h + 7, w + 7) planes of colour, depth and weight, zero-padded so that every window fits."""
    weights = _compute_sample_weights(lidar)
    planes = np.concatenate([to_channels_first(guide), [lidar.depth_m, weights]], dtype=np.float32)
    padding = (_WINDOW_RADIUS, _WINDOW_RADIUS + 1)
    return np.pad(planes, ((0, 0), padding, padding))


@jit(cache=True, nogil=True)
def _apply_weighted_median_filter(
    depth_m: Float32Array,
    filter_mask: BoolArray,
    guide: UInt8Array,
    samples: Float32Array,
    min_depth_m: Float32Array,
    max_depth_m: Float32Array,
) -> None:
    """Overwrite `depth_m` where `filter_mask` is true with the joint bilateral weighted median of `samples`.

    `depth_m`, `filter_mask` and `guide` have the output's size. `min_depth_m` and `max_depth_m` have the LiDAR's, and
    bound the depth in each window.
    """
    window_depths_m = allocate_stack(_BLOCK_COUNT)
    window_weights = allocate_stack(_BLOCK_COUNT)
    height, width = filter_mask.shape
    lidar_height, lidar_width = min_depth_m.shape
    row_stride = samples.shape[2]
    plane_stride = samples.shape[1] * row_stride
    for y in range(height):
        for x in range(width):
            if not filter_mask[y, x]:
                continue
            lidar_y = (y + 0.5) * lidar_height / height - 0.5
            lidar_x = (x + 0.5) * lidar_width / width - 0.5
            row, column = round(lidar_y), round(lidar_x)
            for block in range(_BLOCK_COUNT):
                offset = (row + 4 * (block >> 1)) * row_stride + column + 4 * (block & 1)
                colour_distance_squared = broadcast(0.0)
                for channel in range(3):
                    difference = load_block(samples, channel * plane_stride + offset, row_stride) - guide[y, x, channel]
                    colour_distance_squared = colour_distance_squared + difference * difference
                dy = load(_ROW_OFFSETS, block) + (row - lidar_y)
                dx = load(_COLUMN_OFFSETS, block) + (column - lidar_x)
                # The kernels are heavy-tailed, so that a pixel whose colour matches no sample follows the nearest ones.
                colour_falloff = 1.0 + colour_distance_squared * _COLOUR_SIGMA**-2
                falloff = colour_falloff * (1.0 + (dy * dy + dx * dx) * (1 / _WINDOW_RADIUS))
                weights = load_block(samples, _WEIGHT_PLANE * plane_stride + offset, row_stride)
                weights = weights * load(_WINDOW_MASK, block)
                store(window_depths_m, block, load_block(samples, _DEPTH_PLANE * plane_stride + offset, row_stride))
                store(window_weights, block, weights / (falloff * falloff))
            depth_m[y, x] = _compute_weighted_median(
                window_depths_m, window_weights, min_depth_m[row, column], max_depth_m[row, column]
            )


@jit(forceinline=True)
def _compute_weighted_median(depths_m: Float32Array, weights: Float32Array, low_m: float, high_m: float) -> float:
    """Return the weighted median, or 0 if all weights are 0. Bisection vectorises, whereas sorting does not."""
    half_weight = reduce_sum(load(weights, 0) + load(weights, 1) + load(weights, 2) + load(weights, 3)) / 2
    if half_weight <= 0:
        return 0.0
    while high_m - low_m > _MEDIAN_TOLERANCE_M:
        middle_m = (low_m + high_m) * to_float32(0.5)
        weight_below = broadcast(0.0)
        for block in range(_BLOCK_COUNT):
            weight_below = weight_below + select_greater(load(depths_m, block), middle_m, 0.0, load(weights, block))
        low_m, high_m = (middle_m, high_m) if reduce_sum(weight_below) < half_weight else (low_m, middle_m)
    return float(high_m)
