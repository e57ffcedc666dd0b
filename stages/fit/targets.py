"""Load and cache the training views."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import cv2
import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from splatlabel.common.array_types import BoolArray, Float32Array
from splatlabel.common.concurrency import parallel_map
from splatlabel.common.geometry.camera import Camera
from splatlabel.common.image import codecs
from splatlabel.common.image.ops import apply_mask, compute_inverse_depth, dilate_mask, to_channels_first
from splatlabel.common.image.resize import resize_colour, resize_depth, resize_nearest
from splatlabel.common.kernels.cuda_graph import upload_tensor
from splatlabel.common.pipeline.artifacts import STEREO_DEPTH_COLUMN
from splatlabel.common.scan.calibrated_views import CalibratedViews
from splatlabel.common.scan.frames import Frame, Stream
from splatlabel.common.scan.image_table import ImageTableReader
from splatlabel.common.scan.pixel_classes import (
    PixelClass,
    PixelClassReader,
    compute_motion_margin,
    compute_motion_mask,
)

_SMOOTHING_WINDOW_FRACTION = 7 / 256  # of the image's long side: a few LiDAR pixels
NORMAL_PRIOR_SCALE = 127
_TOLERANCE_GAIN = 2.0  # multiplies the Laplacian of inverse depth
_MAX_RELATIVE_TOLERANCE = 0.015
_PRIOR_LOOKUP_TABLE = np.rint(NORMAL_PRIOR_SCALE * codecs.dequantise_normals(np.arange(256, dtype=np.uint8))).astype(
    np.int8
)
_BYTES_PER_PIXEL = 12
ViewRequest = tuple[Frame, int]
"""A frame, and the requested long side in pixels."""


@dataclass(frozen=True, kw_only=True, eq=False)
class TrainingView:
    """One view on the device, with channels first."""

    camera: Camera
    rgb: Tensor
    """(3, H, W) uint8."""
    depth_m: Tensor
    """(H, W), and 0 where there is no measurement."""
    depth_tolerance_m: Tensor
    """How much farther (if negative, nearer) the surface may be: sensors smooth occlusion boundaries and creases."""
    normal_prior: Tensor | None
    """(3, H, W) int8 camera-frame normals times `NORMAL_PRIOR_SCALE`, and 0 where the network gave none."""
    valid_mask: Tensor | None = None
    """False on a black border and on moving pixels."""


class TrainingViewLoader:
    def __init__(
        self,
        views: CalibratedViews,
        *,
        classes: PixelClassReader,
        depth: Mapping[Stream, ImageTableReader],
        normals: Mapping[Stream, ImageTableReader],
        device: torch.device,
        budget_bytes: int,
    ) -> None:
        self._views = views
        self._classes = classes
        self._depth = depth
        self._normals = normals
        self._device = device
        self._budget_bytes = budget_bytes

    def load_depth(self, frame: Frame) -> Float32Array:
        return codecs.decode_depth(self._depth[frame.stream].read(frame.time_ns, "depth"))

    def load_stereo_depth(self, frame: Frame) -> Float32Array | None:
        """Return the depth that stereo measured in `frame`, or None unless it is an ultrawide keyframe."""
        table = self._depth[frame.stream]
        blob = table.get(frame.time_ns, STEREO_DEPTH_COLUMN) if table.has_column(STEREO_DEPTH_COLUMN) else None
        return None if blob is None else codecs.decode_depth(blob)

    def load_normal_prior(self, frame: Frame, size: tuple[int, int]) -> NDArray[np.int8] | None:
        """Return the (H, W, 3) prior at `size`, encoded like `TrainingView.normal_prior`, or None if there is none."""
        if frame.stream not in self._normals:
            return None
        codes = resize_nearest(codecs.decode_rgb(self._normals[frame.stream].read(frame.time_ns, "normals")), size)
        return np.asarray(cv2.LUT(self._views.rectify_image(frame, codes), _PRIOR_LOOKUP_TABLE), np.int8)

    def iterate_views(self, requests: Sequence[ViewRequest]) -> Iterator[TrainingView]:
        """Yield the view of each request, prefetched. Within the budget, a view is cached until its last use."""
        plan = list(self._plan_cache(requests))
        cache = dict[ViewRequest, TrainingView]()
        loaded = parallel_map(
            self._load_view, (request for request, (is_cached, _) in zip(requests, plan, strict=True) if not is_cached)
        )
        for request, (is_cached, should_cache) in zip(requests, plan, strict=True):
            target = cache.pop(request) if is_cached else next(loaded)
            if should_cache:
                cache[request] = target
            yield target

    def _plan_cache(self, requests: Sequence[ViewRequest]) -> Iterator[tuple[bool, bool]]:
        """Yield for each request whether its view is cached before it, and whether it is cached after it."""
        remaining_uses = Counter(requests)
        cached_bytes: dict[ViewRequest, int] = {}
        free_bytes = self._budget_bytes
        for request in requests:
            is_cached = request in cached_bytes
            pinhole = _scale_camera(request).pinhole
            size_bytes = _BYTES_PER_PIXEL * pinhole.width * pinhole.height
            remaining_uses[request] -= 1
            free_bytes += cached_bytes.pop(request, 0)
            if remaining_uses[request] and size_bytes <= free_bytes:
                cached_bytes[request] = size_bytes
                free_bytes -= size_bytes
            yield is_cached, request in cached_bytes

    def _load_view(self, request: ViewRequest) -> TrainingView:
        frame = request[0]
        camera = _scale_camera(request)
        size = camera.pinhole.size
        depth_m = resize_depth(self.load_depth(frame), size)
        prior = self.load_normal_prior(frame, size)
        valid_mask = self._compute_valid_mask(frame, size)
        if prior is not None and valid_mask is not None:
            prior = apply_mask(prior, valid_mask)
        return TrainingView(
            camera=camera,
            rgb=self._upload_image(resize_colour(self._views.read_rgb(frame), size)),
            depth_m=self._upload_image(depth_m),
            depth_tolerance_m=self._upload_image(_compute_depth_tolerance(depth_m)).half(),
            normal_prior=None if prior is None else self._upload_image(prior),
            valid_mask=None if valid_mask is None else self._upload_image(valid_mask),
        )

    def _compute_valid_mask(self, frame: Frame, size: tuple[int, int]) -> BoolArray | None:
        """Return the pixels that show the static scene, or None if all do."""
        valid_mask = self._views.get_border(frame).get_valid_mask(size)
        if (classes := self._classes.read(frame, size)) is None:
            return valid_mask
        is_excluded = compute_motion_mask(classes) | (classes == PixelClass.SUSPECTED_MIRROR.value)
        is_static = ~dilate_mask(is_excluded, compute_motion_margin(classes))
        return is_static if valid_mask is None else is_static & valid_mask

    def _upload_image(self, image: np.ndarray) -> Tensor:
        return upload_tensor(torch.from_numpy(to_channels_first(image)), self._device)


def _scale_camera(request: ViewRequest) -> Camera:
    """Return the camera at the requested size, without upscaling."""
    frame, long_side = request
    return frame.camera.scale_to_long_side(min(long_side, max(frame.camera.pinhole.size)))


def _compute_depth_tolerance(depth_m: Float32Array) -> Float32Array:
    """Return the signed tolerance in metres. It points away from the local mean, which smoothing moves towards."""
    has_depth = (depth_m > 0).astype(np.float32)
    window = (2 * round(_SMOOTHING_WINDOW_FRACTION * max(depth_m.shape) / 2) + 1,) * 2
    laplacian = (
        cv2.blur(compute_inverse_depth(depth_m), window) / np.maximum(cv2.blur(has_depth, window), 1e-3) * depth_m - 1
    )
    return np.asarray(
        (_TOLERANCE_GAIN * laplacian).clip(-_MAX_RELATIVE_TOLERANCE, _MAX_RELATIVE_TOLERANCE) * depth_m, np.float32
    )
