"""Entry point of the container image: `splatlabel stage depth`."""

import sys

from splatlabel.cli import main

raise SystemExit(main(["stage", "depth", *sys.argv[1:]]))
