"""Train one network on raw LiDAR, on a plain TSDF render and on the labels, and score each against true depth."""

import argparse
import logging
import time
from collections.abc import Iterable, Iterator
from pathlib import Path

from torch import Tensor

from benchmarks.accuracy.rooms import TEST_ROOMS
from benchmarks.training import truth_frames
from benchmarks.training.scoring import format_tables, score_networks
from benchmarks.training.training_frames import TARGET_TITLES, load_training_frames
from examples.train_depth import Example, GuidedUpsampler, train_network
from splatlabel.common.errors import InputError, SplatlabelError
from splatlabel.common.progress import log
from splatlabel.common.storage.store import Store
from splatlabel.dataset.index_loader import resolve_segments
from splatlabel.simulate.scan import make_segment_id

_TEST_ROOM_NAMES = ("den", "loft")


def main() -> None:
    arguments = _parse_arguments()
    logging.basicConfig(format="%(message)s")
    log.setLevel(logging.INFO)
    try:
        scenes = dict(_iter_scenes(arguments))
        frames = list(_iter_training_frames(arguments, scenes))
        if not frames:
            raise InputError("every scan of --stores is a scored scene", "add a store of other scans")
        networks = dict(_train_networks(frames, arguments.steps, arguments.seed))
        print(format_tables({name: score_networks(networks, scene) for name, scene in scenes.items()}))
    except SplatlabelError as error:
        raise SystemExit(f"error: {error}") from error


def _parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.training", description=__doc__)
    parser.add_argument("--stores", nargs="+", type=Path, required=True, help="training scans, with their work/")
    parser.add_argument("--shared", type=Path, metavar="DIR", help="also score on the captures in DIR/truth")
    parser.add_argument("--validation", type=Path, metavar="STORE", help="score only on this store's laser depth")
    parser.add_argument("--min-confidence", type=int, default=1, help="mask the labels below this confidence")
    parser.add_argument("--steps", type=int, default=2000)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--out", type=Path, default=Path("bench/training"), help="the cache of the training frames")
    arguments = parser.parse_args()
    if arguments.shared and not (arguments.shared / "truth").is_dir():
        parser.error(f"--shared {arguments.shared} has no directory named truth")
    return arguments


def _list_segments(store_directory: Path) -> list[str]:
    return resolve_segments(Store(str(store_directory)), None)


def _iter_scenes(arguments: argparse.Namespace) -> Iterator[tuple[str, Iterable[truth_frames.TruthFrame]]]:
    if arguments.validation:
        for segment in _list_segments(arguments.validation):
            yield segment, truth_frames.iter_laser_frames(arguments.validation, segment)
        return
    for directory in sorted(arguments.shared.glob("truth/*/truth")) if arguments.shared else []:
        yield directory.parent.name, truth_frames.iter_capture_frames(directory.parent)
    for name in _TEST_ROOM_NAMES:
        yield name, truth_frames.iter_simulated_frames(TEST_ROOMS[name])


def _iter_training_frames(arguments: argparse.Namespace, scene_names: Iterable[str]) -> Iterator[dict[str, Tensor]]:
    """Yield the frames of every scan that is not a scored scene. A capture's id is its name and a hash."""
    excluded_names = {*scene_names, *(make_segment_id(TEST_ROOMS[name]) for name in _TEST_ROOM_NAMES)}
    for store_directory in arguments.stores:
        for segment in _list_segments(store_directory):
            if {segment, segment.rpartition("-")[0]} & excluded_names:
                log.info("not training on %s, which is scored", segment)
            else:
                log.info("training on %s", segment)
                yield from load_training_frames(store_directory, segment, arguments.min_confidence, arguments.out)


def _train_networks(
    frames: list[dict[str, Tensor]], step_count: int, seed: int
) -> Iterator[tuple[str, GuidedUpsampler]]:
    """Yield a network for each target. They have the same initial weights, crops and augmentations."""
    for target, title in TARGET_TITLES.items():
        start_s = time.process_time()
        examples = [Example(frame["rgb"], frame["lidar_m"], frame[target]) for frame in frames]
        yield f"Trained on {title}", train_network(examples, step_count, seed)
        log.info("%s: %d frames, %.0f s of CPU time", title, len(frames), time.process_time() - start_s)


if __name__ == "__main__":
    main()
