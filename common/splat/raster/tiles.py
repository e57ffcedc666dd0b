"""Tile binning: the Gaussians that overlap each image tile, sorted front to back."""

from typing import NamedTuple

import numba
import numpy as np

from splatlabel.common.array_types import Float32Array, Int64Array
from splatlabel.common.kernels.jit import jit
from splatlabel.common.splat.raster.projection import BOTTOM, LEFT, RIGHT, TOP, BoundingBoxes

TILE_SIZE = 32
PAIR_GAUSSIAN, PAIR_SLOT = range(2)
"""The columns of `TileBins.pairs`."""
_KEY_INDEX_MASK = 0xFFFFFFFF
_FIRST_BLOCK_COLUMN_MASK = 0x0101010101010101  # a tile has 8x8 blocks, in row-major order


class TileBins(NamedTuple):
    column_count: int
    pair_offsets: Int64Array
    """The offset of each tile's first row in `pairs`."""
    pairs: BoundingBoxes
    """(P, 2) the Gaussian's index and the gradient slot of each (Gaussian, tile) pair."""
    block_masks: Int64Array
    """Per pair, a bit mask of the 4x4 blocks in the bounding box. Blending clears those with no contribution."""
    slot_offsets: Int64Array
    """The first of each Gaussian's consecutive gradient slots."""


def bin_tiles(boxes: BoundingBoxes, depths: Float32Array, width: int, height: int) -> TileBins:
    """Bin the (N, 4) pixel `boxes` into tiles, in the order of the (N,) `depths`."""
    keys, slot_offsets = _compute_keys_and_slots(boxes, depths)
    keys.sort()
    column_count = -(-width // TILE_SIZE)
    row_count = -(-height // TILE_SIZE)
    pair_offsets = np.empty(column_count * row_count + 1, np.int64)
    pairs = np.empty((slot_offsets[-1], 2), np.int32)
    tiles = TileBins(column_count, pair_offsets, pairs, np.empty(len(pairs), np.int64), slot_offsets)
    _fill_bins(*tiles, boxes, keys, np.zeros((numba.get_num_threads(), column_count * row_count), np.int64))
    return tiles


@jit(cache=True, nogil=True)
def _compute_keys_and_slots(boxes: BoundingBoxes, depths: Float32Array) -> tuple[Int64Array, Int64Array]:
    """Return the sort keys of the visible Gaussians, and `TileBins.slot_offsets`.

    Positive floats order as their bits do, and the index in a key's low half breaks ties as gsplat does.
    """
    keys = np.empty(len(boxes), np.int64)
    slot_offsets = np.empty(len(boxes) + 1, np.int64)
    key_count = 0
    slot_offsets[0] = 0
    for i in range(len(boxes)):
        column_count = boxes[i, RIGHT] // TILE_SIZE - boxes[i, LEFT] // TILE_SIZE + 1
        row_count = boxes[i, BOTTOM] // TILE_SIZE - boxes[i, TOP] // TILE_SIZE + 1
        keys[key_count] = np.int64(np.float32(depths[i]).view(np.int32)) << 32 | i
        slot_offsets[i + 1] = slot_offsets[i] + column_count * row_count
        key_count += column_count > 0
    return keys[:key_count], slot_offsets


@jit(inline="always")
def _compute_block_range(first: int, last: int, origin: int) -> tuple[int, int]:
    """Return the first and last block along one axis, of the tile at `origin`, that the pixel range overlaps."""
    return max(0, first - origin) >> 2, min(TILE_SIZE - 1, last - origin) >> 2


@jit(cache=True, nogil=True, parallel=True)
def _fill_bins(
    column_count: int,
    pair_offsets: Int64Array,
    pairs: BoundingBoxes,
    block_masks: Int64Array,
    slot_offsets: Int64Array,
    boxes: BoundingBoxes,
    keys: Int64Array,
    cursors: Int64Array,
) -> None:
    """Run a parallel counting sort. Each thread takes a contiguous range of `keys`, and one row of `cursors`."""
    thread_count = len(cursors)
    for thread in numba.prange(thread_count):
        for key in keys[len(keys) * thread // thread_count : len(keys) * (thread + 1) // thread_count]:
            i = key & _KEY_INDEX_MASK
            for row in range(boxes[i, TOP] // TILE_SIZE, boxes[i, BOTTOM] // TILE_SIZE + 1):
                for column in range(boxes[i, LEFT] // TILE_SIZE, boxes[i, RIGHT] // TILE_SIZE + 1):
                    cursors[thread, row * column_count + column] += 1
    pair_offsets[0] = offset = 0
    for tile in range(len(pair_offsets) - 1):
        for owner in range(thread_count):
            pair_count = cursors[owner, tile]
            cursors[owner, tile] = offset
            offset += pair_count
        pair_offsets[tile + 1] = offset
    for thread in numba.prange(thread_count):
        for key in keys[len(keys) * thread // thread_count : len(keys) * (thread + 1) // thread_count]:
            i = key & _KEY_INDEX_MASK
            left = boxes[i, LEFT]
            right = boxes[i, RIGHT]
            top = boxes[i, TOP]
            bottom = boxes[i, BOTTOM]
            slot = slot_offsets[i]
            for row in range(top // TILE_SIZE, bottom // TILE_SIZE + 1):
                first, last = _compute_block_range(top, bottom, row * TILE_SIZE)
                row_mask = _FIRST_BLOCK_COLUMN_MASK >> 8 * (7 - last + first) << 8 * first
                for column in range(left // TILE_SIZE, right // TILE_SIZE + 1):
                    first, last = _compute_block_range(left, right, column * TILE_SIZE)
                    pair = cursors[thread, row * column_count + column]
                    pairs[pair, PAIR_GAUSSIAN] = i
                    pairs[pair, PAIR_SLOT] = slot
                    block_masks[pair] = row_mask * ((2 << last) - (1 << first))
                    cursors[thread, row * column_count + column] = pair + 1
                    slot = slot + 1
