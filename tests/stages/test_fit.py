from dataclasses import replace
from unittest.mock import Mock

import cv2
import numpy as np
import open3d as o3d
import pytest
import torch
from scipy.spatial.transform import Rotation

from splatlabel.common.geometry.trajectory import make_se3_matrix
from splatlabel.common.image import codecs
from splatlabel.common.scan.lidar import Lidar
from splatlabel.common.splat.gaussians import (
    LOG_TANGENT_SCALE,
    MEAN,
    MEAN_OFFSET,
    OPACITY_LOGIT,
    PARAMETER_COUNT,
    QUATERNION,
    Splat,
    compute_gaussian_normals,
)
from splatlabel.common.splat.label_renderer import LabelRenderer
from splatlabel.stages.fit import step_runner
from splatlabel.stages.fit.initialization import create_gaussians_from_vertices
from splatlabel.stages.fit.parameters import GaussianParameters
from splatlabel.stages.fit.plane_constraints import PlaneConstraints, project_onto_planes
from splatlabel.stages.fit.sparse_adam import SparseAdam, compute_adam_update
from tests.support.stage_harness import (
    PINHOLE,
    StageHarness,
    compute_angles_degrees,
    compute_plane_depth_m,
    create_camera_at,
)

WALL_NORMAL = np.array([0, 0, 1.0])
CAMERAS = [create_camera_at(x) for x in np.linspace(-0.05, 0.05, 6)]
SHAPE = PINHOLE.size[::-1]
GREY = np.full((*SHAPE, 3), 128, np.uint8)


def create_confident_lidar(depth_m):
    return Lidar(depth_m, np.full(depth_m.shape, 2, np.uint8))


def create_wall_harness(directory, depths_m, fused_m=None):
    harness = StageHarness(directory)
    harness.stub_select_stage(
        [(camera, GREY, create_confident_lidar(depth_m)) for camera, depth_m in zip(CAMERAS, depths_m, strict=True)]
    )
    harness.run("normals")
    harness.stub_fuse_stage(
        fused_m or depths_m, [np.broadcast_to(-WALL_NORMAL, (*SHAPE, 3))] * len(CAMERAS), voxel_m=0.015
    )
    return harness


def load_renderer(harness):
    return LabelRenderer(*Splat.load(harness.get_file_path("fit", "splat.safetensors"), "cpu"))


def create_rectangle_renderer(*extents):
    """Return a renderer of upright rectangles that face the origin, each given as (min x, max x, z)."""
    points = [(x, y, z) for low, high, z in extents for x in np.arange(low, high, 0.01) for y in np.arange(-2, 2, 0.01)]
    rows = create_gaussians_from_vertices(np.c_[points, np.tile([0, 0, -1, 0.5, 0.5, 0.5], (len(points), 1))], 0.02)
    rows[:, LOG_TANGENT_SCALE] += 0.4  # enough overlap to be opaque, as after a fit
    return LabelRenderer(Splat.from_packed(torch.tensor(rows).float()), torch.ones(len(rows)))


def test_normal_prior_reduces_error_and_gate_rejects_outliers(tmp_path):
    rng = np.random.default_rng(0)
    noise_images_m = [
        cv2.resize(rng.normal(0, 0.02, (16, 21)), PINHOLE.size, interpolation=cv2.INTER_CUBIC) for _ in CAMERAS
    ]
    harness = create_wall_harness(tmp_path, [(2 + noise_m).astype(np.float32) for noise_m in noise_images_m])
    prior = np.tile(WALL_NORMAL, (*SHAPE, 1))
    prior[:, 100:] = Rotation.from_euler("x", 60, degrees=True).apply(WALL_NORMAL)
    harness.stub_stage_images("normals", "normals", [codecs.encode_normals(prior)] * len(CAMERAS))

    def measure_normal_errors(**settings):
        harness.run("fit", max_passes=50, **settings)
        angles = compute_angles_degrees(load_renderer(harness)(CAMERAS[2]).normals, WALL_NORMAL)[10:-10]
        return angles[:, 10:85].mean(), angles[:, 115:-10].mean()

    no_prior = measure_normal_errors(prior_weight=0)
    gated = measure_normal_errors()
    ungated = measure_normal_errors(prior_gate_degrees=180)
    assert gated[0] < 0.7 * no_prior[0]
    assert gated[1] < 1.25 * no_prior[1]
    assert ungated[1] > 3 * gated[1]


def test_unobserved_region_stays_unlabelled(tmp_path):
    depths_m = [compute_plane_depth_m(camera, WALL_NORMAL, 2) for camera in CAMERAS]
    for depth_m in depths_m:
        depth_m[40:90, 60:120] = 0
    harness = create_wall_harness(tmp_path, depths_m)
    harness.run("fit")
    labels = load_renderer(harness)(CAMERAS[2])
    for image in (labels.depth_m, labels.normals, labels.confidence):
        assert not image[48:82, 72:108].any()
    np.testing.assert_allclose(labels.depth_m[5:35], 2, atol=0.003)
    assert labels.confidence[5:35].min() > 0


@pytest.mark.parametrize(("settings", "limit"), [({"max_gaussians": 500}, 500), ({"max_memory_gb": 0.01}, 3600)])
def test_limits_bound_gaussian_count_and_preserve_coverage(tmp_path, settings, limit):
    harness = create_wall_harness(tmp_path, [compute_plane_depth_m(camera, WALL_NORMAL, 3) for camera in CAMERAS])
    assert harness.run("fit", steps=0)["gaussians"] > limit
    assert harness.run("fit", steps=20, **settings)["gaussians"] <= limit
    assert (load_renderer(harness)(CAMERAS[2]).depth_m > 0).mean() > 0.97


def test_sparse_adam_matches_adam_per_row():
    gradients = torch.randn(6, 2, 3, generator=torch.Generator().manual_seed(0))
    parameters = torch.zeros(2, 3)
    adam = SparseAdam(torch.zeros(2, 3))
    rows = [torch.zeros(3, requires_grad=True) for _ in range(2)]
    dense_adam = torch.optim.Adam(rows, lr=1, betas=(0.9, 0.99), eps=1e-12)
    for step, gradient in enumerate(gradients):
        visible_rows = torch.tensor([0, 1] if step % 2 else [0])
        update, state = compute_adam_update([tensor[visible_rows] for tensor in adam.state], gradient[visible_rows])
        parameters[visible_rows] -= update
        for tensor, updated_rows in zip(adam.state, state, strict=True):
            tensor[visible_rows] = updated_rows
        rows[0].grad = gradient[0]
        rows[1].grad = gradient[1] if step % 2 else None
        dense_adam.step()
    torch.testing.assert_close(parameters, torch.stack(rows).detach())


def test_occlusion_boundary_has_no_mixed_depth():
    depth_m = create_rectangle_renderer((-1, 0, 1.0), (-2, 2, 2.0))(create_camera_at()).depth_m
    assert (depth_m > 0).all()
    assert (np.minimum(abs(depth_m - 1), abs(depth_m - 2)) < 0.04).all()


def test_back_faces_are_unlabelled():
    rear_camera = replace(
        create_camera_at(), world_from_camera=make_se3_matrix(Rotation.from_euler("y", np.pi), np.array([0, 0, 4.0]))
    )
    assert not create_rectangle_renderer((-2, 2, 2.0))(rear_camera).depth_m.any()


def test_masks_colour_outliers():
    labels = create_rectangle_renderer((-2, 2, 2.0))(create_camera_at())
    rgb = GREY // 2
    rgb[40:80, 40:80] = (200, 30, 30)
    masked = labels.mask_colour_outliers(rgb)
    assert not masked.depth_m[44:76, 44:76].any()
    assert not masked.confidence[44:76, 44:76].any()
    assert (masked.depth_m[:, 90:] > 0).all()


def test_ply_has_standard_3dgs_layout(tmp_path):
    splat = Splat.from_packed(torch.rand(50, PARAMETER_COUNT, generator=torch.Generator().manual_seed(0)))
    splat.save_ply(tmp_path / "splat.ply")
    cloud = o3d.t.io.read_point_cloud(str(tmp_path / "splat.ply")).point
    np.testing.assert_array_equal(cloud.positions.numpy(), splat.means)
    np.testing.assert_allclose(0.5 + 0.28209479 * cloud.f_dc.numpy(), splat.colours, atol=1e-6)
    np.testing.assert_array_equal(cloud.opacity.numpy(), splat.opacity_logits)
    np.testing.assert_allclose(cloud.scale.numpy(), splat.log_scales.exp(), rtol=1e-6)
    rotations = Rotation.from_quat(cloud.rot.numpy(), scalar_first=True)
    np.testing.assert_allclose(rotations.apply([0, 0, 1]), cloud.normals.numpy(), atol=1e-5)


def test_translucent_foreground_yields_dominant_layer_depth():
    points = [(x, y, z) for z in (1.0, 2.0) for x in np.arange(-2, 2, 0.02) for y in np.arange(-2, 2, 0.02)]
    rows = create_gaussians_from_vertices(
        np.c_[points, np.tile([0, 0, -1, 0.5, 0.5, 0.5], (len(points), 1))] + 0.001, 0.02
    )
    rows[:, LOG_TANGENT_SCALE] += 0.4
    for logit, expected_m in ((-1.0, 1), (-3.0, 2)):
        rows[rows[:, MEAN_OFFSET + 2] < 1.5, OPACITY_LOGIT] = logit
        labels = LabelRenderer(Splat.from_packed(torch.tensor(rows).float()), torch.ones(len(rows)))(create_camera_at())
        np.testing.assert_allclose(labels.depth_m, expected_m, atol=0.01)


def test_constrained_gaussians_move_only_within_their_plane():
    normal = np.array([0.36, 0.48, -0.8])
    initial = torch.tensor(
        create_gaussians_from_vertices(np.c_[np.eye(3), np.tile([*normal, 0, 0, 0], (3, 1))], 0.1)
    ).float()
    moved = initial + 0.1 * torch.randn(initial.shape, generator=torch.Generator().manual_seed(0))
    planes = PlaneConstraints(initial[:2]).pad_planes(3)
    projected = moved.clone()
    projected[:, MEAN], projected[:, QUATERNION] = project_onto_planes(moved[:, MEAN], moved[:, QUATERNION], planes)
    np.testing.assert_allclose((projected - initial)[:2, MEAN].numpy() @ normal, 0, atol=1e-6)
    np.testing.assert_allclose(compute_gaussian_normals(projected[:2, QUATERNION]), [normal] * 2, atol=1e-5)
    assert ((projected - initial)[:2, : QUATERNION.stop].abs() > 1e-4).all()
    assert projected[2].equal(moved[2])


def test_confidence_drops_at_edges_single_views_and_normal_conflicts(tmp_path):
    depths_m = [compute_plane_depth_m(camera, WALL_NORMAL, 2) for camera in CAMERAS]
    for index, (camera, depth_m) in enumerate(zip(CAMERAS, depths_m, strict=True)):
        depth_m[:30] *= index == 0
        depth_m[camera.unproject_depth(depth_m * 0.75)[..., 0] < -0.5] = 1.5
    harness = create_wall_harness(tmp_path, depths_m)
    prior = np.tile(WALL_NORMAL, (*SHAPE, 1))
    prior[:, 120:] = Rotation.from_euler("x", 60, degrees=True).apply(WALL_NORMAL)
    harness.stub_stage_images("normals", "normals", [codecs.encode_normals(prior)] * len(CAMERAS))
    harness.run("fit", steps=0)
    confidence = load_renderer(harness)(CAMERAS[2]).confidence
    edge = confidence[50:100, 25:45].min(1)
    single_view = confidence[5:20, 60:100]
    conflicting = confidence[50:100, 130:160]
    assert confidence[50:100, 60:100].mean() > 15 + max(edge.mean(), single_view.mean(), conflicting.mean())


def test_torch_fit_is_accurate_and_matches_numba_fit(tmp_path, monkeypatch):
    """Run the step that a GPU runs, with autograd losses and torch Adam, from a biased and misoriented mesh."""
    step_count = 60
    normal = Rotation.from_euler("y", 6, degrees=True).apply(WALL_NORMAL)  # within what 60 steps can rotate
    depths_m = [compute_plane_depth_m(camera, normal, 2) for camera in CAMERAS]
    biased_m = [compute_plane_depth_m(camera, normal, 1.994) for camera in CAMERAS]
    harness = create_wall_harness(tmp_path, depths_m, fused_m=biased_m)
    biased_mesh = harness.manifests["fuse"].files["mesh.safetensors"]
    harness.stub_fuse_stage(depths_m, [np.broadcast_to(-normal, (*SHAPE, 3))] * len(CAMERAS), voxel_m=0.015)
    harness.manifests["fuse"].files["mesh.safetensors"] = biased_mesh
    harness.stub_stage_images(
        "normals", "normals", [codecs.encode_normals(np.tile(normal, (*SHAPE, 1)))] * len(CAMERAS)
    )

    def fit_and_render(steps):
        harness.run("fit", steps=steps)
        return load_renderer(harness)(CAMERAS[2])

    initial = fit_and_render(0)
    numba_labels = fit_and_render(step_count)
    torch_step = Mock(wraps=GaussianParameters.run_training_step)
    monkeypatch.setattr(step_runner, "run_training_step", torch_step)
    torch_labels = fit_and_render(step_count)

    assert torch_step.call_count == step_count
    assert abs(initial.depth_m - depths_m[2]).mean() > 0.005
    assert compute_angles_degrees(initial.normals, normal).mean() > 5
    assert (torch_labels.depth_m > 0).all()
    assert abs(torch_labels.depth_m - depths_m[2]).mean() < 0.001
    assert compute_angles_degrees(torch_labels.normals, normal).mean() < 1.5
    assert abs(torch_labels.depth_m - numba_labels.depth_m).mean() < 0.0003
    assert compute_angles_degrees(torch_labels.normals, numba_labels.normals).mean() < 1
