"""Finding and decoding the files of a directory of predictions."""

import io
from collections import Counter, defaultdict
from collections.abc import Mapping
from pathlib import PurePosixPath
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray

from splatlabel.common.errors import InputError
from splatlabel.common.image import codecs
from splatlabel.common.storage.store import Store
from splatlabel.dataset.scan import FrameInfo
from splatlabel.scoring.prediction import Prediction

_EXTENSIONS = (".png", ".npy")
_KIND_DIRECTORIES = ("depth", "normals")
_UNIT_LENGTH_TOLERANCE = 0.1


class PredictionDirectory:
    """Files named `[<segment>/][<series>/][depth/ or normals/]<name>.png` or `.npy`."""

    def __init__(self, uri: str, series: str, *, is_single_scan: bool) -> None:
        """`<segment>/` is optional only if `is_single_scan`, because different scans have the same frame names."""
        self.store = Store(uri)
        self._series = series
        self._is_single_scan = is_single_scan
        self._root_entries = self.store.list_entries()
        if not self._root_entries:
            raise InputError(f"{self.store.uri}: it is missing, empty or not a directory", "check the path")

    def find_frame_keys(self, segment: str, frames_by_stem: Mapping[str, FrameInfo]) -> dict[str, list[str]]:
        """Return the keys of each frame's files, by stem. A frame without a file is omitted."""
        if segment not in self._root_entries and not self._is_single_scan:
            return {}
        prefix = f"{segment}/" if segment in self._root_entries else ""
        if self._series in self.store.list_entries(prefix):
            prefix += f"{self._series}/"
        entries = self.store.list_entries(prefix)
        directories = [f"{prefix}{name}/" for name in _KIND_DIRECTORIES if name in entries] or [prefix]
        stems_by_name = _index_stems_by_name(frames_by_stem)
        keys_by_stem = defaultdict(list)
        for directory in directories:
            for path in map(PurePosixPath, self.store.list_entries(directory)):
                if path.suffix.lower() in _EXTENSIONS and path.stem in stems_by_name:
                    keys_by_stem[stems_by_name[path.stem]].append(f"{directory}{path}")
        return dict(keys_by_stem)

    def read_prediction(self, keys: list[str]) -> Prediction:
        """Decode one frame's files. Outside `depth/` and `normals/`, an image with three channels is normals."""
        images: dict[str, NDArray[Any]] = {}
        for key in keys:
            url = self.store.get_url(key)
            image = _decode_array(self.store.read(key) or b"", url)
            kind = PurePosixPath(key).parent.name
            if kind not in _KIND_DIRECTORIES:
                kind = "normals" if image.squeeze().ndim == 3 else "depth"
            if kind in images:
                raise InputError(f"{url}: another file also has this frame's {kind}", "delete one of them")
            images[kind] = _validate_depth(image, url) if kind == "depth" else _dequantise_normals(image, url)
        return Prediction(**images)


def _index_stems_by_name(frames_by_stem: Mapping[str, FrameInfo]) -> dict[str, str]:
    """Return a frame's stem by each accepted name: the stem, and its source's name if no other frame has that."""
    paths = {stem: PurePosixPath(frame.name) for stem, frame in frames_by_stem.items()}
    aliases = [(name, stem) for stem, path in paths.items() for name in {path.name, path.stem}]
    counts = Counter(name for name, _ in aliases)
    return {name: stem for name, stem in aliases if counts[name] == 1} | {stem: stem for stem in frames_by_stem}


def _decode_array(content: bytes, url: str) -> NDArray[Any]:
    """Return a .npy file's array, or a PNG's pixels at their stored bit depth and in RGB order."""
    try:
        if url.lower().endswith(".npy"):
            return np.lib.format.read_array(io.BytesIO(content), allow_pickle=False)
        image = cv2.imdecode(np.frombuffer(content, np.uint8), cv2.IMREAD_UNCHANGED) if content else None
    except ValueError as error:
        raise InputError(f"{url}: not a readable array ({error})", "write it with numpy.save") from error
    if image is None:
        raise InputError(f"{url}: not a readable image", "write it again")
    return np.ascontiguousarray(image[..., 2::-1]) if image.ndim == 3 else image


def _validate_depth(image: NDArray[Any], url: str) -> NDArray[Any]:
    if image.itemsize == 1:
        raise InputError(f"{url}: an 8-bit image is not depth", "write a 16-bit PNG or a .npy file")
    return image


def _dequantise_normals(image: NDArray[Any], url: str) -> NDArray[Any]:
    if image.dtype not in (np.uint8, np.uint16) or image.ndim != 3:
        return image
    normals = codecs.dequantise_normals(image) if image.dtype == np.uint8 else image / np.float32(32767.5) - 1
    channel_axis = 2 if image.shape[2] == 3 else 0
    lengths = np.linalg.norm(normals, axis=channel_axis, keepdims=True)
    is_unit = abs(lengths - 1) < _UNIT_LENGTH_TOLERANCE
    is_blank = (lengths < _UNIT_LENGTH_TOLERANCE) | ~image.any(channel_axis, keepdims=True)
    if np.mean(is_unit | is_blank) < 1 - _UNIT_LENGTH_TOLERANCE:
        raise InputError(
            f"{url}: its colours do not encode unit normals",
            "encode normals as RGB = (n + 1) / 2, and depth as one 16-bit channel without a colour map",
        )
    return np.asarray(normals * (is_unit & ~is_blank))
