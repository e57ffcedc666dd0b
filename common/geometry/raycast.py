"""Ray casting against the mesh. It needs Open3D, so GPU stages must not import this module."""

import cv2
import numpy as np
import open3d as o3d

from splatlabel.common.array_types import Float32Array
from splatlabel.common.geometry.camera import Camera, transform_vectors
from splatlabel.common.geometry.mesh import Mesh
from splatlabel.common.image.ops import apply_mask, compute_pixel_dot


class Raycaster:
    def __init__(self, mesh: Mesh) -> None:
        self._scene = o3d.t.geometry.RaycastingScene()
        self._scene.add_triangles(o3d.core.Tensor(mesh.vertices_m), o3d.core.Tensor(mesh.triangles))
        # The first cast builds the BVH, which is not thread-safe.
        self._scene.cast_rays(o3d.core.Tensor(np.ones((1, 6), np.float32)))

    def render_depth(self, camera: Camera) -> Float32Array:
        """Return (H, W) z-depth in metres, with 0 where a ray misses the mesh or hits a back face."""
        directions = transform_vectors(camera.pinhole.compute_rays(), camera.world_from_camera[:3, :3])
        origins_m = transform_vectors(directions, np.c_[np.zeros((3, 3)), camera.position])  # a fast broadcast
        rays = cv2.merge([origins_m, directions])
        hits = self._scene.cast_rays(o3d.core.Tensor.from_numpy(rays))
        is_front_face = compute_pixel_dot(hits["primitive_normals"].numpy(), directions) < 0
        depth_m: Float32Array = hits["t_hit"].numpy()
        return apply_mask(depth_m, is_front_face & np.isfinite(depth_m))
