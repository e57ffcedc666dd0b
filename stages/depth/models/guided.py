"""Colour-guided upsampling of the LiDAR, which needs no weights."""

from collections.abc import Iterator

from splatlabel.common.array_types import Float32Array
from splatlabel.common.concurrency import parallel_map
from splatlabel.common.models.prompt import mask_invalid_fill
from splatlabel.common.scan.frames import Frame
from splatlabel.common.scan.guided_upsampling import upsample_depth
from splatlabel.common.scan.views import Views
from splatlabel.stages.depth import DepthSettings


def predict_depth(
    views: Views, frames: list[Frame], _settings: DepthSettings, _device: str
) -> Iterator[tuple[Frame, Float32Array]]:
    """Yield each frame with its depth in metres, at the size of its colour image. This always runs on the CPU."""

    def upsample_frame(frame: Frame) -> tuple[Frame, Float32Array]:
        lidar = views.read_lidar(frame)
        return frame, mask_invalid_fill(upsample_depth(views.read_rgb(frame), lidar), lidar)

    return parallel_map(upsample_frame, frames)
