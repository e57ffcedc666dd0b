"""A mesh as a graph of vertices."""

import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import connected_components

from splatlabel.common.array_types import Int64Array
from splatlabel.common.geometry.mesh import Mesh


def build_adjacency_matrix(mesh: Mesh) -> sparse.csr_matrix:
    """Return the symmetric (V, V) matrix of the number of triangles at each edge."""
    vertex_count = len(mesh.vertices_m)
    starts, ends = mesh.triangles.ravel(), np.roll(mesh.triangles, 1, axis=1).ravel()
    directed = sparse.csr_matrix((np.ones(len(starts), np.float32), (starts, ends)), (vertex_count, vertex_count))
    return directed + directed.T


def compute_component_sizes(mesh: Mesh) -> Int64Array:
    """Return for each vertex the number of vertices in its connected component."""
    _, labels = connected_components(build_adjacency_matrix(mesh), directed=False)
    return np.asarray(np.bincount(labels)[labels], np.int64)
