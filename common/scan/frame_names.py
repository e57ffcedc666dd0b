"""The names by which a user's files refer to frames."""

import unicodedata

IMAGE_SUFFIXES = ("png", "jpg", "jpeg", "bmp", "tif", "tiff", "webp", "npy")


def format_default_frame_name(time_ns: int) -> str:
    """Return the name of a frame that has none in its source."""
    return f"{time_ns:013d}"


def get_frame_key(file_name: str) -> str:
    """Return `file_name` in lower case, without image suffixes and, if it is a number, without leading zeros."""
    key = unicodedata.normalize("NFC", file_name).lower()
    while key.rpartition(".")[2] in IMAGE_SUFFIXES:
        key = key.rpartition(".")[0]
    return key.lstrip("0") or "0" if key.isdecimal() else key
