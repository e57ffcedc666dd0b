"""Monocular normals for both cameras. They are predicted from colour alone, so they are independent of the depth."""

from functools import partial

from pydantic import Field

from splatlabel.common.models.selection import compute_model_revision
from splatlabel.common.models.settings import ModelSettings
from splatlabel.common.pipeline.stage import Resources, Stage

NO_MODEL = "none"


class NormalsSettings(ModelSettings):
    model: str = Field("Ruicheng/moge-2-vitl-normal", min_length=1)
    """MoGe-2's Hub repository, directory or `model.pt` file, `plugin:NAME`, `images:DIRECTORY`, or `none`."""
    tokens: int = Field(3600, ge=16, le=14400)
    """Number of image patches in the network's input. MoGe-2 was trained on 1200 to 3600."""
    signs: str = Field("+++", pattern=r"^[+-]{3}$")
    """Signs that convert the x, y and z of a plugin or of images to [our convention](models.md#normals)."""


STAGE = Stage(
    name="normals",
    version=1,
    upstream=("select",),
    settings=NormalsSettings,
    node_type="gpu",
    resources=Resources(cpus=4, memory_gb=8),
    unread_inputs=("select/lidar.parquet",),
    get_model_revision=partial(compute_model_revision, "normals"),
)
