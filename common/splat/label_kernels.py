"""Convert a splat's blended feature sums to per-pixel depth, normal, relative error and colour."""

from typing import NamedTuple

import numba
import torch
from torch import Tensor

from splatlabel.common.array_types import Float32Array, UInt8Array
from splatlabel.common.geometry.camera import Pinhole
from splatlabel.common.kernels.elementwise import TensorOrScalar, clamp_max, clamp_min, elementwise, where
from splatlabel.common.kernels.jit import jit, to_int64, to_uint64
from splatlabel.common.kernels.simd import LANE_COUNT, allocate_stack
from splatlabel.common.splat import channels, depth_layers
from splatlabel.common.splat.confidence import estimate_relative_error
from splatlabel.common.splat.surface import MIN_ALPHA, GaussianPlanes, compute_axis_rays, intersect_ray_plane

_CHUNK_SIZE = 512
_MIN_FRONT_FACING_FRACTION = 0.1
# Offsets into the result of `_compute_pixel`.
_DEPTH = 0
_NORMAL = 1
_ERROR = 4
_RGB = 5
_OUTPUT_COUNT = 8


class LabelPixels(NamedTuple):
    depth_m: Tensor
    normals: Tensor
    """Channels last, like `rgb`."""
    relative_error: Tensor
    """A fraction of the depth, without the term for depth edges."""
    rgb: Tensor


def build_blend_features(gaussian_planes: GaussianPlanes, colours: Tensor, uncertainty: Tensor) -> Tensor:
    """Return the (N, 12) features that follow `channels.ALPHA`."""
    return torch.column_stack(
        [colours, gaussian_planes.is_front_facing, uncertainty, depth_layers.compute_depth_moments(gaussian_planes)]
    )


@elementwise
def _compute_pixel(
    sums: tuple[TensorOrScalar, ...], ray: tuple[TensorOrScalar, TensorOrScalar], single_layer_std: float
) -> tuple[TensorOrScalar, ...]:
    """Return a pixel's depth, normal (3), relative error and RGB (3) from its channel `sums`."""
    alpha = sums[channels.ALPHA]
    inverse_alpha = 1 / clamp_min(alpha, 1e-3)
    _, normal_length, is_hit = intersect_ray_plane(sums[: channels.ALPHA], ray)
    # A purely back-facing surface is visible only through a hole in the surface that should occlude it.
    valid = (alpha > MIN_ALPHA) & is_hit & (sums[channels.FRONT_FACING] > _MIN_FRONT_FACING_FRACTION * alpha)
    plane = depth_layers.estimate_dominant_plane(
        sums[: channels.ALPHA], sums[channels.DEPTH_MOMENTS_OFFSET :], inverse_alpha, ray, single_layer_std
    )
    depth_m, dominant_length, _ = intersect_ray_plane(plane, ray)
    normal_scale = valid / dominant_length
    colour_scale = 255 * inverse_alpha
    return (
        where(valid, depth_m, 0 * alpha),
        plane[0] * normal_scale,
        plane[1] * normal_scale,
        plane[2] * normal_scale,
        estimate_relative_error(sums[channels.UNCERTAINTY] * inverse_alpha, normal_length * inverse_alpha, alpha),
        clamp_max(clamp_min(sums[channels.RED] * colour_scale, 0), 255),
        clamp_max(clamp_min(sums[channels.GREEN] * colour_scale, 0), 255),
        clamp_max(clamp_min(sums[channels.BLUE] * colour_scale, 0), 255),
    )


def compute_label_pixels_torch(image: Tensor, pinhole: Pinhole) -> LabelPixels:
    """Return the labels of the (17, H, W) feature sums in `image`, on any device."""
    x, y = compute_axis_rays(pinhole, image.device)
    outputs = _compute_pixel(image.unbind(), (x, y[:, None]), depth_layers.SINGLE_LAYER_RELATIVE_STD)
    return LabelPixels(
        outputs[_DEPTH],
        torch.stack(outputs[_NORMAL:_ERROR], -1),
        outputs[_ERROR],
        torch.stack(outputs[_RGB:], -1).byte(),
    )


def compute_label_pixels_cpu(image: Tensor, pinhole: Pinhole) -> LabelPixels:
    """Return the same as `compute_label_pixels_torch`, in one Numba pass."""
    shape = image.shape[1:]
    rays = compute_axis_rays(pinhole, image.device)
    pixels = LabelPixels(
        torch.empty(shape), torch.empty(*shape, 3), torch.empty(shape), torch.empty(*shape, 3, dtype=torch.uint8)
    )
    _fill_labels(depth_layers.SINGLE_LAYER_RELATIVE_STD, *(tensor.numpy() for tensor in (image, *rays, *pixels)))
    return pixels


@jit(_nrt=False)
def _fill_chunk(
    y: int,
    left: int,
    image: Float32Array,
    ray_x: Float32Array,
    ray_y: float,
    single_layer_std: float,
    results: tuple[Float32Array, Float32Array, Float32Array, UInt8Array],
) -> None:
    """Fill `_CHUNK_SIZE` pixels of row `y`. A stack buffer cannot alias `image`, so the first loop vectorises."""
    outputs = allocate_stack(_OUTPUT_COUNT * _CHUNK_SIZE // LANE_COUNT)
    depth_m, normals, error, rgb = results
    start = to_uint64(left)
    count = min(_CHUNK_SIZE, len(ray_x) - left)
    for i in range(count):
        x = start + to_uint64(i)
        pixel = _compute_pixel(_load_channels(image, y, x), (ray_x[x], ray_y), single_layer_std)
        # The tuple mixes float32 and float64, so it cannot be indexed in a loop.
        outputs[_DEPTH * _CHUNK_SIZE + i] = pixel[_DEPTH]
        _store_triple(outputs, _NORMAL * _CHUNK_SIZE + i, pixel[_NORMAL:_ERROR])
        outputs[_ERROR * _CHUNK_SIZE + i] = pixel[_ERROR]
        _store_triple(outputs, _RGB * _CHUNK_SIZE + i, pixel[_RGB:])
    for i in range(count):
        x = start + to_uint64(i)
        depth_m[y, x] = outputs[_DEPTH * _CHUNK_SIZE + i]
        error[y, x] = outputs[_ERROR * _CHUNK_SIZE + i]
        for k in range(3):
            normals[y, x, k] = outputs[(_NORMAL + k) * _CHUNK_SIZE + i]
            rgb[y, x, k] = outputs[(_RGB + k) * _CHUNK_SIZE + i]


@jit(forceinline=True, _nrt=False)
def _store_triple(outputs: Float32Array, index: int, values: tuple[float, ...]) -> None:
    outputs[index], outputs[index + _CHUNK_SIZE], outputs[index + 2 * _CHUNK_SIZE] = values


@jit(forceinline=True, _nrt=False)
def _load_channels(image: Float32Array, y: int, x: int) -> tuple[float, ...]:
    """Return all channels of a pixel as a tuple, which Numba cannot build in a loop."""
    first = image[0, y, x], image[1, y, x], image[2, y, x], image[3, y, x], image[4, y, x], image[5, y, x]
    second = image[6, y, x], image[7, y, x], image[8, y, x], image[9, y, x], image[10, y, x], image[11, y, x]
    return first + second + (image[12, y, x], image[13, y, x], image[14, y, x], image[15, y, x], image[16, y, x])


@jit(cache=True, nogil=True, parallel=True)
def _fill_labels(
    single_layer_std: float,
    image: Float32Array,
    ray_x: Float32Array,
    ray_y: Float32Array,
    depth_m: Float32Array,
    normals: Float32Array,
    error: Float32Array,
    rgb: UInt8Array,
) -> None:
    for y in numba.prange(len(ray_y)):
        for left in range(0, len(ray_x), _CHUNK_SIZE):
            _fill_chunk(to_int64(y), left, image, ray_x, ray_y[y], single_layer_std, (depth_m, normals, error, rgb))
