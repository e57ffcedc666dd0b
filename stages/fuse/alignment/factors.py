"""The terms of the cost function. Each gives a block of the normal equations for every pair of views in it."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from scipy.spatial.transform import Rotation

from splatlabel.common.array_types import Float32Array, Float64Array, Int64Array
from splatlabel.common.concurrency import parallel_map
from splatlabel.common.geometry.sensor_model import ROTATION, TRANSLATION, SensorModel
from splatlabel.stages.fuse.alignment.feature_matching import FeatureMatches
from splatlabel.stages.fuse.alignment.parameters import POSE_DOF, TRACKER_SCALE, Estimate
from splatlabel.stages.fuse.alignment.residuals import (
    ANCHOR_POSE,
    PAIR_CALIBRATION,
    PAIR_DOF,
    QUERY_POSE,
    ColourObservations,
    Residuals,
    compute_colour_residuals,
    compute_depth_residuals,
)
from splatlabel.stages.fuse.alignment.view_graph import ViewGraph

_PAIRS_PER_BATCH = 64
_MIN_OBSERVATION_COUNT = 8
_MEDIAN_TO_SIGMA = 1.48
_ROBUST_SCALE_SIGMAS = 3.0
_ALIGNED_QUANTILE = 0.95  # not the median: drift along a floor misaligns only the walls
# The largest residual that drift or a wrong calibration can explain, as a fraction of the depth.
_GATE_PER_PATH_LENGTH = 0.1
_MAX_GATE = 0.2

# The tracker's error is a random walk over its path length, in radians and in fractions of the scan's median depth.
_DRIFT_SIGMA = 0.004
_DRIFT_AT_REST_PER_S = 0.02  # in units of path length
_ODOMETRY_ROBUST_SCALE = 8.0

type NormalBlocks = tuple[Int64Array, Float64Array]
"""(B, 2) pairs, and their (B, PAIR_DOF, PAIR_DOF + 1) blocks [JᵀWJ | JᵀWr]."""


@dataclass(kw_only=True)
class NoiseModel:
    sigma: float
    """Standard deviation of one residual. It is re-estimated from the data at each iteration."""
    min_sigma: float
    max_sigma: float
    independent_fraction: float
    """The information in one residual. Errors are correlated across an image, and a view is in several pairs."""


def create_depth_noise_model() -> NoiseModel:
    return NoiseModel(sigma=0.005, min_sigma=0.001, max_sigma=0.01, independent_fraction=0.04)


def create_colour_noise_model() -> NoiseModel:
    return NoiseModel(sigma=0.001, min_sigma=0.0002, max_sigma=0.002, independent_fraction=0.2)


class PairFactor(ABC):
    """Residuals between pairs of views, under a Geman-McClure loss with graduated non-convexity."""

    def __init__(self, graph: ViewGraph, pairs: Int64Array, noise: NoiseModel) -> None:
        self.graph = graph
        self.pairs = pairs
        self.noise = noise
        self.gate_factor = 0.0
        """From 1, where the loss admits all drift that the path length allows, to 0, where it admits only noise."""
        self.median_residuals: Float64Array = np.full(len(pairs), np.inf)
        """Of each pair, at the last linearisation. Infinite if the pair has too few observations."""

    @abstractmethod
    def compute_residuals(self, estimate: Estimate, batch: slice) -> Residuals: ...

    def compute_magnitudes(self, estimate: Estimate) -> Iterator[Float32Array]:
        """Yield the `Residuals.magnitudes` of each batch of pairs."""
        return parallel_map(lambda batch: self.compute_residuals(estimate, batch).magnitudes, self._get_batches())

    def linearise(self, estimate: Estimate) -> Iterator[NormalBlocks]:
        return parallel_map(lambda batch: self._linearise_batch(estimate, batch), self._get_batches())

    def update_noise_model(self) -> None:
        if len(medians := self.median_residuals[np.isfinite(self.median_residuals)]):
            sigma = _MEDIAN_TO_SIGMA * np.median(medians)
            self.noise.sigma = float(np.clip(sigma, self.noise.min_sigma, self.noise.max_sigma))

    def compute_gates(self, batch: slice) -> Float64Array:
        path_lengths = abs(np.diff(self.graph.path_lengths[self.pairs[batch]]))[:, 0]
        return np.minimum(_GATE_PER_PATH_LENGTH * path_lengths, _MAX_GATE)

    def _get_batches(self) -> list[slice]:
        return [slice(start, start + _PAIRS_PER_BATCH) for start in range(0, len(self.pairs), _PAIRS_PER_BATCH)]

    def _linearise_batch(self, estimate: Estimate, batch: slice) -> NormalBlocks:
        residuals = self.compute_residuals(estimate, batch)
        magnitudes = residuals.magnitudes
        counts = residuals.is_valid.sum(1)
        ranks = (counts * np.array([[0.5], [_ALIGNED_QUANTILE]])).astype(np.int64)
        medians, upper_quantiles = np.sort(magnitudes)[np.arange(len(counts)), ranks]
        self.median_residuals[batch] = medians = np.where(counts >= _MIN_OBSERVATION_COUNT, medians, np.inf)
        # A pair that is already aligned keeps a narrow loss, so that its outliers have no effect.
        min_scale = _ROBUST_SCALE_SIGMAS * self.noise.sigma
        scales = np.maximum(np.minimum(upper_quantiles, self.gate_factor * self.compute_gates(batch)), min_scale)
        pair_weights = np.isfinite(medians) * self.noise.independent_fraction / self.noise.sigma**2 * min_scale / scales
        sqrt_weights = np.sqrt(pair_weights)[:, None] / (1 + np.square(magnitudes / scales[:, None]))
        augmented = np.concatenate([residuals.jacobians, residuals.values[:, None]], 1) * sqrt_weights[:, None, None]
        return self.pairs[batch], _multiply_rows(augmented.reshape(len(counts), PAIR_DOF + 1, -1))


def _multiply_rows(augmented: Float64Array) -> Float64Array:
    """Return [JᵀJ | Jᵀr] from the (B, PAIR_DOF + 1, N) transposes of [J | r]."""
    return np.asarray((augmented @ augmented.swapaxes(1, 2))[:, :-1])


class DepthFactor(PairFactor):
    def compute_residuals(self, estimate: Estimate, batch: slice) -> Residuals:
        return compute_depth_residuals(self.graph, estimate, self.pairs[batch])


class ColourFactor(PairFactor):
    def __init__(self, graph: ViewGraph, matches: FeatureMatches, noise: NoiseModel) -> None:
        super().__init__(graph, matches.pairs, noise)
        self.matches = matches

    def compute_residuals(self, estimate: Estimate, batch: slice) -> Residuals:
        anchors, queries = self.pairs[batch].T
        query_poses, query_sensor = self.get_query_cameras(estimate, queries)
        observations = ColourObservations(
            anchors=anchors,
            anchor_coordinates=self.matches.anchor_coordinates[batch],
            query_coordinates=self.matches.query_coordinates[batch],
            is_valid=self.matches.is_tracked[batch],
            query_poses=query_poses,
            query_sensor=query_sensor,
        )
        return compute_colour_residuals(self.graph, estimate, observations, self.noise.sigma)

    def get_query_cameras(self, estimate: Estimate, queries: Int64Array) -> tuple[Float64Array, SensorModel]:
        sensor = SensorModel(estimate.calibration.colour, self.graph.intrinsics[queries], self.graph.twists[queries])
        return estimate.poses[queries], sensor


def compute_odometry_sigmas(graph: ViewGraph, knots: Int64Array) -> Float64Array:
    """Return the (N - 1, 6) standard deviations of the tracker's steps between `knots`, in radians and metres."""
    path_lengths = np.diff(graph.path_lengths[knots]) + _DRIFT_AT_REST_PER_S * np.diff(graph.times_ns[knots]) * 1e-9
    return np.asarray(_DRIFT_SIGMA * np.sqrt(path_lengths)[:, None] * np.repeat([1, graph.distance_m], 3))


def linearise_odometry(graph: ViewGraph, estimate: Estimate, knots: Int64Array) -> NormalBlocks:
    """Return the blocks that keep the motion between consecutive `knots` near the tracker's, under a Cauchy loss."""
    first, second = knots[:-1], knots[1:]
    steps = np.linalg.inv(estimate.poses[first]) @ estimate.poses[second]
    tracked_steps = np.linalg.inv(graph.tracked_poses[first]) @ graph.tracked_poses[second]
    rotations, translations_m = steps[:, :3, :3], steps[:, :3, 3]
    augmented = np.zeros((len(steps), POSE_DOF, PAIR_DOF + 1))
    by_first, by_second, values = augmented[..., ANCHOR_POSE], augmented[..., QUERY_POSE], augmented[..., -1]
    values[:, ROTATION] = Rotation.from_matrix(tracked_steps[:, :3, :3].swapaxes(1, 2) @ rotations).as_rotvec()
    values[:, TRANSLATION] = translations_m - estimate.trajectory_scale * tracked_steps[:, :3, 3]
    by_first[:, ROTATION, ROTATION] = -rotations.swapaxes(1, 2)
    by_first[:, TRANSLATION, ROTATION] = np.cross(np.eye(3), translations_m[:, None])
    by_first[:, TRANSLATION, TRANSLATION] = -np.eye(3)
    by_second[:, ROTATION, ROTATION] = np.eye(3)
    by_second[:, TRANSLATION, TRANSLATION] = rotations
    # With the tracked step in this derivative, shrinking the whole scene would lower the cost.
    augmented[:, TRANSLATION, PAIR_CALIBRATION.start + TRACKER_SCALE] = -translations_m / estimate.trajectory_scale

    augmented /= compute_odometry_sigmas(graph, knots)[..., None]
    augmented /= np.sqrt(1 + np.square(values / _ODOMETRY_ROBUST_SCALE).sum(1))[:, None, None]
    return np.c_[first, second], _multiply_rows(augmented.swapaxes(1, 2))
