"""The baseline's training schedule. Steps count from 0, and a shorter fit is a prefix of the full one."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy.spatial.transform import Rotation

from splatlabel.common.geometry.camera import Camera

STEP_COUNT = 7000
DENSIFICATION_PERIOD = 3000
_GEOMETRY_START_STEP = 1400
_PRIOR_GATE_START_STEP = 2625


@dataclass(frozen=True, kw_only=True)
class LossWeights:
    """The weights of the loss terms, relative to the colour term."""

    depth_per_m: float
    normal_prior: float
    is_prior_gated: bool
    """Whether the normal prior applies only where it is close to the rendered normal."""
    consistency: float
    """Depth-normal consistency."""
    flatness_per_m: float
    anisotropy: float


def _compute_ramp(step: int, *, start: int, length: int) -> float:
    return min(1.0, max(0.0, (step - start + 1) / length))


def get_loss_weights(step: int, scene_scale_m: float) -> LossWeights:
    normal_ramp = _compute_ramp(step, start=_GEOMETRY_START_STEP, length=875)
    is_regularised = step >= _GEOMETRY_START_STEP
    return LossWeights(
        depth_per_m=3.2 / scene_scale_m,
        normal_prior=normal_ramp,
        is_prior_gated=step >= _PRIOR_GATE_START_STEP,
        consistency=(0.5 + 0.05 * _compute_ramp(step, start=5500, length=500)) * normal_ramp,
        flatness_per_m=1 / scene_scale_m if is_regularised else 0.0,
        anisotropy=0.1 if is_regularised and step % 10 == 0 else 0.0,
    )


def get_downscale_factor(step: int) -> int:
    return 4 if step < 3000 else 2 if step < 6000 else 1


def get_sh_coefficient_count(step: int) -> int:
    """Return the number of active spherical-harmonic coefficients per colour channel."""
    degree = min(step // 1000, 3)
    return (degree + 1) ** 2


def get_position_learning_rate_m(step: int, scene_scale_m: float) -> float:
    return float(1.6e-4 * scene_scale_m * 0.01 ** (step / STEP_COUNT))


def get_densification_steps(training_view_count: int) -> list[int]:
    return [step for step in range(600, 5500, 100) if step % DENSIFICATION_PERIOD >= training_view_count + 100]


def compute_scene_scale_m(cameras: Sequence[Camera]) -> float:
    """Return the largest absolute coordinate of the centred camera positions, with their mean up vector along +z."""
    poses = np.stack([camera.world_from_camera for camera in cameras])
    positions_m = poses[:, :3, 3]
    upright_from_world = Rotation.align_vectors([0, 0, 1], -poses[:, :3, 1].mean(0))[0]
    return float(abs(upright_from_world.apply(positions_m - positions_m.mean(0))).max())
