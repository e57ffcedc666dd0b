"""Joint bundle adjustment of the poses and the calibration, on colour features, depth and the tracker's odometry."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import chain

import numpy as np

from splatlabel.common.array_types import BoolArray, Float64Array, Int64Array
from splatlabel.stages.fuse.alignment.calibration_prior import CalibrationPrior
from splatlabel.stages.fuse.alignment.colour_check import ColourEvidence, compute_match_fraction
from splatlabel.stages.fuse.alignment.edge_alignment import EdgeFactor
from splatlabel.stages.fuse.alignment.factors import (
    ColourFactor,
    DepthFactor,
    PairFactor,
    create_colour_noise_model,
    create_depth_noise_model,
    linearise_odometry,
)
from splatlabel.stages.fuse.alignment.feature_matching import FeatureMatcher
from splatlabel.stages.fuse.alignment.pair_selection import COLOUR_CRITERIA, DEPTH_CRITERIA, PairSelector
from splatlabel.stages.fuse.alignment.parameters import (
    CALIBRATION_DOF,
    COLOUR,
    DEPTH,
    Estimate,
)
from splatlabel.stages.fuse.alignment.scale_check import ScaleComparison, compare_scales, has_enough_translation
from splatlabel.stages.fuse.alignment.solver import NormalEquations
from splatlabel.stages.fuse.alignment.trajectory_correction import interpolate_corrections
from splatlabel.stages.fuse.alignment.view_graph import ViewGraph

# Graduated non-convexity: the `gate_factor` of each iteration.
_LOCAL_SCHEDULE = (1, 1, 0.5, 0.25, 0.1, 0)
_LOOP_SCHEDULE = (1, 1, 0.5, 0.25, 0.1)
_GLOBAL_SCHEDULE = (0.2, 0.05, 0)
_FINAL_SCHEDULE = (0, 0)
_HELD_OUT_SCHEDULE = (1, 0.3, 0, 0)
_MIN_SIGNIFICANCE = 3.0  # standard deviations
_MAX_USUAL_FOCAL_DISAGREEMENT = 0.02
_LOOP_AGREEMENT_SIGMAS = 2.0


class BundleAdjustment:
    """The optimisation of a scan's training knots. Without a `matcher` it uses no colour."""

    def __init__(self, graph: ViewGraph, matcher: FeatureMatcher | None, known_depth_scale: float | None) -> None:
        self._graph = graph
        self._matcher = matcher
        # Gross errors are allowed until the data have shown whether there are any.
        self._prior = CalibrationPrior(
            known_depth_scale=known_depth_scale,
            allows_gross_scale=has_enough_translation(graph),
            allows_gross_registration=bool(matcher),
        )
        self._depth_noise = create_depth_noise_model()
        self._colour_noise = create_colour_noise_model()
        self._covariance = np.zeros((CALIBRATION_DOF, CALIBRATION_DOF))
        self.estimate = Estimate(poses=graph.tracked_poses, calibration_vector=self._prior.compute_mean())
        self._local_factors = self._create_local_factors(graph.is_training)
        self._loop_factors: list[PairFactor] = []
        self._edge_factors: list[PairFactor] = []

    @property
    def depth_pairs(self) -> Int64Array:
        factors = self._local_factors + self._loop_factors
        return np.concatenate([factor.pairs for factor in factors if isinstance(factor, DepthFactor)])

    @property
    def loop_closure_count(self) -> int:
        threshold = _LOOP_AGREEMENT_SIGMAS * self._depth_noise.sigma
        return sum(int((factor.median_residuals < threshold).sum()) for factor in self._loop_factors[:1])

    def optimise_locally(self) -> None:
        """Fit the pairs that are near in time, where drift is small."""
        self._optimise(self._local_factors, _LOCAL_SCHEDULE, is_calibration_free=True)

    def register_colour_to_depth(self) -> ColourEvidence | None:
        """Add the depth edges to the cost, starting from the registration that aligns them better."""
        colour_factor = self._local_factors[-1]
        if not isinstance(colour_factor, ColourFactor):
            return None
        edge_factor = EdgeFactor(self._graph)
        match_fraction = compute_match_fraction(colour_factor, self.estimate)
        vector = self.estimate.calibration_vector.copy()
        focal_ratio = float((1 + vector[COLOUR.start]) / (1 + vector[DEPTH.start]))
        vector[DEPTH] = vector[COLOUR]
        registered = replace(self.estimate, calibration_vector=vector)
        score, registered_score = (edge_factor.compute_alignment_score(each) for each in (self.estimate, registered))
        if score and registered_score and registered_score >= score:
            self.estimate, score, focal_ratio = registered, registered_score, 1.0
        focal_sigma = self._compute_difference_sigma(COLOUR.start, DEPTH.start)
        if abs(focal_ratio - 1) < _MIN_SIGNIFICANCE * focal_sigma:
            focal_ratio = 1.0
        self._prior = replace(
            self._prior, allows_gross_registration=abs(focal_ratio - 1) > _MAX_USUAL_FOCAL_DISAGREEMENT
        )
        self._edge_factors = [edge_factor]
        return ColourEvidence(match_fraction=match_fraction, edge_alignment=score, focal_ratio=focal_ratio)

    def optimise_globally(self) -> None:
        """Close loops on depth, whose basin of convergence is wide, then match their colour and fit everything."""
        pairs = PairSelector(self._graph, self.estimate.poses, DEPTH_CRITERIA).select_loop_pairs()
        if len(pairs):
            self._loop_factors = [DepthFactor(self._graph, pairs, self._depth_noise)]
            self._optimise(self._loop_factors, _LOOP_SCHEDULE, is_calibration_free=False)
            if self._matcher:
                pairs = PairSelector(self._graph, self.estimate.poses, COLOUR_CRITERIA).select_loop_pairs()
                matches = self._matcher.match_knots(self.estimate, pairs)
                self._loop_factors.append(ColourFactor(self._graph, matches, self._colour_noise))
        self._optimise(self._loop_factors, _GLOBAL_SCHEDULE, is_calibration_free=True)

    def select_calibration(self) -> ScaleComparison | None:
        """Compare the scales, then fit again with only the errors that are significant."""
        scale = compare_scales(self._graph, self.estimate, self._covariance, self._prior.known_depth_scale)
        self._prior = replace(self._prior, allows_gross_scale=bool(scale and scale.is_mismatch))
        self._optimise(self._loop_factors, [0], is_calibration_free=True)
        self._prior = self._prior.select_sources(self.estimate.calibration_vector, self._covariance)
        self._optimise(self._loop_factors, _FINAL_SCHEDULE, is_calibration_free=True)
        return scale

    def localise_held_out_knots(self) -> Float64Array:
        """Return the poses of all knots, after fitting the held-out ones with every other parameter fixed."""
        graph = self._graph
        poses = interpolate_corrections(graph, self.estimate.poses, graph.is_training, graph.knots)
        self.estimate = estimate = replace(self.estimate, poses=poses)
        if graph.is_training.all():
            return poses
        factors = self._create_local_factors(~graph.is_training)
        for gate_factor in _HELD_OUT_SCHEDULE:
            for factor in factors:
                factor.gate_factor = gate_factor
            estimate = self._linearise(estimate, factors, np.ones_like(graph.is_training)).solve_poses(
                ~graph.is_training
            )
        return estimate.poses

    def _create_local_factors(self, query_mask: BoolArray) -> list[PairFactor]:
        pairs = PairSelector(self._graph, self.estimate.poses, DEPTH_CRITERIA).select_local_pairs(query_mask)
        factors: list[PairFactor] = [DepthFactor(self._graph, pairs, self._depth_noise)]
        if self._matcher:
            pairs = PairSelector(self._graph, self.estimate.poses, COLOUR_CRITERIA).select_local_pairs(query_mask)
            factors.append(
                ColourFactor(self._graph, self._matcher.match_knots(self.estimate, pairs), self._colour_noise)
            )
        return factors

    def _optimise(
        self, annealed: Sequence[PairFactor], schedule: Sequence[float], *, is_calibration_free: bool
    ) -> None:
        is_training = self._graph.is_training
        for gate_factor in schedule:
            for factor in annealed:
                factor.gate_factor = gate_factor
            factors = self._local_factors + (self._edge_factors if is_calibration_free else [])
            equations = self._linearise(self.estimate, factors + self._loop_factors, is_training)
            if is_calibration_free:
                self.estimate, self._covariance = equations.solve_jointly(is_training, self._prior)
                for factor in factors:
                    factor.update_noise_model()
            else:
                self.estimate = equations.solve_poses(is_training)

    def _linearise(self, estimate: Estimate, factors: Sequence[PairFactor], knot_mask: BoolArray) -> NormalEquations:
        odometry = linearise_odometry(self._graph, estimate, np.flatnonzero(knot_mask))
        blocks = chain([odometry], *(factor.linearise(estimate) for factor in factors))
        return NormalEquations(self._graph, estimate, blocks)

    def _compute_difference_sigma(self, first_index: int, second_index: int) -> float:
        indices = [first_index, second_index]
        signs = np.array([1, -1])
        return float(np.sqrt(signs @ self._covariance[np.ix_(indices, indices)] @ signs))
