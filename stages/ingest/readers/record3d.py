"""Reader for Record3D's `.r3d` file, which is a zip archive, and for its EXR + JPG export."""

from typing import Annotated

from pydantic import BaseModel, Field, PositiveFloat, PositiveInt

from splatlabel.common.geometry.camera import OPENGL_FROM_OPENCV
from splatlabel.stages.ingest.capture import Capture, CaptureFrame, DroppedFrames, make_missing_depth_error
from splatlabel.stages.ingest.directory import Directory
from splatlabel.stages.ingest.parsing import read_json
from splatlabel.stages.ingest.poses import Y_UP, parse_quaternion_pose, require_finite_time

_LIDAR_CAMERA_TYPE = 1
_QUATERNION, _POSITION = slice(0, 4), slice(4, 7)


class _Metadata(BaseModel):
    width: PositiveInt = Field(alias="w")
    height: PositiveInt = Field(alias="h")
    fps: PositiveFloat = 60
    column_major_camera_matrix: list[float] = Field(alias="K", min_length=9, max_length=9)
    poses: list[Annotated[list[float | None], Field(min_length=7, max_length=7)]]
    times_s: list[float] = Field([], alias="frameTimestamps")
    frame_intrinsics: list[Annotated[list[float], Field(min_length=4, max_length=4)]] = Field(
        [], alias="perFrameIntrinsicCoeffs"
    )
    camera_type: int = Field(_LIDAR_CAMERA_TYPE, alias="cameraType")
    initial_pose: list[float] | None = Field(None, alias="initPose")


def is_export(directory: Directory) -> bool:
    return (
        (directory.url.lower().endswith((".r3d", "/exr_rgbd")) and directory.has_any("metadata", "depth"))
        or "rgbd" in directory
        or ("metadata.json" in directory and directory.has_any("rgb", "depth"))
    )


def read_capture(directory: Directory) -> Capture:
    is_r3d = directory.has_any("rgbd", "metadata")
    file = directory.require_file("metadata" if is_r3d else "metadata.json")
    metadata = read_json(file, _Metadata)
    colour_directory, depth_directory, depth_suffix = ("rgbd", "rgbd", "depth") if is_r3d else ("rgb", "depth", "exr")
    colour_files = directory.index_files_by_number(colour_directory, "jpg", "jpeg")
    depth_files = directory.index_files_by_number(depth_directory, depth_suffix)
    confidence_files = directory.index_files_by_number(depth_directory, "conf")
    if not depth_files:
        raise make_missing_depth_error(directory, f"{depth_directory}/N.{depth_suffix}", "export as .r3d or EXR + JPG")
    if metadata.camera_type != _LIDAR_CAMERA_TYPE and len({tuple(pose) for pose in metadata.poses}) < 2:
        raise file.make_error("it is from the front camera, which has no poses, and not from the LiDAR")
    numbers = sorted({*range(len(metadata.poses)), *colour_files, *depth_files})
    dropped_frames = DroppedFrames(directory, len(numbers))
    fx, _, _, _, fy, _, cx, cy, _ = metadata.column_major_camera_matrix

    def read_frame(number: int) -> CaptureFrame:
        if any(values and number >= len(values) for values in (metadata.times_s, metadata.frame_intrinsics)):
            raise file.make_error(f"it has no timestamp or intrinsics for frame {number}")
        if number >= len(metadata.poses):
            raise file.make_error(f"it has no pose for frame {number}")
        time_s = metadata.times_s[number] if metadata.times_s else number / metadata.fps
        pose_values = metadata.poses[number][_POSITION] + metadata.poses[number][_QUATERNION]
        return CaptureFrame(
            name=colour_files[number].name if number in colour_files else str(number),
            time_s=require_finite_time(time_s, file.make_error),
            world_from_camera=parse_quaternion_pose(pose_values, file.make_error) @ OPENGL_FROM_OPENCV,
            intrinsics=metadata.frame_intrinsics[number] if metadata.frame_intrinsics else [fx, fy, cx, cy],
            colour=colour_files.get(number),
            depth=depth_files.get(number),
            confidence=confidence_files.get(number),
        )

    for number in numbers:
        dropped_frames.expect_file(number, colour_files.get(number), f"{colour_directory}/{number}.jpg")
        dropped_frames.expect_file(number, depth_files.get(number), f"{depth_directory}/{number}.{depth_suffix}")
    return Capture(
        kind="record3d",
        directory=directory,
        frames=dropped_frames.read_frames(read_frame, numbers),
        dropped_frames=dropped_frames,
        # In versions without `initPose`, the world frame is the first camera's frame.
        world_up=Y_UP if metadata.initial_pose else None,
        colour_size=(metadata.width, metadata.height),
    )
