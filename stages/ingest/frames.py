"""Decoding of a capture's frames into image streams of uniform size, skipping unreadable images."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property
from pathlib import Path

import numpy as np

from splatlabel.common.array_types import Float32Array, Float64Array, UInt8Array
from splatlabel.common.concurrency import parallel_map, sample_evenly
from splatlabel.common.errors import InputError
from splatlabel.common.geometry.camera import Camera, Pinhole
from splatlabel.common.image.ops import get_image_size
from splatlabel.common.scan.lidar import Lidar
from splatlabel.stages.ingest import images
from splatlabel.stages.ingest.capture import Capture, CaptureFrame, IntrinsicsFile, catch_input_error
from splatlabel.stages.ingest.directory import REEXPORT_REMEDY, File
from splatlabel.stages.ingest.video_file import VideoFile

_FIRST_FRAME_TIME_S = 1.0  # in the corpus format, rows at time 0 have a placeholder timestamp
_MIN_RELATIVE_FOCAL, _MAX_RELATIVE_FOCAL = 0.2, 20.0  # in image widths
_SIZE_SAMPLE_COUNT = 9


class CaptureDecoder:
    """Validates a capture's image sizes and intrinsics. Its iterators yield (time in nanoseconds, image)."""

    def __init__(self, capture: Capture, scratch_directory: Path, depth_units_per_metre: float | None = None) -> None:
        """`depth_units_per_metre` overrides the format's unit."""
        self.capture = capture
        self._depth_unit = images.DepthUnit(capture.depth_units_per_metre or images.DepthUnit().integer)
        if depth_units_per_metre:
            self._depth_unit = images.DepthUnit(depth_units_per_metre, depth_units_per_metre)
        self.epoch_s = capture.frames[0].time_s - _FIRST_FRAME_TIME_S
        self.video_file = VideoFile(capture.video_file, scratch_directory) if capture.video_file else None
        self.image_frames = [frame for frame in capture.frames if isinstance(frame.colour, File)]
        self.colour_size = self._find_colour_size()
        tracked_frames = [frame for frame in capture.frames if frame.is_tracked]
        self.cameras = dict(
            capture.dropped_frames.read_frames(lambda frame: (frame, self._read_camera(frame)), tracked_frames)
        )
        """The camera of each frame that has a pose and valid intrinsics."""
        self._has_confidence = any(frame.confidence for frame in capture.frames)
        self.depth_frames = [frame for frame in self.cameras if frame.depth]
        self.lidar_size = self._find_most_common_size(
            lambda frame: get_image_size(self._read_lidar(frame).depth_m), self.depth_frames
        )
        self._check_aspect_ratios()

    def to_time_ns(self, time_s: float) -> int:
        # Rounded to microseconds, so that the last digit of a file's timestamps does not affect the result.
        return 1000 * round((time_s - self.epoch_s) * 1e6)

    @cached_property
    def world_up(self) -> Float64Array:
        """The export's up vector, or else the world axis that is nearest to the mean up direction of the images."""
        if self.capture.world_up is not None:
            return self.capture.world_up
        mean_up = -np.mean([camera.world_from_camera[:3, 1] for camera in self.cameras.values()], axis=0)
        axis = abs(mean_up).argmax()
        return np.asarray(np.eye(3)[axis] * (1 if mean_up[axis] >= 0 else -1))

    def iter_colour_images(self, frames: Iterable[CaptureFrame]) -> Iterator[tuple[int, UInt8Array]]:
        return self._iter_images(
            lambda frame: images.read_colour_image(_get_colour_file(frame), self.colour_size), frames
        )

    def iter_lidar_images(self) -> Iterator[tuple[int, Lidar]]:
        return self._iter_images(self._read_size_checked_lidar, self.depth_frames)

    def try_read_lidar(self, frame: CaptureFrame) -> Lidar | None:
        """Return None for an unreadable frame. Only `iter_lidar_images` counts it as dropped."""
        result = catch_input_error(self._read_size_checked_lidar, frame)
        return None if isinstance(result, InputError) else result

    def read_depth_units_per_metre(self) -> float:
        """Return the value that is read as one metre, which depends on the depth images' type."""
        file = next(frame.depth for frame in self.depth_frames if frame.depth and self.try_read_lidar(frame))
        return self._depth_unit.get_units_per_metre(images.read_depth_values(file, self.colour_size))

    def iter_laser_depths_m(self) -> Iterator[tuple[int, Float32Array]]:
        """Yield the readable ground truth. It must not affect whether a scan is labelled, so errors are ignored."""

        def read_laser_depth(laser_file: tuple[float, File]) -> tuple[int, Float32Array]:
            time_s, file = laser_file
            return self.to_time_ns(time_s), images.read_depth_m(file, self.colour_size, images.DepthUnit())

        laser_files = [(time_s, file) for time_s, file in self.capture.laser_files if time_s > self.epoch_s]
        results = parallel_map(lambda laser_file: catch_input_error(read_laser_depth, laser_file), laser_files)
        return (result for result in results if not isinstance(result, InputError))

    def _iter_images[R](
        self, read_image: Callable[[CaptureFrame], R], frames: Iterable[CaptureFrame]
    ) -> Iterator[tuple[int, R]]:
        def read_timed_image(frame: CaptureFrame) -> tuple[int, R]:
            return self.to_time_ns(frame.time_s), read_image(frame)

        worker_count = self.capture.directory.store.max_concurrent_requests // 2 or None
        results = parallel_map(
            lambda frame: (frame, catch_input_error(read_timed_image, frame)), frames, max_workers=worker_count
        )
        return self.capture.dropped_frames.filter_failures(results)

    def _find_colour_size(self) -> tuple[int, int]:
        if self.video_file:
            return self.video_file.size
        return self._find_most_common_size(
            lambda frame: images.read_colour_size(_get_colour_file(frame)), self.image_frames
        )

    def _find_most_common_size(
        self, read_size: Callable[[CaptureFrame], tuple[int, int]], frames: Sequence[CaptureFrame]
    ) -> tuple[int, int]:
        results = [catch_input_error(read_size, frame) for frame in sample_evenly(frames, _SIZE_SAMPLE_COUNT)]
        if size_counts := Counter(result for result in results if not isinstance(result, InputError)):
            return size_counts.most_common(1)[0][0]
        no_frames_error = self.capture.make_error("no frame has both depth and intrinsics", REEXPORT_REMEDY)
        raise next((result for result in results if isinstance(result, InputError)), no_frames_error)

    def _check_aspect_ratios(self) -> None:
        depth_width, depth_height = self.lidar_size
        colour_width, colour_height = self.colour_size
        if not images.has_same_aspect_ratio(self.lidar_size, self.colour_size):
            sizes = f"its depth is {depth_width}x{depth_height} and its colour {colour_width}x{colour_height}"
            raise self.capture.make_error(f"{sizes}, so one was rotated or cropped", "give both the same field of view")

    def _read_lidar(self, frame: CaptureFrame) -> Lidar:
        assert frame.depth
        if self._has_confidence and not frame.confidence:
            raise frame.depth.make_error("its confidence image is missing")
        capture = self.capture
        lidar = images.read_lidar(
            frame.depth, frame.confidence, self.colour_size, capture.sensor_range_m, self._depth_unit
        )
        if capture.depth_intrinsics is None:
            return lidar
        fx, fy, cx, cy = capture.depth_intrinsics
        depth_pinhole = Pinhole(fx, fy, cx, cy, *get_image_size(lidar.depth_m))
        if cause := self._get_intrinsics_mismatch(depth_pinhole):
            raise InputError(f"{frame.depth.url}: {cause}", "give the depth's intrinsics in its own pixels")
        return images.resample_lidar(lidar, depth_pinhole, self.cameras[frame].pinhole)

    def _read_size_checked_lidar(self, frame: CaptureFrame) -> Lidar:
        lidar = self._read_lidar(frame)
        if frame.depth and get_image_size(lidar.depth_m) != self.lidar_size:
            width, height = self.lidar_size
            raise frame.depth.make_error(f"its size differs from the {width}x{height} of the other depth images")
        return lidar

    def _read_camera(self, frame: CaptureFrame) -> Camera:
        intrinsics = frame.intrinsics
        fx, fy, cx, cy = intrinsics.read_intrinsics() if isinstance(intrinsics, IntrinsicsFile) else intrinsics
        pinhole = Pinhole(fx, fy, cx, cy, *self.colour_size)
        if cause := self._get_intrinsics_mismatch(pinhole, self.capture.colour_size):
            url = frame.colour.url if isinstance(frame.colour, File) else self.capture.directory.url
            raise InputError(f"{url}: {cause}", "give the intrinsics in pixels of the colour image")
        return Camera(pinhole, frame.world_from_camera)

    def _get_intrinsics_mismatch(self, pinhole: Pinhole, declared_size: tuple[int, int] | None = None) -> str | None:
        """Return the reason why `pinhole` cannot describe images of its size, or None if it can."""
        width, height = pinhole.size
        if not all(_MIN_RELATIVE_FOCAL < focal / width < _MAX_RELATIVE_FOCAL for focal in (pinhole.fx, pinhole.fy)):
            return f"the focal length in its intrinsics (fx={pinhole.fx:.4g}, fy={pinhole.fy:.4g}) is not in pixels"
        tolerance = self.capture.principal_point_tolerance
        is_centred = abs(pinhole.cx / width - 0.5) <= tolerance and abs(pinhole.cy / height - 0.5) <= tolerance
        if is_centred and declared_size in (None, pinhole.size):
            return None
        return f"its size of {width}x{height} does not match its intrinsics, as if resized, cropped or rotated"


def _get_colour_file(frame: CaptureFrame) -> File:
    assert isinstance(frame.colour, File)
    return frame.colour
