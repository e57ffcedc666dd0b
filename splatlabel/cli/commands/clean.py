"""Remove intermediates that are superseded or finished."""

import sys
from argparse import ArgumentParser, Namespace

from splatlabel.cli.commands import options
from splatlabel.common.errors import InputError


def add_options(parser: ArgumentParser) -> None:
    options.add_store_argument(parser)
    parser.add_argument("--segment", action="append", default=[], metavar="ID", help="only this scan; may be repeated")
    group = parser.add_mutually_exclusive_group()
    for option, retention, text in (
        ("--keep-finished", "all", "keep the inputs of every single-stage rerun"),
        ("--all", "none", "also remove what `render` needs to run again without a new fit"),
    ):
        group.add_argument(option, dest="retention", action="store_const", const=retention, help=text)
    parser.set_defaults(retention="render_inputs")
    parser.add_argument("--dry-run", action="store_true", help="count the files without removing them")


def run(arguments: Namespace) -> int:
    from splatlabel.operations.clean import clean_store

    result = clean_store(
        arguments.uri, segments=arguments.segment, retention=arguments.retention, dry_run=arguments.dry_run
    )
    verb = "would remove" if arguments.dry_run else "removed"
    print(
        f"{verb} {result.file_count} files of {result.removed_bytes / 1e6:,.1f} MB; "
        f"{result.remaining_bytes / 1e6:,.1f} MB stay in work/"
    )
    for error in result.errors:
        print(f"error: {error}", file=sys.stderr)
    return InputError.exit_code if result.errors else 0
