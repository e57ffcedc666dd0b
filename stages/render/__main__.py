"""The image's entry point: `splatlabel stage render`."""

import sys

from splatlabel.cli import main

raise SystemExit(main(["stage", "render", *sys.argv[1:]]))
