"""The fine-tuning loop, on Accelerate.

A process evaluates one frame at a time and accumulates its gradients, so a batch may mix portrait and landscape frames.
"""

import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import nullcontext
from itertools import count, islice
from pathlib import Path

import numpy as np
import torch
from accelerate import Accelerator, DistributedDataParallelKwargs
from accelerate.utils import gather_object
from torch.utils.data import DataLoader

from splatlabel.common.array_types import Int64Array
from splatlabel.common.concurrency import sample_evenly
from splatlabel.common.errors import InputError
from splatlabel.common.geometry.camera import Pinhole
from splatlabel.common.image.laser_normals import compute_edge_mask
from splatlabel.common.image.ops import get_image_size
from splatlabel.common.metrics.means import MetricMeans
from splatlabel.common.metrics.reference import DepthReference
from splatlabel.common.metrics.samples import compute_depth_samples
from splatlabel.common.pipeline.records import hash_json
from splatlabel.common.progress import log, track
from splatlabel.dataset.dataset import LabelDataset
from splatlabel.dataset.sample import Sample
from splatlabel.finetuning.network import TrainablePromptDA, compute_loss, fill_with_lidar
from splatlabel.finetuning.options import FinetuneOptions
from splatlabel.finetuning.run_directory import FinetuneRecord, RunDirectory, Validation
from splatlabel.finetuning.splits import FrameSplit

_BACKBONE_LEARNING_RATE_RATIO = 0.1
_WARMUP_FRACTION = 0.05
_MAX_GRADIENT_NORM = 1.0
_RESUMABLE_OPTIONS = {"steps", "checkpoint_interval"}
"""The options that may change when a run resumes."""


class Trainer:
    def __init__(
        self, dataset: LabelDataset, split: FrameSplit, options: FinetuneOptions, *, device: str, worker_count: int
    ) -> None:
        self._dataset = dataset
        self._split = split
        self._options = options
        self._worker_count = worker_count
        # The backbone's mask token and the first fusion layer's residual branch get no gradient.
        handlers = [DistributedDataParallelKwargs(find_unused_parameters=True)]
        self.accelerator = Accelerator(cpu=device == "cpu", kwargs_handlers=handlers)
        process_count = self.accelerator.num_processes
        if options.batch_size % process_count:
            raise InputError(
                f"--batch-size {options.batch_size} cannot be divided among {process_count} processes",
                f"give a multiple of {process_count}",
            )
        self._frames_per_step = options.batch_size // process_count
        network = TrainablePromptDA(options.model).train()
        self._model = network.model
        decoder_parameters = [*self._model.neck.parameters(), *self._model.head.parameters()]
        optimiser = torch.optim.AdamW([{"params": self._model.backbone.parameters()}, {"params": decoder_parameters}])
        self._network, self._optimiser = self.accelerator.prepare(network, optimiser)

    def run_training(self, output_directory: Path) -> FinetuneRecord:
        """Train until `steps`, from the checkpoint in `output_directory` if it has one."""
        directory = RunDirectory(output_directory, self.accelerator)
        configuration = self._options.model_dump(exclude=_RESUMABLE_OPTIONS)
        frames_hash = hash_json([self._dataset.frame_counts, self._split.validation_indices.tolist()])
        record = directory.open_record(configuration | {"frames": frames_hash})
        if record.step:
            directory.load_checkpoint(record.step)
            self._log(f"resuming after step {record.step}")
        elif not record.validations:
            record = self._validate_and_save(record, directory, 0, None)
        samples = iter(self._load_samples(self._list_training_indices(record.step)))
        interval = self._options.checkpoint_interval
        while record.step < self._options.steps:
            steps = range(record.step, min(self._options.steps, (record.step // interval + 1) * interval))
            shown_steps = track(steps, "finetune", len(steps)) if self.accelerator.is_main_process else steps
            losses_m = torch.stack([self._run_step(step, samples) for step in shown_steps])
            loss_m = self.accelerator.reduce(losses_m.mean(), "mean").item()
            if not math.isfinite(loss_m):
                raise InputError(
                    f"the loss is {loss_m} by step {steps.stop}", "lower --learning-rate, with a new --out"
                )
            record = self._validate_and_save(record, directory, steps.stop, 1000 * loss_m)
        return record

    def _list_training_indices(self, first_step: int) -> list[int]:
        """Return this process's sample indices. A step's frames do not depend on the number of processes."""
        options = self._options
        epochs = (_shuffle_indices(self._split.training_indices, options.seed, epoch) for epoch in count())
        indices = (index for epoch_indices in epochs for index in epoch_indices)
        start = first_step * options.batch_size + self.accelerator.process_index
        return list(islice(indices, start, options.steps * options.batch_size, self.accelerator.num_processes))

    def _load_samples(self, indices: Sequence[int]) -> Iterable[Sample]:
        # Forked workers share the dataset's index, of which each spawned worker would get a copy.
        context = "fork" if self._worker_count else None
        return DataLoader(
            self._dataset, None, sampler=indices, num_workers=self._worker_count, multiprocessing_context=context
        )

    def _predict_depth_m(self, network: torch.nn.Module, sample: Sample) -> torch.Tensor:
        rgb, prompt_m = (image.to(self.accelerator.device) for image in (sample["rgb"], sample["prompt_m"]))
        depth_m: torch.Tensor = network(rgb, prompt_m)
        return depth_m * prompt_m.any()  # The `depth` stage skips a frame without a prompt.

    def _run_step(self, step: int, samples: Iterator[Sample]) -> torch.Tensor:
        """Update the weights, and return this process's mean loss in metres."""
        learning_rate = self._options.learning_rate * compute_schedule_factor(step, self._options.steps)
        for group, ratio in zip(self._optimiser.param_groups, (_BACKBONE_LEARNING_RATE_RATIO, 1), strict=True):
            group["lr"] = ratio * learning_rate
        losses_m = []
        for frame_number, sample in enumerate(islice(samples, self._frames_per_step), 1):
            is_last_frame = frame_number == self._frames_per_step
            with nullcontext() if is_last_frame else self.accelerator.no_sync(self._network):
                depth_m = self._predict_depth_m(self._network, sample)
                loss_m = compute_loss(depth_m, sample["depth_m"].to(depth_m.device), self._options.gradient_weight)
                self.accelerator.backward(loss_m / self._frames_per_step)
            losses_m.append(loss_m.detach())
        self.accelerator.clip_grad_norm_(self._network.parameters(), _MAX_GRADIENT_NORM)
        self._optimiser.step()
        self._optimiser.zero_grad()
        return torch.stack(losses_m).mean()

    def _validate_and_save(
        self, record: FinetuneRecord, directory: RunDirectory, step: int, loss_mm: float | None
    ) -> FinetuneRecord:
        model_metrics, lidar_metrics = self._compute_validation_metrics()
        if "l1_mm" not in model_metrics:
            raise InputError(f"no pixel of {self._split.description} has a label", "lower --min-confidence")
        validation = Validation(step=step, training_loss_mm=loss_mm, model=model_metrics, lidar=lidar_metrics)
        record = record.model_copy(update={"validations": [*record.validations, validation]})
        directory.save_progress(record, self._model)
        self._log(format_validation(validation))
        return record

    @torch.no_grad()
    def _compute_validation_metrics(self) -> tuple[dict[str, float], dict[str, float]]:
        """Return the metrics of the model and of bilinear LiDAR, against the labels."""
        indices = sample_evenly(self._split.validation_indices.tolist(), self._options.validation_frames)
        # Unwrapped, because the processes may have different numbers of frames.
        network = self.accelerator.unwrap_model(self._network).eval()
        means = MetricMeans(), MetricMeans()
        for sample in self._load_samples(indices[self.accelerator.process_index :: self.accelerator.num_processes]):
            reference = _build_reference(sample)
            depth_m = self._predict_depth_m(network, sample).cpu()
            for metric_means, candidate_m in zip(means, (depth_m, torch.zeros_like(depth_m)), strict=True):
                filled_m = fill_with_lidar(candidate_m, sample["lidar_m"])[0].numpy()
                metric_means.add_samples(compute_depth_samples(reference, filled_m, reference.depth_m > 0))
        network.train()
        model_means, lidar_means = MetricMeans(), MetricMeans()
        for process_model_means, process_lidar_means in gather_object([means]):
            model_means.merge_means(process_model_means)
            lidar_means.merge_means(process_lidar_means)
        return model_means.compute_means(), lidar_means.compute_means()

    def _log(self, message: str) -> None:
        if self.accelerator.is_main_process:
            log.info("%s", message)


def compute_schedule_factor(step: int, step_count: int) -> float:
    """Return the fraction of the peak learning rate: a linear warm-up, and a cosine decay."""
    return min(1, (step + 1) / (_WARMUP_FRACTION * step_count)) * (1 + math.cos(math.pi * step / step_count)) / 2


def format_validation(validation: Validation) -> str:
    loss = "" if validation.training_loss_mm is None else f"training loss {validation.training_loss_mm:.1f} mm, "
    model_mm, lidar_mm = validation.model["l1_mm"], validation.lidar["l1_mm"]
    return f"step {validation.step}: {loss}validation L1 {model_mm:.1f} mm (bilinear LiDAR: {lidar_mm:.1f} mm)"


def _shuffle_indices(indices: Int64Array, seed: int, epoch: int) -> list[int]:
    return list(np.random.default_rng([seed, epoch]).permutation(indices).tolist())


def _build_reference(sample: Sample) -> DepthReference:
    depth_m = sample["depth_m"][0].numpy()
    (fx, _, cx), (_, fy, cy), _ = sample["intrinsics"].tolist()
    return DepthReference(depth_m, Pinhole(fx, fy, cx, cy, *get_image_size(depth_m)), compute_edge_mask(depth_m))
