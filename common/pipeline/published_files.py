"""Ownership of a segment's files that have fixed keys: its layers, splats, preview and index."""

import hashlib
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path

from splatlabel.common.errors import InputError
from splatlabel.common.pipeline.records import Manifest, Record
from splatlabel.common.storage import ownership
from splatlabel.common.storage.keys import get_signatures_key
from splatlabel.common.storage.ownership import ExistingFile, FileSignature
from splatlabel.common.storage.store import Store

_SIGNATURE_HEAD_BYTES = 1024
_MAX_SIGNATURES_PER_KEY = 4
_MAX_WRITE_COUNT = 5
_STAGES_WITH_CHECKSUMS = ("ingest", "fit", "evaluate", "publish")
"""The stages whose manifests have the checksum of a published file, or of the intermediate that it is a copy of."""


class _SignatureRecord(Record):
    signatures: dict[str, list[FileSignature]]
    """By key, those of the latest uploads, oldest first. An upload is recorded before it starts."""


class PublishedFiles:
    """A file is owned if it has a recorded signature or a marker, or if a manifest has its checksum.

    For a key without signatures, as in an older store or after the records were deleted, its format also decides.
    """

    def __init__(self, store: Store, segment: str) -> None:
        self._store = store
        self._segment = segment
        self._record_key = get_signatures_key(segment)
        self._signatures = self._load_signatures()
        self._current_signatures: dict[str, FileSignature] = {}
        """Those of the files that were checked, by key."""

    def require_replaceable(self, keys: Iterable[str]) -> None:
        """Raise `InputError` if any of `keys` is a foreign file."""
        ownership.require_replaceable(self._store, keys, self._is_owned)

    def remove_owned_files(self, keys: Iterable[str]) -> None:
        ownership.remove_owned_files(self._store, keys, self._is_owned)

    def reserve_keys(self, paths_by_key: Mapping[str, Path]) -> None:
        """Check that the keys may be replaced, and record the signatures of the local files that will replace them."""
        self.require_replaceable(paths_by_key)
        # The file in place stays recorded, since the upload may be interrupted before it replaces that file.
        required_signatures = {
            key: list(filter(None, [self._current_signatures.get(key), _compute_signature(path)]))
            for key, path in paths_by_key.items()
        }
        self._record_signatures(required_signatures)

    def _record_signatures(self, required: Mapping[str, list[FileSignature]]) -> None:
        """Merge `required` into the record. It is reread after each write, as a concurrent worker may replace it."""
        for _ in range(_MAX_WRITE_COUNT):
            recorded = self._load_signatures()
            if all(set(signatures) <= set(recorded.get(key, ())) for key, signatures in required.items()):
                return
            for key, signatures in required.items():
                older_signatures = [signature for signature in recorded.get(key, ()) if signature not in signatures]
                recorded[key] = [*older_signatures, *signatures][-_MAX_SIGNATURES_PER_KEY:]
            _SignatureRecord(signatures=recorded).write(self._store, self._record_key)

    def _load_signatures(self) -> dict[str, list[FileSignature]]:
        """Return the recorded signatures. A damaged record counts as missing."""
        with suppress(InputError):
            if record := _SignatureRecord.parse(self._store.read(self._record_key), self._record_key):
                return record.signatures
        return {}

    def _is_owned(self, file: ExistingFile) -> bool:
        signature = file.compute_signature(_SIGNATURE_HEAD_BYTES)
        self._current_signatures[file.key] = signature
        if _matches_any(signature, self._signatures.get(file.key, ())):
            return True
        from splatlabel.common.pipeline import recognition  # imports PyArrow and OpenCV, which are slow to load

        if recognition.has_marker(file, self._segment):
            return True
        recorded_signatures = self._load_signatures().get(file.key, ())  # a concurrent worker may have added one
        if recorded_signatures:
            return _matches_any(signature, recorded_signatures) or self._has_recorded_checksum(file)
        return recognition.has_expected_format(file, self._segment) or self._has_recorded_checksum(file)

    def _has_recorded_checksum(self, file: ExistingFile) -> bool:
        """Return whether a manifest has the SHA-256 of `file`. It is read only if a manifest has its size."""
        manifests = filter(None, (Manifest.load(self._store, self._segment, name) for name in _STAGES_WITH_CHECKSUMS))
        stored_files = (stored for manifest in manifests for stored in manifest.files.values())
        checksums = {stored.sha256 for stored in stored_files if stored.size == file.size}
        return bool(checksums) and hashlib.sha256(file.read_head(file.size)).hexdigest() in checksums


def _matches_any(signature: FileSignature, recorded_signatures: Iterable[FileSignature]) -> bool:
    """Compare only the head, and accept a smaller size, so that a corrupt or truncated file can be rebuilt."""
    return any(
        signature.head_hash == recorded.head_hash and signature.size <= recorded.size
        for recorded in recorded_signatures
    )


def _compute_signature(path: Path) -> FileSignature:
    with path.open("rb") as file:
        return FileSignature.from_head(file.read(_SIGNATURE_HEAD_BYTES), path.stat().st_size)
