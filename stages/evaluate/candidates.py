"""The candidate depths (raw LiDAR, per-frame model, mesh, splat) at any wide frame, and the laser frames to score."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import cv2
import numpy as np

from splatlabel.common.array_types import Float32Array, UInt8Array
from splatlabel.common.geometry.camera import Camera
from splatlabel.common.geometry.mesh import Mesh
from splatlabel.common.geometry.raycast import Raycaster
from splatlabel.common.geometry.reprojection import reproject_depth
from splatlabel.common.geometry.trajectory import SAME_FRAME_TOLERANCE_NS, Trajectory, find_nearest_timestamps
from splatlabel.common.image.resize import resize_nearest
from splatlabel.common.labels.frame_labeller import FrameLabeller
from splatlabel.common.metrics.accumulator import DepthCandidate
from splatlabel.common.metrics.reference import DepthReference
from splatlabel.common.pipeline import artifacts
from splatlabel.common.pipeline.job import Job
from splatlabel.common.progress import log
from splatlabel.common.rrd.scan_reader import ScanReader
from splatlabel.common.scan.frames import Frame
from splatlabel.common.scan.lidar import Lidar
from splatlabel.common.scan.views import Views
from splatlabel.common.splat.gaussians import Splat
from splatlabel.common.splat.label_renderer import LabelRenderer, RenderedLabels

_MAX_REPROJECTION_GAP_NS = 250_000_000
_MAX_INTERPOLATION_GAP_NS = 55_000_000  # handheld motion is linear to 1 or 2 mm over twice this interval
_LIDAR_HALF_PERIOD_NS = 9_000_000  # at 60 Hz; a laser with its own timestamps falls between two LiDAR frames


@dataclass(frozen=True, eq=False)
class LaserFrame:
    """A laser frame with its simultaneous wide frame and LiDAR frame. Images are decoded on demand."""

    frame: Frame
    scan: ScanReader
    laser_row: int
    lidar_row: int
    is_recorded: bool
    """False if `frame` was interpolated between two video frames."""

    def read_lidar(self) -> Lidar:
        return self.scan.lidar[self.lidar_row]

    def read_depth_m(self) -> Float32Array:
        """Return the laser depth, resampled to the camera of `frame`."""
        return self.scan.laser.resample_to_camera(self.laser_row, self.frame.camera)

    def build_reference(self) -> DepthReference:
        return DepthReference.from_laser(self.read_depth_m(), self.frame.camera.pinhole)


def iter_laser_frames(scan: ScanReader, views: Views) -> Iterator[LaserFrame]:
    """Yield the laser frames that have a pose, a LiDAR frame, and a camera compatible with the wide one."""
    timeline = _WideTimeline(views.frames)
    incompatible_count = 0
    for laser_row, time_ns in enumerate(scan.laser.times_ns.tolist()):
        recorded_frame = timeline.find_recorded_frame(time_ns)
        frame = recorded_frame or timeline.interpolate_frame(time_ns)
        tolerance_ns = SAME_FRAME_TOLERANCE_NS if recorded_frame else _LIDAR_HALF_PERIOD_NS
        lidar_row = int(find_nearest_timestamps(scan.lidar.times_ns, np.array([time_ns]), tolerance_ns)[0])
        if frame is None or lidar_row < 0:
            continue
        if scan.laser.is_compatible(laser_row, frame.camera):
            yield LaserFrame(frame, scan, laser_row, lidar_row, is_recorded=recorded_frame is not None)
        else:
            incompatible_count += 1
    if incompatible_count:
        log.info(
            "  %d laser frames are not scored: their camera is missing, or is not the wide one", incompatible_count
        )


class _WideTimeline:
    """The wide frames, indexed by time."""

    def __init__(self, frames: Iterable[Frame]) -> None:
        self._frames = [frame for frame in frames if frame.stream == "wide"]
        self._times_ns = np.array([frame.time_ns for frame in self._frames])
        poses = np.array([frame.camera.world_from_camera for frame in self._frames])
        self._trajectory = Trajectory(self._times_ns, poses)

    def find_recorded_frame(self, time_ns: int) -> Frame | None:
        index = int(find_nearest_timestamps(self._times_ns, np.array([time_ns]), SAME_FRAME_TOLERANCE_NS)[0])
        return self._frames[index] if index >= 0 else None

    def interpolate_frame(self, time_ns: int) -> Frame | None:
        """Return a virtual frame at `time_ns`, or None unless there are recorded frames close by on both sides."""
        offsets_ns = self._times_ns[abs(self._times_ns - time_ns) <= _MAX_INTERPOLATION_GAP_NS] - time_ns
        if not ((offsets_ns < 0).any() and (offsets_ns > 0).any()):
            return None
        _, (has_pose,) = self._trajectory.interpolate_poses(np.array([time_ns]))
        if not has_pose:
            return None
        return Frame(stream="wide", time_ns=time_ns, camera=self.interpolate_camera(time_ns), chosen=False)

    def interpolate_camera(self, time_ns: int) -> Camera:
        """Return the interpolated pose at `time_ns`, with the intrinsics of the nearest frame."""
        nearest_frame = self._frames[abs(self._times_ns - time_ns).argmin()]
        (pose,), _ = self._trajectory.interpolate_poses(np.array([time_ns]))
        return Camera(nearest_frame.camera.pinhole, pose)


class CandidateRenderer:
    """Renders the candidates at the frames of `select`. The mesh and the splat use the refined poses of `fuse`."""

    def __init__(self, job: Job[Any]) -> None:
        self.labeller = FrameLabeller(job)
        self.views = self.labeller.raw_views
        self._raycaster = Raycaster(Mesh.load(job.fetch_input("fuse", artifacts.MESH)))
        self._label_renderer = LabelRenderer(*Splat.load(job.fetch_input("fit", artifacts.SPLAT_TENSORS), "cpu"))
        refined_frames = self.labeller.views.frames
        self._refined_cameras = {(frame.stream, frame.time_ns): frame.camera for frame in refined_frames}
        self._refined_timeline = _WideTimeline(refined_frames)

    def get_refined_camera(self, frame: Frame) -> Camera:
        camera = self._refined_cameras.get((frame.stream, frame.time_ns))
        return camera or self._refined_timeline.interpolate_camera(frame.time_ns)

    def get_refined_frame(self, frame: Frame) -> Frame:
        return replace(frame, camera=self.get_refined_camera(frame))

    def render_labels(self, frame: Frame) -> RenderedLabels:
        """Return the splat's labels, not yet combined with the LiDAR or the image of `frame`."""
        return self._label_renderer(self.get_refined_camera(frame))

    def raycast_mesh_depth_m(self, frame: Frame, size: tuple[int, int]) -> Float32Array:
        refined = self.get_refined_frame(frame)
        depth_m = self._raycaster.render_depth(refined.camera.scale_to_size(*size))
        return self.labeller.views.warp_depth_to_photograph(refined, depth_m)

    def build_wide_candidates(
        self, frame: Frame, lidar: Lidar, rgb: UInt8Array | None, splat: RenderedLabels | None = None
    ) -> dict[str, DepthCandidate]:
        """Return all candidates at `frame` by name. Thread-safe only if `splat`, from `render_labels`, is given."""
        size = frame.camera.pinhole.size
        per_frame_depth_m = self.read_per_frame_depth_m(frame)
        splat = splat or self.render_labels(frame)
        refined = self.get_refined_frame(frame)
        labels = self.labeller.label_raw_images(refined, splat, lidar, per_frame_depth_m, rgb).labels
        lidar_depth_m = np.asarray(cv2.resize(lidar.depth_m, size, interpolation=cv2.INTER_LINEAR), np.float32)
        return {
            "raw_lidar": DepthCandidate(
                lidar_depth_m, confident_mask=resize_nearest(lidar.high_confidence_depth_m > 0, size)
            ),
            "per_frame": DepthCandidate(per_frame_depth_m),
            "mesh": DepthCandidate(self.raycast_mesh_depth_m(frame, size)),
            "splat": DepthCandidate(labels.depth_m, labels.normals, labels.confidence),
        }

    def read_per_frame_depth_m(self, frame: Frame) -> Float32Array:
        """Return the depth of the selected view nearest in time, reprojected into `frame`, or zeros if none is near."""
        source = min(self.views.get_chosen_frames("wide"), key=lambda chosen: abs(chosen.time_ns - frame.time_ns))
        depth_m = self.labeller.read_raw_depth_m(source)
        depth_m *= abs(source.time_ns - frame.time_ns) <= _MAX_REPROJECTION_GAP_NS
        return depth_m if source.time_ns == frame.time_ns else reproject_depth(depth_m, source.camera, frame.camera)
