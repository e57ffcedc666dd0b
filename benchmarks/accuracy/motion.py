"""Label captures with motion and sensor errors under the offline preset, and score them against their true depth.

Captures and labels are cached under --out. docs/simulator.md describes the scenarios and the metrics.
"""

import argparse
import logging
from collections.abc import Iterator, Mapping
from itertools import chain, product
from pathlib import Path

from benchmarks.accuracy.capture_scoring import CaptureScores, score_store
from benchmarks.accuracy.captures import SCENARIOS, TRUTH_FILE_NAME, write_capture
from benchmarks.accuracy.results import label_scan
from benchmarks.accuracy.tables import format_markdown
from splatlabel.common.errors import SkipScan, SplatlabelError
from splatlabel.common.progress import log
from splatlabel.config.settings import Overrides, read_overrides, validate_settings
from splatlabel.simulate import Simulation
from splatlabel.simulate.scan import make_segment_id

_SHORT_SCAN_SETTINGS = ["select.min_frames=5"]
# A capture of a few stills has no frame to spare for the hold-out.
_MAX_STILL_COUNT = 10
_STILLS_SETTINGS = ["select.hold_out_every_s=0"]


def main() -> None:
    arguments = _parse_arguments()
    logging.basicConfig(format="%(message)s")
    log.setLevel(logging.INFO)
    try:
        if arguments.score:
            capture_directory, store_directory = arguments.score
            scores = {capture_directory.name: score_store(capture_directory, store_directory)}
        else:
            scores = _label_and_score(arguments)
    except SplatlabelError as error:
        raise SystemExit(f"error: {error}") from error
    print(f"## Labels, with raw LiDAR in brackets\n\n{format_metrics_table(scores)}\n")
    print(f"## Confidence calibration\n\n{format_calibration_table(scores)}")


def _parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.accuracy.motion", description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("bench/motion"))
    parser.add_argument("--shared", type=Path, metavar="DIR", help="also label and score the captures in DIR/truth")
    parser.add_argument("--scenarios", nargs="*", choices=SCENARIOS, default=list(SCENARIOS))
    parser.add_argument("--seeds", nargs="+", type=int, default=[11], help="each scenario runs with each seed")
    parser.add_argument("--simulate", action="append", default=[], metavar="KEY=VALUE", help="a simulator setting")
    parser.add_argument("--set", action="append", default=[], metavar="STAGE.KEY=VALUE", help="a pipeline setting")
    parser.add_argument(
        "--score", nargs=2, type=Path, metavar=("CAPTURE", "STORE"), help="only score the one scan of an existing store"
    )
    arguments = parser.parse_args()
    if arguments.shared and not (arguments.shared / "truth").is_dir():
        parser.error(f"--shared {arguments.shared} has no directory named truth")
    return arguments


def _label_and_score(arguments: argparse.Namespace) -> dict[str, CaptureScores]:
    shared_directories = sorted(arguments.shared.glob("truth/*/truth")) if arguments.shared else []
    shared_captures = ((directory.parent.name, directory.parent) for directory in shared_directories)
    store_directory = arguments.out.resolve() / "labels"
    scores = {}
    for name, directory in chain(_simulate_captures(arguments), shared_captures):
        overrides = _get_overrides(directory, arguments.set)
        try:
            job = label_scan(str(directory.resolve()), [], store_directory, "offline", overrides)
        except SkipScan as error:
            log.warning("excluded %s: %s", name, error)
        else:
            scores[name] = score_store(directory, store_directory, job.segment)
    if not scores:
        raise SystemExit("error: no capture was labelled; give --scenarios or --shared")
    return scores


def _simulate_captures(arguments: argparse.Namespace) -> Iterator[tuple[str, Path]]:
    """Yield the name and the directory of each scenario's capture, which is written unless it is complete."""
    values = dict(assignment.partition("=")[::2] for assignment in arguments.simulate)
    for scenario, seed in product(arguments.scenarios, arguments.seeds):
        simulation = validate_settings(Simulation, SCENARIOS[scenario] | {"seed": seed} | values, "--simulate ")
        directory = arguments.out / "captures" / make_segment_id(simulation)
        if not (directory / TRUTH_FILE_NAME).exists():
            log.info("simulating %s", directory)
            write_capture(directory, simulation)
        yield f"{scenario} {seed}", directory


def _get_overrides(capture_directory: Path, assignments: list[str]) -> Overrides:
    is_stills = len(list((capture_directory / "depth").iterdir())) <= _MAX_STILL_COUNT
    return read_overrides(None, _SHORT_SCAN_SETTINGS + (_STILLS_SETTINGS if is_stills else []) + assignments)


def format_metrics_table(captures: Mapping[str, CaptureScores]) -> str:
    """Return one row per metric and one column per capture."""
    columns = list(captures.values())
    rows = [
        [f"`{metric}`", *(_format_pair(scores.labels[metric], scores.lidar[metric]) for scores in columns)]
        for metric in columns[0].labels
    ]
    rows.append(["`worst_frame_ratio`", *(f"{scores.worst_frame_ratio:.2f}" for scores in columns)])
    rows.append(["`scale`", *(f"{scores.scale:.4f}" for scores in columns)])
    rows.append(["`rescaled_l1`", *(f"{scores.rescaled_l1_mm:.2f}" for scores in columns)])
    return format_markdown(["Metric", *captures], rows)


def _format_pair(label_value: float | None, lidar_value: float | None) -> str:
    if label_value is None and lidar_value is None:
        return ""
    return "{} ({})".format(*("none" if value is None else f"{value:.2f}" for value in (label_value, lidar_value)))


def format_calibration_table(captures: Mapping[str, CaptureScores]) -> str:
    rows = [
        [
            name if index == 0 else "",
            f"{row.levels[0]} to {row.levels[-1]}",
            *(f"{value:.2f}" for value in (row.share, row.predicted_mean, row.actual_mean, row.actual_median)),
        ]
        for name, scores in captures.items()
        for index, row in enumerate(scores.confidence_bins)
    ]
    header = ["Capture", "Confidence", "Labels, %", "Predicted error, %", "Actual mean, %", "Actual median, %"]
    return format_markdown(header, rows)


if __name__ == "__main__":
    main()
