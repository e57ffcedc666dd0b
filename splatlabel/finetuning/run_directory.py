"""The output directory of `splatlabel finetune`: its record, its checkpoints and the best model."""

import shutil
from pathlib import Path
from typing import Any

from accelerate import Accelerator

from splatlabel.common.errors import InputError
from splatlabel.common.pipeline.records import Record
from splatlabel.common.storage.store import Store

_RECORD_NAME = "finetune.json"
_CHECKPOINT_PREFIX = "checkpoint-"
_PARTIAL_MODEL_NAME = ".model.partial"


class Validation(Record):
    step: int
    training_loss_mm: float | None
    """The mean since the previous validation."""
    model: dict[str, float]
    lidar: dict[str, float]
    """The metrics of bilinear LiDAR on the same pixels."""


class FinetuneRecord(Record):
    configuration: dict[str, Any]
    """The values that must not change when the run resumes."""
    validations: list[Validation]
    """The last one has a checkpoint, unless it is of step 0."""

    @property
    def step(self) -> int:
        return self.validations[-1].step if self.validations else 0

    @property
    def best_validation(self) -> Validation:
        return min(self.validations, key=lambda validation: validation.model["l1_mm"])


class RunDirectory:
    """The record is replaced atomically after the checkpoint that it refers to, so any interruption can resume."""

    def __init__(self, path: Path, accelerator: Accelerator) -> None:
        self._path = path
        self._accelerator = accelerator
        self._store = Store(str(path))
        self.model_path = path / "model"

    def open_record(self, configuration: dict[str, Any]) -> FinetuneRecord:
        """Return the record of the run with `configuration`, which is created if the directory is empty."""
        record = FinetuneRecord.parse(self._store.read(_RECORD_NAME), self._store.get_url(_RECORD_NAME))
        if record is None and (self._path.is_file() or self._store.list_sizes()):
            raise InputError(f"--out {self._path} is neither empty nor a fine-tuning run", "choose another --out")
        record = record or FinetuneRecord(configuration=configuration, validations=[])
        if changed := [name for name, value in configuration.items() if record.configuration.get(name) != value]:
            raise InputError(
                f"--out {self._path} is a run with other values of {', '.join(changed)}",
                f"repeat its command to resume it, or choose another --out, optionally with --model {self.model_path}",
            )
        self._accelerator.wait_for_everyone()
        if self._accelerator.is_main_process:
            record.write(self._store, _RECORD_NAME)
        return record

    def load_checkpoint(self, step: int) -> None:
        path = self._get_checkpoint_path(step)
        if not path.is_dir():
            raise InputError(f"{path} is missing", f"choose another --out, optionally with --model {self.model_path}")
        self._accelerator.load_state(str(path))

    def save_progress(self, record: FinetuneRecord, model: Any) -> None:
        """Save a checkpoint at `record.step`, and the transformers `model` if it is the best. All processes call it."""
        checkpoint_path = self._get_checkpoint_path(record.step)
        if record.step:
            self._accelerator.save_state(str(checkpoint_path))
        self._accelerator.wait_for_everyone()
        if self._accelerator.is_main_process:
            if record.best_validation.step == record.step:
                self._save_model(model)
            record.write(self._store, _RECORD_NAME)
            for path in set(self._path.glob(f"{_CHECKPOINT_PREFIX}*")) - {checkpoint_path}:
                if path.name.removeprefix(_CHECKPOINT_PREFIX).isdecimal():
                    shutil.rmtree(path)
        self._accelerator.wait_for_everyone()

    def _get_checkpoint_path(self, step: int) -> Path:
        return self._path / f"{_CHECKPOINT_PREFIX}{step}"

    def _save_model(self, model: Any) -> None:
        partial_path = self._path / _PARTIAL_MODEL_NAME
        model.save_pretrained(partial_path)
        self.model_path.mkdir(exist_ok=True)
        for path in partial_path.iterdir():
            path.replace(self.model_path / path.name)
        partial_path.rmdir()
