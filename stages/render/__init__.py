"""Render depth, normals and confidence from the splat."""

from typing import Annotated, Literal

from pydantic import Field

from splatlabel.common.pipeline.stage import Resources, Settings, Stage


class RenderSettings(Settings):
    frames: Literal["chosen", "all"] = "chosen"
    """Wide frames to label: the `chosen` keyframes, or `all` with a pose. Ultrawide frames are always all labelled."""
    size: Annotated[int, Field(ge=64, le=4096)] | Literal["auto"] = "auto"
    """Long side of the wide labels and their photographs, in pixels. `auto` is `select.label_size`."""


STAGE = Stage(
    name="render",
    version=5,
    upstream=("select", "depth", "normals", "fuse", "fit"),
    settings=RenderSettings,
    node_type="gpu",
    resources=Resources(cpus=4, memory_gb=6),
    reads_label_inputs=True,
    unread_inputs=("fuse/wide.parquet", "fuse/mesh.safetensors", "fit/splat.ply"),
    uses_rasterizer=True,
)
