"""Local execution of the pipeline, or of one stage, on many segments."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from splatlabel.common.device import DEVICE_TYPES, get_gpu_ids
from splatlabel.common.errors import InputError, SplatlabelError
from splatlabel.common.pipeline import segment_listing
from splatlabel.common.pipeline.records import Submission, get_utc_timestamp
from splatlabel.common.pipeline.segment_ids import validate_segment_id
from splatlabel.common.pipeline.supersessions import make_missing_segment_error
from splatlabel.common.progress import log
from splatlabel.common.scan.source import Source
from splatlabel.common.storage.store import Store
from splatlabel.discovery.duplicates import deduplicate_sources
from splatlabel.discovery.sources import discover_sources
from splatlabel.execution.batch_runner import BatchRunner, RunOptions, SegmentResult, make_failure_result
from splatlabel.execution.process_pool import run_in_processes
from splatlabel.state.segment_records import SegmentRecords

type _Discovery = tuple[dict[str, Source], list[SegmentResult]]
"""The sources by segment id, and a failure for each URI or id that gave none."""


def run(uris: Sequence[str], segments: Sequence[str], options: RunOptions) -> Iterator[SegmentResult]:
    """Yield the result of each scan at `uris`, or only of `segments`. Without `uris`, use their stored sources."""
    store = Store(options.out)
    _validate_arguments(store, segments, options)
    sources, failures = _discover_scans(store, uris, segments) if uris else _read_stored_sources(store, segments)
    yield from failures
    if len(sources) > 1 and not options.stage:
        _record_submission(store, list(sources), options)
    queue = [source for source in sources.values() if options.shard is None or source.segment in options.shard]
    if options.shard:
        log.info("shard %d/%d: %d of %d scans", options.shard.index, options.shard.count, len(queue), len(sources))
    if options.device in DEVICE_TYPES and min(options.job_count or 1, len(queue)) <= 1:
        yield from BatchRunner(store, options, refresh_sources=bool(uris)).run(queue)
    elif queue:
        yield from run_in_processes(queue, options, refresh_sources=bool(uris))


def _validate_arguments(store: Store, segments: Sequence[str], options: RunOptions) -> None:
    """Reject an unavailable device, catalog or reused store, or an invalid id, before any scan is processed."""
    get_gpu_ids(options.device)
    if options.job_count is not None and options.job_count < 1:
        raise InputError(f"jobs={options.job_count} is not positive", "give 1 or more")
    if options.reuse and not segment_listing.list_segments(Store(options.reuse)):
        raise segment_listing.make_not_a_store_error(options.reuse)
    for segment in segments:
        validate_segment_id(segment)
    if options.catalog:
        from splatlabel.catalog.client import CatalogRegistrar  # imports Rerun, which GPU images lack

        CatalogRegistrar(options.catalog, store)


def _discover_scans(store: Store, uris: Sequence[str], segments: Sequence[str]) -> _Discovery:
    discovered: list[Source] = []
    failures: list[SegmentResult] = []
    for uri in uris:
        errors: list[SplatlabelError] = []
        try:
            discovered += discover_sources(uri, segments, on_error=errors.append, excluded_uri=store.uri)
        except SplatlabelError as error:
            errors.append(error)
        failures += [_make_discovery_failure(uri, error) for error in errors]
    conflicts: list[SplatlabelError] = []
    sources = deduplicate_sources(discovered, conflicts.append)
    failures += [_make_discovery_failure(", ".join(uris), error) for error in conflicts]
    if failures:  # a requested segment may be in an unreadable source, so it is not also reported as missing
        return sources, failures
    for segment in dict.fromkeys(segments):
        if segment not in sources:
            missing_error = make_missing_segment_error(store, segment, ", ".join(uris))
            failures.append(_make_discovery_failure(segment, missing_error))
    return sources, failures


def _read_stored_sources(store: Store, segments: Sequence[str]) -> _Discovery:
    sources: dict[str, Source] = {}
    failures: list[SegmentResult] = []
    for segment in dict.fromkeys(segments):
        try:
            if (request := SegmentRecords(store, segment).known_request) is None:
                raise InputError(f"segment {segment} is not in {store.uri}", "give its SOURCE")
            sources[segment] = request.source
        except InputError as error:
            failures.append(_make_discovery_failure(segment, error))
    return sources, failures


def _make_discovery_failure(uri_or_segment: str, error: SplatlabelError) -> SegmentResult:
    return replace(make_failure_result(uri_or_segment, "ingest", error), is_discovery_failure=True)


def _record_submission(store: Store, segments: list[str], options: RunOptions) -> None:
    """Record `segments`, so that `status` counts those that have not started."""
    submission = Submission(
        segments=segments,
        preset=options.preset,
        overrides=options.overrides,
        target=None,
        submitted_at=get_utc_timestamp(),
    )
    if store.get_size(submission.key) is None:
        submission.write(store, submission.key)
