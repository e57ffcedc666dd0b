"""Simulated scans with motion and sensor errors, written as Stray Scanner captures with their ground truth."""

import json
from dataclasses import asdict
from pathlib import Path

import numpy as np

from splatlabel.common.concurrency import parallel_map
from splatlabel.common.geometry.camera import Camera
from splatlabel.common.image import codecs
from splatlabel.simulate import Simulation
from splatlabel.simulate.rig import Rig
from tests.support import exports

TRUTH_FILE_NAME = "truth.json"
"""The settings, the true calibration and each frame's true camera, in the world frame of `odometry.csv`."""

SENSOR_ERRORS = dict.fromkeys(
    (
        "tracker_scale_error",
        "focal_error",
        "registration_error",
        "time_offset",
        "rolling_shutter",
        "lidar_bias",
        "lidar_near_error",
    ),
    1.0,
)
_COMMON = {"fps": 10, "size": 768, "lidar_memory_s": 1.0, "ultrawide": False, "laser": False, **SENSOR_ERRORS}
_HOME = _COMMON | {
    "seconds": 18.0,
    "room_scale": 1.3,
    "clutter": 12,
    "trajectory": "revisit",
    "accumulated_drift_m": 0.2,
    "accumulated_drift_degrees": 3.0,
    "person": True,
    "moved_box": True,
    "standing_mirror": True,
}
_DESK = _COMMON | {"seconds": 6.0, "drift": 0.3}
SCENARIOS = {
    "home": _HOME,
    "blank_home": _HOME | {"blank_walls": True, "glossy_floor": True},
    "tripod": _DESK | {"trajectory": "tripod", "hand": True, "moved_box": True, "drift": 0.1},
    "gripper": _DESK | {"trajectory": "desk", "gripper": True},
    "close_up": _DESK | {"trajectory": "close_up"},
}
"""Values of `Simulation` fields, by the name of the scenario."""


def write_capture(directory: Path, simulation: Simulation, *, truth_stride: int = 8) -> Path:
    """Write a capture, with `truth/` and `truth_class/` for every `truth_stride`th frame, and return `directory`."""
    rig = Rig(simulation)
    times_s = (np.arange(round(simulation.seconds * simulation.fps)) / simulation.fps).tolist()
    scene = exports.ExportScene(
        times_s=times_s,
        cameras=[Camera(rig.get_recorded_pinhole(time_s), rig.get_tracked_pose(time_s)) for time_s in times_s],
        rgbs=list(parallel_map(rig.render_wide, times_s)),
        lidars=list(parallel_map(rig.render_lidar, times_s)),
        laser_depths_m={},
    )
    exports.write_stray(directory, scene)
    for index in range(truth_stride // 2, len(times_s), truth_stride):
        _write_truth_images(directory, rig, times_s[index], f"{index:06}.png")
    truth = {
        "simulation": simulation.model_dump(),
        "calibration": asdict(rig.calibration),
        "frames": {
            f"{index:06}": _describe_camera(rig.get_true_camera(time_s)) for index, time_s in enumerate(times_s)
        },
    }
    (directory / TRUTH_FILE_NAME).write_text(json.dumps(truth, default=np.ndarray.tolist))
    return directory


def _write_truth_images(directory: Path, rig: Rig, time_s: float, file_name: str) -> None:
    hits = rig.trace_ground_truth(rig.get_true_camera(time_s), time_s)
    blobs = {"truth": codecs.encode_depth(hits.depth_m), "truth_class": codecs.encode_png(rig.classify_hits(hits))}
    for subdirectory, blob in blobs.items():
        (directory / subdirectory).mkdir(exist_ok=True)
        (directory / subdirectory / file_name).write_bytes(blob)


def _describe_camera(camera: Camera) -> dict[str, object]:
    return asdict(camera.pinhole) | {"world_from_camera": exports.Y_UP_FROM_Z_UP @ camera.world_from_camera}
