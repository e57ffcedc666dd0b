"""Time and peak memory of each stage on Stray Scanner exports of one minute and of ten, in the same room."""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from itertools import cycle, islice
from pathlib import Path

from splatlabel.config.stages import STAGES
from tests.support import exports

_FRAME_RATE_HZ = 30
_IMAGE_SIZE = 640
_SCENE_DURATION_S = 15
_STAGE_OPTIONS = ["--preset=offline", "--set=select.label_size=336", "--set=fit.image_size=336"]


def extend_scene(scene: exports.ExportScene, duration_s: int) -> exports.ExportScene:
    """Return `scene` played alternately forwards and backwards for `duration_s`."""
    frame_count = len(scene.rgbs)
    period_indices = [*range(frame_count), *range(frame_count - 2, 0, -1)]
    indices = list(islice(cycle(period_indices), duration_s * _FRAME_RATE_HZ))
    return exports.ExportScene(
        times_s=[index / _FRAME_RATE_HZ for index in range(len(indices))],
        cameras=[scene.cameras[index] for index in indices],
        rgbs=[scene.rgbs[index] for index in indices],
        lidars=[scene.lidars[index] for index in indices],
        laser_depths_m={},
    )


def write_exports(directory: Path, durations_minutes: list[int]) -> None:
    scene = exports.create_scene(
        frame_count=_SCENE_DURATION_S * _FRAME_RATE_HZ, period_s=1 / _FRAME_RATE_HZ, size=_IMAGE_SIZE, seed=12
    )
    for minutes in durations_minutes:
        exports.write_stray(directory / str(minutes), extend_scene(scene, 60 * minutes))


def measure_stage(stage: str, source: Path, store_directory: Path) -> str:
    """Run `stage` in a subprocess, and return its time and peak memory as a table cell."""
    command = [sys.executable, "-m", "splatlabel", "stage", stage, str(source), f"--out={store_directory}"]
    start_s = time.monotonic()
    _, wait_status, usage = os.wait4(subprocess.Popen([*command, *_STAGE_OPTIONS], stdout=sys.stderr).pid, 0)
    if wait_status:
        raise SystemExit(f"error: `{stage}` failed")
    return f"{time.monotonic() - start_s:.0f} s, {usage.ru_maxrss / 1e6:.2f} GB"


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.long_scan", description=__doc__)
    parser.add_argument("--minutes", type=int, nargs="+", default=[1, 10])
    parser.add_argument("--write", type=Path, help="only write the exports, into this directory")
    arguments = parser.parse_args()
    if arguments.write:
        write_exports(arguments.write, arguments.minutes)
        return
    durations = list(map(str, arguments.minutes))
    with tempfile.TemporaryDirectory() as temporary_directory:
        directory = Path(temporary_directory)
        # A child's `ru_maxrss` starts at its parent's, so the exports are written in another process.
        subprocess.run([sys.executable, "-m", __spec__.name, "--write", directory, "--minutes", *durations], check=True)
        print(f"| Stage | {' | '.join(f'{minutes} min' for minutes in durations)} |\n|---|{'---|' * len(durations)}")
        for stage in STAGES:
            cells = [measure_stage(stage, directory / minutes, directory / f"out-{minutes}") for minutes in durations]
            print(f"| {stage} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
