"""Normals from a user's class, whose `predict(rgb, pinhole)` takes and returns upright images."""

from collections.abc import Iterator

import numpy as np

from splatlabel.common.array_types import UInt8Array
from splatlabel.common.errors import InputError
from splatlabel.common.models.plugins import create_plugin
from splatlabel.common.scan.frames import Frame
from splatlabel.common.scan.views import Views
from splatlabel.stages.normals import NormalsSettings
from splatlabel.stages.normals.encoding import encode_external_normals


def predict_normals(
    views: Views, frames: list[Frame], settings: NormalsSettings, device: str
) -> Iterator[tuple[Frame, UInt8Array]]:
    model = create_plugin("normals", settings.model, device)
    for frame in frames:
        rot90_count = frame.camera.compute_upright_rot90_count(views.world_up)
        rgb = np.rot90(views.read_rgb(frame), rot90_count).copy()
        normals = np.asarray(model.predict(rgb, frame.camera.pinhole.rotate(rot90_count)), np.float32)
        if normals.shape[2:] != (3,) or not normals.size:
            cause = f"{settings.model}: `predict` returned the shape {normals.shape}"
            raise InputError(cause, "return an (H, W, 3) array")
        yield frame, encode_external_normals(normals, frame, settings.signs, rot90_count=rot90_count)
