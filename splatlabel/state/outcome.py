"""A segment's outcome: the stored summary of its other records."""

from splatlabel.common.pipeline.records import Outcome, StageTiming
from splatlabel.common.pipeline.stage import Preset
from splatlabel.common.scan.source import Source
from splatlabel.common.storage.store import Store
from splatlabel.config.serialization import compute_recipe_hash
from splatlabel.config.settings import Overrides
from splatlabel.config.stages import STAGES
from splatlabel.state.request import derive_request
from splatlabel.state.segment import Segment
from splatlabel.state.segment_records import SegmentRecords

_MAX_WRITE_COUNT = 5


def compute_outcome(records: SegmentRecords) -> Outcome | None:
    """Return the outcome that `records` imply, or None for a segment without a request."""
    if (request := records.known_request) is None:
        return None
    segment = Segment(records, request)
    completed = segment.get_completed_manifests()
    skipping_stage = segment.get_skipping_stage()
    stage_names = list(STAGES)
    if skipping_stage:
        stage_names = stage_names[: stage_names.index(skipping_stage) + 1]
    attempts = {name: records.attempts[name] for name in stage_names if name in records.attempts}
    outcome = Outcome(
        status=(None if attempts else segment.get_final_status()) or "unfinished",
        stage=next((name for name in stage_names if name in attempts or name not in completed), stage_names[-1]),
        request=request,
        recipe=compute_recipe_hash(request.preset, request.overrides, request.overrides),
        done={
            name: StageTiming.model_validate(manifest, from_attributes=True)
            for name, manifest in completed.items()
            if name not in attempts
        },
        running=[name for name, attempt in attempts.items() if attempt.state == "running"],
    )
    for name, attempt in attempts.items():
        if attempt.state == "failed":
            failure = {"reason": attempt.reason, "request": attempt.request, "failed_at": attempt.failed_at}
            return outcome.model_copy(update={"status": "failed", "stage": name, **failure})
    if skipping_stage and outcome.status == "skipped":
        return outcome.model_copy(update={"reason": completed[skipping_stage].skipped})
    return outcome


def update_outcome(store: Store, segment: str) -> Outcome | None:
    """Recompute the segment's outcome, and store it if it changed.

    Concurrent stages both write it. Each rereads the records after writing, so the last write is correct.
    """
    for _ in range(_MAX_WRITE_COUNT):
        records = SegmentRecords(store, segment)
        outcome = compute_outcome(records)
        if outcome is None or outcome == records.outcome:
            break
        outcome.save(store, segment, "outcome")
    return outcome


def is_finished(
    outcome: Outcome | None, preset: Preset | None, overrides: Overrides, *, source: Source | None = None
) -> bool:
    """Return whether the final status in `outcome` also holds for a new request, without reading any manifest.

    `source` is the scan as just discovered. Without it, the scan is assumed to be unchanged.
    """
    if outcome is None or outcome.request is None or not outcome.is_final:
        return False
    stored = outcome.request
    request = derive_request(stored, source or stored.source, preset, overrides)
    if _has_source_changed(stored.source, request.source):
        return False
    return outcome.recipe == compute_recipe_hash(request.preset, request.overrides, stored.overrides)


def _has_source_changed(stored: Source, current: Source) -> bool:
    """Compare the fields that both have: discovery gives a corpus's scan a size but no content id."""
    value_pairs = ((stored.content_id, current.content_id), (stored.size_bytes, current.size_bytes))
    return any(old and new and old != new for old, new in value_pairs)
