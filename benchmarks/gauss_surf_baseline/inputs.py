"""The baseline's training views and their targets."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import cv2
import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import interpolate

from benchmarks.gauss_surf_baseline.schedule import compute_scene_scale_m
from splatlabel.common.array_types import Float32Array
from splatlabel.common.geometry.camera import Camera
from splatlabel.common.geometry.mesh import Mesh
from splatlabel.common.image import codecs
from splatlabel.common.pipeline import artifacts
from splatlabel.common.pipeline.job import Job
from splatlabel.common.scan.frames import CAMERAS, Frame
from splatlabel.common.scan.image_table import ImageTableReader
from splatlabel.common.scan.views import Views

_FULL_LONG_SIDE = {"wide": 1920, "ultrawide": 640}
_HOLD_OUT_INTERVAL = 8


@dataclass(frozen=True, kw_only=True, eq=False)
class BaselineTrainingView:
    """One view's targets, as channel-first tensors on the training device."""

    camera: Camera
    rgb: Tensor
    """(3, H, W) uint8."""
    depth_m: Tensor
    """(H, W); 0 where invalid."""
    normal_prior: Tensor | None = None
    """(3, H, W), pointing away from the camera. Resizing shortens the normals at edges and next to holes."""


@dataclass(frozen=True, kw_only=True, eq=False)
class FusedSurface:
    """The outputs of TSDF fusion that the fit uses."""

    mesh: Mesh
    """Only its vertices and their colours are used."""
    get_ultrawide_depth_m: Callable[[Frame], Float32Array]
    """Returns a depth image of any size."""


def get_training_camera(frame: Frame, *, scale: float, downscale: int) -> Camera:
    return frame.camera.scale_to_long_side(round(_FULL_LONG_SIDE[frame.stream] * scale / downscale))


class BaselineInputs:
    def __init__(self, job: Job[Any], surface: FusedSurface, *, scale: float, device: str) -> None:
        self.surface = surface
        self._views = Views(job)
        self._scale = scale
        self._device = device
        self._depth_table = ImageTableReader(job.fetch_input("depth", artifacts.get_image_table_name("wide")))
        self._normal_tables = {
            stream: ImageTableReader(job.fetch_input("normals", artifacts.get_image_table_name(stream)))
            for stream in CAMERAS
            if job.has_input("normals", artifacts.get_image_table_name(stream))
        }
        wide_frames = self._views.get_chosen_frames("wide")
        ultrawide_frames = self._views.get_chosen_frames("ultrawide")
        self.frames = [frame for count, frame in enumerate(wide_frames, 1) if count % _HOLD_OUT_INTERVAL]
        self.frames += ultrawide_frames
        self.scene_scale_m = compute_scene_scale_m([frame.camera for frame in wide_frames + ultrawide_frames])
        self._cached_downscale = 0
        self._cached_views: dict[Frame, BaselineTrainingView] = {}

    def get_view(self, frame: Frame, downscale: int) -> BaselineTrainingView:
        """Return the view of `frame`, cached until `downscale` changes."""
        if downscale != self._cached_downscale:
            self._cached_downscale = downscale
            self._cached_views = {}
        view = self._cached_views.get(frame) or self.load_view(frame, downscale)
        if downscale > 1:  # full-size views take gigabytes, and each is used only once or twice
            self._cached_views[frame] = view
        return view

    def load_view(self, frame: Frame, downscale: int) -> BaselineTrainingView:
        """Return the view of `frame` without caching it. This is thread-safe."""
        camera = get_training_camera(frame, scale=self._scale, downscale=downscale)
        size = camera.pinhole.size
        stored_rgb = torch.from_numpy(self._views.read_rgb(frame)).permute(2, 0, 1)
        rgb = interpolate(stored_rgb[None], size[::-1], mode="bilinear", antialias=True)[0].contiguous()
        prior = None
        if frame.stream in self._normal_tables:
            normals = codecs.decode_normals(self._normal_tables[frame.stream].read(frame.time_ns, "normals"))
            prior = torch.from_numpy(resize_bilinear(normals, size)).permute(2, 0, 1).contiguous().to(self._device)
        depth_m = torch.from_numpy(resize_bilinear(self._read_depth_m(frame), size)).to(self._device)
        return BaselineTrainingView(camera=camera, rgb=rgb.to(self._device), depth_m=depth_m, normal_prior=prior)

    def _read_depth_m(self, frame: Frame) -> Float32Array:
        if frame.stream == "wide":
            return codecs.decode_depth(self._depth_table.read(frame.time_ns, "depth"))
        return self.surface.get_ultrawide_depth_m(frame)


def resize_bilinear(image: Float32Array, size: tuple[int, int]) -> Float32Array:
    """Resize to `size` (width, height). As in `gauss-surf`, this interpolates across holes and depth edges."""
    return np.asarray(cv2.resize(image, size, interpolation=cv2.INTER_LINEAR), np.float32)
