"""Supersession among the segments that are versions of one capture.

An edit to an export's poses gives it a new segment id. Two segments are versions of one capture if they were found at
the same URI and share most of their colour or depth images. The version that is at that URI now supersedes the others.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from threading import Lock

from splatlabel.common.errors import InputError, TransientError
from splatlabel.common.pipeline import segment_listing, supersessions
from splatlabel.common.pipeline.records import Manifest, RunRequest, SourceRecord
from splatlabel.common.progress import log
from splatlabel.common.scan.source import Source
from splatlabel.common.storage.keys import get_record_key
from splatlabel.common.storage.store import Store


class LineageIndex:
    """Finds the segments that share a source URI. Their ids have the same slug, so only those records are read."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._lock = Lock()
        self._unvisited_by_slug: defaultdict[str, set[str]] | None = None
        """The listed segments whose records have not been read. None until the store is listed."""
        self._segments_by_uri: defaultdict[str, set[str]] = defaultdict(set)
        self._indexed_segments: set[str] = set()

    def invalidate_listing(self) -> None:
        """Make the next query include the segments that other workers have added."""
        with self._lock:
            self._unvisited_by_slug = None

    def is_restored(self, source: Source, successor: str) -> bool:
        """Return whether the superseded `source` has replaced `successor`, rather than being a copy elsewhere."""
        record = SourceRecord.load(self._store, successor, "source")
        return record is None or source.uri in record.uris

    def has_colocated_segments(self, source: Source) -> bool:
        return bool(self._find_colocated_segments(source))

    def find_unsketched_versions(self, source: Source, scratch_directory: Path) -> list[str]:
        """Return the versions of the export `source` that have no `SourceRecord`, by comparing their source layers."""
        colocated = self._find_colocated_segments(source)
        candidates = [segment for segment, record in self._load_records(colocated).items() if record is None]
        manifests = {
            segment: manifest for segment in candidates if (manifest := Manifest.load(self._store, segment, "ingest"))
        }
        if not manifests:
            return []
        # Imported lazily: it needs the decoders of the `ingest` extra.
        from splatlabel.stages.ingest import IngestSettings
        from splatlabel.stages.ingest.comparison import IngestedScan
        from splatlabel.stages.ingest.readers import read_segment_capture

        directory = scratch_directory / "lineage"
        versions = []
        with suppress(InputError):  # `ingest` reports a damaged export
            capture = read_segment_capture(source, source.get_download_directory(scratch_directory))
            scan = IngestedScan.from_capture(capture, source.segment, IngestSettings().crf, directory)
            for segment, manifest in manifests.items():
                with suppress(InputError):  # damaged layers are no evidence of a shared capture
                    stored_scan = IngestedScan.from_manifest(self._store, segment, manifest, directory)
                    if stored_scan and scan.is_same_capture(stored_scan):
                        versions.append(segment)
        return versions

    def supersede_other_versions(self, source: Source, record: SourceRecord, *, successor: str) -> None:
        """Make the export `source` the current version of its capture. `successor` has superseded it, if not empty.

        `record` must be in the store already, so that of two concurrent workers at least one finds the other.
        """
        from splatlabel.stages.ingest.content import is_same_capture  # needs SciPy, like every export

        colocated = self._load_records(self._find_colocated_segments(source))
        versions = {
            segment
            for segment, other in colocated.items()
            if other and is_same_capture(record.sketches, other.sketches)
        }
        versions.update(record.unsketched_versions, filter(None, [successor]))
        if not versions:
            return
        stored = supersessions.read_supersessions(self._store)
        successors = supersessions.get_successors(stored)
        versions = _expand_lineage({source.segment, *versions}, successors) - {source.segment}
        pending = sorted(segment for segment in versions if successors.get(segment) != source.segment)
        if not pending and not successor:
            return
        self._require_unchanged(source)
        original = self._choose_original(source.segment, versions, supersessions.get_original_segments(stored))
        for segment in pending:
            supersessions.update_supersession(self._store, segment, successor=source.segment, original_segment=original)
            log.info("  %s is superseded by %s", segment, source.segment)
        # Cleared last, so that an interruption withholds both versions rather than delivering both.
        supersessions.update_supersession(self._store, source.segment, successor="", original_segment="")

    def _choose_original(self, segment: str, versions: set[str], originals: Mapping[str, str]) -> str:
        """Return the id that decides the lineage's split. A version that has been in the dataset retains its split."""
        candidates = [segment, *sorted(versions)]
        if original := next((originals[candidate] for candidate in candidates if candidate in originals), None):
            return original
        sizes = self._store.get_sizes([get_record_key(candidate, "publish") for candidate in candidates])
        return next((candidate for candidate, size in zip(candidates, sizes, strict=True) if size), segment)

    def _require_unchanged(self, source: Source) -> None:
        """Prevent a slow worker from superseding a version that has replaced its own in the meantime."""
        from splatlabel.stages.ingest.readers import read_segment_capture

        # The version tag is too strict for this: it also covers unrelated files, such as this command's log.
        try:
            read_segment_capture(source)
        except InputError as error:
            raise TransientError(f"{source.uri}: it changed while it was being read", "run it again") from error

    def _find_colocated_segments(self, source: Source) -> list[str]:
        """Return the other segments that have been found at the URI of `source`."""
        with self._lock:
            if self._unvisited_by_slug is None:
                self._unvisited_by_slug = defaultdict(set)
                for segment in set(segment_listing.list_segments(self._store)) - self._indexed_segments:
                    self._unvisited_by_slug[_get_slug(segment)].add(segment)
            slug = _get_slug(source.segment)
            if self._unvisited_by_slug[slug] - {source.segment}:
                self._index_segments(self._unvisited_by_slug.pop(slug))
            return sorted(self._segments_by_uri[source.uri] - {source.segment})

    def _index_segments(self, segments: set[str]) -> None:
        records = self._load_records(segments)
        uris_by_segment = {segment: record.uris for segment, record in records.items() if record}
        unrecorded = [segment for segment in records if segment not in uris_by_segment]
        contents = self._store.read_many([get_record_key(segment, "request") for segment in unrecorded])
        for segment, content in zip(unrecorded, contents, strict=True):
            with suppress(InputError):  # reported when that segment is processed
                if request := RunRequest.parse(content, segment):
                    uris_by_segment[segment] = [request.source.uri]
        for segment, uris in uris_by_segment.items():
            self._indexed_segments.add(segment)
            for uri in uris:
                self._segments_by_uri[uri].add(segment)

    def _load_records(self, segments: Iterable[str]) -> dict[str, SourceRecord | None]:
        """Return each segment's record. An unreadable one counts as missing, so it does not fail other segments."""
        records: dict[str, SourceRecord | None] = dict.fromkeys(segments)
        contents = self._store.read_many([get_record_key(segment, "source") for segment in records])
        for segment, content in zip(list(records), contents, strict=True):
            with suppress(InputError):
                records[segment] = SourceRecord.parse(content, segment)
        return records


def _get_slug(segment: str) -> str:
    return segment.rpartition("-")[0]


def _expand_lineage(segments: set[str], successors: Mapping[str, str]) -> set[str]:
    """Return the connected component of `segments` in the graph of `successors`."""
    linked = {version for link in successors.items() if not segments.isdisjoint(link) for version in link}
    return segments if linked <= segments else _expand_lineage(segments | linked, successors)
