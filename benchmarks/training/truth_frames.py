"""Frames with true depth: from captures with a `truth` directory, from the simulator, and from a scan's laser."""

from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import av
import numpy as np

import splatlabel
from splatlabel.common.array_types import Float32Array, UInt8Array
from splatlabel.common.image import codecs
from splatlabel.common.scan.lidar import Lidar
from splatlabel.simulate import Simulation
from splatlabel.simulate.rig import MIRROR_CLASS, Rig

_SIMULATED_FRAME_COUNT = 12


class TruthFrame(NamedTuple):
    rgb: UInt8Array
    lidar: Lidar
    true_depth_m: Float32Array
    """0 where it is unknown, and on mirrors."""


def iter_capture_frames(directory: Path) -> Iterator[TruthFrame]:
    """Yield the frames with truth of a Stray Scanner or plain capture."""
    truth_paths = {path.stem: path for path in (directory / "truth").iterdir()}
    for name, rgb in _iter_colour_images(directory, set(truth_paths)):
        file_name = truth_paths[name].name
        true_depth_m = codecs.decode_depth(truth_paths[name].read_bytes())
        if (class_path := directory / "truth_class" / file_name).exists():
            true_depth_m[codecs.decode_grey(class_path.read_bytes()) == MIRROR_CLASS] = 0
        lidar = Lidar.from_encoded(*((directory / kind / file_name).read_bytes() for kind in ("depth", "confidence")))
        yield TruthFrame(rgb, lidar, true_depth_m)


def _iter_colour_images(directory: Path, names: set[str]) -> Iterator[tuple[str, UInt8Array]]:
    if (directory / "images").is_dir():
        for name in sorted(names):
            yield name, codecs.decode_rgb((directory / "images" / f"{name}.jpg").read_bytes())
        return
    with av.open(directory / "rgb.mp4") as container:
        for frame_index, frame in enumerate(container.decode(video=0)):
            if (name := f"{frame_index:06}") in names:
                yield name, frame.to_ndarray(format="rgb24")


def iter_simulated_frames(simulation: Simulation) -> Iterator[TruthFrame]:
    rig = Rig(simulation)
    for time_s in np.linspace(0, simulation.seconds, _SIMULATED_FRAME_COUNT, endpoint=False).tolist():
        hits = rig.trace_ground_truth(rig.get_true_camera(time_s), time_s)
        true_depth_m = hits.depth_m * (rig.classify_hits(hits) != MIRROR_CLASS)
        yield TruthFrame(rig.render_wide(time_s), rig.render_lidar(time_s), true_depth_m)


def iter_laser_frames(store_directory: Path, segment: str) -> Iterator[TruthFrame]:
    scan = splatlabel.open_scan(store_directory, segment)
    for frame in map(scan.read, scan.frames(target="laser")):
        if frame.rgb is not None and frame.lidar:
            yield TruthFrame(frame.rgb, frame.lidar, frame.depth_m)
