"""Detection of edited sources for a worker, and the records that follow from an edit."""

from dataclasses import dataclass
from pathlib import Path

from splatlabel.common.pipeline.records import SourceRecord
from splatlabel.common.pipeline.supersessions import Supersession, update_supersession
from splatlabel.common.scan.source import Source
from splatlabel.common.storage.store import Store
from splatlabel.discovery.lineage import LineageIndex
from splatlabel.discovery.source_content import ContentResolver
from splatlabel.discovery.source_versions import VersionReader
from splatlabel.state.segment_records import SegmentRecords


@dataclass(frozen=True)
class ResolvedSource:
    source: Source
    """With its content id and digests."""
    record: SourceRecord | None = None
    """None if the source's files were not examined, as for a catalog."""


class SourceTracker:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._lineage = LineageIndex(store)
        self._unsaved_records: dict[str, SourceRecord] = {}
        """By segment id. They spare a second read of a source that was resolved while prefetching."""

    def is_superseded(self, source: Source, supersession: Supersession, *, is_discovered: bool) -> bool:
        """Return whether `source` must not be processed. `is_discovered` is false for a stored source."""
        if not supersession.successor:
            return False
        return not (is_discovered and self._lineage.is_restored(source, supersession.successor))

    def resolve_source(
        self, source: Source, records: SegmentRecords, scratch_directory: Path, *, include_laser: bool
    ) -> ResolvedSource:
        """Return `source` as its files are now, without changing the store."""
        if source.kind == "catalog":
            return ResolvedSource(source.resolve_content_id())
        resolver = ContentResolver(
            self._store,
            source,
            stored_source=records.request.source if records.request else None,
            manifests=records.manifests,
            version_reader=VersionReader(self._store.uri),
            scratch_directory=scratch_directory,
        )
        previous = self._unsaved_records.get(source.segment, records.source_record)
        record = resolver.resolve_record(previous, include_laser=include_laser)
        if source.is_export and not (previous and _has_same_content_and_uris(previous, record)):
            versions = self._lineage.find_unsketched_versions(source, scratch_directory)
            record = record.model_copy(update={"unsketched_versions": versions})
        elif previous:
            record = record.model_copy(update={"unsketched_versions": previous.unsketched_versions})
        self._unsaved_records[source.segment] = record
        return ResolvedSource(record.apply_digests(source), record)

    def record_source(self, resolved: ResolvedSource, records: SegmentRecords, supersession: Supersession) -> None:
        """Store the source's record, and withhold the labels that it invalidates. Call it before `set_request`."""
        source = resolved.source
        self._unsaved_records.pop(source.segment, None)
        self._update_outdated_labels(source, records, supersession)
        if resolved.record is None:
            return
        if resolved.record != records.source_record:
            records.set_source_record(resolved.record)
            self._lineage.invalidate_listing()
        if source.is_export:
            self._lineage.supersede_other_versions(source, resolved.record, successor=supersession.successor)

    def _update_outdated_labels(self, source: Source, records: SegmentRecords, supersession: Supersession) -> None:
        if records.request is None or "publish" not in records.manifests:
            return
        published_key = supersession.outdated_content_key or records.request.source.content_key
        outdated_key = "" if published_key == source.content_key else published_key
        if outdated_key != supersession.outdated_content_key:
            update_supersession(self._store, source.segment, outdated_content_key=outdated_key)


def _has_same_content_and_uris(first: SourceRecord, second: SourceRecord) -> bool:
    return first.content.digest == second.content.digest and first.uris == second.uris
