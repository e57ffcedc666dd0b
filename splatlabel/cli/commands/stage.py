"""Run one stage alone."""

from argparse import ArgumentParser, Namespace
from collections.abc import Iterator
from dataclasses import replace
from typing import TYPE_CHECKING

from splatlabel.cli.commands import options
from splatlabel.common.allocator import configure_allocator
from splatlabel.common.device import DEVICE_TYPES
from splatlabel.common.errors import InputError
from splatlabel.config.stages import STAGES

if TYPE_CHECKING:
    from splatlabel.execution.batch_runner import SegmentResult


def add_options(parser: ArgumentParser) -> None:
    parser.add_argument("stage", choices=STAGES, metavar="NAME", help=", ".join(STAGES))
    parser.add_argument("sources", nargs="*", metavar="SOURCE", help="only for a segment that is not yet in --out")
    options.add_execution_options(parser)
    group = parser.add_argument_group("options that a Workflow passes to its pods")
    group.add_argument("--batch", metavar="ID,ID", help="the segments; every failure among them is recorded")
    group.add_argument("--recipe", default="", metavar="TEXT", help="with --batch: a preset and settings, joined by &")


def run(arguments: Namespace) -> int:
    from splatlabel.cli import verdicts

    configure_allocator()
    is_pod = arguments.batch is not None or arguments.recipe
    pending_results = _run_in_pod(arguments) if is_pod else _run_locally(arguments)
    results = verdicts.print_stage_results(pending_results, arguments.stage)
    return verdicts.get_exit_code(results, require_labels=False)


def _run_locally(arguments: Namespace) -> Iterator["SegmentResult"]:
    from splatlabel.execution import runner

    if not (arguments.sources or arguments.segment or arguments.segments):
        raise InputError("no segment is specified", "name the segments with --segment ID, or give their SOURCE")
    run_options = options.parse_run_options(arguments)
    return runner.run(arguments.sources, options.read_segment_ids(arguments), run_options)


def _run_in_pod(arguments: Namespace) -> Iterator["SegmentResult"]:
    from splatlabel.config.serialization import decode_recipe
    from splatlabel.execution.pod_runner import run_pod_batch

    run_options = options.parse_run_options(arguments)
    has_other_segments = options.read_segment_ids(arguments) or len(arguments.sources) > 1
    has_other_settings = run_options.preset or run_options.overrides or run_options.force
    is_distributed = run_options.job_count or run_options.shard or run_options.device not in DEVICE_TYPES
    if not arguments.batch or has_other_segments or has_other_settings or is_distributed:
        raise InputError(
            "--batch and --recipe go together", "give them one SOURCE, --out, --device, --catalog and nothing else"
        )
    preset, overrides = decode_recipe(arguments.recipe)
    source_uri = arguments.sources[0] if arguments.sources else ""
    return run_pod_batch(
        source_uri, arguments.batch.split(","), replace(run_options, preset=preset, overrides=overrides)
    )
