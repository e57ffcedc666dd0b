"""Classify each frame's pixels by their disagreement with the other views, in depth and colour."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache

import numpy as np

from splatlabel.common.array_types import BoolArray, Float32Array, UInt8Array
from splatlabel.common.concurrency import parallel_map, sample_evenly
from splatlabel.common.image.ops import dilate_mask, fill_holes, get_image_size
from splatlabel.common.image.resize import resize_nearest
from splatlabel.common.scan.frames import Frame
from splatlabel.common.scan.lidar import Lidar
from splatlabel.common.scan.pixel_classes import PixelClass, compute_motion_margin
from splatlabel.common.scan.views import Views
from splatlabel.stages.fuse.motion import segmentation
from splatlabel.stages.fuse.motion.attached_occluder import AttachedOccluder
from splatlabel.stages.fuse.motion.reference_views import ReferenceViews, VotingView
from splatlabel.stages.fuse.specular_region import SpecularRegion

# Before pose refinement, the views agree only approximately, and only over a few seconds.
_TRACKED_TOLERANCE_SCALE = 2.3
_TRACKED_MAX_INTERVAL_S = 3.0
_OCCLUDER_SAMPLE_COUNT = 48


def create_motion_mask_getter(views: Views) -> Callable[[Frame], BoolArray]:
    """Return a function for a wide frame's moving pixels at the LiDAR's size, from the tracker's poses in `views`."""

    def load_view(frame: Frame) -> VotingView:
        return VotingView.from_images(frame, views.read_lidar(frame), None)

    references = ReferenceViews(views.get_training_frames("wide"), load_view)
    lidar_size = get_image_size(views.read_lidar(references.frames[0]).depth_m)

    @cache
    def compute_coarse_mask(frame: Frame) -> BoolArray:
        view = load_view(frame)
        votes = references.collect_votes(
            view, tolerance_scale=_TRACKED_TOLERANCE_SCALE, max_interval_s=_TRACKED_MAX_INTERVAL_S
        )
        mask = segmentation.find_moving_pixels(view, votes)
        if (user_mask := views.read_user_mask(frame)) is not None:
            mask = mask | resize_nearest(user_mask, get_image_size(mask))
        return dilate_mask(mask, compute_motion_margin(mask))

    return lambda frame: resize_nearest(compute_coarse_mask(frame), lidar_size)


class MotionDetector:
    def __init__(self, views: Views, mirrors: Sequence[SpecularRegion]) -> None:
        """`views` has refined poses. Rays through `mirrors` say nothing about the space behind them."""
        self._views = views
        self._mirrors = mirrors
        self._references = ReferenceViews(views.get_training_frames("wide"), self._load_reference_view)
        sampled_views = parallel_map(
            self._load_query_view, sample_evenly(self._references.frames, _OCCLUDER_SAMPLE_COUNT)
        )
        self._occluder = AttachedOccluder.from_votes(list(parallel_map(self._references.collect_votes, sampled_views)))
        if self._occluder:
            self._references.ignore_pixels(self._occluder.surrounding_mask)

    def classify_frame(self, frame: Frame) -> UInt8Array:
        """Return the `PixelClass` image of a selected wide frame or a LiDAR frame, at the voting size."""
        view = self._load_query_view(frame)
        votes = self._references.collect_votes(view)
        classes = np.zeros(view.depth_m.shape, np.uint8)
        classes[segmentation.find_lidar_outliers(votes)] = PixelClass.LIDAR_OUTLIER
        classes[segmentation.find_colour_occluders(votes)] = PixelClass.UNMEASURED
        if self._occluder and view.colours is not None:
            classes[self._occluder.compute_mask(votes)] = PixelClass.UNMEASURED
        classes[segmentation.find_moving_pixels(view, votes)] = PixelClass.MOVING
        classes[segmentation.find_too_near_pixels(view, votes)] = PixelClass.UNMEASURED
        if self._occluder:
            classes[self._occluder.core_mask] = PixelClass.UNMEASURED
        return classes

    def find_occluders(self, frame: Frame, static_depth_m: Float32Array) -> BoolArray:
        """Return where `frame`, which has no LiDAR, lacks the colour of the scene at `static_depth_m`."""
        lidar = Lidar(static_depth_m, np.full(static_depth_m.shape, 2, np.uint8))
        view = VotingView.from_images(frame, lidar, self._views.read_rgb(frame))
        return segmentation.find_colour_occluders(self._references.collect_votes(view))

    def _load_reference_view(self, frame: Frame) -> VotingView:
        return self._create_view(frame, self._views.read_lidar(frame))

    def _load_query_view(self, frame: Frame) -> VotingView:
        """Return a view whose holes have the depth around them, so that an occluder in a hole gets colour votes."""
        lidar = self._views.read_lidar(frame)
        view = self._create_view(frame, Lidar(fill_holes(lidar.depth_m), lidar.confidence * (lidar.depth_m > 0)))
        return replace(view, filled_mask=resize_nearest(lidar.depth_m == 0, get_image_size(view.depth_m)))

    def _create_view(self, frame: Frame, lidar: Lidar) -> VotingView:
        depth_m = self._views.get_border(frame).zero_border(lidar.depth_m)
        for mirror in self._mirrors:
            depth_m = depth_m * ~mirror.compute_mask(frame, depth_m, margin_cells=1)
        rgb = self._views.read_rgb(frame) if frame.stream == "wide" else None
        return VotingView.from_images(frame, Lidar(depth_m, lidar.confidence), rgb)
