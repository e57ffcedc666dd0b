"""Compare the Numba kernels with the torch implementation that a GPU runs."""

from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch
from scipy.spatial.transform import Rotation

from splatlabel.common.geometry.camera import Camera, Pinhole
from splatlabel.common.geometry.trajectory import make_se3_matrix
from splatlabel.common.splat import label_kernels, surface
from splatlabel.common.splat.gaussians import MEAN, PARAMETER_COUNT, Splat
from splatlabel.common.splat.surface import DevicePose, RenderedSurface, find_visible_gaussians, render_feature_sums
from splatlabel.stages.fit import losses
from splatlabel.stages.fit.cpu import loss_gradients, step
from splatlabel.stages.fit.parameters import GaussianParameters
from splatlabel.stages.fit.targets import TrainingView
from tests.support.reference_rasteriser import create_random_gaussians
from tests.support.stage_harness import create_camera_at

ZERO_WEIGHTS = losses.LossWeights(
    colour=0,
    depth_per_m=0,
    depth_tolerance_scale=0.7,
    coverage=0,
    consistency=0,
    flatness_per_m=0,
    anisotropy=0,
    normal_prior=0,
    min_cosine=0.99,
)


def create_noisy_view(width, height, *, has_prior_and_mask=True):
    """Return feature sums and a target: a noisy wall with a depth edge, low alpha, holes and grazing planes."""
    generator = torch.Generator().manual_seed(width)

    def sample_uniform(low, high, *channels):
        return torch.rand(*channels, height, width, generator=generator) * (high - low) + low

    alpha = sample_uniform(0.45, 1.5).clamp_max(1) * (sample_uniform(0, 1) > 0.03)
    normals = sample_uniform(-0.15, 0.15, 3)
    normals[2] += sample_uniform(0, 1) > 0.03
    depth_m = sample_uniform(1.99, 2.01) + (torch.arange(width) > width // 2)
    pinhole = Pinhole(40, 44, width / 2, height / 2.2, width, height)
    x, y = (torch.arange(width) - pinhole.cx) / pinhole.fx, (torch.arange(height)[:, None] - pinhole.cy) / pinhole.fy
    offsets = depth_m * (normals[0] * x + normals[1] * y + normals[2])
    target = TrainingView(
        camera=create_camera_at(pinhole=pinhole),
        rgb=sample_uniform(0, 256, 3).byte(),
        depth_m=(depth_m + sample_uniform(-0.02, 0.02)) * (sample_uniform(0, 1) > 0.1),
        depth_tolerance_m=sample_uniform(-0.03, 0.03).half(),
        normal_prior=(torch.tensor([5, -9, 126])[:, None, None] * (sample_uniform(0, 1) > 0.2)).char()
        if has_prior_and_mask
        else None,
        valid_mask=sample_uniform(0, 1) > 0.1 if has_prior_and_mask else None,
    )
    return torch.cat([normals, offsets[None], torch.ones_like(alpha)[None], sample_uniform(0, 0.7, 3)]) * alpha, target


@pytest.mark.parametrize("term", ["colour", "depth_per_m", "coverage", "consistency", "normal_prior"])
@pytest.mark.parametrize(("width", "height", "has_prior_and_mask"), [(70, 45, True), (12, 16, True), (48, 64, False)])
def test_loss_gradient_matches_autograd(term, width, height, has_prior_and_mask):
    (image, target) = create_noisy_view(width, height, has_prior_and_mask=has_prior_and_mask)
    weights = replace(ZERO_WEIGHTS, **{term: 1.3})
    actual = loss_gradients.compute_image_gradient(image, target, weights)
    loss = losses.compute_image_loss(
        RenderedSurface.from_feature_sums(image.requires_grad_(), target.camera.pinhole), target, weights
    )
    (expected,) = torch.autograd.grad(loss, image)
    assert expected.any() == (has_prior_and_mask or term != "normal_prior")
    torch.testing.assert_close(actual, expected, rtol=2e-3, atol=2e-4 * float(expected.abs().max()))


def create_random_scene():
    """Return Gaussians around a rotated camera, its training view, and its pose."""
    means, wxyz, scales, opacities, colours = create_random_gaussians(7, gaussian_count=600, channel_count=3)
    splat = Splat(means, wxyz, (scales / 2).log(), opacities[:, None].clamp_max(0.99).logit(), colours.abs())
    target = create_noisy_view(70, 45)[1]
    camera = Camera(
        target.camera.pinhole, make_se3_matrix(Rotation.from_rotvec([0.1, -0.3, 0.5]), np.array([0.2, 0.1, -0.1]))
    )
    return splat, replace(target, camera=camera), DevicePose.from_camera(camera, torch.device("cpu"))


def test_training_step_matches_autograd():
    (splat, target, pose) = create_random_scene()
    learning_rates = torch.linspace(0.01, 0.1, PARAMETER_COUNT)
    weights = losses.LossWeights(
        colour=1,
        depth_per_m=4,
        depth_tolerance_scale=1,
        coverage=0.1,
        consistency=0.3,
        flatness_per_m=5,
        anisotropy=0.1,
        normal_prior=0.3,
        min_cosine=-2,
    )
    actual, expected = (GaussianParameters(splat, constrained_count=200) for _ in range(2))
    for _ in range(3):
        rows = find_visible_gaussians(expected.values[:, MEAN], expected.max_radii_m, pose, target.camera.pinhole)
        assert 300 < len(rows) < 580
        step.run_training_step(actual, rows, pose, target, weights, learning_rates)
        expected.run_training_step(rows, pose, target, weights, learning_rates)
        for actual_tensor, expected_tensor in zip(actual.optimiser.state, expected.optimiser.state, strict=True):
            assert ((actual_tensor - expected_tensor).norm(dim=0) < 2e-3 * expected_tensor.norm(dim=0)).all()
        # Adam normalises a gradient that is only rounding error to a full step.
        assert ((actual.values - expected.values).abs() < 1e-4).float().mean(0).min() > 0.98
        for actual_tensor, expected_tensor in zip(
            (actual.values, *actual.optimiser.state), (expected.values, *expected.optimiser.state), strict=True
        ):
            actual_tensor.copy_(expected_tensor)


def test_culling_and_labels_match_torch():
    splat, target, pose = create_random_scene()
    pinhole = target.camera.pinhole.scale_to_size(600, 90)
    radii_m = surface.compute_gaussian_radii(splat)
    bounds = surface.compute_frustum_bounds(pinhole)
    rows = find_visible_gaussians(splat.means, radii_m, pose, pinhole)
    assert rows.equal(surface.is_in_frustum(*pose.transform_to_camera(splat.means), radii_m, bounds).nonzero()[:, 0])
    build_features = partial(label_kernels.build_blend_features, colours=splat[rows].colours, uncertainty=radii_m[rows])
    image = render_feature_sums(splat[rows], pose, pinhole, build_features)
    actual = label_kernels.compute_label_pixels_cpu(image, pinhole)
    expected = label_kernels.compute_label_pixels_torch(image, pinhole)
    assert 0.2 < (expected.depth_m > 0).float().mean() < 0.99
    for actual_tensor, expected_tensor in zip(actual, expected, strict=True):
        assert (
            torch.isclose(actual_tensor.float(), expected_tensor.float(), rtol=1e-3, atol=1e-3).float().mean() > 0.998
        )
