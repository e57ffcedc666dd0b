"""`python -m splatlabel`."""

from splatlabel.cli import main

raise SystemExit(main())
