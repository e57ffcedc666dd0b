"""The CUDA graph paths of `fit` and `render` against the eager ones. A CPU emulates the graphs and gsplat."""

from copy import deepcopy
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch
from scipy.spatial.transform import Rotation
from torch.utils._python_dispatch import TorchDispatchMode

from splatlabel.common.geometry.camera import Camera
from splatlabel.common.geometry.trajectory import make_se3_matrix
from splatlabel.common.splat.gaussians import Splat
from splatlabel.common.splat.label_renderer import LabelRenderer
from splatlabel.common.splat.raster import graph_cache
from splatlabel.common.splat.raster.static import StaticRasteriser
from splatlabel.stages.fit.cuda import runner, step
from splatlabel.stages.fit.losses import LossWeights
from splatlabel.stages.fit.parameters import GaussianParameters
from splatlabel.stages.fit.step_runner import EagerStepRunner, TrainingStep
from splatlabel.stages.fit.targets import TrainingView
from splatlabel.stages.render import graph_renderer
from tests.support import reference_rasteriser as reference
from tests.support.cuda_emulation import emulate_cuda

WEIGHTS = LossWeights(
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


@pytest.fixture(autouse=True)
def cuda_or_emulation(device, monkeypatch):
    """The initial capacity is too small for the test scene, so every test also covers the retry after an overflow."""
    monkeypatch.setattr(graph_cache, "_INITIAL_CAPACITY", 100)
    if device == "cpu":
        emulate_cuda(monkeypatch)
    with torch.compiler.set_stance("force_eager" if device == "cpu" else "default"):
        yield


def create_splat(device, seed=7):
    means, quaternions, scales, opacities, colours = reference.create_random_gaussians(seed, 600, 3)
    splat = Splat(means, quaternions, (scales / 2).log(), opacities[:, None].clamp_max(0.99).logit(), colours.abs())
    return Splat.from_packed(splat.to_packed().to(device))


def create_camera(index):
    """The pose and the focal length depend on `index`."""
    pose = make_se3_matrix(Rotation.from_rotvec([0.1, 0.1 * index - 0.2, 0.5]), np.array([0.2, 0.1, -0.1 * index]))
    return Camera(replace(reference.PINHOLE, fx=55.0 + 3 * index), pose)


def create_step(index, device):
    """The camera, the images, the weights and the learning rates depend on `index`."""
    camera, generator = create_camera(index), torch.Generator().manual_seed(index)
    noise = torch.rand(9, camera.pinhole.height, camera.pinhole.width, generator=generator).to(device)
    view = TrainingView(
        camera=camera,
        rgb=(255 * noise[:3]).byte(),
        depth_m=(1 + noise[3]) * (noise[3] > 0.1),
        depth_tolerance_m=(0.06 * noise[4] - 0.03).half(),
        normal_prior=(127 * torch.nn.functional.normalize(noise[5:8], dim=0)).char(),
        valid_mask=noise[8] > 0.1,
    )
    return TrainingStep(view, replace(WEIGHTS, colour=1 + index), torch.linspace(0.01, 0.1, 14) / (1 + index))


class OperatorRecorder(TorchDispatchMode):
    """Records the operators that Python dispatches, except views, which launch no kernel."""

    def __init__(self):
        super().__init__()
        self.operators = []

    def __torch_dispatch__(self, operator, _types, args=(), kwargs=None):
        if not operator.is_view:
            self.operators.append(operator)
        return operator(*args, **kwargs or {})

    def find_synchronising_operators(self):
        tags = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
        return {operator for operator in self.operators if tags & set(operator.tags)}


def rasterise_statically(capacity, *arguments):
    *gaussians, pinhole = arguments
    device = gaussians[0].device
    matrix = torch.tensor(pinhole.to_matrix(centre_offset=0.5), dtype=torch.float32, device=device)
    image, required_capacity = StaticRasteriser(pinhole.size, capacity, device)(gaussians, matrix)
    return image.permute(2, 0, 1), int(required_capacity)


def test_static_rasteriser_matches_the_reference_at_and_above_the_required_capacity(device):
    gaussians = reference.create_random_gaussians(0)
    expected = reference.compute_image_and_gradients(reference.rasterise, [tensor.double() for tensor in gaussians])
    gaussians = [tensor.to(device) for tensor in gaussians]
    _, pair_count = rasterise_statically(100, *gaussians, reference.PINHOLE)
    for capacity in (pair_count, 3 * pair_count):
        rasterise = partial(rasterise_statically, capacity)
        assert rasterise(*gaussians, reference.PINHOLE)[1] == 0
        actual = reference.compute_image_and_gradients(
            lambda *args, rasterise=rasterise: rasterise(*args)[0], gaussians
        )
        reference.assert_results_close(actual, expected, 3e-3)


def test_graph_steps_match_eager_steps(device):
    actual = GaussianParameters(create_splat(device), constrained_count=200)
    graph_runner = runner.GraphStepRunner(actual)
    for index in range(5):
        expected, training_step = deepcopy(actual), create_step(index, device)
        EagerStepRunner(expected).run_step(training_step)
        graph_runner.run_step(training_step)
        graph_runner.complete_pending_steps()
        assert actual.optimiser.state[2].equal(expected.optimiser.state[2])
        for moment, expected_moment in zip(actual.optimiser.state, expected.optimiser.state, strict=True):
            assert ((moment - expected_moment).norm(dim=0) < 0.02 * expected_moment.norm(dim=0)).all()
        # Adam turns a gradient that is only rounding error into a full step.
        assert ((actual.values - expected.values).abs() < 1e-4).float().mean(0).min() > 0.97


def test_a_replayed_step_dispatches_few_operators_and_does_not_synchronise(device):
    graph_runner = runner.GraphStepRunner(GaussianParameters(create_splat(device), constrained_count=200))
    training_step = create_step(0, device)
    graph_runner.run_step(training_step)
    graph_runner.complete_pending_steps()
    with OperatorRecorder() as recorder:
        graph_runner.run_step(training_step)
    assert 0 < len(recorder.operators) <= 10
    assert not recorder.find_synchronising_operators()


def test_the_self_check_selects_the_graph_runner_and_leaves_the_parameters_unchanged(device):
    parameters = GaussianParameters(create_splat(device), constrained_count=200)
    expected_state = deepcopy(parameters.state)
    assert isinstance(runner.create_step_runner(parameters, create_step(0, device)), runner.GraphStepRunner)
    assert all(map(torch.equal, parameters.state, expected_state))


def test_a_wrong_gradient_selects_the_eager_runner_with_a_warning(device, monkeypatch, caplog):
    compute_loss = step._compiled_image_loss
    monkeypatch.setattr(step, "_compiled_image_loss", lambda *arguments: 1.2 * compute_loss(*arguments))
    parameters = GaussianParameters(create_splat(device), constrained_count=200)
    expected_state = deepcopy(parameters.state)
    assert isinstance(runner.create_step_runner(parameters, create_step(0, device)), EagerStepRunner)
    assert all(map(torch.equal, parameters.state, expected_state))
    assert "fit: the compiled path failed its self-check (MismatchError: the gradient of means" in caplog.text


@pytest.mark.parametrize("has_compiler", [True, False])
def test_rendered_labels_match_the_eager_ones_in_order(device, monkeypatch, caplog, has_compiler):
    def fail_compilation(*_):
        raise RuntimeError("Failed to find C compiler")

    if not has_compiler:
        monkeypatch.setattr(graph_renderer, "_compiled_prepare", fail_compilation)
    monkeypatch.setattr(graph_renderer, "_MAX_QUEUED_VIEWS", 3)
    splat, cameras = create_splat(device), [create_camera(index) for index in range(5)]
    support = torch.linspace(0, 9, len(splat), device=device)
    rendered = list(graph_renderer.render_labels(splat, support, cameras))
    assert ("self-check" in caplog.text) != has_compiler
    for actual, expected in zip(rendered, map(LabelRenderer(splat, support), cameras), strict=True):
        assert (expected.depth_m > 0).mean() > 0.2
        for name, image in vars(expected).items():
            tolerance = 1 if image.dtype == np.uint8 else 2e-3
            assert np.isclose(getattr(actual, name), image, rtol=0, atol=tolerance).mean() > 0.99, name
