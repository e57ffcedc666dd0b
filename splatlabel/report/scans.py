"""The report's data on each scan, read from its outcome and its `publish` manifest."""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal

from pydantic import ValidationError

from splatlabel.common.credentials import redact_credentials
from splatlabel.common.errors import InputError
from splatlabel.common.layers import filters
from splatlabel.common.pipeline import segment_listing
from splatlabel.common.pipeline.artifacts import PublishResult
from splatlabel.common.pipeline.records import Manifest, Outcome
from splatlabel.common.pipeline.supersessions import Supersession, read_supersessions
from splatlabel.common.progress import log
from splatlabel.common.storage.keys import get_record_key
from splatlabel.common.storage.store import Store
from splatlabel.state import store_queries
from splatlabel.state.integrity import mark_damaged_segments

type ScanState = Literal["failed", "skipped", "flagged", "sound", "unfinished", "superseded"]
SCAN_STATES: tuple[ScanState, ...] = ("failed", "skipped", "flagged", "sound", "unfinished", "superseded")
"""In display order, worst first. A labelled scan is `flagged` or `sound`."""
_RANKING_SCORES = ("held_out_lidar.splat_absrel", "lidar.splat_absrel")
"""In order of preference. They require no laser and are independent of the room's size, so all scans are comparable."""


@dataclass(frozen=True, kw_only=True)
class ReportScan:
    segment: str
    outcome: Outcome
    manifest: Manifest | None = None
    """The `publish` manifest. None unless the scan is labelled, because it would describe outdated labels."""
    published: PublishResult | None = None
    """The parsed result of `manifest`."""
    supersession: Supersession | None = None

    @property
    def successor(self) -> str:
        return self.supersession.successor if self.supersession else ""

    @property
    def flags(self) -> list[str]:
        return self.published.flags if self.published else []

    @property
    def source_uri(self) -> str:
        return redact_credentials(self.outcome.request.source.uri) if self.outcome.request else ""

    @property
    def total_seconds(self) -> float:
        return sum(timing.seconds for timing in self.outcome.done.values())

    @property
    def relative_error(self) -> float:
        """The AbsRel that ranks the scan, or infinity if it has none."""
        return next((self.scores[name] for name in _RANKING_SCORES if name in self.scores), math.inf)

    @cached_property
    def state(self) -> ScanState:
        if self.successor:
            return "superseded"
        if self.outcome.status != "labelled":
            return self.outcome.status
        return "flagged" if filters.get_blocking_flags(self.flags) else "sound"

    @cached_property
    def scores(self) -> dict[str, float]:
        """The finite scores, by `<reference>.<candidate>_<score>`."""
        return filters.flatten_scores(self.published.scores, self.published.moving_fraction) if self.published else {}


@dataclass(frozen=True, kw_only=True)
class ReportCorpus:
    store: Store
    scans: list[ReportScan]
    """Worst first."""
    waiting_count: int
    """The number of submitted segments that have no record yet."""


def read_corpus(uri: str) -> ReportCorpus:
    """Read the store at `uri`."""
    store = Store(uri)
    outcomes = mark_damaged_segments(store, store_queries.read_outcomes(store, segment_listing.list_segments(store)))
    waiting_segments = _read_submitted_segments(store) - outcomes.keys()
    if not outcomes and not waiting_segments:
        raise segment_listing.make_not_a_store_error(uri)
    scans = [
        ReportScan(segment=segment, outcome=outcome)
        for segment, outcome in outcomes.items()
        if outcome.status != "labelled"
    ]
    labelled_segments = [segment for segment, outcome in outcomes.items() if outcome.status == "labelled"]
    manifest_contents = store.read_many([get_record_key(segment, "publish") for segment in labelled_segments])
    for segment, content in zip(labelled_segments, manifest_contents, strict=True):
        scans.append(_parse_labelled_scan(store, segment, outcomes[segment], content))
    supersessions = read_supersessions(store)
    scans = [replace(scan, supersession=supersessions.get(scan.segment)) for scan in scans]
    return ReportCorpus(store=store, scans=sorted(scans, key=_get_sort_key), waiting_count=len(waiting_segments))


def _read_submitted_segments(store: Store) -> set[str]:
    try:
        return {segment for submission in store_queries.read_submissions(store) for segment in submission.segments}
    except InputError as error:
        log.warning("warning: waiting scans are not counted: %s", error)
        return set()


def _parse_labelled_scan(store: Store, segment: str, outcome: Outcome, manifest_content: bytes | None) -> ReportScan:
    """Return the scan, which counts as failed if its manifest is missing or damaged."""
    try:
        manifest, published = _parse_manifest(manifest_content, store.get_url(get_record_key(segment, "publish")))
    except InputError as error:
        failure = outcome.model_copy(update={"status": "failed", "reason": str(error)})
        return ReportScan(segment=segment, outcome=failure)
    return ReportScan(segment=segment, outcome=outcome, manifest=manifest, published=published)


def _parse_manifest(content: bytes | None, url: str) -> tuple[Manifest, PublishResult]:
    if (manifest := Manifest.parse(content, url)) is None:
        raise InputError(f"{url}: the file is missing", "run the segment again")
    try:
        return manifest, manifest.parse_result(PublishResult)
    except ValidationError as error:
        raise InputError(f"{url}: damaged", "delete it and run the segment again") from error


def _get_sort_key(scan: ReportScan) -> tuple[int, float, str]:
    return SCAN_STATES.index(scan.state), -scan.relative_error, scan.segment
