"""Reader for the "All Data" export of 3D Scanner App. Only every third frame has a colour image."""

import re

import numpy as np
from pydantic import BaseModel, Field, FiniteFloat

from splatlabel.common.geometry.trajectory import find_nearest_timestamps
from splatlabel.stages.ingest.capture import (
    Capture,
    CaptureFrame,
    DroppedFrames,
    get_matrix_intrinsics,
    make_missing_depth_error,
)
from splatlabel.stages.ingest.directory import Directory, File
from splatlabel.stages.ingest.parsing import read_json
from splatlabel.stages.ingest.poses import Y_UP, parse_matrix_pose

_FILE_NAME_PATTERN = re.compile(r"frame_\d{1,9}\.(json|jpe?g)|(depth|conf)_\d{1,9}\.png", re.IGNORECASE)
_MARKER_PATTERN = re.compile(r"frame_\d{1,9}\.json|conf_\d{1,9}\.png", re.IGNORECASE)
"""Other tools give their colour and depth images the same names."""


class _FrameRecord(BaseModel):
    time_s: FiniteFloat = Field(alias="time")
    camera_matrix: list[float] = Field(alias="intrinsics", min_length=9, max_length=9)
    pose: list[float | None] = Field(alias="cameraPoseARFrame", min_length=16, max_length=16)


def is_export(directory: Directory) -> bool:
    return any(_MARKER_PATTERN.fullmatch(file.name) for file in directory.iter_files())


def read_capture(directory: Directory) -> Capture:
    files = _index_files(directory)
    if not files["depth"]:
        raise make_missing_depth_error(directory, "depth_N.png", 'scan in a LiDAR mode, export "All Data"')
    numbers = sorted(set[int]().union(*files.values()))
    dropped_frames = DroppedFrames(directory, len(numbers))

    def read_frame(number: int) -> CaptureFrame:
        record_file = files["json"][number]
        record = read_json(record_file, _FrameRecord)
        colour_file = files["jpg"].get(number)
        return CaptureFrame(
            name=(colour_file or record_file).name,
            time_s=record.time_s,
            world_from_camera=parse_matrix_pose(record.pose, record_file.make_error),
            intrinsics=get_matrix_intrinsics(record.camera_matrix),
            colour=colour_file,
            depth=files["depth"].get(number),
            confidence=files["conf"].get(number),
        )

    colour_numbers = sorted(files["jpg"])
    colour_interval = int(np.median(np.diff(colour_numbers))) if len(colour_numbers) > 1 else 1
    colour_indices = find_nearest_timestamps(np.array(colour_numbers), np.array(numbers), colour_interval - 1)
    for number, colour_index in zip(numbers, colour_indices, strict=True):
        dropped_frames.expect_file(number, files["depth"].get(number), f"depth_{number:05}.png")
        if colour_index < 0:
            dropped_frames.expect_file(number, files["jpg"].get(number), f"frame_{number:05}.jpg")
    for number in numbers:
        dropped_frames.expect_file(number, files["json"].get(number), f"frame_{number:05}.json")
    frames = dropped_frames.read_frames(read_frame, sorted(files["json"]))
    return Capture(kind="scannerapp", directory=directory, frames=frames, dropped_frames=dropped_frames, world_up=Y_UP)


def _index_files(directory: Directory) -> dict[str, dict[int, File]]:
    """Return the frames' files by type and frame number."""
    files: dict[str, dict[int, File]] = {"json": {}, "jpg": {}, "depth": {}, "conf": {}}
    for file in directory.iter_files():
        if _FILE_NAME_PATTERN.fullmatch(file.name):
            prefix, number, suffix = re.split(r"[_.]", file.name.lower())
            file_type = suffix.replace("jpeg", "jpg") if prefix == "frame" else prefix
            files[file_type][int(number)] = file
    return files
