"""Records the simulated rig as a scan, reproducing the irregularities of the corpus's files."""

import tempfile
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np

from splatlabel.common.array_types import Float64Array, Int64Array, UInt8Array
from splatlabel.common.concurrency import parallel_map
from splatlabel.common.pipeline.records import hash_json
from splatlabel.common.progress import track
from splatlabel.common.rrd import video
from splatlabel.common.rrd.recognition import resembles_source_layer
from splatlabel.common.rrd.scan_writer import RecordedCamera, Recording, write_source_layers
from splatlabel.common.scan.source import SOURCE_LAYERS
from splatlabel.common.storage import ownership
from splatlabel.common.storage.store import Store
from splatlabel.simulate import Simulation
from splatlabel.simulate.rig import Rig

_UNTRACKED_DURATION_S = 0.1  # the final frames repeat the last tracked pose
_LIDAR_DROP_PROBABILITY = 0.01


def make_segment_id(simulation: Simulation) -> str:
    """Return an id that depends on every setting, so that no simulation overwrites another."""
    overrides = simulation.model_dump(exclude_defaults=True, exclude={"seed"})
    return f"sim-{simulation.seed}" + (f"-{hash_json(overrides)[:6]}" if overrides else "")


def simulate_scan(uri: str, simulation: Simulation, *, segment: str = "") -> str:
    """Write a scan into the corpus at `uri` unless it already exists, and return its segment id."""
    store = Store(uri)
    segment = segment or make_segment_id(simulation)
    layers = [layer for layer in SOURCE_LAYERS if simulation.ultrawide or layer != "video_ultrawide"]
    layers_by_key = {f"{layer}/{segment}.rrd": layer for layer in layers}

    def is_simulated_layer(file: ownership.ExistingFile) -> bool:
        return resembles_source_layer(file, layers_by_key[file.key], segment)

    if store.get_size(f"base/{segment}.rrd") is not None:
        return segment
    ownership.require_replaceable(store, layers_by_key, is_simulated_layer)
    with tempfile.TemporaryDirectory(prefix="splatlabel-") as temporary_directory:
        layer_paths: dict[str, Path] = {}
        write_source_layers(
            replace(simulate_recording(simulation), segment=segment),
            lambda layer: layer_paths.setdefault(layer, Path(temporary_directory, layer)),
        )
        ownership.require_replaceable(store, layers_by_key, is_simulated_layer)  # rendering takes minutes
        for layer, path in layer_paths.items():
            store.upload(path, f"{layer}/{segment}.rrd")
    return segment


def simulate_recording(simulation: Simulation, rig: Rig | None = None) -> Recording:
    rig = rig or Rig(simulation)
    rng = np.random.default_rng([simulation.seed, 1])
    wide_times_s = np.arange(round(simulation.seconds * simulation.fps)) / simulation.fps
    lidar_times_s = wide_times_s[rng.random(len(wide_times_s)) >= _LIDAR_DROP_PROBABILITY]
    laser_stride = max(1, round(0.8 * simulation.fps))
    laser_times_s = wide_times_s[simulation.fps // 3 :: laser_stride] if simulation.laser else wide_times_s[:0]
    cameras = {
        "wide": RecordedCamera(
            samples=_encode_video(rig.render_wide, wide_times_s, "wide", keyframe_interval=60),
            pinhole_times_ns=_to_file_timestamps_ns(lidar_times_s),
            pinholes=[rig.get_recorded_pinhole(time_s) for time_s in lidar_times_s],
            rig_from_camera=np.eye(4),
        )
    }
    if simulation.ultrawide:
        ultrawide_times_s = np.arange(rng.uniform(0.01, 0.09), wide_times_s[-1], 0.1)
        cameras["ultrawide"] = RecordedCamera(
            samples=_encode_video(rig.render_ultrawide, ultrawide_times_s, "ultrawide", keyframe_interval=30),
            pinhole_times_ns=_to_file_timestamps_ns(ultrawide_times_s),
            pinholes=[rig.ultrawide_pinhole] * len(ultrawide_times_s),
            rig_from_camera=rig.rig_from_ultrawide,
            lens=rig.lens,
        )
    tracked_until_s = wide_times_s[-1] - _UNTRACKED_DURATION_S
    return Recording(
        segment=make_segment_id(simulation),
        world_up=np.array([0.0, 0.0, 1.0]),
        properties={
            "split": "Validation",
            "visit_id": "NA",
            "portrait": simulation.portrait,
            "n_frames_before_pose_span": 0,
            "n_frames_after_pose_span": int((wide_times_s > tracked_until_s).sum()),
            "simulation": simulation.model_dump_json(),
        },
        pose_times_ns=_to_timestamps_ns(wide_times_s),
        world_from_rig=np.array([rig.get_tracked_pose(min(time_s, tracked_until_s)) for time_s in wide_times_s]),
        cameras=cameras,
        lidar_size=rig.lidar_size,
        lidar=zip(
            _to_file_timestamps_ns(lidar_times_s).tolist(),
            _render_frames(rig.render_lidar, lidar_times_s, "LiDAR"),
            strict=True,
        ),
        laser_depths_m=zip(
            _to_file_timestamps_ns(laser_times_s).tolist(),
            _render_frames(rig.render_laser_depth_m, laser_times_s, "laser"),
            strict=True,
        ),
    )


def _encode_video(
    render_frame: Callable[[float], UInt8Array], times_s: Float64Array, sensor_name: str, *, keyframe_interval: int
) -> Iterator[video.VideoSample]:
    images = zip(_to_timestamps_ns(times_s).tolist(), _render_frames(render_frame, times_s, sensor_name), strict=True)
    return video.encode_frames(images, crf=28, keyframe_interval=keyframe_interval)


def _render_frames[T](render_frame: Callable[[float], T], times_s: Float64Array, sensor_name: str) -> Iterator[T]:
    return track(parallel_map(render_frame, times_s.tolist()), f"simulate {sensor_name}", len(times_s))


def _to_timestamps_ns(times_s: Float64Array) -> Int64Array:
    """Convert to nanoseconds. As in the corpus, a first timestamp below 0.25 s becomes 0."""
    timestamps_ns = np.rint(times_s * 1e9).astype(np.int64)
    timestamps_ns[:1] *= times_s[:1] >= 0.25
    return timestamps_ns


def _to_file_timestamps_ns(times_s: Float64Array) -> Int64Array:
    """Convert to nanoseconds with the millisecond precision of the timestamps in ARKitScenes file names."""
    return _to_timestamps_ns(np.round(times_s + 3e-4, 3) + 2e-4)
