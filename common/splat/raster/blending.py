"""Numba kernels that alpha-composite projected Gaussians tile by tile, and their backward pass.

A tile's state stays in cache while its Gaussians are blended front to back, each into the 4x4 blocks that it overlaps.
Every (Gaussian, tile) pair has its own gradient slot, so the result is bit-identical for any thread count.

`channels` is a tuple with one item per channel. Its length is part of its type, so the loops over it are unrolled.
"""

import math
from collections.abc import Iterator

import numba
import numpy as np

from splatlabel.common.array_types import Float32Array, Int64Array
from splatlabel.common.kernels import simd
from splatlabel.common.kernels.jit import jit
from splatlabel.common.kernels.simd import (
    LANE_COUNT,
    Float32x16,
    allocate_stack,
    broadcast,
    compare_greater_mask,
    load,
    select_greater,
    store,
)
from splatlabel.common.splat.raster.projection import (
    CENTRE_X,
    CENTRE_Y,
    CONIC_XX,
    CONIC_XY,
    CONIC_YY,
    LOG2_OPACITY,
    MIN_ALPHA,
    MIN_LOG2_FALLOFF,
    OPACITY,
)
from splatlabel.common.splat.raster.tiles import PAIR_GAUSSIAN, PAIR_SLOT, TILE_SIZE, TileBins

MAX_ALPHA = 0.999
MIN_TRANSMITTANCE = 1e-4
BLOCKS_PER_TILE = (TILE_SIZE // 4) ** 2
MOMENT_COUNT = 6
Channels = tuple[int, ...]
TileEllipse = tuple[float, float, float, float, float, float]
_LOG2_MIN_ALPHA = math.log2(MIN_ALPHA)
_LOG2_E = np.float32(math.log2(math.e))
_LANE_COLUMNS, _LANE_ROWS = (
    np.float32(4 * np.arange(8)[:, None] + lane) for lane in np.divmod(np.arange(LANE_COUNT), 4)[::-1]
)
_BLOCK_CENTRES = np.array(np.divmod(np.arange(LANE_COUNT), 8)[::-1], np.float32) * 4 + 1.5
_TILES_PER_CLAIM = 8  # adjacent tiles share cache lines and Gaussians
_MAX_CACHED_CHANNELS = 9  # with more, the L1 cache holds only half a tile, so the halves are blended separately
inline_kernel = jit(forceinline=True, _nrt=False)
tile_kernel = jit(_nrt=False)
_parallel_kernel = jit(cache=True, nogil=True, parallel=True)


@inline_kernel
def compute_tile_ellipse(ellipses: Float32Array, i: int, left: int, top: int) -> TileEllipse:
    """Return Gaussian `i`'s centre relative to the tile, and the xx, xy, yy and constant terms of log2(alpha)."""
    x = ellipses[i, CENTRE_X] - np.float32(left)
    y = ellipses[i, CENTRE_Y] - np.float32(top)
    half_log2_e = -_LOG2_E / np.float32(2)
    return (
        x,
        y,
        ellipses[i, CONIC_XX] * half_log2_e,
        ellipses[i, CONIC_XY] * -_LOG2_E,
        ellipses[i, CONIC_YY] * half_log2_e,
        ellipses[i, LOG2_OPACITY],
    )


@inline_kernel
def _compute_overlap_mask(ellipse: TileEllipse, min_log2_falloff: float) -> int:
    """Return a bit mask of the tile's blocks at whose centre the log2 falloff exceeds `min_log2_falloff`."""
    x, y, xx, xy, yy, _ = ellipse
    dx = load(_BLOCK_CENTRES, 0) - x
    mask = 0
    for quarter in range(4):
        dy = load(_BLOCK_CENTRES, 1) + np.float32(8 * quarter) - y
        mask |= compare_greater_mask(dx * (dx * xx + dy * xy) + dy * yy * dy, min_log2_falloff) << LANE_COUNT * quarter
    return mask


@inline_kernel
def compute_block_alpha(
    ellipse: TileEllipse, block: int, before: Float32x16
) -> tuple[Float32x16, Float32x16, Float32x16, Float32x16]:
    """Return the pixels' x and y offsets from the centre, the alpha, and the transmittance after the Gaussian.

    `before` is the transmittance in front of it. Alpha and transmittance are 0 in saturated pixels.
    """
    x, y, xx, xy, yy, log2_opacity = ellipse
    dx, dy = load(_LANE_COLUMNS, block & 7) - x, load(_LANE_ROWS, block >> 3) - y
    log2_alpha = dx * (dx * xx + dy * xy) + (dy * yy * dy + log2_opacity)
    alpha = simd.exp2(log2_alpha)
    alpha = select_greater(log2_alpha, _LOG2_MIN_ALPHA, select_greater(MAX_ALPHA, alpha, alpha, MAX_ALPHA), 0.0)
    after = before - before * alpha
    return (
        dx,
        dy,
        select_greater(after, MIN_TRANSMITTANCE, alpha, 0.0),
        select_greater(after, MIN_TRANSMITTANCE, after, 0.0),
    )


@tile_kernel
def read_tile(image: Float32Array, left: int, top: int, blocks: Float32Array) -> None:
    """Copy a tile of the (C, H, W) `image` to `blocks`, a vector per block and channel, padded with 0."""
    channel_count, height, width = image.shape
    for channel in range(channel_count):
        for block in range(BLOCKS_PER_TILE):
            y, x = top + 4 * (block >> 3), left + 4 * (block & 7)
            index = block * channel_count + channel
            if y + 4 <= height and x + 4 <= width:
                store(blocks, index, simd.load_block(image, (channel * height + y) * width + x, width))
                continue
            store(blocks, index, broadcast(0.0))
            for lane in range(LANE_COUNT if y < height and x < width else 0):
                if y + (lane >> 2) < height and x + (lane & 3) < width:
                    blocks[LANE_COUNT * index + lane] = image[channel, y + (lane >> 2), x + (lane & 3)]


@tile_kernel
def _write_tile(image: Float32Array, left: int, top: int, blocks: Float32Array) -> None:
    """Copy `blocks` to a tile of the (C, H, W) `image`: the inverse of `read_tile`."""
    channel_count, height, width = image.shape
    for channel in range(channel_count):
        for block in range(BLOCKS_PER_TILE):
            y, x = top + 4 * (block >> 3), left + 4 * (block & 7)
            index = block * channel_count + channel
            if y + 4 <= height and x + 4 <= width:
                simd.store_block(image, (channel * height + y) * width + x, width, load(blocks, index))
                continue
            for lane in range(LANE_COUNT if y < height and x < width else 0):
                if y + (lane >> 2) < height and x + (lane & 3) < width:
                    image[channel, y + (lane >> 2), x + (lane & 3)] = blocks[LANE_COUNT * index + lane]


@tile_kernel
def _blend_tile(
    tile: int, tiles: TileBins, ellipses: Float32Array, features: Float32Array, image: Float32Array, channels: Channels
) -> None:
    transmittance = allocate_stack(BLOCKS_PER_TILE)
    sums = allocate_stack(BLOCKS_PER_TILE * len(channels))
    left = tile % tiles.column_count * TILE_SIZE
    top = tile // tiles.column_count * TILE_SIZE
    channel_count = len(channels)
    unsaturated_mask = -1
    for block in range(BLOCKS_PER_TILE):
        store(transmittance, block, broadcast(1.0))
        for channel in range(channel_count):
            store(sums, block * channel_count + channel, broadcast(0.0))
    for half in range(1 if channel_count <= _MAX_CACHED_CHANNELS else 2):
        half_mask = -1 if channel_count <= _MAX_CACHED_CHANNELS else 0xFFFFFFFF << 32 * half
        for pair in range(tiles.pair_offsets[tile], tiles.pair_offsets[tile + 1]):
            i = tiles.pairs[pair, PAIR_GAUSSIAN]
            pending_mask = tiles.block_masks[pair] & unsaturated_mask & half_mask
            contributing_mask = tiles.block_masks[pair] & ~half_mask
            ellipse = compute_tile_ellipse(ellipses, i, left, top)
            pending_mask &= _compute_overlap_mask(ellipse, ellipses[i, MIN_LOG2_FALLOFF])
            while pending_mask:
                block, pending_mask = simd.pop_lowest_bit(pending_mask)
                before = load(transmittance, block)
                _, _, alpha, after = compute_block_alpha(ellipse, block, before)
                store(transmittance, block, after)
                for channel in range(channel_count):
                    index = block * channel_count + channel
                    store(sums, index, load(sums, index) + alpha * before * features[i, channel])
                contributing_mask |= (compare_greater_mask(before, after) != 0) << block
                unsaturated_mask ^= (compare_greater_mask(after, 0.0) == 0) << block
            tiles.block_masks[pair] = contributing_mask
    _write_tile(image, left, top, sums)


@inline_kernel
def add_moments(sums: Float32Array, d_log_alpha: Float32x16, dx: Float32x16, dy: Float32x16) -> None:
    """Accumulate the spatial moments of `d_log_alpha`, which `compute_ellipse_gradients` converts to gradients."""
    gx, gy = d_log_alpha * dx, d_log_alpha * dy
    for index, moment in enumerate((gx, gy, gx * dx, gx * dy, gy * dy, d_log_alpha)):
        store(sums, index, load(sums, index) + moment)


@tile_kernel
def _blend_tile_backward(
    tile: int,
    tiles: TileBins,
    ellipses: Float32Array,
    features: Float32Array,
    image: Float32Array,
    d_image: Float32Array,
    slot_gradients: Float32Array,
    channels: Channels,
) -> None:
    """Replay the blend front to back. `suffix_sums` is `d_image` dotted with the remaining Gaussians' contribution."""
    channel_count = len(channels)
    vector_count = (MOMENT_COUNT + len(channels) + LANE_COUNT - 1) // LANE_COUNT
    transmittance = allocate_stack(BLOCKS_PER_TILE)
    suffix_sums = allocate_stack(BLOCKS_PER_TILE)
    sums = allocate_stack(vector_count * LANE_COUNT)
    blended = allocate_stack(BLOCKS_PER_TILE * channel_count)
    d_sums = allocate_stack(BLOCKS_PER_TILE * channel_count)
    left, top = tile % tiles.column_count * TILE_SIZE, tile // tiles.column_count * TILE_SIZE
    read_tile(image, left, top, blended)
    read_tile(d_image, left, top, d_sums)
    for block in range(BLOCKS_PER_TILE):
        total = broadcast(0.0)
        for index in range(block * channel_count, (block + 1) * channel_count):
            total = total + load(d_sums, index) * load(blended, index)
        store(transmittance, block, broadcast(1.0))
        store(suffix_sums, block, total)
    for pair in range(tiles.pair_offsets[tile], tiles.pair_offsets[tile + 1]):
        i = tiles.pairs[pair, PAIR_GAUSSIAN]
        pending_mask = tiles.block_masks[pair]
        ellipse = compute_tile_ellipse(ellipses, i, left, top)
        for index in range(vector_count * LANE_COUNT):
            store(sums, index, broadcast(0.0))
        while pending_mask:
            block, pending_mask = simd.pop_lowest_bit(pending_mask)
            before = load(transmittance, block)
            dx, dy, alpha, after = compute_block_alpha(ellipse, block, before)
            store(transmittance, block, after)
            weight = alpha * before
            d_weight = broadcast(0.0)
            for channel in range(channel_count):
                d_sum = load(d_sums, block * channel_count + channel)
                d_weight = d_weight + d_sum * features[i, channel]
                store(sums, MOMENT_COUNT + channel, load(sums, MOMENT_COUNT + channel) + weight * d_sum)
            suffix_sum = load(suffix_sums, block) - weight * d_weight
            store(suffix_sums, block, suffix_sum)
            add_moments(
                sums,
                select_greater(MAX_ALPHA, alpha, weight * d_weight - alpha * suffix_sum / (1.0 - alpha), 0.0),
                dx,
                dy,
            )
        for vector in range(vector_count):
            store(
                slot_gradients,
                tiles.pairs[pair, PAIR_SLOT] * vector_count + vector,
                simd.reduce_sum_batch(sums, vector * LANE_COUNT),
            )


@jit()
def create_tile_counter() -> Int64Array:
    return np.zeros(1, np.int64)


@jit()
def claim_tiles(counter: Int64Array, tile_count: int) -> Iterator[int]:
    """Yield tile indices by dynamic scheduling, since the load is uneven across the image and across the cores."""
    first = _TILES_PER_CLAIM * simd.increment_atomic(counter)
    while first < tile_count:
        for tile in range(first, min(tile_count, first + _TILES_PER_CLAIM)):  # noqa: UP028 - Numba has no `yield from`
            yield tile
        first = _TILES_PER_CLAIM * simd.increment_atomic(counter)


@_parallel_kernel
def blend_tiles(
    tiles: TileBins,
    ellipses: Float32Array,
    features: Float32Array,
    image: Float32Array,
    channels: Channels,
    thread_count: int,
) -> None:
    """Fill the (C, H, W) image."""
    column_count, pair_offsets, pairs, block_masks, slot_offsets = tiles  # a parallel loop cannot capture the tuple
    tile_counter = create_tile_counter()
    for _ in numba.prange(thread_count):
        for tile in claim_tiles(tile_counter, len(pair_offsets) - 1):
            _blend_tile(
                tile,
                TileBins(column_count, pair_offsets, pairs, block_masks, slot_offsets),
                ellipses,
                features,
                image,
                channels,
            )


@_parallel_kernel
def blend_tiles_backward(
    tiles: TileBins,
    ellipses: Float32Array,
    features: Float32Array,
    image: Float32Array,
    d_image: Float32Array,
    slot_gradients: Float32Array,
    channels: Channels,
    thread_count: int,
) -> None:
    """Fill `slot_gradients` with each pair's moments and feature gradients, padded to whole vectors."""
    column_count, pair_offsets, pairs, block_masks, slot_offsets = tiles
    tile_counter = create_tile_counter()
    for _ in numba.prange(thread_count):
        for tile in claim_tiles(tile_counter, len(pair_offsets) - 1):
            bins = TileBins(column_count, pair_offsets, pairs, block_masks, slot_offsets)
            _blend_tile_backward(tile, bins, ellipses, features, image, d_image, slot_gradients, channels)


@_parallel_kernel
def compute_ellipse_gradients(
    slot_offsets: Int64Array, ellipses: Float32Array, slot_gradients: Float32Array
) -> Float32Array:
    """Sum `slot_gradients` per Gaussian, and replace the moments with the gradients of the ellipse's columns."""
    gradients = np.empty((len(ellipses), slot_gradients.shape[1]), np.float32)
    vector_count = slot_gradients.shape[1] // LANE_COUNT
    for i in numba.prange(len(ellipses)):
        for vector in range(vector_count):
            sums = broadcast(0.0)
            for slot in range(slot_offsets[i], slot_offsets[i + 1]):
                sums = sums + load(slot_gradients, slot * vector_count + vector)
            store(gradients, i * vector_count + vector, sums)
        if slot_offsets[i + 1] > slot_offsets[i]:
            x = gradients[i, CENTRE_X]
            y = gradients[i, CENTRE_Y]
            xx = ellipses[i, CONIC_XX]
            xy = ellipses[i, CONIC_XY]
            yy = ellipses[i, CONIC_YY]
            gradients[i, CENTRE_X] = xx * x + xy * y
            gradients[i, CENTRE_Y] = xy * x + yy * y
            gradients[i, OPACITY] = gradients[i, OPACITY] / ellipses[i, OPACITY]
            gradients[i, CONIC_XX] = -0.5 * gradients[i, CONIC_XX]
            gradients[i, CONIC_XY] = -gradients[i, CONIC_XY]
            gradients[i, CONIC_YY] = -0.5 * gradients[i, CONIC_YY]
    return gradients
