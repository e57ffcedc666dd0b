"""A scan's laser ground truth, resampled to the wide camera. Only `evaluate` may read it."""

from dataclasses import dataclass

import cv2
import numpy as np
from scipy.spatial.transform import Rotation

from splatlabel.common.array_types import Float32Array, Float64Array, Int64Array
from splatlabel.common.geometry.camera import Camera, Pinhole
from splatlabel.common.geometry.trajectory import SAME_FRAME_TOLERANCE_NS, find_nearest_timestamps
from splatlabel.common.image.ops import replace_zeros_with_nan, sample_nearest
from splatlabel.common.image.resize import resize_depth
from splatlabel.common.rrd import entities
from splatlabel.common.rrd.depth import DepthStream
from splatlabel.common.rrd.reader import FOCAL_LENGTH_INDICES, LayerFile, parse_pinhole_components

_ROLLS_BY_90_DEGREES = Rotation.from_rotvec(np.outer(np.arange(4) * np.pi / 2, [0, 0, 1]))
_MAX_ROTATION_ERROR_RAD = np.radians(15)  # the corpus accepts poses that differ from Apple's by 3 degrees RMS
_MAX_ASPECT_RATIO_ERROR = 0.02
_MAX_RELATIVE_DEPTH_STEP = 0.01


class LaserDepthStream(DepthStream):
    """Laser depth of schema v1, which is already registered to the wide camera."""

    def is_compatible(self, row: int, wide: Camera) -> bool:
        """Return whether `row` can be registered to `wide`, the wide camera at that row's timestamp."""
        return True

    def resample_to_camera(self, row: int, wide: Camera) -> Float32Array:
        """Return the depth in metres of a compatible `row` at each pixel of `wide`."""
        return resize_depth(self.read_depth_m(row), wide.pinhole.size)


@dataclass(frozen=True, eq=False)
class _LaserCamera:
    pinhole: Pinhole
    world_from_laser: Float64Array
    """(3, 3) rotation."""


class PosedLaserDepthStream(LaserDepthStream):
    """Laser depth of schema v2: the wide view with other intrinsics, rotated upright independently of the scan.

    Its poses come from a different registration than the rig's, so they only determine that 90-degree rotation.
    As in v1, both cameras are taken to have the same centre and optical axis.
    """

    def __init__(self, depth_file: LayerFile, pose_file: LayerFile | None) -> None:
        super().__init__(depth_file, entities.GT_DEPTH)
        pinholes = _read_pinholes(depth_file, self.times_ns)
        rotations = {}
        if pose_file:
            pinholes |= _read_pinholes(pose_file, self.times_ns)
            rotations = _read_rotations(pose_file, self.times_ns)
        self._cameras = {row: _LaserCamera(pinholes[row], rotations[row]) for row in pinholes.keys() & rotations.keys()}

    def is_compatible(self, row: int, wide: Camera) -> bool:
        laser = self._cameras.get(row)
        if laser is None or self.get_image_size(row) != laser.pinhole.size:
            return False
        rot90_count, rotation_error_rad = _estimate_roll(laser, wide)
        width, height = laser.pinhole.size[::-1] if rot90_count % 2 else laser.pinhole.size
        aspect_ratio_error = abs(width * wide.pinhole.height / (height * wide.pinhole.width) - 1)
        return bool(rotation_error_rad <= _MAX_ROTATION_ERROR_RAD and aspect_ratio_error <= _MAX_ASPECT_RATIO_ERROR)

    def resample_to_camera(self, row: int, wide: Camera) -> Float32Array:
        laser = self._cameras[row]
        rot90_count, _ = _estimate_roll(laser, wide)
        wide_from_laser = np.eye(4)
        wide_from_laser[:3, :3] = _ROLLS_BY_90_DEGREES[rot90_count].as_matrix()
        columns, rows, _ = Camera(laser.pinhole, wide_from_laser).project_points(wide.pinhole.compute_rays())
        return _sample_depth(self.read_depth_m(row), columns, rows)


def _sample_depth(depth_m: Float32Array, columns: Float32Array, rows: Float32Array) -> Float32Array:
    """Return `depth_m` at arbitrary pixel coordinates, interpolated as by `resize_depth`."""
    nearest_m = sample_nearest(depth_m, columns, rows)
    bilinear_m = cv2.remap(
        replace_zeros_with_nan(depth_m), columns, rows, cv2.INTER_LINEAR, borderMode=cv2.BORDER_REPLICATE
    )
    is_smooth = abs(bilinear_m - nearest_m) <= _MAX_RELATIVE_DEPTH_STEP * nearest_m
    return np.where(is_smooth, bilinear_m, nearest_m).astype(np.float32, copy=False)


def _estimate_roll(laser: _LaserCamera, wide: Camera) -> tuple[int, float]:
    """Return the count of 90-degree rolls nearest to the wide-from-laser rotation, and the residual in radians."""
    wide_from_laser = wide.world_from_camera[:3, :3].T @ laser.world_from_laser
    cosines = (np.einsum("kij,ij->k", _ROLLS_BY_90_DEGREES.as_matrix(), wide_from_laser) - 1) / 2
    return int(cosines.argmax()), float(np.arccos(min(cosines.max(), 1)))


def _read_component_at(file: LayerFile, entity: str, component: str, times_ns: Int64Array) -> dict[int, Float64Array]:
    """Return the component's value by index into `times_ns`, omitting the times that have no finite value."""
    component_times_ns, values = file.read_numbers(entity, component)
    indices = find_nearest_timestamps(component_times_ns, times_ns, SAME_FRAME_TOLERANCE_NS).tolist()
    return {row: values[index] for row, index in enumerate(indices) if index >= 0 and np.isfinite(values[index]).all()}


def _read_pinholes(file: LayerFile, times_ns: Int64Array) -> dict[int, Pinhole]:
    matrices = _read_component_at(file, entities.GT_PINHOLE, "Pinhole:image_from_camera", times_ns)
    resolutions = _read_component_at(file, entities.GT_PINHOLE, "Pinhole:resolution", times_ns)
    return {
        row: parse_pinhole_components(matrices[row], resolutions[row])
        for row in matrices.keys() & resolutions.keys()
        if (matrices[row][FOCAL_LENGTH_INDICES] > 0).all()
    }


def _read_rotations(file: LayerFile, times_ns: Int64Array) -> dict[int, Float64Array]:
    """Return the (3, 3) world-from-laser rotations by index into `times_ns`. Rerun stores matrices column-major."""
    static_matrices = file.read_static(entities.GT_WORLD).get("Transform3D:mat3x3")
    if not static_matrices:
        return {}
    world_from_gt = np.reshape(static_matrices[0], (3, 3)).T
    gt_from_laser = _read_component_at(file, entities.GT_RIG, "Transform3D:mat3x3", times_ns)
    return {row: world_from_gt @ matrix.reshape(3, 3).T for row, matrix in gt_from_laser.items()}
