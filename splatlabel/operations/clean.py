"""`splatlabel clean`: deletion of unneeded intermediates. It is safe while workers are running."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from splatlabel.common.concurrency import parallel_map
from splatlabel.common.errors import InputError
from splatlabel.common.layers.registry import LAYERS
from splatlabel.common.models.registry import MODEL_LAYER_PATTERN
from splatlabel.common.pipeline import artifacts, segment_listing
from splatlabel.common.pipeline.records import Outcome
from splatlabel.common.pipeline.segment_ids import validate_segment_id
from splatlabel.common.progress import track
from splatlabel.common.scan.source import SOURCE_LAYERS
from splatlabel.common.storage import keys
from splatlabel.common.storage.store import Store
from splatlabel.config.stages import STAGES, get_ancestors
from splatlabel.state.outcome import compute_outcome
from splatlabel.state.segment_records import SegmentRecords

# Only keys that match these patterns, which splatlabel generates, are ever deleted.
_ANY_NAME = "[^/]+"
_INTERMEDIATE_NAME = "|".join([*map(re.escape, artifacts.INTERMEDIATE_NAMES), artifacts.LABEL_INPUT_PATTERN.pattern])
_PARTIAL_FILE_SUFFIX = r"\.[0-9a-f]{32}"
_INTERMEDIATE_KEY = re.compile(
    keys.get_intermediate_key(
        _ANY_NAME,
        f"(?P<stage>{'|'.join(STAGES)})",
        "[0-9a-f]{12}",
        rf"({_INTERMEDIATE_NAME}|\.({_INTERMEDIATE_NAME}){_PARTIAL_FILE_SUFFIX})",
    )
)
_LAYER_NAME = "|".join([*SOURCE_LAYERS, MODEL_LAYER_PATTERN, *(layer.name for layer in LAYERS)])
_PARTIAL_FILE_KEY = re.compile(
    rf"({keys.get_layer_directory(f'({_LAYER_NAME})')}|{keys.SPLATS})"
    rf"/\.(?P<segment>{_ANY_NAME})\.(rrd|ply|safetensors){_PARTIAL_FILE_SUFFIX}"
)
_MAX_CONCURRENT_SEGMENTS = 8
_STAGES_FROM_RENDER = [name for name, stage in STAGES.items() if "render" in (name, *get_ancestors(stage))]

type Retention = Literal["all", "render_inputs", "none"]
"""The intermediates of a finished segment to keep. `render_inputs` allow rendering again without a new fit."""

type _FileSizes = dict[str, int]
"""Size in bytes by store key."""


@dataclass(frozen=True, kw_only=True)
class CleanResult:
    file_count: int
    removed_bytes: int
    remaining_bytes: int
    """Size of the files that remain under `work/`."""
    errors: list[str]
    """The reason for each segment that could not be cleaned."""


def clean_store(
    uri: str, *, segments: Sequence[str] = (), retention: Retention = "render_inputs", dry_run: bool = False
) -> CleanResult:
    """Delete the intermediates that no manifest lists and those of finished segments that `retention` excludes."""
    store = Store(uri)
    if not (stored_segments := segment_listing.list_segments(store)):
        raise segment_listing.make_not_a_store_error(uri)
    if unknown_segments := sorted(set(map(validate_segment_id, segments)) - set(stored_segments)):
        raise InputError(f"segment {unknown_segments[0]} is not in {store.uri}", "check the id")
    partial_files = _find_partial_files(store)
    segments_with_files = {*store.list_sizes(keys.WORK), *partial_files}
    segment_ids = [segment for segment in dict.fromkeys(segments or stored_segments) if segment in segments_with_files]

    def clean_segment(segment: str) -> CleanResult:
        return _clean_segment(store, segment, partial_files.get(segment, {}), retention=retention, dry_run=dry_run)

    pending_results = parallel_map(clean_segment, segment_ids, max_workers=_MAX_CONCURRENT_SEGMENTS)
    results = list(track(pending_results, "clean", len(segment_ids)))
    return CleanResult(
        file_count=sum(result.file_count for result in results),
        removed_bytes=sum(result.removed_bytes for result in results),
        remaining_bytes=sum(result.remaining_bytes for result in results),
        errors=[error for result in results for error in result.errors],
    )


def _clean_segment(
    store: Store, segment: str, partial_files: _FileSizes, *, retention: Retention, dry_run: bool
) -> CleanResult:
    try:
        # Files are listed before the records are read, so each file's writer has either an attempt or a manifest.
        work_files = store.find_files(keys.get_work_directory(segment))
        records = SegmentRecords(store, segment)
        removable_files = _select_removable_files(records, work_files, partial_files, retention=retention)
    except InputError as error:
        return CleanResult(file_count=0, removed_bytes=0, remaining_bytes=0, errors=[str(error)])
    remaining_bytes = sum(size for key, size in work_files.items() if key not in removable_files)
    if removable_files and not dry_run:
        for key in removable_files:
            store.remove(key)
        if not remaining_bytes:
            store.remove_empty_directories(keys.get_work_directory(segment))
    return CleanResult(
        file_count=len(removable_files),
        removed_bytes=sum(removable_files.values()),
        remaining_bytes=remaining_bytes,
        errors=[],
    )


def _select_removable_files(
    records: SegmentRecords, work_files: _FileSizes, partial_files: _FileSizes, *, retention: Retention
) -> _FileSizes:
    if (outcome := compute_outcome(records)) is None:
        return {}
    running_stages = {name for name, attempt in records.attempts.items() if attempt.state == "running"}
    recorded_sizes = {
        file.key: file.size for manifest in records.manifests.values() for file in manifest.files.values()
    }
    is_finished = outcome.is_final or _was_finished_by_earlier_version(records, outcome)
    required_keys = _get_retained_keys(records, outcome, retention if is_finished else "all")
    intermediates = {
        key: size
        for key, size in work_files.items()
        if (match := _INTERMEDIATE_KEY.fullmatch(key))
        and match["stage"] not in running_stages
        and key not in required_keys
        and size == recorded_sizes.get(key, size)  # otherwise it is not the file that the stage wrote
    }
    return intermediates if running_stages else intermediates | partial_files


def _get_retained_keys(records: SegmentRecords, outcome: Outcome, retention: Retention) -> set[str]:
    is_renderable = retention == "render_inputs" and outcome.status != "skipped" and "fit" in outcome.done
    return {
        file.key
        for stage, manifest in records.manifests.items()
        for name, file in manifest.files.items()
        if retention == "all" or (is_renderable and _is_costly_input(stage, name))
    }


def _is_costly_input(stage: str, name: str) -> bool:
    """Return whether `render` or a later stage reads the file, and only rerunning `fit` or an ancestor restores it."""
    if stage not in get_ancestors(STAGES["render"]) or artifacts.is_extracted_table(stage, name):
        return False
    readers = (STAGES[reader] for reader in _STAGES_FROM_RENDER)
    return any(stage in reader.upstream and reader.reads_input(stage, name) for reader in readers)


def _was_finished_by_earlier_version(records: SegmentRecords, current: Outcome) -> bool:
    """Return whether the stored outcome is final, and only the stages' versions have changed since."""
    stored = records.outcome
    if stored is None or not stored.is_final or records.attempts:
        return False
    return stored.request == current.request and stored.recipe != current.recipe


def _find_partial_files(store: Store) -> dict[str, _FileSizes]:
    """Return, by segment, the temporary files that killed workers left beside the layers and splats."""
    if not store.is_local:  # object storage never exposes an incomplete upload
        return {}
    partial_files: dict[str, _FileSizes] = {}
    for key, size in (store.find_files(keys.LAYERS) | store.find_files(keys.SPLATS)).items():
        if match := _PARTIAL_FILE_KEY.fullmatch(key):
            partial_files.setdefault(match["segment"], {})[key] = size
    return partial_files
