"""TSDF fusion with per-pixel weights, in a hashed voxel block grid of fixed capacity."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

import numpy as np
import open3d as o3d

from splatlabel.common.array_types import Float32Array, Float64Array, Int64Array, UInt8Array
from splatlabel.common.errors import SkipScan
from splatlabel.common.geometry.camera import Camera
from splatlabel.common.geometry.mesh import Mesh, compute_voxel_keys
from splatlabel.common.kernels.jit import jit

FUSION_SIZE = 504
"""Long side of the input images in pixels, at which a voxel is still three pixels wide."""
_BLOCK_SIZE = 8  # voxels along each side
_BLOCK_BYTES = _BLOCK_SIZE**3 * 5 * 4  # distance, weight and RGB in float32
_TRUNCATION_VOXELS = 4.0
_VOXELS_PER_DISTANCE = 170  # a voxel is then about as wide as a LiDAR pixel
_MIN_AUTO_VOXEL_M = 0.002
_BLOCKS_PER_SURFACE_BLOCK = 2.6  # the truncation band and the sensor noise extend into adjacent blocks
_MAX_DEPTH_M = 65.0
_ATTRIBUTES = ("tsdf", "weight", "color")
_EMPTY_MESH_REASON = "its LiDAR measured no surface that is neither moving nor masked"


@dataclass(frozen=True, kw_only=True, eq=False)
class TsdfInput:
    """One view's images, all at the camera's size."""

    camera: Camera
    depth_m: Float32Array
    weights: Float32Array
    """Strictly positive."""
    rgb: UInt8Array


def choose_voxel_m(
    points_world: Float32Array, distance_m: float, *, requested_voxel_m: float | None, max_bytes: int
) -> float:
    """Return a voxel size at which the surface sampled by `points_world`, (N, 3), is estimated to fit in `max_bytes`.

    The search starts at `requested_voxel_m` or, if that is None, at a fraction of the median depth `distance_m`.
    """
    voxel_m = requested_voxel_m or max(_MIN_AUTO_VOXEL_M, distance_m / _VOXELS_PER_DISTANCE)
    while True:
        surface_block_count = len(np.unique(compute_voxel_keys(points_world, voxel_m * _BLOCK_SIZE)))
        memory_ratio = surface_block_count * _BLOCKS_PER_SURFACE_BLOCK * _BLOCK_BYTES / max_bytes
        if memory_ratio <= 1:
            return voxel_m
        voxel_m *= max(1.05, memory_ratio**0.5)


def fuse_tsdf(
    iter_inputs: Callable[[], Iterator[TsdfInput]], voxel_m: float, max_bytes: int
) -> tuple[Mesh, float, int]:
    """Return the fused mesh, its voxel size, and the number of empty inputs.

    If the volume exceeds `max_bytes`, fusion restarts with larger voxels and calls `iter_inputs` again.
    """
    while True:
        try:
            volume = _TsdfVolume(voxel_m, max_bytes)
            empty_count = volume.integrate_views(iter_inputs())
            return volume.extract_mesh(), voxel_m, empty_count
        except _VolumeFullError:
            del volume  # free it before the next one is allocated
            voxel_m *= 1.3


class _VolumeFullError(Exception):
    """The scene needs more blocks than `choose_voxel_m` estimated."""


class _TsdfVolume:
    def __init__(self, voxel_m: float, max_bytes: int) -> None:
        self._voxel_m = voxel_m
        self._block_capacity = max_bytes // _BLOCK_BYTES
        dtypes = (o3d.core.float32,) * len(_ATTRIBUTES)
        channel_counts = (1, 1, 3)
        self._grid = o3d.t.geometry.VoxelBlockGrid(
            _ATTRIBUTES, dtypes, channel_counts, voxel_m, _BLOCK_SIZE, self._block_capacity
        )

    def integrate_views(self, views: Iterable[TsdfInput]) -> int:
        """Integrate `views`, and return how many had no depth."""
        empty_count = 0
        for view in views:
            # Open3D allocates blocks from every fourth pixel, and raises an error if none of those has depth.
            if view.depth_m[::4, ::4].any():
                self._integrate_view(view)
            else:
                empty_count += 1
        return empty_count

    def extract_mesh(self) -> Mesh:
        """Run marching cubes on every voxel that was observed at all: the input depth is already filtered."""
        try:
            mesh = self._grid.extract_triangle_mesh(weight_threshold=0.0)
        except RuntimeError as error:  # how Open3D reports an empty mesh
            raise SkipScan(_EMPTY_MESH_REASON) from error
        if len(mesh.triangle.indices) == 0:
            raise SkipScan(_EMPTY_MESH_REASON)
        return _build_canonical_mesh(
            mesh.vertex.positions.numpy(), mesh.vertex.colors.numpy(), mesh.triangle.indices.numpy()
        )

    def _integrate_view(self, view: TsdfInput) -> None:
        intrinsics = view.camera.pinhole.to_matrix(centre_offset=0.5)
        camera_from_world = view.camera.camera_from_world
        block_coordinates = self._grid.compute_unique_block_coordinates(
            o3d.t.geometry.Image(o3d.core.Tensor(view.depth_m)),
            o3d.core.Tensor(intrinsics),
            o3d.core.Tensor(camera_from_world),
            depth_scale=1.0,
            depth_max=_MAX_DEPTH_M,
            trunc_voxel_multiplier=_TRUNCATION_VOXELS,
        )
        hash_map = self._grid.hashmap()
        if hash_map.size() + len(block_coordinates) > self._block_capacity:  # Open3D would double its capacity
            raise _VolumeFullError
        hash_map.activate(block_coordinates)
        buffer_indices, _ = hash_map.find(block_coordinates)
        pixel_from_voxel = intrinsics @ camera_from_world[:3]
        pixel_from_voxel[:, :3] *= self._voxel_m
        tsdf, weight_sums, colours = (self._grid.attribute(name).numpy() for name in _ATTRIBUTES)
        _integrate_blocks(
            tsdf,
            weight_sums,
            colours,
            block_coordinates.numpy(),
            buffer_indices.numpy(),
            pixel_from_voxel,
            _TRUNCATION_VOXELS * self._voxel_m,
            view.depth_m,
            view.weights,
            view.rgb,
        )


@jit(cache=True, nogil=True, fastmath=True)
def _integrate_blocks(
    tsdf: Float32Array,
    weight_sums: Float32Array,
    colours: Float32Array,
    block_coordinates: Int64Array,
    buffer_indices: Int64Array,
    projection: Float64Array,
    truncation_m: float,
    depth_m: Float32Array,
    weights: Float32Array,
    rgb: UInt8Array,
) -> None:
    """Update the weighted running means in Open3D's buffers, (block, z, y, x, channel), in place.

    `projection`, (3, 4), maps voxel coordinates to pixels. Open3D's `integrate` has no per-pixel weights.
    """
    for index, block in enumerate(buffer_indices):
        for k, j, i in np.ndindex(_BLOCK_SIZE, _BLOCK_SIZE, _BLOCK_SIZE):
            x = _BLOCK_SIZE * block_coordinates[index, 0] + i
            y = _BLOCK_SIZE * block_coordinates[index, 1] + j
            z = _BLOCK_SIZE * block_coordinates[index, 2] + k
            z_m = projection[2, 0] * x + projection[2, 1] * y + projection[2, 2] * z + projection[2, 3]
            u = (projection[0, 0] * x + projection[0, 1] * y + projection[0, 2] * z + projection[0, 3]) / z_m
            v = (projection[1, 0] * x + projection[1, 1] * y + projection[1, 2] * z + projection[1, 3]) / z_m
            if not (z_m > 0 and 0 <= u < depth_m.shape[1] and 0 <= v < depth_m.shape[0]):
                continue
            measured_m = depth_m[int(v), int(u)]
            weight = weights[int(v), int(u)]
            if measured_m <= 0 or measured_m - z_m < -truncation_m:
                continue
            weight_sums[block, k, j, i, 0] += weight
            fraction = weight / weight_sums[block, k, j, i, 0]
            truncated_distance = min((measured_m - z_m) / truncation_m, 1)
            tsdf[block, k, j, i, 0] += fraction * (truncated_distance - tsdf[block, k, j, i, 0])
            for channel in range(3):
                level = rgb[int(v), int(u), channel]
                colours[block, k, j, i, channel] += fraction * (level - colours[block, k, j, i, channel])


def _build_canonical_mesh(vertices_m: Float32Array, colours: Float32Array, triangles: Int64Array) -> Mesh:
    """Return a mesh with sorted, deduplicated vertices, sorted triangles, and area-weighted vertex normals.

    Open3D's threads emit the mesh in a nondeterministic order, which would change the labels slightly on every run.
    """
    order = np.lexsort((*colours.T, *vertices_m.T))
    is_unique = np.r_[True, np.diff(vertices_m[order], axis=0).any(1)]
    new_indices = np.empty(len(order), np.int64)
    new_indices[order] = np.cumsum(is_unique) - 1
    unique_indices = order[is_unique]
    vertices_m = vertices_m[unique_indices]
    triangles = new_indices[triangles]
    triangles = triangles[np.lexsort(triangles.T)]
    first, second, third = vertices_m[triangles.T]
    corner_normals = np.cross(second - first, third - first).repeat(3, axis=0)
    normals = np.stack([np.bincount(triangles.ravel(), axis, len(vertices_m)) for axis in corner_normals.T], axis=1)
    return Mesh(
        vertices_m=vertices_m,
        normals=(normals / np.maximum(np.linalg.norm(normals, axis=1, keepdims=True), 1e-30)).astype(np.float32),
        colours=(colours[unique_indices].clip(0, 1) * 255).round().astype(np.uint8),
        triangles=triangles.astype(np.uint32),
        flat=np.zeros(len(vertices_m), np.bool_),
    )
