"""Recursive search of directories and zip archives for scans and exports."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import chain, islice

from splatlabel.common.concurrency import parallel_map
from splatlabel.common.errors import InputError, SplatlabelError
from splatlabel.common.progress import log
from splatlabel.common.scan.source import APP_SUBDIRECTORY_NAMES, Source
from splatlabel.common.storage import keys
from splatlabel.common.storage.archive import ReadableStore, is_archive, open_child
from splatlabel.common.storage.store import DirectoryListing
from splatlabel.discovery import rrd_scans
from splatlabel.stages.ingest.capture import make_qualified_slug, make_slug
from splatlabel.stages.ingest.directory import Directory
from splatlabel.stages.ingest.readers import find_reader

MAX_SEARCH_DEPTH = 6
"""Levels of directories and archives below a SOURCE."""

type SearchResult = Source | SplatlabelError | None
"""None stands for an export that was not requested."""


@dataclass(frozen=True)
class ExportSearch:
    segment_ids: Sequence[str]
    """The requested segments; empty for all."""
    excluded_uri: str
    """A directory that is not searched."""
    truncated_urls: list[str] = field(default_factory=list)
    """The directories at `MAX_SEARCH_DEPTH` whose children were not searched."""

    def search_directory(
        self, store: ReadableStore, entries: DirectoryListing, depth: int = 0, *, concurrent: bool = True
    ) -> list[SearchResult]:
        """Return the scans and errors in a directory that is not a corpus. `entries` is its listing.

        With `concurrent`, the first level that has several children visits them in parallel.
        """
        direct_results = self._read_export(store, entries)
        if direct_results and isinstance(direct_results[0], Source):
            return direct_results
        # A directory with a single marker file may be a directory of captures that contains a leftover file.
        markers = (name for name, size in entries.items() if find_reader(Directory(store, {name: size})))
        is_ambiguous = bool(direct_results) and len(list(islice(markers, 2))) == 1
        if depth == MAX_SEARCH_DEPTH and not direct_results and self._list_searchable_children(store, entries):
            self.truncated_urls.append(store.uri)
        if depth == MAX_SEARCH_DEPTH or (direct_results == [None] and not is_ambiguous):
            return direct_results
        child_results = self._search_children(store, entries, depth, concurrent=concurrent)
        if direct_results and all(isinstance(result, SplatlabelError) for result in child_results):
            return direct_results
        return child_results if is_ambiguous else direct_results + child_results

    def _search_children(
        self, store: ReadableStore, entries: DirectoryListing, depth: int, *, concurrent: bool
    ) -> list[SearchResult]:
        names = self._list_searchable_children(store, entries)
        worker_count = store.max_concurrent_requests if concurrent and len(names) > 1 else 1

        def search_child(name: str) -> list[SearchResult]:
            try:
                child = open_child(store, name)
                listing = child.list_entries()
                if scans := rrd_scans.find_scans_in_directory(child, listing, self.segment_ids):
                    return [*scans]
                return self.search_directory(child, listing, depth + 1, concurrent=concurrent and worker_count == 1)
            except SplatlabelError as error:
                return [error]

        results = dict(zip(names, parallel_map(search_child, names, max_workers=worker_count), strict=True))
        is_inside_export = any(name.lower() in APP_SUBDIRECTORY_NAMES for name in names)
        if any(results.values()) and not self.segment_ids and not is_inside_export:
            results |= {name: _report_child_without_scans(store, name) for name in names if not results[name]}
        return list(chain.from_iterable(results.values()))

    def _list_searchable_children(self, store: ReadableStore, entries: DirectoryListing) -> list[str]:
        ignored_names = {"__MACOSX"}
        if keys.SEGMENTS in entries or keys.SUBMISSIONS in entries:
            ignored_names |= keys.TOP_LEVEL_DIRECTORIES
        names = (name for name, size in entries.items() if size is None or is_archive(name))
        return [name for name in names if name not in ignored_names and store.get_url(name) != self.excluded_uri]

    def _read_export(self, store: ReadableStore, entries: DirectoryListing) -> list[SearchResult]:
        """Return one result if a reader recognises the directory, and none otherwise."""
        directory = Directory(store, entries)
        reader = find_reader(directory)
        if reader is None:
            return []
        try:
            return [reader.read_capture(directory).to_source() if self._has_requested_name(store.uri) else None]
        except SplatlabelError as error:
            return [error]
        except Exception as error:  # one capture must not abort the batch
            log.error("%s: unexpected failure", store.uri, exc_info=error)
            cause = f"{store.uri}: {type(error).__name__}: {error}"
            return [SplatlabelError(cause, "report this as a bug, with the traceback above")]

    def _has_requested_name(self, url: str) -> bool:
        """Compare slugs, so that a pod with a few ids among thousands of captures reads only the candidates."""
        requested_slugs = {segment.rpartition("-")[0] for segment in self.segment_ids}
        return not requested_slugs or not requested_slugs.isdisjoint([make_slug(url), make_qualified_slug(url)])


def _report_child_without_scans(store: ReadableStore, name: str) -> list[SearchResult]:
    """Return an error for an empty directory next to captures, which suggests a failed copy. Log any other."""
    if not open_child(store, name).list_entries():
        return [InputError(f"{store.get_url(name)}: it is empty", "copy the export into it, or remove it")]
    log.info("%s: no scan is there", store.get_url(name))
    return []
