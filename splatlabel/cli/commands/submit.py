"""Label scans on a Kubernetes cluster with Argo Workflows."""

import sys
from argparse import ArgumentParser, Namespace

from splatlabel.cli.commands import options as shared
from splatlabel.common.errors import SplatlabelError
from splatlabel.config.stages import STAGES


def add_options(parser: ArgumentParser) -> None:
    parser.add_argument("source", nargs="?", metavar="SOURCE", help="URI of a corpus, a scan or an export")
    shared.add_recipe_options(parser, default_preset="quality")
    add_argument = parser.add_argument
    add_argument("--limit", type=int, metavar="N", help="only the first N scans, finished ones included")
    add_argument("--stage", choices=STAGES, metavar="NAME", help="run only this stage")
    add_argument("--batch-size", type=int, default=10, metavar="N", help="scans in one pod (default: 10)")
    add_argument("--dry-run", action="store_true", help="print the Workflows; needs neither the cluster nor --out")
    shared.add_cluster_options(parser, default_template="splatlabel")


def run(arguments: Namespace) -> int:
    with shared.require_extra("submit", extra="submit"):
        from splatlabel.workflows import submit as submitter
    forwarded_options = ("out", "source", "limit", "preset", "stage", "batch_size", "server", "namespace", "template")
    exit_codes = {0}

    def report_error(error: SplatlabelError) -> None:
        print(f"error: {error}", file=sys.stderr)
        exit_codes.add(error.exit_code)

    options = submitter.SubmitOptions(
        on_error=report_error,
        catalog=shared.parse_catalog_address(arguments),
        segments=shared.read_segment_ids(arguments),
        overrides=shared.parse_overrides(arguments),
        **{name: getattr(arguments, name) for name in forwarded_options},
    )
    if arguments.dry_run:
        print("---\n".join(workflow.to_yaml() for workflow in submitter.plan_dry_run(options)), end="")
    else:
        for name in submitter.submit_workflows(options):
            print(name, flush=True)
    return max(exit_codes)
