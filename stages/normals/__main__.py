"""Entry point of the container image: `splatlabel stage normals`."""

import sys

from splatlabel.cli import main

raise SystemExit(main(["stage", "normals", *sys.argv[1:]]))
