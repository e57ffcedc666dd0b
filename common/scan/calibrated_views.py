"""Views with the poses and the sensor calibration that `fuse` estimated.

`frame.camera` is an ideal camera: a pinhole with a global shutter. Images are read in its geometry, and the finished
labels are warped back onto the photograph.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray

from splatlabel.common.array_types import BoolArray, Float32Array, Int64Array, UInt8Array
from splatlabel.common.geometry.camera import Pinhole
from splatlabel.common.geometry.sensor_model import SensorModel, pack_intrinsics
from splatlabel.common.image.ops import apply_mask, compute_inverse_depth, get_image_size
from splatlabel.common.image.resize import resize_nearest
from splatlabel.common.pipeline import artifacts
from splatlabel.common.pipeline.artifacts import FuseResult
from splatlabel.common.pipeline.calibration import DepthCorrection, ImagingCalibration, SensorCalibration
from splatlabel.common.pipeline.job import Job
from splatlabel.common.pipeline.label_format import DEFAULT_LABEL_FORMAT, LabelFormat
from splatlabel.common.scan.camera_motion import CameraMotion
from splatlabel.common.scan.depth_correction import correct_depth_image
from splatlabel.common.scan.frames import Frame, load_frames
from splatlabel.common.scan.image_warp import ImageWarp
from splatlabel.common.scan.lidar import Lidar
from splatlabel.common.scan.views import Views

_WARP_GRID_SIZE = 48
_LIDAR_CACHE_BYTES = 80 << 20
_CACHED_FRAME_COUNT = 256
_MAX_EXTRAPOLATION = 0.008  # of the image size: two LiDAR pixels
_MAX_EDGE_SNAP = 0.01  # of the image size: how far a depth model moves an edge towards the colour's
_MAX_RELATIVE_SURFACE_CHANGE = 0.03
_MIN_PARALLAX_DEPTH_M = 0.15
_DEFAULT_PARALLAX_DEPTH_M = 2.0


@dataclass(frozen=True, kw_only=True)
class _FrameWarps:
    """None stands for the identity."""

    ideal_from_lidar: ImageWarp | None = None
    ideal_from_photograph: ImageWarp | None = None
    photograph_from_ideal: ImageWarp | None = None


class CalibratedViews(Views):
    """`read_rgb`, `read_lidar` and `read_user_mask` return corrected images in the ideal camera."""

    def __init__(
        self,
        job: Job[Any],
        frames: list[Frame],
        calibration: SensorCalibration,
        label_format: LabelFormat = DEFAULT_LABEL_FORMAT,
    ) -> None:
        super().__init__(job, frames, label_format)
        self.calibration = calibration
        self._photograph_calibration = ImagingCalibration(readout_s=calibration.colour.readout_s)
        self._lidar_calibration = _compute_relative_calibration(calibration.depth, calibration.colour)
        self._get_cached_warps = lru_cache(maxsize=_CACHED_FRAME_COUNT)(self._compute_warps)

    @staticmethod
    def from_fuse_result(job: Job[Any], label_format: LabelFormat = DEFAULT_LABEL_FORMAT) -> "CalibratedViews":
        frames = load_frames(job.fetch_input("fuse", artifacts.FRAMES))
        return CalibratedViews(job, frames, job.get_result(FuseResult).calibration, label_format)

    def read_rgb(self, frame: Frame) -> UInt8Array:
        rgb = super().read_rgb(frame)
        warp = self._get_warps(frame).ideal_from_photograph
        return warp.warp_colour(rgb) if warp else rgb

    def read_lidar(self, frame: Frame) -> Lidar:
        """Return a cached frame, whose arrays must not be modified."""
        return self._get_cached_lidar(frame)

    @cached_property
    def _get_cached_lidar(self) -> Callable[[Frame], Lidar]:
        """`fuse` reads each frame several times, and the correction costs much more than decoding."""
        frame_bytes = super().read_lidar(self.get_chosen_frames("wide")[0]).depth_m.nbytes
        return lru_cache(maxsize=_LIDAR_CACHE_BYTES // frame_bytes)(self._correct_lidar)

    def _correct_lidar(self, frame: Frame) -> Lidar:
        """Where the ideal camera sees well beyond the LiDAR's field of view, the confidence is low."""
        lidar = super().read_lidar(frame)
        depth_m = self._remove_depth_bias(frame, lidar.depth_m)
        confidence = lidar.confidence
        if warp := self._get_warps(frame).ideal_from_lidar:
            is_extrapolated = warp.compute_extrapolated_mask(get_image_size(confidence), _MAX_EXTRAPOLATION)
            confidence = apply_mask(warp.warp_nearest(confidence), ~is_extrapolated)
        return Lidar(_warp_depth(warp, depth_m), confidence)

    def read_user_mask(self, frame: Frame) -> BoolArray | None:
        mask = super().read_user_mask(frame)
        return None if mask is None else self.rectify_image(frame, mask)

    def correct_depth(self, frame: Frame, depth_m: Float32Array) -> Float32Array:
        """Return the `depth` stage's `depth_m` of `frame`, of any size, corrected and in the ideal camera.

        That depth has the LiDAR's surfaces. It has the photograph's edges, unless the two are too far apart to snap.
        """
        depth_m = self._remove_depth_bias(frame, depth_m)
        warps = self._get_warps(frame)
        as_lidar_m = _warp_depth(warps.ideal_from_lidar, depth_m)
        if warps.ideal_from_lidar is None or self._lidar_calibration == self._photograph_calibration:
            return as_lidar_m
        as_photograph_m = _warp_depth(warps.ideal_from_photograph, depth_m)
        is_edge = cv2.absdiff(as_lidar_m, as_photograph_m) > _MAX_RELATIVE_SURFACE_CHANGE * as_photograph_m
        distances = warps.ideal_from_lidar.compute_distances(warps.ideal_from_photograph)
        is_edge &= resize_nearest(distances < _MAX_EDGE_SNAP, get_image_size(depth_m))
        return np.where(is_edge, as_photograph_m, as_lidar_m)

    def correct_depth_in_photograph(self, frame: Frame, depth_m: Float32Array) -> Float32Array:
        """Return the result of `correct_depth`, warped back onto the photograph."""
        if self._lidar_calibration == self._photograph_calibration:  # the two warps cancel
            return self._remove_depth_bias(frame, depth_m)
        return self.warp_depth_to_photograph(frame, self.correct_depth(frame, depth_m))

    def rectify_image[Image: NDArray[Any]](self, frame: Frame, image: Image) -> Image:
        """Resample a mask or normal `image` of any size from the photograph to the ideal camera."""
        warp = self._get_warps(frame).ideal_from_photograph
        return warp.warp_nearest(image) if warp else image

    def get_photograph_warp(self, frame: Frame) -> ImageWarp | None:
        """Return the warp that maps the photograph's pixels to the ideal camera's, or None for the identity."""
        return self._get_warps(frame).photograph_from_ideal

    def warp_image_to_photograph[Image: NDArray[Any]](self, frame: Frame, image: Image) -> Image:
        """Resample a mask, confidence or normal `image` of any size from the ideal camera to the photograph."""
        warp = self._get_warps(frame).photograph_from_ideal
        return warp.warp_nearest(image) if warp else image

    def warp_depth_to_photograph(self, frame: Frame, depth_m: Float32Array) -> Float32Array:
        """Resample `depth_m` of any size from the ideal camera to the photograph."""
        return _warp_depth(self._get_warps(frame).photograph_from_ideal, depth_m)

    def _remove_depth_bias(self, frame: Frame, depth_m: Float32Array) -> Float32Array:
        if frame.stream == "ultrawide" or self.calibration.depth_correction == DepthCorrection():
            return depth_m
        return correct_depth_image(self.calibration.depth_correction, depth_m, frame.camera.pinhole)

    def _get_warps(self, frame: Frame) -> _FrameWarps:
        is_ideal = self._photograph_calibration == self._lidar_calibration == ImagingCalibration()
        if is_ideal or frame.stream == "ultrawide":
            return _FrameWarps()
        return self._get_cached_warps(frame.time_ns, frame.camera.pinhole)

    def _compute_warps(self, time_ns: int, pinhole: Pinhole) -> _FrameWarps:
        intrinsics = pack_intrinsics([pinhole])
        twists = self._motion.compute_twists([time_ns])
        ideal, photograph, lidar = (
            SensorModel(calibration, intrinsics, twists)
            for calibration in (ImagingCalibration(), self._photograph_calibration, self._lidar_calibration)
        )
        depth_m = self._compute_parallax_depth_m(time_ns, pinhole.scale_to_long_side(_WARP_GRID_SIZE).size)
        return _FrameWarps(
            ideal_from_lidar=ImageWarp.between_sensors(lidar, ideal, depth_m),
            ideal_from_photograph=ImageWarp.between_sensors(photograph, ideal, depth_m),
            photograph_from_ideal=ImageWarp.between_sensors(ideal, photograph, depth_m),
        )

    @cached_property
    def _motion(self) -> CameraMotion:
        """The tracker's, as in bundle adjustment. Refined poses would let a held-out view affect its neighbours."""
        return CameraMotion(load_frames(self._job.fetch_input("select", artifacts.FRAMES)))

    @cached_property
    def _lidar_frames(self) -> tuple[list[Frame], Int64Array]:
        """The frames that have a LiDAR image, and their timestamps."""
        frames = self.get_chosen_frames("wide") + self.get_chosen_frames("lidar")
        return frames, np.array([frame.time_ns for frame in frames])

    def _compute_parallax_depth_m(self, time_ns: int, size: tuple[int, int]) -> Float32Array:
        """Return a smooth depth image without holes, from the LiDAR frame nearest to `time_ns`.

        The foreground is dilated, because an occlusion boundary moves with it.
        """
        frames, times_ns = self._lidar_frames
        depth_m = super().read_lidar(frames[abs(times_ns - time_ns).argmin()]).depth_m
        inverse_depth = cv2.resize(compute_inverse_depth(depth_m), size, interpolation=cv2.INTER_AREA)
        coverage = cv2.resize((depth_m > 0).astype(np.float32), size, interpolation=cv2.INTER_AREA)
        default_weight = 1e-3
        inverse_depth = (inverse_depth + default_weight / _DEFAULT_PARALLAX_DEPTH_M) / (coverage + default_weight)
        smooth = cv2.blur(cv2.dilate(inverse_depth, np.ones((3, 3), np.uint8)), (3, 3))
        return np.asarray(np.maximum(1 / smooth, _MIN_PARALLAX_DEPTH_M), np.float32)


def _warp_depth(warp: ImageWarp | None, depth_m: Float32Array) -> Float32Array:
    return warp.warp_depth(depth_m) if warp else depth_m


def _compute_relative_calibration(depth: ImagingCalibration, colour: ImagingCalibration) -> ImagingCalibration:
    """Return the depth sensor's deviation from the ideal camera, which includes all of `colour` but its readout."""
    colour_focal_scale = 1 + colour.focal_error
    return ImagingCalibration(
        focal_error=(depth.focal_error - colour.focal_error) / colour_focal_scale,
        shift_x=(depth.shift_x - colour.shift_x) / colour_focal_scale,
        shift_y=(depth.shift_y - colour.shift_y) / colour_focal_scale,
        time_offset_s=depth.time_offset_s - colour.time_offset_s,
        readout_s=depth.readout_s,
        baseline_x_m=depth.baseline_x_m - colour.baseline_x_m,
        baseline_y_m=depth.baseline_y_m - colour.baseline_y_m,
        roll=depth.roll - colour.roll,
    )
