"""Version tags of a source's files: metadata that changes with every write, under which a digest is cached."""

import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from threading import Lock
from typing import Self

from splatlabel.common.errors import InputError
from splatlabel.common.pipeline.records import hash_json
from splatlabel.common.scan.source import (
    MASKS_DIRECTORY,
    MAX_EXPORT_DEPTH,
    SHARED_CALIBRATION_NAMES,
    STORED_LAYER_NAMES,
    Source,
    get_app_parent_uri,
)
from splatlabel.common.storage.archive import is_archive, split_archive_uri
from splatlabel.common.storage.store import FileVersion, Store

_MAX_UNLISTED_SCANS = 20  # for more scans of a corpus, listing its layer directories takes fewer requests
_TIMESTAMP_RESOLUTION_S = 0.02


@dataclass(frozen=True)
class SourceVersion:
    tag: str
    """A hash of the files' version tags."""
    changed_at_s: float
    """The POSIX time of the latest change to any file, or 0 if the storage does not report one."""

    @classmethod
    def from_files(cls, versions: Mapping[str, FileVersion]) -> Self:
        return cls(
            tag=hash_json({key: version.tag for key, version in versions.items()}),
            changed_at_s=max((version.changed_at_s for version in versions.values()), default=0),
        )

    def wait_for_clock_tick(self) -> None:
        """Wait until a further write would change the tag. Two writes within one clock tick have the same ctime."""
        if abs(time.time() - self.changed_at_s) < _TIMESTAMP_RESOLUTION_S:
            time.sleep(_TIMESTAMP_RESOLUTION_S)


class VersionReader:
    def __init__(self, excluded_uri: str, *, scan_count: int = 1) -> None:
        """Ignore the directory `excluded_uri`. For a large `scan_count`, a corpus is listed once and then cached."""
        self._excluded_uri = excluded_uri
        self._is_listing_corpus = scan_count > _MAX_UNLISTED_SCANS
        self._listing_lock = Lock()
        self._layer_listings: dict[str, dict[str, FileVersion | None]] = {}

    def read_version(self, source: Source, layers: Sequence[str]) -> SourceVersion:
        """Return the version of all of an export's files, or of the `layers` of any other source."""
        parent_uri, archive_path = split_archive_uri(source.uri)
        # A directory can have the suffix of an archive, so the outermost archive is the first component that is a file.
        archive_keys = [
            "/".join(archive_path[: index + 1]) for index, name in enumerate(archive_path) if is_archive(name)
        ]
        if archive_keys and (archive_versions := Store(parent_uri).get_file_versions(archive_keys)):
            return SourceVersion.from_files(archive_versions | _read_shared_calibration_version(source, parent_uri))
        store = Store(source.uri)
        if source.is_export:
            versions = dict(self._walk_directory(store, "", MAX_EXPORT_DEPTH))
            versions |= _read_shared_calibration_version(source, source.uri.rpartition("/")[0] or "/")
            return SourceVersion.from_files(versions | dict(self._walk_sibling_masks(source.uri)))
        layer_keys = [source.get_file_key(name) for layer in layers for name in STORED_LAYER_NAMES[layer]]
        if source.kind == "corpus" and self._is_listing_corpus:
            versions = {key: version for key in layer_keys if (version := self._get_listed_version(store, key))}
            return SourceVersion.from_files(versions)
        return SourceVersion.from_files(store.get_file_versions(layer_keys))

    def _walk_directory(self, store: Store, key: str, max_depth: int) -> Iterator[tuple[str, FileVersion]]:
        for name, version in store.list_file_versions(key).items():
            child_key = f"{key}/{name}".lstrip("/")
            if version:
                yield child_key, version
            elif max_depth and store.get_url(child_key) != self._excluded_uri:
                with suppress(InputError):  # such as `lost+found`; a reader reports a directory that it needs
                    yield from self._walk_directory(store, child_key, max_depth - 1)

    def _walk_sibling_masks(self, export_uri: str) -> Iterator[tuple[str, FileVersion]]:
        """Yield the versions of the user's masks beside a directory that an app named."""
        if not (parent_uri := get_app_parent_uri(export_uri)):
            return
        parent = Store(parent_uri)
        for name, version in parent.list_file_versions("").items():
            if name.lower().removesuffix(".zip") == MASKS_DIRECTORY:
                files = [(name, version)] if version else self._walk_directory(parent, name, 1)
                yield from ((f"../{key}", file_version) for key, file_version in files)

    def _get_listed_version(self, store: Store, key: str) -> FileVersion | None:
        directory, _, name = key.partition("/")
        url = store.get_url(directory)
        with self._listing_lock:
            if url not in self._layer_listings:
                self._layer_listings[url] = store.list_file_versions(directory)
        return self._layer_listings[url].get(name)


def _read_shared_calibration_version(source: Source, parent_uri: str) -> dict[str, FileVersion]:
    name = SHARED_CALIBRATION_NAMES.get(source.kind)
    versions = Store(parent_uri).get_file_versions([name]) if name else {}
    return {f"../{key}": version for key, version in versions.items()}
