"""Convert an app's export to source layers, so that later stages have a single input format."""

from typing import Literal

from pydantic import Field, PositiveFloat

from splatlabel.common.pipeline.stage import Resources, Settings, Stage

MaskPolarity = Literal["auto", "nonzero_is_moving", "zero_is_moving", "ignore"]


class IngestSettings(Settings):
    crf: int = Field(16, ge=1, le=63)
    """AV1 constant rate factor of the colour frames. Lower values give higher quality and larger files."""
    check_geometry: bool = True
    """Reject an export whose depth, poses and intrinsics are inconsistent. If disabled, the scan is flagged."""
    depth_units_per_metre: PositiveFloat | Literal["auto"] = "auto"
    """The value of one metre in an export's depth images. `auto` is the format's: usually 1000, or 1 for floats."""
    mask_polarity: MaskPolarity = "auto"
    """Which pixels of the images in `masks/` are moving. `auto` means non-zero, and refuses mostly non-zero masks."""


STAGE = Stage(
    name="ingest",
    version=3,
    upstream=(),
    settings=IngestSettings,
    node_type="cpu",
    resources=Resources(cpus=4, memory_gb=4, scratch_gb=16),
    reads_source=True,
)
