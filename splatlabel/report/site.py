"""Incremental update of the report's directory."""

import hashlib
from collections.abc import Iterable
from contextlib import suppress
from itertools import islice
from pathlib import Path

from splatlabel.common.concurrency import parallel_map
from splatlabel.common.errors import InputError
from splatlabel.common.pipeline import artifacts
from splatlabel.common.pipeline.records import Record, hash_json
from splatlabel.common.progress import log, track
from splatlabel.common.storage import keys, ownership
from splatlabel.common.storage.store import Store
from splatlabel.report import pages
from splatlabel.report.scans import ReportCorpus, ReportScan

_INDEX_KEY = "index.html"
_CONTENTS_KEY = "contents.json"
_INDEX_PREVIEW_COUNT = 3
_PAGE_HEAD = (
    b'<!doctype html>\n<html lang="en">\n<head>\n<meta charset="utf-8">\n<meta name="generator" content="splatlabel">'
)
_CONTENTS_HEAD = b'{\n "format_version": 1,\n "pages": {'
_STALE_FINGERPRINT = ""


class ReportContents(Record):
    """The scan pages that a report wrote. No other file is ever removed."""

    pages: dict[str, str]
    """By page key, the fingerprint of its inputs, or `_STALE_FINGERPRINT` if it must be rewritten."""


def write_pages(corpus: ReportCorpus, *, out: str | None = None) -> str:
    """Write the index and the pages of changed scans to `out`, and return the index's URI.

    `out` defaults to the store's report directory.
    """
    site = _open_site(corpus.store, out)
    previous_fingerprints = _read_page_fingerprints(site)
    existing_keys = {f"{pages.SCAN_PAGE_DIRECTORY}/{name}" for name in site.list_entries(pages.SCAN_PAGE_DIRECTORY)}
    scans_by_key = {pages.get_page_key(scan.segment): scan for scan in corpus.scans}
    fingerprints = {key: _compute_page_fingerprint(corpus.store, scan) for key, scan in scans_by_key.items()}
    stale_scans = {
        key: scan
        for key, scan in scans_by_key.items()
        if key not in existing_keys or previous_fingerprints.get(key) != fingerprints[key]
    }
    _require_replaceable_pages(site, sorted(stale_scans.keys() & existing_keys))
    # Invalidated first, so that a page of an interrupted report is never mistaken for an older version.
    _write_page_fingerprints(site, previous_fingerprints | dict.fromkeys(stale_scans, _STALE_FINGERPRINT))
    incomplete_keys = _write_scan_pages(corpus.store, stale_scans, site)
    site.write(_INDEX_KEY, pages.render_index_page(corpus, _read_worst_previews(corpus)))
    obsolete_keys = (previous_fingerprints.keys() & existing_keys) - fingerprints.keys()
    ownership.remove_owned_files(site, obsolete_keys, _is_report_file)
    _write_page_fingerprints(site, fingerprints | dict.fromkeys(incomplete_keys, _STALE_FINGERPRINT))
    unchanged_count = len(scans_by_key) - len(stale_scans)
    log.info("%d scans: %d pages written, %d unchanged", len(scans_by_key), len(stale_scans), unchanged_count)
    return site.get_url(_INDEX_KEY)


def require_replaceable_report(store: Store, segments: Iterable[str]) -> None:
    """Raise `InputError` if a report on `segments` in the default directory would replace a foreign file."""
    _require_replaceable_pages(_open_site(store, None), map(pages.get_page_key, segments))


def _open_site(store: Store, out: str | None) -> Store:
    return store.get_subdirectory(keys.REPORT) if out is None else Store(out)


def _require_replaceable_pages(site: Store, scan_page_keys: Iterable[str]) -> None:
    ownership.require_replaceable(site, [_INDEX_KEY, _CONTENTS_KEY, *scan_page_keys], _is_report_file)


def open_single_page(path: Path) -> tuple[Store, str]:
    """Return the store and key for a page at `path`. Raise `InputError` if it is a foreign file."""
    store, key = ownership.open_local_output(path)
    ownership.require_replaceable(store, [key], _is_report_file, option="--page")
    return store, key


def _is_report_file(file: ownership.ExistingFile) -> bool:
    """Return whether `file` starts as a report writes it, as far as it goes: a truncated file is rewritten."""
    expected_head = _CONTENTS_HEAD if file.key == _CONTENTS_KEY else _PAGE_HEAD
    return expected_head.startswith(file.read_head(len(expected_head)))


def _read_page_fingerprints(site: Store) -> dict[str, str]:
    """Return the recorded fingerprints by page key. A damaged record counts as missing."""
    with suppress(InputError):
        if contents := ReportContents.parse(site.read(_CONTENTS_KEY), site.get_url(_CONTENTS_KEY)):
            return contents.pages
    return {}


def _write_page_fingerprints(site: Store, fingerprints: dict[str, str]) -> None:
    ReportContents(pages=fingerprints).write(site, _CONTENTS_KEY)


def _compute_page_fingerprint(store: Store, scan: ReportScan) -> str:
    records = [record.model_dump_json() for record in (scan.outcome, scan.manifest, scan.supersession) if record]
    return hash_json([pages.compute_template_hash(), store.uri, *records])[:16]


def _write_scan_pages(store: Store, scans_by_key: dict[str, ReportScan], site: Store) -> list[str]:
    """Write the pages, and return the keys of those that lack their scan's preview."""

    def write_page(key: str) -> str | None:
        scan = scans_by_key[key]
        preview_jpeg = _read_preview(store, scan)
        site.write(key, pages.render_scan_page(store, scan, preview_jpeg))
        return key if scan.published and preview_jpeg is None else None

    max_workers = max(store.max_concurrent_requests, site.max_concurrent_requests)
    results = parallel_map(write_page, list(scans_by_key), max_workers=max_workers)
    return list(filter(None, track(results, "report", len(scans_by_key))))


def _read_worst_previews(corpus: ReportCorpus) -> dict[str, bytes]:
    worst_scans = islice((scan for scan in corpus.scans if scan.published), _INDEX_PREVIEW_COUNT)
    return {scan.segment: jpeg for scan in worst_scans if (jpeg := _read_preview(corpus.store, scan))}


def _read_preview(store: Store, scan: ReportScan) -> bytes | None:
    """Return the preview's JPEG, or None if it is missing, damaged, or from another run than the scores."""
    if scan.manifest is None or (file := scan.manifest.files.get(artifacts.PREVIEW)) is None:
        return None
    content = store.read(keys.get_preview_key(scan.segment))
    return content if content and hashlib.sha256(content).hexdigest() == file.sha256 else None
