"""The views on which a scan is scored, and their ground truth."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from splatlabel.common.array_types import Float32Array
from splatlabel.common.geometry.camera import Camera, transform_vectors
from splatlabel.common.geometry.reprojection import reproject_depth
from splatlabel.common.metrics.reference import DepthReference
from splatlabel.common.pipeline.job import Job
from splatlabel.common.rrd.scan_reader import ScanReader
from splatlabel.common.scan.frames import Frame, Stream
from splatlabel.common.scan.lidar import Lidar
from splatlabel.common.scan.source import SCORING_LAYERS
from splatlabel.common.scan.views import Views
from splatlabel.simulate import Simulation
from splatlabel.simulate.rig import Rig
from splatlabel.stages.evaluate.candidates import iter_laser_frames

_MAX_SIMULATED_VIEW_COUNT = 20
_MAX_LASER_VIEW_COUNT = 40
_MAX_TIME_OFFSET_NS = 60_000_000


@dataclass(frozen=True, kw_only=True, eq=False)
class GroundTruthView:
    frame: Frame
    reference: DepthReference
    lidar: Lidar | None
    """None for an ultrawide frame."""
    mirror_depth_m: Float32Array | None = None
    """The depth of the mirror's surface, which `reference` excludes, and 0 elsewhere."""


def iter_ground_truth_views(job: Job[Any], stream: Stream) -> Iterator[GroundTruthView]:
    """Yield ray-traced ground truth for a scan from `splatlabel simulate`, and laser depth for any other."""
    scan = ScanReader(job.segment, job.fetch_source_layers(SCORING_LAYERS))
    views = Views(job)
    rig = get_simulation_rig(scan)
    return _iter_simulated_views(rig, views, stream) if rig else _iter_laser_views(scan, views, stream)


def get_simulation_rig(scan: ScanReader) -> Rig | None:
    simulation_json = scan.get_text_property("simulation")
    return Rig(Simulation.model_validate_json(simulation_json)) if simulation_json else None


def get_true_camera(rig: Rig, frame: Frame) -> Camera:
    time_s = frame.time_ns * 1e-9
    if frame.stream == "wide":
        return Camera(frame.camera.pinhole, rig.get_true_camera(time_s).world_from_camera)
    return Camera(frame.camera.pinhole, rig.get_true_ultrawide_pose(time_s))


def _iter_simulated_views(rig: Rig, views: Views, stream: Stream) -> Iterator[GroundTruthView]:
    frames = views.get_chosen_frames(stream)
    start = len(frames) // (2 * _MAX_SIMULATED_VIEW_COUNT)
    stride = 1 + len(frames) // _MAX_SIMULATED_VIEW_COUNT
    for frame in frames[start::stride]:
        camera = get_true_camera(rig, frame)
        hits = rig.trace_ground_truth(camera)
        normals_camera = -transform_vectors(hits.normals_world, camera.world_from_camera[:3, :3].T)
        mirror_depth_m = hits.depth_m * (hits.solid_index == rig.room.mirror_index)
        reference = DepthReference.from_ground_truth(hits.depth_m - mirror_depth_m, camera.pinhole, normals_camera)
        lidar = views.read_lidar(frame) if stream == "wide" else None
        yield GroundTruthView(frame=frame, reference=reference, lidar=lidar, mirror_depth_m=mirror_depth_m)


def _iter_laser_views(scan: ScanReader, views: Views, stream: Stream) -> Iterator[GroundTruthView]:
    """Yield laser depth. The ultrawide has none, so the wide's is reprojected with the recorded calibration."""
    laser_frames = list(iter_laser_frames(scan, views))
    ultrawide_frames = views.get_chosen_frames("ultrawide")
    for laser in laser_frames[:: 1 + len(laser_frames) // _MAX_LASER_VIEW_COUNT]:
        if stream == "wide":
            yield GroundTruthView(frame=laser.frame, reference=laser.build_reference(), lidar=laser.read_lidar())
        elif frame := _find_synchronous_frame(ultrawide_frames, laser.frame.time_ns):
            depth_m = reproject_depth(laser.build_reference().depth_m, laser.frame.camera, frame.camera)
            reference = DepthReference.from_laser(depth_m, frame.camera.pinhole)
            yield GroundTruthView(frame=frame, reference=reference, lidar=None)


def _find_synchronous_frame(frames: list[Frame], time_ns: int) -> Frame | None:
    """Return the frame nearest to `time_ns`, if it is within `_MAX_TIME_OFFSET_NS`."""
    nearest = min(frames, key=lambda frame: abs(frame.time_ns - time_ns), default=None)
    return nearest if nearest and abs(nearest.time_ns - time_ns) < _MAX_TIME_OFFSET_NS else None
