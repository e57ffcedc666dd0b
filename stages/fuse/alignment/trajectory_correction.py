"""Transfer of the knots' refined poses to all frames."""

from collections.abc import Sequence

import numpy as np
from scipy.spatial.transform import Rotation

from splatlabel.common.array_types import BoolArray, Float64Array
from splatlabel.common.geometry.trajectory import make_se3_matrix
from splatlabel.common.scan.frames import Frame
from splatlabel.stages.fuse.alignment.view_graph import ViewGraph


def interpolate_corrections(
    graph: ViewGraph, knot_poses: Float64Array, knot_mask: BoolArray, frames: Sequence[Frame]
) -> Float64Array:
    """Return the (N, 4, 4) poses of the tracked `frames`, corrected like the nearest knots in `knot_mask`."""
    corrections = knot_poses[knot_mask] @ np.linalg.inv(graph.tracked_poses[knot_mask])
    times_ns = np.array([frame.time_ns for frame in frames])
    start_ns = graph.times_ns[0]
    positions = np.interp(times_ns - start_ns, graph.times_ns[knot_mask] - start_ns, np.arange(len(corrections)))
    tracked_poses = np.array([frame.camera.world_from_camera for frame in frames])
    before, after = (
        corrections[rounded.astype(int)] @ tracked_poses for rounded in (positions // 1, np.ceil(positions))
    )
    # The two poses are close, so projecting their linear blend onto the rotations is as good as slerp.
    blended = before + (positions % 1)[:, None, None] * (after - before)
    return make_se3_matrix(Rotation.from_matrix(blended[:, :3, :3]), blended[:, :3, 3])


def compute_gauge_transform(tracked_poses: Float64Array, refined_poses: Float64Array) -> Float64Array:
    """Return the rigid (4, 4) transform after which the mean correction of `refined_poses` is the identity."""
    rotation = Rotation.from_matrix(tracked_poses[:, :3, :3] @ refined_poses[:, :3, :3].swapaxes(1, 2)).mean()
    return make_se3_matrix(rotation, tracked_poses[:, :3, 3].mean(0) - rotation.apply(refined_poses[:, :3, 3].mean(0)))
