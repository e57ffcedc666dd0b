"""The model of the LiDAR's systematic error, and the local planes that give its angle of incidence."""

from dataclasses import dataclass

import cv2
import numpy as np

from splatlabel.common.array_types import BoolArray, Float32Array
from splatlabel.common.geometry.camera import Pinhole
from splatlabel.common.geometry.sensor_model import create_coordinate_grid, pack_intrinsics
from splatlabel.common.image.ops import compute_inverse_depth, get_image_size
from splatlabel.common.image.resize import resize_nearest
from splatlabel.common.pipeline.calibration import DepthCorrection

PLANE_GRID_SIZE = 64
"""Long side of the grid of local planes. A cell is 4 x 4 pixels of Apple's LiDAR."""
_MIN_DEPTH_M = np.float32(0.1)  # the range terms are not extrapolated beyond the sensor's range
_MAX_DEPTH_M = np.float32(5)
_MIN_CELL_COVERAGE = 0.5
_MAX_RELATIVE_CURVATURE = 0.015  # second difference of the inverse depth, on a planar cell
_MEAN_SQUARED_COORDINATE = 1 / 12
_DEFAULT_INCIDENCE_COSINE = 0.7
_MAX_SOURCE_SIZE = 256


@dataclass(frozen=True, kw_only=True, eq=False)
class LocalPlanes:
    """A tangent plane for each cell of a coarse grid over a depth image."""

    coefficients: Float32Array
    """(h, w, 3): inverse depth = coefficients . (u, v, 1), for image coordinates u and v. 0 where there is no depth."""
    is_planar: BoolArray
    """(h, w): the cell's neighbourhood has no hole, crease or occlusion boundary."""


def fit_local_planes(depth_m: Float32Array, grid_size: tuple[int, int]) -> LocalPlanes:
    """Fit planes to `depth_m`, which is 0 in holes, on a grid of `grid_size` (width, height)."""
    coverage = cv2.resize((depth_m > 0).astype(np.float32), grid_size, interpolation=cv2.INTER_AREA)
    inverse_depth = cv2.resize(compute_inverse_depth(depth_m), grid_size, interpolation=cv2.INTER_AREA)
    inverse_depth = inverse_depth / np.where(coverage > _MIN_CELL_COVERAGE, coverage, np.float32("nan"))
    padded = np.pad(inverse_depth, 1, "reflect", reflect_type="odd")
    slope_u, slope_v, curvature_u, curvature_v = (
        cv2.Sobel(padded, cv2.CV_32F, order_u, order_v, ksize=3, scale=scale)[1:-1, 1:-1]
        for order_u, order_v, scale in ((1, 0, grid_size[0] / 8), (0, 1, grid_size[1] / 8), (2, 0, 0.25), (0, 2, 0.25))
    )
    is_planar = np.maximum(abs(curvature_u), abs(curvature_v)) < _MAX_RELATIVE_CURVATURE * inverse_depth
    u, v = create_coordinate_grid(grid_size)
    coefficients = np.dstack([slope_u, slope_v, inverse_depth - slope_u * u - slope_v * v])
    return LocalPlanes(coefficients=np.nan_to_num(coefficients, nan=0).astype(np.float32), is_planar=is_planar)


def compute_plane_normals(coefficients: Float32Array, intrinsics: Float32Array) -> Float32Array:
    """Return the unit normals, away from the camera, of (B, 3, N) plane `coefficients`. See `pack_intrinsics`."""
    focal_lengths, centres, _ = intrinsics.swapaxes(0, 1)[..., None]
    slopes = coefficients[:, :2]
    normals = np.concatenate([slopes * focal_lengths, coefficients[:, 2:] + centres.swapaxes(1, 2) @ slopes], 1)
    return normalise_vectors(normals)


def normalise_vectors(vectors: Float32Array) -> Float32Array:
    """Return (B, 3, N) `vectors` with unit length. A zero vector stays zero."""
    return np.asarray(vectors / np.sqrt(np.square(vectors).sum(1, keepdims=True) + np.float32(1e-20)), np.float32)


def compute_correction_basis(coordinates: Float32Array, depth_m: Float32Array, cosines: Float32Array) -> Float32Array:
    """Return the (B, 8, N) terms that the fields of `DepthCorrection` multiply.

    `coordinates` are (B, 2, N) image coordinates. Raw `depth_m` and the `cosines` of incidence are (B, N).
    """
    terms = [np.ones_like(depth_m), *_compute_range_terms(depth_m), 1 - cosines]
    return np.concatenate([np.stack(terms, 1), coordinates, np.square(coordinates) - _MEAN_SQUARED_COORDINATE], 1)


def _compute_range_terms(depth_m: Float32Array) -> tuple[Float32Array, Float32Array]:
    return np.reciprocal(np.maximum(depth_m, _MIN_DEPTH_M)), np.minimum(depth_m, _MAX_DEPTH_M)


def compute_depth_gains(correction: DepthCorrection, basis: Float32Array) -> Float32Array:
    """Return corrected depth / raw depth, (B, N), from the output of `compute_correction_basis`."""
    return 1 + np.array(list(correction.model_dump().values()), np.float32) @ basis


def correct_depth_image(correction: DepthCorrection, depth_m: Float32Array, pinhole: Pinhole) -> Float32Array:
    """Return the corrected `depth_m`, of any size, in the depth sensor's own geometry. Holes stay 0."""
    grid_size = pinhole.scale_to_long_side(PLANE_GRID_SIZE).size
    source_size = pinhole.scale_to_long_side(_MAX_SOURCE_SIZE).size
    planes = fit_local_planes(
        resize_nearest(depth_m, source_size) if depth_m.size > np.prod(source_size) else depth_m, grid_size
    )
    coordinates = create_coordinate_grid(grid_size).reshape(1, 2, -1)
    cosines = _compute_smooth_cosines(planes, coordinates, pack_intrinsics([pinhole])).reshape(1, -1)
    # The range terms change across an edge, so only the others are evaluated on the grid.
    smooth_correction = correction.model_copy(update={"offset_m": 0.0, "range_per_m": 0.0})
    gains = compute_depth_gains(smooth_correction, compute_correction_basis(coordinates, cosines, cosines))
    inverse_range, clamped_range_m = _compute_range_terms(depth_m)
    range_gains = cv2.addWeighted(inverse_range, correction.offset_m, clamped_range_m, correction.range_per_m, 0)
    smooth_gains = cv2.resize(gains.reshape(grid_size[::-1]), get_image_size(depth_m))
    return np.asarray(depth_m * (smooth_gains + range_gains), np.float32)


def compute_incidence_cosines(
    normals: Float32Array, coordinates: Float32Array, intrinsics: Float32Array
) -> Float32Array:
    """Return the (B, N) cosines between (B, 3, N) `normals` and the rays through (B, 2, N) image `coordinates`."""
    focal_lengths, centres, _ = intrinsics.swapaxes(0, 1)[..., None]
    rays = (coordinates - centres) / focal_lengths
    return np.asarray(((normals[:, :2] * rays).sum(1) + normals[:, 2]) / np.sqrt(1 + np.square(rays).sum(1)))


def _compute_smooth_cosines(planes: LocalPlanes, coordinates: Float32Array, intrinsics: Float32Array) -> Float32Array:
    """Return the (h, w) cosines of incidence. An edge has no normal, so it takes those of the planar cells near it."""
    normals = compute_plane_normals(planes.coefficients.reshape(-1, 3).T[None], intrinsics)
    cosines = compute_incidence_cosines(normals, coordinates, intrinsics).reshape(planes.is_planar.shape)
    weights = planes.is_planar.astype(np.float32)
    weighted_sums, weight_sums = (cv2.GaussianBlur(image, (7, 7), 1) for image in (cosines * weights, weights))
    default_weight = 1e-3
    return np.asarray((weighted_sums + default_weight * _DEFAULT_INCIDENCE_COSINE) / (weight_sums + default_weight))
