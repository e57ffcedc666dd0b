"""Real spherical harmonics up to degree 3, in plain arithmetic that runs on tensors and in Numba."""

from math import pi, sqrt
from typing import Any

BASIS_SIZE = 16
DC_BASIS = sqrt(1 / (4 * pi))
# The normalisation constants of degrees 1, 2 and 3.
_C1 = sqrt(3 / (4 * pi))
_C2A, _C2B = sqrt(15 / (4 * pi)), sqrt(5 / (16 * pi))
_C3A, _C3B, _C3C, _C3D = sqrt(35 / (32 * pi)), sqrt(105 / (4 * pi)), sqrt(21 / (32 * pi)), sqrt(7 / (16 * pi))


def evaluate_basis(x: Any, y: Any, z: Any) -> tuple[Any, ...]:
    """Return the 16 basis functions at the unit vector (x, y, z)."""
    xx, yy, zz = x * x, y * y, z * z
    return (
        DC_BASIS + 0 * x,
        -_C1 * y,
        _C1 * z,
        -_C1 * x,
        _C2A * x * y,
        -_C2A * y * z,
        _C2B * (3 * zz - 1),
        -_C2A * x * z,
        _C2A / 2 * (xx - yy),
        -_C3A * y * (3 * xx - yy),
        _C3B * x * y * z,
        -_C3C * y * (5 * zz - 1),
        _C3D * z * (5 * zz - 3),
        -_C3C * x * (5 * zz - 1),
        _C3B / 2 * z * (xx - yy),
        -_C3A * x * (xx - 3 * yy),
    )


def compute_basis_gradient(x: float, y: float, z: float, w: Any) -> tuple[float, float, float]:
    """Return the gradient of the dot product of `evaluate_basis(x, y, z)` and the weights `w`."""
    xx_minus_yy = x * x - y * y
    polar_term = 5 * z * z - 1
    xy = x * y
    return (
        -_C1 * w[3]
        + _C2A * (w[4] * y - w[7] * z + w[8] * x)
        - _C3A * (6 * w[9] * xy + 3 * w[15] * xx_minus_yy)
        + _C3B * z * (w[10] * y + w[14] * x)
        - _C3C * w[13] * polar_term,
        -_C1 * w[1]
        + _C2A * (w[4] * x - w[5] * z - w[8] * y)
        - _C3A * (3 * w[9] * xx_minus_yy - 6 * w[15] * xy)
        + _C3B * z * (w[10] * x - w[14] * y)
        - _C3C * w[11] * polar_term,
        _C1 * w[2]
        - _C2A * (w[5] * y + w[7] * x)
        + 6 * _C2B * w[6] * z
        + _C3B * (w[10] * xy + w[14] * xx_minus_yy / 2)
        - 10 * _C3C * z * (w[11] * y + w[13] * x)
        + 3 * _C3D * w[12] * polar_term,
    )
