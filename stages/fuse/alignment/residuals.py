"""The depth and colour residuals between pairs of views, with their Jacobians.

Both are distances along a direction between two estimates of one point, as fractions of its depth. The Jacobians of
both views are evaluated at the same point. Otherwise they would correlate with the noise, and least squares would
shrink the scene along every direction that the data do not constrain, such as its scale.
"""

from dataclasses import dataclass

import numpy as np

from splatlabel.common.array_types import BoolArray, Float32Array, Float64Array, Int64Array
from splatlabel.common.geometry.sensor_model import SensorModel
from splatlabel.common.scan.depth_correction import (
    compute_correction_basis,
    compute_depth_gains,
    compute_incidence_cosines,
    compute_plane_normals,
)
from splatlabel.stages.fuse.alignment.parameters import (
    CALIBRATION_DOF,
    COLOUR,
    DEPTH,
    DEPTH_CORRECTION,
    POSE_DOF,
    Estimate,
)
from splatlabel.stages.fuse.alignment.view_graph import ViewGraph, evaluate_planes

ANCHOR_POSE = slice(0, POSE_DOF)
QUERY_POSE = slice(POSE_DOF, 2 * POSE_DOF)
PAIR_POSES = slice(0, 2 * POSE_DOF)
PAIR_CALIBRATION = slice(PAIR_POSES.stop, PAIR_POSES.stop + CALIBRATION_DOF)
PAIR_DOF = PAIR_CALIBRATION.stop

_MIN_NORMAL_COSINE = 0.85
_MIN_INCIDENCE_COSINE = 0.15
_MIN_NORMAL_VARIANCE = 0.001  # of a pattern that is fixed in the image, which two similar views share
_MIN_GAIN = np.float32(0.1)
_MIN_CORNER_DEPTH_RATIO = 0.3  # of its depth in the query to its depth in the anchor
_CORNER_DEPTH_SIGMA = 0.01  # a fraction of the depth


@dataclass(frozen=True, kw_only=True, eq=False)
class Residuals:
    """B pairs of views, with N observations of D dimensions each."""

    values: Float32Array
    """(B, D, N)."""
    is_valid: BoolArray
    """(B, N)."""
    jacobians: Float32Array
    """(B, PAIR_DOF, D, N)."""

    @property
    def magnitudes(self) -> Float32Array:
        """(B, N) root mean square over the dimensions; infinite where invalid."""
        return np.where(self.is_valid, np.sqrt(np.square(self.values).mean(1)), np.float32("inf"))


@dataclass(frozen=True, kw_only=True, eq=False)
class _Surface:
    """Depth measurements at (B, 2, N) image coordinates."""

    depth_m: Float32Array
    gains: Float32Array
    basis: Float32Array
    normals: Float32Array
    cosines: Float32Array
    is_valid: BoolArray


def _measure_surface(
    estimate: Estimate, intrinsics: Float32Array, coefficients: Float32Array, coordinates: Float32Array
) -> _Surface:
    raw_depth_m, is_valid = evaluate_planes(coefficients, coordinates)
    normals = compute_plane_normals(coefficients, intrinsics)
    cosines = compute_incidence_cosines(normals, coordinates, intrinsics)
    basis = compute_correction_basis(coordinates, raw_depth_m, cosines)
    gains = np.maximum(compute_depth_gains(estimate.calibration.depth_correction, basis), _MIN_GAIN)
    return _Surface(
        depth_m=raw_depth_m * gains, gains=gains, basis=basis, normals=normals, cosines=cosines, is_valid=is_valid
    )


def _split_transforms(target_poses: Float64Array, source_poses: Float64Array) -> tuple[Float32Array, Float32Array]:
    """Return the (B, 3, 3) rotations and (B, 3, 1) translations from the source to the target rig frames."""
    transforms = (np.linalg.inv(target_poses) @ source_poses).astype(np.float32)
    return np.ascontiguousarray(transforms[:, :3, :3]), transforms[:, :3, 3:]


def compute_depth_residuals(graph: ViewGraph, estimate: Estimate, pairs: Int64Array) -> Residuals:
    """Return the point-to-plane distances of the queries' samples from the anchors, by projective data association."""
    anchors, queries = pairs.T
    anchor_sensor, query_sensor = (
        SensorModel(estimate.calibration.depth, graph.intrinsics[indices], graph.twists[indices]) for indices in pairs.T
    )
    query_coordinates = graph.samples.coordinates[queries]
    query = _measure_surface(
        estimate, graph.intrinsics[queries], graph.samples.coefficients[queries], query_coordinates
    )
    query_points_m = query_sensor.unproject(query_coordinates, query.depth_m)
    rotations, translations_m = _split_transforms(estimate.poses[anchors], estimate.poses[queries])
    anchor_points_m = rotations @ query_points_m + translations_m
    anchor_coordinates, z_m = anchor_sensor.project(anchor_points_m)
    anchor_coordinates = anchor_coordinates.clip(-0.5, 0.5)
    coefficients, is_planar = graph.look_up_planes(anchors, anchor_coordinates)
    anchor = _measure_surface(estimate, graph.intrinsics[anchors], coefficients, anchor_coordinates)

    rotated_normals = rotations @ query.normals
    is_valid = query.is_valid & anchor.is_valid & is_planar
    is_valid &= (rotated_normals * anchor.normals).sum(1) > _MIN_NORMAL_COSINE
    is_valid &= np.minimum(query.cosines, anchor.cosines) > _MIN_INCIDENCE_COSINE
    normals = _remove_degenerate_components(rotated_normals * is_valid[:, None], anchor.normals * is_valid[:, None])
    anchor_directions = normals * (2 / (z_m + query.depth_m))[:, None]
    query_directions = rotations.swapaxes(1, 2) @ anchor_directions
    anchor_offsets = (anchor_directions * anchor_points_m).sum(1)
    query_offsets = (query_directions * query_points_m).sum(1)

    anchor_by_pose, anchor_by_sensor = anchor_sensor.compute_jacobians(
        anchor_coordinates, anchor_points_m, anchor_directions
    )
    query_by_pose, query_by_sensor = query_sensor.compute_jacobians(query_coordinates, query_points_m, query_directions)
    anchor_cosines = compute_incidence_cosines(rotated_normals, anchor_coordinates, graph.intrinsics[anchors])
    anchor_basis = compute_correction_basis(anchor_coordinates, z_m / anchor.gains, anchor_cosines)
    jacobians = np.zeros((len(pairs), PAIR_DOF, z_m.shape[1]), np.float32)
    jacobians[:, ANCHOR_POSE] = -anchor_by_pose
    jacobians[:, QUERY_POSE] = query_by_pose
    by_calibration = jacobians[:, PAIR_CALIBRATION]
    by_calibration[:, DEPTH] = query_by_sensor - anchor_by_sensor
    by_calibration[:, DEPTH_CORRECTION] = query.basis * (query_offsets / query.gains)[:, None]
    by_calibration[:, DEPTH_CORRECTION] -= anchor_basis * (anchor_offsets / anchor.gains)[:, None]
    values = anchor_offsets * (1 - anchor.depth_m / z_m)
    return Residuals(values=values[:, None], is_valid=is_valid, jacobians=jacobians[:, :, None])


def _remove_degenerate_components(query_normals: Float32Array, anchor_normals: Float32Array) -> Float32Array:
    """Return the (B, 3, N) `query_normals` without the directions in which they vary no more than their noise.

    On a blank wall, noisy normals would appear to constrain the motion along it. Invalid normals are 0.
    """
    scatter = query_normals @ query_normals.swapaxes(1, 2)
    eigenvalues, eigenvectors = np.linalg.eigh(scatter)
    noise = np.square(query_normals - anchor_normals).sum((1, 2)) / 2 + _MIN_NORMAL_VARIANCE * eigenvalues.sum(1)
    gains = np.maximum(1 - noise[:, None] / np.maximum(eigenvalues, np.float32(1e-9)), 0)
    return np.asarray((eigenvectors * gains[:, None]) @ eigenvectors.swapaxes(1, 2) @ query_normals, np.float32)


@dataclass(frozen=True, kw_only=True, eq=False)
class ColourObservations:
    """The corners of B anchors, as B query cameras observe them."""

    anchors: Int64Array
    anchor_coordinates: Float32Array
    """(B, 2, N) image coordinates."""
    query_coordinates: Float32Array
    is_valid: BoolArray
    query_poses: Float64Array
    query_sensor: SensorModel


def compute_colour_residuals(
    graph: ViewGraph, estimate: Estimate, observations: ColourObservations, match_sigma: float
) -> Residuals:
    """Return the reprojection errors across and along the epipolar line, in radians.

    A corner's depth is marginalised: the error along that line is scaled to the standard deviation `match_sigma`.
    """
    anchors = observations.anchors
    anchor_sensor = SensorModel(estimate.calibration.colour, graph.intrinsics[anchors], graph.twists[anchors])
    anchor_points_m, surface = _lift_corners(graph, estimate, observations, anchor_sensor)
    rotations, translations_m = _split_transforms(observations.query_poses, estimate.poses[anchors])
    query_rays_m = rotations @ anchor_points_m
    query_points_m = query_rays_m + translations_m
    is_valid = (
        observations.is_valid & surface.is_valid & (query_points_m[:, 2] > _MIN_CORNER_DEPTH_RATIO * surface.depth_m)
    )
    z_m = np.where(is_valid, query_points_m[:, 2], np.float32(1))
    observed_points_m = observations.query_sensor.unproject(observations.query_coordinates, z_m)

    # How the projection moves per unit of relative depth error.
    projections = query_points_m[:, :2] / z_m[:, None]
    epipolar = (query_rays_m[:, :2] - projections * query_rays_m[:, 2:]) / z_m[:, None] + np.float32(1e-9)
    parallax = np.sqrt(np.square(epipolar).sum(1, keepdims=True)) + np.float32(1e-12)
    along = epipolar / parallax
    across = along[:, ::-1] * np.array([[-1], [1]], np.float32)
    along /= np.sqrt(1 + np.square(parallax * (_CORNER_DEPTH_SIGMA / match_sigma)))

    values = np.zeros(along.shape, np.float32)
    jacobians = np.zeros((len(anchors), PAIR_DOF, *along.shape[1:]), np.float32)
    for dimension, axis in enumerate((across, along)):
        query_directions = np.concatenate([axis, -(axis * projections).sum(1, keepdims=True)], 1)
        query_directions *= (is_valid / z_m)[:, None]
        anchor_directions = rotations.swapaxes(1, 2) @ query_directions
        anchor_by_pose, anchor_by_sensor = anchor_sensor.compute_jacobians(
            observations.anchor_coordinates, anchor_points_m, anchor_directions
        )
        query_by_pose, query_by_sensor = observations.query_sensor.compute_jacobians(
            observations.query_coordinates, query_points_m, query_directions
        )
        values[:, dimension] = (query_directions * (query_points_m - observed_points_m)).sum(1)
        jacobians[:, ANCHOR_POSE, dimension] = anchor_by_pose
        jacobians[:, QUERY_POSE, dimension] = -query_by_pose
        by_calibration = jacobians[:, PAIR_CALIBRATION, dimension]
        by_calibration[:, COLOUR] = anchor_by_sensor - query_by_sensor
        offsets = (anchor_directions * anchor_points_m).sum(1)
        by_calibration[:, DEPTH_CORRECTION] = surface.basis * (offsets / surface.gains)[:, None]
    return Residuals(values=values, is_valid=is_valid, jacobians=jacobians)


def _lift_corners(
    graph: ViewGraph, estimate: Estimate, observations: ColourObservations, colour_sensor: SensorModel
) -> tuple[Float32Array, _Surface]:
    """Return the corners' (B, 3, N) points in the anchors' rig frames, and the depth that they were given.

    Where a corner falls in the depth image depends on its depth, so this is a fixed-point iteration.
    """
    anchors, corners = observations.anchors, observations.anchor_coordinates
    intrinsics = graph.intrinsics[anchors]
    depth_sensor = SensorModel(estimate.calibration.depth, intrinsics, graph.twists[anchors])
    depth_m, _ = evaluate_planes(graph.look_up_planes(anchors, corners)[0], corners)
    coordinates, z_m = depth_sensor.project(colour_sensor.unproject(corners, depth_m))
    coordinates = coordinates.clip(-0.5, 0.5)
    surface = _measure_surface(estimate, intrinsics, graph.look_up_planes(anchors, coordinates)[0], coordinates)
    return colour_sensor.unproject(corners, depth_m + surface.depth_m - z_m), surface
