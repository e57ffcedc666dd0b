"""Reader for a TUM RGB-D sequence. Colour, depth and poses each have their own timestamps."""

import numpy as np

from splatlabel.common.geometry.trajectory import Trajectory, find_nearest_timestamps
from splatlabel.stages.ingest import datasets
from splatlabel.stages.ingest.capture import Capture, CaptureFrame, DroppedFrames, make_missing_depth_error
from splatlabel.stages.ingest.directory import Directory, File
from splatlabel.stages.ingest.matrix_files import TextRow, read_rows
from splatlabel.stages.ingest.poses import UNTRACKED_POSE, parse_quaternion_pose

_DEPTH_UNITS_PER_METRE = 5000.0
_DEFAULT_INTRINSICS = [525.0, 525.0, 319.5, 239.5]  # the dataset's authors recommend these for every sequence
_MAX_DEPTH_OFFSET_NS = 20_000_000
_MAX_TIME_S = 9e9  # keeps nanoseconds within int64


def is_export(directory: Directory) -> bool:
    return "rgb.txt" in directory or ("depth.txt" in directory and "groundtruth.txt" in directory)


def read_capture(directory: Directory) -> Capture:
    colour_paths = _read_paths_by_time_ns(directory.require_file("rgb.txt"))
    if not directory.has_any("depth", "depth.zip"):
        raise make_missing_depth_error(directory, "depth/T.png", "download the sequence's .tgz file")
    depth_paths = _read_paths_by_time_ns(directory.require_file("depth.txt"))
    times_ns = np.array(list(colour_paths), np.int64)
    poses, has_pose = _read_trajectory(directory.require_file("groundtruth.txt")).interpolate_poses(times_ns)
    depth_times_ns = np.array(list(depth_paths), np.int64)
    depth_indices = find_nearest_timestamps(depth_times_ns, times_ns, _MAX_DEPTH_OFFSET_NS)
    intrinsics_file = directory.find_file(datasets.INTRINSICS_FILE_NAME)
    intrinsics = datasets.read_intrinsics_table(intrinsics_file) if intrinsics_file else _DEFAULT_INTRINSICS
    dropped_frames = DroppedFrames(directory, len(times_ns))
    frames = []
    for index, (time_ns, colour_path) in enumerate(colour_paths.items()):
        depth_path = depth_paths[depth_times_ns[depth_indices[index]]] if depth_indices[index] >= 0 else None
        colour_file, depth_file = (
            dropped_frames.expect_file(time_ns, directory.find_path(path), path) if path else None
            for path in (colour_path, depth_path)
        )
        frames.append(
            CaptureFrame(
                name=colour_path.rpartition("/")[2],
                time_s=time_ns * 1e-9,
                world_from_camera=poses[index] if has_pose[index] else UNTRACKED_POSE,
                intrinsics=intrinsics,
                colour=colour_file,
                depth=depth_file,
            )
        )
    return datasets.make_dataset_capture(
        frames,
        kind="tum",
        directory=directory,
        dropped_frames=dropped_frames,
        depth_units_per_metre=_DEPTH_UNITS_PER_METRE,
        colour_size=None if intrinsics_file else datasets.KINECT_SIZE,
        notices=[] if intrinsics_file else ["assumed a Kinect's nominal intrinsics"],
    )


def _read_rows_by_time_ns(file: File) -> dict[int, TextRow]:
    rows = {}
    for row in read_rows(file):
        time_s = row.parse_number(0)
        if not abs(time_s) < _MAX_TIME_S:
            raise row.make_error(f"the timestamp {time_s:g} is not in seconds")
        rows[1000 * round(time_s * 1e6)] = row
    return dict(sorted(rows.items()))


def _read_paths_by_time_ns(file: File) -> dict[int, str]:
    return {time_ns: row.require_cells(2)[1] for time_ns, row in _read_rows_by_time_ns(file).items()}


def _read_trajectory(file: File) -> Trajectory:
    rows = _read_rows_by_time_ns(file)
    poses = np.array([parse_quaternion_pose(row.parse_numbers(8)[1:], row.make_error) for row in rows.values()])
    is_tracked = np.isfinite(poses).all((1, 2))
    if not is_tracked.any():
        raise file.make_error("it has no finite pose")
    return Trajectory(np.array(list(rows), np.int64)[is_tracked], poses[is_tracked])
