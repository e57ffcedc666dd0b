"""The differences in settings, scores and times between the same scans of two stores."""

import statistics
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

from splatlabel.common.concurrency import parallel_map
from splatlabel.common.credentials import redact_credentials
from splatlabel.common.errors import InputError
from splatlabel.common.pipeline.records import Manifest
from splatlabel.common.storage.store import Store
from splatlabel.config.settings import get_defaults
from splatlabel.config.stages import STAGES
from splatlabel.report.scans import ReportScan, read_corpus
from splatlabel.report.score_format import REFERENCE_TITLES, SCORE_FORMATS, ScoreFormat
from splatlabel.report.tables import Table

_COMPARED_METRICS = (
    *("l1_mm", "median_mm", "edge_l1_mm", "normal_degrees", "coverage", "psnr_db"),
    *("trusted", "wrong", "boundary_recall", "boundary_precision"),
)
_SCORE_FORMATS = {
    f"{reference}.{candidate}_{metric}": SCORE_FORMATS[metric]
    for reference in REFERENCE_TITLES
    for candidate in ("splat", "wide", "ultrawide")
    for metric in _COMPARED_METRICS
}
_TIME_FORMAT = ScoreFormat("seconds", ".1f")
_TOTAL_TIME = "total time (s)"


class ScanPair(NamedTuple):
    first: ReportScan
    second: ReportScan
    settings: dict[str, tuple[Any, Any]]
    """The values of each differing `<stage>.<key>`, for the stages that both scans completed."""

    @property
    def is_labelled(self) -> bool:
        return bool(self.first.published and self.second.published)


@dataclass(frozen=True, kw_only=True)
class StoreComparison:
    stores: tuple[Store, Store]
    pairs: list[ScanPair]
    """Ordered by segment id."""
    unpaired_counts: tuple[int, int]
    """The number of scans that only the first store has, and only the second."""

    def build_tables(self) -> dict[str, Table]:
        """Return each scan's table by segment id, followed by a table of medians if several are labelled."""
        tables = {pair.first.segment: _build_pair_table(pair) for pair in self.pairs}
        labelled_pairs = [pair for pair in self.pairs if pair.is_labelled]
        if len(labelled_pairs) > 1:
            title = f"median of {len(labelled_pairs)} scans"
            tables[title] = _build_table(title, list(_iter_median_rows(labelled_pairs)))
        return tables

    def describe_stores(self) -> list[str]:
        return [
            f"{name}: {store.uri}" + (f" (scans that only it has: {count})" if count else "")
            for name, store, count in zip("AB", self.stores, self.unpaired_counts, strict=True)
        ]


def compare_stores(first_uri: str, second_uri: str, segments: Sequence[str] = ()) -> StoreComparison:
    """Pair the scans that have the same id in both stores, or only `segments` if any are given."""
    corpora = read_corpus(first_uri), read_corpus(second_uri)
    first_store, second_store = (corpus.store for corpus in corpora)
    first_scans, second_scans = ({scan.segment: scan for scan in corpus.scans} for corpus in corpora)
    for store, scans in ((first_store, first_scans), (second_store, second_scans)):
        if missing_segments := sorted(set(segments) - scans.keys()):
            raise InputError(f"segment {missing_segments[0]} is not in {store.uri}", "give a scan of both stores")
    common_segments = first_scans.keys() & second_scans.keys()
    if not common_segments:
        raise InputError(
            f"{first_store.uri} and {second_store.uri} have no scan in common", "label the same source into both"
        )

    def pair_scans(segment: str) -> ScanPair:
        first_values, second_values = (_read_settings(store, segment) for store in (first_store, second_store))
        settings = {
            name: (value, second_values[name])
            for name, value in first_values.items()
            if value != second_values.get(name, value)
        }
        return ScanPair(first_scans[segment], second_scans[segment], settings)

    max_workers = max(first_store.max_concurrent_requests, second_store.max_concurrent_requests)
    return StoreComparison(
        stores=(first_store, second_store),
        pairs=list(parallel_map(pair_scans, sorted(set(segments) or common_segments), max_workers=max_workers)),
        unpaired_counts=(len(first_scans) - len(common_segments), len(second_scans) - len(common_segments)),
    )


def _read_settings(store: Store, segment: str) -> dict[str, Any]:
    """Return the values that the completed stages ran with. A preset's name would not show a changed default."""
    values: dict[str, Any] = {}
    for name, stage in STAGES.items():
        with suppress(InputError):  # a damaged manifest counts as missing
            if manifest := Manifest.load(store, segment, name):
                stage_values = get_defaults(stage.settings) | manifest.settings
                values |= {f"{name}.{key}": value for key, value in stage_values.items()}
    return values


def _get_numbers(scan: ReportScan) -> dict[str, float]:
    """Return the compared scores and times of `scan`, by row title."""
    scores = {name: scan.scores[name] for name in _SCORE_FORMATS if name in scan.scores}
    times_s = {f"{stage} time (s)": timing.seconds for stage, timing in scan.outcome.done.items()}
    return scores | times_s | {_TOTAL_TIME: scan.total_seconds}


def _list_number_titles() -> list[str]:
    return [*_SCORE_FORMATS, *(f"{stage} time (s)" for stage in STAGES), _TOTAL_TIME]


def _build_pair_table(pair: ScanPair) -> Table:
    first_numbers = _get_numbers(pair.first)
    second_numbers = _get_numbers(pair.second)
    rows = [["state", _format_state(pair.first), _format_state(pair.second), ""]]
    rows += [
        [name, *(redact_credentials(str(value)) for value in values), ""] for name, values in pair.settings.items()
    ]
    rows += [
        _format_number_row(title, first_numbers.get(title), second_numbers.get(title))
        for title in _list_number_titles()
        if title in first_numbers or title in second_numbers
    ]
    return _build_table(pair.first.segment, rows)


def _iter_median_rows(pairs: Sequence[ScanPair]) -> Iterator[list[str]]:
    """Yield each number's medians over the scans that have it in both stores."""
    numbers = [(_get_numbers(pair.first), _get_numbers(pair.second)) for pair in pairs]
    for title in _list_number_titles():
        if values := [(first[title], second[title]) for first, second in numbers if title in first and title in second]:
            yield _format_number_row(title, *map(statistics.median, zip(*values, strict=True)))


def _build_table(title: str, rows: list[list[str]]) -> Table:
    return Table([title, "A", "B", "B / A"], rows)


def _format_state(scan: ReportScan) -> str:
    return ", ".join([scan.state, *scan.flags]) if scan.published else f"{scan.state} at {scan.outcome.stage}"


def _format_number_row(title: str, first: float | None, second: float | None) -> list[str]:
    number_format = _SCORE_FORMATS.get(title, _TIME_FORMAT)
    ratio = f"{second / first:.2f}" if first and second is not None else ""
    return [title, number_format.format_value(first), number_format.format_value(second), ratio]
