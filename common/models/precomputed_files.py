"""The listing and digest of a directory of precomputed images. It decodes nothing, so every command can import it."""

import hashlib
from functools import lru_cache
from pathlib import Path

from splatlabel.common.errors import InputError
from splatlabel.common.models.registry import get_model_location

SUFFIXES = (".png", ".npy")


def get_root_directory(model_setting: str) -> Path:
    return Path(get_model_location(model_setting)).expanduser()


def find_segment_directory(model_setting: str, segment: str) -> Path:
    """Return the subdirectory named `segment` of the directory in `model_setting`, or else that directory itself."""
    root = get_root_directory(model_setting)
    if not root.is_dir():
        raise InputError(f"{root}: not a directory", "give a local directory with one image for each frame")
    return root / segment if (root / segment).is_dir() else root


def list_image_files(directory: Path) -> list[Path]:
    paths = (path for path in directory.iterdir() if path.suffix.lower() in SUFFIXES and not path.name.startswith("."))
    return sorted(filter(Path.is_file, paths))


def compute_images_id(model_setting: str, segment: str, recorded_id: str) -> str:
    """Return the SHA-256 of the names and content of a segment's images, or `recorded_id` if they were removed."""
    if recorded_id and not get_root_directory(model_setting).exists():
        return recorded_id
    stats = {path: path.stat() for path in list_image_files(find_segment_directory(model_setting, segment))}
    return _hash_files(tuple((path, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns) for path, stat in stats.items()))


@lru_cache(maxsize=4)
def _hash_files(file_versions: tuple[tuple[Path, int, int, int], ...]) -> str:
    digest = hashlib.sha256()
    for path, *_ in file_versions:
        digest.update(path.name.encode(errors="surrogateescape") + hashlib.sha256(path.read_bytes()).digest())
    return f"sha256:{digest.hexdigest()}"
