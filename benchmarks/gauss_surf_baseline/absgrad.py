"""The CPU rasteriser's backward pass for the baseline's eight channels, with absolute gradients (AbsGS, `absgrad`).

A second pass for the absolute gradients alone would nearly double the cost.
"""

import numba
import numpy as np

from splatlabel.common.array_types import Float32Array
from splatlabel.common.kernels import simd
from splatlabel.common.kernels.jit import jit
from splatlabel.common.kernels.simd import (
    LANE_COUNT,
    Float32x16,
    allocate_stack,
    broadcast,
    load,
    select_greater,
    store,
)
from splatlabel.common.splat.raster import blending
from splatlabel.common.splat.raster.blending import BLOCKS_PER_TILE, MAX_ALPHA, MOMENT_COUNT
from splatlabel.common.splat.raster.projection import (
    CONIC_XX,
    CONIC_XY,
    CONIC_YY,
    MIN_ALPHA,
    OPACITY,
    RIGHT,
    BoundingBoxes,
)
from splatlabel.common.splat.raster.tiles import PAIR_GAUSSIAN, PAIR_SLOT, TILE_SIZE, TileBins

# The channels form two groups: red, green, blue and a constant 1 (for the background), then the plane's four.
_GROUP_COUNT = 2
_GROUP_SIZE = 4
_COLOUR_GROUP = 0
_CHANNEL_COUNT = _GROUP_COUNT * _GROUP_SIZE
_ABS_GRADIENT_X = MOMENT_COUNT + _CHANNEL_COUNT
_ABS_GRADIENT_Y = _ABS_GRADIENT_X + 1
ABS_GRADIENT = slice(_ABS_GRADIENT_X, _ABS_GRADIENT_Y + 1)
"""Columns of the result of `blend_tiles_backward`."""


@blending.inline_kernel
def _add_absolute_value(sums: Float32Array, index: int, value: Float32x16) -> None:
    store(sums, index, load(sums, index) + select_greater(value, 0.0, value, 0.0 - value))


@blending.tile_kernel
def _blend_tile_backward(
    tile: int,
    tiles: TileBins,
    ellipses: Float32Array,
    features: Float32Array,
    image: Float32Array,
    d_image: Float32Array,
    slot_gradients: Float32Array,
) -> None:
    """Do what `blending._blend_tile_backward` does, with one suffix sum per channel group."""
    transmittance = allocate_stack(BLOCKS_PER_TILE)
    suffix_sums = allocate_stack(_GROUP_COUNT * BLOCKS_PER_TILE)
    sums = allocate_stack(LANE_COUNT)
    blended = allocate_stack(_CHANNEL_COUNT * BLOCKS_PER_TILE)
    d_sums = allocate_stack(_CHANNEL_COUNT * BLOCKS_PER_TILE)
    left, top = tile % tiles.column_count * TILE_SIZE, tile // tiles.column_count * TILE_SIZE
    blending.read_tile(image, left, top, blended)
    blending.read_tile(d_image, left, top, d_sums)
    for suffix_index in range(_GROUP_COUNT * BLOCKS_PER_TILE):
        total = broadcast(0.0)
        for index in range(_GROUP_SIZE * suffix_index, _GROUP_SIZE * (suffix_index + 1)):
            total = total + load(d_sums, index) * load(blended, index)
        store(transmittance, suffix_index // _GROUP_COUNT, broadcast(1.0))
        store(suffix_sums, suffix_index, total)
    for pair in range(tiles.pair_offsets[tile], tiles.pair_offsets[tile + 1]):
        i = tiles.pairs[pair, PAIR_GAUSSIAN]
        pending_mask = tiles.block_masks[pair]
        ellipse = blending.compute_tile_ellipse(ellipses, i, left, top)
        for index in range(LANE_COUNT):
            store(sums, index, broadcast(0.0))
        while pending_mask:
            block, pending_mask = simd.pop_lowest_bit(pending_mask)
            transmittance_before = load(transmittance, block)
            dx, dy, alpha, transmittance_after = blending.compute_block_alpha(ellipse, block, transmittance_before)
            store(transmittance, block, transmittance_after)
            weight = alpha * transmittance_before
            odds = alpha / (1.0 - alpha)
            d_log_alpha = broadcast(0.0)
            for group in range(_GROUP_COUNT):
                contribution = broadcast(0.0)
                for channel in range(_GROUP_SIZE * group, _GROUP_SIZE * (group + 1)):
                    d_feature = weight * load(d_sums, _CHANNEL_COUNT * block + channel)
                    contribution = contribution + d_feature * features[i, channel]
                    store(sums, MOMENT_COUNT + channel, load(sums, MOMENT_COUNT + channel) + d_feature)
                suffix_sum = load(suffix_sums, _GROUP_COUNT * block + group) - contribution
                store(suffix_sums, _GROUP_COUNT * block + group, suffix_sum)
                d_log_alpha = d_log_alpha + select_greater(MAX_ALPHA, alpha, contribution - odds * suffix_sum, 0.0)
                if group == _COLOUR_GROUP:
                    d_centre_x = d_log_alpha * (dx * ellipses[i, CONIC_XX] + dy * ellipses[i, CONIC_XY])
                    _add_absolute_value(sums, _ABS_GRADIENT_X, d_centre_x)
                    d_centre_y = d_log_alpha * (dx * ellipses[i, CONIC_XY] + dy * ellipses[i, CONIC_YY])
                    _add_absolute_value(sums, _ABS_GRADIENT_Y, d_centre_y)
            blending.add_moments(sums, d_log_alpha, dx, dy)
        store(slot_gradients, tiles.pairs[pair, PAIR_SLOT], simd.reduce_sum_batch(sums, 0))


@jit(cache=True, parallel=True)
def blend_tiles_backward(
    tiles: TileBins,
    ellipses: Float32Array,
    features: Float32Array,
    image: Float32Array,
    d_image: Float32Array,
    thread_count: int,
) -> Float32Array:
    """Return, per gradient slot, the moments, the feature gradients and the colour term's absolute x and y gradient."""
    column_count, pair_offsets, pairs, block_masks, slot_offsets = tiles
    slot_gradients = np.empty((len(pairs), LANE_COUNT), np.float32)
    tile_counter = blending.create_tile_counter()
    for _ in numba.prange(thread_count):
        for tile in blending.claim_tiles(tile_counter, len(pair_offsets) - 1):
            tile_bins = TileBins(column_count, pair_offsets, pairs, block_masks, slot_offsets)
            _blend_tile_backward(tile, tile_bins, ellipses, features, image, d_image, slot_gradients)
    return slot_gradients


@jit(cache=True)
def compute_radii_px(ellipses: Float32Array, boxes: BoundingBoxes) -> Float32Array:
    """Return half the longer side of each ellipse's bounding box, rounded up and not clipped to the image."""
    radii_px = np.zeros(len(ellipses), np.float32)
    for i in range(len(ellipses)):
        if boxes[i, RIGHT] >= 0:
            xx = np.float64(ellipses[i, CONIC_XX])
            xy = np.float64(ellipses[i, CONIC_XY])
            yy = np.float64(ellipses[i, CONIC_YY])
            variance = max(xx, yy) / max(xx * yy - xy * xy, 1e-20)
            radii_px[i] = np.ceil(np.sqrt(2 * np.log(ellipses[i, OPACITY] / MIN_ALPHA) * variance))
    return radii_px
