"""One Gauss-Newton step on the poses and the calibration."""

from collections.abc import Iterable
from dataclasses import replace

import numpy as np
from scipy import sparse
from scipy.sparse.linalg import splu

from splatlabel.common.array_types import BoolArray, Float64Array
from splatlabel.common.geometry.sensor_model import ROTATION, convert_to_transforms
from splatlabel.stages.fuse.alignment.calibration_prior import CalibrationPrior
from splatlabel.stages.fuse.alignment.factors import NormalBlocks
from splatlabel.stages.fuse.alignment.parameters import CALIBRATION_DOF, POSE_DOF, Estimate
from splatlabel.stages.fuse.alignment.residuals import PAIR_CALIBRATION, PAIR_POSES
from splatlabel.stages.fuse.alignment.view_graph import ViewGraph

# Gravity bounds the tracker's tilt, whereas its heading and position drift freely.
_TILT_SIGMA = 0.05  # radians, for one knot
_GAUGE_DAMPING = 1e-2
_CALIBRATION_BOUNDS = (-0.6, 1.5)  # keeps focal lengths and scales positive, whatever the images contain


class NormalEquations:
    """A sparse system in the poses, bordered by the dense columns of the calibration."""

    def __init__(self, graph: ViewGraph, estimate: Estimate, blocks: Iterable[NormalBlocks]) -> None:
        size = POSE_DOF * len(graph.knots)
        self._estimate = estimate
        self._border = np.zeros((size, CALIBRATION_DOF + 1))  # the last column is the gradient
        self._corner = np.zeros((CALIBRATION_DOF, CALIBRATION_DOF + 1))
        offsets, pose_blocks = [], []
        for pairs, block in blocks:
            offsets.append((POSE_DOF * pairs[..., None] + np.arange(POSE_DOF)).reshape(-1, 2 * POSE_DOF))
            pose_blocks.append(block[:, PAIR_POSES, PAIR_POSES].copy())
            np.add.at(self._border, offsets[-1], block[:, PAIR_POSES, PAIR_CALIBRATION.start :])
            self._corner += block[:, PAIR_CALIBRATION, PAIR_CALIBRATION.start :].sum(0)
        indices = np.concatenate(offsets).astype(np.int32)
        rows, columns = indices.repeat(2 * POSE_DOF, 1).ravel(), np.tile(indices, 2 * POSE_DOF).ravel()
        self._hessian = sparse.csr_matrix((np.concatenate(pose_blocks).ravel(), (rows, columns)), (size, size))
        self._add_gravity_prior(graph)

    def _add_gravity_prior(self, graph: ViewGraph) -> None:
        knot_count = len(graph.knots)
        up, tracked_up = (
            graph.views.world_up @ poses[:, :3, :3] for poses in (self._estimate.poses, graph.tracked_poses)
        )
        blocks = np.tile(_GAUGE_DAMPING * np.eye(POSE_DOF), (knot_count, 1, 1))
        blocks[:, ROTATION, ROTATION] += (np.eye(3) - up[:, :, None] * up[:, None]) / _TILT_SIGMA**2
        self._hessian += sparse.bsr_matrix((blocks, np.arange(knot_count), np.arange(knot_count + 1)))
        self._border.reshape(knot_count, POSE_DOF, -1)[:, ROTATION, -1] += np.cross(up, tracked_up) / _TILT_SIGMA**2

    def solve_poses(self, free_mask: BoolArray) -> Estimate:
        """Return the estimate after a step on the poses of the knots in `free_mask` alone."""
        return replace(self._estimate, poses=self._apply_step(-self._solve_pose_block(free_mask, self._border[:, -1:])))

    def solve_jointly(self, free_mask: BoolArray, prior: CalibrationPrior) -> tuple[Estimate, Float64Array]:
        """Return the estimate after a step on those poses and the calibration, and the calibration's covariance."""
        solved_border = self._solve_pose_block(free_mask, self._border)
        schur_complement = self._corner - self._border[:, :-1].T @ solved_border
        hessian, gradient = schur_complement[:, :-1], schur_complement[:, -1]
        # This form of the posterior allows a prior variance of 0, which fixes a parameter exactly.
        basis, mean = prior.compute_parametrisation(), prior.compute_mean()
        covariance = basis @ np.linalg.solve(basis.T @ hessian @ basis + np.eye(CALIBRATION_DOF), basis.T)
        vector = mean - covariance @ (gradient + hessian @ (mean - self._estimate.calibration_vector))
        vector = vector.clip(*_CALIBRATION_BOUNDS)
        pose_step = -solved_border @ np.r_[vector - self._estimate.calibration_vector, 1]
        return Estimate(poses=self._apply_step(pose_step), calibration_vector=vector), covariance

    def _solve_pose_block(self, free_mask: BoolArray, right_hand_sides: Float64Array) -> Float64Array:
        is_free = free_mask.repeat(POSE_DOF)
        # A symmetric ordering without pivoting avoids the fill-in that loop closures would cause.
        factorisation = splu(
            self._hessian.tocsr()[is_free][:, is_free].tocsc(),
            permc_spec="MMD_AT_PLUS_A",
            diag_pivot_thresh=0,
            options={"SymmetricMode": True},
        )
        solution = np.zeros_like(right_hand_sides)
        solution[is_free] = factorisation.solve(right_hand_sides[is_free])
        return solution

    def _apply_step(self, pose_step: Float64Array) -> Float64Array:
        return self._estimate.poses @ convert_to_transforms(pose_step.reshape(-1, POSE_DOF))
