"""Reader for `transforms.json` with depth, in nerfstudio's and Instant NGP's dialects. Poses have OpenGL axes."""

import math
import re
from collections.abc import Sequence
from pathlib import PurePosixPath

import cv2
import numpy as np
from pydantic import AliasChoices, BaseModel, Field, FiniteFloat, PositiveFloat

from splatlabel.common.errors import InputError
from splatlabel.stages.ingest import datasets
from splatlabel.stages.ingest.capture import Capture, CaptureFrame, DroppedFrames, Intrinsics, make_missing_depth_error
from splatlabel.stages.ingest.directory import Directory, File
from splatlabel.stages.ingest.parsing import read_json
from splatlabel.stages.ingest.poses import Y_UP, Z_UP, MatrixRow, parse_matrix_pose

_FILE_NAMES = ("transforms.json", "transformations_colmap.json", "transformations.json")
"""In order of preference. The last two are MuSHRoom's optimised and raw poses."""
_DEPTH_DIRECTORY_NAMES = ("depth", "depths")
_PERSPECTIVE_MODELS = ("OPENCV", "FULL_OPENCV", "PINHOLE", "SIMPLE_PINHOLE", "RADIAL", "SIMPLE_RADIAL", "PERSPECTIVE")
_MAX_DISTORTION = 0.01  # displacement as a fraction of the image's long side
_LIDAR_RANGE_M = 5.0


class _Camera(BaseModel):
    """The fields that the file has at its top level, in each frame, or both."""

    fl_x: FiniteFloat | None = None
    fl_y: FiniteFloat | None = None
    cx: FiniteFloat | None = None
    cy: FiniteFloat | None = None
    w: FiniteFloat | None = None
    h: FiniteFloat | None = None
    camera_model: str | None = Field(None, validation_alias=AliasChoices("model", "camera_model"))
    k1: FiniteFloat | None = None
    k2: FiniteFloat | None = None
    k3: FiniteFloat | None = None
    p1: FiniteFloat | None = None
    p2: FiniteFloat | None = None


class _Frame(_Camera):
    file_path: str
    transform_matrix: list[MatrixRow] = Field(min_length=3, max_length=4)
    depth_file_path: str | None = None
    depth_path: str | None = None
    """Instant NGP's name for `depth_file_path`."""
    mask_path: str | None = None
    timestamp: FiniteFloat | None = None


class _Scene(_Camera):
    frames: list[_Frame] = Field(min_length=1)
    integer_depth_scale: PositiveFloat | None = None
    """Metres per depth unit."""
    orientation_override: str | None = None


def is_export(directory: Directory) -> bool:
    # ScanNet++ has such a file for its DSLR images, which have no depth.
    return directory.has_any(*_FILE_NAMES) and not directory.url.endswith("/dslr/nerfstudio")


def read_capture(directory: Directory) -> Capture:
    file = directory.require_file(next(name for name in _FILE_NAMES if name in directory))
    scene = read_json(file, _Scene)
    # NeRFCapture's receivers, such as SplaTAM's, number their frames and store ARKit's cameras unchanged.
    is_arkit = all(frame.depth_path and frame.fl_x and _get_stem(frame.file_path).isdecimal() for frame in scene.frames)
    all_records = [_inherit_camera(frame, scene) for frame in scene.frames]
    first = all_records[0]
    records = _sort_records([record for record in all_records if (record.w, record.h) == (first.w, first.h)])
    intrinsics = [_get_intrinsics(record, file, pixel_centre=0 if is_arkit else 0.5) for record in records]
    _check_lens(first, _get_intrinsics(first, file, pixel_centre=0), file)
    dropped_frames = DroppedFrames(directory, len(records))
    colour_files = [
        dropped_frames.expect_file(index, _find_image(directory, record.file_path), record.file_path)
        for index, record in enumerate(records)
    ]
    depth_files = _find_depth_files(directory, records, dropped_frames)
    has_timestamps = all(record.timestamp is not None for record in records)

    def read_frame(index: int) -> CaptureFrame:
        record = records[index]
        colour_file = colour_files[index]
        return CaptureFrame(
            name=colour_file.name if colour_file else _get_stem(record.file_path),
            time_s=record.timestamp or 0 if has_timestamps else index * datasets.KEYFRAME_PERIOD_S,
            world_from_camera=parse_matrix_pose(
                [value for row in record.transform_matrix for value in row],
                lambda cause: file.make_error(f"{record.file_path}: {cause}"),
            ),
            intrinsics=intrinsics[index],
            colour=colour_file,
            depth=depth_files[index],
            static_mask=_find_mask(directory, record),
        )

    omitted_count = len(all_records) - len(records)
    return datasets.make_dataset_capture(
        dropped_frames.read_frames(read_frame, range(len(records))),
        kind="transforms",
        directory=directory,
        dropped_frames=dropped_frames,
        world_up=Y_UP if is_arkit else Z_UP if scene.orientation_override == "none" else None,
        colour_size=(round(first.w), round(first.h)) if first.w and first.h else None,
        sensor_range_m=_LIDAR_RANGE_M if is_arkit else math.inf,
        depth_units_per_metre=1 / scene.integer_depth_scale if scene.integer_depth_scale else None,
        notices=[f"{omitted_count} frames of another image size left out"] if omitted_count else [],
    )


def _inherit_camera(frame: _Frame, scene: _Scene) -> _Frame:
    return frame.model_copy(
        update={name: getattr(scene, name) for name in _Camera.model_fields if getattr(frame, name) is None}
    )


def _sort_records(records: list[_Frame]) -> list[_Frame]:
    """Return the listed order or that of the names, whichever has the shorter path. COLMAP's order is arbitrary."""

    def get_natural_key(record: _Frame) -> str:
        return re.sub(r"\d+", lambda match: match[0].zfill(24), record.file_path)

    def compute_path_length(ordered: Sequence[_Frame]) -> float:
        positions = np.array([[row[3] for row in record.transform_matrix[:3]] for record in ordered], np.float64)
        with np.errstate(all="ignore"):
            return float(np.nansum(np.linalg.norm(np.diff(positions, axis=0), axis=1)))

    return min(sorted(records, key=get_natural_key), records, key=compute_path_length)


def _get_intrinsics(record: _Frame, file: File, *, pixel_centre: float) -> Intrinsics:
    """`pixel_centre` is the coordinate of the first pixel's centre in `file`."""
    if record.fl_x is None or record.cx is None or record.cy is None:
        cause = f"{file.url}: it has no `fl_x`, `cx` and `cy` for {record.file_path}"
        raise InputError(cause, "add them in pixels, at the top level or in each frame")
    return [record.fl_x, record.fl_y or record.fl_x, record.cx - pixel_centre, record.cy - pixel_centre]


def _check_lens(record: _Frame, intrinsics: Intrinsics, file: File) -> None:
    remedy = "undistort the colour and depth images, and give the resulting pinhole intrinsics"
    if (record.camera_model or "OPENCV").upper() not in _PERSPECTIVE_MODELS:
        raise InputError(f"{file.url}: its camera model {record.camera_model} is not a perspective camera", remedy)
    fx, _, cx, cy = intrinsics
    coefficients = np.array([value or 0.0 for value in (record.k1, record.k2, record.p1, record.p2, record.k3)])
    if not (coefficients.any() and fx and max(cx, cy) > 0):
        return
    with np.errstate(all="ignore"):
        rays = np.array([[-cx / fx * fraction, -cy / fx * fraction, 1] for fraction in (0.5, 0.75, 1)])
        distorted, _ = cv2.projectPoints(rays, np.zeros(3), np.zeros(3), np.eye(3), coefficients)
        distortion = np.linalg.norm(distorted[:, 0] - rays[:, :2], axis=1).max() * fx / (2 * max(cx, cy))
    if not distortion <= _MAX_DISTORTION:
        raise InputError(f"{file.url}: its lens distortion displaces pixels by {distortion:.1%} of the image", remedy)


def _get_stem(path: str) -> str:
    return re.sub(r"\.(jpe?g|png)$", "", PurePosixPath(path.replace("\\", "/")).name, flags=re.IGNORECASE)


def _find_image(directory: Directory, path: str) -> File | None:
    """Instant NGP's paths can lack the suffix."""
    candidates = (path, *(f"{path}.{suffix}" for suffix in datasets.COLOUR_SUFFIXES))
    return next(filter(None, map(directory.find_path, candidates)), None)


def _find_mask(directory: Directory, record: _Frame) -> File | None:
    if not record.mask_path:
        return None
    if mask_file := directory.find_path(record.mask_path):
        return mask_file
    raise InputError(f"{directory.store.get_url(record.mask_path)}: it is missing", "copy it, or remove `mask_path`")


def _find_depth_files(directory: Directory, records: list[_Frame], dropped_frames: DroppedFrames) -> list[File | None]:
    """Return each record's depth file. If no record names one, they are matched to the colour files by name."""
    paths = [record.depth_file_path or record.depth_path for record in records]
    if any(paths):
        files = [directory.find_path(path) if path else None for path in paths]
    else:
        name = next((name for name in _DEPTH_DIRECTORY_NAMES if name in directory), _DEPTH_DIRECTORY_NAMES[0])
        files_by_stem = directory.index_files_by_stem(name, *datasets.DEPTH_SUFFIXES)
        paths = [f"{name}/{_get_stem(record.file_path)}.png" for record in records]
        files = [files_by_stem.get(_get_stem(record.file_path)) for record in records]
    if not any(files):
        example_path = next(filter(None, paths))
        raise make_missing_depth_error(directory, example_path, "give each frame a `depth_file_path` with metric depth")
    return [
        dropped_frames.expect_file(index, file, path) if path else None
        for index, (file, path) in enumerate(zip(files, paths, strict=True))
    ]
