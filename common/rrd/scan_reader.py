"""Reads a scan in the corpus's format, and handles the format's irregularities so that the stages need not."""

from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from pathlib import Path

import av
import numpy as np
from scipy.spatial.transform import Rotation

from splatlabel.common.array_types import BoolArray, Float64Array, Int64Array
from splatlabel.common.concurrency import parallel_map
from splatlabel.common.errors import InputError, SkipScan
from splatlabel.common.geometry.camera import Camera, Pinhole
from splatlabel.common.geometry.distortion import LensDistortion, Rectifier
from splatlabel.common.geometry.trajectory import Trajectory, find_nearest_timestamps, make_se3_matrix
from splatlabel.common.image import codecs
from splatlabel.common.image.border_mask import BorderMask
from splatlabel.common.rrd import entities, video
from splatlabel.common.rrd.depth import LidarStream
from splatlabel.common.rrd.laser import LaserDepthStream, PosedLaserDepthStream
from splatlabel.common.rrd.reader import FOCAL_LENGTH_INDICES, BlobColumn, LayerFile, parse_pinhole_components
from splatlabel.common.scan.frames import Frame

_INTRINSICS_TOLERANCE_NS = 250_000_000  # autofocus is slow, so a neighbouring row can replace a dropped one
_LEADING_PADDING_PROPERTY = "n_frames_before_pose_span"
_TRAILING_PADDING_PROPERTY = "n_frames_after_pose_span"

# Values of Rerun's `ViewDir` and `TransformRelation` enums.
_VIEW_DIRECTION_UP = 1
_VIEW_DIRECTION_DOWN = 2
_CHILD_FROM_PARENT = 2


class ScanReader:
    """A `camera` argument is "wide" or "ultrawide"."""

    def __init__(self, segment: str, layers: Mapping[str, tuple[Path, str]]) -> None:
        """`layers` maps each layer's name to its local path and the name that error messages use for it."""
        self._files = {layer: LayerFile(path, name=name) for layer, (path, name) in layers.items()}
        self._packets_by_camera: dict[str, BlobColumn] = {}
        for file in self._files.values():
            if file.recording_id != segment:
                raise InputError(
                    f"{file.name}: it belongs to scan {file.recording_id!r}, not {segment!r}",
                    "name each layer file after the scan that it belongs to",
                )

    def get_text_property(self, name: str) -> str | None:
        """Return a recording property as text. Schema v1 has one entity per property, and v2 one per group."""
        base_file = self._files["base"]
        values = base_file.read_static(f"/__properties/{name}").get("value")
        values = values or base_file.read_static("/__properties/**").get(name)
        return str(values[0]) if values else None

    @cached_property
    def world_up(self) -> Float64Array:
        """(3,) unit vector in the world frame; +z unless the scan specifies another axis."""
        components = self._files["base"].read_static(entities.WORLD)
        axes = np.ravel(components.get("ViewCoordinates:xyz", [0, 0, _VIEW_DIRECTION_UP]))
        return np.asarray((axes == _VIEW_DIRECTION_UP).astype(np.float64) - (axes == _VIEW_DIRECTION_DOWN))

    @cached_property
    def lidar(self) -> LidarStream:
        return LidarStream(self._files["depth"])

    @cached_property
    def laser(self) -> LaserDepthStream:
        """The laser ground truth, which is empty if the scan has none. Only `evaluate` may read it."""
        file = self._files.get("gt_depth", self._files["depth"])
        v2_stream = PosedLaserDepthStream(file, self._files.get("gt_poses"))
        return v2_stream if len(v2_stream.times_ns) else LaserDepthStream(file, entities.LASER)

    @cached_property
    def valid_mask(self) -> BoolArray | None:
        """(H, W), false on the wide images' black border; None if they have no border."""
        blobs = self._files["calibration"].read_static(entities.get_valid_mask_entity("wide")).get("png")
        return codecs.decode_grey(bytes(blobs[0])) > 0 if blobs else None

    @cached_property
    def user_masks(self) -> BlobColumn:
        """The user's masks as PNGs, which are non-zero on moving pixels. It is empty if the scan has none."""
        return self._files["depth"].read_blobs(entities.USER_MASK, "png")

    @cached_property
    def rectifier(self) -> Rectifier | None:
        """The ultrawide's rectifier, or None if it has no lens model."""
        file = self._files["calibration"]
        components = file.read_static(entities.get_pinhole_entity("ultrawide"))
        if entities.LENS_COEFFICIENTS not in components:
            return None
        try:
            x, y = components["distortion_center_xy"]
            width, height = components["reference_dimensions_wh"]
            _, pinholes = self._read_intrinsics("ultrawide")
            lens = LensDistortion(tuple(components[entities.LENS_COEFFICIENTS][0]), (x, y), (width, height))
            return Rectifier.from_distortion(lens, pinholes[len(pinholes) // 2])
        except (KeyError, ValueError) as error:
            raise file.make_error(f"the ultrawide's lens model is invalid ({error})") from error

    def has_video(self, camera: str) -> bool:
        return f"video_{camera}" in self._files

    def get_video_times_ns(self, camera: str) -> Int64Array:
        return self._load_packets(camera).times_ns

    def decode_video(self, camera: str) -> Iterator[av.VideoFrame]:
        """Yield exactly one frame for each of `get_video_times_ns(camera)`."""
        file = self._get_video_file(camera)
        packets = self._load_packets(camera)
        _, pinholes = self._read_intrinsics(camera)
        width, height = pinholes[0].size
        frame_count = 0
        try:
            frames = video.decode_packets((packets[row] for row in range(len(packets))), self._read_codec(camera))
            for frame_count, frame in enumerate(frames, 1):
                if (frame.width, frame.height) != (width, height) or frame_count > len(packets):
                    raise file.make_error(f"frame {frame_count} does not match the {width}x{height} of the calibration")
                yield frame
        except av.FFmpegError as error:
            raise file.make_error(f"the video cannot be decoded after frame {frame_count}") from error
        if frame_count != len(packets):
            raise file.make_error(f"only {frame_count} of its {len(packets)} video frames decode")

    def iter_frame_jpegs(self, frames: Sequence[Frame]) -> Iterator[tuple[int, bytes]]:
        """Yield (time_ns, JPEG) for each of the wide `frames` in time order, at the resolution of its camera."""
        sizes_by_time_ns = {frame.time_ns: frame.camera.pinhole.size for frame in frames}
        border = BorderMask(self.valid_mask)

        def encode_frame(timed_frame: tuple[int, av.VideoFrame]) -> tuple[int, bytes]:
            time_ns, video_frame = timed_frame
            return time_ns, video.encode_frame_jpeg(video_frame, sizes_by_time_ns[time_ns], border)

        timed_frames = zip(self.get_video_times_ns("wide").tolist(), self.decode_video("wide"), strict=True)
        requested_frames = ((time_ns, frame) for time_ns, frame in timed_frames if time_ns in sizes_by_time_ns)
        return parallel_map(encode_frame, requested_frames)

    def read_frame_names(self, camera: str) -> dict[int, str]:
        """Return each frame's name in the original export, by timestamp in nanoseconds."""
        times_ns, names = self._get_video_file(camera).read_values(entities.get_video_entity(camera), "frame_name")
        return dict(zip(times_ns.tolist(), names, strict=True))

    def get_cameras(self, camera: str, times_ns: Int64Array) -> list[Camera | None]:
        """Return the unrectified camera at each of `times_ns`, or None where its pose or intrinsics are unknown."""
        world_from_rig, is_valid = self._trajectory.interpolate_poses(times_ns)
        intrinsics_times_ns, pinholes = self._read_intrinsics(camera)
        pinhole_indices = find_nearest_timestamps(intrinsics_times_ns, times_ns, _INTRINSICS_TOLERANCE_NS)
        is_valid &= (pinhole_indices >= 0) & (times_ns > 0)  # a stream's first row may have been moved to time 0
        poses = world_from_rig @ self._read_rig_from_camera(camera)
        return [
            Camera(pinholes[pinhole_index], pose) if is_pose_valid else None
            for pinhole_index, pose, is_pose_valid in zip(pinhole_indices, poses, is_valid, strict=True)
        ]

    def _get_video_file(self, camera: str) -> LayerFile:
        return self._files[f"video_{camera}"]

    def _load_packets(self, camera: str) -> BlobColumn:
        if camera not in self._packets_by_camera:
            file = self._get_video_file(camera)
            entity = entities.get_video_entity(camera)
            packets = file.read_blobs(entity, "VideoStream:sample")
            if not packets or self._read_codec(camera) not in video.DECODERS:
                raise file.make_error(f"it contains no AV1, HEVC or H.264 video at {entity}")
            self._packets_by_camera[camera] = packets
        return self._packets_by_camera[camera]

    def _read_codec(self, camera: str) -> int:
        """Return the video's FourCC, or 0 if it has none."""
        components = self._get_video_file(camera).read_static(entities.get_video_entity(camera))
        return int(components.get("VideoStream:codec", [0])[0])

    def _read_intrinsics(self, camera: str) -> tuple[Int64Array, list[Pinhole]]:
        """Return the timestamps and intrinsics, without a row at time 0 unless that is the only row."""
        file = self._files["calibration"]
        entity = entities.get_pinhole_entity(camera)
        times_ns, matrices = file.read_numbers(entity, "Pinhole:image_from_camera")
        _, resolutions = file.read_numbers(entity, "Pinhole:resolution")
        is_valid = times_ns > 0 if len(times_ns) > 1 else times_ns >= 0
        if not is_valid.any() or len(resolutions) != len(matrices) or not (matrices[:, FOCAL_LENGTH_INDICES] > 0).all():
            raise file.make_error(f"it contains no valid intrinsics at {entity}")
        return times_ns[is_valid], list(map(parse_pinhole_components, matrices[is_valid], resolutions[is_valid]))

    def _read_rig_from_camera(self, camera: str) -> Float64Array:
        file = self._files["calibration"]
        entity = entities.CAMERA[camera]
        components = file.read_static(entity)
        if "Transform3D:quaternion" not in components or "Transform3D:translation" not in components:
            if camera == "wide":
                return np.eye(4)
            raise file.make_error(f"it contains no extrinsics for {entity}")
        rotation = Rotation.from_quat(components["Transform3D:quaternion"][0])
        translation = np.array(components["Transform3D:translation"][0])
        return self._convert_to_parent_from_child(entity, make_se3_matrix(rotation, translation))

    def _convert_to_parent_from_child(self, entity: str, transforms: Float64Array) -> Float64Array:
        """Return `transforms`, inverted if `entity` declares them to be child-from-parent."""
        file = self._files["calibration"]
        _, relations = file.read_values(entity, "Transform3D:relation")
        relations = relations or file.read_static(entity).get("Transform3D:relation", [])
        return np.linalg.inv(transforms).astype(np.float64) if _CHILD_FROM_PARENT in relations else transforms

    @cached_property
    def _trajectory(self) -> Trajectory:
        """The rig's tracked poses."""
        file = self._files["calibration"]
        times_ns, translations = file.read_numbers(entities.RIG, "Transform3D:translation")
        _, quaternions = file.read_numbers(entities.RIG, "Transform3D:quaternion")
        if len(times_ns) == 0 or len(quaternions) != len(times_ns):
            raise SkipScan("it has no camera trajectory")
        pose_rows = np.c_[translations, quaternions]
        is_tracked = (times_ns > 0) & np.isfinite(pose_rows).all(1) & quaternions.any(1)
        is_tracked &= ~self._detect_repeated_poses(pose_rows) | self._detect_stationary_poses(times_ns, pose_rows)
        if not is_tracked.any():
            raise SkipScan("none of its frames was tracked")
        poses = make_se3_matrix(Rotation.from_quat(quaternions[is_tracked]), translations[is_tracked])
        return Trajectory(times_ns[is_tracked], self._convert_to_parent_from_child(entities.RIG, poses))

    def _detect_repeated_poses(self, pose_rows: Float64Array) -> BoolArray:
        """Return which rows are copies: the last pose repeats while tracking is lost, and pads both ends."""
        is_repeated = np.r_[False, (pose_rows[1:] == pose_rows[:-1]).all(1)]
        is_repeated[: self._count_padding_rows(pose_rows, _LEADING_PADDING_PROPERTY)] = True
        is_repeated[::-1][: self._count_padding_rows(pose_rows[::-1], _TRAILING_PADDING_PROPERTY)] = True
        return np.asarray(is_repeated)

    def _detect_stationary_poses(self, times_ns: Int64Array, pose_rows: Float64Array) -> BoolArray:
        """Return which rows belong to a stationary camera. If all do, the geometry check verifies that."""
        declared_padding = self.get_text_property(_LEADING_PADDING_PROPERTY) or "0"
        is_stationary = np.full(len(times_ns), declared_padding == "0" and (pose_rows == pose_rows[0]).all())
        spans_ns = self._files["calibration"].read_static(entities.RIG).get("stationary_spans_ns", [])
        for first_ns, last_ns in np.reshape(spans_ns, (-1, 2)):
            is_stationary |= (times_ns >= first_ns) & (times_ns <= last_ns)
        return is_stationary

    def _count_padding_rows(self, pose_rows: Float64Array, count_property: str) -> int:
        """Return how many leading rows are copies of the nearest tracked pose, as declared or as detected."""
        repeat_count = int(np.cumprod((pose_rows == pose_rows[0]).all(1)).sum())
        declared_count = self.get_text_property(count_property) or ""
        return max(int(declared_count) if declared_count.isdecimal() else 0, repeat_count if repeat_count > 1 else 0)
