"""Case-insensitive access to an export's files, on disk, in object storage or in a zip archive."""

import unicodedata
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path, PureWindowsPath

from splatlabel.common.concurrency import parallel_map
from splatlabel.common.errors import InputError
from splatlabel.common.scan.source import MAX_EXPORT_DEPTH
from splatlabel.common.storage.archive import ReadableStore, open_child
from splatlabel.common.storage.store import DirectoryListing

MAX_FILE_BYTES = 256 * 10**6
"""Applies to every file except a video."""
REEXPORT_REMEDY = "export or copy it again"


@dataclass(frozen=True, eq=False)
class File:
    store: ReadableStore
    name: str
    size: int

    @property
    def url(self) -> str:
        return self.store.get_url(self.name)

    @property
    def stored_file(self) -> "File":
        """The file in `store` that holds the content. A subclass can represent a part of it."""
        return self

    def make_error(self, cause: str) -> InputError:
        return InputError(f"{self.url}: {cause}", REEXPORT_REMEDY)

    def read[T](self, decode: Callable[[bytes], T]) -> T:
        """Return `decode` of the content. A `ValueError` from it becomes an `InputError` that names this file."""
        if self.size > MAX_FILE_BYTES:
            raise self.make_error(f"it is larger than the limit of {MAX_FILE_BYTES // 10**6} MB")
        try:
            return decode(self.store.read(self.name) or b"")
        except ValueError as error:
            raise self.make_error(str(error)) from error


class Directory:
    """A directory of an export. The `name` arguments of its methods must be lower case."""

    def __init__(
        self, store: ReadableStore, entries: DirectoryListing | None = None, scratch_directory: Path | None = None
    ) -> None:
        """List `store` unless `entries` is given. Remote archives are downloaded to `scratch_directory`, if given."""
        self.store = store
        self.url = store.uri
        self._scratch_directory = scratch_directory
        self._entries = store.list_entries() if entries is None else entries
        self._stored_names = {name.lower(): name for name in self._entries}
        self._subdirectories: dict[str, Directory] = {}

    def __contains__(self, name: str) -> bool:
        return name in self._stored_names

    @property
    def is_empty(self) -> bool:
        return not self._entries

    def has_any(self, *names: str) -> bool:
        return any(name in self for name in names)

    def iter_files(self) -> Iterator[File]:
        return (File(self.store, name, size) for name, size in self._entries.items() if size is not None)

    def find_file(self, name: str) -> File | None:
        size = self._entries.get(self._stored_names.get(name, ""))
        return None if size is None else File(self.store, self._stored_names[name], size)

    def find_path(self, path: str) -> File | None:
        """Return the file at `path` from an export's metadata, in any case and with either separator.

        An absolute path is from the machine that wrote the export, so only its last two components are used.
        """
        parts = PureWindowsPath(path.lower()).parts
        *directory_names, name = parts[-2:] if PureWindowsPath(path).root else parts or [""]
        directory = self if len(directory_names) <= MAX_EXPORT_DEPTH else None
        for directory_name in directory_names:
            directory = directory and directory.open_subdirectory(directory_name)
        return directory.find_file(name) if directory else None

    def require_file(self, name: str) -> File:
        if file := self.find_file(name):
            return file
        raise InputError(f"{self.store.get_url(name)}: it is missing", "copy the whole export again")

    def index_files_by_stem(self, name: str, *suffixes: str) -> dict[str, File]:
        """Return the files with one of `suffixes` in the subdirectory `name` or in `<name>.zip`, if either exists."""
        subdirectory = self.open_subdirectory(name)
        if subdirectory is None:
            return {}
        files: dict[str, File] = {}
        for file in subdirectory.iter_files():
            stem, _, suffix = unicodedata.normalize("NFC", file.name).rpartition(".")
            if suffix.lower() in suffixes:
                _add_unique_file(files, stem, file)
        return files

    def index_files_by_number(self, name: str, *suffixes: str) -> dict[int, File]:
        """Return the files with a numeric stem by that number. Apps drop frames, so list positions are unreliable."""
        files: dict[int, File] = {}
        for stem, file in self.index_files_by_stem(name, *suffixes).items():
            if stem.isdecimal():
                _add_unique_file(files, int(stem), file)
        return files

    def map_concurrently[T, R](self, function: Callable[[T], R], items: Iterable[T]) -> Iterator[R]:
        """Map `function` over `items`, with threads if reading small files from this store is latency-bound."""
        worker_count = self.store.max_concurrent_requests
        return parallel_map(function, items, max_workers=worker_count) if worker_count > 1 else map(function, items)

    def open_subdirectory(self, name: str) -> "Directory | None":
        """Return the subdirectory `name` or the archive `<name>.zip`, or None if neither exists."""
        key = None if self.find_file(name) else self._stored_names.get(name)
        key = key or self._stored_names.get(f"{name}.zip")
        if key and name not in self._subdirectories:
            child = Directory(open_child(self.store, key, self._scratch_directory))
            if name in child and not child.find_file(name):  # extracting `depth.zip` can create `depth/depth`
                child = Directory(child.store.get_subdirectory(child._stored_names[name]))
            self._subdirectories[name] = child
        return self._subdirectories.get(name)


def _add_unique_file[K](files: dict[K, File], key: K, file: File) -> None:
    if key in files:
        raise InputError(f"{file.url}: it and {files[key].name} refer to the same frame", "remove one of them")
    files[key] = file
