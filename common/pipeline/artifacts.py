"""The file names and typed results that stages exchange.

File names are hashed into `Manifest.identity`, and a result's fields are the keys of `Manifest.facts`. Both are part
of format version 1, and a new field needs a default so that stored results still load.
"""

import re
from typing import Any, ClassVar, Literal, get_args

from pydantic import BaseModel, ConfigDict

from splatlabel.common.pipeline.calibration import AlignmentReport, SensorCalibration

ImageStream = Literal["wide", "ultrawide", "lidar", "laser"]

FRAMES = "frames.parquet"
"""Every frame's camera: as recorded from `select`, and with refined poses from `fuse`."""
FRAME_SCORES = "scores.parquet"
FRAME_NAMES = "names.json"
VALID_MASK = "pictured.png"
MESH = "mesh.safetensors"
SPLAT_TENSORS = "splat.safetensors"
SPLAT_PLY = "splat.ply"
FRAME_ERRORS = "errors.parquet"
LASER_FRAMES = "laser_frames.parquet"
PREVIEW = "preview.jpg"
INDEX = "index.parquet"
TRUSTED_FRACTION_COLUMN = "trusted_fraction"
"""In `render`'s image tables: the fraction of a frame's pixels in the default mask, as decimal text."""
STEREO_DEPTH_COLUMN = "stereo_depth"
"""In the ultrawide table of `fuse`. Only keyframes have a value, and earlier versions lack the column."""


def get_image_table_name(stream: ImageStream) -> str:
    """Return the name of the file with a stage's images of `stream`."""
    return f"{stream}.parquet"


def get_class_table_name(stream: ImageStream) -> str:
    """Return the name of the file with the `PixelClass` images of `stream`."""
    return f"{stream}_classes.parquet"


def get_label_input_name(frames: str, size: int | None) -> str:
    """Return the name of `select`'s file with the wide images for a `LabelFormat` other than the default."""
    return f"wide_{frames}_{size or 'auto'}.parquet"


LABEL_INPUT_PATTERN = re.compile(r"wide_(?:chosen|all)_(?:[0-9]+|auto)\.parquet")


def is_extracted_table(stage: str, name: str) -> bool:
    """Return whether the file `name` of `stage` can be decoded from the source again, without rerunning `stage`."""
    is_image_table = name in map(get_image_table_name, get_args(ImageStream)) or LABEL_INPUT_PATTERN.fullmatch(name)
    return stage == "select" and bool(is_image_table)


INTERMEDIATE_NAMES = (
    FRAMES,
    FRAME_SCORES,
    FRAME_NAMES,
    VALID_MASK,
    MESH,
    SPLAT_TENSORS,
    SPLAT_PLY,
    FRAME_ERRORS,
    LASER_FRAMES,
    PREVIEW,
    *map(get_image_table_name, get_args(ImageStream)),
    get_class_table_name("wide"),
    get_class_table_name("ultrawide"),
)
"""With `LABEL_INPUT_PATTERN`, every file name that a stage writes under `work/`. `clean` deletes no other."""


class _FrozenModel(BaseModel):
    model_config = ConfigDict(frozen=True)


class StageResult(_FrozenModel):
    """The values that a stage reports in addition to its files."""

    stage: ClassVar[str]
    summary: str = ""
    """One line for the log."""
    flags: list[str] = []
    """Quality flags, which propagate to the published scan."""

    def to_facts(self) -> dict[str, Any]:
        """Return the JSON that the manifest stores."""
        return self.model_dump(mode="json", exclude_unset=True)


class IngestResult(StageResult):
    stage = "ingest"
    frames: int = 0
    unreadable_frames: int = 0
    unreadable: list[str] = []
    """The causes for the first few unreadable frames."""
    untracked_frames: int = 0


class SelectResult(StageResult):
    stage = "select"
    world_up: list[float]
    pose_jumps: int = 0
    bridged_jumps: int = 0
    dropped_poses: int = 0
    split: str | None = None
    """The corpus's own split: `Training` or `Validation`."""
    visit_id: str | None = None


class DepthResult(StageResult):
    stage = "depth"
    method: str
    """The name of the depth model's registry entry."""
    layer: str | None = None
    """The layer of a model whose registry entry has none."""
    off_lidar_percent: float | None = None
    """Median relative difference from the high-confidence LiDAR."""


class NormalsResult(StageResult):
    stage = "normals"
    method: str = "moge"
    layer: str | None = None
    """`method` and `layer` are as in `DepthResult`."""
    off_lidar_degrees: float | None = None
    """Median angle to the LiDAR's normals."""


class FuseResult(StageResult):
    stage = "fuse"
    voxel_m: float
    distance_m: float
    """Median depth of the scan, which scales the tolerances of later stages."""
    empty_frames: int = 0
    lidar_frames: int = 0
    """Frames that were fused from the LiDAR alone."""
    mirrors_m2: float = 0.0
    screens_m2: float = 0.0
    median_shift_mm: float = 0.0
    """Median camera translation applied by pose refinement."""
    mount_degrees: float = 0.0
    """The correction to the ultrawide camera's extrinsic rotation."""
    lag_ms: float = 0.0
    """The estimated time offset of the ultrawide camera."""
    calibration: SensorCalibration = SensorCalibration()
    alignment: AlignmentReport = AlignmentReport()


class FitResult(StageResult):
    stage = "fit"
    gaussians: int


class RenderResult(StageResult):
    stage = "render"
    frames: dict[str, int]
    """Frame count by stream."""


class ScoreTable(_FrozenModel):
    """The scores against one reference."""

    frames: int
    shared: float | None = None
    """The fraction of the reference's pixels at which every candidate has depth. Colour tables have none."""
    candidates: dict[str, dict[str, float | None]]
    """Scores by candidate and metric. A NaN is stored as None."""


class PreviewLegend(_FrozenModel):
    """The columns, rows and colour ranges of the grid in `PREVIEW`."""

    columns: list[str]
    times_s: list[float]
    depth_range_m: tuple[float, float]
    error_max_mm: int
    error_against: str
    crop_size_px: int | None = None
    """If set, each view's row is followed by a row of enlarged crops with this long side, in label pixels."""


class QualityChecks(_FrozenModel):
    """The scan's quality flags, and the measurements that they derive from."""

    pose_jump: bool
    poor_fit: bool
    reflective: bool
    pose_jumps: int
    mirrors_m2: float
    seen_through: float
    moving_fraction: float | None = None
    """The fraction of the wide frames' pixels that are in the motion mask. None for a scan without that mask."""
    lidar_scale_to_tracker: float | None = None
    """A length by the raw LiDAR, divided by the same length by the tracker. None if the scan does not show it."""


class EvaluateResult(StageResult):
    stage = "evaluate"
    scores: dict[str, ScoreTable]
    """Score tables by reference name."""
    preview: PreviewLegend
    quality: QualityChecks


class PublishResult(StageResult):
    stage = "publish"
    layers: list[str]
    scores: dict[str, ScoreTable]
    preview: PreviewLegend
    moving_fraction: float | None = None
    """That of `QualityChecks`, like `lidar_scale_to_tracker`."""
    lidar_scale_to_tracker: float | None = None
