"""`splatlabel status`: the progress of a store's segments, read from the store alone."""

import statistics
from collections import Counter
from collections.abc import Collection, Iterable
from dataclasses import astuple, dataclass, field
from datetime import datetime, timedelta

from splatlabel.common.pipeline import segment_listing
from splatlabel.common.pipeline.records import Outcome, Submission
from splatlabel.common.pipeline.supersessions import get_successors, read_supersessions
from splatlabel.common.storage.store import Store
from splatlabel.config.stages import STAGES
from splatlabel.operations.retry_commands import build_retry_commands
from splatlabel.state import store_queries
from splatlabel.state.integrity import mark_damaged_segments
from splatlabel.state.outcome import is_finished

MAX_SKIP_RATE = 0.05
_MAX_PAUSE_S = 900  # a longer interval without a running stage separates two runs
_SECONDS_PER_HOUR = 3600
_COLUMN_TITLES = ("done", "running", "skipped", "failed", "median s", "GPU s")


@dataclass(frozen=True, kw_only=True)
class StageStatus:
    done: int
    running: int
    skipped: int
    failed: int
    median_seconds: float | None
    gpu_seconds: float


@dataclass(frozen=True, kw_only=True)
class Skip:
    segment: str
    stage: str
    reason: str


@dataclass(frozen=True, kw_only=True)
class Failure(Skip):
    rerun: dict[str, str]
    """Commands that retry the failed stage: `local`, `container` and `workflow`."""


@dataclass(frozen=True, kw_only=True)
class Status:
    """The field names of this class and its members are the keys of `status --json`."""

    segments: dict[str, int]
    """`total`, and how many are `labelled`, `skipped`, `failed`, `unfinished`, `waiting` and `superseded`."""
    resubmitted: int
    """Segments that count as labelled, skipped or failed until a pod starts on their new submission."""
    stages: dict[str, StageStatus]
    gpu_seconds: float
    """GPU time of the current results, excluding attempts without a result."""
    segments_per_hour: float | None
    seconds_left: float | None
    skip_rate: float
    """The fraction of skipped segments among those that `select` has processed or `ingest` has skipped."""
    skip_rate_is_high: bool
    skips: list[Skip]
    failures: list[Failure]
    superseded_by: dict[str, str]
    """The successor of each superseded segment. No other field includes these, except for their count."""
    outdated: list[str]
    """The segments whose labels are withheld until they are relabelled from their edited source."""


@dataclass
class _ActivePeriod:
    """An interval in which stages ran without a pause longer than `_MAX_PAUSE_S`."""

    start_s: float
    end_s: float
    status_counts: Counter[str] = field(default_factory=Counter)
    """The number of segments whose last stage ended in the interval, by status."""


def read_status(uri: str) -> Status:
    store = Store(uri)
    latest_submissions = {
        segment: submission for submission in store_queries.read_submissions(store) for segment in submission.segments
    }
    outcomes = store_queries.read_outcomes(store, segment_listing.list_segments(store))
    if not outcomes and not latest_submissions:
        raise segment_listing.make_not_a_store_error(uri)
    supersessions = read_supersessions(store)
    successors = get_successors(supersessions)
    outcomes = {segment: outcome for segment, outcome in outcomes.items() if segment not in successors}
    outcomes = mark_damaged_segments(store, outcomes)
    counts = _count_segments(outcomes, latest_submissions.keys() - successors.keys(), len(successors))
    resubmitted_count = sum(
        _is_resubmitted(outcome, latest_submissions.get(segment)) for segment, outcome in outcomes.items()
    )
    stages = {name: compute_stage_status(name, outcomes.values()) for name in STAGES}
    segments_per_hour = _compute_segments_per_hour(outcomes.values())
    remaining_count = counts["waiting"] + counts["unfinished"] + resubmitted_count
    skip_rate = counts["skipped"] / max(1, stages["select"].done + stages["select"].skipped + stages["ingest"].skipped)
    return Status(
        segments=counts,
        resubmitted=resubmitted_count,
        stages=stages,
        gpu_seconds=round(sum(stage.gpu_seconds for stage in stages.values()), 1),
        segments_per_hour=segments_per_hour,
        seconds_left=_estimate_remaining_seconds(remaining_count, segments_per_hour),
        skip_rate=skip_rate,
        skip_rate_is_high=skip_rate > MAX_SKIP_RATE,
        skips=[
            Skip(segment=segment, stage=outcome.stage, reason=outcome.reason)
            for segment, outcome in outcomes.items()
            if outcome.status == "skipped"
        ],
        failures=[
            _build_failure(store, segment, outcome, latest_submissions.get(segment))
            for segment, outcome in outcomes.items()
            if outcome.status == "failed"
        ],
        superseded_by=successors,
        outdated=[segment for segment in supersessions if segment not in successors],
    )


def compute_stage_status(name: str, outcomes: Collection[Outcome]) -> StageStatus:
    """Return the counts and timings of the stage `name` over `outcomes`."""
    timings = [outcome.done[name] for outcome in outcomes if name in outcome.done]
    outcomes_at_stage = [outcome for outcome in outcomes if outcome.stage == name]
    skips = [outcome for outcome in outcomes_at_stage if outcome.status == "skipped"]
    return StageStatus(
        done=len(timings) - sum(name in outcome.done for outcome in skips),
        running=sum(name in outcome.running for outcome in outcomes),
        skipped=len(skips),
        failed=sum(outcome.status == "failed" for outcome in outcomes_at_stage),
        median_seconds=round(statistics.median(timing.seconds for timing in timings), 1) if timings else None,
        gpu_seconds=round(sum(timing.seconds for timing in timings if timing.device == "cuda"), 1),
    )


def _count_segments(
    outcomes: dict[str, Outcome], submitted_segments: Collection[str], superseded_count: int
) -> dict[str, int]:
    current_count = len({*outcomes, *submitted_segments})
    status_counts = Counter(outcome.status for outcome in outcomes.values())
    counts = {status: status_counts[status] for status in ("labelled", "skipped", "failed", "unfinished")}
    return {
        "total": current_count + superseded_count,
        **counts,
        "waiting": current_count - len(outcomes),
        "superseded": superseded_count,
    }


def _is_resubmitted(outcome: Outcome, submission: Submission | None) -> bool:
    """Return whether the segment was submitted to a cluster again, and no pod has started on it since."""
    if submission is None or submission.target is None or outcome.status == "unfinished":
        return False
    ended_at = max([outcome.failed_at, *(timing.finished_at for timing in outcome.done.values())])
    return ended_at < submission.submitted_at and not is_finished(outcome, submission.preset, submission.overrides)


def _compute_segments_per_hour(outcomes: Collection[Outcome]) -> float | None:
    """Return the throughput of the latest active period that labelled a segment, so that pauses are excluded."""
    for period in reversed(_find_active_periods(outcomes)):
        if period.status_counts["labelled"]:
            finished_count = period.status_counts["labelled"] + period.status_counts["skipped"]
            return round(_SECONDS_PER_HOUR * finished_count / max(1.0, period.end_s - period.start_s), 2)
    return None


def _find_active_periods(outcomes: Collection[Outcome]) -> list[_ActivePeriod]:
    """Merge the execution intervals of all completed stages, in chronological order."""
    intervals = []
    for outcome in outcomes:
        for name, timing in outcome.done.items():
            end_s = datetime.fromisoformat(timing.finished_at).timestamp()
            intervals.append((end_s - timing.seconds, end_s, outcome.status if name == outcome.stage else ""))
    periods: list[_ActivePeriod] = []
    for start_s, end_s, status in sorted(intervals):
        if not periods or start_s - periods[-1].end_s > _MAX_PAUSE_S:
            periods.append(_ActivePeriod(start_s, end_s))
        periods[-1].end_s = max(periods[-1].end_s, end_s)
        periods[-1].status_counts[status] += 1
    return periods


def _estimate_remaining_seconds(remaining_count: int, segments_per_hour: float | None) -> int | None:
    if not remaining_count:
        return 0
    return round(_SECONDS_PER_HOUR * remaining_count / segments_per_hour) if segments_per_hour else None


def _build_failure(store: Store, segment: str, outcome: Outcome, submission: Submission | None) -> Failure:
    commands = build_retry_commands(store, segment, outcome, submission.target if submission else None)
    return Failure(segment=segment, stage=outcome.stage, reason=outcome.reason, rerun=commands)


def format_status(status: Status) -> str:
    omitted_states = ["total"] if status.superseded_by else ["total", "superseded"]
    counts = ", ".join(f"{count} {state}" for state, count in status.segments.items() if state not in omitted_states)
    if status.resubmitted:
        counts += f" ({status.resubmitted} submitted again)"
    lines = [f"{status.segments['total']} segments: {counts}", "", _format_row("", _COLUMN_TITLES)]
    lines += [_format_row(name, astuple(stage)) for name, stage in status.stages.items()]
    rate = "not known yet" if status.segments_per_hour is None else f"{status.segments_per_hour:.1f} segments an hour"
    remaining_time = "not known yet" if status.seconds_left is None else str(timedelta(seconds=status.seconds_left))
    lines += ["", f"GPU time: {status.gpu_seconds:.0f} s", f"Throughput: {rate}", f"Time left: {remaining_time}"]
    if status.skip_rate_is_high:
        lines.append(f"WARNING: the skip rate is {status.skip_rate:.1%}, above {MAX_SKIP_RATE:.0%}; check the reasons")
    if status.skips:
        lines += ["", "Skipped:", *(f"  {skip.segment} at {skip.stage}: {skip.reason}" for skip in status.skips)]
    if status.superseded_by:
        lines += ["", "Superseded:"]
        lines += [f"  {segment}: superseded by {successor}" for segment, successor in status.superseded_by.items()]
    if status.outdated:
        lines += ["", "Withheld until relabelled, as the source changed:", *(f"  {name}" for name in status.outdated)]
    for failure in status.failures:
        lines += ["", f"Failed: {failure.segment} at {failure.stage}: {failure.reason}"]
        lines += [f"  {kind + ':':11}{command}" for kind, command in failure.rerun.items()]
    return "\n".join(lines)


def _format_row(label: str, values: Iterable[object]) -> str:
    return f"{label:9}" + "".join(f"{'-' if value is None else value!s:>10}" for value in values)
