"""Show progress, skips and failures."""

import json
from argparse import ArgumentParser, Namespace
from dataclasses import asdict

from splatlabel.cli.commands import options


def add_options(parser: ArgumentParser) -> None:
    options.add_store_argument(parser)
    parser.add_argument("--json", action="store_true", help="print JSON instead of the table")


def run(arguments: Namespace) -> int:
    from splatlabel.operations.status import format_status, read_status

    status = read_status(arguments.uri)
    print(json.dumps(asdict(status), indent=1) if arguments.json else format_status(status))
    return 0
