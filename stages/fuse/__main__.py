"""Entry point of the container image: `splatlabel stage fuse`."""

import sys

from splatlabel.cli import main

raise SystemExit(main(["stage", "fuse", *sys.argv[1:]]))
