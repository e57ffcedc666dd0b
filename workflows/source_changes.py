"""Whether a finished segment needs a Workflow because its source has changed."""

import tempfile
from pathlib import Path

from splatlabel.common.errors import InputError
from splatlabel.common.pipeline.records import Outcome, SourceRecord
from splatlabel.common.scan.source import LASER_LAYERS, SOURCE_LAYERS, Source
from splatlabel.common.storage.store import Store
from splatlabel.discovery.lineage import LineageIndex
from splatlabel.discovery.source_content import ContentResolver, is_modified_since
from splatlabel.discovery.source_versions import VersionReader
from splatlabel.state.segment_records import SegmentRecords


class SourceChangeDetector:
    """Reads a source's files only if their version tags have changed. It leaves every decoding to the pods."""

    def __init__(self, store: Store, *, scan_count: int, is_discovered: bool) -> None:
        """`is_discovered` is false if the sources are from stored requests."""
        self._store = store
        self._is_discovered = is_discovered
        self._lineage = LineageIndex(store)
        self._version_reader = VersionReader(store.uri, scan_count=scan_count)

    def is_restored(self, source: Source, successor: str) -> bool:
        """Return whether the edit by which `successor` superseded `source` has been reverted."""
        return self._is_discovered and self._lineage.is_restored(source, successor)

    def has_changed(self, source: Source, outcome: Outcome) -> bool:
        """Return whether `source` may differ from the one that `outcome` is for."""
        if source.kind == "catalog":
            return False
        try:
            record = SourceRecord.load(self._store, source.segment, "source")
            if record is None and source.is_export:
                # Only an `ingest` pod can compare the export, or another version of it, with the stored layers.
                has_other_versions = self._is_discovered and self._lineage.has_colocated_segments(source)
                return has_other_versions or self._is_newer_than_results(source, outcome)
            if record is None and not self._is_newer_than_results(source, outcome):
                return False
            return self._has_other_digests(source, outcome, record)
        except InputError:  # a pod reports a damaged SOURCE, but a stored source does not have to exist any more
            return self._is_discovered

    def _is_newer_than_results(self, source: Source, outcome: Outcome) -> bool:
        return any(
            is_modified_since(self._version_reader.read_version(source, layers), outcome.done[stage])
            for stage, layers in (("ingest", SOURCE_LAYERS), ("evaluate", LASER_LAYERS))
            if stage in outcome.done and (stage == "ingest" or not source.is_export)
        )

    def _has_other_digests(self, source: Source, outcome: Outcome, record: SourceRecord | None) -> bool:
        assert outcome.request
        stored_source = outcome.request.source
        has_digests = stored_source.content_digest and (stored_source.laser_digest or "evaluate" not in outcome.done)
        needs_manifests = not source.is_export and not has_digests  # they decide whether a digest is adopted
        with tempfile.TemporaryDirectory(prefix="splatlabel-") as scratch_directory:
            resolver = ContentResolver(
                self._store,
                source,
                stored_source=stored_source,
                manifests=SegmentRecords(self._store, source.segment).manifests if needs_manifests else {},
                version_reader=self._version_reader,
                scratch_directory=Path(scratch_directory),
            )
            current = resolver.resolve_record(record, include_laser="evaluate" in outcome.done)
        resolved = current.apply_digests(source)
        if (resolved.content_key, resolved.laser_digest) != (stored_source.content_key, stored_source.laser_digest):
            return True
        if current != record:
            current.save(self._store, source.segment, "source")  # the next submission need not read the files
        return False
