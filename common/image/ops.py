"""Per-pixel operations, masks and morphology. In depth images, 0 marks a hole."""

from typing import Any, cast

import cv2
import numpy as np
from numpy.typing import NDArray

from splatlabel.common.array_types import BoolArray, Float32Array, UInt8Array


def get_image_size(image: NDArray[Any]) -> tuple[int, int]:
    """Return (width, height)."""
    return image.shape[1], image.shape[0]


def replace_zeros_with_nan(depth_m: Float32Array) -> Float32Array:
    """Return `depth_m` with NaN instead of 0, so that holes propagate through arithmetic."""
    with np.errstate(invalid="ignore"):
        return np.float32(0) / depth_m + depth_m


def apply_mask[Image: NDArray[Any]](image: Image, mask: BoolArray) -> Image:
    """Return `image` with 0 in every channel where the (H, W) `mask` is false."""
    return cast(Image, cv2.copyTo(image, mask.view(np.uint8)))


def compute_pixel_dot(first: Float32Array, second: Float32Array) -> Float32Array:
    """Return the (H, W) dot product of two (H, W, 3) vector images."""
    return np.asarray(cv2.transform(first * second, np.ones((1, 3))), np.float32)


def to_channels_first[Image: NDArray[Any]](image: Image) -> Image:
    """Return an (H, W, 3) `image` as contiguous (3, H, W); an (H, W) image keeps its shape.

    OpenCV splits three channels several times faster than NumPy or torch.
    """
    if image.ndim == 2:
        return cast(Image, np.ascontiguousarray(image))
    planes = np.empty((3, *image.shape[:2]), image.dtype)
    cv2.split(image, list(planes))
    return cast(Image, planes)


def convert_to_guide_colours(rgb: UInt8Array) -> UInt8Array:
    """Return CIELAB with the lightness halved, because it varies more within a surface than chroma does."""
    return np.asarray(cv2.transform(cv2.cvtColor(rgb, cv2.COLOR_RGB2Lab), np.diag([0.5, 1.0, 1.0])), np.uint8)


def compute_inverse_depth(depth_m: Float32Array) -> Float32Array:
    """Return 1 / `depth_m`, which is affine in pixel coordinates on a plane, with 0 in holes."""
    with np.errstate(divide="ignore"):
        return apply_mask(np.reciprocal(depth_m), depth_m > 0)


def compute_relative_laplacian(depth_m: Float32Array) -> Float32Array:
    """Return |3x3 mean of inverse depth / inverse depth - 1|: 0 on a plane, and part of the step at a depth edge."""
    mean_inverse_depth = cv2.blur(compute_inverse_depth(depth_m), (3, 3), borderType=cv2.BORDER_REPLICATE)
    return apply_mask(np.asarray(abs(mean_inverse_depth * depth_m - 1), np.float32), depth_m > 0)


def dilate_image[Image: NDArray[Any]](image: Image, radius: int) -> Image:
    """Return the maximum within `radius` pixels."""
    return cast(Image, cv2.dilate(image, np.ones((2 * radius + 1,) * 2, np.uint8)))


def erode_image[Image: NDArray[Any]](image: Image, radius: int) -> Image:
    """Return the minimum within `radius` pixels."""
    return cast(Image, cv2.erode(image, np.ones((2 * radius + 1,) * 2, np.uint8)))


def dilate_mask(mask: BoolArray, radius: int) -> BoolArray:
    return dilate_image(mask.view(np.uint8), radius) > 0


def erode_mask(mask: BoolArray, radius: int) -> BoolArray:
    return ~dilate_mask(~mask, radius)


def open_mask(mask: BoolArray, radius: int) -> BoolArray:
    """Return `mask` without the parts that are narrower than 2 * `radius` + 1 pixels."""
    return dilate_mask(erode_mask(mask, radius), radius)


def fill_holes(depth_m: Float32Array) -> Float32Array:
    """Return `depth_m` with each hole filled from its nearest valid pixel, if there is one."""
    is_hole = depth_m == 0
    if is_hole.all() or not is_hole.any():
        return depth_m
    _, labels = cv2.distanceTransformWithLabels(is_hole.view(np.uint8), cv2.DIST_L2, 3, labelType=cv2.DIST_LABEL_PIXEL)
    return np.asarray(depth_m[~is_hole][np.asarray(labels, np.int32) - 1])


def compute_local_depth_range(depth_m: Float32Array, radius: int) -> tuple[Float32Array, Float32Array]:
    """Return the minimum and maximum valid depth within `radius` pixels; infinity and 0 where there is none."""
    window = np.ones((2 * radius + 1,) * 2, np.uint8)
    min_depth_m = cv2.erode(
        np.fmin(replace_zeros_with_nan(depth_m), np.float32("inf")), window, borderType=cv2.BORDER_REPLICATE
    )
    return np.asarray(min_depth_m, np.float32), np.asarray(cv2.dilate(depth_m, window), np.float32)


def sample_nearest(image: Float32Array, columns: Float32Array, rows: Float32Array) -> Float32Array:
    """Return the nearest pixel of an (H, W) `image` at each coordinate, or 0 outside the image."""
    x, y = np.rint(columns).astype(np.int64), np.rint(rows).astype(np.int64)
    is_inside = (x >= 0) & (x < image.shape[1]) & (y >= 0) & (y < image.shape[0])
    return np.where(is_inside, image.take((y * image.shape[1] + x) * is_inside), np.float32(0))


def compute_normals_from_depth(depth_m: Float32Array, rays: Float32Array) -> Float32Array:
    """Return (H, W, 3) unit normals in the frame of `rays`, pointing away from the camera; 0 next to holes."""
    depth_or_nan_m = replace_zeros_with_nan(depth_m)
    (dx_dv, dx_du), (dy_dv, dy_du), (dz_dv, dz_du) = (
        _compute_central_differences(depth_or_nan_m * component) for component in to_channels_first(rays)
    )
    # The cross product of the tangents along the columns (u) and the rows (v).
    x = dy_du * dz_dv - dz_du * dy_dv
    y = dz_du * dx_dv - dx_du * dz_dv
    z = dx_du * dy_dv - dy_du * dx_dv
    lengths = np.sqrt(x * x + y * y + z * z)
    with np.errstate(invalid="ignore", divide="ignore"):
        return apply_mask(np.asarray(cv2.merge([x / lengths, y / lengths, z / lengths]), np.float32), lengths > 0)


def _compute_central_differences(image: Float32Array) -> tuple[Float32Array, Float32Array]:
    """Return the vertical and horizontal central differences, with the border replicated."""
    padded = np.asarray(cv2.copyMakeBorder(image, 1, 1, 1, 1, cv2.BORDER_REPLICATE), np.float32)
    return padded[2:, 1:-1] - padded[:-2, 1:-1], padded[1:-1, 2:] - padded[1:-1, :-2]
