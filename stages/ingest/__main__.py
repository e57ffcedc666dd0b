"""The image's entry point: `splatlabel stage ingest`."""

import sys

from splatlabel.cli import main

raise SystemExit(main(["stage", "ingest", *sys.argv[1:]]))
