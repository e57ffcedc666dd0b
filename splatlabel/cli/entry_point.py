"""The `splatlabel` command: dispatch to a subcommand, and conversion of errors and signals to exit codes."""

import argparse
import logging
import os
import signal
import sys
from collections.abc import Sequence
from importlib import import_module
from importlib.metadata import version
from typing import NoReturn

from splatlabel.common.errors import SigtermInterrupt, SplatlabelError, reject_credentials
from splatlabel.common.process_settings import set_environment_defaults
from splatlabel.common.progress import configure_logging

_COMMANDS = (
    "run",
    "list",
    "stage",
    "submit",
    "status",
    "serve",
    "view",
    "export",
    "copy",
    "finetune",
    "report",
    "score",
    "compare",
    "verify",
    "clean",
    "simulate",
    "demo",
    "doctor",
    "settings",
)
_SIGNAL_EXIT_CODE_BASE = 128


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command line and return its exit code. Unlike the Python API, it configures the whole process."""
    set_environment_defaults()
    configure_logging(logging.INFO)
    # PID 1 in a container ignores SIGTERM unless it has a handler.
    previous_handler = signal.signal(signal.SIGTERM, _raise_sigterm_interrupt)
    try:
        arguments = _parse_arguments(sys.argv[1:] if argv is None else argv)
        exit_code = int(arguments.command(arguments))
        sys.stdout.flush()
        return exit_code
    except BrokenPipeError:  # the reader, such as `head`, has exited
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # Python flushes again when it exits
        return _SIGNAL_EXIT_CODE_BASE + signal.SIGPIPE
    except SplatlabelError as error:
        print(f"error: {error}", file=sys.stderr)
        return error.exit_code
    except KeyboardInterrupt as interrupt:
        print("interrupted; the same command resumes", file=sys.stderr)
        return _SIGNAL_EXIT_CODE_BASE + (signal.SIGTERM if isinstance(interrupt, SigtermInterrupt) else signal.SIGINT)
    finally:
        signal.signal(signal.SIGTERM, previous_handler)


def _parse_arguments(argv: Sequence[str]) -> argparse.Namespace:
    # Checked before parsing, because argparse repeats an invalid argument in its message.
    for position, argument in enumerate(argv, 1):
        reject_credentials(argument, f"argument {position} of the command")
    return _build_parser().parse_args(argv)


def _raise_sigterm_interrupt(*_: object) -> NoReturn:
    raise SigtermInterrupt


def _build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="splatlabel", description="Dense depth and normal labels from LiDAR scans.")
    parser.add_argument("--version", action="version", version=version("splatlabel"))
    subparsers = parser.add_subparsers(required=True, metavar="COMMAND")
    for name in _COMMANDS:
        command = import_module(f"splatlabel.cli.commands.{name}")
        description = str(command.__doc__)
        help_text = description[0].lower() + description[1:].removesuffix(".")
        subparser = subparsers.add_parser(name, help=help_text, description=description)
        subparser.set_defaults(command=command.run)
        command.add_options(subparser)
    return parser
