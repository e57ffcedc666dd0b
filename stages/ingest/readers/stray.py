"""Reader for every Stray Scanner layout since 2021. Its poses already have OpenCV camera axes."""

from itertools import pairwise
from math import gcd

from splatlabel.stages.ingest.capture import (
    Capture,
    CaptureFrame,
    DroppedFrames,
    get_matrix_intrinsics,
    make_missing_depth_error,
)
from splatlabel.stages.ingest.directory import Directory
from splatlabel.stages.ingest.parsing import INTRINSICS_COLUMNS, POSE_COLUMNS, CsvRow, read_matrix, read_table
from splatlabel.stages.ingest.poses import Y_UP, parse_quaternion_pose, require_finite_time

_DEFAULT_RATE_HZ = 60  # the only frame rate of versions without a `timestamp` column
_FRAME_NUMBER_LIMIT = 10**7


def is_export(directory: Directory) -> bool:
    return directory.has_any("odometry.csv", "camera_matrix.csv") or ("rgb.mp4" in directory and "imu.csv" in directory)


def read_capture(directory: Directory) -> Capture:
    video_file = directory.require_file("rgb.mp4")
    odometry_file = directory.require_file("odometry.csv")
    rows = read_table(odometry_file, POSE_COLUMNS)
    depth_files = directory.index_files_by_number("depth", "png", "npy")
    confidence_files = directory.index_files_by_number("confidence", "png")
    if not depth_files:
        raise make_missing_depth_error(directory, "depth/N.png", "record with an iPhone Pro or iPad Pro")
    dropped_frames = DroppedFrames(directory, max(len(rows), len(depth_files)))
    row_by_number = _index_rows_by_number(rows, max(depth_files) + 1, dropped_frames)
    for number in sorted(depth_files.keys() - row_by_number.keys()):
        dropped_frames.add_frame(number, odometry_file.make_error(f"it has no readable row for frame {number}"))
    shared_intrinsics = None
    if not any(row.has_values(INTRINSICS_COLUMNS) for row in rows):
        shared_intrinsics = get_matrix_intrinsics(read_matrix(directory.require_file("camera_matrix.csv")))
    number_stride = gcd(*row_by_number) or 1

    def read_frame(number: int) -> CaptureFrame:
        row = row_by_number[number]
        time_s = row.parse_numbers("timestamp")[0] if "timestamp" in row.cells else number / _DEFAULT_RATE_HZ
        return CaptureFrame(
            name=f"{number:06}",
            time_s=require_finite_time(time_s, row.make_error),
            world_from_camera=parse_quaternion_pose(row.parse_numbers(*POSE_COLUMNS), row.make_error),
            intrinsics=shared_intrinsics or row.parse_numbers(*INTRINSICS_COLUMNS),
            colour=number // number_stride,
            depth=depth_files.get(number),
            confidence=confidence_files.get(number),
        )

    for number in row_by_number:
        dropped_frames.expect_file(number, depth_files.get(number), f"depth/{number:06}.png")
    frames = dropped_frames.read_frames(read_frame, sorted(row_by_number))
    if any(later.time_s < earlier.time_s for earlier, later in pairwise(frames)):
        raise odometry_file.make_error("its timestamps do not increase with the frame number")
    return Capture(
        kind="stray",
        directory=directory,
        frames=frames,
        dropped_frames=dropped_frames,
        world_up=Y_UP,
        video_file=video_file,
    )


def _index_rows_by_number(rows: list[CsvRow], frame_count: int, dropped_frames: DroppedFrames) -> dict[int, CsvRow]:
    """Return the readable rows of `odometry.csv` by frame number."""
    file = rows[0].file
    if rows[-1].cells and "frame" not in rows[-1].cells and len(rows) < frame_count:
        raise file.make_error(f"it has {len(rows)} rows for {frame_count} frames, and no `frame` column to match them")
    numbered_rows = dropped_frames.read_frames(
        lambda index: (_parse_frame_number(rows[index], index), rows[index]), range(len(rows))
    )
    row_by_number = dict(numbered_rows)
    if len(row_by_number) < len(numbered_rows):
        raise file.make_error("two of its rows have the same `frame`")
    dropped_frames.causes.clear()  # the caller counts unreadable rows again, as depth files without a row
    return row_by_number


def _parse_frame_number(row: CsvRow, row_index: int) -> int:
    """Return the row's `frame`, or `row_index` in the oldest layout, which has no such column."""
    if row.cells and "frame" not in row.cells:
        return row_index
    (number,) = row.parse_numbers("frame")
    if not (number.is_integer() and 0 <= number < _FRAME_NUMBER_LIMIT):
        raise row.make_error(f"`frame` is {number:g}, not a frame number")
    return int(number)
