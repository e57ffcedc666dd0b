"""Reading a segment's records, and writing its request and attempts."""

from splatlabel.common.concurrency import parallel_map
from splatlabel.common.pipeline.records import (
    Attempt,
    Manifest,
    Outcome,
    Record,
    RunRequest,
    SourceRecord,
    get_utc_timestamp,
)
from splatlabel.common.storage.keys import get_record_key, get_segment_directory
from splatlabel.common.storage.store import Store
from splatlabel.config.stages import STAGES

_ATTEMPT_SUFFIX = ".attempt"
_RECORD_TYPES: dict[str, type[Record]] = {
    "request": RunRequest,
    "source": SourceRecord,
    "outcome": Outcome,
    **dict.fromkeys(STAGES, Manifest),
    **{name + _ATTEMPT_SUFFIX: Attempt for name in STAGES},
}


class SegmentRecords:
    """A snapshot of a segment's records, with the changes that this worker has made since."""

    def __init__(self, store: Store, segment: str) -> None:
        self.store = store
        self.segment = segment
        directory = get_segment_directory(segment)
        listed_keys = {f"{directory}/{file_name}" for file_name in store.list_sizes(directory)}
        # A stage that finishes meanwhile must be seen as running or as complete, never as neither. Attempts are
        # therefore read first, and a stage with an attempt has its manifest read even if that was not listed.
        names = [
            name
            for name in _RECORD_TYPES
            if listed_keys & {get_record_key(segment, name), get_record_key(segment, name + _ATTEMPT_SUFFIX)}
        ]
        records = self._load_records([name for name in names if _RECORD_TYPES[name] is Attempt])
        records |= self._load_records([name for name in names if _RECORD_TYPES[name] is not Attempt])
        self.request = _filter_by_type(records, RunRequest).get("request")
        self.source_record = _filter_by_type(records, SourceRecord).get("source")
        self.outcome = _filter_by_type(records, Outcome).get("outcome")
        self.manifests = _filter_by_type(records, Manifest)
        self.attempts = _filter_by_type(records, Attempt)

    @property
    def known_request(self) -> RunRequest | None:
        """The stored request, or else that of an attempt which failed before its request was stored."""
        return self.request or next((attempt.request for attempt in self.attempts.values()), None)

    def get_attempt_count(self, stage: str) -> int:
        return self.attempts[stage].tries if stage in self.attempts else 0

    def get_crash_count(self, stage: str) -> int:
        """Return how many attempts were killed. One still marked `running` counts; one that was stopped does not."""
        attempt = self.attempts.get(stage)
        return attempt.deaths + (attempt.state == "running") if attempt else 0

    def set_request(self, request: RunRequest) -> None:
        """Store `request`, and reset the attempts of other requests, whose failures do not apply to it."""
        if request == self.request:
            return
        for stage, attempt in list(self.attempts.items()):
            if attempt.request != request:
                self._save_attempt(stage, Attempt(state="stopped", request=request, tries=min(attempt.tries, 1)))
        request.save(self.store, self.segment, "request")
        self.request = request

    def set_source_record(self, record: SourceRecord) -> None:
        record.save(self.store, self.segment, "source")
        self.source_record = record

    def begin_attempt(self, stage: str, request: RunRequest) -> None:
        attempt = Attempt(
            state="running",
            request=request,
            tries=self.get_attempt_count(stage) + 1,
            deaths=self.get_crash_count(stage),
        )
        self._save_attempt(stage, attempt)

    def stop_attempt(self, stage: str) -> None:
        if stage in self.attempts:
            self._save_attempt(stage, self.attempts[stage].model_copy(update={"state": "stopped"}))

    def fail_attempt(self, stage: str, request: RunRequest, reason: str) -> None:
        attempt = Attempt(
            state="failed",
            request=request,
            reason=reason,
            failed_at=get_utc_timestamp(),
            tries=self.get_attempt_count(stage),
        )
        self._save_attempt(stage, attempt)

    def clear_attempt(self, stage: str) -> None:
        if self.attempts.pop(stage, None):
            self.store.remove(get_record_key(self.segment, stage + _ATTEMPT_SUFFIX))

    def _load_records(self, names: list[str]) -> dict[str, Record | None]:
        def load_record(name: str) -> Record | None:
            return _RECORD_TYPES[name].load(self.store, self.segment, name)

        records = parallel_map(load_record, names, max_workers=self.store.max_concurrent_requests)
        return dict(zip(names, records, strict=True))

    def _save_attempt(self, stage: str, attempt: Attempt) -> None:
        self.attempts[stage] = attempt
        attempt.save(self.store, self.segment, stage + _ATTEMPT_SUFFIX)


def _filter_by_type[R: Record](records: dict[str, Record | None], record_type: type[R]) -> dict[str, R]:
    """Return the records of `record_type`. Attempts are keyed by stage name."""
    return {
        name.removesuffix(_ATTEMPT_SUFFIX): record
        for name, record in records.items()
        if isinstance(record, record_type)
    }
