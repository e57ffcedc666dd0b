"""Open a scan in Rerun's viewer."""

import math
from argparse import ArgumentParser, Namespace
from pathlib import Path

from splatlabel.cli.commands import options as shared_options
from splatlabel.common.errors import InputError


def add_options(parser: ArgumentParser) -> None:
    shared_options.add_store_argument(parser)
    parser.add_argument("segment", metavar="SEGMENT", help="the scan's id")
    parser.add_argument("--time", type=float, metavar="S", help="open at the labelled frame nearest to this video_time")
    parser.add_argument("--screenshot", type=Path, metavar="FILE", help="save a PNG, with no window or display")


def run(arguments: Namespace) -> int:
    if arguments.time is not None and not math.isfinite(arguments.time):
        raise InputError(f"--time {arguments.time}: not finite", "pass a number of seconds")
    with shared_options.require_extra("view", extra="publish"):
        from splatlabel.viewer import launcher
    if arguments.screenshot:
        launcher.save_screenshot(arguments.uri, arguments.segment, arguments.screenshot, time_s=arguments.time)
        print(arguments.screenshot)
    else:
        launcher.view_scan(arguments.uri, arguments.segment, time_s=arguments.time)
    return 0
