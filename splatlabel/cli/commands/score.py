"""Score a directory of depth or normal predictions against the labels or the laser."""

import json
from argparse import ArgumentParser, Namespace
from pathlib import Path

from splatlabel.cli.commands import options


def add_options(parser: ArgumentParser) -> None:
    options.add_store_argument(parser)
    parser.add_argument("predictions", metavar="PREDICTIONS", help="directory or s3:// URI of PNG or .npy files")
    parser.add_argument("--reference", choices=("labels", "laser"), default="labels", help="default: labels")
    parser.add_argument("--camera", choices=("wide", "ultrawide"), default="wide", help="default: wide")
    parser.add_argument(
        "--align",
        choices=("none", "scale", "scale_shift", "disparity"),
        default="none",
        help="fit each frame's depth to the reference; disparity is for inverse depth (default: none)",
    )
    parser.add_argument(
        "--depth-unit", metavar="UNIT", help="m, cm, mm or a length in metres (default: mm for integers, m for floats)"
    )
    parser.add_argument(
        "--normal-axes",
        choices=("away", "towards", "opengl"),
        default="away",
        help="away from or towards the camera with OpenCV's axes, or towards it with y up (default: away)",
    )
    parser.add_argument("--allow-missing", action="store_true", help="score only the predicted frames and pixels")
    parser.add_argument("--min-confidence", type=int, metavar="N", help="ignore labels below N (default: 128)")
    parser.add_argument("--exclude-moving", action="store_true", help="also ignore the pixels in the motion mask")
    parser.add_argument("--max-frames", type=int, metavar="N", help="score N evenly spaced frames of each scan")
    parser.add_argument("--json", action="store_true", help="print JSON, with each frame's scores, instead of a table")
    parser.add_argument("--page", type=Path, metavar="FILE", help="also write an HTML page with the worst frames")
    options.add_scan_filter_options(parser)


def run(arguments: Namespace) -> int:
    from splatlabel.common.layers.index import DEFAULT_MIN_CONFIDENCE
    from splatlabel.report.score_page import build_score_table, render_score_page
    from splatlabel.report.site import open_single_page
    from splatlabel.scoring.scorer import score

    page_output = open_single_page(arguments.page) if arguments.page else None
    result = score(
        arguments.uri,
        arguments.predictions,
        reference=arguments.reference,
        camera=arguments.camera,
        align=arguments.align,
        depth_unit=arguments.depth_unit,
        normal_axes=arguments.normal_axes,
        allow_missing=arguments.allow_missing,
        min_confidence=DEFAULT_MIN_CONFIDENCE if arguments.min_confidence is None else arguments.min_confidence,
        exclude_moving=arguments.exclude_moving,
        max_frames=arguments.max_frames,
        split=arguments.split,
        segments=options.read_segment_ids(arguments) or None,
        where=arguments.where,
        allow_flags=arguments.allow_flag,
    )
    print(json.dumps(result.to_dict(), indent=1) if arguments.json else build_score_table(result).format_text())
    if page_output:
        store, key = page_output
        store.write(key, render_score_page(result, f"{arguments.predictions} on {arguments.uri}"))
    return 0
