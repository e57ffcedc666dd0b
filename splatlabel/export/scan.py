"""Exporting one scan to a directory of plain files."""

import json
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import asdict, dataclass
from typing import Any

from splatlabel.common.concurrency import parallel_map
from splatlabel.common.errors import InputError
from splatlabel.common.geometry.camera import OPENGL_FROM_OPENCV
from splatlabel.common.image import codecs
from splatlabel.common.layers.filters import MOTION_MASK_MISSING
from splatlabel.common.layers.registry import CAMERA_SERIES, Series
from splatlabel.common.progress import log, track
from splatlabel.common.storage.store import Store
from splatlabel.dataset.file_stems import index_frames_by_stem
from splatlabel.dataset.frame import CameraName
from splatlabel.dataset.scan import FrameInfo, LabelledScan
from splatlabel.export.directory import ExportDirectory

type _FramesByStem = dict[str, FrameInfo]
"""A camera's frames, by the stem of their file names."""
type _FramesBySeries = Mapping[Series, _FramesByStem]

_IMAGE_DIRECTORIES = {
    "rgb": "rgb",
    "depth": "depth",
    "normals": "normals",
    "confidence": "confidence",
    "motion": "motion_mask",
    "lidar": "lidar",
    "lidar_confidence": "lidar_confidence",
}
"""By the image's name in the index."""
_LIDAR_IMAGES = ("lidar", "lidar_confidence")
_PARTS_WITH_FRAMES = frozenset({"frames", "lidar", "nerfstudio"})
_PART_KEYS = {"nerfstudio": "transforms.json", "splat": "splat.ply", "mesh": "mesh.ply"}


@dataclass(frozen=True, kw_only=True)
class ExportOptions:
    parts: Collection[str]
    cameras: Sequence[CameraName]
    min_confidence: int
    exclude_moving: bool = False
    """Whether to mask the labels in the motion mask, which the scan must then have."""


def export_scan(scan: LabelledScan, output: Store, options: ExportOptions) -> int:
    """Write `options.parts` of `scan` to its directory `output`, and return the number of frames written."""
    frames_by_series = {
        series: index_frames_by_stem(frames) for series, frames in _select_frames(scan, options).items()
    }
    directory = ExportDirectory(output, scan.fingerprint)
    with directory.reserve_keys(_list_keys(frames_by_series, options.parts)):
        _write_parts(scan, directory, frames_by_series, options)
    return sum(map(len, frames_by_series.values()))


def _select_frames(scan: LabelledScan, options: ExportOptions) -> dict[Series, list[FrameInfo]]:
    frames_by_series: dict[Series, list[FrameInfo]] = {}
    if _PARTS_WITH_FRAMES.intersection(options.parts):
        frames_by_series = {camera: frames for camera in options.cameras if (frames := scan.frames(camera))}
        if not frames_by_series:
            raise InputError(f"{scan.segment}: it has no {options.cameras[0]} frames", "omit --camera")
        if not scan.has_motion_mask:
            log.warning("warning: %s is %s", scan.segment, MOTION_MASK_MISSING.description)
    if "laser" in options.parts and "wide" in options.cameras and (laser_frames := scan.frames(target="laser")):
        frames_by_series["laser"] = laser_frames
    if set(options.parts) == {"laser"} and not frames_by_series:
        log.warning("warning: %s has no laser frames of the %s camera", scan.segment, options.cameras[0])
    return frames_by_series


def _write_parts(
    scan: LabelledScan,
    output: ExportDirectory,
    frames_by_series: _FramesBySeries,
    options: ExportOptions,
) -> None:
    parts = options.parts
    for series, frames_by_stem in frames_by_series.items():
        _write_frames(scan, output, series, frames_by_stem, options)
    if "splat" in parts:
        output.write(_PART_KEYS["splat"], scan.read_splat_file("ply"))
    if "mesh" in parts:
        from splatlabel.export.mesh import build_mesh_ply  # Only this part needs Open3D.

        output.write(_PART_KEYS["mesh"], build_mesh_ply(scan, options.min_confidence))
    if "nerfstudio" in parts:
        point_cloud = {"ply_file_path": _PART_KEYS["mesh"]} if output.has_exported_file(_PART_KEYS["mesh"]) else {}
        scene = {"camera_model": "OPENCV", **point_cloud, "frames": list(_iter_nerfstudio_frames(frames_by_series))}
        _write_json(output, _PART_KEYS["nerfstudio"], scene)


def _get_image_keys(series: Series, stem: str, frame: FrameInfo, parts: Collection[str]) -> dict[str, str]:
    """Return the key of each exported image of `frame`, by its name in the index."""
    includes_lidar = "lidar" in parts or series == "laser"
    return {
        name: f"{series}/{directory}/{stem}.{'jpg' if name == 'rgb' else 'png'}"
        for name, directory in _IMAGE_DIRECTORIES.items()
        if frame.has_image(name) and (includes_lidar or name not in _LIDAR_IMAGES)
    }


def _get_cameras_key(series: Series) -> str:
    return f"{series}/cameras.json"


def _list_keys(frames_by_series: _FramesBySeries, parts: Collection[str]) -> set[str]:
    keys = {_PART_KEYS[part] for part in parts if part in _PART_KEYS}
    for series, frames_by_stem in frames_by_series.items():
        keys.add(_get_cameras_key(series))
        for stem, frame in frames_by_stem.items():
            keys.update(_get_image_keys(series, stem, frame, parts).values())
    return keys


def _write_frames(
    scan: LabelledScan, output: ExportDirectory, series: Series, frames_by_stem: _FramesByStem, options: ExportOptions
) -> None:
    def write_frame(stem: str) -> dict[str, Any]:
        """Write one frame's images, and return its entry in `cameras.json`."""
        frame = frames_by_stem[stem]
        image_keys = _get_image_keys(series, stem, frame, options.parts)
        blobs = scan.read_encoded_images(frame, list(image_keys))
        if series != "laser":
            blobs = _mask_labels(blobs, options)
        for name, key in image_keys.items():
            output.write(key, blobs[name])
        return {
            "name": stem,
            "source_name": frame.name,
            "time_ns": frame.time_ns,
            "held_out": frame.held_out,
            **asdict(frame.camera.pinhole),
            "world_from_camera": frame.camera.world_from_camera.tolist(),
        }

    # Closing waits for the threads, so that no file is written after an interrupted export has saved its record.
    with closing(entry for entry in parallel_map(write_frame, frames_by_stem)) as entries:
        _write_json(output, _get_cameras_key(series), list(track(entries, f"export {series}", len(frames_by_stem))))


def _mask_labels(blobs: dict[str, bytes], options: ExportOptions) -> dict[str, bytes]:
    """Return the encoded images, with no depth or normal at the pixels that `options` excludes."""
    if options.min_confidence <= 1 and not options.exclude_moving:  # A confidence of 0 already means no label.
        return blobs
    is_excluded = codecs.decode_grey(blobs["confidence"]) < options.min_confidence
    if options.exclude_moving:
        is_excluded |= codecs.decode_grey(blobs["motion"]) > 0
    depth_mm = codecs.decode_single_channel(blobs["depth"])
    depth_mm[is_excluded] = 0
    normal_codes = codecs.decode_rgb(blobs["normals"])
    normal_codes[is_excluded] = codecs.INVALID_NORMAL_CODE
    return blobs | {"depth": codecs.encode_png(depth_mm), "normals": codecs.encode_png(normal_codes)}


def _iter_nerfstudio_frames(frames_by_series: _FramesBySeries) -> Iterator[dict[str, Any]]:
    """Yield the frames of `transforms.json`, which uses OpenGL's camera axes and pixel centres at +0.5."""
    for camera in CAMERA_SERIES:
        for stem, frame in frames_by_series.get(camera, {}).items():
            pinhole = frame.camera.pinhole
            image_keys = _get_image_keys(camera, stem, frame, parts=())
            yield {
                "file_path": image_keys["rgb"],
                "depth_file_path": image_keys["depth"],
                "transform_matrix": (frame.camera.world_from_camera @ OPENGL_FROM_OPENCV).tolist(),
                "fl_x": pinhole.fx,
                "fl_y": pinhole.fy,
                "cx": pinhole.cx + 0.5,
                "cy": pinhole.cy + 0.5,
                "w": pinhole.width,
                "h": pinhole.height,
            }


def _write_json(output: ExportDirectory, key: str, value: object) -> None:
    output.write(key, json.dumps(value, indent=1).encode())
