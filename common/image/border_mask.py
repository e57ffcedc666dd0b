"""The black border of some wide images, which contains no scene content and gets no labels."""

from typing import Any, cast

import cv2
import numpy as np
from numpy.typing import NDArray
from scipy.ndimage import distance_transform_edt

from splatlabel.common.array_types import BoolArray, UInt8Array
from splatlabel.common.image.ops import get_image_size


class BorderMask:
    def __init__(self, valid_mask: BoolArray | None = None) -> None:
        """`valid_mask` is (H, W) and false on the border. None means no border: images pass through unchanged."""
        self._valid_mask = valid_mask
        self._valid_masks_by_size: dict[tuple[int, int], BoolArray] = {}
        self._nearest_valid_indices: NDArray[Any] | None = None

    def get_valid_mask(self, size: tuple[int, int]) -> BoolArray | None:
        """Return the pixels at `size` (width, height) that do not overlap the border, or None if there is none."""
        if self._valid_mask is not None and size not in self._valid_masks_by_size:
            valid_fraction = cv2.resize(self._valid_mask.astype(np.float32), size, interpolation=cv2.INTER_AREA)
            self._valid_masks_by_size[size] = valid_fraction > 0.999
        return self._valid_masks_by_size.get(size)

    def zero_border[Image: NDArray[Any]](self, image: Image) -> Image:
        """Return an (H, W) or (H, W, C) `image` of any resolution with 0 on the border."""
        valid_mask = self.get_valid_mask(get_image_size(image))
        return image if valid_mask is None else cast(Image, (image.T * valid_mask.T).T)

    def fill_border(self, rgb: UInt8Array) -> UInt8Array:
        """Return `rgb` with the border set to the nearest valid pixel, so that filters see no false edge there."""
        if self._valid_mask is None:
            return rgb
        if self._nearest_valid_indices is None:
            self._nearest_valid_indices = distance_transform_edt(
                ~self._valid_mask, return_distances=False, return_indices=True
            )
        rows, columns = self._nearest_valid_indices.astype(np.float32)
        return np.asarray(cv2.remap(rgb, columns, rows, cv2.INTER_NEAREST), np.uint8)
