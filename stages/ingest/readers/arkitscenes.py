"""Reader for one capture of Apple's raw ARKitScenes. Each stream has its own timestamps, and poses are at 10 Hz."""

import re

import numpy as np
from scipy.spatial.transform import Rotation

from splatlabel.common.array_types import Float64Array, Int64Array
from splatlabel.common.errors import InputError
from splatlabel.common.geometry.trajectory import (
    SAME_FRAME_TOLERANCE_NS,
    Trajectory,
    find_nearest_timestamps,
    make_se3_matrix,
)
from splatlabel.common.storage.delimited_text import decode_text
from splatlabel.stages.ingest.capture import (
    Capture,
    CaptureFrame,
    DroppedFrames,
    Intrinsics,
    IntrinsicsFile,
    make_missing_depth_error,
)
from splatlabel.stages.ingest.directory import Directory, File
from splatlabel.stages.ingest.poses import UNTRACKED_POSE, Z_UP

_TRAJECTORY_FILE = "lowres_wide.traj"
_COLOUR_ASSETS = ("vga_wide", "lowres_wide")  # by decreasing resolution
_TIMESTAMP_PATTERN = re.compile(r".*_(\d{1,9}\.\d+)")
_MAX_GAP_NS = 250_000_000
_MAX_TRAJECTORY_VALUE = 1e9  # keeps timestamps in nanoseconds within int64
_TIMESTAMP, _ROTATION_VECTOR, _TRANSLATION = 0, slice(1, 4), slice(4, 7)
"""The columns of the trajectory file, whose poses are world-to-camera."""


class _AssetStream:
    """The files of one asset, by time in nanoseconds."""

    def __init__(self, directory: Directory, name: str, suffix: str = "png") -> None:
        self._name = name
        self._suffix = suffix
        files = {}
        for stem, file in directory.index_files_by_stem(name, suffix).items():
            if match := _TIMESTAMP_PATTERN.fullmatch(stem):
                files[round(float(match[1]) * 1e9)] = file
        self.files = dict(sorted(files.items()))
        self.times_ns = np.array(list(self.files), np.int64)

    def find_files(self, times_ns: Int64Array, tolerance_ns: int = SAME_FRAME_TOLERANCE_NS) -> list[File | None]:
        """Return the file nearest to each of `times_ns`, or None if there is none within `tolerance_ns`."""
        files = list(self.files.values())
        indices = find_nearest_timestamps(self.times_ns, times_ns, tolerance_ns)
        return [files[index] if index >= 0 else None for index in indices]

    def record_gaps(self, dropped_frames: DroppedFrames, times_ns: Int64Array) -> None:
        """Count the frames with no file within `_MAX_GAP_NS` as dropped. Shorter gaps are normal in every stream."""
        for time_ns, file in zip(times_ns.tolist(), self.find_files(times_ns, _MAX_GAP_NS), strict=True):
            dropped_frames.expect_file(time_ns, file, f"{self._name}/*_{time_ns * 1e-9:.3f}.{self._suffix}")


def is_export(directory: Directory) -> bool:
    has_images = any(_has_asset(directory, name) for name in ("lowres_depth", *_COLOUR_ASSETS))
    return _TRAJECTORY_FILE in directory or has_images


def read_capture(directory: Directory) -> Capture:
    trajectory_file = directory.require_file(_TRAJECTORY_FILE)
    trajectory = trajectory_file.read(_parse_trajectory)
    depth = _AssetStream(directory, "lowres_depth")
    if not depth.files:
        raise make_missing_depth_error(directory, "lowres_depth/", "download that asset too")
    colour, pincams = _open_colour_streams(directory)
    is_depth_only = find_nearest_timestamps(colour.times_ns, depth.times_ns, SAME_FRAME_TOLERANCE_NS) < 0
    times_ns = np.union1d(colour.times_ns, depth.times_ns[is_depth_only])
    dropped_frames = DroppedFrames(directory, len(times_ns))
    poses, has_pose = trajectory.interpolate_poses(times_ns)
    if not trajectory_file.read(lambda content: content.rstrip(b" \0").endswith(b"\n")):
        uncovered_count = int((times_ns > trajectory.times_ns[-1]).sum())
        dropped_frames.check_drop_count(uncovered_count, trajectory_file.make_error("it is truncated"))
    for stream in (colour, depth, pincams):
        stream.record_gaps(dropped_frames, times_ns[has_pose])
    frame_files = zip(
        colour.find_files(times_ns, 0),
        depth.find_files(times_ns),
        _AssetStream(directory, "confidence").find_files(times_ns),
        pincams.find_files(times_ns, _MAX_GAP_NS),
        strict=True,
    )
    frames = [
        CaptureFrame(
            name=colour_file.name if colour_file else "",
            time_s=times_ns[index] * 1e-9,
            world_from_camera=poses[index] if has_pose[index] else UNTRACKED_POSE,
            intrinsics=IntrinsicsFile(pincam_file, _parse_pincam),
            colour=colour_file,
            depth=depth_file,
            confidence=confidence_file,
        )
        for index, (colour_file, depth_file, confidence_file, pincam_file) in enumerate(frame_files)
        if pincam_file
    ]
    laser = _AssetStream(directory, "highres_depth")
    splits = [part for part in directory.url.split("/") if part in ("Training", "Validation")]
    return Capture(
        kind="arkitscenes",
        directory=directory,
        frames=frames,
        dropped_frames=dropped_frames,
        world_up=Z_UP,
        laser_files=[(time_ns * 1e-9, file) for time_ns, file in laser.files.items()],
        properties={"split": splits[-1]} if splits else {},
        flags=["ultrawide_has_no_lens_model"] if _has_asset(directory, "ultrawide") else [],
    )


def _has_asset(directory: Directory, name: str) -> bool:
    return directory.has_any(name, f"{name}.zip")


def _open_colour_streams(directory: Directory) -> tuple[_AssetStream, _AssetStream]:
    """Return the images and the intrinsics of the highest resolution that has both."""
    for name in _COLOUR_ASSETS:
        images = _AssetStream(directory, name)
        pincams = _AssetStream(directory, f"{name}_intrinsics", "pincam")
        if images.files and pincams.files:
            return images, pincams
    cause = f"{directory.url}: it has no colour images with intrinsics"
    raise InputError(cause, "download vga_wide and vga_wide_intrinsics")


def _parse_rows(content: bytes, column_count: int) -> Float64Array:
    rows = [line.split() for line in decode_text(content).splitlines() if line.strip()]
    if len(rows) > 1 and len(rows[-1]) < column_count:
        rows.pop()  # truncated
    if not rows or any(len(row) != column_count for row in rows):
        raise ValueError(f"expected {column_count} numbers on each line")
    return np.array(rows, np.float64)


def _parse_pincam(content: bytes) -> Intrinsics:
    _width, _height, *intrinsics = map(float, _parse_rows(content, column_count=6)[0])
    return intrinsics


def _parse_trajectory(content: bytes) -> Trajectory:
    rows = _parse_rows(content, column_count=7)
    rows = rows[(abs(rows) < _MAX_TRAJECTORY_VALUE).all(1)]
    if len(rows) == 0:
        raise ValueError("it has no finite pose")
    times_ns, indices = np.unique(np.rint(rows[:, _TIMESTAMP] * 1e9).astype(np.int64), return_index=True)
    rotations = Rotation.from_rotvec(rows[indices, _ROTATION_VECTOR]).inv()
    return Trajectory(times_ns, make_se3_matrix(rotations, -rotations.apply(rows[indices, _TRANSLATION])))
