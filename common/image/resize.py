"""Resizing that preserves the field of view and never blends depth across an edge. `size` is (width, height)."""

from typing import Any, cast

import cv2
import numpy as np
from numpy.typing import NDArray

from splatlabel.common.array_types import Float32Array, UInt8Array
from splatlabel.common.image.ops import get_image_size, replace_zeros_with_nan


def resize_colour(image: UInt8Array, size: tuple[int, int]) -> UInt8Array:
    is_downsampling = size[0] <= image.shape[1]
    interpolation = cv2.INTER_AREA if is_downsampling else cv2.INTER_CUBIC
    return np.asarray(cv2.resize(image, size, interpolation=interpolation), np.uint8)


def resize_nearest[Image: NDArray[Any]](image: Image, size: tuple[int, int]) -> Image:
    if image.dtype == np.bool_:
        return cast(Image, resize_nearest(image.view(np.uint8), size).view(np.bool_))
    return cast(Image, cv2.resize(image, size, interpolation=cv2.INTER_NEAREST_EXACT))


def resize_depth(depth_m: Float32Array, size: tuple[int, int], *, max_step: float = 0.01) -> Float32Array:
    """Resize bilinearly, but by nearest neighbour next to holes and where the two differ by over `max_step` x depth."""
    nearest_m = resize_nearest(depth_m, size)
    if size == get_image_size(depth_m):
        return nearest_m
    bilinear_m = cv2.resize(replace_zeros_with_nan(depth_m), size, interpolation=cv2.INTER_LINEAR)
    is_smooth = cv2.absdiff(bilinear_m, nearest_m) <= max_step * nearest_m
    return np.asarray(cv2.copyTo(bilinear_m, is_smooth.view(np.uint8), nearest_m), np.float32)
