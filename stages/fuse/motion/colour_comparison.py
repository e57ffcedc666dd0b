"""Decide whether two views show the same material, despite exposure, shadows and gloss.

By the dichromatic reflection model, a shadow scales a colour and a highlight adds white to it. Neither changes its
opponent chroma, (red - green, blue - green), by more than a fraction of its length.
"""

import numpy as np

from splatlabel.common.array_types import Float32Array, Int64Array, UInt8Array
from splatlabel.common.kernels.jit import jit

_CHROMA_TOLERANCE = 14.0
_RELATIVE_CHROMA_TOLERANCE = 0.35
_MAX_BRIGHTNESS_RATIO = 2.0
_BLACK_LEVEL = 16.0
_BINS_PER_NEPER = 80
_LOG_LEVELS = np.rint(_BINS_PER_NEPER * np.log(1 + np.arange(256) / _BLACK_LEVEL)).astype(np.int64)
_GAIN_SAMPLE_STRIDE = 7

type _Colour = tuple[float, float, float]


@jit(forceinline=True, fastmath=True)
def is_same_material(first: _Colour, second: _Colour) -> bool:
    first_red, first_blue = first[0] - first[1], first[2] - first[1]
    second_red, second_blue = second[0] - second[1], second[2] - second[1]
    chroma_length = max(abs(first_red) + abs(first_blue), abs(second_red) + abs(second_blue))
    chroma_difference = abs(first_red - second_red) + abs(first_blue - second_blue)
    brightness_ratio = (max(first) + _BLACK_LEVEL) / (max(second) + _BLACK_LEVEL)
    return (
        chroma_difference < _CHROMA_TOLERANCE + _RELATIVE_CHROMA_TOLERANCE * chroma_length
        and 1 / _MAX_BRIGHTNESS_RATIO < brightness_ratio < _MAX_BRIGHTNESS_RATIO
    )


@jit()
def estimate_level_mapping(colours: UInt8Array, reference: UInt8Array, matches: Int64Array) -> Float32Array:
    """Return a (3, 256) table from the levels of the image `reference` to the exposure of `colours`, (N, 3).

    Each row of `matches` starts with an index into `colours`, and a row and a column of `reference`. The gain of a
    channel is the median ratio, from a histogram of its logarithm.
    """
    mapping = np.empty((3, 256), np.float32)
    for channel in range(3):
        histogram = np.zeros(512, np.int64)
        remaining_count = 0
        for match in range(0, len(matches), _GAIN_SAMPLE_STRIDE):
            reference_level = reference[matches[match, 1], matches[match, 2], channel]
            histogram[256 + _LOG_LEVELS[colours[matches[match, 0], channel]] - _LOG_LEVELS[reference_level]] += 1
            remaining_count += 1
        median_bin = -1
        while remaining_count > 0:
            median_bin += 1
            remaining_count -= 2 * histogram[median_bin]
        gain = np.exp((median_bin - 256) / _BINS_PER_NEPER)
        for level in range(256):
            mapping[channel, level] = min(gain * (level + _BLACK_LEVEL) - _BLACK_LEVEL, 255.0)
    return mapping
