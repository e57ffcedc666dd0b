"""CRC-32 checksums of source files. A zip archive stores the same checksum, so its members need not be read."""

from pathlib import Path

from isal import isal_zlib

from splatlabel.common.errors import InputError
from splatlabel.common.storage.archive import Archive, ReadableStore

_READ_BLOCK_BYTES = 1 << 20


def compute_file_crc32(store: ReadableStore, key: str, download_directory: Path | None = None) -> int:
    """Return the CRC-32 of the file `key`.

    With `download_directory`, the file is streamed from disk and a remote one stays cached there. Without it, the file
    is read into memory, which takes one request.
    """
    if isinstance(store, Archive):
        return store.get_crc32(key)
    if download_directory is None:
        return int(isal_zlib.crc32(store.read(key) or b""))
    checksum = 0
    if (path := store.fetch(key, download_directory)) is None:
        raise InputError(f"{store.get_url(key)}: disappeared during the run", "copy it there again")
    try:
        with path.open("rb") as file:
            while block := file.read(_READ_BLOCK_BYTES):
                checksum = isal_zlib.crc32(block, checksum)
    except OSError as error:
        raise InputError(f"{store.get_url(key)}: {error.strerror}", "check that you have access to it") from error
    return checksum
