"""The training schedule: each step's view, resolution, loss weights and learning rates."""

import math
from collections.abc import Iterator, Sequence
from itertools import islice

import numpy as np
import torch

from splatlabel.common.kernels.cuda_graph import should_use_graphs
from splatlabel.common.progress import track
from splatlabel.common.scan.frames import Frame
from splatlabel.common.splat.gaussians import COLOUR, LOG_SCALE, MEAN, OPACITY_LOGIT, PARAMETER_COUNT, QUATERNION, Splat
from splatlabel.stages.fit import FitSettings, losses
from splatlabel.stages.fit.parameters import GaussianParameters
from splatlabel.stages.fit.step_runner import EagerStepRunner, StepRunner, TrainingStep
from splatlabel.stages.fit.targets import TrainingViewLoader

_LEARNING_RATES = ((MEAN, 3e-4), (QUATERNION, 4e-3), (LOG_SCALE, 0.02), (OPACITY_LOGIT, 0.1), (COLOUR, 0.02))
"""By packed field. The rate of the means is relative to the scan's median depth."""
_FINAL_LEARNING_RATE_FACTOR = 0.1
_WARM_UP_FRACTION = 0.2
_HALF_RESOLUTION_FRACTION = 0.5
_COVERAGE_WEIGHT = 0.6  # above any colour error, so that a hole along a sharp print never lowers the loss
_ULTRAWIDE_STEP_INTERVAL = 5
_ULTRAWIDE_DEPTH_WEIGHT = 0.1  # its depth is ray-cast from the mesh, so it is not an independent measurement


class Trainer:
    def __init__(
        self,
        initial_splat: Splat,
        frames: Sequence[Frame],
        settings: FitSettings,
        *,
        distance_m: float,
        constrained_count: int,
    ) -> None:
        self._frames = frames
        self._distance_m = distance_m
        self._settings = settings
        self._parameters = GaussianParameters(initial_splat, constrained_count=constrained_count)
        self._learning_rates = torch.empty(PARAMETER_COUNT)
        for columns, learning_rate in _LEARNING_RATES:
            self._learning_rates[columns] = learning_rate
        self._learning_rates[MEAN] *= distance_m

    @property
    def splat(self) -> Splat:
        return Splat.from_packed(self._parameters.values)

    @property
    def step_count(self) -> int:
        return min(self._settings.steps, self._settings.max_passes * len(self._frames))

    def fit(self, view_loader: TrainingViewLoader) -> None:
        requests = [
            (frame, self._get_image_size(step_index))
            for step_index, frame in enumerate(islice(self._iterate_frames(), self.step_count))
        ]
        views = view_loader.iterate_views(requests)
        runner: StepRunner | None = None
        for step_index, (frame, _) in enumerate(track(requests, "fit", self.step_count)):
            progress = step_index / self.step_count
            learning_rates = self._learning_rates * _FINAL_LEARNING_RATE_FACTOR**progress
            step = TrainingStep(next(views), self._compute_loss_weights(frame, progress), learning_rates)
            runner = runner or self._create_runner(step)
            runner.run_step(step)
        if runner:
            runner.finish_steps()

    def _create_runner(self, first_step: TrainingStep) -> StepRunner:
        if not should_use_graphs(self._parameters.values.device):
            return EagerStepRunner(self._parameters)
        from splatlabel.stages.fit.cuda.runner import create_step_runner  # imports gsplat and Dynamo

        return create_step_runner(self._parameters, first_step)

    def _get_image_size(self, step_index: int) -> int:
        return self._settings.image_size // (2 if step_index < _HALF_RESOLUTION_FRACTION * self.step_count else 1)

    def _iterate_frames(self) -> Iterator[Frame]:
        """Yield shuffled epochs. Ultrawide views cost more and add only colour, so they get fewer steps."""
        rng = np.random.default_rng(self._settings.seed)

        def iterate_epochs(frames: list[Frame]) -> Iterator[Frame]:
            while frames:
                yield from (frames[index] for index in rng.permutation(len(frames)))

        wide, ultrawide = (
            [frame for frame in self._frames if frame.stream == stream] for stream in ("wide", "ultrawide")
        )
        ultrawide_frames = iterate_epochs(ultrawide)
        for count, frame in enumerate(iterate_epochs(wide), 1):
            yield frame
            if ultrawide and count % (_ULTRAWIDE_STEP_INTERVAL - 1) == 0:
                yield next(ultrawide_frames)

    def _compute_loss_weights(self, frame: Frame, progress: float) -> losses.LossWeights:
        """Return the weights at `progress` in 0..1.

        During the warm-up, the surface is too noisy to reject outliers in the prior, which therefore ramps up ungated.
        """
        settings = self._settings
        depth_factor = 1 if frame.stream == "wide" else _ULTRAWIDE_DEPTH_WEIGHT
        return losses.LossWeights(
            colour=settings.colour_weight,
            depth_per_m=settings.depth_weight * depth_factor / self._distance_m,
            depth_tolerance_scale=settings.slack,
            coverage=_COVERAGE_WEIGHT,
            consistency=settings.consistency_weight,
            flatness_per_m=settings.flatness_weight / self._distance_m,
            anisotropy=settings.needle_weight,
            normal_prior=settings.prior_weight * min(1.0, progress / _WARM_UP_FRACTION),
            min_cosine=math.cos(math.radians(settings.prior_gate_degrees)) if progress >= _WARM_UP_FRACTION else -2,
        )
