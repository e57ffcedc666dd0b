"""The time, depth colour range and 3D camera with which the viewer opens a scan."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np
from scipy.spatial.transform import Rotation

from splatlabel.catalog.blueprint import InitialView
from splatlabel.common.array_types import Int64Array
from splatlabel.common.concurrency import sample_evenly
from splatlabel.common.image import codecs
from splatlabel.common.rrd.entities import LABEL_PINHOLES, LASER_PINHOLE, WORLD
from splatlabel.common.rrd.reader import LayerFile

_DEPTH_COMPONENT = "EncodedDepthImage:blob"
_SAMPLED_FRAME_COUNT = 12
_PIXEL_STRIDE = 8
# In the camera frame (x right, y down, z forward), in units of the median depth.
_EYE_OFFSET = (0.0, -0.2, -0.5)
_TARGET_OFFSET = (0.0, 0.0, 1.0)


def compute_initial_view(files: Mapping[str, Path], *, time_s: float | None = None) -> tuple[int, InitialView]:
    """Return the time in nanoseconds and the view at which to open the scan whose layers are `files`.

    The time is that of the labelled frame nearest to `time_s`. By default it is a frame near the middle of the scan,
    preferably one with laser depth.
    """
    depth_images = LayerFile(files["splat_depth"]).read_blobs(f"{LABEL_PINHOLES['wide']}/depth_splat", _DEPTH_COMPONENT)
    frame_index, time_ns = _choose_frame(depth_images.times_ns, files.get("label_laser"), time_s)
    sampled_indices = [frame_index, *sample_evenly(range(len(depth_images)), _SAMPLED_FRAME_COUNT)]
    depths_m = np.concatenate(
        [
            codecs.decode_depth(depth_images[index])[::_PIXEL_STRIDE, ::_PIXEL_STRIDE].ravel()
            for index in sampled_indices
        ]
    )
    return time_ns, _compute_view(LayerFile(files["splat"]), frame_index, depths_m[depths_m > 0].tolist() or [1.0])


def _choose_frame(label_times_ns: Int64Array, laser_path: Path | None, time_s: float | None) -> tuple[int, int]:
    """Return an index into `label_times_ns`, and the time in nanoseconds at which to show that frame."""
    if time_s is not None:
        frame_index = _find_nearest_index(label_times_ns, round(time_s * 1e9))
    elif laser_path is None:
        frame_index = len(label_times_ns) // 2
    else:
        laser_time_ns = _find_laser_time_ns(laser_path, label_times_ns)
        frame_index = _find_nearest_index(label_times_ns, laser_time_ns)
        # A panel shows its latest image, so both frames are visible at the later of their times.
        return frame_index, max(int(label_times_ns[frame_index]), laser_time_ns)
    return frame_index, int(label_times_ns[frame_index])


def _find_nearest_index(times_ns: Int64Array, target_ns: int) -> int:
    return int(abs(times_ns - float(target_ns)).argmin())


def _find_laser_time_ns(laser_path: Path, label_times_ns: Int64Array) -> int:
    """Return the median time of the laser frames that are closest in time to a labelled frame."""
    laser_times_ns = LayerFile(laser_path).read_blobs(f"{LASER_PINHOLE}/depth", _DEPTH_COMPONENT).times_ns
    offsets_ns = abs(laser_times_ns[:, None] - label_times_ns).min(axis=1)
    closest_times_ns = laser_times_ns[offsets_ns == offsets_ns.min()]
    return int(closest_times_ns[len(closest_times_ns) // 2])


def _compute_view(splat_layer: LayerFile, frame_index: int, depths_m: list[float]) -> InitialView:
    """Return a view from behind and above the refined wide camera of frame `frame_index`."""
    near_m, median_m, far_m = np.percentile(depths_m, [1, 50, 99]).tolist()
    camera_entity = f"{WORLD}/refined/wide"
    _, positions_m = splat_layer.read_numbers(camera_entity, "Transform3D:translation")
    _, quaternions_xyzw = splat_layer.read_numbers(camera_entity, "Transform3D:quaternion")
    world_from_camera = Rotation.from_quat(quaternions_xyzw[frame_index])
    eye_m, target_m = positions_m[frame_index] + median_m * world_from_camera.apply([_EYE_OFFSET, _TARGET_OFFSET])
    # The range starts at 70% of the nearest depth, because the colormap starts at black, which also means no depth.
    return InitialView(depth_range_mm=(700 * near_m, 1000 * far_m), eye=tuple(eye_m), target=tuple(target_m))
