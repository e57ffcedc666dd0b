"""The parameters of bundle adjustment."""

from dataclasses import dataclass
from functools import cached_property

from pydantic import BaseModel

from splatlabel.common.array_types import Float64Array
from splatlabel.common.pipeline.calibration import DepthCorrection, ImagingCalibration, SensorCalibration

POSE_DOF = 6
# The calibration vector: the fields of the three models of `SensorCalibration`, then the tracker's scale error.
_IMAGING_DOF = len(ImagingCalibration.model_fields)
COLOUR = slice(0, _IMAGING_DOF)
DEPTH = slice(COLOUR.stop, COLOUR.stop + _IMAGING_DOF)
DEPTH_CORRECTION = slice(DEPTH.stop, DEPTH.stop + len(DepthCorrection.model_fields))
LIDAR_SCALE = DEPTH_CORRECTION.start
TRACKER_SCALE = DEPTH_CORRECTION.stop
CALIBRATION_DOF = TRACKER_SCALE + 1


@dataclass(frozen=True, kw_only=True, eq=False)
class Estimate:
    poses: Float64Array
    """(K, 4, 4): each knot's world-from-rig pose, at the time of its tracked pose."""
    calibration_vector: Float64Array

    @cached_property
    def calibration(self) -> SensorCalibration:
        return SensorCalibration(
            colour=_convert_to_model(ImagingCalibration, self.calibration_vector[COLOUR]),
            depth=_convert_to_model(ImagingCalibration, self.calibration_vector[DEPTH]),
            depth_correction=_convert_to_model(DepthCorrection, self.calibration_vector[DEPTH_CORRECTION]),
        )

    @property
    def trajectory_scale(self) -> float:
        return 1 + float(self.calibration_vector[TRACKER_SCALE])


def _convert_to_model[Model: BaseModel](model_type: type[Model], values: Float64Array) -> Model:
    return model_type(**dict(zip(model_type.model_fields, values.tolist(), strict=True)))
