"""Print the tables of docs/accuracy.md. Results are cached under --out, so a second run only repeats the scoring."""

import argparse
import json
import logging
import tempfile
from collections.abc import Iterable, Iterator
from itertools import chain, islice
from pathlib import Path
from typing import Any, get_args

from benchmarks.accuracy import ablations, figures, rooms, tables
from benchmarks.accuracy.results import label_scan, load_or_fit_baseline
from benchmarks.accuracy.scoring import ComparedMethods, ScanScores, score_methods
from benchmarks.accuracy.simulated_networks import refit_with_simulated_networks
from splatlabel.common.errors import SkipScan, SplatlabelError
from splatlabel.common.pipeline.job import Job
from splatlabel.common.pipeline.stage import Preset
from splatlabel.common.progress import log
from splatlabel.common.rrd.scan_reader import ScanReader
from splatlabel.common.scan.source import SCORING_LAYERS, Source
from splatlabel.discovery import sources
from splatlabel.simulate.scan import simulate_scan

type NamedJob = tuple[str, Job[Any]]

PARTS = ("rooms", "networks", "ablations")
_SHARED_SEGMENT = "90000001"
# The chair capture lasts 12 s, so the default interval would hold out only two of its frames.
_HOLD_OUT_INTERVALS_S = {"chair": 2, "corridor": 5}


def main() -> None:
    arguments = _parse_arguments()
    logging.basicConfig(format="%(message)s")
    log.setLevel(logging.INFO)
    output_directory = arguments.out.resolve()
    if arguments.corpus:
        jobs = islice(_label_validation_scans(arguments.corpus, output_directory, arguments.preset), arguments.limit)
        _print_comparison(tables.append_mean(_score_scans(jobs, output_directory, "corpus")))
        return
    if "rooms" in arguments.parts:
        room_jobs = ((name, _label_room(name, output_directory)) for name in rooms.TEST_ROOMS)
        shared_jobs = _label_shared_scan(arguments.shared, output_directory)
        _print_comparison(_score_scans(chain(shared_jobs, room_jobs), output_directory, "rooms"))
    if "networks" in arguments.parts:
        scores = {
            name: score_methods(ComparedMethods(refit_with_simulated_networks(_label_room(name, output_directory))))
            for name in rooms.SIMULATED_NETWORK_ROOMS
        }
        _print_section("With simulated networks", tables.format_methods_table(scores, "wide"))
    if "ablations" in arguments.parts:
        _print_ablations(arguments.shared, output_directory)


def _parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.accuracy", description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("bench"))
    parser.add_argument("--shared", type=Path, help="directory with scans/ and captures/, which are also scored")
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--corpus", metavar="URI", help="score only this corpus's Validation scans with laser depth")
    parser.add_argument("--limit", type=int, default=10, help="maximum number of scans from --corpus")
    parser.add_argument("--preset", choices=get_args(Preset), default="quality", help="preset for --corpus")
    return parser.parse_args()


def _label_room(name: str, output_directory: Path) -> Job[Any]:
    corpus = str(output_directory / "scans")
    return label_scan(corpus, [simulate_scan(corpus, rooms.TEST_ROOMS[name])], output_directory / "out", "offline", {})


def _label_shared_scan(shared_directory: Path | None, output_directory: Path) -> Iterator[NamedJob]:
    if shared_directory:
        corpus = str(shared_directory / "scans")
        yield _SHARED_SEGMENT, label_scan(corpus, [_SHARED_SEGMENT], output_directory / "out", "offline", {})


def _label_validation_scans(corpus: str, output_directory: Path, preset: Preset) -> Iterator[NamedJob]:
    """Label the Validation split only, because PromptDA was trained on the Training split."""
    for source in sources.discover_sources(corpus, []):
        try:
            if _is_scorable(source):
                yield source.segment, label_scan(corpus, [source.segment], output_directory / "out", preset, {})
        except (SkipScan, SplatlabelError) as error:
            log.info("excluded: %s", error)


def _is_scorable(source: Source) -> bool:
    """Check the small `base` layer first, so that the depth layers of Training scans are never downloaded."""
    with tempfile.TemporaryDirectory() as temporary_directory:

        def open_layers(*layers: str) -> ScanReader:
            return ScanReader(source.segment, source.fetch_layers(layers, Path(temporary_directory)))

        is_validation = open_layers("base").get_text_property("split") == "Validation"
        return is_validation and len(open_layers(*SCORING_LAYERS).laser.times_ns) > 0


def _score_scans(jobs: Iterable[NamedJob], output_directory: Path, file_stem: str) -> dict[str, ScanScores]:
    """Score every method on each scan, and save its figure and the scores so far in `<file_stem>.json`."""
    scores: dict[str, ScanScores] = {}
    for scan_name, job in jobs:
        methods = ComparedMethods(job, load_or_fit_baseline(job, output_directory / "baseline"))
        scores[scan_name] = score_methods(methods)
        figures.save_error_figure(output_directory / f"figures/{scan_name}.jpg", methods)
        scores_json = json.dumps(scores, indent=1, default=lambda table: table.model_dump())
        (output_directory / f"{file_stem}.json").write_text(scores_json)
    if not scores:
        raise SystemExit("error: no scan could be scored; give a corpus with Validation scans that have laser depth")
    return scores


def _print_comparison(scores: dict[str, ScanScores]) -> None:
    _print_section("Targets", tables.format_targets_table(scores))
    _print_section("Wide", tables.format_methods_table(scores, "wide"))
    _print_section("Ultrawide", tables.format_methods_table(scores, "ultrawide"))


def _print_ablations(shared_directory: Path | None, output_directory: Path) -> None:
    corpus = str(output_directory / "scans")
    store_directory = output_directory / "ablated"
    overrides = {"fit": {"steps": ablations.FIT_STEP_COUNT}, "select": {"min_frames": 12}}
    job = label_scan(corpus, [simulate_scan(corpus, rooms.ABLATION_ROOM)], store_directory, "offline", overrides)
    rows = ablations.run_ablations(job, ablations.score_room)
    _print_section("Ablations: study", tables.format_markdown(["Without", *ablations.ROOM_COLUMNS], rows))
    if not shared_directory:
        return
    for capture, interval_s in _HOLD_OUT_INTERVALS_S.items():
        source = str(shared_directory / f"captures/scannerapp-{capture}")
        job = label_scan(
            source, [], store_directory, "offline", overrides | {"select": {"hold_out_every_s": interval_s}}
        )
        rows = ablations.run_ablations(job, ablations.score_capture)
        _print_section(f"Ablations: {capture}", tables.format_markdown(["Without", *ablations.CAPTURE_COLUMNS], rows))
        figures.save_label_figure(output_directory / f"figures/{capture}.jpg", job)


def _print_section(title: str, table: str) -> None:
    print(f"## {title}\n\n{table}\n", flush=True)


if __name__ == "__main__":
    main()
