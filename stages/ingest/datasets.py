"""What the readers of public RGB-D datasets have in common."""

import math
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

from splatlabel.common.array_types import Float64Array
from splatlabel.common.storage.archive import open_uri
from splatlabel.stages.ingest.capture import Capture, CaptureFrame, DroppedFrames, Intrinsics, make_missing_depth_error
from splatlabel.stages.ingest.directory import Directory, File
from splatlabel.stages.ingest.parsing import INTRINSICS_COLUMNS, read_table

PRINCIPAL_POINT_TOLERANCE = 0.15  # other cameras are less well centred than an iPhone's
KEYFRAME_PERIOD_S = 0.5  # without timestamps, every image is a keyframe
COLOUR_SUFFIXES = ("jpg", "jpeg", "png")
DEPTH_SUFFIXES = ("png", "npy", "exr")
INTRINSICS_FILE_NAME = "intrinsics.csv"
KINECT_SIZE = (640, 480)
_VIDEO_RATE_HZ = 30


def make_dataset_capture(frames: list[CaptureFrame], **fields: Any) -> Capture:
    """Return a `Capture` of an unknown sensor, with upright images. `fields` override those defaults."""
    # Renders of different scenes often have the same trajectory.
    first_depth_file = next((frame.depth for frame in frames if frame.depth), None)
    defaults: dict[str, Any] = {
        "world_up": None,
        "principal_point_tolerance": PRINCIPAL_POINT_TOLERANCE,
        "sensor_range_m": math.inf,
        "salt": first_depth_file.read(bytes) if first_depth_file else b"",
    }
    return Capture(frames=frames, **(defaults | fields))


def read_numbered_capture(
    directory: Directory,
    *,
    colour_files: Mapping[int, File],
    depth_files: Mapping[int, File],
    file_patterns: Sequence[str],
    pose_numbers: Collection[int],
    read_pose: Callable[[int], Float64Array],
    intrinsics: Intrinsics,
    **fields: Any,
) -> Capture:
    """Return the capture of a 30 Hz video whose frames are numbered files.

    `file_patterns` are the format strings of a frame's colour, depth and pose file, for error messages.
    """
    colour_pattern, depth_pattern, pose_pattern = file_patterns
    if not depth_files:
        raise make_missing_depth_error(directory, depth_pattern.format(0), "export the depth images too")
    # A subsampled copy often has every pose, so only the images define the frames.
    numbers = sorted({*colour_files, *depth_files})
    dropped_frames = DroppedFrames(directory, len(numbers))
    for number in numbers:
        dropped_frames.expect_file(number, colour_files.get(number), colour_pattern.format(number))
        dropped_frames.expect_file(number, depth_files.get(number), depth_pattern.format(number))
        if number not in pose_numbers:
            dropped_frames.expect_file(number, None, pose_pattern.format(number))

    def read_frame(number: int) -> CaptureFrame:
        return CaptureFrame(
            name=colour_files[number].name if number in colour_files else str(number),
            time_s=number / _VIDEO_RATE_HZ,
            world_from_camera=read_pose(number),
            intrinsics=intrinsics,
            colour=colour_files.get(number),
            depth=depth_files.get(number),
        )

    frames = dropped_frames.read_frames(read_frame, [number for number in numbers if number in pose_numbers])
    return make_dataset_capture(frames, directory=directory, dropped_frames=dropped_frames, **fields)


def index_files_by_pattern(directory: Directory | None, pattern: str) -> dict[int, File]:
    """Return the files whose lower-case name matches the regular expression `pattern`, by its first group."""
    files: dict[int, File] = {}
    for file in directory.iter_files() if directory else ():
        if (match := re.fullmatch(pattern, file.name.lower())) and files.setdefault(int(match[1]), file) is not file:
            raise file.make_error(f"it and {files[int(match[1])].name} refer to the same frame")
    return files


def find_shared_file(directory: Directory, name: str) -> File | None:
    """Return the file `name` of `directory`, or else of its parent, where it serves several sequences."""
    return directory.find_file(name) or Directory(open_uri(directory.url.rpartition("/")[0] or "/")).find_file(name)


def read_intrinsics_table(file: File) -> Intrinsics:
    rows = read_table(file, INTRINSICS_COLUMNS)
    if len(rows) > 1:
        raise file.make_error("it has several rows, but per-frame intrinsics belong in poses.csv")
    return rows[0].parse_numbers(*INTRINSICS_COLUMNS)
