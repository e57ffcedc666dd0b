"""Write a simulated scan in the corpus's format."""

from argparse import ArgumentParser, BooleanOptionalAction, Namespace

from splatlabel.config import settings
from splatlabel.simulate import Simulation


def add_options(parser: ArgumentParser) -> None:
    parser.add_argument("--out", required=True, metavar="URI", help="the corpus to write into")
    for name, field in Simulation.model_fields.items():
        action = BooleanOptionalAction if field.annotation is bool else "store"
        help_text = f"{field.description} (default: {field.default})"
        parser.add_argument(f"--{name.replace('_', '-')}", action=action, default=field.default, help=help_text)


def run(arguments: Namespace) -> int:
    from splatlabel.simulate import scan

    values = {name: getattr(arguments, name) for name in Simulation.model_fields}
    print(scan.simulate_scan(arguments.out, settings.validate_settings(Simulation, values, "--")))
    return 0
