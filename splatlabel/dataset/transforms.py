"""Rotating, cropping and resizing frames to one shape for batching. Each transform also updates the camera."""

from dataclasses import replace
from typing import Any, NamedTuple, cast

import cv2
import numpy as np
from numpy.typing import NDArray

from splatlabel.common.array_types import Float32Array, Int64Array
from splatlabel.common.geometry.camera import Camera, Pinhole, scale_size_to_long_side, transform_vectors
from splatlabel.common.image.ops import get_image_size
from splatlabel.common.image.resize import resize_colour, resize_depth, resize_nearest
from splatlabel.common.scan.lidar import Lidar
from splatlabel.dataset.frame import LabelledFrame

_LIDAR_LONG_SIDE_PX = 256
_ROTATED_FROM_CAMERA = np.array([[0, 1, 0, 0], [-1, 0, 0, 0], [0, 0, 1, 0], [0, 0, 0, 1]], np.float64)


class _CropBox(NamedTuple):
    left: int
    top: int
    width: int
    height: int

    def crop_image(self, image: NDArray[Any]) -> NDArray[Any]:
        return image[self.top : self.top + self.height, self.left : self.left + self.width]


def crop_and_resize_frame(frame: LabelledFrame, size: tuple[int, int], *, allow_rotation: bool) -> LabelledFrame:
    """Return `frame` centre-cropped and resized to `size` (width, height).

    With `allow_rotation`, a frame whose orientation differs from that of `size` is first rotated by 90 degrees.
    """
    width, height = frame.camera.pinhole.size
    target_width, target_height = size
    if allow_rotation and (width - height) * (target_width - target_height) < 0:
        frame = _rotate_frame(frame)
    pinhole = frame.camera.pinhole
    box = _compute_centre_crop(pinhole.size, size)
    lidar = _crop_lidar(frame.lidar, pinhole.size, box, size) if frame.lidar else None
    return replace(frame if pinhole.size == size else _resize_box(frame, box, size), lidar=lidar)


def _resize_box(frame: LabelledFrame, box: _CropBox, size: tuple[int, int]) -> LabelledFrame:
    """Return the part of `frame` in `box`, resized to `size`. The LiDAR is unchanged."""
    pinhole = frame.camera.pinhole
    cropped_pinhole = Pinhole(
        pinhole.fx, pinhole.fy, pinhole.cx - box.left, pinhole.cy - box.top, box.width, box.height
    )
    return replace(
        frame,
        camera=Camera(cropped_pinhole.scale_to_size(*size), frame.camera.world_from_camera),
        depth_m=resize_depth(box.crop_image(frame.depth_m), size),
        normals=resize_nearest(box.crop_image(frame.normals), size) if frame.normals.size else frame.normals,
        confidence=resize_nearest(box.crop_image(frame.confidence), size),
        rgb=None if frame.rgb is None else resize_colour(box.crop_image(frame.rgb), size),
        motion_mask=None if frame.motion_mask is None else resize_nearest(box.crop_image(frame.motion_mask), size),
    )


def make_upright_frame(frame: LabelledFrame, size: tuple[int, int], rot90_count: int) -> LabelledFrame:
    """Return `frame` resized to `size` without cropping, and then rotated. Its LiDAR keeps its resolution."""
    if frame.camera.pinhole.size != size:
        frame = _resize_box(frame, _CropBox(0, 0, *frame.camera.pinhole.size), size)
    for _ in range(rot90_count):
        frame = _rotate_frame(frame)
    return frame


def _compute_centre_crop(frame_size: tuple[int, int], target_size: tuple[int, int]) -> _CropBox:
    """Return the largest centred box in the frame that has the aspect ratio of `target_size`."""
    frame_width, frame_height = frame_size
    target_width, target_height = target_size
    scale = min(frame_width / target_width, frame_height / target_height)
    width, height = (max(1, round(side * scale)) for side in target_size)
    return _CropBox((frame_width - width) // 2, (frame_height - height) // 2, width, height)


def _crop_lidar(lidar: Lidar, frame_size: tuple[int, int], box: _CropBox, target_size: tuple[int, int]) -> Lidar:
    """Return the field of view of `box`, by nearest-neighbour sampling: LiDAR pixels are too coarse to crop exactly."""
    width, height = scale_size_to_long_side(*target_size, _LIDAR_LONG_SIDE_PX)
    lidar_width, lidar_height = get_image_size(lidar.depth_m)
    if (box.width, box.height) == frame_size and (lidar_width, lidar_height) == (width, height):
        return lidar
    frame_width, frame_height = frame_size
    columns = _compute_sample_indices(box.left, box.width, width, lidar_width, frame_width)
    rows = _compute_sample_indices(box.top, box.height, height, lidar_height, frame_height)
    return Lidar(lidar.depth_m[rows][:, columns], lidar.confidence[rows][:, columns])


def _compute_sample_indices(start: int, extent: int, count: int, lidar_side: int, frame_side: int) -> Int64Array:
    """Return the LiDAR pixel under each of `count` samples of the `extent` frame pixels from `start`, on one axis."""
    return ((start + (np.arange(count) + 0.5) * extent / count) * lidar_side / frame_side).astype(np.int64)


def _rotate_frame(frame: LabelledFrame) -> LabelledFrame:
    """Return `frame` rotated by 90 degrees anticlockwise."""
    return replace(
        frame,
        camera=Camera(frame.camera.pinhole.rotate(1), frame.camera.world_from_camera @ _ROTATED_FROM_CAMERA.T),
        depth_m=_rotate_image(frame.depth_m),
        normals=_rotate_normals(frame.normals) if frame.normals.size else frame.normals,
        confidence=_rotate_image(frame.confidence),
        rgb=None if frame.rgb is None else _rotate_image(frame.rgb),
        lidar=frame.lidar and Lidar(_rotate_image(frame.lidar.depth_m), _rotate_image(frame.lidar.confidence)),
        motion_mask=None if frame.motion_mask is None else _rotate_image(frame.motion_mask),
    )


def _rotate_normals(normals: Float32Array) -> Float32Array:
    return transform_vectors(_rotate_image(normals), _ROTATED_FROM_CAMERA[:3, :3])


def _rotate_image[Image: NDArray[Any]](image: Image) -> Image:
    if image.dtype == np.bool_:
        return cast(Image, _rotate_image(image.view(np.uint8)).view(np.bool_))
    return cast(Image, cv2.rotate(image, cv2.ROTATE_90_COUNTERCLOCKWISE))
