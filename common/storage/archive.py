"""Read-only access to a zip archive as a directory. No member is ever extracted under its own name."""

import hashlib
import lzma
import shutil
import tempfile
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from copy import copy
from pathlib import Path
from typing import IO, Self

from splatlabel.common.errors import InputError, TransientError
from splatlabel.common.storage.store import DirectoryListing, Store

ARCHIVE_SUFFIXES = (".zip", ".r3d")
MAX_ENTRIES = 2_000_000
MAX_UNPACKED_BYTES = 500 * 10**9
_MAX_COMPRESSION_RATIO = 100  # video and images barely compress
_RATIO_CHECK_MIN_BYTES = 10**9
_UTF8_FLAG = 0x800
_CORRUPTION_ERRORS = (zipfile.BadZipFile, zlib.error, lzma.LZMAError, EOFError, ValueError, OverflowError, RuntimeError)


class Archive:
    """One directory of a zip archive, with the read methods of `Store`."""

    is_local = False
    max_concurrent_requests = 1

    def __init__(self, file: IO[bytes], uri: str) -> None:
        self.uri = uri
        self._archive_uri = uri
        self._prefix = ""
        try:
            self._zip_file = zipfile.ZipFile(file)
        except _CORRUPTION_ERRORS as error:
            raise InputError(f"{uri}: truncated, or not a zip archive", "export or copy it again") from error
        self._check_limits()
        self._members: dict[str, zipfile.ZipInfo] = {}
        self._listings: dict[str, DirectoryListing] = {}
        for member in self._zip_file.infolist():
            self._index_member(member)

    def get_url(self, key: str) -> str:
        return f"{self.uri}/{key}".rstrip("/")

    def get_subdirectory(self, key: str) -> Self:
        subdirectory = copy(self)
        subdirectory.uri = self.get_url(key)
        subdirectory._prefix = self._get_path(key)
        return subdirectory

    def list_entries(self, key: str = "") -> DirectoryListing:
        return dict(sorted(self._listings.get(self._get_path(key), {}).items()))

    def list_sizes(self, key: str = "") -> dict[str, int]:
        return {name: size or 0 for name, size in self.list_entries(key).items()}

    def get_size(self, key: str) -> int | None:
        member = self._members.get(self._get_path(key))
        return member.file_size if member else None

    def get_crc32(self, key: str) -> int:
        """Return the CRC-32 of an existing member, from the central directory."""
        return self._members[self._get_path(key)].CRC

    def read(self, key: str, *, start: int | None = None) -> bytes | None:
        if self.get_size(key) is None:
            return None
        with self._open_member(key) as member:
            member.seek(start or 0)
            return member.read()

    def open(self, key: str) -> IO[bytes]:
        """Return a temporary copy, since each backward seek would decompress the member from its start."""
        extracted = tempfile.TemporaryFile()  # noqa: SIM115 - the caller owns it
        with self._open_member(key) as member:
            shutil.copyfileobj(member, extracted)
        extracted.seek(0)
        return extracted

    def fetch(self, key: str, scratch_directory: Path) -> Path | None:
        if self.get_size(key) is None:
            return None
        local_path = scratch_directory / hashlib.sha256(self.get_url(key).encode()).hexdigest()
        if not local_path.exists():
            scratch_directory.mkdir(parents=True, exist_ok=True)
            partial_path = local_path.with_suffix(".part")
            with self._open_member(key) as member, partial_path.open("wb") as partial_file:
                shutil.copyfileobj(member, partial_file)
            partial_path.replace(local_path)
        return local_path

    def _get_path(self, key: str) -> str:
        return f"{self._prefix}/{key}".strip("/")

    def _check_limits(self) -> None:
        members = self._zip_file.infolist()
        if len(members) > MAX_ENTRIES or sum(member.file_size for member in members) > MAX_UNPACKED_BYTES:
            limit = f"{MAX_ENTRIES:,} files or {MAX_UNPACKED_BYTES // 10**9} GB unpacked"
            raise InputError(f"{self.uri}: exceeds the limit of {limit}", "unzip it, or zip each capture separately")
        for member in members:
            if not 0 <= member.header_offset < self._zip_file.start_dir:
                raise InputError(f"{self.uri}: part of the archive is missing", "export or copy it again")
            if member.file_size > max(_RATIO_CHECK_MIN_BYTES, _MAX_COMPRESSION_RATIO * member.compress_size):
                raise InputError(
                    f"{self.uri}: {member.filename!r} expands to over {_MAX_COMPRESSION_RATIO} times its size",
                    "zip the capture without that file",
                )

    def _index_member(self, member: zipfile.ZipInfo) -> None:
        name = member.filename
        if not member.flag_bits & _UTF8_FLAG:
            with suppress(UnicodeError):  # macOS writes UTF-8 names without setting the flag
                name = name.encode("cp437").decode()
        parts = [part for part in name.replace("\\", "/").split("/") if part not in ("", ".")]
        if not parts or any(part.startswith(".") or part == "__MACOSX" for part in parts):
            return
        for depth, part in enumerate(parts):
            self._listings.setdefault("/".join(parts[:depth]), {})[part] = None
        if not name.endswith(("/", "\\")):
            self._members["/".join(parts)] = member
            self._listings["/".join(parts[:-1])][parts[-1]] = member.file_size

    @contextmanager
    def _open_member(self, key: str) -> Iterator[IO[bytes]]:
        try:
            with self._zip_file.open(self._members[self._get_path(key)]) as member:
                yield member
        except _CORRUPTION_ERRORS as error:
            raise InputError(
                f"{self.get_url(key)}: damaged, encrypted, or compressed with an unsupported method",
                f"copy {self._archive_uri} again, or unzip it",
            ) from error
        except Exception as error:  # raised by the storage client or the scratch disk
            remedy = "try again once the storage and TMPDIR are available"
            raise TransientError(f"{self.get_url(key)}: {error}", remedy) from error


type ReadableStore = Store | Archive


def is_archive(name: str) -> bool:
    return name.lower().endswith(ARCHIVE_SUFFIXES)


def open_child(parent: ReadableStore, key: str, scratch_directory: Path | None = None) -> ReadableStore:
    """Open the directory or zip archive at `key`.

    A remote archive is downloaded to `scratch_directory` if that is given, and read with range requests otherwise.
    """
    if not is_archive(key) or parent.get_size(key) is None:
        return parent.get_subdirectory(key)
    local_path = parent.fetch(key, scratch_directory) if scratch_directory else None
    return Archive(local_path.open("rb") if local_path else parent.open(key), parent.get_url(key))


def split_archive_uri(uri: str) -> tuple[str, list[str]]:
    """Return the URI of the directory with the outermost archive in `uri`, and the path components from there on.

    Without an archive, return the normalised `uri` and no components.
    """
    store = Store(uri)
    parts = store.uri.split("/")
    root_length = 1 if store.is_local else 3  # skips the scheme and the bucket
    archive_index = next((index for index in range(root_length, len(parts)) if is_archive(parts[index])), len(parts))
    return "/".join(parts[:archive_index]) or "/", parts[archive_index:]


def open_uri(uri: str, scratch_directory: Path | None = None) -> ReadableStore:
    """Open the directory at `uri`, which may pass through nested archives: `scans.zip/kitchen.r3d`."""
    parent_uri, archive_path = split_archive_uri(uri)
    directory: ReadableStore = Store(parent_uri)
    for part in archive_path:
        directory = open_child(directory, part, scratch_directory)
    return directory
