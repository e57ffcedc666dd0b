"""Constrain Gaussians that were initialised on a fitted plane to translate and rotate only within it."""

import torch
from torch import Tensor

from splatlabel.common.splat.gaussians import MEAN, QUATERNION, compute_gaussian_normals

# The columns of `PlaneConstraints.planes`: the world plane, and an orthogonal basis of the allowed quaternions.
PLANE_NORMAL_OFFSET = 0
PLANE_DISTANCE_OFFSET = 3
BASIS_A_OFFSET = 4
BASIS_B_OFFSET = 8
_COLUMN_BOUNDARIES = [PLANE_DISTANCE_OFFSET, BASIS_A_OFFSET, BASIS_B_OFFSET]


class PlaneConstraints:
    def __init__(self, initial_values: Tensor) -> None:
        """Take the planes from `initial_values`, the leading rows of the packed parameters."""
        w, x, y, z = initial_values[:, QUATERNION].T
        normals = compute_gaussian_normals(initial_values[:, QUATERNION])
        offsets_m = _compute_row_dot(normals, initial_values[:, MEAN])
        # Rotations about the normal span a 2D subspace: the quaternion q, and q times the unit quaternion k.
        self.planes = torch.column_stack([normals, offsets_m, initial_values[:, QUATERNION], -z, y, -x, w])

    def pad_planes(self, gaussian_count: int) -> Tensor:
        """Return `planes` with a row of zeros for each unconstrained Gaussian."""
        return torch.nn.functional.pad(self.planes, (0, 0, 0, gaussian_count - len(self.planes)))


def project_onto_planes(means: Tensor, quaternions: Tensor, planes: Tensor) -> tuple[Tensor, Tensor]:
    """Return `means` and `quaternions` projected onto their rows of `planes`. A row of zeros is no constraint."""
    normals, offsets_m, basis_a, basis_b = planes.tensor_split(_COLUMN_BOUNDARIES, 1)
    projected = basis_a * _compute_row_dot(basis_a, quaternions) + basis_b * _compute_row_dot(basis_b, quaternions)
    return (
        means - normals * (_compute_row_dot(normals, means) - offsets_m),
        torch.where(_compute_row_dot(normals, normals) > 0, projected, quaternions),
    )


def _compute_row_dot(first: Tensor, second: Tensor) -> Tensor:
    return (first * second).sum(1, keepdim=True)
