"""gsplat's projection and blending around our own binning: a rasteriser that a CUDA graph can capture."""

import gsplat
import torch
from torch import Tensor

from splatlabel.common.kernels.compilation import compile_function
from splatlabel.common.splat.raster.binning import TILE_SIZE, count_tiles, create_tile_grid, sort_pairs

_sort_pairs = compile_function(sort_pairs, dynamic=True)


class StaticRasteriser:
    """Rasterises images of one size with at most `capacity` (Gaussian, tile) pairs, without host synchronisation."""

    def __init__(self, image_size: tuple[int, int], capacity: int, device: torch.device) -> None:
        self._image_size = image_size
        self._grid = create_tile_grid(image_size, capacity, device)
        self._identity_pose = torch.eye(4, device=device)[None]

    def __call__(self, gaussians: tuple[Tensor, ...], intrinsic_matrix: Tensor) -> tuple[Tensor, Tensor]:
        """Return the (H, W, C) feature sums and `SortedPairs.required_capacity`.

        Args:
            gaussians: The five tensors that `rasterise` takes. A Gaussian with an opacity of 0 is culled.
            intrinsic_matrix: (3, 3), with pixel centres at +0.5.
        """
        means, quaternions, scales, opacities, features = gaussians
        radii_px, centres_px, depths_m, conics, _ = gsplat.fully_fused_projection(
            means,
            None,
            quaternions,
            scales,
            self._identity_pose,
            intrinsic_matrix[None],
            *self._image_size,
            opacities=opacities,
        )
        with torch.no_grad():
            pairs = _sort_pairs(centres_px[0].detach(), radii_px[0].detach(), depths_m[0].detach(), self._grid)
        column_count, row_count = count_tiles(self._image_size)
        image, _ = gsplat.rasterize_to_pixels(
            centres_px,
            conics,
            features[None],
            opacities[None],
            *self._image_size,
            TILE_SIZE,
            pairs.tile_offsets.view(1, row_count, column_count),
            pairs.gaussian_indices,
        )
        return image.squeeze(0), pairs.required_capacity
