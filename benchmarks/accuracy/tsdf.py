"""Unweighted TSDF fusion: a compared method of its own, and the mesh of the gauss-surf baseline."""

from collections.abc import Iterable

import numpy as np
import open3d as o3d

from splatlabel.common.array_types import Float32Array, UInt8Array
from splatlabel.common.geometry.camera import Camera
from splatlabel.common.geometry.mesh import Mesh, compute_voxel_keys
from splatlabel.common.image.ops import get_image_size
from splatlabel.common.progress import track
from splatlabel.common.scan.frames import Frame
from splatlabel.common.scan.views import Views

_VOXEL_M = 0.015
_TRUNCATION_VOXELS = 3.0
_BLOCK_SIDE_VOXELS = 8
_INITIAL_BLOCK_COUNT = 40_000  # Open3D grows its hash map as needed
_MAX_DEPTH_M = 65.0


def fuse_unweighted_tsdf(frames: Iterable[tuple[Camera, Float32Array, UInt8Array | None]]) -> Mesh:
    """Fuse (camera, depth, RGB) frames. Depth may have any resolution; RGB has the same, or is None for black."""
    # Not `ScalableTSDFVolume`, which gives an empty mesh in Open3D 0.20.
    attribute_names = ("tsdf", "weight", "color")
    dtypes = (o3d.core.float32,) * 3
    grid = o3d.t.geometry.VoxelBlockGrid(
        attribute_names, dtypes, (1, 1, 3), _VOXEL_M, _BLOCK_SIDE_VOXELS, _INITIAL_BLOCK_COUNT
    )
    for camera, depth_m, rgb in frames:
        if not depth_m[::4, ::4].any():  # Open3D allocates blocks from these pixels, and raises if all are 0
            continue
        normalised_rgb = np.zeros((*depth_m.shape, 3)) if rgb is None else rgb / np.float32(255)
        depth, colour = (
            o3d.t.geometry.Image(o3d.core.Tensor(np.ascontiguousarray(image, np.float32)))
            for image in (depth_m, normalised_rgb)
        )
        intrinsics = o3d.core.Tensor(
            camera.pinhole.scale_to_size(*get_image_size(depth_m)).to_matrix(centre_offset=0.5)
        )
        view_arguments = (intrinsics, o3d.core.Tensor(camera.camera_from_world), 1.0, _MAX_DEPTH_M, _TRUNCATION_VOXELS)
        grid.integrate(grid.compute_unique_block_coordinates(depth, *view_arguments), depth, colour, *view_arguments)
    return _sort_vertices(grid.extract_triangle_mesh(weight_threshold=0.5))


def _sort_vertices(mesh: o3d.t.geometry.TriangleMesh) -> Mesh:
    """Sort the vertices spatially, for determinism and memory locality. Open3D's order depends on its threads."""
    vertices_m = mesh.vertex.positions.numpy()
    order = np.lexsort((*vertices_m.T, compute_voxel_keys(vertices_m, 16 * _VOXEL_M)))
    return Mesh(
        flat=np.zeros(len(mesh.vertex.positions), np.bool_),
        vertices_m=vertices_m[order],
        normals=mesh.vertex.normals.numpy()[order],
        colours=(mesh.vertex.colors.numpy()[order].clip(0, 1) * 255).round().astype(np.uint8),
        triangles=np.argsort(order).astype(np.uint32)[mesh.triangle.indices.numpy()],
    )


def fuse_lidar_tsdf(views: Views) -> Mesh:
    """Fuse the raw LiDAR at 10 Hz, without the pixels of confidence 0."""

    def load_frame(frame: Frame) -> tuple[Camera, Float32Array, None]:
        lidar = views.read_lidar(frame)
        return frame.camera, np.where(lidar.measured_mask, lidar.depth_m, np.float32(0)), None

    frames = [frame for frame in views.frames if frame.stream == "lidar"]
    return fuse_unweighted_tsdf(map(load_frame, track(frames, "plain TSDF", len(frames))))
