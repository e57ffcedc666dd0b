"""The output of `run`, `stage` and `demo`: a one-line verdict on each scan, and the next command."""

import shlex
import shutil
import sys
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence

from splatlabel.common.layers.filters import get_blocking_flags
from splatlabel.common.pipeline.artifacts import ScoreTable
from splatlabel.execution.batch_runner import SegmentResult

_REFERENCE_NAMES = {
    "laser": "the laser",
    "held_out_lidar": "held-out LiDAR",
    "lidar": "its own LiDAR (agreement, not accuracy)",
}
"""The references for the headline error, most independent first."""


def print_run_results(results: Iterable[SegmentResult]) -> list[SegmentResult]:
    """Print errors as they occur, then every verdict, after the progress log. Return the results."""
    collected_results = []
    for result in results:
        _print_error(result)
        collected_results.append(result)
    for result in collected_results:
        print(format_verdict(result))
    _print_status_counts(collected_results)
    return collected_results


def print_stage_results(results: Iterable[SegmentResult], stage: str) -> list[SegmentResult]:
    """Print each error, skip and published scan immediately, since a pod may be killed. Return the results."""
    collected_results = []
    for result in results:
        _print_error(result)
        is_published = stage == "publish" and result.publish_metadata
        if not result.exit_code and (is_published or result.status in ("skipped", "superseded")):
            print(format_verdict(result), flush=True)
        collected_results.append(result)
    _print_status_counts(collected_results)
    return collected_results


def print_next_command(*arguments: str) -> None:
    """Print a shell-quoted `splatlabel` command that also works if the environment is not activated."""
    program = ["splatlabel"] if shutil.which("splatlabel") else [sys.executable, "-m", "splatlabel"]
    print(f"Next: {shlex.join([*program, *arguments])}")


def get_exit_code(results: Sequence[SegmentResult], *, require_labels: bool) -> int:
    """Return the highest exit code, so that any transient failure requests a retry.

    With `require_labels`, return at least 1 if no scan is labelled.
    """
    if exit_code := max((result.exit_code for result in results), default=0):
        return exit_code
    return int(require_labels and not any(result.outcome.status == "labelled" for result in results))


def format_verdict(result: SegmentResult) -> str:
    outcome = result.outcome
    reason = " ".join(outcome.reason.splitlines())
    if result.is_discovery_failure:  # the reason names the source; the URI as given may contain a password
        return f"failed: {reason}"
    if result.successor:
        return f"{result.segment}: {reason}"
    if (metadata := result.publish_metadata) is None:
        return f"{result.segment}: {outcome.status} at `{outcome.stage}`" + (f": {reason}" if reason else "")
    parts = [f"{result.segment}: labelled", _format_accuracy(metadata.scores), _format_flags(metadata.flags), reason]
    return "; ".join(filter(None, parts))


def _format_accuracy(tables: Mapping[str, ScoreTable]) -> str:
    for reference, reference_name in _REFERENCE_NAMES.items():
        scores = tables[reference].candidates.get("splat", {}) if reference in tables else {}
        median_mm = scores.get("median_mm")
        coverage = scores.get("coverage")
        if median_mm is not None and coverage is not None:
            return f"median depth error {median_mm:.1f} mm against {reference_name}, coverage {coverage:.1%}"
    return "no pixel could be scored"


def _format_flags(flags: Sequence[str]) -> str:
    if not flags:
        return "no flags"
    effect = "so the dataset leaves it out by default" if get_blocking_flags(flags) else "but the dataset includes it"
    return f"flagged {', '.join(flags)}, {effect}"


def _print_error(result: SegmentResult) -> None:
    if result.exit_code:
        print(f"error: {result.outcome.reason}", file=sys.stderr)


def _print_status_counts(results: Sequence[SegmentResult]) -> None:
    if len(results) > 1:
        status_counts = Counter(result.status for result in results)
        print(", ".join(f"{count} {status}" for status, count in status_counts.items()))
