"""List the settings."""

from argparse import ArgumentParser, Namespace

from splatlabel.config import settings


def add_options(parser: ArgumentParser) -> None:
    """Add nothing: the command has no options."""


def run(arguments: Namespace) -> int:
    print(settings.format_settings_table())
    return 0
