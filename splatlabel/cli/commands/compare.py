"""Show the differing settings, the scores and the times of two stores side by side."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from splatlabel.cli.commands import options


def add_options(parser: ArgumentParser) -> None:
    parser.add_argument("first_uri", metavar="STORE_A", help="the --out of one run")
    parser.add_argument("second_uri", metavar="STORE_B", help="the --out of another run on the same scans")
    parser.add_argument(
        "--page", type=Path, metavar="FILE", help="also write an HTML page with the same frames of both"
    )
    options.add_segment_options(parser)


def run(arguments: Namespace) -> int:
    from splatlabel.report.comparison import compare_stores
    from splatlabel.report.comparison_page import render_comparison_page
    from splatlabel.report.site import open_single_page

    page_output = open_single_page(arguments.page) if arguments.page else None
    comparison = compare_stores(arguments.first_uri, arguments.second_uri, options.read_segment_ids(arguments))
    print(*comparison.describe_stores(), sep="\n")
    for table in comparison.build_tables().values():
        print(f"\n{table.format_text()}")
    if page_output:
        store, key = page_output
        store.write(key, render_comparison_page(comparison))
    return 0
