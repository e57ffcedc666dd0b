"""The baseline's training loop."""

import random
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from benchmarks.gauss_surf_baseline import schedule
from benchmarks.gauss_surf_baseline.inputs import BaselineInputs
from benchmarks.gauss_surf_baseline.splat import BaselineSplat
from benchmarks.gauss_surf_baseline.trainer import SEED, BaselineTrainer
from splatlabel.common.pipeline.job import Job
from splatlabel.common.progress import log, track
from splatlabel.common.scan.frames import Frame

_LOG_INTERVAL = 500


def fit_baseline(job: Job[Any], *, scale: float, device: str, steps: int = schedule.STEP_COUNT) -> BaselineSplat:
    """Fit a splat to the results of `select`, `depth` and `normals`, at `scale` times the baseline's resolutions."""
    from benchmarks.gauss_surf_baseline.fusion import fuse_surface  # imports Open3D, which GPU hosts lack

    inputs = BaselineInputs(job, fuse_surface(job, scale=scale), scale=scale, device=device)
    trainer = create_trainer(inputs, steps=steps, device=device)
    frames = iter_shuffled_frames(inputs.frames)
    torch.set_flush_denormal(True)  # the Adam moments of invisible Gaussians decay into denormals, which are slow
    try:
        for step in track(range(steps), "baseline fit", steps):
            loss = trainer.train_step(step, inputs.get_view(next(frames), schedule.get_downscale_factor(step)))
            if step % _LOG_INTERVAL == 0:
                log.info("  baseline fit: step %d, loss %.4f, %d Gaussians", step, loss, len(trainer))
    finally:
        torch.set_flush_denormal(False)
    return trainer.export_splat(steps)


def create_trainer(inputs: BaselineInputs, *, steps: int, device: str) -> BaselineTrainer:
    torch.set_flush_denormal(False)  # if the caller left it enabled, the k-d tree of the initial points can crash
    return BaselineTrainer(
        inputs.surface.mesh,
        scene_scale_m=inputs.scene_scale_m,
        training_view_count=len(inputs.frames),
        steps=steps,
        device=device,
    )


def iter_shuffled_frames(frames: Sequence[Frame]) -> Iterator[Frame]:
    """Yield shuffled epochs of `frames` indefinitely."""
    rng = random.Random(SEED)
    while True:
        yield from rng.sample(frames, len(frames))
