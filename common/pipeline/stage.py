"""Stage declarations. The runner, the command line and the workflows derive from these alone."""

from collections.abc import Callable
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict

Preset = Literal["quality", "fast", "offline"]

RESULT_NEUTRAL_SETTINGS = frozenset({"depth.batch_size", "depth.compile", "normals.batch_size", "normals.compile"})
"""Settings that affect only speed and memory use. Changing their value or default invalidates no stored result."""


class Settings(BaseModel):
    """Base class of each stage's settings. The docstring of a field is its documentation.

    A result that was stored before a field existed counts as made with the field's default. The default of a new
    field must therefore reproduce the previous behaviour, and changing it later requires a new `Stage.version`.
    """

    model_config = ConfigDict(frozen=True, extra="forbid", use_attribute_docstrings=True, allow_inf_nan=False)


@dataclass(frozen=True, kw_only=True)
class Resources:
    """The resources that one worker of a stage needs for a scan of median size."""

    cpus: int
    memory_gb: int
    scratch_gb: int = 4
    """Disk space for one segment's inputs and outputs, and the next segment's prefetched inputs."""


@dataclass(frozen=True, kw_only=True)
class Stage:
    """One pipeline step, implemented by `splatlabel.stages.<name>.stage.run(job)`, which is imported lazily."""

    name: str
    version: int
    """Incremented whenever the same inputs and settings would give a different result."""
    upstream: tuple[str, ...]
    """The stages whose results it reads."""
    settings: type[Settings]
    node_type: Literal["cpu", "gpu"]
    resources: Resources
    reads_source: bool = False
    """Whether the stage always reads the source layers, which are then prefetched."""
    reads_label_inputs: bool = False
    """Whether the stage reads the wide images in the `LabelFormat` of `render`'s settings."""
    unread_inputs: tuple[str, ...] = ()
    """Glob patterns, as `stage/name`, of upstream files that are neither prefetched nor rebuilt for this stage."""
    uses_rasterizer: bool = False
    """Whether the stage needs gsplat's compiled kernels on CUDA."""
    get_model_revision: Callable[[Any, str, str], str] | None = None
    """Maps the settings, the recorded revision (or an empty string) and the segment to the id of the model's data."""

    def reads_input(self, upstream: str, name: str) -> bool:
        """Return whether the stage may read the file `name` of its `upstream` stage."""
        return not any(fnmatchcase(f"{upstream}/{name}", pattern) for pattern in self.unread_inputs)
