"""A substitute for TSDF fusion, which needs Open3D: one exact surface point in each voxel that the wide camera saw."""

import numpy as np

from splatlabel.common.array_types import BoolArray, Float32Array, Int64Array
from splatlabel.common.concurrency import parallel_map, sample_evenly
from splatlabel.common.geometry.camera import Camera
from splatlabel.common.geometry.mesh import Mesh, compute_voxel_keys
from splatlabel.common.image.ops import get_image_size
from splatlabel.common.image.resize import resize_nearest
from splatlabel.common.scan.frames import Frame
from splatlabel.simulate.rig import Rig
from splatlabel.simulate.room import Shape

_VIEW_COUNT = 64
_VIEW_SIZE = 336
_COVERAGE_VOXEL_M = 0.05
_MIN_PLANE_HALF_EXTENT_M = 0.3


class SurfaceSamples:
    def __init__(self, rig: Rig, frames: list[Frame]) -> None:
        cameras = [frame.camera.scale_to_long_side(_VIEW_SIZE) for frame in sample_evenly(frames, _VIEW_COUNT)]
        views = list(parallel_map(rig.trace_ground_truth, cameras))
        self.median_depth_m = float(np.median([view.depth_m for view in views]))
        points_m = [camera.unproject_depth(view.depth_m) for camera, view in zip(cameras, views, strict=True)]
        self._points_m = np.reshape(points_m, (-1, 3))
        self._normals = np.reshape([view.normals_world for view in views], (-1, 3))
        self._radiance = np.reshape([view.radiance for view in views], (-1, 3))
        half_extents_m, shapes = rig.room.solids[:, 3:6], rig.room.solids[:, 8]
        is_large_box = (shapes == Shape.BOX) & (np.median(half_extents_m, axis=1) > _MIN_PLANE_HALF_EXTENT_M)
        self._is_on_plane = is_large_box[np.ravel([view.solid_index for view in views])]
        self._covered_keys = np.unique(_compute_shifted_keys(self._points_m, _COVERAGE_VOXEL_M))

    def create_mesh(self, voxel_m: float) -> Mesh:
        """Return one vertex per voxel, about as marching cubes does. It has no triangles, which neither fit reads."""
        indices = np.unique(_compute_shifted_keys(self._points_m, voxel_m), return_index=True)[1]
        return Mesh(
            vertices_m=self._points_m[indices],
            normals=self._normals[indices],
            colours=(255 * self._radiance[indices].clip(0, 1)).astype(np.uint8),
            triangles=np.zeros((0, 3), np.uint32),
            flat=self._is_on_plane[indices],
        )

    def compute_coverage_mask(self, camera: Camera, depth_m: Float32Array) -> BoolArray:
        """Return the pixels at which ray casting would hit the mesh."""
        points_m = camera.unproject_depth(depth_m)[2::4, 2::4]
        keys = _compute_shifted_keys(points_m.reshape(-1, 3), _COVERAGE_VOXEL_M)
        is_covered = self._covered_keys.take(self._covered_keys.searchsorted(keys), mode="clip") == keys
        return resize_nearest(is_covered.reshape(points_m.shape[:2]), get_image_size(depth_m))


def _compute_shifted_keys(points_m: Float32Array, voxel_m: float) -> Int64Array:
    """The grid is shifted because rounding would put the floor's points on both sides of a voxel boundary."""
    return compute_voxel_keys(points_m + np.float32(0.37 * voxel_m), voxel_m)
