"""Options that several commands share."""

import os
from argparse import ArgumentParser, Namespace
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, get_args

from splatlabel.catalog import address
from splatlabel.common.errors import InputError
from splatlabel.common.layers.filters import ScanFilter, ScoreCondition, Split
from splatlabel.config import settings
from splatlabel.config.presets import PRESETS

if TYPE_CHECKING:
    from splatlabel.execution.batch_runner import RunOptions


def add_store_argument(parser: ArgumentParser) -> None:
    parser.add_argument("uri", metavar="URI", help="the --out of `run` or `submit`")


def add_segment_options(parser: ArgumentParser) -> None:
    parser.add_argument("--segment", action="append", default=[], metavar="ID", help="only this scan; may be repeated")
    parser.add_argument("--segments", type=Path, metavar="FILE", help="only the scans that this file lists")


def add_scan_filter_options(parser: ArgumentParser) -> None:
    add_segment_options(parser)
    parser.add_argument("--split", choices=get_args(Split), default="all", help="the dataset's split (default: all)")
    parser.add_argument(
        "--where", action="append", default=[], metavar="CONDITION", help="such as 'lidar.splat_median_mm < 10'"
    )
    parser.add_argument(
        "--allow-flag", action="append", default=[], metavar="NAME", help="also use scans with this flag, or `all`"
    )


def add_catalog_option(parser: ArgumentParser, text: str = "register the layers in this running Rerun catalog") -> None:
    parser.add_argument("--catalog", metavar="URL", help=text)


def add_recipe_options(parser: ArgumentParser, *, default_preset: str) -> None:
    parser.add_argument("--out", required=True, metavar="URI", help="directory or s3:// URI for the results")
    add_segment_options(parser)
    parser.add_argument(
        "--preset", choices=PRESETS, help=f"default: the segment's stored preset, else {default_preset}"
    )
    parser.add_argument(
        "--min-frames", metavar="N", help="skip a scan with fewer chosen frames (default: 200 for video)"
    )
    parser.add_argument("--config", type=Path, metavar="FILE", help="TOML file of settings, a table for each stage")
    parser.add_argument(
        "--set", action="append", default=[], metavar="stage.key=value", help="see `splatlabel settings`"
    )
    add_catalog_option(parser)


def add_cluster_options(parser: ArgumentParser, *, default_template: str | None) -> None:
    parser.add_argument(
        "--server",
        default=os.environ.get("ARGO_SERVER"),
        metavar="URL",
        help="default: ARGO_SERVER, else use the kubeconfig",
    )
    parser.add_argument(
        "--namespace",
        "-n",
        default=os.environ.get("ARGO_NAMESPACE"),
        help="default: ARGO_NAMESPACE, else the kubeconfig's",
    )
    parser.add_argument(
        "--template", default=default_template, metavar="NAME", help="the chart's `name` (default: splatlabel)"
    )


def add_execution_options(parser: ArgumentParser) -> None:
    add_recipe_options(parser, default_preset="quality with CUDA and fast without")
    default_device = os.environ.get("SPLATLABEL_DEVICE", "auto")
    parser.add_argument(
        "--device", default=default_device, help="for the GPU stages: auto, cpu, cuda, or GPUs such as cuda:0,cuda:1"
    )
    parser.add_argument("--jobs", type=int, metavar="N", help="scans to process at once (default: one per listed GPU)")
    parser.add_argument("--shard", metavar="I/N", help="only part I of N of the scans, counted from 0")
    parser.add_argument("--force", action="store_true", help="also rerun up-to-date stages")


def read_segment_ids(arguments: Namespace) -> list[str]:
    from splatlabel.common.pipeline.segment_ids import read_segment_list

    return [*arguments.segment, *(read_segment_list(arguments.segments) if arguments.segments else [])]


def parse_scan_filter(arguments: Namespace, *, require_motion_mask: bool = False) -> ScanFilter:
    """Return the filter of the options that `add_scan_filter_options` adds."""
    return ScanFilter(
        split=arguments.split,
        conditions=[ScoreCondition.parse(text) for text in arguments.where],
        allow_flags=arguments.allow_flag,
        require_motion_mask=require_motion_mask,
    )


def parse_catalog_address(arguments: Namespace) -> address.CatalogAddress | None:
    if arguments.catalog and (stage := getattr(arguments, "stage", None)) not in (None, "publish"):
        raise InputError(f"`{stage}` writes no layers", "give --catalog to `publish`")
    return address.parse_address(arguments.catalog) if arguments.catalog else None


@contextmanager
def require_extra(command: str, *, extra: str) -> Iterator[None]:
    """Convert a missing module in the enclosed imports to an `InputError` that names the `extra` to install."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise InputError(
            f"`{command}` needs {error.name}", f"install splatlabel with its `{extra}` or `all` extra"
        ) from error


def parse_overrides(arguments: Namespace) -> settings.Overrides:
    """Return the settings given by `--config`, `--set` and `--min-frames`."""
    assignments = list(arguments.set)
    if arguments.min_frames is not None:
        assignments.append(f"select.min_frames={arguments.min_frames}")
    return settings.read_overrides(arguments.config, assignments)


def parse_run_options(arguments: Namespace) -> "RunOptions":
    """Return the values of the options that `add_execution_options` adds."""
    from splatlabel.execution.batch_runner import RunOptions
    from splatlabel.execution.shard import Shard

    return RunOptions(
        out=arguments.out,
        preset=arguments.preset,
        overrides=parse_overrides(arguments),
        device=arguments.device,
        job_count=arguments.jobs,
        shard=None if arguments.shard is None else Shard.parse(arguments.shard),
        reuse=getattr(arguments, "reuse", None),
        stage=arguments.stage,
        force=arguments.force,
        catalog=parse_catalog_address(arguments),
    )
