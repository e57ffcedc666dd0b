"""Check the installation, GPU, weights, store and cluster."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from splatlabel.cli.commands import options as shared_options
from splatlabel.common.errors import InputError
from splatlabel.config import settings
from splatlabel.config.presets import PRESETS
from splatlabel.doctor.results import DoctorOptions

_MAX_TIMEOUT_S = 86400


def add_options(parser: ArgumentParser) -> None:
    parser.add_argument(
        "checks",
        nargs="*",
        metavar="CHECK",
        help="run only these checks, and require them to pass: packages, gpu, gsplat, weights, store, cluster",
    )
    parser.add_argument(
        "--out", metavar="URI", help="directory or s3:// URI in which to write, read and delete one small file"
    )
    parser.add_argument(
        "--preset", choices=PRESETS, help="preset whose weights are checked (default: quality with CUDA, else fast)"
    )
    parser.add_argument("--config", type=Path, metavar="FILE", help="TOML file of settings, as for `run`")
    parser.add_argument(
        "--set", action="append", default=[], metavar="stage.key=value", help="such as depth.model=DIRECTORY"
    )
    shared_options.add_cluster_options(parser, default_template=None)
    parser.add_argument("--prepare", action="store_true", help="download the weights and compile gsplat now")
    parser.add_argument(
        "--timeout", type=float, default=DoctorOptions.timeout_s, metavar="SECONDS", help="default: %(default)s"
    )


def run(arguments: Namespace) -> int:
    from splatlabel.doctor.runner import CHECKS, run_checks

    if unknown_checks := [name for name in arguments.checks if name not in CHECKS]:
        raise InputError(f"there is no check `{unknown_checks[0]}`", f"choose from {', '.join(CHECKS)}")
    if not 0 < arguments.timeout <= _MAX_TIMEOUT_S:
        raise InputError(
            f"--timeout {arguments.timeout:g}: out of range", f"pass more than 0 and at most {_MAX_TIMEOUT_S} seconds"
        )
    options = DoctorOptions(
        out=arguments.out,
        preset=arguments.preset,
        overrides=settings.read_overrides(arguments.config, arguments.set),
        server=arguments.server,
        namespace=arguments.namespace,
        template=arguments.template,
        prepare=arguments.prepare,
        timeout_s=arguments.timeout,
    )
    exit_codes = []
    for name, result in run_checks(options, check_names=arguments.checks):
        print(f"{result.level:9}{name:10}{result.message}", flush=True)
        if result.level == "FAILED":
            exit_codes.append(result.exit_code)
    return min(exit_codes, default=0)  # the minimum is 75 only if every failure is transient
