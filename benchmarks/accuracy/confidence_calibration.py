"""The relative depth error that the labels' confidence predicts, against the actual one."""

from dataclasses import dataclass

import numpy as np

from benchmarks.accuracy.capture_metrics import TruthFrame
from splatlabel.common.array_types import Float32Array, UInt8Array

# The documented scale, independent of the code that encodes it.
_MIN_ERROR_PERCENT, _LEVELS_PER_DOUBLING = 0.05, 32
_LEVELS_PER_BIN = 32


@dataclass(frozen=True)
class ConfidenceBin:
    """A range of confidence levels. The share of all labels and the relative errors are in percent."""

    levels: range
    share: float
    predicted_mean: float
    actual_mean: float
    actual_median: float


class ConfidenceCalibration:
    def __init__(self) -> None:
        self._confidences: list[UInt8Array] = []
        self._errors_percent: list[Float32Array] = []

    def add_frame(self, truth: TruthFrame, depth_mm: Float32Array, confidence: UInt8Array) -> None:
        mask = truth.scored_mask & (depth_mm > 0)
        self._confidences.append(confidence[mask])
        self._errors_percent.append(100 * np.abs(depth_mm[mask] / truth.depth_mm[mask] - 1))

    def compute_bins(self) -> list[ConfidenceBin]:
        """Return the bins that have pixels, most confident first."""
        confidences, errors_percent = np.concatenate(self._confidences), np.concatenate(self._errors_percent)
        predicted_by_level = _MIN_ERROR_PERCENT * 2 ** ((255 - np.arange(256)) / _LEVELS_PER_DOUBLING)
        bins = []
        for start in reversed(range(0, 256, _LEVELS_PER_BIN)):
            mask = confidences // _LEVELS_PER_BIN == start // _LEVELS_PER_BIN
            if mask.any():
                bins.append(
                    ConfidenceBin(
                        levels=range(start, start + _LEVELS_PER_BIN),
                        share=100 * float(mask.mean()),
                        predicted_mean=float(predicted_by_level[confidences[mask]].mean()),
                        actual_mean=float(errors_percent[mask].mean()),
                        actual_median=float(np.median(errors_percent[mask])),
                    )
                )
        return bins
