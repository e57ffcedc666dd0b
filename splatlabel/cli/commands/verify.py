"""Check the published files' checksums, and mark damaged scans for the next run."""

import sys
from argparse import ArgumentParser, Namespace

from splatlabel.cli.commands import options
from splatlabel.common.errors import InputError


def add_options(parser: ArgumentParser) -> None:
    options.add_store_argument(parser)
    options.add_segment_options(parser)


def run(arguments: Namespace) -> int:
    from splatlabel.common.concurrency import parallel_map
    from splatlabel.common.progress import track
    from splatlabel.common.storage.keys import get_record_key
    from splatlabel.common.storage.store import Store
    from splatlabel.dataset.index_loader import resolve_segments
    from splatlabel.operations.verify import verify_segment

    store = Store(arguments.uri)
    requested = resolve_segments(store, options.read_segment_ids(arguments) or None)
    manifest_sizes = store.get_sizes([get_record_key(segment, "publish") for segment in requested])
    segments = [segment for segment, size in zip(requested, manifest_sizes, strict=True) if size is not None]
    if not segments:
        raise InputError(f"{store.uri}: no scan has a publish.json", "give the --out of a finished `run` or `submit`")
    damaged_count = 0
    for errors in track(
        parallel_map(lambda segment: verify_segment(store, segment), segments), "verify", len(segments)
    ):
        damaged_count += bool(errors)
        for error in errors:
            print(f"error: {error}", file=sys.stderr)
    print(f"{len(segments)} scans verified, {damaged_count} damaged")
    return InputError.exit_code if damaged_count else 0
