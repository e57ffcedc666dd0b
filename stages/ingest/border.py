"""Detection of the black border that undistortion leaves in an image."""

from collections.abc import Iterable

import cv2
import numpy as np

from splatlabel.common.array_types import BoolArray, UInt8Array
from splatlabel.common.image.ops import dilate_mask

_BLACK_THRESHOLD = 16  # above 0 because of JPEG ringing
_MIN_BLACK_IMAGE_FRACTION = 0.75  # dark scene content is black in only some of the images
_MAX_BORDER_FRACTION = 0.05  # of the long side
_BLENDED_MARGIN_PX = 2  # pixels that were interpolated with the border


def detect_valid_mask(images: Iterable[UInt8Array]) -> BoolArray | None:
    """Return an (H, W) mask that is False on the border of the RGB `images`, or None if they have no border."""
    black_masks = [cv2.cvtColor(rgb, cv2.COLOR_RGB2GRAY) < _BLACK_THRESHOLD for rgb in images]
    black_mask = (np.mean(black_masks, axis=0) > _MIN_BLACK_IMAGE_FRACTION).astype(np.uint8)
    max_width_px = round(_MAX_BORDER_FRACTION * max(black_mask.shape))
    black_mask[max_width_px:-max_width_px, max_width_px:-max_width_px] = 0
    _, components = cv2.connectedComponents(np.pad(black_mask, 1, constant_values=1))
    border_mask = np.asarray(components[1:-1, 1:-1] == components[0, 0])
    return ~dilate_mask(border_mask, _BLENDED_MARGIN_PX) if border_mask.any() else None
