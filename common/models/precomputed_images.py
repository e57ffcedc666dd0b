"""Reading precomputed depth or normal images, which are named after the source's frames."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path, PurePosixPath

import numpy as np

from splatlabel.common.array_types import Float32Array
from splatlabel.common.concurrency import parallel_map
from splatlabel.common.errors import InputError
from splatlabel.common.models import precomputed_files
from splatlabel.common.scan.frame_names import get_frame_key
from splatlabel.common.scan.frames import Frame
from splatlabel.common.scan.views import Views

_ASPECT_RATIO_TOLERANCE = 0.05  # relative; networks round each side to whole patches


def read_images(
    views: Views,
    frames: list[Frame],
    model_setting: str,
    *,
    decode_png: Callable[[bytes], Float32Array],
    channel_shape: tuple[int, ...],
) -> Iterator[tuple[Frame, Float32Array]]:
    """Yield each of `frames` with its image, of shape (H, W, *channel_shape)."""
    paths = _match_files_to_frames(views, frames, model_setting)

    def read_image(frame: Frame) -> tuple[Frame, Float32Array]:
        image = _read_array(paths[frame], decode_png)
        if image.ndim < 2 or image.shape[2:] != channel_shape or not _has_aspect_ratio(image, frame):
            width, height = frame.camera.pinhole.size
            raise InputError(
                f"{paths[frame]}: its shape is {image.shape}, and the frame's is {(height, width, *channel_shape)}",
                "save it at any resolution, with the aspect ratio and stored orientation of the colour images",
            )
        return frame, image

    return parallel_map(read_image, frames)


def _match_files_to_frames(views: Views, frames: list[Frame], model_setting: str) -> dict[Frame, Path]:
    directory = precomputed_files.find_segment_directory(model_setting, views.segment)
    paths_by_key = defaultdict(list)
    for path in precomputed_files.list_image_files(directory):
        paths_by_key[get_frame_key(path.name)].append(path)
    paths_by_frame = {}
    for frame in frames:
        name = PurePosixPath(views.get_frame_name(frame)).name
        paths = paths_by_key[get_frame_key(name)]
        if not paths:
            raise InputError(
                f"{directory}: it has no .png or .npy file for the frame {name} of {views.segment}",
                "name each file after its source frame, and put it in this directory or one named after the segment",
            )
        if len(paths) > 1:
            raise InputError(f"{paths[0]}: it and {paths[1].name} are of the same frame", "remove one of them")
        paths_by_frame[frame] = paths[0]
    return paths_by_frame


def _read_array(path: Path, decode_png: Callable[[bytes], Float32Array]) -> Float32Array:
    try:
        if path.suffix.lower() == ".png":
            return decode_png(path.read_bytes())
        return np.asarray(np.load(path, allow_pickle=False), np.float32).squeeze()
    except (OSError, ValueError, TypeError, EOFError) as error:
        raise InputError(f"{path}: {error}", "save it again, as a PNG or a NumPy array of numbers") from error


def _has_aspect_ratio(image: Float32Array, frame: Frame) -> bool:
    width, height = frame.camera.pinhole.size
    return bool(
        abs(image.shape[1] * height - image.shape[0] * width) < _ASPECT_RATIO_TOLERANCE * image.shape[0] * width
    )
