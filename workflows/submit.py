"""`splatlabel submit`: submitting the unfinished segments to a cluster."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from datetime import datetime
from itertools import compress
from pathlib import Path

from hera.workflows import Workflow
from hera.workflows import models as m

from splatlabel.catalog.address import CatalogAddress
from splatlabel.common.concurrency import parallel_map
from splatlabel.common.errors import InputError, SplatlabelError
from splatlabel.common.pipeline import segment_listing, supersessions
from splatlabel.common.pipeline.records import ClusterTarget, Outcome, RunRequest, Submission, get_utc_timestamp
from splatlabel.common.pipeline.segment_ids import validate_segment_id
from splatlabel.common.pipeline.stage import Preset
from splatlabel.common.progress import log
from splatlabel.common.scan.source import CATALOG_SCHEMES, Source, normalize_source_uri
from splatlabel.common.storage.store import Store
from splatlabel.config import presets, serialization, settings
from splatlabel.config.stages import STAGES, get_ancestors
from splatlabel.discovery import sources
from splatlabel.discovery.duplicates import deduplicate_sources
from splatlabel.state import store_queries
from splatlabel.state.integrity import mark_damaged_segments
from splatlabel.state.outcome import is_finished
from splatlabel.state.request import derive_request
from splatlabel.workflows.cluster import Cluster, connect_to_cluster, translate_cluster_errors
from splatlabel.workflows.model_commits import resolve_model_commits
from splatlabel.workflows.plan import WorkflowParameters, get_store_label, get_workflow_segments, plan_workflows
from splatlabel.workflows.source_changes import SourceChangeDetector
from splatlabel.workflows.template import TEMPLATE_NAME

MAX_BATCH_SIZE = 100
_MAX_CONCURRENT_CHECKS = 16


@dataclass(frozen=True, kw_only=True)
class SubmitOptions:
    out: str
    source: str | None = None
    """None for segments that `out` already knows."""
    segments: Sequence[str] = ()
    """Empty for all of the source."""
    limit: int | None = None
    """Only the first segments. Finished ones count, so that repeating the command starts nothing new."""
    preset: Preset | None = None
    """None keeps a segment's own, with its settings, and gives a new segment `quality`."""
    overrides: settings.Overrides = field(default_factory=dict)
    stage: str | None = None
    """Run only this stage."""
    catalog: CatalogAddress | None = None
    """As the pods reach it. Segments that are labelled already are registered too."""
    batch_size: int = 10
    """Segments in one pod."""
    server: str | None = None
    """An Argo Server. None goes through the kubeconfig."""
    namespace: str | None = None
    template: str = TEMPLATE_NAME
    """The chart's `name`."""
    on_error: Callable[[SplatlabelError], object] | None = None
    """Called for each invalid export while the others are submitted. If None, the first error is raised."""

    def __post_init__(self) -> None:
        if not self.source and not self.segments:
            raise InputError("no scan is named", "give a SOURCE, or name segments with --segment ID or --segments FILE")
        if self.limit is not None and self.limit < 1:
            raise InputError(
                f"--limit {self.limit} is not positive", "give 1 or more, or leave it out for all segments"
            )
        if not 1 <= self.batch_size <= MAX_BATCH_SIZE:
            raise InputError(f"--batch-size {self.batch_size} is out of range", f"give 1 to {MAX_BATCH_SIZE}")
        for segment in self.segments:
            validate_segment_id(segment)


def plan_dry_run(options: SubmitOptions) -> list[Workflow]:
    """Return Workflows for every segment, finished or not. A remote source is listed only if none is named."""
    if options.source and ("://" not in normalize_source_uri(options.source) or not options.segments):
        scans = _discover_requested_sources(options.source, options, is_dry_run=True)
        return _plan_submission(
            options,
            list(scans),
            options.namespace,
            ingest=any(source.is_export for source in scans.values()),
        )
    return _plan_submission(options, _get_requested_segments(options), options.namespace, ingest=True)


def submit_workflows(options: SubmitOptions) -> Iterator[str]:
    """Create Workflows for the segments that are neither finished nor in progress, and yield their names."""
    store = Store(options.out)
    cluster = connect_to_cluster(server=options.server, namespace=options.namespace)
    containers = get_stage_containers(cluster, options.template)
    for uri in filter(None, (options.source, options.out)):
        if not uri.startswith(CATALOG_SCHEMES):
            _require_reachable(Store(uri), containers)
    # Workflows are listed before outcomes are read, so one that ends in between counts as active or as finished.
    active_since = get_active_segments(cluster, store)
    scans, outcomes = _find_scans(store, options)
    scans, unfinished = _classify_scans(store, scans, outcomes, options)
    pending = [name for name in unfinished if not _is_in_progress(outcomes.get(name), active_since.get(name))]
    for name in pending:
        _require_upstream(options.stage, scans[name], outcomes.get(name))
    has_exports = any(scans[name].is_export for name in pending)
    commits = resolve_model_commits(_derive_pod_request(scans[name], outcomes.get(name), options) for name in pending)
    workflows = _plan_submission(options, pending, cluster.namespace, ingest=has_exports, model_commits=commits)
    counts = (len(scans), len(scans) - len(unfinished), len(unfinished) - len(pending), len(pending), len(workflows))
    log.info("%d segments: %d finished, %d under way, %d to submit in %d Workflows", *counts)
    if options.catalog:
        excluded = set(unfinished) | set(active_since)
        labelled = [name for name in scans if name not in excluded and outcomes[name].status == "labelled"]
        log.info("%d that are labelled are only registered", len(labelled))
        workflows += _plan_registration(options, labelled, cluster.namespace)
    if pending:
        images = {name: container.image for name, container in containers.items()}
        target = ClusterTarget(namespace=cluster.namespace, template=options.template, images=images)
        _record_submission(store, pending, options, target)
    for workflow in workflows:
        with translate_cluster_errors(cluster, "create a Workflow"):
            created = cluster.create_workflow(workflow)
        yield str(created.metadata.name)


def _find_scans(store: Store, options: SubmitOptions) -> tuple[dict[str, Source], dict[str, Outcome]]:
    """Return the source of each requested segment, and the stored outcomes of those that have one."""
    discovered = _discover_requested_sources(options.source, options) if options.source else None
    names = _get_requested_segments(options) if discovered is None else list(discovered)
    outcomes = store_queries.read_outcomes(store, set(names) & set(segment_listing.list_segments(store)))
    outcomes = mark_damaged_segments(store, outcomes)
    return _get_stored_sources(store, names, outcomes) if discovered is None else discovered, outcomes


def _classify_scans(
    store: Store, scans: dict[str, Source], outcomes: dict[str, Outcome], options: SubmitOptions
) -> tuple[dict[str, Source], list[str]]:
    """Return `scans` without the superseded ones, and the ids of those that are unfinished or have changed."""
    detector = SourceChangeDetector(store, scan_count=len(scans), is_discovered=bool(options.source))
    successors = supersessions.get_successors(supersessions.read_supersessions(store))
    current_scans = {}
    for name, source in scans.items():
        if name in successors and not detector.is_restored(source, successors[name]):
            log.info("%s: superseded by %s", name, successors[name])
        else:
            current_scans[name] = source

    def is_unfinished(source: Source) -> bool:
        outcome = outcomes.get(source.segment)
        if outcome is None or source.segment in successors:  # a pod makes a restored segment current again
            return True
        is_final = is_finished(outcome, options.preset, options.overrides, source=source)
        return not is_final or detector.has_changed(source, outcome)

    results = parallel_map(is_unfinished, current_scans.values(), max_workers=_MAX_CONCURRENT_CHECKS)
    return current_scans, list(compress(current_scans, results))


def _derive_pod_request(source: Source, outcome: Outcome | None, options: SubmitOptions) -> RunRequest:
    """Return the request with which the pods will process `source`."""
    default_request = RunRequest(source=source, preset=presets.get_default_preset("cuda"), overrides={})
    stored_request = outcome.request if outcome else None
    return derive_request(stored_request or default_request, source, options.preset, options.overrides)


def _record_submission(store: Store, segments: list[str], options: SubmitOptions, target: ClusterTarget) -> None:
    submission = Submission(
        segments=segments,
        preset=options.preset,
        overrides=options.overrides,
        target=target,
        submitted_at=get_utc_timestamp(),
    )
    submission.write(store, submission.key)


def _plan_submission(
    options: SubmitOptions, segments: list[str], namespace: str | None, *, ingest: bool, model_commits: str = ""
) -> list[Workflow]:
    parameters = WorkflowParameters(
        source=normalize_source_uri(options.source) if options.source else "",
        out=Store(options.out).uri,
        recipe=serialization.encode_recipe(options.preset, options.overrides),
        catalog=options.catalog.url if options.catalog else "",
        ingest=ingest,
        stage=options.stage,
        template=options.template,
        namespace=namespace,
        model_commits=model_commits,
    )
    return plan_workflows(parameters, segments, batch_size=options.batch_size)


def _plan_registration(options: SubmitOptions, segments: list[str], namespace: str | None) -> list[Workflow]:
    """Return Workflows that only register. This machine may not reach the catalog, but a `publish` pod does."""
    only_publish = replace(options, stage="publish", preset=None, overrides={}, batch_size=MAX_BATCH_SIZE)
    return _plan_submission(only_publish, segments, namespace, ingest=False)


def _get_requested_segments(options: SubmitOptions) -> list[str]:
    return list(dict.fromkeys(options.segments))[: options.limit]


def _discover_requested_sources(uri: str, options: SubmitOptions, *, is_dry_run: bool = False) -> dict[str, Source]:
    discovered = sources.discover_sources(
        uri, options.segments, on_error=options.on_error, excluded_uri=Store(options.out).uri
    )
    scans = deduplicate_sources(discovered, options.on_error)
    if missing := [segment for segment in options.segments if segment not in scans]:
        location = uri + (f" (nor are {len(missing) - 1} more)" if missing[1:] else "")
        if is_dry_run:  # it does not contact the store
            raise InputError(f"segment {missing[0]} is not in {location}", "check the id")
        raise supersessions.make_missing_segment_error(Store(options.out), missing[0], location)
    names = _get_requested_segments(options) or list(scans)[: options.limit]
    try:
        return {validate_segment_id(name): scans[name] for name in names}
    except InputError as error:
        raise InputError(f"{uri}: {error.cause}", f"{error.remedy}, or leave it out with --segments FILE") from error


def _get_stored_sources(store: Store, names: list[str], outcomes: dict[str, Outcome]) -> dict[str, Source]:
    scans = {name: outcome.request.source for name, outcome in outcomes.items() if outcome.request}
    if missing := [name for name in names if name not in scans]:
        raise InputError(f"segment {missing[0]} is not in {store.uri}", "give its SOURCE")
    return {name: scans[name] for name in names}


def get_stage_containers(cluster: Cluster, template: str) -> dict[str, m.Container]:
    with translate_cluster_errors(cluster, f"read the WorkflowTemplate {template}"):
        templates = cluster.get_template(template).spec.templates or []
    containers = {str(entry.name): entry.container for entry in templates if entry.container and entry.name in STAGES}
    if missing := [name for name in STAGES if name not in containers]:
        raise InputError(
            f"the WorkflowTemplate {template} has no `{missing[0]}`", "upgrade the chart, or check --template"
        )
    return containers


def _require_reachable(store: Store, containers: dict[str, m.Container]) -> None:
    mount_paths = [mount.mount_path for mount in containers["select"].volume_mounts or () if mount.name != "scratch"]
    if store.is_local and not any(Path(store.uri).is_relative_to(directory) for directory in mount_paths):
        remedy = "use an s3:// URI, or mount it at the same path with the chart's `sharedFolders`"
        raise InputError(f"{store.uri}: pods cannot see this machine's directories", remedy)


def _require_upstream(stage: str | None, source: Source, outcome: Outcome | None) -> None:
    required_stages = get_ancestors(STAGES[stage]) if stage and (stage != "select" or source.is_export) else []
    if missing := [name for name in required_stages if not outcome or name not in outcome.done]:
        raise InputError(f"{source.segment}: `{missing[0]}` has no result yet", "submit it without --stage")


def _is_in_progress(outcome: Outcome | None, submitted_at: datetime | None) -> bool:
    """Return whether an active Workflow has the segment, and the segment has not failed since `submitted_at`."""
    failed_at = datetime.fromisoformat(outcome.failed_at) if outcome and outcome.failed_at else None
    return submitted_at is not None and not (failed_at and failed_at > submitted_at)


def get_active_segments(cluster: Cluster, store: Store) -> dict[str, datetime]:
    """Return, for each segment of an active Workflow, the creation time of the newest such Workflow."""
    selector = ",".join(f"{key}={value}" for key, value in get_store_label(store.uri).items())
    with translate_cluster_errors(cluster, "list Workflows"):
        workflows = cluster.list_workflows(selector)
    active = [
        (workflow.metadata.creation_timestamp.root, name)
        for workflow in workflows
        if workflow.metadata.creation_timestamp
        and not (workflow.status and workflow.status.phase in ("Succeeded", "Failed", "Error"))
        for name in get_workflow_segments(workflow)
    ]
    return {name: created for created, name in sorted(active)}
