"""Initialise flat, nearly opaque Gaussians on the fused mesh: large where it is smooth, and small elsewhere."""

import numpy as np
import torch

from splatlabel.common.array_types import Float32Array, Float64Array, Int64Array
from splatlabel.common.geometry.mesh import Mesh, compute_voxel_keys
from splatlabel.common.splat.gaussians import Splat

VERTEX_POSITION = slice(0, 3)
VERTEX_NORMAL = slice(3, 6)
VERTEX_COLOUR = slice(6, 9)

_CELL_SIZES_VOXELS = (2.4, 1.0)  # coarse, fine
_MIN_MEAN_NORMAL_LENGTH = 0.96  # over a smooth cell and its neighbourhood
_SIGMA_PER_CELL = 0.6
_RELATIVE_THICKNESS = 0.05
_OPACITY_LOGIT = 2.5


def initialise_gaussians(mesh: Mesh, voxel_m: float, max_count: int) -> tuple[Splat, int]:
    """Return at most `max_count` Gaussians that cover `mesh`, and the number of leading ones on fitted planes."""
    extent_m = np.ptp(mesh.vertices_m, axis=0).max()
    groups = _sample_mesh(mesh, voxel_m)
    while (count := sum(map(len, groups))) > max_count and voxel_m < extent_m:
        voxel_m *= max(1.05, (count / max_count) ** 0.5)
        groups = _sample_mesh(mesh, voxel_m)
    rows = np.concatenate(groups)[:max_count]
    large_planar, small_planar, *_ = groups
    return Splat.from_packed(torch.from_numpy(rows).float()), min(len(rows), len(large_planar) + len(small_planar))


def _sample_mesh(mesh: Mesh, voxel_m: float) -> list[Float64Array]:
    """Return four groups of packed Gaussians: large and small on fitted planes, then large and small elsewhere."""
    has_normal = np.isfinite(mesh.normals).all(1) & mesh.normals.any(1)
    vertices = np.c_[mesh.vertices_m, mesh.normals, mesh.colours / np.float32(255)][has_normal]
    is_planar = mesh.flat[has_normal]
    # A cell that is not smooth in either of two staggered grids contains an edge, a corner or a thin structure.
    is_smooth = np.ones(len(vertices), np.bool_)
    for shift in (0.0, 0.5):
        size_m = 2 * _CELL_SIZES_VOXELS[0] * voxel_m
        cells = np.unique(
            compute_voxel_keys(vertices[:, VERTEX_POSITION] + shift * size_m, size_m), return_inverse=True
        )[1]
        is_smooth &= (
            np.linalg.norm(_compute_group_means(vertices[:, VERTEX_NORMAL], cells), axis=1) > _MIN_MEAN_NORMAL_LENGTH
        )[cells]
    return [
        create_gaussians_from_vertices(
            vertices[mask & (is_planar == on_planes)], cell_voxels * voxel_m, on_planes=on_planes
        )
        for on_planes in (True, False)
        for mask, cell_voxels in zip((is_smooth, ~is_smooth), _CELL_SIZES_VOXELS, strict=True)
    ]


def create_gaussians_from_vertices(vertices: Float32Array, cell_m: float, *, on_planes: bool = False) -> Float64Array:
    """Return packed Gaussians from (N, 9) `vertices` of position, normal and RGB.

    There is one per cell and orientation, which separates the two faces of a thin board, and two planes at a corner.
    """
    normals = vertices[:, VERTEX_NORMAL]
    _, first_indices, cells = np.unique(
        compute_voxel_keys(vertices[:, VERTEX_POSITION], cell_m), return_index=True, return_inverse=True
    )
    is_opposed = (normals * normals[first_indices][cells]).sum(1) < 0
    sides = np.unique(compute_voxel_keys(normals, 0.1), return_inverse=True)[1] if on_planes else is_opposed
    means = _compute_group_means(
        vertices, np.unique(cells * (sides.max(initial=0) + 1) + sides, return_inverse=True)[1]
    )
    log_scales = np.log(_SIGMA_PER_CELL * cell_m * np.array([1, 1, _RELATIVE_THICKNESS]))
    scales_and_opacities = np.tile([*log_scales, _OPACITY_LOGIT], (len(means), 1))
    return np.concatenate(
        [
            means[:, VERTEX_POSITION],
            _compute_quaternions_from_normals(means[:, VERTEX_NORMAL]),
            scales_and_opacities,
            means[:, VERTEX_COLOUR],
        ],
        axis=1,
    )


def _compute_group_means(values: Float32Array, groups: Int64Array) -> Float64Array:
    return np.asarray(
        np.stack([np.bincount(groups, column) for column in values.T], axis=1) / np.bincount(groups)[:, None]
    )


def _compute_quaternions_from_normals(normals: Float64Array) -> Float64Array:
    """Return the wxyz rotations from the z axis to each of the (N, 3) `normals`."""
    x, y, z = normals.T
    halfway = np.stack([np.linalg.norm(normals, axis=1) + z, -y, x, np.zeros_like(x)], axis=1)
    halfway[np.linalg.norm(halfway, axis=1) < 1e-6] = (0, 1, 0, 0)
    return np.asarray(halfway / np.linalg.norm(halfway, axis=1, keepdims=True))
