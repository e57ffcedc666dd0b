"""Remove the parts of a fused mesh that the labels contradict or do not support.

A hashed TSDF updates only the blocks near each view's own surface, so it never carves a floater that another view made.
"""

from collections.abc import Iterable

import numpy as np

from splatlabel.common.array_types import BoolArray, Float32Array, Float64Array, UInt8Array
from splatlabel.common.geometry.mesh import Mesh
from splatlabel.common.geometry.mesh_graph import build_adjacency_matrix, compute_component_sizes
from splatlabel.common.image.ops import apply_mask, compute_local_depth_range
from splatlabel.common.kernels.jit import jit
from splatlabel.dataset.frame import Labels

_TOLERANCE_VOXELS = 2.0
_SILHOUETTE_RADIUS_PX = 1
_HYSTERESIS_RINGS = 8
_MIN_COMPONENT_VERTICES = 400  # a patch of 20 x 20 voxels
_MIN_COMPONENT_FRACTION = 0.01  # of the largest component; it is the limit in a mesh of few vertices


def filter_mesh(mesh: Mesh, frames: Iterable[Labels], voxel_m: float, min_confidence: int) -> Mesh:
    """Return `mesh` without free-space violations, surface far from any label of `min_confidence`, and specks."""
    vote_sums = np.zeros(len(mesh.vertices_m), np.float32)
    max_confidence = np.zeros(len(mesh.vertices_m), np.uint8)
    for frame in frames:
        projection = frame.camera.pinhole.to_matrix(centre_offset=0.5) @ frame.camera.camera_from_world[:3]
        nearest_depth_m, _ = compute_local_depth_range(frame.depth_m, _SILHOUETTE_RADIUS_PX)
        free_depth_m = apply_mask(nearest_depth_m, frame.confidence >= min_confidence)
        images = frame.depth_m, free_depth_m, frame.confidence
        _accumulate_votes(mesh.vertices_m, projection, *images, _TOLERANCE_VOXELS * voxel_m, vote_sums, max_confidence)
    is_consistent = vote_sums >= 0
    is_trusted = (max_confidence >= max(min_confidence, 1))[is_consistent]
    mesh = mesh.remove_vertices(~is_consistent)
    mesh = mesh.remove_vertices(~_dilate_vertices(mesh, is_trusted))
    return mesh.remove_vertices(_find_small_components(mesh))


@jit(cache=True, nogil=True, fastmath=True)
def _accumulate_votes(
    vertices_m: Float32Array,
    projection: Float64Array,
    depth_m: Float32Array,
    free_depth_m: Float32Array,
    confidence: UInt8Array,
    tolerance_m: float,
    vote_sums: Float32Array,
    max_confidence: UInt8Array,
) -> None:
    """Add 1 to the `vote_sums` of each vertex on `depth_m`, and subtract 1 for each in front of `free_depth_m`.

    `max_confidence` is the running maximum over the labels that agree with a vertex.
    """
    for index in range(len(vertices_m)):
        x, y, z = vertices_m[index, 0], vertices_m[index, 1], vertices_m[index, 2]
        z_m = projection[2, 0] * x + projection[2, 1] * y + projection[2, 2] * z + projection[2, 3]
        if z_m <= 0:
            continue
        u = (projection[0, 0] * x + projection[0, 1] * y + projection[0, 2] * z + projection[0, 3]) / z_m
        v = (projection[1, 0] * x + projection[1, 1] * y + projection[1, 2] * z + projection[1, 3]) / z_m
        if not (0 <= u < depth_m.shape[1] and 0 <= v < depth_m.shape[0]) or depth_m[int(v), int(u)] == 0:
            continue
        if abs(depth_m[int(v), int(u)] - z_m) < tolerance_m:
            vote_sums[index] += 1
            max_confidence[index] = max(max_confidence[index], confidence[int(v), int(u)])
        elif free_depth_m[int(v), int(u)] - z_m > tolerance_m:
            vote_sums[index] -= 1


def _dilate_vertices(mesh: Mesh, vertex_mask: BoolArray) -> BoolArray:
    adjacency = build_adjacency_matrix(mesh)
    for _ in range(_HYSTERESIS_RINGS):
        vertex_mask = vertex_mask | (adjacency @ vertex_mask > 0)
    return vertex_mask


def _find_small_components(mesh: Mesh) -> BoolArray:
    sizes = compute_component_sizes(mesh)
    return np.asarray(sizes < np.clip(_MIN_COMPONENT_FRACTION * sizes.max(initial=0), 3, _MIN_COMPONENT_VERTICES))
