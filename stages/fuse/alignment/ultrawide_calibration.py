"""The ultrawide camera's extrinsics (mount) and time offset (lag), from matches with the refined wide views."""

from dataclasses import dataclass, replace

import numpy as np

from splatlabel.common.array_types import Float64Array, Int64Array
from splatlabel.common.geometry.camera import Camera
from splatlabel.common.geometry.sensor_model import ROTATION, SensorModel, convert_to_transforms, pack_intrinsics
from splatlabel.common.pipeline.calibration import ImagingCalibration
from splatlabel.stages.fuse.alignment.factors import ColourFactor, create_colour_noise_model
from splatlabel.stages.fuse.alignment.feature_matching import FeatureMatcher
from splatlabel.stages.fuse.alignment.parameters import POSE_DOF, Estimate
from splatlabel.stages.fuse.alignment.residuals import QUERY_POSE
from splatlabel.stages.fuse.alignment.trajectory_correction import interpolate_corrections
from splatlabel.stages.fuse.alignment.view_graph import ViewGraph

_MAX_VIEW_COUNT = 80  # enough for seven parameters
_ANCHORS_PER_VIEW = 2
_MOUNT_SIGMA = 0.01  # radians, and fractions of the scan's median depth
_LAG_SIGMA_S = 0.02
_GATES = (0.05, 0.02, 0.008, 0.003, 0, 0)  # radians, by iteration


@dataclass(frozen=True, kw_only=True, eq=False)
class UltrawideCalibration:
    mount: Float64Array
    """(6,): a rotation vector and a translation, in the camera frame."""
    lag_s: float
    """Relative to the time of the tracked pose."""

    @property
    def mount_degrees(self) -> float:
        return float(np.degrees(np.linalg.norm(self.mount[ROTATION])))

    def correct_poses(self, poses: Float64Array, twists: Float64Array) -> Float64Array:
        return poses @ convert_to_transforms(self.mount + self.lag_s * twists)


class _UltrawideFactor(ColourFactor):
    """Its queries are ultrawide views, at `query_poses`."""

    query_poses: Float64Array
    query_intrinsics: np.typing.NDArray[np.float32]

    def get_query_cameras(self, estimate: Estimate, queries: Int64Array) -> tuple[Float64Array, SensorModel]:
        sensor = SensorModel(ImagingCalibration(), self.query_intrinsics[queries], np.zeros((len(queries), POSE_DOF)))
        return self.query_poses[queries], sensor

    def compute_gates(self, batch: slice) -> Float64Array:
        return np.ones(len(self.pairs[batch]))


def calibrate_ultrawide(graph: ViewGraph, matcher: FeatureMatcher | None, estimate: Estimate) -> UltrawideCalibration:
    """Without a `matcher` or ultrawide views, the result is the prior: no correction, and the wide camera's lag."""
    prior_mean = np.r_[np.zeros(POSE_DOF), estimate.calibration.colour.time_offset_s]
    frames = graph.views.get_training_frames("ultrawide")
    frames = frames[:: 1 + len(frames) // _MAX_VIEW_COUNT]
    if not (frames and matcher):
        return _convert_to_calibration(prior_mean)
    poses = interpolate_corrections(graph, estimate.poses, graph.is_training, frames)
    twists = graph.motion.compute_twists([frame.time_ns for frame in frames])
    anchors = np.flatnonzero(graph.is_anchor & graph.has_colour)
    pairs = [
        (anchor, index)
        for index, frame in enumerate(frames)
        for anchor in anchors[
            np.argsort(abs(graph.times_ns[anchors] - frame.time_ns), kind="stable")[:_ANCHORS_PER_VIEW]
        ]
    ]
    queries = {
        index: replace(frame, camera=Camera(frame.camera.pinhole, poses[index])) for index, frame in enumerate(frames)
    }
    factor = _UltrawideFactor(
        graph, matcher.match_frames(estimate, np.array(pairs), queries), create_colour_noise_model()
    )
    factor.query_intrinsics = pack_intrinsics([frame.camera.pinhole for frame in frames])

    # (N, 6, 7): each view's pose increment by the mount and the lag.
    basis = np.dstack([np.tile(np.eye(POSE_DOF), (len(frames), 1, 1)), twists])
    precision = np.diag(np.r_[np.repeat([1, graph.distance_m], 3) * _MOUNT_SIGMA, _LAG_SIGMA_S] ** -2)
    parameters = prior_mean.copy()
    for gate in _GATES:
        factor.gate_factor = gate
        factor.query_poses = _convert_to_calibration(parameters).correct_poses(poses, twists)
        hessian, gradient = precision.copy(), precision @ (parameters - prior_mean)
        for batch_pairs, blocks in factor.linearise(estimate):
            jacobians = basis[batch_pairs[:, 1]]
            hessian += (jacobians.swapaxes(1, 2) @ blocks[:, QUERY_POSE, QUERY_POSE] @ jacobians).sum(0)
            gradient += np.einsum("bij,bi->j", jacobians, blocks[:, QUERY_POSE, -1])
        parameters -= np.linalg.solve(hessian, gradient)
    return _convert_to_calibration(parameters)


def _convert_to_calibration(parameters: Float64Array) -> UltrawideCalibration:
    return UltrawideCalibration(mount=parameters[:POSE_DOF].copy(), lag_s=float(parameters[POSE_DOF]))
