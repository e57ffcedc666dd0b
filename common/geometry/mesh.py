"""The triangle mesh that TSDF fusion produces."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from safetensors.numpy import load_file, save

from splatlabel.common.array_types import BoolArray, Float32Array, Int64Array, UInt8Array


@dataclass(frozen=True, kw_only=True, eq=False)
class Mesh:
    vertices_m: Float32Array
    """(V, 3) in the world frame."""
    normals: Float32Array
    """(V, 3) unit vectors, pointing to the observed side."""
    colours: UInt8Array
    """(V, 3) RGB."""
    triangles: NDArray[np.uint32]
    """(T, 3) vertex indices."""
    flat: BoolArray
    """(V,), true for vertices that lie on a fitted plane and have its normal."""

    def remove_vertices(self, is_removed: BoolArray) -> "Mesh":
        """Return the mesh without the vertices in the (V,) mask `is_removed`, and without their triangles."""
        vertex_attributes = {name: array[~is_removed] for name, array in vars(self).items() if name != "triangles"}
        new_indices = (np.cumsum(~is_removed) - 1).astype(np.uint32)
        remaining_triangles = self.triangles[~is_removed[self.triangles].any(1)]
        return Mesh(triangles=new_indices[remaining_triangles], **vertex_attributes)

    def concatenate_mesh(self, other: "Mesh") -> "Mesh":
        other_arrays = {**vars(other), "triangles": other.triangles + np.uint32(len(self.vertices_m))}
        return Mesh(**{name: np.concatenate([array, other_arrays[name]]) for name, array in vars(self).items()})

    def save(self, path: Path) -> None:
        # safetensors' `save_file` would create a file that only its owner can read.
        path.write_bytes(save({name: np.ascontiguousarray(array) for name, array in vars(self).items()}))

    @staticmethod
    def load(path: Path) -> "Mesh":
        return Mesh(**load_file(path))


def compute_voxel_keys(points_m: Float32Array, voxel_size_m: float) -> Int64Array:
    """Return the key of the voxel that contains each of (N, 3) `points_m`, with 21 bits per axis."""
    voxel_indices = np.floor(points_m / voxel_size_m).astype(np.int64) & (2**21 - 1)
    return np.asarray(voxel_indices[:, 0] << 42 | voxel_indices[:, 1] << 21 | voxel_indices[:, 2])
