"""Tile binning with static shapes. gsplat's own reads the pair count on the host, which a CUDA graph cannot do."""

from typing import NamedTuple

import torch
from torch import Tensor

TILE_SIZE = 16


class TileGrid(NamedTuple):
    """The constants of one image size and capacity. They are tensors so that one compilation serves all sizes."""

    size: Tensor
    """(2,) int32 column count and row count."""
    tile_indices: Tensor
    """(rows * columns,) int32 range."""
    slot_indices: Tensor
    """(capacity,) int32 range. A slot holds one (Gaussian, tile) pair."""


class SortedPairs(NamedTuple):
    """(Gaussian, tile) pairs, sorted by tile and then front to back, in the layout that gsplat's blending reads."""

    tile_offsets: Tensor
    """(rows * columns,) int32 first slot of each tile. Unused slots come first, as the last tile runs to the end."""
    gaussian_indices: Tensor
    """(capacity,) int32."""
    required_capacity: Tensor
    """0 if all pairs fit. Otherwise it is the pair count, and the farthest Gaussians are missing."""


def count_tiles(image_size: tuple[int, int]) -> tuple[int, int]:
    """Return the column count and row count for an image's (width, height)."""
    return -(-image_size[0] // TILE_SIZE), -(-image_size[1] // TILE_SIZE)


def create_tile_grid(image_size: tuple[int, int], capacity: int, device: torch.device) -> TileGrid:
    column_count, row_count = count_tiles(image_size)
    return TileGrid(
        size=torch.tensor([column_count, row_count], dtype=torch.int32, device=device),
        tile_indices=torch.arange(column_count * row_count, dtype=torch.int32, device=device),
        slot_indices=torch.arange(capacity, dtype=torch.int32, device=device),
    )


def sort_pairs(centres_px: Tensor, radii_px: Tensor, depths_m: Tensor, grid: TileGrid) -> SortedPairs:
    """Bin N projected Gaussians, from (N, 2) centres and radii and (N,) depths. A radius of 0 marks a culled one."""
    is_visible = (radii_px > 0).all(1, keepdim=True)
    first_tiles = _clamp_to_grid(((centres_px - radii_px) / TILE_SIZE).floor(), is_visible, grid)
    spans = _clamp_to_grid(((centres_px + radii_px) / TILE_SIZE).ceil(), is_visible, grid) - first_tiles
    depth_order = torch.where(is_visible[:, 0], depths_m, torch.inf).argsort(stable=True)
    pair_counts = (spans[:, 0] * spans[:, 1])[depth_order]
    end_slots = pair_counts.cumsum(0, dtype=torch.int32)
    total_count = end_slots[-1]

    ranks = torch.searchsorted(end_slots, grid.slot_indices, right=True).clamp_max(len(end_slots) - 1)
    owners = depth_order[ranks]
    offsets = grid.slot_indices - (end_slots - pair_counts)[ranks]
    widths = spans[owners, 0].clamp_min(1)
    tiles = (first_tiles[owners, 1] + offsets // widths) * grid.size[0] + first_tiles[owners, 0] + offsets % widths
    tiles = torch.where(grid.slot_indices < total_count, tiles, -1)

    # A stable sort keeps the depth order within a tile. 16-bit keys halve the passes of the radix sort.
    keys, permutation = (tiles.short() if len(grid.tile_indices) < 2**15 else tiles).sort(stable=True)
    return SortedPairs(
        tile_offsets=torch.searchsorted(keys.int(), grid.tile_indices, out_int32=True),
        gaussian_indices=owners.int()[permutation],
        required_capacity=torch.where(total_count > len(grid.slot_indices), total_count, 0),
    )


def _clamp_to_grid(tiles: Tensor, is_visible: Tensor, grid: TileGrid) -> Tensor:
    """gsplat leaves the centre of a culled Gaussian uninitialised, so it may be NaN."""
    return torch.where(is_visible, tiles.clamp_min(0).minimum(grid.size), 0).int()
