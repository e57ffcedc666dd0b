"""A scan's export directory, and the record of the files that exports have written to it."""

from collections.abc import Iterator
from contextlib import contextmanager

from pydantic import Field

from splatlabel.common.pipeline.records import Record
from splatlabel.common.storage import ownership
from splatlabel.common.storage.ownership import ExistingFile, FileSignature
from splatlabel.common.storage.store import Store

_RECORD_KEY = ".splatlabel-export.json"
_SIGNATURE_HEAD_BYTES = 1 << 22  # the whole of an image or JSON file


class _ExportRecord(Record):
    fingerprint: str
    """Identifies the run that published the exported labels."""
    files: list[str]
    signatures: dict[str, FileSignature] = Field(default_factory=dict)
    """By key. A file has none if its export was killed, or was made by an older version. Its key then decides."""


class ExportDirectory:
    def __init__(self, store: Store, fingerprint: str) -> None:
        """`fingerprint` identifies the run whose labels will be exported."""
        self._store = store
        self._fingerprint = fingerprint
        # Listed before the record is read, so that it has every listed file of a concurrent export.
        self._existing_keys = set(store.find_files(""))
        record = _ExportRecord.parse(store.read(_RECORD_KEY), store.get_url(_RECORD_KEY))
        self._is_from_other_run = record is not None and record.fingerprint != fingerprint
        signatures = {key: record.signatures.get(key) for key in record.files} if record else {}
        self._signatures = {key: signatures[key] for key in self._existing_keys.intersection(signatures)}
        """By the key of each exported file."""

    @contextmanager
    def reserve_keys(self, keys: set[str]) -> Iterator[None]:
        """Allow `write` for `keys`, unless one is a foreign file. Files exported from another run are deleted."""
        ownership.require_replaceable(self._store, sorted(keys & self._existing_keys), self._is_exported)
        if self._is_from_other_run:
            ownership.remove_owned_files(self._store, self._signatures, self._is_exported)
            self._signatures = {}
        self._save_record(self._signatures | dict.fromkeys(keys))
        try:
            yield
        finally:
            self._save_record(self._signatures)

    def has_exported_file(self, key: str) -> bool:
        return key in self._signatures

    def write(self, key: str, content: bytes) -> None:
        self._signatures[key] = None  # an interrupted write leaves either version
        self._store.write(key, content)
        self._signatures[key] = FileSignature.from_head(content[:_SIGNATURE_HEAD_BYTES], len(content))

    def _is_exported(self, file: ExistingFile) -> bool:
        if file.key not in self._signatures:
            return False
        signature = self._signatures[file.key]
        return signature is None or signature == file.compute_signature(_SIGNATURE_HEAD_BYTES)

    def _save_record(self, signatures: dict[str, FileSignature | None]) -> None:
        known_signatures = {key: signature for key, signature in sorted(signatures.items()) if signature}
        record = _ExportRecord(fingerprint=self._fingerprint, files=sorted(signatures), signatures=known_signatures)
        record.write(self._store, _RECORD_KEY)
