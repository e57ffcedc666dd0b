"""Reader for one sequence of 7-Scenes, and of 3DMatch, which has the same layout and a file of intrinsics."""

import re

from splatlabel.common.errors import InputError
from splatlabel.common.scan.source import SHARED_CALIBRATION_NAMES
from splatlabel.stages.ingest import datasets
from splatlabel.stages.ingest.capture import Capture
from splatlabel.stages.ingest.directory import Directory
from splatlabel.stages.ingest.matrix_files import read_intrinsics_matrix, read_pose_matrix

_KIND = "sevenscenes"
_FRAME_PATTERN = r"frame-(\d{1,9})\."
_KINECT_DEPTH_INTRINSICS = [585.0, 585.0, 320.0, 240.0]
_KINECT_COLOUR_INTRINSICS = [525.0, 525.0, 320.0, 240.0]


def is_export(directory: Directory) -> bool:
    pattern = re.compile(_FRAME_PATTERN + r"(pose\.txt|depth\.png)", re.IGNORECASE)
    return any(pattern.fullmatch(file.name) for file in directory.iter_files())


def read_capture(directory: Directory) -> Capture:
    colour_files = datasets.index_files_by_pattern(directory, _FRAME_PATTERN + r"color\.(png|jpe?g)")
    pose_files = datasets.index_files_by_pattern(directory, _FRAME_PATTERN + r"pose\.txt")
    intrinsics_name = SHARED_CALIBRATION_NAMES[_KIND]
    intrinsics_file = datasets.find_shared_file(directory, intrinsics_name)
    if intrinsics_file is None and any(not file.name.lower().endswith(".png") for file in colour_files.values()):
        cause = f"{directory.store.get_url(intrinsics_name)}: it is missing, and the images are not those of 7-Scenes"
        raise InputError(cause, "write the 3x3 camera matrix to it")
    intrinsics = read_intrinsics_matrix(intrinsics_file) if intrinsics_file else _KINECT_DEPTH_INTRINSICS
    # 7-Scenes, also as part of 3DMatch, has unregistered images and specifies only the depth camera.
    is_unregistered = list(intrinsics) == _KINECT_DEPTH_INTRINSICS
    return datasets.read_numbered_capture(
        directory,
        kind=_KIND,
        colour_files=colour_files,
        depth_files=datasets.index_files_by_pattern(directory, _FRAME_PATTERN + r"depth\.png"),
        file_patterns=("frame-{:06}.color.png", "frame-{:06}.depth.png", "frame-{:06}.pose.txt"),
        pose_numbers=pose_files,
        read_pose=lambda number: read_pose_matrix(pose_files[number]),
        intrinsics=_KINECT_COLOUR_INTRINSICS if is_unregistered else intrinsics,
        depth_intrinsics=intrinsics if is_unregistered else None,
        colour_size=datasets.KINECT_SIZE if is_unregistered else None,
        notices=["assumed a Kinect's nominal intrinsics"] if is_unregistered else [],
        has_generic_name=bool(re.search(r"/seq-\d+(\.zip)?$", directory.url)),
    )
