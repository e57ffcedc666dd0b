"""The stems of a frame's file names, which `export` writes and `score` reads."""

import re
from pathlib import PurePosixPath

from splatlabel.dataset.scan import FrameInfo

_MAX_STEM_BYTES = 217  # A file name has at most 255 bytes. The extension takes 4, and an atomic write 34.
_IMAGE_SUFFIX_PATTERN = re.compile(r"\.(jpe?g|png|tiff?|webp|heic|bmp)$", re.IGNORECASE)
_UNSAFE_CHARACTER_PATTERN = re.compile(r'^\.|[\x00-\x1f\\:*?"<>|]')


def index_frames_by_stem(frames: list[FrameInfo]) -> dict[str, FrameInfo]:
    """Sanitise the user's frame names, so that none escapes the directory or collides on any file system."""
    frames_by_stem: dict[str, FrameInfo] = {}
    casefolded_stems: set[str] = set()
    for frame in frames:
        stem = _IMAGE_SUFFIX_PATTERN.sub("", PurePosixPath(frame.name).name)
        stem = _UNSAFE_CHARACTER_PATTERN.sub("_", stem)
        if stem.casefold() in casefolded_stems or len(stem.encode()) > _MAX_STEM_BYTES:
            suffix = f"_{frame.time_ns}"
            stem = stem.encode()[: _MAX_STEM_BYTES - len(suffix)].decode(errors="ignore") + suffix
        frames_by_stem[stem] = frame
        casefolded_stems.add(stem.casefold())
    return frames_by_stem
