"""Training steps as CUDA graph replays. The host reads from the device once for each batch of steps."""

from collections.abc import Mapping
from copy import deepcopy
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from splatlabel.common.kernels.self_check import require_close, run_self_check
from splatlabel.common.splat.gaussians import Splat
from splatlabel.common.splat.packed_camera import PackedCamera, pack_camera
from splatlabel.common.splat.raster.graph_cache import RasterGraphCache
from splatlabel.common.splat.raster.static import StaticRasteriser
from splatlabel.stages.fit.cuda.step import pack_weights, run_static_step
from splatlabel.stages.fit.parameters import GaussianParameters
from splatlabel.stages.fit.step_runner import EagerStepRunner, StepRunner, TrainingStep
from splatlabel.stages.fit.targets import TrainingView

STEPS_PER_BATCH = 64
_GRADIENT_TOLERANCE = 0.05  # relative; rounding moves a few pixels across the thresholds of the losses
_UPDATE_TOLERANCE = 0.01  # fraction of the learning rate


def create_step_runner(parameters: GaussianParameters, probe_step: TrainingStep) -> StepRunner:
    """Return a `GraphStepRunner` if it reproduces the eager result of `probe_step`, and otherwise the eager runner."""
    runner = GraphStepRunner(parameters)
    initial_state = [tensor.clone() for tensor in parameters.state]
    is_correct = run_self_check("fit", partial(_compare_with_eager, runner, parameters, initial_state, probe_step))
    _restore_state(parameters, initial_state)
    return runner if is_correct else EagerStepRunner(parameters)


class GraphStepRunner:
    """A step that exceeds the rasteriser's capacity changes nothing, and is repeated at the end of its batch."""

    def __init__(self, parameters: GaussianParameters) -> None:
        self._parameters = parameters
        self._graphs = RasterGraphCache(parameters.values.device)
        self._pending: list[tuple[TrainingStep, Tensor]] = []

    def run_step(self, step: TrainingStep) -> None:
        self._launch_step(step)
        if len(self._pending) >= STEPS_PER_BATCH:
            self.complete_pending_steps()

    def finish_steps(self) -> None:
        self.complete_pending_steps()
        self._graphs.release_graphs()

    def complete_pending_steps(self) -> None:
        """Wait for the launched steps, and repeat those that exceeded the capacity."""
        while self._pending:
            steps, capacities = zip(*self._pending, strict=True)
            self._pending.clear()
            overflows = [pair for pair in zip(steps, torch.stack(capacities).tolist(), strict=True) if pair[1]]
            for step, capacity in overflows:
                self._graphs.reserve_capacity(step.view.camera.pinhole.size, capacity)
            for step, _ in overflows:
                self._launch_step(step)

    def _launch_step(self, step: TrainingStep) -> None:
        view = step.view
        inputs = {
            **_get_images(view),
            "packed_camera": pack_camera(view.camera),
            "packed_weights": pack_weights(step.weights),
            "learning_rates": step.learning_rates,
        }
        function = partial(_run_on_inputs, self._parameters, view)
        (required_capacity,) = self._graphs.run_graph(function, view.camera.pinhole.size, inputs)
        self._pending.append((step, required_capacity.clone()))


def _get_images(view: TrainingView) -> dict[str, Tensor]:
    return {name: value for name, value in vars(view).items() if isinstance(value, Tensor)}


def _run_on_inputs(
    parameters: GaussianParameters, template: TrainingView, rasteriser: StaticRasteriser, inputs: Mapping[str, Tensor]
) -> tuple[Tensor]:
    images: dict[str, Any] = {name: inputs[name] for name in _get_images(template)}
    view, camera = replace(template, **images), PackedCamera(inputs["packed_camera"])
    return (run_static_step(parameters, rasteriser, view, camera, inputs["packed_weights"], inputs["learning_rates"]),)


def _restore_state(parameters: GaussianParameters, state: list[Tensor]) -> None:
    for tensor, saved in zip(parameters.state, state, strict=True):
        tensor.copy_(saved)


def _compare_with_eager(
    runner: GraphStepRunner, parameters: GaussianParameters, initial_state: list[Tensor], step: TrainingStep
) -> None:
    expected = deepcopy(parameters)
    EagerStepRunner(expected).run_step(step)
    for _ in range(2):  # the first run captures the graph, and the second replays it
        _restore_state(parameters, initial_state)
        runner.run_step(step)
        runner.complete_pending_steps()
    actual_moments, expected_moments = (vars(Splat.from_packed(p.optimiser.state[0])) for p in (parameters, expected))
    for name, moment in expected_moments.items():
        error = (actual_moments[name] - moment).norm() / moment.norm().clamp_min(1e-12)
        require_close(f"the gradient of {name}", float(error), _GRADIENT_TOLERANCE)
    # The median, because Adam turns a gradient that is only rounding error into a full step.
    is_updated = (expected.values != initial_state[0]).any(1)
    errors = (parameters.values - expected.values)[is_updated].abs().cpu() / step.learning_rates
    require_close("the parameter update", float(errors.median()) if len(errors) else 0, _UPDATE_TOLERANCE)
