"""Both rasteriser backends against the plain PyTorch reference."""

import numpy as np
import pytest
import torch
from scipy.spatial.transform import Rotation

from splatlabel.common.geometry.camera import Camera
from splatlabel.common.geometry.trajectory import make_se3_matrix
from splatlabel.common.splat.gaussians import Splat
from splatlabel.common.splat.label_renderer import LabelRenderer
from splatlabel.common.splat.raster import rasterise
from splatlabel.stages.fit.initialization import create_gaussians_from_vertices
from tests.support import reference_rasteriser as reference
from tests.support.stage_harness import PINHOLE, compute_angles_degrees, compute_plane_depth_m


@pytest.mark.parametrize(("seed", "channel_count"), [(0, 8), (1, 10), (2, 1)])
def test_values_and_gradients_match_the_reference_and_the_cpu(device, seed, channel_count):
    gaussians = reference.create_random_gaussians(seed, channel_count=channel_count)
    actual = reference.compute_image_and_gradients(rasterise, [tensor.to(device) for tensor in gaussians])
    tolerance = 1e-4 if device == "cpu" else 3e-3  # gsplat uses fast math, and recovers transmittance by division
    expected = reference.compute_image_and_gradients(reference.rasterise, [tensor.double() for tensor in gaussians])
    reference.assert_results_close(actual, expected, tolerance)
    reference.assert_results_close(actual, reference.compute_image_and_gradients(rasterise, gaussians), tolerance)


def test_an_empty_splat_renders_zeros(device):
    image = rasterise(*(tensor[:0].to(device) for tensor in reference.create_random_gaussians(0)), PINHOLE)
    assert image.shape == (8, PINHOLE.height, PINHOLE.width)
    assert not image.any()


@pytest.mark.parametrize("slant_degrees", [0, 35, 55])
def test_a_slanted_plane_renders_its_exact_depth_and_normal(device, slant_degrees):
    rotation = Rotation.from_rotvec([0.3, -0.2, 0.1])
    camera = Camera(PINHOLE, make_se3_matrix(rotation, np.array([0.2, -0.1, 0.3])))
    axes = (rotation * Rotation.from_euler("zx", [20, slant_degrees], degrees=True)).as_matrix()
    normal, origin = axes[:, 2], camera.position + rotation.apply([0, 0, 2])
    grid = np.stack(np.meshgrid(*[np.arange(-6, 6, 0.04)] * 2), -1).reshape(-1, 2)
    points = origin + grid @ axes[:, :2].T
    rows = create_gaussians_from_vertices(np.c_[points, np.tile([*-normal, 0.5, 0.5, 0.5], (len(points), 1))], 0.08)
    splat = Splat.from_packed(torch.tensor(rows, dtype=torch.float32, device=device))
    labels = LabelRenderer(splat, torch.ones(len(splat), device=device))(camera)
    np.testing.assert_allclose(labels.depth_m, compute_plane_depth_m(camera, normal, origin @ normal), rtol=2e-5)
    assert compute_angles_degrees(labels.normals, rotation.inv().apply(normal)).max() < 0.01
