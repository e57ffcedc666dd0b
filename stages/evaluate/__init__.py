"""Score each candidate depth against held-out views and, if the scan has one, against the laser."""

from pydantic import Field

from splatlabel.common.pipeline.stage import Resources, Settings, Stage


class EvaluateSettings(Settings):
    max_frames: int = Field(100, ge=1)
    """Maximum number of frames in each score table. They are sampled evenly over the scan."""
    max_disagreement: float = Field(0.04, gt=0)
    """Skip a scan if the splat's median error against held-out LiDAR exceeds this fraction of the median depth."""


STAGE = Stage(
    name="evaluate",
    version=6,
    upstream=("ingest", "select", "depth", "fuse", "fit", "render"),
    settings=EvaluateSettings,
    node_type="cpu",
    resources=Resources(cpus=4, memory_gb=6),
    reads_source=True,
    unread_inputs=("fuse/wide.parquet", "fuse/ultrawide.parquet", "fit/splat.ply", "render/ultrawide.parquet"),
)
