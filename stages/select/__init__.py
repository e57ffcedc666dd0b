"""Decode each video once, repair tracking jumps, and select the sharp frames."""

from typing import Literal

from pydantic import Field, PositiveInt

from splatlabel.common.pipeline.stage import Resources, Settings, Stage


class SelectSettings(Settings):
    label_size: int = Field(1008, ge=64, le=4096)
    """Long side of the wide views that are fused and fitted, and by default of their labels, in pixels."""
    window_s: float = Field(0.1, ge=0.01, le=3600)
    """Length of the time windows, in seconds. The sharpest wide frame of each window is a candidate."""
    min_sharpness: float = Field(25.0, ge=0)
    """A candidate is rejected as blurred if its variance of the Laplacian is lower. Scaled down at low contrast."""
    min_relative_sharpness: float = Field(0.25, ge=0, le=1)
    """A candidate is rejected as blurred below this fraction of the median sharpness within one second of it."""
    min_texture: float = Field(4.0, ge=0)
    """A candidate is rejected as textureless if the standard deviation of its grey levels is lower."""
    min_frames: PositiveInt | Literal["auto"] = "auto"
    """A scan with fewer selected wide frames is skipped. `auto` is 200 for video and 12 for keyframes."""
    hold_out_every_s: float = Field(5.0, ge=0, le=3600)
    """Period in seconds at which 0.5 s of frames is held out: labelled and scored, but not fitted. 0 disables it."""
    check_geometry: bool = True
    """Run the check of `ingest.check_geometry` on a scan that needs no `ingest`."""


STAGE = Stage(
    name="select",
    version=4,
    upstream=("ingest",),
    settings=SelectSettings,
    node_type="cpu",
    resources=Resources(cpus=4, memory_gb=4),
    reads_source=True,
)
