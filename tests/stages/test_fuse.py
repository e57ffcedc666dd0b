"""TSDF fusion and the multi-view depth filter."""

import numpy as np
import pytest

from splatlabel.common.errors import SkipScan
from splatlabel.common.geometry.mesh import Mesh
from splatlabel.common.geometry.raycast import Raycaster
from splatlabel.common.image import codecs
from splatlabel.common.scan.lidar import Lidar
from splatlabel.stages.fuse import tsdf
from tests.support.stage_harness import StageHarness, compute_plane_depth_m, create_camera_at

GREY_IMAGE = np.full((126, 168, 3), 128, np.uint8)
SLANTED_NORMAL = np.array([0.5, 0.3, 0.81])
FRONTAL_NORMAL = np.array([0, 0, 1.0])


def create_harness(directory, cameras, depths_m, confidences=None):
    """Return a harness whose LiDAR and per-frame depth are both `depths_m`."""
    harness = StageHarness(directory)
    confidences = confidences or [np.full(depth_m.shape, 2, np.uint8) for depth_m in depths_m]
    views = [
        (camera, GREY_IMAGE, Lidar(depth_m, confidence))
        for camera, depth_m, confidence in zip(cameras, depths_m, confidences, strict=True)
    ]
    harness.stub_select_stage(views)
    harness.stub_stage_images("depth", "depth", map(codecs.encode_depth, depths_m))
    return harness


@pytest.mark.parametrize("distance_m", [0.3, 3.0])
def test_fuses_plane_without_bias_at_any_scale(tmp_path, distance_m):
    cameras = [create_camera_at(x * distance_m) for x in (-0.1, 0, 0.1)]
    true_depths_m = [compute_plane_depth_m(camera, SLANTED_NORMAL, 0.8 * distance_m) for camera in cameras]
    harness = create_harness(tmp_path, cameras, true_depths_m)
    assert 0.004 < harness.run("fuse")["voxel_m"] / distance_m < 0.008
    mesh = Mesh.load(harness.get_file_path("fuse", "mesh.safetensors"))
    assert np.median(mesh.normals @ SLANTED_NORMAL) < -0.95
    assert (mesh.colours == 128).all()
    depth_m = Raycaster(mesh).render_depth(cameras[1])
    assert (depth_m > 0).mean() > 0.9
    assert abs((depth_m - true_depths_m[1])[depth_m > 0].mean()) < 4e-4 * distance_m


@pytest.mark.parametrize("underestimate_blocks", [False, True])
def test_voxel_size_grows_to_fit_memory_limit(tmp_path, monkeypatch, underestimate_blocks):
    if underestimate_blocks:
        monkeypatch.setattr(tsdf, "_BLOCKS_PER_SURFACE_BLOCK", 0.2)
    cameras = [create_camera_at(x) for x in np.arange(0, 68, 2.0)]
    depths_m = [compute_plane_depth_m(camera, FRONTAL_NORMAL, 2.013) for camera in cameras]
    harness = create_harness(tmp_path, cameras, depths_m)
    voxel_m = harness.run("fuse", max_volume_mb=16)["voxel_m"]
    vertices_m = Mesh.load(harness.get_file_path("fuse", "mesh.safetensors")).vertices_m
    assert np.ptp(vertices_m[:, 0]) > 67
    block_count = len(np.unique(vertices_m // (8 * voxel_m), axis=0))
    block_bytes = 8**3 * 20
    assert block_count * block_bytes <= 16 << 20


def test_low_confidence_depth_is_retained_only_where_other_views_confirm_it(tmp_path):
    cameras = [create_camera_at(x) for x in (0, 0.2, -0.2)]
    depths_m = [compute_plane_depth_m(camera, FRONTAL_NORMAL, 2) for camera in cameras]
    confidences = [np.full((126, 168), 2, np.uint8) for _ in cameras]
    confidences[0][20:100, 60:100] = 0
    depths_m[0][20:40, 60:100] = 1.5  # in the other views' free space
    depths_m[0][80:100, 60:100] = 2.5  # beyond the confident range
    harness = create_harness(tmp_path, cameras, depths_m, confidences)
    harness.run("fuse", sweep=False)  # stereo would correct some of the wrong depth
    depth_m = harness.read_images("fuse", "depth", codecs.decode_depth)[0]
    assert not depth_m[20:40, 60:100].any()
    np.testing.assert_array_equal(depth_m[50:], np.where(depths_m[0] == 2, 2, 0)[50:])  # below the margin of motion


def test_counts_frames_without_depth(tmp_path):
    depth_m = compute_plane_depth_m(create_camera_at(), FRONTAL_NORMAL, 2)
    harness = create_harness(tmp_path, [create_camera_at()] * 2, [depth_m, np.zeros_like(depth_m)])
    assert harness.run("fuse")["empty_frames"] == 1


def test_skips_scan_without_lidar_depth(tmp_path):
    harness = create_harness(tmp_path, [create_camera_at()], [np.zeros((126, 168), np.float32)])
    with pytest.raises(SkipScan, match="no confident depth"):
        harness.run("fuse")


def test_skips_scan_with_empty_mesh(tmp_path):
    depth_m = compute_plane_depth_m(create_camera_at(), FRONTAL_NORMAL, 2)
    harness = create_harness(tmp_path, [create_camera_at()], [depth_m])
    harness.stub_stage_images("depth", "depth", [codecs.encode_depth(np.zeros_like(depth_m))])
    with pytest.raises(SkipScan, match="no surface"):
        harness.run("fuse")
