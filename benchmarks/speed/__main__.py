"""Time each stage and each interface on a CPU, relative to reference timings of the same run, and print Markdown."""

import argparse
import os
import shutil
import subprocess
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from benchmarks.speed.measurement import Measurement, measure_cli, measure_command, measure_module
from splatlabel.common.storage import keys
from tests.support.containers import CONTAINER_ENGINE, get_image_name
from tests.support.minio import MinioServer, start_minio

type TableColumn = dict[str, str]
"""Cells by row title."""

PARTS = ("scans", "demo", "baseline")
_SCAN_NAMES = ("small", "median", "long")
_SHARED_SEGMENT = "90000001"
_RUN_OPTIONS = ("--preset=offline", "--device=cpu", "--min-frames=20")
_UNREPORTED_STAGES = ("ingest", "normals")  # they do no work on a corpus scan with the offline preset


@dataclass(frozen=True, kw_only=True)
class ScanLocation:
    """Where a scan is read from, and where its labels are written."""

    segment: str
    corpus_uri: str
    store_uri: str
    s3: MinioServer | None = None

    @property
    def environment(self) -> dict[str, str] | None:
        return self.s3.environment if self.s3 else None


def _run_benchmark(module: str, *arguments: object, environment: dict[str, str] | None = None) -> list[float]:
    """Run a module of this package, and return the numbers on its last line and its peak memory in GB."""
    measurement = measure_module(f"benchmarks.speed.{module}", *arguments, environment=environment)
    return [*map(float, measurement.output.splitlines()[-1].split()), measurement.peak_memory_gb]


def _measure_commands(scan: ScanLocation, scratch_directory: Path) -> Iterator[tuple[str, Measurement]]:
    def measure_subcommand(*arguments: object) -> Measurement:
        return measure_cli(*arguments, environment=scan.environment)

    run_arguments = ("run", scan.corpus_uri, "--segment", scan.segment, "--out", scan.store_uri, *_RUN_OPTIONS)
    first_run = measure_subcommand(*run_arguments)
    if not first_run.stages:
        raise SystemExit(f"error: `run` logged no stage times:\n{first_run.output}")
    for stage, measurement in first_run.stages.items():
        if stage not in _UNREPORTED_STAGES:
            yield f"`{stage}`", measurement
    yield "**`run`**", first_run
    yield "An unchanged `run`", measure_subcommand(*run_arguments)
    yield "`status`", measure_subcommand("status", scan.store_uri)
    yield "`report`", measure_subcommand("report", scan.store_uri)
    export_directory = scratch_directory / "export"
    yield "`export`", measure_subcommand("export", scan.store_uri, "--out", export_directory, "--allow-flag=all")
    shutil.rmtree(export_directory)


def _has_image(image: str) -> bool:
    if not shutil.which(CONTAINER_ENGINE):
        return False
    return subprocess.run([CONTAINER_ENGINE, "image", "inspect", image], capture_output=True).returncode == 0


def _measure_container(scan: ScanLocation) -> Iterator[tuple[str, Measurement]]:
    """Time `select` on S3 in its container, if `make images VARIANT=cpu` has built the image."""
    image = get_image_name("select")
    if not (scan.s3 and _has_image(image)):
        return
    environment_options = [f"--env={name}" for name in scan.s3.aws_variables]
    command = [CONTAINER_ENGINE, "run", "--rm", "--network=host", *environment_options, image]
    arguments = [scan.corpus_uri, f"--segment={scan.segment}", f"--out={scan.store_uri}", "--force"]
    measurement = measure_command(*command, *arguments, environment=scan.environment)
    # The measured memory is that of the container engine's client, so it is omitted.
    yield "`select` in its container", Measurement(seconds=measurement.seconds, peak_memory_gb=0)


def _measure_scan(scan: ScanLocation, local_corpus: Path, scratch_directory: Path) -> TableColumn:
    decoding_s, bitrate_mbit_s, _ = _run_benchmark("decoding", local_corpus, scan.segment)
    measurements = dict(_measure_commands(scan, scratch_directory))
    samples_per_s, dataset_gb = _run_benchmark("loaders", scan.store_uri, scan.segment, environment=scan.environment)
    measurements |= dict(_measure_container(scan))
    cells = {"The unit": f"{decoding_s:.1f} s at {bitrate_mbit_s:.0f} Mbit/s"}
    for title, measurement in measurements.items():
        memory_text = f", {measurement.peak_memory_gb:.1f} GB" if measurement.peak_memory_gb else ""
        cells[title] = f"{measurement.seconds / decoding_s:.2f}{memory_text}"
    cells["Dataset, samples a second"] = f"{samples_per_s:.0f}, {dataset_gb:.1f} GB"
    return cells if scan.s3 else cells | _measure_local_store(scan, samples_per_s)


def _measure_local_store(scan: ScanLocation, dataset_samples_per_s: float) -> TableColumn:
    cells = {}
    for colour_source, title in ("video", "its video"), ("jpeg", "our JPEG"):
        rerun_samples_per_s, _ = _run_benchmark("loaders", scan.store_uri, scan.segment, scan.corpus_uri, colour_source)
        cells[f"Over Rerun's dataloader, from {title}"] = f"{dataset_samples_per_s / rerun_samples_per_s:.1f}x"
    one_thread_s, two_threads_s, _ = _run_benchmark("rasteriser", scan.store_uri, scan.segment)
    cells["Rasteriser, two threads over one"] = f"{one_thread_s / two_threads_s:.2f}x"
    size_bytes = sum(
        path.stat().st_size for name in (keys.LAYERS, keys.SPLATS) for path in Path(scan.store_uri, name).rglob("*.*")
    )
    cells["Layers and splat"] = f"{size_bytes * 1e-9:.2f} GB"
    return cells


def _measure_scans(arguments: argparse.Namespace, scratch_directory: Path) -> Iterator[tuple[str, TableColumn]]:
    corpus = arguments.cache.resolve() / f"speed-{arguments.size}-{arguments.fps}"
    scan_names = ["small", *arguments.scans, *arguments.s3]
    measure_module("benchmarks.speed.scans", corpus, arguments.size, arguments.fps, *scan_names)
    # A warm-up run compiles the Numba kernels.
    measure_cli(
        "run", corpus, "--segment=small", "--out", scratch_directory / "warm-up", *_RUN_OPTIONS, "--set=fit.steps=4"
    )
    local_scans = [(corpus, segment) for segment in arguments.scans]
    if arguments.shared:
        local_scans.append((arguments.shared / "scans", _SHARED_SEGMENT))
    for local_corpus, segment in local_scans:
        scan = ScanLocation(segment=segment, corpus_uri=str(local_corpus), store_uri=str(scratch_directory / segment))
        yield segment, _measure_scan(scan, local_corpus, scratch_directory)
        shutil.rmtree(scan.store_uri)
    if arguments.s3:
        yield from _measure_s3_scans(arguments.s3, corpus, scratch_directory)


def _measure_s3_scans(segments: list[str], corpus: Path, scratch_directory: Path) -> Iterator[tuple[str, TableColumn]]:
    with start_minio(scratch_directory) as s3:
        for segment in segments:
            for path in corpus.glob(f"*/{segment}.rrd"):
                s3.client.put_file(str(path), f"bucket/scans/{path.relative_to(corpus)}")
            scan = ScanLocation(
                segment=segment, corpus_uri="s3://bucket/scans", store_uri=f"s3://bucket/{segment}", s3=s3
            )
            yield f"{segment}, S3", _measure_scan(scan, corpus, scratch_directory)
            s3.client.rm(f"bucket/{segment}", recursive=True)


def _print_table(columns: dict[str, TableColumn]) -> None:
    print(f"| | {' | '.join(columns)} |\n|---|{'---|' * len(columns)}")
    for row_title in dict.fromkeys(title for cells in columns.values() for title in cells):
        print(f"| {row_title} | {' | '.join(cells.get(row_title, '') for cells in columns.values())} |", flush=True)


def _print_demo_times(scratch_directory: Path) -> None:
    environment = os.environ | {"NUMBA_CACHE_DIR": str(scratch_directory / "numba")}
    for cache_state in ("cold", "warm"):
        demo_s = measure_cli("demo", "--out", scratch_directory / cache_state, environment=environment).seconds
        print(f"\n`demo`, with a {cache_state} kernel cache: {demo_s:.0f} s")
    unchanged_s = measure_cli("demo", "--out", scratch_directory / "warm").seconds
    print(f"\nAn unchanged `demo`: {unchanged_s:.2f} s; `--help`: {measure_cli('--help').seconds:.2f} s", flush=True)


def _print_baseline_comparison(arguments: argparse.Namespace, scratch_directory: Path) -> None:
    """Compare time and error with the gauss-surf baseline, on a scan with ground truth."""
    corpus = arguments.shared / "scans" if arguments.shared else scratch_directory / "simulated"
    segment = _SHARED_SEGMENT if arguments.shared else measure_cli("simulate", "--out", corpus).output.split()[-1]
    store_directory = scratch_directory / "labels"
    stages = measure_cli("run", corpus, "--segment", segment, "--out", store_directory, *_RUN_OPTIONS).stages
    baseline_s, baseline_l1_mm, splat_l1_mm, peak_gb = _run_benchmark(
        "baseline", store_directory, segment, arguments.baseline_scale
    )
    ratio = baseline_s / (stages["fit"].seconds + stages["render"].seconds)
    print(f"\ngauss-surf baseline on {segment}: {baseline_s:.0f} s, {peak_gb:.1f} GB, {ratio:.1f}x `fit` plus `render`")
    print(f"L1: {splat_l1_mm:.2f} mm against its {baseline_l1_mm:.2f} mm", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.speed", description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument(
        "--scans", nargs="*", choices=_SCAN_NAMES, default=list(_SCAN_NAMES), help="scans on local disk"
    )
    parser.add_argument("--s3", nargs="*", choices=_SCAN_NAMES, default=list(_SCAN_NAMES), help="scans on local MinIO")
    parser.add_argument("--size", type=int, default=1920, help="long side of the scans' video in pixels")
    parser.add_argument("--fps", type=int, default=60)
    parser.add_argument(
        "--baseline-scale", type=float, default=1.0, help="factor on the baseline's training resolution"
    )
    parser.add_argument("--shared", type=Path, help=f"directory with scans/, whose {_SHARED_SEGMENT} is also timed")
    parser.add_argument("--cache", type=Path, default=Path("bench"), help="directory that caches the generated scans")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary_directory:
        scratch_directory = Path(temporary_directory)
        if "scans" in arguments.parts:
            _print_table(dict(_measure_scans(arguments, scratch_directory)))
        if "demo" in arguments.parts:
            _print_demo_times(scratch_directory)
        if "baseline" in arguments.parts:
            _print_baseline_comparison(arguments, scratch_directory)


if __name__ == "__main__":
    main()
