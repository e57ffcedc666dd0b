"""Dense depth for each chosen wide view, from its colour image and LiDAR frame."""

from functools import partial
from typing import Literal

from pydantic import Field

from splatlabel.common.models.selection import compute_model_revision
from splatlabel.common.models.settings import ModelSettings
from splatlabel.common.pipeline.stage import Resources, Stage

GUIDED_MODEL = "guided"


class DepthSettings(ModelSettings):
    model: str = Field("depth-anything/prompt-depth-anything-vitl-hf", min_length=1)
    """Hub repository or directory of a [depth model](models.md), `plugin:NAME`, `images:DIRECTORY`, or `guided`."""
    network_size: int = Field(1008, ge=56, le=2016, multiple_of=14)
    """Long side, in pixels, of PromptDA's input and of its stored depth."""
    alignment: Literal["auto", "none", "global", "local"] = "auto"
    """[Fit to the LiDAR](models.md#alignment). `auto` is `local` for a monocular transformers model, else `none`."""


STAGE = Stage(
    name="depth",
    version=3,
    upstream=("select",),
    settings=DepthSettings,
    node_type="gpu",
    resources=Resources(cpus=4, memory_gb=8),
    unread_inputs=("select/ultrawide.parquet", "select/lidar.parquet"),
    get_model_revision=partial(compute_model_revision, "depth"),
)
