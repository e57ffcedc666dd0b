"""The choice among several sources that have the same segment id."""

import tempfile
from collections import defaultdict
from collections.abc import Callable, Iterable
from pathlib import Path

from splatlabel.common.errors import InputError, SplatlabelError
from splatlabel.common.progress import log
from splatlabel.common.scan.source import Source


def deduplicate_sources(
    sources: Iterable[Source], on_error: Callable[[SplatlabelError], object] | None = None
) -> dict[str, Source]:
    """Return the first source of each segment, by segment id.

    A segment whose exports differ in content, as an edited export and its backup do, is omitted. Its error is passed
    to `on_error`, or raised if that is None.
    """
    copies_by_segment: defaultdict[str, dict[str, Source]] = defaultdict(dict)
    for source in sources:
        copies_by_segment[source.segment].setdefault(source.uri, source)
    unique_sources = {}
    for segment, copies_by_uri in copies_by_segment.items():
        try:
            unique_sources[segment] = _choose_copy(*copies_by_uri.values())
        except SplatlabelError as error:
            if on_error is None:
                raise
            on_error(error)
    return unique_sources


def _choose_copy(first: Source, *others: Source) -> Source:
    export_copies = [other for other in others if first.is_export and other.is_export]
    digest = _compute_digest(first) if export_copies else ""
    for other in export_copies:
        if _compute_digest(other) != digest:
            raise InputError(
                f"{first.uri} and {other.uri} are both segment {first.segment}, but their content differs",
                "move or rename the outdated one, or give only the current one as SOURCE",
            )
    for other in others:
        log.info("%s is also in %s; using %s", first.segment, other.uri, first.uri)
    return first


def _compute_digest(source: Source) -> str:
    # Imported lazily: the readers need SciPy and OpenCV, which a repeated run on a corpus does not.
    from splatlabel.stages.ingest.content import hash_capture
    from splatlabel.stages.ingest.readers import read_segment_capture

    with tempfile.TemporaryDirectory(prefix="splatlabel-") as download_directory:
        return hash_capture(read_segment_capture(source), Path(download_directory)).digest
