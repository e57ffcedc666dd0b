"""Generates scans of any duration at a phone's resolution, frame rate and bit rate, from a periodic trajectory."""

import sys
from dataclasses import replace
from functools import cache, partial
from itertools import cycle
from pathlib import Path

import cv2
import numpy as np

from splatlabel.common.array_types import UInt8Array
from splatlabel.common.concurrency import parallel_map
from splatlabel.common.geometry.camera import Camera
from splatlabel.common.progress import track
from splatlabel.common.rrd import video
from splatlabel.common.rrd.scan_writer import write_source_layers
from splatlabel.common.scan.lidar import Lidar
from splatlabel.simulate import Simulation
from splatlabel.simulate.rig import Rig
from splatlabel.simulate.scan import simulate_recording

_DURATIONS_S = {"small": 6.5, "median": 65.0, "long": 650.0}
_PERIOD_S = 26
_CRF = 24
_NOISE_STD = 2.1


class _PeriodicRig(Rig):
    """Orbits the room once and returns, so that one period of frames can be repeated."""

    def __init__(self, simulation: Simulation) -> None:
        super().__init__(simulation)
        self._fps = simulation.fps
        self._render_cached_lidar = cache(super().render_lidar)

    def get_true_camera(self, time_s: float) -> Camera:
        return super().get_true_camera(_PERIOD_S * (1 - np.cos(2 * np.pi * time_s / _PERIOD_S)) / 2)

    def render_lidar(self, time_s: float) -> Lidar:
        return self._render_cached_lidar(round(time_s * self._fps) % (_PERIOD_S * self._fps) / self._fps)


def _encode_period(simulation: Simulation) -> list[video.VideoSample]:
    """Return one period of wide video: traced at half resolution, upsampled, with noise for a realistic bit rate."""
    rig = _PeriodicRig(simulation.model_copy(update={"size": simulation.size // 2}))
    width, height = simulation.size, simulation.size * 3 // 4
    noise = np.random.default_rng(0).normal(0, _NOISE_STD, (2 * height, width, 1)).repeat(3, 2).astype(np.int8)

    def render_frame(index: int) -> tuple[int, UInt8Array]:
        image = cv2.resize(rig.render_wide(index / simulation.fps), (width, height))
        noise_row = index * 101 % height
        return index, cv2.add(image, noise[noise_row : noise_row + height], dtype=cv2.CV_8U)

    frame_count = _PERIOD_S * simulation.fps
    frames = track(parallel_map(render_frame, range(frame_count)), "video", frame_count)
    return list(video.encode_frames(frames, crf=_CRF, keyframe_interval=60))


def _create_layer_path(corpus: Path, segment: str, layer: str) -> Path:
    (corpus / layer).mkdir(parents=True, exist_ok=True)
    return corpus / layer / f"{segment}.rrd"


def write_scans(corpus: Path, segments: list[str], *, size: int, fps: int) -> None:
    """Write those of `segments` (small, median or long) that `corpus` does not contain."""
    simulation = Simulation(seed=41, size=size, fps=fps, clutter=10, laser=False)
    rig = _PeriodicRig(simulation)
    get_period_samples = cache(partial(_encode_period, simulation))
    for segment in segments:
        create_layer_path = partial(_create_layer_path, corpus, segment)
        if create_layer_path("base").exists():
            continue
        recording = simulate_recording(simulation.model_copy(update={"seconds": _DURATIONS_S[segment]}), rig)
        samples = (
            replace(sample, time_ns=int(time_ns))
            for time_ns, sample in zip(recording.pose_times_ns, cycle(get_period_samples()))
        )
        cameras = {**recording.cameras, "wide": replace(recording.cameras["wide"], samples=samples)}
        write_source_layers(replace(recording, segment=segment, cameras=cameras), create_layer_path)


def main(corpus: str, size: str, fps: str, *segments: str) -> None:
    write_scans(Path(corpus), list(segments), size=int(size), fps=int(fps))


if __name__ == "__main__":
    main(*sys.argv[1:])
