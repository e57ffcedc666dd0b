"""Serve the layers as a Rerun catalog."""

import sys
from argparse import ArgumentParser, Namespace
from contextlib import suppress

from splatlabel.catalog.address import DEFAULT_HOST, DEFAULT_PORT, CatalogAddress
from splatlabel.cli.commands import options as shared_options
from splatlabel.common.errors import InputError


def add_options(parser: ArgumentParser) -> None:
    shared_options.add_store_argument(parser)
    shared_options.add_segment_options(parser)
    parser.add_argument(
        "--layer", action="append", default=[], metavar="NAME", help="only this layer and the scores; may be repeated"
    )
    parser.add_argument(
        "--host", default=DEFAULT_HOST, metavar="IP", help="default: %(default)s; there is no authentication"
    )
    parser.add_argument(
        "--port", type=int, default=DEFAULT_PORT, metavar="N", help="default: %(default)s; 0 selects a free port"
    )
    parser.add_argument(
        "--cache-gb", type=float, default=20, metavar="GB", help="space in TMPDIR for downloads (default: %(default)s)"
    )
    parser.add_argument(
        "--interval", type=float, default=10, metavar="S", help="seconds between store polls (default: %(default)s)"
    )
    shared_options.add_catalog_option(parser, "register the scans in this running catalog and exit, instead of serving")


def run(arguments: Namespace) -> int:
    with shared_options.require_extra("serve", extra="publish"):
        from splatlabel.catalog.server import ServeOptions, serve_store
    options = ServeOptions(
        segments=shared_options.read_segment_ids(arguments),
        layers=arguments.layer,
        host=arguments.host,
        port=arguments.port,
        cache_gb=arguments.cache_gb,
        interval_s=arguments.interval,
    )
    if catalog := shared_options.parse_catalog_address(arguments):
        if options != ServeOptions(segments=options.segments, layers=[]):
            raise InputError(
                "--catalog can be combined only with --segment and --segments", "pass the other options to the server"
            )
        return _register_in_catalog(arguments.uri, list(options.segments), catalog)
    with suppress(KeyboardInterrupt), serve_store(arguments.uri, options) as server:
        print(server.url, flush=True)
        server.serve_forever()
    return 0


def _register_in_catalog(uri: str, requested_segments: list[str], catalog: CatalogAddress) -> int:
    """Register `requested_segments`, or every published segment if it is empty, and return the exit code."""
    from splatlabel.catalog.client import CatalogRegistrar
    from splatlabel.catalog.layer_files import get_published_version_tags
    from splatlabel.common.pipeline import segment_listing
    from splatlabel.common.storage.store import Store

    store = Store(uri)
    if not (segments := list(dict.fromkeys(requested_segments or get_published_version_tags(store)))):
        raise segment_listing.make_not_a_store_error(uri)
    errors = CatalogRegistrar(catalog, store).register_segments(segments, evict_others=bool(requested_segments))
    for segment, error in errors.items():
        print(f"error: {segment}: {error}", file=sys.stderr)
    print(f"{len(segments) - len(errors):,} of {len(segments):,} scans are fully registered in {catalog.server}")
    return max((error.exit_code for error in errors.values()), default=0)
