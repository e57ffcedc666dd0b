"""Reader for the `keyframes` directory of Polycam's raw data. File names are timestamps in microseconds."""

from pydantic import BaseModel, PositiveInt, create_model

from splatlabel.stages.ingest.capture import Capture, CaptureFrame, DroppedFrames, make_missing_depth_error
from splatlabel.stages.ingest.directory import Directory, File
from splatlabel.stages.ingest.parsing import read_json
from splatlabel.stages.ingest.poses import Y_UP, parse_matrix_pose

_POSE_FIELDS = [f"t_{row}{column}" for row in range(3) for column in range(4)]
_CORRECTED_PREFIX = "corrected_"
_MIN_CORRECTED_FRACTION = 0.9


class _IntrinsicsRecord(BaseModel):
    fx: float
    fy: float
    cx: float
    cy: float
    width: PositiveInt
    height: PositiveInt


_CameraRecord = create_model(  # type: ignore[call-overload]
    "_CameraRecord", __base__=_IntrinsicsRecord, **dict.fromkeys(_POSE_FIELDS, (float | None, ...))
)


def is_export(directory: Directory) -> bool:
    return (
        (directory.url.lower().endswith("/keyframes") and directory.has_any("images", "depth"))
        or ("mesh_info.json" in directory and "keyframes" not in directory)
        or directory.has_any("corrected_cameras", "corrected_images")
        or all(name in directory for name in ("cameras", "images", "depth"))
    )


def read_capture(directory: Directory) -> Capture:
    depth_files = directory.index_files_by_number("depth", "png")
    confidence_files = directory.index_files_by_number("confidence", "png")
    if not depth_files:
        remedy = "capture in LiDAR or Room mode with developer mode on"
        raise make_missing_depth_error(directory, "keyframes/depth/T.png", remedy)
    # Corrected images are consistent only with corrected cameras, so the two sets are never mixed.
    corrected_count = _count_complete_frames(directory, _CORRECTED_PREFIX)
    uncorrected_count = _count_complete_frames(directory, "")
    is_corrected = corrected_count > _MIN_CORRECTED_FRACTION * uncorrected_count
    notices = []
    if not is_corrected:
        notices.append(f"uncorrected poses used, as {corrected_count} of {uncorrected_count} frames are corrected")
    prefix = _CORRECTED_PREFIX if is_corrected else ""
    colour_files, camera_files = _index_images_and_cameras(directory, prefix)
    times_us = sorted({*depth_files, *colour_files, *camera_files})
    dropped_frames = DroppedFrames(directory, len(times_us))
    colour_sizes = {}

    def read_frame(time_us: int) -> CaptureFrame:
        file = camera_files[time_us]
        camera = read_json(file, _CameraRecord)
        colour_sizes[time_us] = (camera.width, camera.height)
        return CaptureFrame(
            name=colour_files[time_us].name if time_us in colour_files else str(time_us),
            time_s=time_us * 1e-6,
            world_from_camera=parse_matrix_pose([getattr(camera, name) for name in _POSE_FIELDS], file.make_error),
            intrinsics=[camera.fx, camera.fy, camera.cx, camera.cy],
            colour=colour_files.get(time_us),
            depth=depth_files.get(time_us),
            confidence=confidence_files.get(time_us),
        )

    for time_us in times_us:
        dropped_frames.expect_file(time_us, colour_files.get(time_us), f"{prefix}images/{time_us}.jpg")
        dropped_frames.expect_file(time_us, camera_files.get(time_us), f"{prefix}cameras/{time_us}.json")
        dropped_frames.expect_file(time_us, depth_files.get(time_us), f"depth/{time_us}.png")
    frames = dropped_frames.read_frames(read_frame, sorted(camera_files))
    return Capture(
        kind="polycam",
        directory=directory,
        frames=frames,
        dropped_frames=dropped_frames,
        world_up=Y_UP,
        colour_size=colour_sizes[min(colour_sizes)],
        has_black_border=is_corrected,
        properties={"corrected": is_corrected},
        notices=notices,
    )


def _index_images_and_cameras(directory: Directory, prefix: str) -> tuple[dict[int, File], dict[int, File]]:
    colour_files = directory.index_files_by_number(f"{prefix}images", "jpg", "jpeg")
    return colour_files, directory.index_files_by_number(f"{prefix}cameras", "json")


def _count_complete_frames(directory: Directory, prefix: str) -> int:
    colour_files, camera_files = _index_images_and_cameras(directory, prefix)
    return len(colour_files.keys() & camera_files.keys())
