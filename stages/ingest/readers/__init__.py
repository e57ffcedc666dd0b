"""The registry of export formats. To add one, write a module that implements `Reader` and list it in `READERS`."""

from pathlib import Path
from typing import Protocol

from splatlabel.common.errors import InputError
from splatlabel.common.scan.source import Source
from splatlabel.common.storage.archive import open_uri
from splatlabel.stages.ingest.capture import Capture
from splatlabel.stages.ingest.directory import Directory
from splatlabel.stages.ingest.readers import (
    arkitscenes,
    plain,
    polycam,
    record3d,
    replica,
    scannerapp,
    scannet,
    scannetpp,
    sevenscenes,
    stray,
    transforms,
    tum,
    unknown,
)


class Reader(Protocol):
    """The functions of a reader module. Neither decodes images, so discovery does not need the stage's libraries."""

    def is_export(self, directory: Directory) -> bool:
        """Return whether `directory` has any marker of the format, so that a partial copy is reported, not ignored."""

    def read_capture(self, directory: Directory) -> Capture:
        """Parse the export's metadata, or raise an `InputError`."""


READERS: list[Reader] = [
    stray,
    polycam,
    arkitscenes,
    plain,
    record3d,
    scannerapp,
    scannetpp,
    transforms,
    tum,
    replica,
    scannet,
    sevenscenes,
]
"""In order of precedence."""


def find_reader(directory: Directory) -> Reader | None:
    readers: list[Reader] = [*READERS, unknown]
    return next((reader for reader in readers if reader.is_export(directory)), None)


def read_segment_capture(source: Source, download_directory: Path | None = None) -> Capture:
    """Return the capture at `source.uri`. Raise an `InputError` unless it still has the segment id of `source`.

    A remote archive is downloaded to `download_directory` if that is given.
    """
    directory = Directory(open_uri(source.uri, download_directory), scratch_directory=download_directory)
    reader = find_reader(directory)
    if reader is None:
        cause = f"{directory.url}: the export is no longer there"
        raise InputError(cause, "copy it back, or give its new location as SOURCE")
    capture = reader.read_capture(directory)
    if (segment := capture.to_source().segment) != source.segment:
        raise InputError(
            f"{directory.url}: it was edited or replaced, and is now segment {segment}, not {source.segment}",
            "give it as SOURCE without --segment, or give the location of the earlier export",
        )
    return capture
