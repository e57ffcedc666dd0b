"""The image's entry point: `splatlabel stage fit`."""

import sys

from splatlabel.cli import main

raise SystemExit(main(["stage", "fit", *sys.argv[1:]]))
