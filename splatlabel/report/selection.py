"""Writing a segment list."""

import os
from collections.abc import Iterable
from pathlib import Path

from splatlabel.common.errors import InputError
from splatlabel.common.layers.filters import ScanSelection
from splatlabel.common.pipeline.segment_ids import is_valid_segment_id
from splatlabel.common.storage import ownership

SEGMENT_LIST_HEADER = "segment"
"""Without a header, a first scan named `id` would be read as one."""
_STDOUT_DESCRIPTOR = 1


def is_listable(segment: str) -> bool:
    """Return whether `segment` survives a list. A hand-named directory may contain a comment mark or a delimiter."""
    return is_valid_segment_id(segment) and segment == segment.strip()


def write_segment_list(selection: ScanSelection, path: Path) -> None:
    """Write the selected ids to `path`. An empty list is an error, because commands read no segments as all."""
    if not selection.segments:
        raise InputError(f"{path}: not written, because {selection.format_counts()}", "relax the filter")
    text = _format_segment_list(selection.segments)
    if _is_standard_output(path):
        print(text, end="", flush=True)
    elif path.is_char_device() or path.is_fifo():
        _write_to_stream(path, text)
    else:
        store, key = ownership.open_local_output(path)
        ownership.require_replaceable(store, [key], _is_generated_list, option="--list")
        store.write(key, text.encode())


def _format_segment_list(segments: Iterable[str]) -> str:
    return "".join(f"{line}\n" for line in [SEGMENT_LIST_HEADER, *sorted(set(segments))])


def _is_generated_list(file: ownership.ExistingFile) -> bool:
    """Return whether `file` is exactly what `--list` writes for its ids. The format has no room for a marker."""
    header = _format_segment_list([]).encode()
    if file.read_head(len(header)) != header:
        return False
    content = file.read_head(file.size)
    _, *segments = content.decode(errors="replace").splitlines()
    return bool(segments) and all(map(is_listable, segments)) and content == _format_segment_list(segments).encode()


def _is_standard_output(path: Path) -> bool:
    """Return whether `path` is the file that receives the standard output, as `/dev/stdout` is."""
    try:
        return os.path.samestat(path.stat(), os.fstat(_STDOUT_DESCRIPTOR))
    except OSError:
        return False


def _write_to_stream(path: Path, text: str) -> None:
    try:
        path.write_text(text, encoding="utf-8")
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}", "choose another --list") from error
