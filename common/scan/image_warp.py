"""Smooth warps between two images of one frame, stored on a coarse grid and applied at any resolution."""

from dataclasses import dataclass
from typing import Any, cast

import cv2
import numpy as np
from numpy.typing import NDArray

from splatlabel.common.array_types import BoolArray, Float32Array
from splatlabel.common.geometry.sensor_model import SensorModel, create_coordinate_grid
from splatlabel.common.image.ops import get_image_size, replace_zeros_with_nan

_NEGLIGIBLE_DISPLACEMENT = 1e-4  # of the image size: a tenth of a pixel at 1000 pixels
_NEGLIGIBLE_DEPTH_CHANGE = 1e-4  # a fraction of the depth
_MAX_RELATIVE_BLEND = 0.01

type _PixelMap = tuple[Float32Array, Float32Array]


@dataclass(frozen=True, kw_only=True, eq=False)
class ImageWarp:
    """A backward warp, on a grid over the target image."""

    displacements: Float32Array
    """(2, h, w): from each target position to its source position, as fractions of the image size."""
    depth_transform: Float32Array
    """(2, h, w): target depth = source depth x the first channel + the second."""

    @staticmethod
    def between_sensors(source: SensorModel, target: SensorModel, depth_m: Float32Array) -> "ImageWarp | None":
        """Return the warp of a scene at the smooth `depth_m`, which sets the grid, or None if it is negligible."""
        coordinates = create_coordinate_grid(get_image_size(depth_m)).reshape(1, 2, -1)
        target_z_m = depth_m.reshape(1, -1)
        source_coordinates, source_z_m = source.project(target.unproject(coordinates, target_z_m))
        displacements = source_coordinates - coordinates
        is_still = abs(displacements).max() < _NEGLIGIBLE_DISPLACEMENT
        if is_still and abs(source_z_m / target_z_m - 1).max() < _NEGLIGIBLE_DEPTH_CHANGE:
            return None
        # Along a ray, one depth is affine in the other, so a second point makes the transform valid across edges.
        _, far_source_z_m = source.project(target.unproject(coordinates, 2 * target_z_m))
        gains = target_z_m / np.maximum(far_source_z_m - source_z_m, np.float32(1e-6))
        return ImageWarp(
            displacements=displacements.reshape(2, *depth_m.shape),
            depth_transform=np.r_[gains, target_z_m - gains * source_z_m].reshape(2, *depth_m.shape),
        )

    def compute_map(self, size: tuple[int, int]) -> _PixelMap:
        """Return each pixel's source column and row, for images of `size` (width, height)."""
        width, height = size
        columns = np.asarray(cv2.resize(self.displacements[0] * width, size), np.float32)
        rows = np.asarray(cv2.resize(self.displacements[1] * height, size), np.float32)
        columns += np.arange(width, dtype=np.float32)
        rows += np.arange(height, dtype=np.float32)[:, None]
        return columns, rows

    def warp_nearest[Image: NDArray[Any]](self, image: Image) -> Image:
        if image.dtype == np.bool_:
            return cast(Image, self.warp_nearest(image.view(np.uint8)).view(np.bool_))
        return _remap(image, self.compute_map(get_image_size(image)), cv2.INTER_NEAREST)

    def warp_colour[Image: NDArray[Any]](self, image: Image) -> Image:
        return _remap(image, self.compute_map(get_image_size(image)), cv2.INTER_LINEAR)

    def warp_depth(self, depth_m: Float32Array) -> Float32Array:
        """Resample bilinearly, but by nearest neighbour next to holes and edges, and transform the depth values."""
        size = get_image_size(depth_m)
        pixel_map = self.compute_map(size)
        nearest_m = _remap(depth_m, pixel_map, cv2.INTER_NEAREST)
        bilinear_m = _remap(replace_zeros_with_nan(depth_m), pixel_map, cv2.INTER_LINEAR)
        is_smooth = cv2.absdiff(bilinear_m, nearest_m) <= _MAX_RELATIVE_BLEND * nearest_m
        warped_m = cv2.copyTo(bilinear_m, is_smooth.view(np.uint8), nearest_m)
        gains, offsets_m = (cv2.resize(channel, size) for channel in self.depth_transform)
        return np.asarray(np.maximum(warped_m * gains + offsets_m, 0) * (warped_m > 0), np.float32)

    def compute_distances(self, other: "ImageWarp | None") -> Float32Array:
        """Return the (h, w) distances between the sources of two warps on the same grid. None is the identity."""
        return np.asarray(np.hypot(*(self.displacements - (other.displacements if other else 0))), np.float32)

    def compute_extrapolated_mask(self, size: tuple[int, int], margin: float) -> BoolArray:
        """Return the pixels whose source lies outside its image by more than `margin` x the image size."""
        columns, rows = self.compute_map(size)
        return np.asarray(
            np.maximum(abs((columns + 0.5) / size[0] - 0.5), abs((rows + 0.5) / size[1] - 0.5)) > 0.5 + margin
        )


def _remap[Image: NDArray[Any]](image: Image, pixel_map: _PixelMap, interpolation: int) -> Image:
    """The border is replicated, so that a warp makes no holes."""
    return cast(Image, cv2.remap(image, *pixel_map, interpolation, borderMode=cv2.BORDER_REPLICATE))
