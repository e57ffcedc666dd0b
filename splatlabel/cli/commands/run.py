"""Label scans, from source to layers."""

from argparse import ArgumentParser, Namespace

from splatlabel.cli.commands import options
from splatlabel.common.allocator import configure_allocator


def add_options(parser: ArgumentParser) -> None:
    parser.add_argument("sources", nargs="+", metavar="SOURCE", help="a corpus, an export, its zip, or many of them")
    options.add_execution_options(parser)
    parser.add_argument("--reuse", metavar="URI", help="take settings and unchanged stages from this other store")
    parser.set_defaults(stage=None)


def run(arguments: Namespace) -> int:
    from splatlabel.cli import verdicts
    from splatlabel.execution import runner

    configure_allocator()
    run_options = options.parse_run_options(arguments)
    results = verdicts.print_run_results(
        runner.run(arguments.sources, options.read_segment_ids(arguments), run_options)
    )
    # After a discovery failure the store has nothing to show, and the verdict already gives the remedy.
    statuses = {result.outcome.status for result in results if not result.is_discovery_failure}
    if statuses:
        command = "report" if "labelled" in statuses and "failed" not in statuses else "status"
        verdicts.print_next_command(command, arguments.out)
    return verdicts.get_exit_code(results, require_labels=bool(results or not run_options.shard))
