"""Detection of a SOURCE's type from its content, and of the scans that it contains."""

from collections.abc import Callable, Sequence

from splatlabel.common.errors import InputError, SplatlabelError
from splatlabel.common.progress import log
from splatlabel.common.scan.source import Source, normalize_source_uri
from splatlabel.common.storage.archive import open_uri
from splatlabel.discovery import rrd_scans


def discover_sources(
    uri: str,
    segment_ids: Sequence[str],
    *,
    on_error: Callable[[SplatlabelError], object] | None = None,
    excluded_uri: str = "",
) -> list[Source]:
    """Return the scans at `uri`, restricted to `segment_ids` unless that is empty.

    The error of an individual capture is passed to `on_error`, or raised if that is None. The directory
    `excluded_uri` is not searched.
    """
    results = _search_uri(uri, segment_ids, excluded_uri)
    requested_ids = set(segment_ids)
    sources = [result for result in results if isinstance(result, Source)]
    if requested_ids:
        sources = [source for source in sources if source.segment in requested_ids]
        # A damaged capture matters only if it could be a requested segment that is missing.
        if requested_ids == {source.segment for source in sources}:
            return sources
    for result in results:
        if isinstance(result, SplatlabelError):
            if on_error is None:
                raise result
            on_error(result)
    return sources


def _search_uri(uri: str, segment_ids: Sequence[str], excluded_uri: str) -> Sequence[Source | SplatlabelError | None]:
    if scans := rrd_scans.find_scans_without_listing(normalize_source_uri(uri), segment_ids):
        return scans
    store = open_uri(uri)
    entries = store.list_entries()
    if scans := rrd_scans.find_scans_in_directory(store, entries, segment_ids):
        return scans
    # This imports SciPy and OpenCV, which a repeated run on a corpus does not need.
    from splatlabel.discovery.export_search import MAX_SEARCH_DEPTH, ExportSearch
    from splatlabel.stages.ingest.readers.unknown import LAYOUT_REMEDY

    search = ExportSearch(segment_ids, excluded_uri)
    results = search.search_directory(store, entries)
    if search.truncated_urls:
        cause = f"{min(search.truncated_urls)}: the search stops here, at the limit of {MAX_SEARCH_DEPTH} levels"
        if not results:
            raise InputError(f"{cause}, and has found no scan", "give a directory that is nearer to the scans")
        log.info("%s", cause)
    if results:
        return results
    is_empty = not (entries or store.get_size(""))
    cause = "it is empty, or does not exist" if is_empty else "no scan is there, or its layout is unknown"
    raise InputError(f"{uri}: {cause}", LAYOUT_REMEDY)
