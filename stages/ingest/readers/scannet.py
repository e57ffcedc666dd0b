"""Reader for a ScanNet scan as its SensReader exports it: `color/`, `depth/`, `pose/` and `intrinsic/`."""

from splatlabel.common.errors import InputError
from splatlabel.stages.ingest import datasets
from splatlabel.stages.ingest.capture import Capture, Intrinsics
from splatlabel.stages.ingest.directory import Directory
from splatlabel.stages.ingest.matrix_files import read_intrinsics_matrix, read_pose_matrix

_EXPORT_REMEDY = "export its colour, depth, poses and intrinsics with ScanNet's SensReader/python/reader.py"


def is_export(directory: Directory) -> bool:
    has_sensor_stream = any(file.name.lower().endswith(".sens") for file in directory.iter_files())
    return has_sensor_stream or ("pose" in directory and directory.has_any("color", "intrinsic"))


def read_capture(directory: Directory) -> Capture:
    if "pose" not in directory:
        raise InputError(f"{directory.url}: a .sens file cannot be read directly", _EXPORT_REMEDY)
    intrinsics = _read_intrinsics(directory, "color")
    if intrinsics is None:
        raise InputError(f"{directory.store.get_url('intrinsic/intrinsic_color.txt')}: it is missing", _EXPORT_REMEDY)
    pose_files = directory.index_files_by_number("pose", "txt")
    return datasets.read_numbered_capture(
        directory,
        kind="scannet",
        colour_files=directory.index_files_by_number("color", *datasets.COLOUR_SUFFIXES),
        depth_files=directory.index_files_by_number("depth", *datasets.DEPTH_SUFFIXES),
        file_patterns=("color/{}.jpg", "depth/{}.png", "pose/{}.txt"),
        pose_numbers=pose_files,
        read_pose=lambda number: read_pose_matrix(pose_files[number]),
        intrinsics=intrinsics,
        depth_intrinsics=_read_intrinsics(directory, "depth"),
    )


def _read_intrinsics(directory: Directory, camera: str) -> Intrinsics | None:
    """The second name is that of the `scannet_frames_25k` subset."""
    file = directory.find_path(f"intrinsic/intrinsic_{camera}.txt") or directory.find_file(f"intrinsics_{camera}.txt")
    return read_intrinsics_matrix(file) if file else None
