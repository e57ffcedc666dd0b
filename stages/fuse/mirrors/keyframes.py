"""Low-resolution RGB-D keyframes, and what they measured at given world points (projective data association)."""

from collections.abc import Sequence
from typing import Any, NamedTuple, cast

import cv2
import numpy as np
from numpy.typing import NDArray
from scipy.ndimage import distance_transform_edt

from splatlabel.common.array_types import BoolArray, Float32Array, Float64Array, Int64Array
from splatlabel.common.concurrency import parallel_map
from splatlabel.common.geometry.camera import transform_vectors
from splatlabel.common.image.ops import (
    compute_inverse_depth,
    compute_local_depth_range,
    compute_normals_from_depth,
    dilate_mask,
)
from splatlabel.common.image.resize import resize_colour, resize_nearest
from splatlabel.common.kernels.jit import jit
from splatlabel.common.scan.frames import Frame
from splatlabel.common.scan.views import Views

_MAX_KEYFRAMES = 200
_IMAGE_SIZE = 128
_MAX_RELATIVE_CURVATURE = 0.015  # of the inverse depth, within 3x3 pixels of a smooth surface
_MIN_STEP_RATIO = 1.25  # between the two sides of a depth discontinuity
EDGE_RADIUS = 2
_DRIFT_TOLERANCE = 0.02  # as a fraction of the scan's median depth
_RANGE_TOLERANCE = 0.012  # as a fraction of a point's depth
_COLOUR_OFFSET = 16.0  # bounds the noise of the logarithm of dark pixels
_MAX_GRAZING_RATIO = 4.0  # of a point's depth error to its tolerated point-to-plane distance


class Keyframes(NamedTuple):
    """F frames of H x W pixels. A pixel index refers to the flattened (F, H, W) array."""

    distance_m: float
    """The scan's median depth."""
    world_up: Float64Array
    projections: Float32Array
    """(F, 3, 4): from the world frame to pixel coordinates times z-depth."""
    positions_m: Float32Array
    """(F, 3) camera centres, in temporal order."""
    depth_m: Float32Array
    """(F, H, W), of any confidence."""
    free_depth_m: Float32Array
    """(F, H, W): the depth up to which a pixel and its neighbours measured free space."""
    is_edge: BoolArray
    """(F * H * W,): the pixel is close to a depth discontinuity."""
    smooth_offsets: NDArray[np.int16]
    """(F * H * W,): the index of the nearest smooth pixel, relative to the pixel's own."""
    is_smooth: BoolArray
    """(F * H * W,): the pixel is away from depth edges and holes, so its point and normal are valid."""
    is_measured: BoolArray
    """(F * H * W,): the pixel is smooth, and its confidence is not low."""
    points_m: Float32Array
    """(F * H * W, 3) in the world frame."""
    normals: Float32Array
    """(F * H * W, 3) in the world frame, towards the camera."""
    log_colours: Float32Array
    """(F * H * W, 3). A change of exposure adds a constant."""

    def get_frame_indices(self, pixel_indices: Int64Array) -> Int64Array:
        return np.asarray(pixel_indices // self.depth_m[0].size)

    def compute_tolerances_m(self, pixel_indices: Int64Array) -> Float32Array:
        """Return the tolerated error of the pixels' points, from drift and from the LiDAR."""
        depth_m = self.depth_m.ravel()[pixel_indices]
        return np.asarray(_DRIFT_TOLERANCE * self.distance_m + _RANGE_TOLERANCE * depth_m, np.float32)

    def get_camera_positions(self, pixel_indices: Int64Array) -> Float32Array:
        return self.positions_m[self.get_frame_indices(pixel_indices)]


class Observations(NamedTuple):
    """What the keyframes measured at N points."""

    is_surface: BoolArray
    """(F, N): the keyframe measured a surface at the point."""
    surface_counts: Int64Array
    free_counts: Int64Array
    log_colours: Float32Array
    """(N, 3): the mean over the keyframes that measured a surface."""


def load_keyframes(views: Views, frames: Sequence[Frame], distance_m: float) -> Keyframes:
    """Return a bounded subset of `frames` that covers their poses."""
    frames = _select_diverse_frames(frames, distance_m)
    size = frames[0].camera.pinhole.scale_to_long_side(_IMAGE_SIZE).size
    rows = list(parallel_map(lambda frame: _load_keyframe(views, frame, size), frames))
    return Keyframes(
        distance_m, views.world_up, **{name: np.concatenate([row[name] for row in rows]) for name in rows[0]}
    )


def _select_diverse_frames(frames: Sequence[Frame], distance_m: float) -> list[Frame]:
    """Return `frames` after farthest-point sampling of their positions and viewing directions."""
    poses = np.array([frame.camera.world_from_camera for frame in frames])
    features_m = np.c_[poses[:, :3, 3], distance_m * poses[:, :3, 2]]
    distances_m = np.full(len(frames), np.inf)
    indices = set()
    for _ in range(min(len(frames), _MAX_KEYFRAMES)):
        index = int(distances_m.argmax())
        indices.add(index)
        distances_m = np.minimum(distances_m, np.linalg.norm(features_m - features_m[index], axis=1))
    return [frames[index] for index in sorted(indices)]


def _load_keyframe(views: Views, frame: Frame, size: tuple[int, int]) -> dict[str, NDArray[Any]]:
    """Return the per-frame fields of `Keyframes`."""
    camera = frame.camera.scale_to_size(*size)
    lidar = views.read_lidar(frame)
    depth_m = resize_nearest(lidar.depth_m, size)
    measured_mask = resize_nearest(lidar.measured_mask, size)
    inverse_depth = compute_inverse_depth(depth_m)
    blurred = np.asarray(cv2.blur(inverse_depth, (3, 3)), np.float32)
    is_smooth = ~dilate_mask(abs(blurred - inverse_depth) >= _MAX_RELATIVE_CURVATURE * inverse_depth, 1)
    normals = compute_normals_from_depth(compute_inverse_depth(blurred), camera.pinhole.compute_rays())
    # Area interpolation is several times faster by an integer factor.
    rgb = resize_colour(resize_nearest(views.read_rgb(frame), (4 * size[0], 4 * size[1])), size)
    min_depth_m, _ = compute_local_depth_range(depth_m, 1)
    edge_min_depth_m, edge_max_depth_m = compute_local_depth_range(depth_m, EDGE_RADIUS)
    return {
        "projections": (camera.pinhole.to_matrix() @ camera.camera_from_world[:3]).astype(np.float32)[None],
        "positions_m": camera.position.astype(np.float32)[None],
        "depth_m": depth_m[None],
        "free_depth_m": np.where(measured_mask & is_smooth, min_depth_m, np.float32(0))[None],
        "is_edge": (edge_max_depth_m / _MIN_STEP_RATIO > edge_min_depth_m).ravel(),
        "smooth_offsets": _find_nearest_offsets(is_smooth),
        "is_smooth": is_smooth.ravel(),
        "is_measured": (is_smooth & measured_mask).ravel(),
        "points_m": camera.unproject_depth(depth_m).reshape(-1, 3),
        "normals": transform_vectors(normals, -camera.world_from_camera[:3, :3]).reshape(-1, 3),
        "log_colours": np.log(rgb + np.float32(_COLOUR_OFFSET)).reshape(-1, 3),
    }


def find_nearest_pixels(mask: BoolArray) -> Int64Array:
    """Return the row and column, (2, H, W), of the pixel of `mask` that is nearest to each pixel."""
    return np.asarray(distance_transform_edt(~mask, return_distances=False, return_indices=True), np.int64)


def _find_nearest_offsets(mask: BoolArray) -> NDArray[np.int16]:
    """Return the flat offset from each pixel to the nearest pixel of `mask`, or 0 if `mask` is empty."""
    rows, columns = find_nearest_pixels(mask)
    return np.asarray(((rows * mask.shape[1] + columns).ravel() - np.arange(mask.size)) * mask.any(), np.int16)


def subsample_evenly[Array: NDArray[Any]](array: Array, max_count: int) -> Array:
    return cast(Array, array[:: 1 + len(array) // max_count])


def observe_points(
    keyframes: Keyframes, points_m: Float32Array | Float64Array, tolerances_m: Float32Array | Float64Array
) -> Observations:
    """Return how many keyframes measured a surface within `tolerances_m` of `points_m`, and how many free space."""
    is_surface = np.zeros((len(keyframes.projections), len(points_m)), np.bool_)
    counts = np.zeros((2, len(points_m)), np.int64)
    colour_sums = np.zeros(points_m.shape, np.float32)
    _accumulate_observations(
        keyframes, _to_float32(points_m), _to_float32(tolerances_m), is_surface, counts, colour_sums
    )
    return Observations(is_surface, counts[0], counts[1], _to_float32(colour_sums / np.maximum(counts[0], 1)[:, None]))


def project_into_keyframes(
    keyframes: Keyframes, points_m: Float32Array | Float64Array
) -> tuple[Int64Array, Float32Array]:
    """Return the pixel index, or -1 outside the image, and the z-depth of N `points_m` in each keyframe: (F, N)."""
    pixel_indices = np.empty((len(keyframes.projections), len(points_m)), np.int64)
    z_m = np.empty(pixel_indices.shape, np.float32)
    points_m = _to_float32(points_m)
    for frame_index in range(len(z_m)):
        _project_points(keyframes, frame_index, points_m, pixel_indices[frame_index], z_m[frame_index])
    return pixel_indices, z_m


def _to_float32(array: Float32Array | Float64Array) -> Float32Array:
    return np.ascontiguousarray(array, np.float32)


@jit(cache=True, nogil=True, fastmath=True)
def _project_points(
    keyframes: Keyframes, frame_index: int, points_m: Float32Array, pixel_indices: Int64Array, z_m: Float32Array
) -> None:
    _, height, width = keyframes.depth_m.shape
    matrix = keyframes.projections[frame_index]
    for index in range(len(points_m)):
        x, y, z = points_m[index, 0], points_m[index, 1], points_m[index, 2]
        depth_m = matrix[2, 0] * x + matrix[2, 1] * y + matrix[2, 2] * z + matrix[2, 3]
        scale = 1 / max(depth_m, 1e-3)
        column = (matrix[0, 0] * x + matrix[0, 1] * y + matrix[0, 2] * z + matrix[0, 3]) * scale + 0.5
        row = (matrix[1, 0] * x + matrix[1, 1] * y + matrix[1, 2] * z + matrix[1, 3]) * scale + 0.5
        is_inside = (depth_m > 1e-3) & (column >= 0) & (column < width) & (row >= 0) & (row < height)
        pixel_indices[index] = (frame_index * height + int(row)) * width + int(column) if is_inside else -1
        z_m[index] = depth_m


@jit(cache=True, nogil=True, fastmath=True)
def _accumulate_observations(
    keyframes: Keyframes,
    points_m: Float32Array,
    tolerances_m: Float32Array,
    is_surface: BoolArray,
    counts: Int64Array,
    colour_sums: Float32Array,
) -> None:
    pixel_indices = np.empty(len(points_m), np.int64)
    z_m = np.empty(len(points_m), np.float32)
    depth_m = keyframes.depth_m.reshape(-1)
    free_depth_m = keyframes.free_depth_m.reshape(-1)
    for frame_index in range(len(keyframes.projections)):
        _project_points(keyframes, frame_index, points_m, pixel_indices, z_m)
        for index, pixel in enumerate(pixel_indices):
            tolerance_m = tolerances_m[index]
            max_error_m = _MAX_GRAZING_RATIO * tolerance_m
            if pixel < 0 or depth_m[pixel] < z_m[index] - max_error_m or not keyframes.is_measured[pixel]:
                continue
            height_m = 0.0
            for axis in range(3):
                height_m += keyframes.normals[pixel, axis] * (points_m[index, axis] - keyframes.points_m[pixel, axis])
            if abs(height_m) < tolerance_m and depth_m[pixel] < z_m[index] + max_error_m:
                is_surface[frame_index, index] = True
                counts[0, index] += 1
                for channel in range(3):
                    colour_sums[index, channel] += keyframes.log_colours[pixel, channel]
            elif height_m > tolerance_m and free_depth_m[pixel] > z_m[index] + tolerance_m:
                counts[1, index] += 1
