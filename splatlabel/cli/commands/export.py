"""Write labels as plain files, a nerfstudio scene, a splat and a mesh."""

import sys
from argparse import ArgumentParser, Namespace
from typing import get_args

from splatlabel.cli.commands import options
from splatlabel.common.errors import InputError, SplatlabelError
from splatlabel.common.layers.filters import ScanSelection

_PARTS = ("frames", "lidar", "laser", "nerfstudio", "splat", "mesh")


def add_options(parser: ArgumentParser) -> None:
    options.add_store_argument(parser)
    parser.add_argument(
        "--out", required=True, metavar="URI", help="directory or s3:// URI; each scan gets a subdirectory"
    )
    parser.add_argument(
        "--only",
        action="append",
        choices=_PARTS,
        help="may be repeated; lidar and nerfstudio imply frames (default: all)",
    )
    parser.add_argument("--camera", choices=("wide", "ultrawide"), help="default: both")
    parser.add_argument(
        "--min-confidence", type=int, metavar="N", help="mask pixels below N; 0 masks none (default: 128)"
    )
    parser.add_argument("--exclude-moving", action="store_true", help="also mask the pixels in the motion mask")
    options.add_scan_filter_options(parser)


def run(arguments: Namespace) -> int:
    from splatlabel.common.layers.index import DEFAULT_MIN_CONFIDENCE
    from splatlabel.common.pipeline.supersessions import read_supersessions
    from splatlabel.common.progress import log
    from splatlabel.common.storage.store import Store
    from splatlabel.dataset.frame import CameraName
    from splatlabel.dataset.index_loader import iter_selected_scans
    from splatlabel.dataset.scan import LabelledScan
    from splatlabel.execution.batch_runner import convert_stage_error
    from splatlabel.export.scan import ExportOptions, export_scan

    min_confidence = DEFAULT_MIN_CONFIDENCE if arguments.min_confidence is None else arguments.min_confidence
    if not 0 <= min_confidence <= 255:
        raise InputError(f"--min-confidence {min_confidence} is out of range", "give an integer from 0 to 255")
    store = Store(arguments.uri)
    output = Store(arguments.out)
    export_options = ExportOptions(
        parts=arguments.only or _PARTS,
        cameras=[camera for camera in get_args(CameraName) if arguments.camera in (None, camera)],
        min_confidence=min_confidence,
        exclude_moving=arguments.exclude_moving,
    )
    scan_filter = options.parse_scan_filter(arguments, require_motion_mask=arguments.exclude_moving)
    segments = options.read_segment_ids(arguments) or None
    exit_code = 0
    for segment, scan_index in iter_selected_scans(store, ScanSelection(scan_filter), segments):
        try:
            scan = LabelledScan(store, segment, scan_index)
            frame_count = export_scan(scan, output.get_subdirectory(segment), export_options)
        except (SplatlabelError, ModuleNotFoundError) as error:
            failure = convert_stage_error(segment, "export", error)
            print(f"error: {failure}", file=sys.stderr)
            exit_code = max(exit_code, failure.exit_code)
        else:
            frames_text = f"{frame_count} frames " if frame_count else ""
            print(f"{segment}: {frames_text}in {output.get_url(segment)}", flush=True)
    for segment, supersession in read_supersessions(store).items():
        if segment not in (segments or ()) and output.list_entries(segment):
            log.warning(
                "warning: %s remains from an earlier export, but is %s",
                output.get_url(segment),
                supersession.description,
            )
    return exit_code
