"""Validation of a model's output against the LiDAR."""

from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from splatlabel.common.errors import InputError

_PROBE_FRAME_COUNT = 16


def order_probe_frames_first[T](frames: Sequence[T]) -> list[T]:
    """Return `frames` with an evenly spaced sample moved to the front, so that `LidarCheck` can fail early."""
    probe_indices = set(np.linspace(0, len(frames) - 1, _PROBE_FRAME_COUNT).round().astype(int).tolist())
    return [frames[index] for index in sorted(range(len(frames)), key=lambda index: index not in probe_indices)]


class LidarCheck:
    """Fails a stage whose median error exceeds `max_error`: wrong weights, units or sign must not become labels."""

    def __init__(self, *, stage: str, model: str, max_error: float, unit: str, enabled: bool, hint: str | None) -> None:
        """`hint` replaces the first part of the remedy, which by default concerns the weights."""
        self._hint = hint or "check that these are the released weights"
        self._stage = stage
        self._model = model
        self._max_error = max_error
        self._unit = unit
        self._enabled = enabled
        self._frame_errors: list[float] = []

    def validate_results[T](self, results: Iterable[tuple[T, float | None]]) -> Iterator[T]:
        """Yield the result of each (result, error) pair, checking after the probe frames and after the last frame.

        A frame's error is None if its LiDAR has no high-confidence pixels to compare with.
        """
        for result, frame_error in results:
            if frame_error is not None:
                self._frame_errors.append(frame_error)
                if len(self._frame_errors) == _PROBE_FRAME_COUNT:
                    self._check_median_error()
            yield result
        self._check_median_error()

    @property
    def median_error(self) -> float | None:
        return float(np.median(self._frame_errors)) if self._frame_errors else None

    @property
    def flags(self) -> list[str]:
        return [] if self._enabled else [f"{self._stage}_unchecked"]

    def _check_median_error(self) -> None:
        median_error = self.median_error
        # A NaN fails the comparison, and therefore the check.
        if not self._enabled or median_error is None or median_error <= self._max_error:
            return
        raise InputError(
            f"{self._model}: its {self._stage} output differs from the high-confidence LiDAR by a median of "
            f"{median_error:.0f}{self._unit}, and the limit is {self._max_error:.0f}{self._unit}",
            f"{self._hint}, or use --preset offline "
            f"({self._stage}.check_against_lidar=false disables this check and flags the scan)",
        )
