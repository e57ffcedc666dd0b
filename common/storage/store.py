"""A directory on disk or in object storage, with atomic writes and actionable errors."""

import os
import shutil
import stat
import uuid
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any, cast

import fsspec

from splatlabel.common.concurrency import parallel_map
from splatlabel.common.errors import InputError, SplatlabelError, TransientError, is_disk_full, reject_credentials
from splatlabel.common.storage.keys import is_intermediate_key

_READ_BLOCK_BYTES = 1 << 16
_HUB_PREFIX = "hf://datasets/"
_CREDENTIAL_ERROR_NAMES = ("NoCredentialsError", "PartialCredentialsError", "ProfileNotFound")
_NOT_FOUND_ERRORS = (FileNotFoundError, NotADirectoryError)
_VERSION_FIELDS = ("size", "ETag", "mtime", "ino")

type DirectoryListing = dict[str, int | None]
"""Size in bytes by name, with None for a subdirectory."""


@dataclass(frozen=True)
class FileVersion:
    tag: str
    """It changes with every write, even one that preserves the size and the modification time."""
    changed_at_s: float
    """The POSIX time of the latest write, or 0 if the storage does not report it."""


class Store:
    """Files under one root, addressed by `/`-separated keys. Keys are never interpreted as glob patterns."""

    def __init__(self, uri: str) -> None:
        reject_credentials(uri, "a URI")
        self.is_local = "://" not in uri or uri.startswith("file://")
        self.max_concurrent_requests = 1 if self.is_local else 32
        """Small requests to object storage are latency-bound, so many run concurrently."""
        if self.is_local:
            self.uri = os.path.normpath(Path(uri.removeprefix("file://")).expanduser().absolute())
            self._root = self.uri
            self._filesystem = fsspec.filesystem("file")
            return
        self.uri = uri.rstrip("/")
        try:
            self._filesystem, self._root = _open_remote_filesystem(self.uri)
        except (ValueError, ImportError) as error:
            raise InputError(f"{uri}: {error}", "give a directory, or an s3:// or hf:// URI") from error

    def get_url(self, key: str) -> str:
        """Return the path or URL of `key` as a user would write it."""
        return f"{self.uri}/{key}".rstrip("/")

    def get_subdirectory(self, key: str) -> "Store":
        return Store(self.get_url(key))

    def get_size(self, key: str) -> int | None:
        """Return the file's size in bytes, or None if it does not exist."""
        with self._translate_errors(key), suppress(*_NOT_FOUND_ERRORS):
            entry = self._filesystem.info(self._get_path(key))
            if entry["type"] != "directory":
                return int(entry["size"])
        return None

    def get_sizes(self, keys: Sequence[str]) -> list[int | None]:
        """Return `get_size` of each key, with batched or concurrent requests."""
        if self.is_local:
            return [self._get_local_size(key) for key in keys]
        self._prefetch_info(keys)
        return list(parallel_map(self.get_size, keys, max_workers=self.max_concurrent_requests))

    def list_entries(self, key: str = "") -> DirectoryListing:
        """Return the directory's listing, sorted by name and without hidden entries or special files."""
        path = self._get_path(key)
        listing: DirectoryListing = {}
        with self._translate_errors(key), suppress(*_NOT_FOUND_ERRORS):
            for entry in self._filesystem.ls(path, detail=True):
                is_own_marker = entry["name"].rstrip("/") == path  # object storage may list one
                if not is_own_marker and not self._is_special_file(entry):
                    listing[_get_basename(entry)] = None if self._is_directory(entry) else entry["size"] or 0
        return _sort_visible_entries(listing)

    def list_sizes(self, key: str = "") -> dict[str, int]:
        """Return `list_entries` with size 0 for subdirectories."""
        return {name: size or 0 for name, size in self.list_entries(key).items()}

    def get_version_tags(self, key: str) -> dict[str, str]:
        """Return, for each file in the directory, a tag that changes when the file is replaced."""
        tags = {}
        with self._translate_errors(key), suppress(*_NOT_FOUND_ERRORS):
            for entry in self._filesystem.ls(self._get_path(key), detail=True):
                if entry["type"] != "directory":
                    tags[entry["name"].rsplit("/", 1)[-1]] = str([entry.get(field) for field in _VERSION_FIELDS])
        return _sort_visible_entries(tags)

    def get_file_versions(self, keys: Sequence[str]) -> dict[str, FileVersion]:
        """Return the version of each of `keys` that is a file."""

        def get_file_version(key: str) -> FileVersion | None:
            path = self._get_path(key)
            with self._translate_errors(key), suppress(*_NOT_FOUND_ERRORS):
                return _get_local_version(path) if self.is_local else _get_remote_version(self._filesystem.info(path))
            return None

        self._prefetch_info(keys)
        versions = parallel_map(get_file_version, keys, max_workers=self.max_concurrent_requests)
        return {key: version for key, version in zip(keys, versions, strict=True) if version}

    def list_file_versions(self, key: str = "") -> dict[str, FileVersion | None]:
        """Return the version of each file in the directory, and None for each subdirectory."""
        path = self._get_path(key)
        versions: dict[str, FileVersion | None] = {}
        with self._translate_errors(key), suppress(*_NOT_FOUND_ERRORS):
            if self.is_local:
                for child in Path(path).iterdir():
                    with suppress(FileNotFoundError):  # a dangling symbolic link
                        versions[child.name] = _get_local_version(child)
            else:
                versions = {
                    _get_basename(entry): _get_remote_version(entry)
                    for entry in self._filesystem.ls(path, detail=True)
                    if entry["name"].rstrip("/") != path
                }
        return _sort_visible_entries(versions)

    def find_files(self, key: str) -> dict[str, int]:
        """Return the size by key of every file under the directory, recursively and including hidden files."""
        with self._translate_errors(key), suppress(*_NOT_FOUND_ERRORS):
            entries = self._filesystem.find(self._get_path(key), detail=True).values()
            files = (entry for entry in entries if entry["type"] == "file")
            return {file["name"].removeprefix(f"{self._root}/"): file["size"] for file in files}
        return {}

    def read(self, key: str, *, start: int | None = None, end: int | None = None) -> bytes | None:
        """Return the file's bytes from `start` to `end`, or None if it does not exist."""
        with self._translate_errors(key), suppress(*_NOT_FOUND_ERRORS):
            # With `max_concurrency` above 1, s3fs sends an extra request for the size.
            return bytes(self._filesystem.cat_file(self._get_path(key), start=start, end=end, max_concurrency=1))
        return None

    def read_many(self, keys: list[str]) -> list[bytes | None]:
        """Return `read` of each key. For thousands of small files, one call is 20% faster than a thread pool."""
        return self.read_ranges([(key, None, None) for key in keys])

    def read_ranges(self, ranges: Sequence[tuple[str, int | None, int | None]]) -> list[bytes | None]:
        """Return `read` of each (key, start, end) in `ranges`."""
        if not self._filesystem.async_impl:
            return [self.read(key, start=start, end=end) for key, start, end in ranges]
        paths = [self._get_path(key) for key, _, _ in ranges]
        starts = [start for _, start, _ in ranges]
        ends = [end for _, _, end in ranges]
        with self._translate_errors(""):
            results = self._filesystem.cat_ranges(
                paths, starts, ends, batch_size=self.max_concurrent_requests, max_concurrency=1
            )
            for result in results:
                if isinstance(result, Exception) and not isinstance(result, FileNotFoundError):
                    raise result
        return [result if isinstance(result, bytes) else None for result in results]

    def open(self, key: str) -> IO[bytes]:
        """Open the file for random-access reading."""
        with self._translate_errors(key):
            return cast(IO[bytes], self._filesystem.open(self._get_path(key), "rb", block_size=_READ_BLOCK_BYTES))

    def fetch(self, key: str, scratch_directory: Path) -> Path | None:
        """Return the path of a local file, or of a remote file's cached copy in `scratch_directory`."""
        local_path = Path(self._get_path(key)) if self.is_local else scratch_directory / key
        if not self.is_local and not local_path.exists():
            with self._translate_errors(key), suppress(FileNotFoundError), _replace_atomically(local_path) as partial:
                self._filesystem.get_file(self._get_path(key), str(partial))
        return local_path if local_path.is_file() else None

    def write(self, key: str, content: bytes) -> None:
        """Create or replace the file atomically."""
        with self._translate_errors(key):
            if self.is_local:
                with _replace_atomically(Path(self._get_path(key))) as partial_path:
                    partial_path.write_bytes(content)
            else:
                self._filesystem.pipe_file(self._get_path(key), content)

    def upload(self, local_path: Path, key: str) -> None:
        """Create or replace the file atomically from `local_path`, which a local store moves instead of copying."""
        with self._translate_errors(key):
            if self.is_local:
                with _replace_atomically(Path(self._get_path(key))) as partial_path:
                    shutil.move(local_path, partial_path)
            else:
                self._filesystem.put_file(str(local_path), self._get_path(key))

    def copy_from(self, origin: "Store", key: str, scratch_directory: Path) -> None:
        """Create or replace the file atomically from `origin`'s: by a hard link or on the server, if possible."""
        if not self.is_local and self._filesystem is origin._filesystem:
            with self._translate_errors(key):
                self._filesystem.cp_file(origin._get_path(key), self._get_path(key))
        elif (path := origin.fetch(key, scratch_directory)) is None:
            raise TransientError(f"{origin.get_url(key)}: disappeared while it was copied", "try again")
        elif self.is_local and origin.is_local:
            with self._translate_errors(key), _replace_atomically(Path(self._get_path(key))) as partial_path:
                _link_or_copy(path, partial_path)
        else:
            self.upload(path, key)

    def remove(self, key: str) -> None:
        """Delete the file if it exists, and an intermediate's attempt directory if that is then empty."""
        with self._translate_errors(key), suppress(FileNotFoundError):
            self._filesystem.rm_file(self._get_path(key))
        # Other directories remain, because another worker may be about to write to them.
        if self.is_local and is_intermediate_key(key):
            with suppress(OSError):
                Path(self._get_path(key)).parent.rmdir()

    def remove_empty_directories(self, key: str) -> None:
        """Delete the empty directories at and under `key`. Object storage has none."""
        if not self.is_local:
            return
        for directory, _, _ in os.walk(self._get_path(key), topdown=False):
            with suppress(OSError):
                Path(directory).rmdir()

    def _get_path(self, key: str) -> str:
        return f"{self._root}/{key}".rstrip("/")

    def _get_local_size(self, key: str) -> int | None:
        """Return `get_size` with one system call, which for a regular file takes a fraction of fsspec's time."""
        try:
            status = os.stat(self._get_path(key))  # noqa: PTH116
        except OSError:
            return self.get_size(key)
        return status.st_size if stat.S_ISREG(status.st_mode) else self.get_size(key)

    def _prefetch_info(self, keys: Sequence[str]) -> None:
        if self.uri.startswith(_HUB_PREFIX):
            with self._translate_errors(""):
                self._filesystem.prefetch_info([self._get_path(key) for key in keys])

    def _is_special_file(self, entry: dict[str, Any]) -> bool:
        """Return whether `entry` is a FIFO, a socket or a device, or a link to one. Reading it could block."""
        if not self.is_local or entry["type"] in ("file", "directory"):
            return False
        path = Path(entry["name"])
        return path.exists() and not path.is_file() and not path.is_dir()

    def _is_directory(self, entry: dict[str, Any]) -> bool:
        return bool(entry["type"] == "directory" or (entry.get("islink") and self._filesystem.isdir(entry["name"])))

    @contextmanager
    def _translate_errors(self, key: str) -> Iterator[None]:
        url = self.get_url(key)
        try:
            yield
        except SplatlabelError:
            raise
        except (PermissionError, FileNotFoundError, FileExistsError, NotADirectoryError, IsADirectoryError) as error:
            remedy = "check that the directory or bucket exists and that you have access to it"
            raise InputError(f"{url}: {error}", remedy) from error
        except Exception as error:
            if is_disk_full(error):
                disk = "the disk" if self.is_local else "the disk of TMPDIR"
                raise TransientError(f"{url}: {disk} is full", "free some space") from error
            # Each fsspec back end propagates its own client's exceptions, which have no common base class.
            if type(error).__name__ in _CREDENTIAL_ERROR_NAMES:
                raise InputError(f"{url}: {error}", "set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY") from error
            raise TransientError(f"{url}: {error}", "try again once the storage is available") from error


def _link_or_copy(path: Path, new_path: Path) -> None:
    try:
        new_path.hardlink_to(path.resolve())
    except OSError:  # another file system, or one without hard links
        shutil.copyfile(path, new_path)


def _get_local_version(path: str | Path) -> FileVersion | None:
    """Follow symbolic links, which fsspec does not. No program can set the ctime back."""
    status = Path(path).stat()
    if stat.S_ISDIR(status.st_mode):
        return None
    return FileVersion(f"{status.st_size}:{status.st_mtime_ns}:{status.st_ctime_ns}:{status.st_ino}", status.st_ctime)


def _get_remote_version(entry: dict[str, Any]) -> FileVersion | None:
    if entry["type"] == "directory":
        return None
    # `version` is the Hub's blob id. On storage without a content tag, a unique tag prevents caching.
    content_tag = entry.get("ETag") or entry.get("etag") or entry.get("version") or uuid.uuid4().hex
    modified_at = entry.get("LastModified")
    return FileVersion(f"{entry['size']}:{content_tag}", modified_at.timestamp() if modified_at else 0)


def _get_basename(entry: dict[str, Any]) -> str:
    return str(entry["name"]).rstrip("/").rsplit("/", 1)[-1]


def _sort_visible_entries[T](entries: dict[str, T]) -> dict[str, T]:
    return {name: entries[name] for name in sorted(entries) if not name.startswith(".")}


def _open_remote_filesystem(uri: str) -> tuple[Any, str]:
    """Return the fsspec file system of `uri`, and the path within it."""
    if uri.startswith(_HUB_PREFIX):
        # `huggingface_hub` is slow to import, and not installed in every image.
        from splatlabel.common.storage.hub_filesystem import HubFileSystem

        filesystem = HubFileSystem(uri)
        return filesystem, filesystem.root
    return cast(tuple[Any, str], fsspec.core.url_to_fs(uri, use_listings_cache=False))


@contextmanager
def _replace_atomically(path: Path) -> Iterator[Path]:
    """Yield a hidden sibling path, which is renamed to `path` if the block succeeds."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial_path = path.with_name(f".{path.name}.{uuid.uuid4().hex}")
    try:
        yield partial_path
        partial_path.replace(path)
    finally:
        partial_path.unlink(missing_ok=True)
