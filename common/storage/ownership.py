"""Guards against replacing or deleting a foreign file: one that splatlabel did not write.

Every write to a key that a user could also choose goes through `require_replaceable`, and every deletion of one through
`remove_owned_files`. Ownership is decided by content, never by key alone: a file either contains a marker, or matches a
`FileSignature` that was recorded for it. Neither needs more than a ranged read.
"""

import hashlib
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, Self

from splatlabel.common.concurrency import parallel_map
from splatlabel.common.errors import InputError
from splatlabel.common.storage.store import Store

_HASH_LENGTH = 16


@dataclass(frozen=True)
class ExistingFile:
    """A file that is not empty. Reads return no bytes if it has been deleted since."""

    store: Store
    key: str
    size: int

    def read_head(self, byte_count: int) -> bytes:
        return self.read_range(0, min(byte_count, self.size))

    def read_tail(self, byte_count: int) -> bytes:
        return self.read_range(max(0, self.size - byte_count), self.size)

    def read_range(self, start: int, end: int) -> bytes:
        return self.store.read(self.key, start=start, end=end) or b""

    def compute_signature(self, head_byte_count: int) -> "FileSignature":
        return FileSignature.from_head(self.read_head(head_byte_count), self.size)


class FileSignature(NamedTuple):
    size: int
    head_hash: str
    """A prefix of the SHA-256 of the file's first bytes."""

    @classmethod
    def from_head(cls, head: bytes, size: int) -> Self:
        return cls(size, hashlib.sha256(head).hexdigest()[:_HASH_LENGTH])


type OwnershipPredicate = Callable[[ExistingFile], bool]
"""Returns whether splatlabel wrote the file."""


def require_replaceable(
    store: Store, keys: Iterable[str], is_owned: OwnershipPredicate, *, option: str = "--out"
) -> None:
    """Raise `InputError` if any of `keys` is a foreign file. An empty file, as `mktemp` creates, may be replaced.

    `option` is the command-line option that determines the files' location.
    """
    foreign_keys = [key for key, owned in _classify_files(store, keys, is_owned).items() if not owned]
    if foreign_keys:
        others = f" (likewise {len(foreign_keys) - 1} more)" if len(foreign_keys) > 1 else ""
        raise InputError(
            f"{store.get_url(foreign_keys[0])}: it would be replaced, but its content is not splatlabel's{others}",
            f"move or delete it, or choose another {option}",
        )


def remove_owned_files(store: Store, keys: Iterable[str], is_owned: OwnershipPredicate) -> None:
    """Delete those of `keys` that splatlabel wrote."""
    owned_keys = [key for key, owned in _classify_files(store, keys, is_owned).items() if owned]
    list(parallel_map(store.remove, owned_keys, max_workers=store.max_concurrent_requests))


def open_local_output(path: Path) -> tuple[Store, str]:
    """Return the store and key of the file at `path`. A symbolic link is followed, so that it is not replaced."""
    target = path.expanduser().resolve()
    if target.is_dir():
        raise InputError(f"{path}: it is a directory", "give the path of a file")
    return Store(str(target.parent)), target.name


def find_file(store: Store, key: str) -> ExistingFile | None:
    """Return the file at `key`, or None if it is missing or empty."""
    size = store.get_size(key)
    return ExistingFile(store, key, size) if size else None


def _classify_files(store: Store, keys: Iterable[str], is_owned: OwnershipPredicate) -> dict[str, bool]:
    """Return whether each file is owned, by key. Missing and empty files are omitted."""

    def classify_file(key: str) -> bool | None:
        while file := find_file(store, key):
            if is_owned(file):
                return True
            # Otherwise a concurrent worker replaced or deleted the file between the requests.
            if find_file(store, key) == file:
                return False
        return None

    ordered_keys = list(keys)
    results = parallel_map(classify_file, ordered_keys, max_workers=store.max_concurrent_requests)
    return {key: owned for key, owned in zip(ordered_keys, results, strict=True) if owned is not None}
