"""Carry the moving pixels of measured frames over to a frame that has no measurements of its own."""

from collections.abc import Callable, Sequence
from functools import lru_cache

import numpy as np

from splatlabel.common.array_types import BoolArray, Float32Array, UInt8Array
from splatlabel.common.image.ops import dilate_mask, get_image_size
from splatlabel.common.image.resize import resize_nearest
from splatlabel.common.scan.frames import Frame
from splatlabel.common.scan.pixel_classes import PixelClass, compute_motion_margin, compute_motion_mask
from splatlabel.common.scan.views import Views
from splatlabel.stages.fuse.motion.reference_views import VOTING_SIZE

_MAX_INTERVAL_S = 0.6
_MAX_OBJECT_SPEED_M_PER_S = 1.5  # a brisk walk


class MotionTransfer:
    def __init__(self, views: Views, sources: Sequence[Frame], get_classes: Callable[[Frame], UInt8Array]) -> None:
        """`sources` are in time order, and `get_classes` returns their classes at the voting size."""
        self._views = views
        self._sources = sources
        self._times_ns = np.array([frame.time_ns for frame in sources])
        self._get_classes = get_classes
        self._get_motion = lru_cache(maxsize=32)(self._load_motion)

    def compute_mask(self, target: Frame) -> BoolArray:
        """Return the pixels of `target`, at the voting size, that objects in the adjacent sources may have reached."""
        mask = np.zeros(target.camera.pinhole.scale_to_long_side(VOTING_SIZE).size[::-1], np.bool_)
        next_index = int(np.searchsorted(self._times_ns, target.time_ns))
        for source in self._sources[max(next_index - 1, 0) : next_index + 1]:
            interval_s = abs(target.time_ns - source.time_ns) * 1e-9
            if interval_s > _MAX_INTERVAL_S or (motion := self._get_motion(source)) is None:
                continue
            points_world, attached_mask = motion
            mask |= _project_moving_points(points_world, target, interval_s)
            if target.stream != "ultrawide":
                mask |= attached_mask
        return mask

    def _load_motion(self, source: Frame) -> tuple[Float32Array, BoolArray] | None:
        """Return the world points that move in `source`, and the pixels that may move with the camera instead."""
        classes = self._get_classes(source)
        is_moving = compute_motion_mask(classes)
        if not is_moving.any():
            return None
        depth_m = resize_nearest(self._views.read_lidar(source).depth_m, get_image_size(classes))
        attached_mask = dilate_mask(is_moving & (classes != PixelClass.MOVING.value), compute_motion_margin(classes))
        return source.camera.unproject_depth(depth_m)[is_moving & (depth_m > 0)], attached_mask


def _project_moving_points(points_world: Float32Array, target: Frame, interval_s: float) -> BoolArray:
    """Return the projection of `points_world`, dilated by how far they can move in `interval_s`."""
    camera = target.camera.scale_to_long_side(VOTING_SIZE)
    width, height = camera.pinhole.size
    mask = np.zeros((height, width), np.bool_)
    columns, rows, z_m = camera.project_points(points_world)
    is_inside = (columns >= 0) & (columns < width) & (rows >= 0) & (rows < height)
    if not is_inside.any():
        return mask
    mask[rows[is_inside].astype(int), columns[is_inside].astype(int)] = True
    displacement = camera.pinhole.fx * _MAX_OBJECT_SPEED_M_PER_S * interval_s / float(np.median(z_m[is_inside]))
    return dilate_mask(mask, min(compute_motion_margin(mask) + round(displacement), VOTING_SIZE))
