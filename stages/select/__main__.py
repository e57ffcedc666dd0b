"""Entry point of the container image: `splatlabel stage select`."""

import sys

from splatlabel.cli import main

raise SystemExit(main(["stage", "select", *sys.argv[1:]]))
