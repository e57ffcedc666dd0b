"""The comparison of the LiDAR's scale with the tracker's."""

from dataclasses import dataclass

import numpy as np

from splatlabel.common.array_types import Float64Array
from splatlabel.common.concurrency import sample_evenly
from splatlabel.common.geometry.sensor_model import TRANSLATION
from splatlabel.common.scan.depth_correction import (
    compute_correction_basis,
    compute_incidence_cosines,
    compute_plane_normals,
)
from splatlabel.stages.fuse.alignment.calibration_prior import DEPTH_CORRECTION_SIGMAS
from splatlabel.stages.fuse.alignment.factors import compute_odometry_sigmas
from splatlabel.stages.fuse.alignment.parameters import (
    CALIBRATION_DOF,
    DEPTH_CORRECTION,
    TRACKER_SCALE,
    Estimate,
)
from splatlabel.stages.fuse.alignment.view_graph import ViewGraph, evaluate_planes

_MAX_DISAGREEMENT = 0.05
_MIN_SIGNIFICANCE = 3.0  # standard deviations
_MAX_SIGMA = 0.05
_MIN_STEP_SIGMAS = 5.0  # root mean square. The noise of smaller steps would bias the ratio
_MAX_KNOT_COUNT = 200


@dataclass(frozen=True, kw_only=True)
class ScaleComparison:
    ratio: float
    """A length by the raw LiDAR, divided by the same length by the tracker, at the scan's typical range."""
    sigma: float
    is_mismatch: bool


def has_enough_translation(graph: ViewGraph) -> bool:
    """Return whether the tracker's steps exceed their noise enough to show a scale. On a tripod they do not."""
    knots = np.flatnonzero(graph.is_training)
    steps_m = np.diff(graph.tracked_poses[knots, :3, 3], axis=0)
    signal = np.square(steps_m / compute_odometry_sigmas(graph, knots)[:, TRANSLATION]).sum()
    return bool(signal > max(_MAX_SIGMA**-2, len(knots) * _MIN_STEP_SIGMAS**2))


def compare_scales(
    graph: ViewGraph, estimate: Estimate, covariance: Float64Array, known_depth_scale: float | None
) -> ScaleComparison | None:
    """Return None if the camera moved too little to show the scale. `covariance` is the calibration vector's."""
    knots = sample_evenly(np.flatnonzero(graph.is_training).tolist(), _MAX_KNOT_COUNT)
    coordinates, coefficients = graph.samples.coordinates[knots], graph.samples.coefficients[knots]
    depth_m, is_valid = evaluate_planes(coefficients, coordinates)
    if not (is_valid.any() and has_enough_translation(graph)):
        return None
    normals = compute_plane_normals(coefficients, graph.intrinsics[knots])
    cosines = compute_incidence_cosines(normals, coordinates, graph.intrinsics[knots])
    typical_basis = np.median(compute_correction_basis(coordinates, depth_m, cosines).swapaxes(1, 2)[is_valid], 0)
    gain = 1 + typical_basis @ estimate.calibration_vector[DEPTH_CORRECTION]
    ratio = float(estimate.trajectory_scale / gain)
    jacobian = np.zeros(CALIBRATION_DOF)
    jacobian[DEPTH_CORRECTION] = -ratio / gain * typical_basis
    jacobian[TRACKER_SCALE] = 1 / gain
    sigma = float(np.sqrt(jacobian @ covariance @ jacobian))
    if sigma > _MAX_SIGMA:
        return None
    # At close range, an ordinary offset is a large fraction of the depth.
    chance_sigma = np.hypot(sigma, DEPTH_CORRECTION_SIGMAS.offset_m / np.median(depth_m[is_valid]))
    disagreement = abs(ratio * (known_depth_scale or 1) - 1)
    is_mismatch = disagreement > max(_MAX_DISAGREEMENT + sigma, _MIN_SIGNIFICANCE * chance_sigma)
    return ScaleComparison(ratio=ratio, sigma=sigma, is_mismatch=bool(is_mismatch))
