"""The container image's entry point: `splatlabel stage publish`."""

import sys

from splatlabel.cli import main

raise SystemExit(main(["stage", "publish", *sys.argv[1:]]))
