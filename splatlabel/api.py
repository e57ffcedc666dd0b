"""The Python entry point to the pipeline."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

from splatlabel.common.errors import InputError, reject_credentials
from splatlabel.common.layers.filters import flatten_scores
from splatlabel.common.pipeline.stage import Preset
from splatlabel.common.process_settings import apply_library_settings
from splatlabel.config.presets import PRESETS
from splatlabel.config.settings import read_overrides
from splatlabel.execution import runner
from splatlabel.execution.batch_runner import RunOptions, SegmentResult
from splatlabel.execution.shard import Shard

type Location = str | os.PathLike[str]


@dataclass(frozen=True, kw_only=True)
class ScanResult:
    """The outcome of `run` for one scan."""

    segment: str
    """The scan's id, or the source if that could not be read."""
    status: Literal["labelled", "skipped", "failed", "unfinished"]
    reason: str
    """Why it was skipped or failed. A superseded scan counts as skipped."""
    flags: list[str]
    scores: dict[str, float]
    """Scores by name, such as `held_out_lidar.splat_median_mm`."""


def run(
    sources: Location | Sequence[Location],
    *,
    out: Location,
    segments: Sequence[str] = (),
    preset: Preset | None = None,
    settings: Mapping[str, object] | None = None,
    device: str = "auto",
    force: bool = False,
    jobs: int | None = None,
    shard: str | None = None,
    reuse: Location | None = None,
) -> list[ScanResult]:
    """Label scans as `splatlabel run` does. A failed scan does not stop the others; its result has the reason.

    It does not reconfigure the calling process's allocator, OpenCV logging or Rerun strictness.

    Args:
        sources: A corpus, an export, its zip, or many of them.
        out: A directory or `s3://` URI for the results.
        segments: Label only the scans with these ids.
        preset: None retains a scan's stored preset and settings, and gives a new scan the device's default.
        settings: Values by setting name, such as `fit.steps`.
        device: The device for the GPU stages: `auto`, `cpu`, `cuda`, or GPUs such as `cuda:0,cuda:1`.
        force: Also rerun the stages that are up to date.
        jobs: The number of scans to process at once. Worker processes, which a list of GPUs also uses, import the
            main module, so a script must call this function under `if __name__ == "__main__":`.
        shard: `i/n` labels only part i of n of the scans, counted from 0.
        reuse: Another store, from which to take the settings and the results of the unchanged stages.
    """
    if preset not in (None, *PRESETS):
        raise InputError(f"preset={preset!r} is not a preset", f"give one of {', '.join(PRESETS)}")
    overrides = read_overrides(None, [f"{name}={value}" for name, value in (settings or {}).items()])
    options = RunOptions(
        out=os.fspath(out),
        preset=preset,
        overrides=overrides,
        device=device,
        force=force,
        job_count=jobs,
        shard=None if shard is None else Shard.parse(shard),
        reuse=None if reuse is None else os.fspath(reuse),
    )
    uris = [os.fspath(source) for source in ([sources] if isinstance(sources, str | os.PathLike) else sources)]
    for uri in uris:  # not left to discovery, whose failure result has the URI as its `segment`
        reject_credentials(uri, "a source")
    segment_ids = [segments] if isinstance(segments, str) else segments
    with apply_library_settings():
        return [_convert_result(result) for result in runner.run(uris, segment_ids, options)]


def _convert_result(result: SegmentResult) -> ScanResult:
    metadata = result.publish_metadata
    return ScanResult(
        segment=result.segment,
        status=result.outcome.status,
        reason=result.outcome.reason,
        flags=metadata.flags if metadata else [],
        scores=flatten_scores(metadata.scores, metadata.moving_fraction) if metadata else {},
    )
