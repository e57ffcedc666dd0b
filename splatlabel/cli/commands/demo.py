"""Simulate a short scan, label it, and write its report."""

from argparse import ArgumentParser, Namespace

from splatlabel.common.allocator import configure_allocator
from splatlabel.simulate import Simulation

_SEGMENT = "sim-0"
_SIMULATION = Simulation(seconds=10, fps=20)
_OVERRIDES = {"select": {"min_frames": 50}, "fit": {"steps": 750}}


def add_options(parser: ArgumentParser) -> None:
    parser.add_argument("--out", default="demo", metavar="URI", help="store for the scan and labels (default: demo)")


def run(arguments: Namespace) -> int:
    from splatlabel.cli import verdicts
    from splatlabel.common.storage.store import Store
    from splatlabel.execution import runner
    from splatlabel.execution.batch_runner import RunOptions
    from splatlabel.report import write_report
    from splatlabel.report.site import require_replaceable_report
    from splatlabel.simulate.scan import simulate_scan

    configure_allocator()
    corpus_uri = f"{arguments.out.rstrip('/')}/scans"
    require_replaceable_report(Store(arguments.out), [_SEGMENT])
    simulate_scan(corpus_uri, _SIMULATION, segment=_SEGMENT)
    options = RunOptions(out=arguments.out, preset="offline", overrides=_OVERRIDES)
    results = verdicts.print_run_results(runner.run([corpus_uri], [_SEGMENT], options))
    print(f"Report: {write_report(arguments.out)}")
    exit_code = verdicts.get_exit_code(results, require_labels=True)
    if exit_code:
        verdicts.print_next_command("status", arguments.out)
    else:
        verdicts.print_next_command("view", arguments.out, _SEGMENT)
    return exit_code
