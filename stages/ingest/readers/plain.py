"""Reader for the plain layout of docs/sources.md, which serves any other RGB-D source."""

import math
import re
import unicodedata
from collections.abc import Mapping

from splatlabel.stages.ingest.capture import Capture, CaptureFrame, DroppedFrames, make_missing_depth_error
from splatlabel.stages.ingest.datasets import (
    COLOUR_SUFFIXES,
    DEPTH_SUFFIXES,
    INTRINSICS_FILE_NAME,
    KEYFRAME_PERIOD_S,
    PRINCIPAL_POINT_TOLERANCE,
    read_intrinsics_table,
)
from splatlabel.stages.ingest.directory import Directory, File
from splatlabel.stages.ingest.parsing import INTRINSICS_COLUMNS, POSE_COLUMNS, CsvRow, read_table
from splatlabel.stages.ingest.poses import parse_quaternion_pose, require_finite_time

_MAX_NUMBER_DIGITS = 98  # `int` rejects very long strings


def is_export(directory: Directory) -> bool:
    return "poses.csv" in directory or ("images" in directory and INTRINSICS_FILE_NAME in directory)


def read_capture(directory: Directory) -> Capture:
    poses_file = directory.require_file("poses.csv")
    rows = read_table(poses_file, ("name", *POSE_COLUMNS))
    colour_files = directory.index_files_by_stem("images", *COLOUR_SUFFIXES)
    depth_files = directory.index_files_by_stem("depth", *DEPTH_SUFFIXES)
    confidence_files = directory.index_files_by_stem("confidence", "png")
    if not depth_files:
        raise make_missing_depth_error(directory, "depth/NAME.png, .npy or .exr", "write one for each image")
    time_column = next((name for name in ("time", "timestamp") if any(name in row.cells for row in rows)), None)
    has_row_intrinsics = any(row.has_values(INTRINSICS_COLUMNS) for row in rows)
    shared_intrinsics = (
        None if has_row_intrinsics else read_intrinsics_table(directory.require_file(INTRINSICS_FILE_NAME))
    )
    row_indices = _index_rows_by_stem(rows, depth_files | colour_files)
    stems = sorted({*row_indices, *colour_files})
    dropped_frames = DroppedFrames(directory, len(stems))
    for stem in stems:
        dropped_frames.expect_file(stem, colour_files.get(stem), f"images/{stem}.jpg")
        if stem not in row_indices:
            dropped_frames.add_frame(stem, poses_file.make_error(f"it has no row for {stem!r}"))
        dropped_frames.expect_file(stem, depth_files.get(stem), f"depth/{stem}.png")

    def read_frame(stem: str) -> CaptureFrame:
        row = rows[row_indices[stem]]
        time_s = row.parse_numbers(time_column)[0] if time_column else row_indices[stem] * KEYFRAME_PERIOD_S
        return CaptureFrame(
            name=colour_files[stem].name if stem in colour_files else stem,
            time_s=require_finite_time(time_s, row.make_error),
            world_from_camera=parse_quaternion_pose(row.parse_numbers(*POSE_COLUMNS), row.make_error),
            intrinsics=shared_intrinsics or row.parse_numbers(*INTRINSICS_COLUMNS),
            colour=colour_files.get(stem),
            depth=depth_files.get(stem),
            confidence=confidence_files.get(stem),
        )

    return Capture(
        kind="plain",
        directory=directory,
        frames=dropped_frames.read_frames(read_frame, row_indices),
        dropped_frames=dropped_frames,
        world_up=None,
        principal_point_tolerance=PRINCIPAL_POINT_TOLERANCE,
        sensor_range_m=math.inf,
        # Renders of different scenes often have the same trajectory.
        salt=b"".join(files[min(files)].read(bytes) for files in (colour_files, depth_files) if files),
    )


def _index_rows_by_stem(rows: list[CsvRow], files: Mapping[str, File]) -> dict[str, int]:
    """Return each row's index by the stem of its files. Its `name` may be a path, or have lost its leading zeros."""
    stem_by_number = {int(stem): stem for stem in files if stem.isdecimal()}
    row_indices: dict[str, int] = {}
    for index, row in enumerate(rows):
        name = unicodedata.normalize("NFC", re.split(r"[/\\]", row.cells.get("name", ""))[-1])
        stem, _, suffix = name.rpartition(".")
        if suffix.lower() not in COLOUR_SUFFIXES:
            stem = name
        if stem not in files and stem.isdecimal() and len(stem) <= _MAX_NUMBER_DIGITS:
            stem = stem_by_number.get(int(stem), stem)
        if stem in row_indices:
            raise row.make_error(f"{name!r} has a row already")
        if stem:
            row_indices[stem] = index
    return row_indices
