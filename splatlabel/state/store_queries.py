"""Queries over all the segments of a store."""

from collections.abc import Iterable

from splatlabel.common.concurrency import parallel_map
from splatlabel.common.errors import InputError
from splatlabel.common.pipeline.records import Outcome, Submission
from splatlabel.common.pipeline.segment_listing import read_stored_outcomes
from splatlabel.common.storage import keys
from splatlabel.common.storage.store import Store
from splatlabel.state.outcome import compute_outcome
from splatlabel.state.segment_records import SegmentRecords


def read_outcomes(store: Store, segments: Iterable[str]) -> dict[str, Outcome]:
    """Return the outcome of each of `segments` that has one, normally with one storage request per segment."""
    segment_ids = list(segments)
    stored = read_stored_outcomes(store, segment_ids)
    incomplete_ids = [segment for segment in segment_ids if segment not in stored or not stored[segment].request]
    recomputed = parallel_map(
        lambda segment: _recompute_outcome(store, segment, stored.get(segment)),
        incomplete_ids,
        max_workers=store.max_concurrent_requests,
    )
    outcomes = stored | dict(zip(incomplete_ids, recomputed, strict=True))
    return {segment: outcome for segment in segment_ids if (outcome := outcomes[segment])}


def _recompute_outcome(store: Store, segment: str, stored: Outcome | None) -> Outcome | None:
    # Either a worker was killed before it wrote the outcome, or a record was unreadable and may have been repaired.
    try:
        return compute_outcome(SegmentRecords(store, segment)) or stored
    except InputError as error:
        return Outcome(status="failed", stage="ingest", reason=str(error))


def read_submissions(store: Store) -> list[Submission]:
    """Return the store's submissions, oldest first."""
    file_names = [name for name in store.list_sizes(keys.SUBMISSIONS) if name.endswith(".json")]
    record_keys = [keys.get_submission_key(name.removesuffix(".json")) for name in file_names]
    submissions = map(Submission.parse, store.read_many(record_keys), map(store.get_url, record_keys))
    return sorted(filter(None, submissions), key=lambda submission: submission.submitted_at)
