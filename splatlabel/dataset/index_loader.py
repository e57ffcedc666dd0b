"""Loading the indexes of the scans in a store that pass a `ScanFilter`."""

from collections.abc import Iterator, Sequence
from itertools import batched
from typing import NamedTuple

from splatlabel.common.errors import InputError
from splatlabel.common.layers.filters import (
    Exclusion,
    ExclusionReason,
    ScanAttributes,
    ScanSelection,
    format_exclusions,
)
from splatlabel.common.layers.index import ScanIndex
from splatlabel.common.pipeline import segment_listing, supersessions
from splatlabel.common.pipeline.segment_ids import validate_segment_id
from splatlabel.common.progress import log
from splatlabel.common.storage.keys import get_index_key
from splatlabel.common.storage.store import Store

_READ_BATCH_SIZE = 64
_NOT_LABELLED = Exclusion(ExclusionReason.NOT_LABELLED, "not labelled (see `splatlabel status`)")
_INDEX_MISSING = Exclusion(
    ExclusionReason.INDEX_MISSING, "labelled, but without an index.parquet (`splatlabel run` rebuilds it)"
)
_SKIPPED = Exclusion(ExclusionReason.SKIPPED, "skipped by a later run (see `splatlabel status`)")


class _StoredScan(NamedTuple):
    segment: str
    status: str | None
    """The status of the latest run, if it has an outcome."""
    index_content: bytes | None


def iter_selected_scans(
    store: Store, selection: ScanSelection, segments: Sequence[str] | None = None, *, include_skipped: bool = False
) -> Iterator[tuple[str, ScanIndex]]:
    """Add the store's scans to `selection`, and yield the id and index of each that passes, ordered by id.

    A later run that failed or is in progress leaves the last labels in use, unless their source has been corrected.
    It is an error if no scan passes.

    Args:
        segments: Only these scans, even if they are superseded. None means all.
        include_skipped: Also use a scan that was labelled, and then skipped by a later run.
    """
    stored_scans = _iter_stored_scans(store, resolve_segments(store, segments))
    superseded = supersessions.read_supersessions(store)
    original_segments = supersessions.get_original_segments(superseded)
    for scan in stored_scans:
        scan_index = _parse_index(store, scan)  # holds the GIL, so a thread pool is slower
        supersession = superseded.get(scan.segment)
        if supersession and segments is not None:
            log.warning("warning: %s is %s", scan.segment, supersession.description)
            supersession = None
        if scan_index is None:
            selection.exclusions[scan.segment] = _INDEX_MISSING if scan.status == "labelled" else _NOT_LABELLED
        elif scan.status == "skipped" and not include_skipped:
            selection.exclusions[scan.segment] = _SKIPPED
        else:
            attributes = _get_attributes(scan_index, supersession, original_segments.get(scan.segment))
            if selection.add_scan(scan.segment, attributes):
                yield scan.segment, scan_index
    selection.validate_score_names()
    if not selection.segments:
        raise InputError(
            f"{store.uri}: no scan is left: {format_exclusions(selection.exclusions)}",
            "relax the filters, or label more scans",
        )
    unrequested = {
        segment: exclusion for segment, exclusion in selection.exclusions.items() if not exclusion.is_requested
    }
    if unrequested:
        log.warning(
            "left out %d of %d scans: %s", len(unrequested), selection.scan_count, format_exclusions(unrequested)
        )


def resolve_segments(store: Store, requested: Sequence[str] | None) -> list[str]:
    """Return the sorted ids of `requested`, which must be in `store`, or for None those of all its segments."""
    stored_segments = segment_listing.list_segments(store)
    if not stored_segments:
        raise segment_listing.make_not_a_store_error(store.uri)
    if requested is None:
        return stored_segments
    if missing := sorted(set(map(validate_segment_id, requested)) - set(stored_segments)):
        raise InputError(f"segment {missing[0]} is not in {store.uri}", "check the id, or the path of a segment list")
    return sorted(set(requested))


def _iter_stored_scans(store: Store, segments: list[str]) -> Iterator[_StoredScan]:
    for batch in batched(segments, _READ_BATCH_SIZE):
        outcomes = segment_listing.read_stored_outcomes(store, batch)
        contents = store.read_many([get_index_key(segment) for segment in batch])
        for segment, content in zip(batch, contents, strict=True):
            yield _StoredScan(segment, outcomes[segment].status if segment in outcomes else None, content)


def _parse_index(store: Store, scan: _StoredScan) -> ScanIndex | None:
    if scan.index_content is None:
        return None
    return ScanIndex.parse(scan.index_content, store.get_url(get_index_key(scan.segment)))


def _get_attributes(
    scan_index: ScanIndex, supersession: supersessions.Supersession | None, original_segment: str | None
) -> ScanAttributes:
    summary = scan_index.summary
    return ScanAttributes(
        flags=summary.flags,
        scores=summary.scores,
        has_motion_mask=summary.has_motion_mask,
        official_split=summary.split,
        visit_id=summary.visit_id,
        supersession=supersession,
        original_segment=original_segment,
    )
