"""The command line. `main` is the console script's entry point."""

from splatlabel.cli.entry_point import main

__all__ = ["main"]
