"""Plane segmentation of the mesh by region growing and robust PCA fits, and projection onto the planes.

The LiDAR's error is correlated between frames, so TSDF fusion leaves broad dents that only a planar prior removes.
"""

from dataclasses import dataclass, replace

import cv2
import numpy as np
from scipy import sparse
from scipy.ndimage import map_coordinates
from scipy.sparse.csgraph import connected_components

from splatlabel.common.array_types import BoolArray, Float32Array, Float64Array, Int64Array
from splatlabel.common.geometry.mesh import Mesh
from splatlabel.common.geometry.mesh_graph import build_adjacency_matrix

_MAX_NEIGHBOUR_ANGLE = np.radians(5.0)  # between the normals of adjacent vertices
_MAX_VOTING_ANGLE = np.radians(8.0)  # between normals that vote for the same plane
_MAX_INLIER_ANGLE = np.radians(25.0)
_MAX_BOUNDARY_ANGLE = np.radians(45.0)
_MAX_NORMAL_VARIATION = np.radians(3.0)
_MIN_VERTICES = 24
_MAX_VOTING_NORMALS = 300
_INLIER_SIGMAS = 3.0
_SIGMA_PER_MAD = 1.48
_FIT_ITERATIONS = 4
_SEGMENTATION_PASSES = 3
_BOUNDARY_RINGS = 5
# Fractions of the scan's median depth.
_MAX_INLIER_OFFSET = 0.007
_MAX_BOUNDARY_OFFSET = 0.004
_MIN_PLANE_WIDTH = 0.03
_TREND_SIGMA = 0.3  # narrower dents are noise; wider ones are the wall's true shape, or residual drift


@dataclass(frozen=True, eq=False)
class Plane:
    origin_m: Float64Array
    axes: Float64Array
    """(3, 3). The rows are two tangents, and their cross product: the normal, towards the observed side."""
    vertex_indices: Int64Array

    @property
    def tangents(self) -> Float64Array:
        return self.axes[:2]

    @property
    def normal(self) -> Float64Array:
        return np.asarray(self.axes[2])

    def to_local_coordinates(self, points_m: Float32Array | Float64Array) -> Float64Array:
        """Return the world `points_m`, (N, 3), as two coordinates in the plane and a signed height above it."""
        return np.asarray(np.einsum("nc,ac->na", points_m - self.origin_m, self.axes))


def flatten_planar_regions(mesh: Mesh, distance_m: float) -> tuple[Mesh, list[Plane]]:
    """Return `mesh` with its planar regions flattened, and their planes. `distance_m` is the scan's median depth.

    Any crease bounds a region, even the slight one around a picture or a rug.
    """
    adjacency = build_adjacency_matrix(mesh)
    smoothed_normals = _normalise_vectors(adjacency @ mesh.normals + mesh.normals)
    edge_starts, edge_ends = adjacency.nonzero()
    edge_cosines = np.einsum("nc,nc->n", smoothed_normals[edge_starts], smoothed_normals[edge_ends])
    is_available = np.asarray(mesh.normals.any(1))
    is_available[edge_starts[edge_cosines < np.cos(_MAX_NEIGHBOUR_ANGLE)]] = False

    vertices_m = mesh.vertices_m.copy()
    plane_normals = np.zeros_like(smoothed_normals)  # zero at a vertex that is on no plane
    planes = []
    for _ in range(_SEGMENTATION_PASSES):
        for region in _find_connected_regions(adjacency, is_available):
            fit = _fit_dominant_plane(mesh.vertices_m, smoothed_normals, region, distance_m)
            if fit is None:
                is_available[region] = False
                continue
            plane, residuals_m = fit
            is_available[plane.vertex_indices] = False
            vertices_m[plane.vertex_indices] -= residuals_m[:, None] * plane.normal
            plane_normals[plane.vertex_indices] = plane.normal
            planes.append(plane)
    for _ in range(_BOUNDARY_RINGS):
        _grow_planes(edge_starts, edge_ends, mesh.normals, vertices_m, plane_normals, distance_m)
    is_planar = np.asarray(plane_normals.any(1))
    normals = np.where(is_planar[:, None], plane_normals, mesh.normals)
    return replace(mesh, vertices_m=vertices_m, normals=normals, flat=is_planar), planes


def _normalise_vectors(vectors: Float32Array) -> Float32Array:
    return np.asarray(vectors / np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), 1e-12), np.float32)


def _find_connected_regions(adjacency: sparse.csr_matrix, vertex_mask: BoolArray) -> list[Int64Array]:
    """Return the vertex indices of each connected component of `vertex_mask` with at least `_MIN_VERTICES`."""
    indices = np.flatnonzero(vertex_mask)
    _, labels = connected_components(adjacency[indices][:, indices], directed=False)
    is_large = np.bincount(labels, minlength=1)[labels] >= _MIN_VERTICES
    if not is_large.any():
        return []
    indices, labels = indices[is_large], labels[is_large]
    order = np.argsort(labels, kind="stable")
    return np.split(indices[order], np.flatnonzero(np.diff(labels[order])) + 1)


def _fit_dominant_plane(
    vertices_m: Float32Array, normals: Float32Array, region: Int64Array, distance_m: float
) -> tuple[Plane, Float64Array] | None:
    """Return the plane of most vertices in `region`, and its inliers' residuals. None if it is curved or narrow.

    PCA alternates with outlier rejection by the median absolute deviation (MAD).
    """
    dominant_normal = _find_dominant_normal(normals[region])
    region = region[np.einsum("nc,c->n", normals[region], dominant_normal) > np.cos(_MAX_INLIER_ANGLE)]
    points_m = vertices_m[region]
    is_inlier = np.ones(len(region), np.bool_)
    for _ in range(_FIT_ITERATIONS):
        origin_m = points_m[is_inlier].mean(0, dtype=np.float64)
        centred_m = points_m[is_inlier] - origin_m
        normal, _, major_axis = np.linalg.eigh(centred_m.T @ centred_m).eigenvectors.T
        normal = normal * np.copysign(1, normal @ dominant_normal)
        plane = Plane(origin_m, np.array([major_axis, np.cross(normal, major_axis), normal]), region)
        local_m = plane.to_local_coordinates(points_m)
        residuals_m = _detrend_heights(local_m, is_inlier, _TREND_SIGMA * distance_m)
        threshold_m = _INLIER_SIGMAS * _SIGMA_PER_MAD * np.median(abs(residuals_m[is_inlier])) + 1e-4
        is_inlier = abs(residuals_m) <= min(threshold_m, _MAX_INLIER_OFFSET * distance_m)
        if is_inlier.sum() < _MIN_VERTICES:
            return None
    is_narrow = np.ptp(local_m[is_inlier, 1]) < _MIN_PLANE_WIDTH * distance_m
    if is_narrow or _compute_normal_variation(local_m[:, :2], normals[region]) > _MAX_NORMAL_VARIATION:
        return None
    return replace(plane, vertex_indices=region[is_inlier]), residuals_m[is_inlier]


def _find_dominant_normal(normals: Float32Array) -> Float32Array:
    """Return the mode of `normals`, (N, 3): the mean of the largest cluster in a subsample."""
    samples = normals[:: 1 + len(normals) // _MAX_VOTING_NORMALS].copy()
    is_similar = samples @ samples.T > np.cos(_MAX_VOTING_ANGLE)
    cluster = samples[is_similar[is_similar.sum(1).argmax()]]
    return np.asarray(_normalise_vectors(cluster.sum(0, keepdims=True))[0])


def _compute_normal_variation(positions_m: Float64Array, normals: Float32Array) -> float:
    """Return the change of `normals`, in radians, per standard deviation of `positions_m`, (N, 2).

    It measures curvature by linear regression, which is insensitive to noise in the normals.
    """
    centred_m = positions_m - positions_m.mean(0)
    standardised = centred_m / (centred_m.std(0) + 1e-9)
    return float(np.linalg.norm(np.einsum("na,nc->ac", standardised, normals)) / len(normals))


def _detrend_heights(local_m: Float64Array, is_inlier: BoolArray, sigma_m: float) -> Float64Array:
    """Return the heights of `local_m`, (N, 3), minus the inliers' trend: a normalised Gaussian blur of `sigma_m`."""
    sigma_cells = 4
    grid_positions = ((local_m[:, :2] - local_m[:, :2].min(0)) / (sigma_m / sigma_cells)).astype(np.float32)
    columns, rows = np.rint(grid_positions[is_inlier]).astype(int).T
    height_sums_m, counts = np.zeros((2, *(grid_positions.max(0)[::-1].astype(int) + 2)), np.float32)
    np.add.at(height_sums_m, (rows, columns), local_m[is_inlier, 2])
    np.add.at(counts, (rows, columns), 1)
    blurred_sums_m, blurred_counts = (
        cv2.GaussianBlur(grid, (0, 0), sigma_cells, borderType=cv2.BORDER_CONSTANT) for grid in (height_sums_m, counts)
    )
    trend_m = map_coordinates(blurred_sums_m / (blurred_counts + 1e-6), grid_positions.T[::-1], order=1)
    return np.asarray(local_m[:, 2] - trend_m)


def _grow_planes(
    edge_starts: Int64Array,
    edge_ends: Int64Array,
    mesh_normals: Float32Array,
    vertices_m: Float32Array,
    plane_normals: Float32Array,
    distance_m: float,
) -> None:
    """Project one more ring of vertices onto each plane, updating `vertices_m` and `plane_normals` in place.

    This restores the sharp corners that the LiDAR rounds. A vertex joins the adjacent plane with the closest normal.
    """
    is_planar = np.asarray(plane_normals.any(1))
    is_boundary_edge = ~is_planar[edge_starts] & is_planar[edge_ends]
    outer, inner = edge_starts[is_boundary_edge], edge_ends[is_boundary_edge]
    offsets_m = np.einsum("nc,nc->n", vertices_m[outer] - vertices_m[inner], plane_normals[inner])
    cosines = np.einsum("nc,nc->n", mesh_normals[outer], plane_normals[inner])
    is_eligible = (abs(offsets_m) < _MAX_BOUNDARY_OFFSET * distance_m) & (cosines > np.cos(_MAX_BOUNDARY_ANGLE))
    order = np.argsort(-cosines, kind="stable")
    order = order[is_eligible[order]]
    best_edges = order[np.unique(outer[order], return_index=True)[1]]
    vertices_m[outer[best_edges]] -= offsets_m[best_edges, None] * plane_normals[inner[best_edges]]
    plane_normals[outer[best_edges]] = plane_normals[inner[best_edges]]
