"""Entry point of the container image: `splatlabel stage evaluate`."""

import sys

from splatlabel.cli import main

raise SystemExit(main(["stage", "evaluate", *sys.argv[1:]]))
