"""Each frame's pixel classes, combined from motion detection, the user's masks and the specular regions."""

from collections.abc import Callable, Iterable, Sequence
from functools import cache

import numpy as np

from splatlabel.common.array_types import BoolArray, Float32Array, UInt8Array
from splatlabel.common.concurrency import parallel_map
from splatlabel.common.geometry.raycast import Raycaster
from splatlabel.common.image.ops import apply_mask, dilate_image, dilate_mask, get_image_size
from splatlabel.common.image.resize import resize_depth, resize_nearest
from splatlabel.common.progress import track
from splatlabel.common.scan.frames import Frame
from splatlabel.common.scan.pixel_classes import PixelClass, compute_motion_margin, compute_motion_mask
from splatlabel.common.scan.views import Views
from splatlabel.stages.fuse.motion.detector import MotionDetector
from splatlabel.stages.fuse.motion.reference_views import VOTING_SIZE
from splatlabel.stages.fuse.motion.transfer import MotionTransfer
from splatlabel.stages.fuse.specular_region import SpecularRegion

_RIM_WIDTH = 0.008  # of the image size: two LiDAR pixels
_MAX_FOREGROUND_RATIO = 0.9


class SceneMasks:
    def __init__(self, views: Views, mirrors: Sequence[SpecularRegion], lidar_frames: Iterable[Frame]) -> None:
        """Detect motion in the selected wide frames of `views`, and in `lidar_frames`."""
        self._views = views
        self._mirrors = mirrors
        self._detector = MotionDetector(views, mirrors)
        frames = sorted([*views.get_chosen_frames("wide"), *lidar_frames], key=lambda frame: frame.time_ns)
        classes = track(parallel_map(self._detector.classify_frame, frames), "detect motion", len(frames))
        self._detected_classes = dict(zip(frames, classes, strict=True))
        self._transfer = MotionTransfer(views, frames, self._compute_classes)
        self._user_mask_transfer = MotionTransfer(views, views.get_chosen_frames("wide"), self._read_user_classes)

    def remove_excluded_depth(self, frame: Frame, depth_m: Float32Array) -> Float32Array:
        """Return the `depth_m` of `frame`, of any size, with 0 wherever it may not be the static scene's."""
        classes = self._compute_classes(frame)
        is_near_motion = dilate_mask(compute_motion_mask(classes), compute_motion_margin(classes))
        is_excluded = is_near_motion | (classes != PixelClass.STATIC.value)
        if frame.stream == "lidar":
            is_excluded |= self._user_mask_transfer.compute_mask(frame)
        is_excluded = resize_nearest(is_excluded, get_image_size(depth_m))
        if is_near_motion.any():
            is_excluded |= _find_foreground_rim(depth_m, resize_nearest(is_near_motion, get_image_size(depth_m)))
        for mirror in self._mirrors:
            is_excluded |= mirror.compute_mask(frame, depth_m, margin_cells=1)
        return np.where(is_excluded, np.float32(0), depth_m)

    def classify_selected_frame(self, frame: Frame, regions: Sequence[SpecularRegion]) -> UInt8Array:
        """Return the classes of a selected wide `frame` at the labels' size, including the specular `regions`."""
        size = frame.camera.pinhole.size
        classes = self._compute_classes(frame, size)
        _mark_specular_pixels(
            classes, frame, regions, lambda: resize_depth(self._views.read_lidar(frame).depth_m, size)
        )
        return classes

    def classify_frame_without_lidar(
        self, frame: Frame, regions: Sequence[SpecularRegion], raycaster: Raycaster
    ) -> UInt8Array:
        """Return the classes of an ultrawide or unselected `frame`, at the voting size. `raycaster` has the mesh."""
        camera = frame.camera.scale_to_long_side(VOTING_SIZE)
        get_static_depth_m = cache(lambda: raycaster.render_depth(camera))
        is_occluded = self._transfer.compute_mask(frame)
        if frame.stream == "ultrawide":
            is_occluded |= self._detector.find_occluders(frame, get_static_depth_m())
        classes = is_occluded * np.uint8(PixelClass.UNMEASURED)
        _mark_specular_pixels(classes, frame, regions, get_static_depth_m)
        return classes

    def _compute_classes(self, frame: Frame, size: tuple[int, int] | None = None) -> UInt8Array:
        """Return the detected classes and the user's mask at `size`, by default the voting size."""
        classes = self._detected_classes[frame]
        classes = resize_nearest(classes, size or get_image_size(classes))
        if (user_mask := self._views.read_user_mask(frame)) is not None:
            is_masked = resize_nearest(user_mask, get_image_size(classes))
            classes[is_masked & (classes != PixelClass.UNMEASURED.value)] = PixelClass.USER_MASKED
        return classes

    def _read_user_classes(self, frame: Frame) -> UInt8Array:
        classes = self._compute_classes(frame)
        return np.asarray(classes * (classes == PixelClass.USER_MASKED.value))


def _mark_specular_pixels(
    classes: UInt8Array, frame: Frame, regions: Sequence[SpecularRegion], get_depth_m: Callable[[], Float32Array]
) -> None:
    """Mark the unoccluded pixels of `regions` in `classes`. `get_depth_m` returns the depth at the same size."""
    if visible_regions := [region for region in regions if region.is_visible_in(frame)]:
        depth_m = get_depth_m()
        is_static = ~compute_motion_mask(classes)
        for region in visible_regions:
            mask = is_static & region.compute_mask(frame, depth_m, margin_cells=int(region.is_mirror))
            classes[mask] = PixelClass.SPECULAR if region.is_verified else PixelClass.SUSPECTED_MIRROR


def _find_foreground_rim(depth_m: Float32Array, mask: BoolArray) -> BoolArray:
    """Return the foreground just outside `mask`, which is the rim of a moving object that was detected only in part."""
    radius = max(round(_RIM_WIDTH * max(depth_m.shape)), 1)
    background_m = dilate_image(apply_mask(depth_m, ~mask), radius)
    return dilate_mask(mask, radius) & (depth_m < _MAX_FOREGROUND_RATIO * background_m)
