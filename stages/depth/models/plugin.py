"""Depth from a user's class, whose `predict(rgb, pinhole, lidar_m)` takes and returns upright images."""

from collections.abc import Iterator

import numpy as np

from splatlabel.common.array_types import Float32Array
from splatlabel.common.errors import InputError
from splatlabel.common.image.ops import apply_mask
from splatlabel.common.models.plugins import create_plugin
from splatlabel.common.scan.frames import Frame
from splatlabel.common.scan.views import Views
from splatlabel.stages.depth import DepthSettings


def predict_depth(
    views: Views, frames: list[Frame], settings: DepthSettings, device: str
) -> Iterator[tuple[Frame, Float32Array]]:
    model = create_plugin("depth", settings.model, device)
    for frame in frames:
        rot90_count = frame.camera.compute_upright_rot90_count(views.world_up)
        lidar = views.read_lidar(frame)
        rgb = np.rot90(views.read_rgb(frame), rot90_count).copy()
        lidar_m = np.rot90(apply_mask(lidar.depth_m, lidar.measured_mask), rot90_count).copy()
        depth = np.asarray(model.predict(rgb, frame.camera.pinhole.rotate(rot90_count), lidar_m), np.float32)
        if depth.ndim != 2 or not depth.size:
            raise InputError(f"{settings.model}: `predict` returned the shape {depth.shape}", "return an (H, W) array")
        yield frame, np.rot90(depth, -rot90_count).copy()
