"""The training frames of a labelled scan, with one depth image for each kind of target."""

from pathlib import Path

import cv2
import numpy as np
import torch
from torch import Tensor

import splatlabel
from benchmarks.accuracy.results import open_results
from benchmarks.accuracy.tsdf import fuse_lidar_tsdf
from splatlabel.common.geometry.raycast import Raycaster
from splatlabel.common.image.ops import to_channels_first
from splatlabel.common.image.resize import resize_colour, resize_depth
from splatlabel.common.pipeline.records import hash_json
from splatlabel.common.scan.views import Views

TARGET_TITLES = {"lidar": "raw LiDAR", "tsdf": "plain TSDF", "labels": "splatlabel"}
_MAX_FRAME_COUNT = 40
_SCALE = 3
"""The side of a LiDAR pixel, in pixels of a training frame."""


def load_training_frames(
    store_directory: Path, segment: str, min_confidence: int, cache_directory: Path
) -> list[dict[str, Tensor]]:
    """Return each frame's (C, H, W) images: `rgb`, `lidar_m`, and the keys of `TARGET_TITLES`. They are cached."""
    scan = splatlabel.open_scan(store_directory, segment)
    path = cache_directory / f"{segment}-{hash_json([scan.fingerprint, min_confidence, _SCALE])[:12]}.pt"
    if not path.exists():
        cache_directory.mkdir(parents=True, exist_ok=True)
        views = Views(open_results(store_directory, segment))
        torch.save(_render_frames(scan, views, min_confidence), path.with_suffix(".part"))
        path.with_suffix(".part").rename(path)
    return torch.load(path, mmap=True)


def _render_frames(scan: splatlabel.LabelledScan, views: Views, min_confidence: int) -> list[dict[str, Tensor]]:
    raycaster = Raycaster(fuse_lidar_tsdf(views))
    tracked_cameras = {frame.time_ns: frame.camera for frame in views.get_chosen_frames("wide")}
    infos = scan.frames()
    frames = []
    for info in infos[:: -(-len(infos) // _MAX_FRAME_COUNT)]:
        frame = scan.read(info).trusted(min_confidence)
        height, width = frame.lidar.depth_m.shape
        size = _SCALE * width, _SCALE * height
        images = {
            "rgb": resize_colour(frame.rgb, size),
            "lidar_m": frame.lidar.depth_m,
            "lidar": cv2.resize(frame.lidar.depth_m, size, interpolation=cv2.INTER_LINEAR),
            "tsdf": raycaster.render_depth(tracked_cameras[info.time_ns].scale_to_size(*size)),
            "labels": resize_depth(frame.depth_m, size),
        }
        frames.append({name: _convert_to_tensor(image) for name, image in images.items()})
    return frames


def _convert_to_tensor(image: np.ndarray) -> Tensor:
    return torch.from_numpy(to_channels_first(image)).view(-1, *image.shape[:2])
