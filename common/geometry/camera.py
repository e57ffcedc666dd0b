"""Pinhole cameras with OpenCV axes (x right, y down, z forward) and pixel centres at integers."""

from dataclasses import dataclass, replace

import cv2
import numpy as np

from splatlabel.common.array_types import Float32Array, Float64Array

OPENGL_FROM_OPENCV = np.diag([1.0, -1.0, -1.0, 1.0])
"""Converts between OpenCV's and OpenGL's camera axes. It is its own inverse."""
_NEAR_PLANE_M = 1e-3
_OUTSIDE_COORDINATE = np.float32(-1e4)


@dataclass(frozen=True)
class Pinhole:
    """Intrinsics and resolution, in pixels."""

    fx: float
    fy: float
    cx: float
    cy: float
    width: int
    height: int

    @property
    def size(self) -> tuple[int, int]:
        """(width, height), the order that OpenCV uses."""
        return self.width, self.height

    def to_matrix(self, *, centre_offset: float = 0.0) -> Float64Array:
        """Return the (3, 3) intrinsic matrix. Open3D and gsplat put pixel centres at +0.5: use `centre_offset=0.5`."""
        return np.array([[self.fx, 0, self.cx + centre_offset], [0, self.fy, self.cy + centre_offset], [0, 0, 1]])

    def scale_to_size(self, width: int, height: int) -> "Pinhole":
        """Return the intrinsics of the same field of view at another resolution."""
        scale_x, scale_y = width / self.width, height / self.height
        cx = (self.cx + 0.5) * scale_x - 0.5
        cy = (self.cy + 0.5) * scale_y - 0.5
        return Pinhole(self.fx * scale_x, self.fy * scale_y, cx, cy, width, height)

    def scale_to_long_side(self, long_side: int) -> "Pinhole":
        return self.scale_to_size(*scale_size_to_long_side(self.width, self.height, long_side))

    def rotate(self, rot90_count: int) -> "Pinhole":
        """Return the intrinsics of `np.rot90(image, rot90_count)`."""
        if rot90_count % 4 == 0:
            return self
        rotated = Pinhole(self.fy, self.fx, self.cy, self.width - 1 - self.cx, self.height, self.width)
        return rotated.rotate(rot90_count - 1)

    def compute_rays(self) -> Float32Array:
        """Return the (H, W, 3) ray through each pixel in the camera frame, with z = 1."""
        rays = np.ones((self.height, self.width, 3), np.float32)
        rays[..., 0] = (np.arange(self.width) - self.cx) / self.fx
        rays[..., 1] = (np.arange(self.height)[:, None] - self.cy) / self.fy
        return rays


@dataclass(frozen=True, eq=False)
class Camera:
    pinhole: Pinhole
    world_from_camera: Float64Array
    """(4, 4), in metres."""

    @property
    def camera_from_world(self) -> Float64Array:
        return np.linalg.inv(self.world_from_camera).astype(np.float64)

    @property
    def position(self) -> Float64Array:
        """(3,) camera centre in the world frame, in metres."""
        return self.world_from_camera[:3, 3]

    def scale_to_size(self, width: int, height: int) -> "Camera":
        return replace(self, pinhole=self.pinhole.scale_to_size(width, height))

    def scale_to_long_side(self, long_side: int) -> "Camera":
        return replace(self, pinhole=self.pinhole.scale_to_long_side(long_side))

    def unproject_depth(self, depth_m: Float32Array) -> Float32Array:
        """Return the (H, W, 3) world points of z-depth `depth_m`, which covers the field of view at any resolution."""
        rays = self.pinhole.scale_to_size(depth_m.shape[1], depth_m.shape[0]).compute_rays()
        return transform_vectors(rays * depth_m[..., None], self.world_from_camera[:3])

    def project_points(self, points_world: Float32Array) -> tuple[Float32Array, Float32Array, Float32Array]:
        """Return the column, row and z-depth of (..., 3) points. Points behind the camera map far outside the image."""
        projection = self.pinhole.to_matrix() @ self.camera_from_world[:3]
        x, y, z = np.moveaxis(transform_vectors(points_world, projection), -1, 0)
        is_in_front = z > _NEAR_PLANE_M
        clamped_z = np.maximum(z, np.float32(_NEAR_PLANE_M))
        columns = np.where(is_in_front, x / clamped_z, _OUTSIDE_COORDINATE)
        rows = np.where(is_in_front, y / clamped_z, _OUTSIDE_COORDINATE)
        return columns, rows, z

    def compute_upright_rot90_count(self, world_up: Float64Array) -> int:
        """Return the `k` for which `world_up` points towards the top of `np.rot90(image, k)`."""
        up_camera = self.world_from_camera[:3, :3].T @ world_up
        return round(float(np.arctan2(up_camera[0], -up_camera[1])) / (np.pi / 2)) % 4


def transform_vectors(vectors: Float32Array, matrix: Float64Array) -> Float32Array:
    """Return a (3, 3) or (3, 4) `matrix` applied to (..., 3) `vectors`. NumPy's BLAS is slow on three columns."""
    vector_image = np.asarray(vectors, np.float32).reshape(1, -1, 3)
    transformed = cv2.transform(vector_image, matrix) if vector_image.size else vector_image
    return np.asarray(transformed, np.float32).reshape(vectors.shape)


def scale_size_to_long_side(width: int, height: int, long_side: int) -> tuple[int, int]:
    scale = long_side / max(width, height)
    return max(1, round(width * scale)), max(1, round(height * scale))
