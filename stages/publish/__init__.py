"""Write the derived layers, verify them, and register them if a catalog is configured."""

from pydantic import Field

from splatlabel.common.pipeline.stage import Resources, Settings, Stage


class PublishSettings(Settings):
    catalog: str = Field("", pattern=r"^(rerun(\+https?)?://[^@]+)?$")
    """URL of a Rerun catalog. Unlike `--catalog`, it is stored with the segment, and changing it reruns `publish`."""
    dataset: str = Field("splatlabel", min_length=1)
    """Name of the dataset in `publish.catalog`. It is created if it does not exist."""


STAGE = Stage(
    name="publish",
    version=4,
    upstream=("ingest", "select", "depth", "normals", "fuse", "fit", "render", "evaluate"),
    settings=PublishSettings,
    node_type="cpu",
    resources=Resources(cpus=2, memory_gb=4, scratch_gb=12),
    reads_label_inputs=True,
    unread_inputs=("ingest/*", "select/lidar.parquet", "fuse/wide.parquet", "fuse/*_classes.parquet"),
)
