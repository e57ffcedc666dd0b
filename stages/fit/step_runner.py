"""The interface between the training schedule and the code that executes its steps."""

from dataclasses import dataclass
from typing import Protocol

from torch import Tensor

from splatlabel.common.splat.gaussians import MEAN
from splatlabel.common.splat.surface import DevicePose, find_visible_gaussians
from splatlabel.stages.fit.cpu.step import run_training_step
from splatlabel.stages.fit.losses import LossWeights
from splatlabel.stages.fit.parameters import GaussianParameters
from splatlabel.stages.fit.targets import TrainingView


@dataclass(frozen=True, eq=False)
class TrainingStep:
    view: TrainingView
    weights: LossWeights
    learning_rates: Tensor
    """(14,) on the host, one for each packed parameter."""


class StepRunner(Protocol):
    def run_step(self, step: TrainingStep) -> None:
        """Run `step`, or queue it."""

    def finish_steps(self) -> None:
        """Complete the queued steps. Afterwards, the parameters may be read."""


class EagerStepRunner:
    """Runs each step at once on the visible Gaussians: in Numba kernels on a CPU, and in eager PyTorch on a GPU."""

    def __init__(self, parameters: GaussianParameters) -> None:
        self._parameters = parameters

    def run_step(self, step: TrainingStep) -> None:
        parameters, camera = self._parameters, step.view.camera
        pose = DevicePose.from_camera(camera, parameters.values.device)
        rows = find_visible_gaussians(parameters.values[:, MEAN], parameters.max_radii_m, pose, camera.pinhole)
        if len(rows):
            run = GaussianParameters.run_training_step if rows.is_cuda else run_training_step
            run(parameters, rows, pose, step.view, step.weights, step.learning_rates.to(rows.device))

    def finish_steps(self) -> None:
        """No step is ever queued."""
