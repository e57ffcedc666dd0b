"""Execution of one stage on one segment: prefetching its inputs, running it and committing its manifest."""

import importlib
import importlib.util
import time
from collections.abc import Collection, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from splatlabel.common import allocator
from splatlabel.common.errors import SkipScan
from splatlabel.common.pipeline.artifacts import LABEL_INPUT_PATTERN, StageResult
from splatlabel.common.pipeline.job import Job
from splatlabel.common.pipeline.records import Manifest, get_utc_timestamp
from splatlabel.common.pipeline.stage import Settings, Stage
from splatlabel.common.storage.keys import get_work_directory
from splatlabel.config.stages import STAGES
from splatlabel.state.segment import Segment


def execute_stage(segment: Segment, stage: Stage, device: str, scratch_directory: Path) -> Manifest:
    """Run `stage` on `segment`, and return the manifest that is current afterwards."""
    start_time = time.monotonic()
    model_revision = segment.get_model_revision(stage)
    setting_values = _get_fingerprint_settings(segment, stage)
    job = _create_job(
        segment,
        stage,
        scratch_directory,
        device=device if stage.node_type == "gpu" else "cpu",
        fingerprint=segment.compute_fingerprint(stage, setting_values, model_revision),
    )
    if stage.name == "ingest" and segment.skips_short_exports:
        job.check_length = partial(_check_length, segment.settings["select"])
    result, skip_reason = _run_job(job)
    allocator.trim_heap()
    manifest = Manifest(
        fingerprint=job.fingerprint,
        settings=setting_values,
        model_revision=model_revision,
        inputs={name: upstream.identity for name, upstream in job.upstream.items()},
        files=job.uploaded_files,
        facts=result.to_facts(),
        skipped=skip_reason,
        skip_settings=segment.length_settings if skip_reason and job.check_length else {},
        device=job.device,
        seconds=round(time.monotonic() - start_time, 2),
        finished_at=get_utc_timestamp(),
    )
    commit_manifest(segment, stage, manifest)
    return segment.manifests[stage.name]


def can_extract_images() -> bool:
    """Return whether the libraries that `extract_images` needs are installed. The GPU images lack them."""
    return all(importlib.util.find_spec(name) for name in ("av", "rerun"))


def extract_images(segment: Segment, table_names: Collection[str], scratch_directory: Path) -> None:
    """Decode the image tables `table_names` from the source, and add them to the result of `select`.

    That result keeps its identity, since the frames are the same even if another machine encodes other bytes.
    """
    stage = STAGES["select"]
    previous = segment.manifests[stage.name]
    job = _create_job(segment, stage, scratch_directory, device="cpu", fingerprint=previous.fingerprint)
    job.upstream = {**job.upstream, stage.name: previous}
    extraction = importlib.import_module("splatlabel.stages.select.extraction")
    extraction.extract_images(job, sorted(table_names), segment.label_format)
    job.upload_outputs()
    allocator.trim_heap()
    retained_files = {
        name: file
        for name, file in previous.files.items()
        if name == segment.label_format.table_name or not LABEL_INPUT_PATTERN.fullmatch(name)
    }
    changes = {"files": retained_files | job.uploaded_files, "original_identity": previous.identity}
    commit_manifest(segment, stage, previous.model_copy(update=changes))


def prefetch_inputs(segment: Segment, stage: Stage, scratch_directory: Path) -> None:
    """Download the files that `stage` will read to `scratch_directory`."""
    segment.require_upstream(stage)
    job = _create_job(segment, stage, scratch_directory, device="cpu", fingerprint="")
    if stage.reads_source and not job.source.is_export:
        job.fetch_source_layers()
    for upstream, manifest in job.upstream.items():
        for name in sorted(segment.get_input_names(stage, upstream) & manifest.files.keys()):
            segment.store.fetch(manifest.files[name].key, job.cache_directory)


def _get_fingerprint_settings(segment: Segment, stage: Stage) -> dict[str, Any]:
    """Return the setting values to hash and record.

    A forced rerun or a rebuild of a consistent result reuses the recorded values, and so the fingerprint. Otherwise a
    result-neutral or newly added setting would invalidate the downstream results even if no output byte changed.
    """
    if segment.is_consistent(stage):
        return segment.manifests[stage.name].settings
    return segment.settings[stage.name].model_dump()


def _create_job(segment: Segment, stage: Stage, scratch_directory: Path, *, device: str, fingerprint: str) -> Job[Any]:
    return Job(
        stage=stage.name,
        settings=segment.settings[stage.name],
        source=segment.request.source,
        preset=segment.request.preset,
        device=device,
        fingerprint=fingerprint,
        upstream={name: segment.manifests[name] for name in stage.upstream},
        store=segment.store,
        scratch_directory=scratch_directory,
    )


def _check_length(select_settings: Settings, video_times_ns: Sequence[int]) -> None:
    importlib.import_module("splatlabel.stages.select.frame_scoring").check_length(video_times_ns, select_settings)


def _run_job(job: Job[Any]) -> tuple[StageResult, str | None]:
    """Return the stage's result, and the reason if it skipped the scan."""
    try:
        result: StageResult = importlib.import_module(f"splatlabel.stages.{job.stage}.stage").run(job)
    except SkipScan as skip:
        return StageResult(summary="skipped"), str(skip)
    job.upload_outputs()
    return result, None


def commit_manifest(segment: Segment, stage: Stage, manifest: Manifest) -> None:
    """Store `manifest` unless a concurrent worker stored an equivalent one, and delete the superseded intermediates."""
    work_prefix = f"{get_work_directory(segment.id)}/"
    stored = Manifest.load(segment.store, segment.id, stage.name)
    if (
        stored is not None
        and stored != segment.manifests.get(stage.name)
        and stored.fingerprint == manifest.fingerprint
        and all(file.key.startswith(work_prefix) for file in manifest.files.values())
    ):
        # The other worker committed first, and downstream stages may already be reading its files.
        segment.manifests[stage.name] = stored
        superseded_files = manifest.files
    else:
        manifest.save(segment.store, segment.id, stage.name)
        segment.manifests[stage.name] = manifest
        superseded_files = stored.files if stored else {}
    for file in set(superseded_files.values()) - set(segment.manifests[stage.name].files.values()):
        # A file of another size is not the one that the stage wrote.
        if file.key.startswith(work_prefix) and segment.store.get_size(file.key) == file.size:
            segment.store.remove(file.key)
