"""Reader for a Replica sequence as iMAP and NICE-SLAM rendered it: `results/` and `traj.txt`."""

from pydantic import BaseModel, FiniteFloat, PositiveFloat, PositiveInt

from splatlabel.common.array_types import Float64Array
from splatlabel.common.scan.source import SHARED_CALIBRATION_NAMES
from splatlabel.stages.ingest import datasets
from splatlabel.stages.ingest.capture import Capture
from splatlabel.stages.ingest.directory import Directory
from splatlabel.stages.ingest.matrix_files import read_rows
from splatlabel.stages.ingest.parsing import read_json
from splatlabel.stages.ingest.poses import parse_matrix_pose

_KIND = "replica"


class _Camera(BaseModel):
    w: PositiveInt
    h: PositiveInt
    fx: FiniteFloat
    fy: FiniteFloat
    cx: FiniteFloat
    cy: FiniteFloat
    scale: PositiveFloat
    """Depth units per metre."""


class _CameraParameters(BaseModel):
    camera: _Camera


_PUBLISHED_CAMERA = _Camera(w=1200, h=680, fx=600, fy=600, cx=599.5, cy=339.5, scale=6553.5)


def is_export(directory: Directory) -> bool:
    return "traj.txt" in directory and "results" in directory


def read_capture(directory: Directory) -> Capture:
    rows = read_rows(directory.require_file("traj.txt"))
    camera_file = datasets.find_shared_file(directory, SHARED_CALIBRATION_NAMES[_KIND])
    camera = read_json(camera_file, _CameraParameters).camera if camera_file else _PUBLISHED_CAMERA
    images = directory.open_subdirectory("results")

    def read_pose(number: int) -> Float64Array:
        return parse_matrix_pose(rows[number].parse_numbers(16), rows[number].make_error, is_opengl=False)

    return datasets.read_numbered_capture(
        directory,
        kind=_KIND,
        colour_files=datasets.index_files_by_pattern(images, r"frame(\d{1,9})\.(png|jpe?g)"),
        depth_files=datasets.index_files_by_pattern(images, r"depth(\d{1,9})\.png"),
        file_patterns=("results/frame{:06}.jpg", "results/depth{:06}.png", "traj.txt, pose {}"),
        pose_numbers=range(len(rows)),
        read_pose=read_pose,
        intrinsics=[camera.fx, camera.fy, camera.cx, camera.cy],
        colour_size=(camera.w, camera.h),
        depth_units_per_metre=camera.scale,
    )
