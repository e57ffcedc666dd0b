"""The user's masks of moving pixels: their files in `masks/`, the frames that they belong to, and their decoding."""

import io
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from splatlabel.common.array_types import BoolArray
from splatlabel.common.concurrency import parallel_map, sample_evenly
from splatlabel.common.errors import InputError
from splatlabel.common.image.ops import get_image_size
from splatlabel.common.image.resize import resize_nearest
from splatlabel.common.scan.frame_names import get_frame_key
from splatlabel.stages.ingest import MaskPolarity, images
from splatlabel.stages.ingest.capture import Capture, CaptureFrame
from splatlabel.stages.ingest.directory import File
from splatlabel.stages.ingest.mask_files import list_mask_files

_PILLOW_FORMATS = ("PNG", "JPEG", "BMP", "TIFF", "WEBP")
_LOSSY_FORMATS = ("JPEG", "WEBP")
_LOSSY_THRESHOLD = 0.4  # of the maximum level; ringing stays below it
_POLARITY_SAMPLE_COUNT = 25
_MAX_MOVING_FRACTION = 0.6  # median over the masks; more suggests that non-zero marks the static scene
_IGNORE_REMEDY = "or set ingest.mask_polarity=ignore to use no masks"


class UserMasks:
    """The masks of a capture. A faulty mask is an error, since skipping it would silently fuse what it covers."""

    def __init__(self, capture: Capture, colour_size: tuple[int, int], polarity: MaskPolarity) -> None:
        self._colour_size = colour_size
        listed_files = {frame: frame.static_mask for frame in capture.frames if frame.static_mask}
        if listed_files and polarity == "auto":
            polarity = "zero_is_moving"
        self._is_inverted = polarity == "zero_is_moving"
        self._files = {} if polarity == "ignore" else listed_files or _match_files_to_frames(capture)
        if polarity == "auto" and self._files:
            self._check_polarity(capture)

    def __len__(self) -> int:
        return len(self._files)

    def iter_masks(self) -> Iterator[tuple[CaptureFrame, BoolArray]]:
        """Yield each frame that has a mask, with that mask, which is true on moving pixels."""
        return parallel_map(lambda frame: (frame, self._read_mask(frame)), self._files)

    def _read_mask(self, frame: CaptureFrame) -> BoolArray:
        file = self._files[frame]
        mask = file.read(lambda content: decode_mask(file.name, content))
        size = get_image_size(mask)
        if not images.has_same_aspect_ratio(size, self._colour_size):
            cause = "it is {}x{}, but the colour images are {}x{}".format(*size, *self._colour_size)
            raise InputError(f"{file.url}: {cause}", "save it with their aspect ratio and stored orientation")
        if size[0] > self._colour_size[0]:
            mask = resize_nearest(mask, self._colour_size)
        return ~mask if self._is_inverted else mask

    def _check_polarity(self, capture: Capture) -> None:
        frames = sample_evenly(list(self._files), _POLARITY_SAMPLE_COUNT)
        fraction = np.median([self._read_mask(frame).mean() for frame in frames])
        if fraction > _MAX_MOVING_FRACTION:
            raise capture.make_error(
                f"the images in masks/ are non-zero on {fraction:.0%} of their pixels, so non-zero may not mean moving",
                "set ingest.mask_polarity=zero_is_moving for masks of nerfstudio or COLMAP, or to nonzero_is_moving "
                f"if they are correct, {_IGNORE_REMEDY}",
            )


def _match_files_to_frames(capture: Capture) -> dict[CaptureFrame, File]:
    """Return the mask file of each frame that has one, in time order."""
    depth_keys = {get_frame_key(frame.depth.name): frame for frame in capture.frames if frame.depth}
    frame_by_key = depth_keys | {get_frame_key(frame.name): frame for frame in capture.frames}
    files: dict[CaptureFrame, File] = {}
    unmatched_files = []
    for file in list_mask_files(capture.directory, require_images=True):
        frame = frame_by_key.get(get_frame_key(file.name))
        if frame is None:
            unmatched_files.append(file)
        elif files.setdefault(frame, file) is not file:
            raise InputError(f"{file.url}: it and {files[frame].name} are masks of the same frame", "merge them")
    # The mask of a dropped frame has no match. Any other suggests that all are misnumbered.
    if len(unmatched_files) > len(capture.dropped_frames.causes):
        names = [frame.name for frame in capture.frames if frame.colour is not None]
        raise InputError(
            f"{unmatched_files[0].url}: no frame has this name; the frames are {names[0]} to {names[-1]}",
            f"name each mask like its frame, {_IGNORE_REMEDY}",
        )
    return {frame: files[frame] for frame in capture.frames if frame in files}


def decode_mask(file_name: str, content: bytes) -> BoolArray:
    """Return the (H, W) non-zero pixels of an image or a NumPy array. Raises ValueError if it is unreadable."""
    if file_name.lower().endswith(".npy"):
        values = np.squeeze(images.decode_npy(content))
        if values.ndim != 2 or values.dtype.kind not in "buif" or not values.size:
            raise ValueError(f"it has shape {values.shape} and type {values.dtype}, and a mask is (H, W) numbers")
        return np.asarray(values > 0)
    try:
        with warnings.catch_warnings(action="ignore"):
            image = Image.open(io.BytesIO(content), formats=_PILLOW_FORMATS)
        if max(image.size) > images.MAX_SIDE_PX:
            raise ValueError(f"it exceeds the limit of {images.MAX_SIDE_PX} pixels per side")
        levels = _extract_levels(image)
    except (OSError, SyntaxError, Image.DecompressionBombError) as error:
        raise ValueError("it is not a readable image") from error
    return np.asarray(levels > (_LOSSY_THRESHOLD * levels.max() if image.format in _LOSSY_FORMATS else 0))


def _extract_levels(image: Image.Image) -> NDArray[Any]:
    """Return (H, W) values that are 0 on the background: alpha if any pixel is transparent, or else the colour."""
    if image.mode != "P" and len(image.getbands()) == 1:
        return np.asarray(image)
    rgba = np.asarray(image.convert("RGBA"))
    alpha = rgba[..., 3]
    levels = alpha if not alpha.all() else rgba[..., :3].max(2)
    if image.mode == "P" and alpha.all():
        # The indices are class ids, unless an optimiser has reordered the palette so that black is not entry 0.
        palette: Sequence[int] = image.getpalette() or ()
        if levels.all() or not any(palette[:3]):
            return np.asarray(image)
    return np.asarray(levels)
