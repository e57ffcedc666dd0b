"""List the segment ids of the scans in sources."""

import sys
from argparse import ArgumentParser, Namespace

from splatlabel.common.errors import SplatlabelError


def add_options(parser: ArgumentParser) -> None:
    parser.add_argument("sources", nargs="+", metavar="SOURCE", help="a corpus, an export, its zip, or many of them")


def run(arguments: Namespace) -> int:
    from splatlabel.discovery.duplicates import deduplicate_sources
    from splatlabel.discovery.sources import discover_sources

    errors: list[SplatlabelError] = []
    sources = (source for uri in arguments.sources for source in discover_sources(uri, (), on_error=errors.append))
    for segment in sorted(deduplicate_sources(sources, errors.append)):
        print(segment)
    for error in errors:
        print(f"error: {error}", file=sys.stderr)
    return max((error.exit_code for error in errors), default=0)
