"""Produces and opens the results that are scored."""

import importlib
import shutil
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from benchmarks.gauss_surf_baseline import BaselineSplat, fit_baseline
from splatlabel.common.device import choose_device
from splatlabel.common.errors import SkipScan
from splatlabel.common.pipeline.artifacts import StageResult
from splatlabel.common.pipeline.job import Job
from splatlabel.common.pipeline.records import Manifest, hash_json
from splatlabel.common.pipeline.stage import Preset, Settings
from splatlabel.common.storage.keys import get_work_directory
from splatlabel.common.storage.store import Store
from splatlabel.config.settings import Overrides, resolve_settings
from splatlabel.execution import runner
from splatlabel.execution.batch_runner import RunOptions
from splatlabel.state.segment_records import SegmentRecords

_BASELINE_CACHE_VERSION = 1
_BASELINE_SCALE_BY_DEVICE = {"cpu": 0.5, "cuda": 1.0}
_VARIANT_PREFIX = "benchmark-"


def label_scan(
    source: str, segments: list[str], store_directory: Path, preset: Preset, overrides: Overrides
) -> Job[Any]:
    """Run the pipeline on one scan, as `splatlabel run` does, and delete the stage variants of earlier benchmarks."""
    (result,) = runner.run([source], segments, RunOptions(out=str(store_directory), preset=preset, overrides=overrides))
    if not result.publish_metadata:
        raise SkipScan(f"{result.segment}: {result.outcome.reason}")
    for variant_directory in (store_directory / get_work_directory(result.segment)).glob(f"{_VARIANT_PREFIX}*"):
        shutil.rmtree(variant_directory)
    return open_results(store_directory, result.segment)


def open_results(store_directory: Path, segment: str) -> Job[Any]:
    """Return a job whose upstream is every finished stage of `segment`."""
    store = Store(str(store_directory))
    records = SegmentRecords(store, segment)
    return Job(
        stage="benchmark",
        settings=Settings(),
        source=records.known_request.source,
        preset=records.known_request.preset,
        device=choose_device("auto"),
        fingerprint="",
        upstream=dict(records.manifests),
        store=store,
        scratch_directory=store_directory / "scratch",
    )


def rerun_stage(
    job: Job[Any], stage: str, run_stage: Callable[[Job[Any]], StageResult] | None = None, **settings: Any
) -> Job[Any]:
    """Return `job` with the result of `stage` recomputed with `settings`, by `run_stage` if that is given.

    This overwrites the previous variant of `stage`. No manifest is written, so the segment's labels do not change.
    """
    stage_job = replace(
        job,
        stage=f"{_VARIANT_PREFIX}{stage}",
        settings=resolve_settings(job.preset, {stage: settings})[stage],
        uploaded_files={},
        _pending_keys={},
        _attempt_id="latest",
    )
    run_stage = run_stage or importlib.import_module(f"splatlabel.stages.{stage}.stage").run
    result = run_stage(stage_job)
    stage_job.upload_outputs()
    manifest = Manifest.model_construct(files=stage_job.uploaded_files, facts=result.to_facts())
    return replace(job, upstream={**job.upstream, stage: manifest})


def load_or_fit_baseline(job: Job[Any], cache_directory: Path) -> BaselineSplat:
    """Return the gauss-surf baseline on the inputs of `job`. It is cached, since a CPU fit takes many minutes."""
    scale = _BASELINE_SCALE_BY_DEVICE[job.device]
    input_fingerprints = [job.upstream[stage].fingerprint for stage in ("depth", "normals")]
    cache_key = hash_json([_BASELINE_CACHE_VERSION, scale, input_fingerprints])[:12]
    path = cache_directory / f"{job.segment}-{cache_key}.safetensors"
    if not path.exists():
        cache_directory.mkdir(parents=True, exist_ok=True)
        temporary_path = path.with_suffix(".part")
        fit_baseline(job, scale=scale, device=job.device).save(temporary_path)
        temporary_path.rename(path)
    return BaselineSplat.load(path, job.device)
