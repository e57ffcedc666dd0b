"""Sequential processing of segments in one process. A failed segment does not stop the others."""

import shutil
import tempfile
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Literal

from splatlabel.catalog.address import CatalogAddress
from splatlabel.common.device import choose_device
from splatlabel.common.errors import CorruptResultError, InputError, SplatlabelError, TransientError, is_disk_full
from splatlabel.common.pipeline.artifacts import PublishResult, StageResult
from splatlabel.common.pipeline.records import Outcome, RunRequest
from splatlabel.common.pipeline.segment_ids import validate_segment_id
from splatlabel.common.pipeline.stage import Preset, Stage
from splatlabel.common.pipeline.supersessions import read_supersession, update_supersession
from splatlabel.common.progress import log
from splatlabel.common.scan.source import Source
from splatlabel.common.storage.store import Store
from splatlabel.config import presets
from splatlabel.config.settings import Overrides
from splatlabel.config.stages import STAGES, get_ancestors
from splatlabel.execution import stage_executor
from splatlabel.execution.output_check import require_replaceable_outputs
from splatlabel.execution.reuse import ReusedResult, adopt_results
from splatlabel.execution.shard import Shard
from splatlabel.execution.source_tracker import ResolvedSource, SourceTracker
from splatlabel.state.outcome import update_outcome
from splatlabel.state.request import derive_request
from splatlabel.state.segment import LASER_STAGE, Segment
from splatlabel.state.segment_records import SegmentRecords

_MAX_REBUILD_COUNT = 2
"""How often a segment is retried after a corrupt intermediate."""


@dataclass(frozen=True, kw_only=True)
class RunOptions:
    out: str
    """Directory or URI of the store."""
    preset: Preset | None = None
    """None retains a segment's stored preset and settings, and gives a new segment the device's default."""
    overrides: Overrides = field(default_factory=dict)
    device: str = "auto"
    """`auto`, `cpu` or `cuda`. `runner.run` also accepts a list of GPUs, such as `cuda:0,cuda:1`."""
    job_count: int | None = None
    """The number of worker processes. None is one for each listed GPU, or else just this process."""
    shard: Shard | None = None
    reuse: str | None = None
    """Another store, from which a new segment inherits its settings, and any segment takes valid results."""
    stage: str | None = None
    """Run only this stage."""
    force: bool = False
    """Also run the stages that are up to date."""
    catalog: CatalogAddress | None = None
    """The catalog in which to register each labelled segment, even one that was up to date."""


@dataclass(frozen=True, kw_only=True)
class SegmentResult:
    segment: str
    outcome: Outcome
    exit_code: int = 0
    """Non-zero if this worker failed. `outcome` can also hold another stage's failure."""
    publish_metadata: PublishResult | None = None
    """The scores, flags and layers of a labelled segment."""
    is_discovery_failure: bool = False
    """Whether no scan was found. `segment` is then the URI or id as the user gave it, and nothing was recorded."""
    successor: str = ""
    """The segment that supersedes this one, which was therefore not processed."""

    @property
    def status(self) -> Literal["labelled", "skipped", "failed", "unfinished", "superseded"]:
        return "superseded" if self.successor else self.outcome.status


class BatchRunner:
    """Runs the requested stages on each segment. The public methods other than `run` are hooks for subclasses.

    With `refresh_sources`, the sources were just discovered. Otherwise they are from stored requests, and only a stage
    that reads its source checks it for edits.
    """

    def __init__(self, store: Store, options: RunOptions, *, refresh_sources: bool) -> None:
        self.store = store
        self.options = options
        self.refresh_sources = refresh_sources
        self._source_tracker = SourceTracker(store)
        self._reused_store = Store(options.reuse) if options.reuse else None

    def run(self, sources: list[Source]) -> Iterator[SegmentResult]:
        """Yield the result of each source. Its inputs are prefetched while the previous one is processed."""
        with tempfile.TemporaryDirectory(prefix="splatlabel-") as root, ThreadPoolExecutor(1) as prefetcher:
            prefetch: Future[None] | None = None
            for index, source in enumerate(sources):
                if prefetch:
                    wait([prefetch])  # its error, if any, recurs in the stage and is reported there
                if index + 1 < len(sources):
                    prefetch = prefetcher.submit(self._prefetch_inputs, sources[index + 1], Path(root, str(index + 1)))
                scratch_directory = Path(root, str(index))
                yield self._process_source(source, scratch_directory)
                shutil.rmtree(scratch_directory, ignore_errors=True)

    def get_default_preset(self) -> Preset:
        """Return the preset of a new segment for which none was requested."""
        return presets.get_default_preset(choose_device(self.options.device))

    def get_requested_preset(self, stored: RunRequest) -> Preset | None:
        """Return the preset for `derive_request`, where None inherits the settings of `stored`.

        A single stage that names the segment's stored preset inherits them, since its inputs were made with them.
        """
        return None if self.options.stage and self.options.preset == stored.preset else self.options.preset

    def should_rebuild_intermediates(self) -> bool:
        """Return whether to recreate the cleaned files of a finished segment. A single stage is run for its files."""
        return self.options.stage is not None

    def can_extract_images(self) -> bool:
        """Return whether a single stage after `select` may first decode the images that it lacks."""
        return stage_executor.can_extract_images()

    def plan_stages(self, segment: Segment, stages: list[Stage]) -> list[Stage]:
        """Return the `stages` to update. It checks every precondition, before anything in the store changes."""
        first_stage = stages[0]
        if segment.get_skipping_stage() in get_ancestors(first_stage):
            return []
        segment.require_upstream(first_stage)
        stale_stages = [stage.name for stage in stages if self.options.force or not segment.is_current(stage)]
        if not self.should_rebuild_intermediates() and segment.get_final_status(stale_stages):
            log.info("  up to date")
            return []
        if stale_stages or not segment.has_files(first_stage):
            if "select" in first_stage.upstream and self.can_extract_images() and segment.find_tables_to_extract():
                stages = [STAGES["select"], *stages]
            upstream_names = [name for name in first_stage.upstream if STAGES[name] not in stages]
            segment.require_inputs(first_stage, upstream_names)
        require_replaceable_outputs(segment, stages)
        for name in stale_stages:
            segment.get_model_revision(STAGES[name])  # raises if the checkpoint is unavailable
        needs_rasterizer = stale_stages and any(stage.uses_rasterizer for stage in stages)
        if needs_rasterizer and choose_device(self.options.device) == "cuda":
            from splatlabel.common.splat.raster.cuda import require_kernels

            require_kernels()
        return stages

    def update_stage(self, segment: Segment, stage: Stage, scratch_directory: Path) -> None:
        """Execute `stage` unless its result is up to date."""
        is_stale = (
            (self.options.force and stage in self._get_stages(segment.request.source))
            or not segment.is_current(stage)
            or segment.is_rebuild_required(stage, is_requested=self.should_rebuild_intermediates())
        )
        if is_stale:
            with self._record_attempt(segment, stage):
                device = choose_device(self.options.device)
                manifest = stage_executor.execute_stage(segment, stage, device, scratch_directory)
            log.info("  %-9s %s (%.1f s)", stage.name, manifest.parse_result(StageResult).summary, manifest.seconds)
            segment.records.clear_attempt(stage.name)
        if stage.name == "select" and (table_names := segment.find_tables_to_extract()):
            with self._record_attempt(segment, stage):
                stage_executor.extract_images(segment, table_names, scratch_directory)
            log.info("  %-9s decoded %s", stage.name, ", ".join(sorted(table_names)))
        elif not is_stale:
            log.info("  %-9s up to date", stage.name)
        segment.records.clear_attempt(stage.name)

    def handle_failure(self, source: Source, stage: str, error: SplatlabelError, *, started: bool) -> SegmentResult:
        """Record `error` if appropriate, and return its result. `started` is false if planning failed."""
        with suppress(SplatlabelError):  # the store itself may have failed
            records = SegmentRecords(self.store, validate_segment_id(source.segment))
            # A command that was rejected before it started leaves an existing segment's records unchanged.
            if started or not (records.request or error.upstream):
                self._record_failure(records, source, stage, error)
        return make_failure_result(source.segment, stage, error)

    def _get_stages(self, source: Source) -> list[Stage]:
        if self.options.stage == "select" and not source.is_export:
            return [STAGES["ingest"], STAGES["select"]]  # for a corpus, `ingest` only writes its manifest
        return [STAGES[self.options.stage]] if self.options.stage else list(STAGES.values())

    def _prefetch_inputs(self, source: Source, scratch_directory: Path) -> None:
        if read_supersession(self.store, validate_segment_id(source.segment)).successor:
            return
        segment, _ = self._open_segment(source, scratch_directory)
        stale_stage = next((stage for stage in self._get_stages(source) if not segment.is_consistent(stage)), None)
        if stale_stage:
            stage_executor.prefetch_inputs(segment, stale_stage, scratch_directory)

    def _open_segment(self, source: Source, scratch_directory: Path) -> tuple[Segment, ResolvedSource]:
        records = SegmentRecords(self.store, source.segment)
        resolved = self._resolve_source(source, records, scratch_directory)
        request = self._build_request(resolved.source, records.request)
        return Segment(records, request, skips_short_exports=not self.should_rebuild_intermediates()), resolved

    def _resolve_source(self, source: Source, records: SegmentRecords, scratch_directory: Path) -> ResolvedSource:
        stages = self._get_stages(source)
        is_required = self.refresh_sources or not source.content_id
        # The later stages of an export read the layers that `ingest` wrote.
        reads_source = stages[0].name == "ingest" if source.is_export else stages[0].reads_source
        if not is_required and (not reads_source or source.kind == "catalog"):
            return ResolvedSource(source)
        # Rescoring a cleaned segment starts from its first stage, so that stage must notice a changed laser too.
        include_laser = STAGES[LASER_STAGE] in stages or LASER_STAGE in records.manifests
        try:
            return self._source_tracker.resolve_source(source, records, scratch_directory, include_laser=include_laser)
        except InputError as error:
            if is_required:
                raise
            log.info("%s: its source is not checked for edits: %s", source.segment, error.cause)
            return ResolvedSource(source)  # a stage that is up to date does not need the source

    def _build_request(self, source: Source, stored: RunRequest | None) -> RunRequest:
        if stored is None and self._reused_store:
            stored = SegmentRecords(self._reused_store, source.segment).request
        base = stored or RunRequest(source=source, preset=self.get_default_preset(), overrides={})
        return derive_request(base, source, self.get_requested_preset(base), self.options.overrides)

    def _process_source(self, source: Source, scratch_directory: Path, rebuild_count: int = 0) -> SegmentResult:
        stages = self._get_stages(source)
        stage = stages[0]
        started = False
        try:
            supersession = read_supersession(self.store, validate_segment_id(source.segment))
            if self._source_tracker.is_superseded(source, supersession, is_discovered=self.refresh_sources):
                return make_superseded_result(source.segment, supersession.successor)
            segment, resolved = self._open_segment(source, scratch_directory)
            source = resolved.source
            log.info("%s: preset %s, device %s", segment.id, segment.request.preset, choose_device(self.options.device))
            # A corrupt file that caused a rebuild may have come from the other store.
            reused_results = [] if rebuild_count else self._adopt_results(segment)
            planned_stages = self.plan_stages(segment, stages)
            self._source_tracker.record_source(resolved, segment.records, supersession)
            segment.records.set_request(segment.request)
            started = True
            for result in reused_results:
                stage = result.stage
                self._copy_result(segment, result, scratch_directory)
            for stage in planned_stages:
                self.update_stage(segment, stage, scratch_directory)
                if segment.manifests[stage.name].skipped:
                    break
            if not planned_stages:  # the segment is finished, so any remaining attempt is obsolete
                for name in list(segment.records.attempts):
                    segment.records.clear_attempt(name)
            return self._register_segment(segment, self._build_result(segment))
        except Exception as error:
            if isinstance(error, CorruptResultError) and rebuild_count < _MAX_REBUILD_COUNT and not self.options.stage:
                log.info("  %s", error)
                return self._process_source(source, scratch_directory, rebuild_count + 1)
            converted_error = convert_stage_error(source.segment, stage.name, error)
            return self.handle_failure(source, stage.name, converted_error, started=started)

    def _adopt_results(self, segment: Segment) -> list[ReusedResult]:
        return adopt_results(segment, self._reused_store) if self._reused_store and not self.options.force else []

    def _copy_result(self, segment: Segment, result: ReusedResult, scratch_directory: Path) -> None:
        with self._record_attempt(segment, result.stage):
            result.copy_to(segment, scratch_directory / "reused")
        segment.records.clear_attempt(result.stage.name)
        log.info("  %-9s taken from %s", result.stage.name, result.origin.store.uri)

    @contextmanager
    def _record_attempt(self, segment: Segment, stage: Stage) -> Iterator[None]:
        try:
            segment.records.begin_attempt(stage.name, segment.request)
            update_outcome(self.store, segment.id)
            yield
        except KeyboardInterrupt:
            with suppress(SplatlabelError):
                segment.records.stop_attempt(stage.name)
                update_outcome(self.store, segment.id)
            raise

    def _build_result(self, segment: Segment) -> SegmentResult:
        outcome = update_outcome(self.store, segment.id) or Outcome(status="unfinished", stage="ingest")
        manifest = segment.manifests.get("publish") if outcome.status == "labelled" else None
        if manifest:
            update_supersession(self.store, segment.id, outdated_content_key="")
        metadata = manifest.parse_result(PublishResult) if manifest else None
        return SegmentResult(segment=segment.id, outcome=outcome, publish_metadata=metadata)

    def _register_segment(self, segment: Segment, result: SegmentResult) -> SegmentResult:
        """Register a labelled segment in its catalog. A failure sets the exit code, but the segment stays labelled."""
        if not result.publish_metadata or self.options.stage not in (None, "publish"):
            return result
        try:
            if address := self.options.catalog or _get_stored_catalog(segment):
                from splatlabel.catalog.client import CatalogRegistrar  # imports Rerun, which GPU images lack

                CatalogRegistrar(address, self.store).register_segment(segment.id)
        except SplatlabelError as error:
            reason = f"{segment.id} is labelled, but not registered: {error}"
            outcome = result.outcome.model_copy(update={"reason": reason})
            return replace(result, outcome=outcome, exit_code=error.exit_code)
        return result

    def _record_failure(self, records: SegmentRecords, source: Source, stage: str, error: SplatlabelError) -> None:
        """Record `error` under the stage that must run again."""
        records.fail_attempt(error.upstream or stage, self._build_request(source, records.request), str(error))
        if error.upstream:
            records.stop_attempt(stage)
        update_outcome(self.store, source.segment)


def _get_stored_catalog(segment: Segment) -> CatalogAddress | None:
    values = segment.manifests["publish"].settings
    return CatalogAddress(server=values["catalog"], dataset=values["dataset"]) if values["catalog"] else None


def convert_stage_error(segment: str, stage: str, error: Exception) -> SplatlabelError:
    """Return `error` as a `SplatlabelError` with a remedy. An unexpected error is logged with its traceback."""
    if isinstance(error, SplatlabelError):
        return error
    if is_disk_full(error):
        return TransientError(f"{tempfile.gettempdir()}: the disk is full", "free some space, or set TMPDIR")
    if isinstance(error, ModuleNotFoundError):
        return InputError(f"`{stage}` needs {error.name}", f"install splatlabel with its `{stage}` or `all` extra")
    if type(error).__name__ == "OutOfMemoryError":  # matched by name to avoid importing torch
        return InputError(f"`{stage}` ran out of GPU memory", "lower depth.batch_size and normals.batch_size")
    log.error("%s: unexpected failure in `%s`", segment, stage, exc_info=error)
    return SplatlabelError(f"{type(error).__name__}: {error}", "see the traceback in the log")


def make_superseded_result(segment: str, successor: str) -> SegmentResult:
    outcome = Outcome(status="skipped", stage="ingest", reason=f"superseded by {successor}")
    return SegmentResult(segment=segment, outcome=outcome, successor=successor)


def make_failure_result(segment: str, stage: str, error: SplatlabelError) -> SegmentResult:
    outcome = Outcome(status="failed", stage=stage, reason=str(error))
    return SegmentResult(segment=segment, outcome=outcome, exit_code=error.exit_code)
