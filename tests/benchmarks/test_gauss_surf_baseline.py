"""The gauss-surf baseline."""

from pathlib import Path

import numpy as np
import pytest
import torch
from scipy.spatial.transform import Rotation
from torch import Tensor

from benchmarks.accuracy.tsdf import fuse_unweighted_tsdf
from benchmarks.gauss_surf_baseline import BaselineSplat, losses, schedule
from benchmarks.gauss_surf_baseline.colours import DenseShColours
from benchmarks.gauss_surf_baseline.densification import DensityController
from benchmarks.gauss_surf_baseline.inputs import BaselineTrainingView, get_training_camera
from benchmarks.gauss_surf_baseline.lazy_colours import LazyShColours
from benchmarks.gauss_surf_baseline.parameters import find_visible_indices, initialize_geometry, transform_to_camera
from benchmarks.gauss_surf_baseline.rendering import ScreenSpaceStatistics, render_training_view
from benchmarks.gauss_surf_baseline.trainer import BaselineTrainer
from splatlabel.common.geometry.camera import Camera, Pinhole
from splatlabel.common.geometry.raycast import Raycaster
from splatlabel.common.scan.frames import Frame
from splatlabel.common.splat.gaussians import LOG_SCALE, OPACITY_LOGIT, QUATERNION
from splatlabel.common.splat.raster import rasterise

WORLD_FROM_CAMERA = np.eye(4)
WORLD_FROM_CAMERA[:3, :3] = Rotation.from_rotvec([0.3, -0.5, 0.2]).as_matrix()
WORLD_FROM_CAMERA[:3, 3] = [0.2, -0.1, 0.4]
CAMERA = Camera(Pinhole(80, 80, 19.5, 14.5, 40, 30), WORLD_FROM_CAMERA)
NORMAL = np.array([0.6, 0, 0.8], np.float32)
PLANE_DEPTH_M = 0.8 / (CAMERA.pinhole.compute_rays() @ NORMAL)


@pytest.fixture(autouse=True)
def _seed_torch() -> None:
    torch.manual_seed(0)


def create_plane_parameters() -> Tensor:
    return initialize_geometry(CAMERA.unproject_depth(PLANE_DEPTH_M).reshape(-1, 3), torch.Generator().manual_seed(0))


def test_schedule_matches_gauss_surf() -> None:
    assert schedule.get_densification_steps(1221) == [*range(1400, 3000, 100), *range(4400, 5500, 100)]
    assert len(schedule.get_densification_steps(1221)) == 27
    assert schedule.get_densification_steps(2801) == []
    frame = Frame(stream="wide", time_ns=0, camera=CAMERA)
    cameras = [
        get_training_camera(frame, scale=1, downscale=schedule.get_downscale_factor(step))
        for step in (2999, 3000, 6000)
    ]
    assert [camera.pinhole.size for camera in cameras] == [(480, 360), (960, 720), (1920, 1440)]
    weights_by_step = [schedule.get_loss_weights(step, 2.0) for step in (1399, 1400, 2274, 5999)]
    assert [weights.normal_prior for weights in weights_by_step] == pytest.approx([0, 1 / 875, 1, 1])
    assert [weights.consistency for weights in weights_by_step] == pytest.approx([0, 0.5 / 875, 0.5, 0.55])
    assert [weights.anisotropy for weights in weights_by_step] == [0, 0.1, 0, 0]
    assert schedule.get_position_learning_rate_m(7000, 2.0) == pytest.approx(3.2e-6)


def test_slanted_plane_renders_exact_depth(tmp_path: Path) -> None:
    parameters = create_plane_parameters()
    rotation = Rotation.align_vectors(WORLD_FROM_CAMERA[:3, :3] @ -NORMAL, [0, 1, 0])[0]
    parameters[QUATERNION] = torch.tensor(rotation.as_quat(scalar_first=True))[:, None]
    parameters[LOG_SCALE][1] -= 3
    BaselineSplat(geometry_parameters=parameters, sh_coefficients=torch.zeros(parameters.shape[1], 3, 16)).save(
        tmp_path / "splat"
    )
    splat = BaselineSplat.load(tmp_path / "splat", "cpu")
    depth_m, normals = splat.render(CAMERA)
    assert abs(depth_m - PLANE_DEPTH_M).max() < 1e-5
    assert abs(normals - NORMAL).max() < 1e-5
    assert not any(
        image.any() for image in splat.render(Camera(CAMERA.pinhole, WORLD_FROM_CAMERA @ np.diag([-1, 1, -1, 1])))
    )


def test_gradients_match_rasteriser_and_absolute_gradients_sum_per_pixel() -> None:
    pinhole = Pinhole(80, 80, 3, 2, 6, 5)
    parameters = create_plane_parameters()
    parameters = parameters[:, find_visible_indices(parameters, Camera(pinhole, WORLD_FROM_CAMERA))]
    parameters[LOG_SCALE] += 0.3 * torch.randn(3, parameters.shape[1])
    rgb = torch.rand(parameters.shape[1], 3, requires_grad=True)
    d_image = torch.randn(8, 5, 6)
    gaussians = transform_to_camera(parameters.requires_grad_(), CAMERA)
    image, get_statistics = render_training_view(gaussians, rgb, pinhole)
    reference = rasterise(
        *gaussians.rasteriser_inputs, torch.cat([rgb, torch.ones(len(rgb), 1), gaussians.planes.T], 1), pinhole
    )
    actual_gradients, expected_gradients = (
        torch.autograd.grad(x, (parameters, rgb), d_image, retain_graph=True) for x in (image, reference)
    )
    torch.testing.assert_close(actual_gradients, expected_gradients, rtol=1e-3, atol=1e-3)
    abs_gradients = get_statistics().abs_gradients_per_px
    expected = torch.zeros(len(rgb), 2)
    for y, x in np.ndindex(5, 6):
        (d_means,) = torch.autograd.grad(reference[:4, y, x], gaussians.means_m, d_image[:4, y, x], retain_graph=True)
        expected += (d_means[:2] * gaussians.means_m[2] / 80).T.abs().detach()
    # A 3D translation also shears the projected ellipse slightly, so the two are not exactly equal.
    assert (abs_gradients - expected).abs().sum() < 0.02 * expected.sum()


def test_lazy_colours_match_dense_adam() -> None:
    rgb = torch.rand(30, 3)
    dense = DenseShColours(rgb)
    lazy = LazyShColours(rgb, steps=3100)
    for step in range(2960, 3040):
        indices = torch.randperm(30)[:5]
        offsets_m = torch.randn(3, 5)
        d_rgb = 1e-5 * torch.randn(5, 3)
        torch.testing.assert_close(
            lazy.compute_rgb(indices, offsets_m, step), dense.compute_rgb(indices, offsets_m, step)
        )
        torch.testing.assert_close(
            lazy.apply_gradient(d_rgb, step), dense.apply_gradient(d_rgb, step), rtol=1e-3, atol=1e-10
        )
        if step == 3010:
            for colours in (dense, lazy):
                colours.reindex_gaussians(torch.arange(30) % 20, unchanged_count=20, step_count=step + 1)
    torch.testing.assert_close(lazy.get_coefficients(3040), dense.get_coefficients(3040))


def test_analytic_gradients_match_autograd() -> None:
    x, y = torch.rand(3, 16, 18, requires_grad=True), torch.rand(3, 16, 18)
    window = (-(torch.arange(-5, 6) ** 2) / 4.5).softmax(0)
    moments = torch.stack([x, y, x * x, y * y, x * y]).flatten(0, 1)[:, None]
    mean_x, mean_y, mean_xx, mean_yy, mean_xy = torch.conv2d(moments, window.outer(window)[None, None]).split(3)
    luminance = (2 * mean_x * mean_y + 1e-4) / (mean_x**2 + mean_y**2 + 1e-4)
    contrast = (2 * (mean_xy - mean_x * mean_y) + 9e-4) / (mean_xx + mean_yy - mean_x**2 - mean_y**2 + 9e-4)
    reference = luminance * contrast
    torch.testing.assert_close(losses.compute_ssim(x, y), reference.mean())
    torch.testing.assert_close(
        torch.autograd.grad(losses.compute_ssim(x, y), x), torch.autograd.grad(reference.mean(), x)
    )

    log_scales = torch.randn(3, 50, requires_grad=True)
    gradient = torch.zeros(3, 50)
    minimum, median, maximum = log_scales.exp().sort(0).values
    (minimum.mean() / 2 + 0.1 * (maximum / median - 2).relu().mean()).backward()
    losses.add_regulariser_gradients(log_scales.detach(), gradient, schedule.get_loss_weights(1400, 2.0))
    torch.testing.assert_close(gradient, log_scales.grad)


def test_densification_clones_splits_and_prunes() -> None:
    # In order: low gradient; small with a high gradient; large with a high gradient; low opacity; large 2D radius.
    parameters = create_plane_parameters()[:, :5].clone()
    parameters[LOG_SCALE] = torch.tensor([0.005, 0.005, 0.02, 0.005, 0.005]).log()
    parameters[OPACITY_LOGIT] = torch.tensor([0, 0, 0, -3, 0])
    controller = DensityController(parameters)
    abs_gradients = torch.tensor([0, 1e-4, 1e-4, 0, 0]).expand(2, -1).T
    statistics = ScreenSpaceStatistics(radii_px=torch.tensor([1, 1, 1, 1, 7]), abs_gradients_per_px=abs_gradients)
    controller.accumulate_statistics(torch.arange(5), statistics, CAMERA.pinhole)
    early, late = (
        controller.densify_and_prune(parameters, step=step, scene_scale_m=1, generator=torch.Generator())
        for step in (600, 3600)
    )
    assert (early.parent_indices.tolist(), early.unchanged_count) == ([0, 1, 1, 2, 4, 2, 4], 2)
    assert late.parent_indices.tolist() == [0, 1, 1, 2, 2]
    assert late.geometry_parameters[LOG_SCALE][0].exp().tolist() == pytest.approx([0.005] * 3 + [0.0125] * 2)


def test_training_reduces_loss_on_fused_plane() -> None:
    rgb = np.broadcast_to(np.linspace(50, 200, 40).astype(np.uint8)[:, None], (30, 40, 3)).copy()
    mesh = fuse_unweighted_tsdf([(CAMERA, PLANE_DEPTH_M, rgb)])
    raycast_depth_m = Raycaster(mesh).render_depth(CAMERA)
    assert (raycast_depth_m > 0).mean() > 0.7
    assert abs((raycast_depth_m - PLANE_DEPTH_M)[raycast_depth_m > 0].mean()) < 0.001
    prior = torch.from_numpy(NORMAL)[:, None, None].expand(3, 30, 40)
    view = BaselineTrainingView(
        camera=CAMERA, rgb=torch.tensor(rgb).permute(2, 0, 1), depth_m=torch.tensor(PLANE_DEPTH_M), normal_prior=prior
    )
    trainer = BaselineTrainer(mesh, scene_scale_m=1.0, training_view_count=1, steps=2600, device="cpu")
    loss_history = [float(trainer.train_step(step, view)) for step in range(2460, 2540)]
    assert loss_history[-1] < 0.5 * loss_history[0]
    assert len(trainer) != len(mesh.vertices_m)
    assert np.median(abs(trainer.export_splat(2540).render(CAMERA)[0] - PLANE_DEPTH_M)) < 0.005
