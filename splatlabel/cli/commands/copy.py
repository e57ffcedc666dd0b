"""Copy the images that the dataset reads to a smaller store, without the source's paths."""

import sys
from argparse import ArgumentParser, Namespace

from splatlabel.cli.commands import options
from splatlabel.common.errors import InputError, SplatlabelError
from splatlabel.common.layers.filters import ScanSelection


def add_options(parser: ArgumentParser) -> None:
    options.add_store_argument(parser)
    parser.add_argument("--out", required=True, metavar="URI", help="directory or s3:// URI for the copy")
    parser.add_argument(
        "--include",
        action="append",
        default=[],
        choices=("ultrawide", "per_frame", "laser"),
        help="also copy this camera or target; may be repeated (default: the wide camera with the splat's labels)",
    )
    options.add_scan_filter_options(parser)


def run(arguments: Namespace) -> int:
    from splatlabel.common.storage.store import Store
    from splatlabel.dataset.index_loader import iter_selected_scans
    from splatlabel.execution.batch_runner import convert_stage_error

    with options.require_extra("copy", extra="publish"):
        from splatlabel.export.subset import copy_scan_subset, copy_supersessions

    store = Store(arguments.uri)
    output = Store(arguments.out)
    if output.uri == store.uri:
        raise InputError(f"--out {output.uri} is the store that is being copied", "choose another --out")
    selection = ScanSelection(options.parse_scan_filter(arguments))
    exit_code = 0
    for segment, scan_index in iter_selected_scans(store, selection, options.read_segment_ids(arguments) or None):
        try:
            byte_count = copy_scan_subset(store, output, segment, scan_index, arguments.include)
        except (SplatlabelError, OSError) as error:
            failure = convert_stage_error(segment, "copy", error)
            print(f"error: {failure}", file=sys.stderr)
            exit_code = max(exit_code, failure.exit_code)
        else:
            print(f"{segment}: {f'{byte_count / 1e6:,.1f} MB' if byte_count else 'up to date'}", flush=True)
    copy_supersessions(store, output)
    return exit_code
