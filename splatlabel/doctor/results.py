"""The options and results of the checks."""

from dataclasses import dataclass, field
from typing import Literal

from splatlabel.common.pipeline.stage import Preset
from splatlabel.config.settings import Overrides

type CheckLevel = Literal["ok", "absent", "warning", "FAILED"]
"""`absent` means that an optional component is missing, and `warning` that one does not work."""


@dataclass(frozen=True, kw_only=True)
class DoctorOptions:
    out: str | None = None
    """The URI of the store to check."""
    preset: Preset | None = None
    """The preset whose checkpoints are checked. None selects the default of `run` on this machine."""
    overrides: Overrides = field(default_factory=dict)
    server: str | None = None
    """The URL of an Argo Server. None uses the kubeconfig, if there is one."""
    namespace: str | None = None
    template: str | None = None
    """The chart's `name` value. None selects its default."""
    prepare: bool = False
    """Download the checkpoints and compile gsplat, instead of only checking that both are possible."""
    timeout_s: float = 30
    """The shared timeout of the checks, which run concurrently."""


@dataclass(frozen=True)
class CheckResult:
    level: CheckLevel
    message: str
    """The observation and, after a semicolon, the remedy."""
    exit_code: int = 1
    """The command's exit code if this result counts as a failure."""
