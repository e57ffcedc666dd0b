"""Write HTML pages on the scans, or list those that pass a filter."""

import sys
from argparse import ArgumentParser, Namespace
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING

from splatlabel.cli.commands import options
from splatlabel.common.errors import InputError
from splatlabel.common.layers.filters import (
    Exclusion,
    ExclusionReason,
    ScanAttributes,
    ScanFilter,
    ScanSelection,
    ScoreCondition,
)

if TYPE_CHECKING:
    from splatlabel.report.scans import ReportScan


def add_options(parser: ArgumentParser) -> None:
    options.add_store_argument(parser)
    parser.add_argument(
        "--out", metavar="URI", help="directory or s3:// URI for the pages (default: the store's report/)"
    )
    parser.add_argument(
        "--list", type=Path, metavar="FILE", help="also write the labelled scans that pass, for --segments FILE"
    )
    parser.add_argument(
        "--where",
        action="append",
        default=[],
        metavar="CONDITION",
        help="such as 'held_out_lidar.splat_median_mm < 10'; may be repeated",
    )
    parser.add_argument(
        "--allow-flag", action="append", default=[], metavar="NAME", help="also list scans with this flag, or `all`"
    )


def run(arguments: Namespace) -> int:
    from splatlabel.report.scans import read_corpus
    from splatlabel.report.selection import write_segment_list
    from splatlabel.report.site import write_pages

    conditions = [ScoreCondition.parse(text) for text in arguments.where]
    if (conditions or arguments.allow_flag) and not arguments.list:
        raise InputError("--where and --allow-flag apply only to a segment list", "add --list FILE")
    scan_filter = ScanFilter(conditions=conditions, allow_flags=arguments.allow_flag)
    corpus = read_corpus(arguments.uri)
    if arguments.list:
        selection = _select_scans(corpus.scans, scan_filter)
        write_segment_list(selection, arguments.list)
        print(f"{arguments.list}: {selection.format_counts()}", file=sys.stderr)
    print(write_pages(corpus, out=arguments.out))
    return 0


def _select_scans(scans: Iterable["ReportScan"], scan_filter: ScanFilter) -> ScanSelection:
    from splatlabel.report.selection import is_listable

    selection = ScanSelection(scan_filter)
    for scan in scans:
        if not scan.published:
            selection.exclusions[scan.segment] = Exclusion(ExclusionReason.NOT_LABELLED, scan.state)
        elif not is_listable(scan.segment):
            selection.exclusions[scan.segment] = Exclusion(ExclusionReason.INVALID_SEGMENT_ID, "without a valid id")
        else:
            attributes = ScanAttributes(flags=scan.flags, scores=scan.scores, supersession=scan.supersession)
            selection.add_scan(scan.segment, attributes)
    selection.validate_score_names()
    return selection
