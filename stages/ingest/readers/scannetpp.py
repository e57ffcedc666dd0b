"""Reader for the `iphone` directory of a ScanNet++ scene, as downloaded or with its frames extracted."""

import re

import numpy as np
from pydantic import BaseModel, FiniteFloat, RootModel

from splatlabel.common.array_types import Float64Array
from splatlabel.stages.ingest.capture import (
    Capture,
    CaptureFrame,
    DroppedFrames,
    get_matrix_intrinsics,
    make_missing_depth_error,
)
from splatlabel.stages.ingest.datasets import index_files_by_pattern
from splatlabel.stages.ingest.directory import Directory, File
from splatlabel.stages.ingest.packed_depth import PackedDepth
from splatlabel.stages.ingest.parsing import read_json
from splatlabel.stages.ingest.poses import Z_UP, MatrixRow, parse_matrix_pose

_POSES_FILE_NAME = "pose_intrinsic_imu.json"
_FRAME_PATTERN = r"frame_(\d{1,9})"
_RATE_HZ = 60
_MAX_ALIGNMENT_SCALE_ERROR = 0.2

type _IntrinsicsRow = tuple[float, float, float]


class _FrameRecord(BaseModel):
    timestamp: FiniteFloat | None = None
    intrinsic: tuple[_IntrinsicsRow, _IntrinsicsRow, _IntrinsicsRow]
    aligned_pose: tuple[MatrixRow, MatrixRow, MatrixRow, MatrixRow]
    """Camera-to-world, with OpenCV camera axes, in the laser scan's world frame."""


_FrameRecords = RootModel[dict[str, _FrameRecord]]


def is_export(directory: Directory) -> bool:
    return directory.has_any(_POSES_FILE_NAME, "depth.bin")


def read_capture(directory: Directory) -> Capture:
    file = directory.require_file(_POSES_FILE_NAME)
    records = _read_records(file)
    dropped_frames = DroppedFrames(directory, len(records))
    depth_files = _index_depth_files(directory, records)
    video_file = directory.find_file("rgb.mkv") or directory.find_file("rgb.mp4")
    colour_files = {}
    if video_file is None:
        # The dataset's toolbox can extract a subset of the colour frames.
        colour_files = index_files_by_pattern(directory.open_subdirectory("rgb"), _FRAME_PATTERN + r"\.(jpe?g|png)")
        video_file = None if colour_files else directory.require_file("rgb.mkv")

    def read_frame(number: int) -> CaptureFrame:
        record = records[number]
        return CaptureFrame(
            name=colour_files[number].name if number in colour_files else f"frame_{number:06}",
            time_s=number / _RATE_HZ if record.timestamp is None else record.timestamp,
            world_from_camera=_parse_aligned_pose(record, file),
            intrinsics=get_matrix_intrinsics([value for row in record.intrinsic for value in row]),
            colour=number if video_file else colour_files.get(number),
            depth=depth_files.get(number),
        )

    for number in colour_files or records:
        dropped_frames.expect_file(number, depth_files.get(number), f"depth/frame_{number:06}.png")
    frames = dropped_frames.read_frames(read_frame, sorted(records))
    if (np.diff([frame.time_s for frame in frames]) < 0).any():
        raise file.make_error("its timestamps do not increase with the frame number")
    return Capture(
        kind="scannetpp",
        directory=directory,
        frames=frames,
        dropped_frames=dropped_frames,
        world_up=Z_UP,
        video_file=video_file,
        has_generic_name=directory.url.endswith("/iphone"),
    )


def _read_records(file: File) -> dict[int, _FrameRecord]:
    records = {}
    for name, record in read_json(file, _FrameRecords).root.items():
        if not (match := re.fullmatch(_FRAME_PATTERN, name)):
            raise file.make_error(f"it has a key {name[:40]!r}, which is not like frame_000000")
        records[int(match[1])] = record
    return records


def _index_depth_files(directory: Directory, records: dict[int, _FrameRecord]) -> dict[int, File]:
    if packed_file := directory.find_file("depth.bin"):
        packed_depth = PackedDepth(packed_file, max(records, default=0) + 1)
        return {number: packed_depth.get_image_file(number) for number in records}
    if files := index_files_by_pattern(directory.open_subdirectory("depth"), _FRAME_PATTERN + r"\.png"):
        return files
    raise make_missing_depth_error(directory, "depth.bin", "download that asset too")


def _parse_aligned_pose(record: _FrameRecord, file: File) -> Float64Array:
    """Remove the scale that an alignment by a similarity transform leaves in the rotation."""
    pose = np.array(record.aligned_pose, np.float64)
    with np.errstate(all="ignore"):
        scale = np.linalg.norm(pose[:3, 0])
    if abs(scale - 1) < _MAX_ALIGNMENT_SCALE_ERROR:
        pose[:3, :3] /= scale
    return parse_matrix_pose(pose.ravel().tolist(), file.make_error, is_opengl=False)
