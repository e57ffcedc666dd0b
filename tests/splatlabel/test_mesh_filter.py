"""The filters of the exported mesh, on square grids in front of a wall at z = 2 m."""

import numpy as np
import pytest

from splatlabel.common.geometry.camera import Camera, Pinhole
from splatlabel.common.geometry.mesh import Mesh
from splatlabel.dataset.frame import Labels
from splatlabel.export.mesh_filter import filter_mesh

VOXEL_M = 0.02
CAMERA = Camera(Pinhole(100, 100, 49.5, 49.5, 100, 100), np.eye(4))


def make_grid_mesh(side_count, z_m):
    rows, columns = (np.indices((side_count, side_count)).reshape(2, -1) - (side_count - 1) / 2) * VOXEL_M
    corners = np.arange(side_count**2).reshape(side_count, side_count)[:-1, :-1].reshape(-1, 1)
    triangles = np.r_[corners + np.array([0, side_count, 1]), corners + np.array([1, side_count, side_count + 1])]
    vertices_m = np.c_[columns, rows, np.full(len(rows), z_m)].astype(np.float32)
    return Mesh(
        vertices_m=vertices_m,
        normals=np.zeros_like(vertices_m),
        colours=np.zeros(vertices_m.shape, np.uint8),
        triangles=triangles.astype(np.uint32),
        flat=np.zeros(len(vertices_m), np.bool_),
    )


def make_labels(depth_m, confidence):
    shape = (100, 100)
    return Labels(
        camera=CAMERA,
        depth_m=np.full(shape, depth_m, np.float32),
        normals=np.zeros((*shape, 3), np.float32),
        confidence=np.full(shape, confidence, np.uint8),
    )


@pytest.mark.parametrize(("wall_confidence", "expected_depths_m"), [(200, {2}), (100, {1})])
def test_only_trusted_labels_carve_a_surface(wall_confidence, expected_depths_m):
    mesh = make_grid_mesh(60, 2).concatenate_mesh(make_grid_mesh(30, 1))
    frames = [make_labels(1, 200), *[make_labels(2, wall_confidence)] * 2]
    assert set(filter_mesh(mesh, frames, VOXEL_M, 128).vertices_m[:, 2]) == expected_depths_m


def test_untrusted_surface_is_kept_only_next_to_trusted_surface():
    confidence = np.where(np.arange(100) < 50, 200, 100)
    x_m = filter_mesh(make_grid_mesh(60, 2), [make_labels(2, confidence)], VOXEL_M, 128).vertices_m[:, 0]
    assert (x_m.min(), x_m.max()) == pytest.approx((-29.5 * VOXEL_M, 7.5 * VOXEL_M))


def test_small_component_is_removed():
    mesh = make_grid_mesh(60, 2).concatenate_mesh(make_grid_mesh(4, 2.01))
    assert set(filter_mesh(mesh, [make_labels(2, 200)], VOXEL_M, 128).vertices_m[:, 2]) == {2}


def test_mesh_without_trusted_labels_is_empty():
    assert len(filter_mesh(make_grid_mesh(10, 2), [make_labels(2, 100)], VOXEL_M, 128).triangles) == 0
