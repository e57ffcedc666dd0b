"""`splatlabel verify`: comparing the checksums of a labelled segment's published files with its manifests."""

import hashlib

from splatlabel.common.errors import InputError
from splatlabel.common.pipeline.records import Manifest, StoredFile
from splatlabel.common.storage.store import Store
from splatlabel.state.integrity import PUBLISHING_STAGES, REPAIR_REMEDY
from splatlabel.state.outcome import update_outcome
from splatlabel.state.segment_records import SegmentRecords

_READ_BLOCK_BYTES = 1 << 25


def verify_segment(store: Store, segment: str) -> list[InputError]:
    """Return an error for each damaged file, and record a failure of its stage so that the next run rebuilds it."""
    errors = []
    try:
        manifests = SegmentRecords(store, segment).manifests
    except InputError as error:
        return [error]
    for stage in PUBLISHING_STAGES:
        manifest = manifests.get(stage)
        stage_errors = [
            InputError(f"{store.get_url(file.key)}: missing, or its SHA-256 differs from {stage}.json", REPAIR_REMEDY)
            for file in (manifest.files.values() if manifest else ())
            if not _is_intact(store, file)
        ]
        if stage_errors and _record_failure(SegmentRecords(store, segment), stage, manifest, stage_errors[0]):
            errors += stage_errors
    return errors


def _is_intact(store: Store, file: StoredFile) -> bool:
    if store.get_size(file.key) != file.size:
        return False
    digest = hashlib.sha256()
    for start in range(0, file.size, _READ_BLOCK_BYTES):
        digest.update(store.read(file.key, start=start, end=min(start + _READ_BLOCK_BYTES, file.size)) or b"")
    return digest.hexdigest() == file.sha256


def _record_failure(records: SegmentRecords, stage: str, verified: Manifest | None, error: InputError) -> bool:
    """Record `error` and return true, unless a worker has been replacing the files of the `verified` manifest."""
    attempt = records.attempts.get(stage)
    is_running = attempt is not None and attempt.state == "running"
    if is_running or records.manifests.get(stage) != verified or records.request is None:
        return False
    records.begin_attempt(stage, records.request)  # `Segment.has_files` distrusts the files of an attempted stage
    records.fail_attempt(stage, records.request, str(error))
    update_outcome(records.store, records.segment)
    return True
