"""Validation and normalisation of the arguments that `LabelDataset` and `score` share."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from splatlabel.common.errors import InputError
from splatlabel.common.pipeline.segment_ids import read_segment_list


def validate_min_confidence(min_confidence: int) -> None:
    if not (isinstance(min_confidence, int | np.integer) and 0 <= min_confidence <= 255):
        raise InputError(f"min_confidence={min_confidence} is invalid", "give an integer from 0 to 255")


def convert_to_list(values: Sequence[str] | None) -> list[str]:
    """Return `values` as a list. A single string is one value, not a sequence of characters."""
    if values is None:
        return []
    return [values] if isinstance(values, str) else list(values)


def resolve_segment_ids(segments: Sequence[str] | Path | None) -> list[str] | None:
    if isinstance(segments, Path) or (isinstance(segments, str) and Path(segments).is_file()):
        return read_segment_list(Path(segments))
    return None if segments is None else [str(segment) for segment in convert_to_list(segments)]
