"""The settings that the `depth` and `normals` stages share."""

from typing import Literal

from pydantic import Field

from splatlabel.common.pipeline.stage import Settings


class ModelSettings(Settings):
    model: str
    """Selects a registry entry and its checkpoint. Each stage redeclares it with a default."""
    revision: str = "main"
    """Hugging Face Hub branch, tag or commit of `model`. A stored result stays pinned to the commit that it used."""
    batch_size: int = Field(8, ge=1, le=256)
    """Frames per forward pass on a GPU. On a CPU the batch size is always 1."""
    precision: Literal["auto", "half", "full"] = "auto"
    """`half` is float16 and `full` float32; `auto` is `half` on a GPU only. The last layer always runs in float32."""
    compile: bool = False
    """Fuse the network's kernels with `torch.compile`. Without a C and C++ compiler, it warns and runs eagerly."""
    check_against_lidar: bool = True
    """Fail if the median error from the LiDAR exceeds 8% (depth) or 35 degrees (normals). `false` flags the scan."""
