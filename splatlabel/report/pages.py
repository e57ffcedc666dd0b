"""Rendering of the index page and the scan pages as HTML."""

import base64
import hashlib
import re
from collections import Counter
from collections.abc import Mapping
from dataclasses import asdict
from functools import cache
from importlib.metadata import version
from typing import Any

import jinja2

from splatlabel.common.pipeline.records import get_utc_timestamp, hash_json
from splatlabel.common.storage.store import Store
from splatlabel.config import serialization
from splatlabel.config.stages import STAGES
from splatlabel.operations.retry_commands import build_retry_commands
from splatlabel.operations.status import compute_stage_status
from splatlabel.report import score_format, selection, summary
from splatlabel.report.scans import SCAN_STATES, ReportCorpus, ReportScan

SCAN_PAGE_DIRECTORY = "scans"
_SAFE_FILE_NAME = re.compile(r"[a-zA-Z0-9][\w.-]{0,127}", re.ASCII)
_LOADER = jinja2.PackageLoader("splatlabel.report")
_ENVIRONMENT = jinja2.Environment(
    loader=_LOADER,
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
    auto_reload=False,
)
_ENVIRONMENT.filters |= {"base64": lambda content: base64.b64encode(content).decode(), "format_number": format}
_ENVIRONMENT.globals |= {
    "candidate_names": score_format.CANDIDATE_NAMES,
    "reference_titles": score_format.REFERENCE_TITLES,
    "score_formats": score_format.SCORE_FORMATS,
}


def get_page_key(segment: str) -> str:
    """Return the key of a scan's page. An id that a link, file system or web server could misinterpret is hashed."""
    stem = segment if _SAFE_FILE_NAME.fullmatch(segment) else f"_{hash_json(segment)[:16]}"
    return f"{SCAN_PAGE_DIRECTORY}/{stem}.html"


@cache
def compute_template_hash() -> str:
    """Return a hash that changes whenever the same records could render differently."""
    return hash_json([version("splatlabel"), *map(_read_template_source, _LOADER.list_templates())])


def render_scan_page(store: Store, scan: ReportScan, preview_jpeg: bytes | None) -> bytes:
    outcome = scan.outcome
    request = outcome.request
    can_retry = scan.state == "failed" and request and outcome.stage in STAGES
    return render_template(
        "scan.html",
        scan=scan,
        successor_page=get_page_key(scan.successor),
        preview_jpeg=preview_jpeg,
        setting_assignments=serialization.format_assignments(request.overrides) if request else [],
        retry_command=build_retry_commands(store, scan.segment, outcome, None)["local"] if can_retry else "",
    )


def render_index_page(corpus: ReportCorpus, preview_jpegs: Mapping[str, bytes]) -> bytes:
    """Render the index. `preview_jpegs` contains the previews to embed, by segment."""
    scans = corpus.scans
    script = _read_template_source("table.js")
    groups = summary.group_scans_by_reason(scans)
    group_indices = {scan.segment: index for index, group in enumerate(groups) for scan in group}
    state_counts = Counter(scan.state for scan in scans)
    current_scans = [scan for scan in scans if not scan.successor]
    return render_template(
        "index.html",
        corpus=corpus,
        written_at=get_utc_timestamp(),
        state_counts={
            state: state_counts[state] for state in SCAN_STATES if state != "superseded" or state_counts[state]
        },
        flag_counts=Counter(flag for scan in current_scans for flag in scan.flags).most_common(),
        histograms=summary.compute_histograms(current_scans),
        laser_medians_mm=summary.compute_laser_medians(current_scans),
        groups=groups,
        stages={name: compute_stage_status(name, [scan.outcome for scan in current_scans]) for name in STAGES},
        previews=[
            (scan, get_page_key(scan.segment), preview_jpegs[scan.segment])
            for scan in scans
            if scan.segment in preview_jpegs
        ],
        columns=summary.SCORE_COLUMNS,
        table={
            "listHeader": selection.SEGMENT_LIST_HEADER,
            "columns": [asdict(column) for column in summary.SCORE_COLUMNS],
            "rows": [_build_table_row(scan, group_indices.get(scan.segment)) for scan in scans],
        },
        script=script,
        script_hash=hashlib.sha256(script.encode()).digest(),
    )


def _build_table_row(scan: ReportScan, group_index: int | None) -> dict[str, Any]:
    """Return the JSON from which table.js renders one row."""
    outcome = scan.outcome
    return {
        "segment": scan.segment,
        "page": get_page_key(scan.segment),
        "isListable": selection.is_listable(scan.segment),
        "state": scan.state,
        "flags": scan.flags,
        "reason": _format_reason(scan),
        "group": group_index,
        "source": scan.source_uri,
        "preset": outcome.request.preset if outcome.request else "",
        "scores": [scan.scores.get(column.score) for column in summary.SCORE_COLUMNS],
        "seconds": round(scan.total_seconds),
    }


def _format_reason(scan: ReportScan) -> str:
    if scan.supersession and scan.successor:
        return scan.supersession.description
    return "" if scan.published else ": ".join(filter(None, (scan.outcome.stage, scan.outcome.reason)))


def _read_template_source(name: str) -> str:
    source, _, _ = _LOADER.get_source(_ENVIRONMENT, name)
    return source


def render_template(name: str, **context: Any) -> bytes:
    # Encoding errors are replaced because a directory name can be invalid UTF-8.
    return _ENVIRONMENT.get_template(name).render(context).encode(errors="replace")
