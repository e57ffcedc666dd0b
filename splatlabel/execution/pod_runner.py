"""Execution of one stage on one batch, as a step of an Argo Workflow.

A pod runs unattended, so it records every failure. Argo starts the next stage regardless of failures and restarts a
killed pod, so each pod determines from the store which segments of its batch it can still process.
"""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import override

from splatlabel.common.device import has_sticky_cuda_error
from splatlabel.common.errors import DeviceError, InputError, SplatlabelError, TransientError
from splatlabel.common.pipeline.records import Outcome, RunRequest
from splatlabel.common.pipeline.segment_ids import validate_segment_id
from splatlabel.common.pipeline.stage import Preset, Stage
from splatlabel.common.pipeline.supersessions import read_supersession
from splatlabel.common.scan.source import Source
from splatlabel.common.storage.store import Store
from splatlabel.config import presets
from splatlabel.config.stages import STAGES, get_ancestors
from splatlabel.discovery.sources import discover_sources
from splatlabel.execution.batch_runner import (
    BatchRunner,
    RunOptions,
    SegmentResult,
    make_failure_result,
    make_superseded_result,
)
from splatlabel.state.segment import Segment
from splatlabel.state.segment_records import SegmentRecords

MAX_CRASH_COUNT = 3


def run_pod_batch(uri: str, segments: Sequence[str], options: RunOptions) -> Iterator[SegmentResult]:
    """Run `options.stage` on `segments` of the source `uri`, which may be empty if the store has their requests."""
    runner = _PodRunner(Store(options.out), options, uri)
    return runner.run_batch([validate_segment_id(segment) for segment in segments])


class _PodRunner(BatchRunner):
    def __init__(self, store: Store, options: RunOptions, source_uri: str) -> None:
        assert options.stage
        super().__init__(store, options, refresh_sources=bool(source_uri) and options.stage in ("ingest", "select"))
        self._stage = options.stage
        self._source_uri = source_uri

    def run_batch(self, segments: list[str]) -> Iterator[SegmentResult]:
        records: dict[str, SegmentRecords] = {}
        for segment in segments:
            try:
                records[segment] = SegmentRecords(self.store, segment)
            except InputError as error:
                yield self._report_unreadable_record(segment, error)
        sources, discovery_error = self._find_sources(records)
        for segment in records:
            if segment not in sources:
                yield self._report_missing_source(segment, discovery_error)
        # A segment that crashed the previous pod runs last, so that it cannot starve the others.
        queue = sorted(sources.values(), key=lambda source: records[source.segment].get_attempt_count(self._stage))
        for processed_count, result in enumerate(self.run(queue), 1):
            yield result
            is_unexpected_failure = result.exit_code == SplatlabelError.exit_code
            if is_unexpected_failure and processed_count < len(queue) and has_sticky_cuda_error(self.options.device):
                raise TransientError(
                    "a failed kernel left the CUDA context unusable", "run the rest of the batch in a new pod"
                )

    @override
    def get_default_preset(self) -> Preset:
        """Return the GPU's default on every node, so that CPU and GPU pods agree."""
        return presets.get_default_preset("cuda")

    @override
    def get_requested_preset(self, stored: RunRequest) -> Preset | None:
        """Return the submitted preset unchanged: the Workflow as a whole acts as `run` does."""
        return self.options.preset

    @override
    def should_rebuild_intermediates(self) -> bool:
        return False

    @override
    def can_extract_images(self) -> bool:
        """Leave that to the pod of `select`, because the pods of later stages run concurrently."""
        return False

    @override
    def plan_stages(self, segment: Segment, stages: list[Stage]) -> list[Stage]:
        for name in get_ancestors(stages[0]):
            if name in segment.records.attempts:
                raise InputError(f"{segment.id}: `{name}` gave no result", "run it again", upstream=name)
        return super().plan_stages(segment, stages)

    @override
    def update_stage(self, segment: Segment, stage: Stage, scratch_directory: Path) -> None:
        if (crash_count := segment.records.get_crash_count(stage.name)) >= MAX_CRASH_COUNT:
            raise SplatlabelError(
                f"{segment.id}: `{stage.name}` was killed {crash_count} times: out of memory, hung, or a crash",
                "see the pod's log, or raise the stage's memoryGb in the chart",
            )
        super().update_stage(segment, stage, scratch_directory)

    @override
    def handle_failure(self, source: Source, stage: str, error: SplatlabelError, *, started: bool) -> SegmentResult:
        if isinstance(error, DeviceError):
            error = TransientError(error.cause, error.remedy)
        try:
            records = SegmentRecords(self.store, source.segment)
            if failed_stage := _find_failed_ancestor(records, stage):
                error = InputError(
                    f"{source.segment}: left out, as `{failed_stage}` failed", "see `splatlabel status` for the reason"
                )
                return make_failure_result(source.segment, stage, error)
            if error.upstream and not started:
                if records.outcome and records.outcome.is_final:  # nothing was changed, so the outcome still holds
                    return make_failure_result(source.segment, stage, error)
                remedy = f"{error.remedy} (if a pod was to do that, see its log, or its events if it never started)"
                error = InputError(error.cause, remedy, upstream=error.upstream)
            self._record_failure(records, source, stage, error)
        except TransientError as store_error:
            error = store_error  # its exit code makes Argo retry, and the retry can record the original cause
        except SplatlabelError:
            pass  # a retry could not record the failure either, so report the original error
        return make_failure_result(source.segment, stage, error)

    def _find_sources(self, records: dict[str, SegmentRecords]) -> tuple[dict[str, Source], SplatlabelError | None]:
        """Return the sources by segment id, and the error to report for a segment that has none."""
        if not self.refresh_sources or not records:
            requests = {segment: segment_records.known_request for segment, segment_records in records.items()}
            stored_sources = {segment: request.source for segment, request in requests.items() if request}
            return stored_sources, InputError("no pod has read this scan", "see the logs of `ingest` and `select`")
        errors: list[SplatlabelError] = []
        try:
            sources = discover_sources(
                self._source_uri, list(records), on_error=errors.append, excluded_uri=self.store.uri
            )
        except SplatlabelError as error:
            return {}, error
        sources_by_segment = {source.segment: source for source in sources}
        return sources_by_segment, max(errors, key=lambda error: error.exit_code, default=None)

    def _report_missing_source(self, segment: str, discovery_error: SplatlabelError | None) -> SegmentResult:
        if successor := read_supersession(self.store, segment).successor:  # it was edited after its submission
            return make_superseded_result(segment, successor)
        placeholder = Source(kind="corpus", uri=self._source_uri, segment=segment)
        error = discovery_error or InputError(
            f"segment {segment} is not in {self._source_uri or self.store.uri}", "check the id"
        )
        return self.handle_failure(placeholder, "ingest", error, started=False)

    def _report_unreadable_record(self, segment: str, error: InputError) -> SegmentResult:
        """Store the failure directly as the outcome, since an attempt requires readable records."""
        result = make_failure_result(segment, self._stage, error)
        with suppress(SplatlabelError):
            Outcome.load(self.store, segment, "outcome")  # raises if the outcome is the unreadable record
            result.outcome.save(self.store, segment, "outcome")
        return result


def _find_failed_ancestor(records: SegmentRecords, stage: str) -> str | None:
    failed_stages = {name for name, attempt in records.attempts.items() if attempt.state == "failed"}
    return next((name for name in get_ancestors(STAGES[stage]) if name in failed_stages), None)
