"""Measure `serve` on a store of 5,000 segments, in a directory and on MinIO.

Usage: python -m benchmarks.serve

Each segment has a copy of one real scan's scores, and three more layers that contain only their fingerprint.
"""

import tempfile
import time
from pathlib import Path

import psutil
import rerun as rr

from splatlabel.simulate.scan import simulate_scan
from tests.support.catalog_fixtures import STUB_LAYERS, publish_stub_segment, query_layer_names, start_serve_process
from tests.support.minio import start_minio
from tests.support.runs import SMALL_SCAN, TINY_OPTIONS, run_pipeline

SEGMENT_COUNT = 5000
FIRST_SEGMENT_ID = 41000000


def create_score_chunks(work_directory):
    """Label a simulated scan, and return the chunks of its scores layer without the layer property."""
    simulate_scan(str(work_directory / "scans"), SMALL_SCAN)
    output = run_pipeline(work_directory / "scans", work_directory / "template", ["--preset=offline", *TINY_OPTIONS])
    chunks = rr.chunk.RrdReader(output.layer_paths["evaluation"]).store().stream()
    return [chunk for chunk in chunks if "layer_" not in chunk.entity_path]


def measure_server(backend, uri, log_path, s3):
    start_time_s = time.monotonic()
    with start_serve_process(uri, "--interval=3600", log_path=log_path, env=s3.environment) as (process, url):
        assert url, log_path.read_text()
        ready_time_s = time.monotonic()
        layers_by_segment = query_layer_names(url)
        query_end_time_s = time.monotonic()
        result = s3.run_cli("serve", uri, f"--segment={max(layers_by_segment)}", f"--catalog={url}")
        assert result.returncode == 0, result.stderr
        registration_s = time.monotonic() - query_end_time_s
        server = psutil.Process(process.pid)
        cpu_times = server.cpu_times()
        print(
            f"{backend}: {len(layers_by_segment)} scans, {sum(map(len, layers_by_segment.values()))} layers, "
            f"ready in {ready_time_s - start_time_s:.0f} s; segment table {query_end_time_s - ready_time_s:.0f} s; "
            f"one more scan {registration_s:.1f} s; {server.num_fds()} open files; "
            f"{server.memory_info().rss / 1e9:.1f} GB; {cpu_times.user + cpu_times.system:.0f} s of CPU",
            flush=True,
        )
    print(log_path.read_text())


def upload_served_files(s3, store_directory, requested_segment):
    """Upload only what the server reads: each segment's scores and manifest, and all of `requested_segment`."""
    patterns = (
        "layers/evaluation/*",
        "segments/*/publish.json",
        f"layers/*/{requested_segment}.rrd",
        f"segments/{requested_segment}/*",
    )
    paths = {path for pattern in patterns for path in store_directory.glob(pattern)}
    s3.client.pipe({f"bucket/out/{path.relative_to(store_directory)}": path.read_bytes() for path in paths})


def main():
    with tempfile.TemporaryDirectory() as temporary_directory, start_minio(Path(temporary_directory)) as s3:
        work_directory = Path(temporary_directory)
        store_directory = work_directory / "out"
        log_path = work_directory / "log"
        score_chunks = create_score_chunks(work_directory)
        segments = [str(FIRST_SEGMENT_ID + index) for index in range(SEGMENT_COUNT)]
        for segment in segments:
            publish_stub_segment(store_directory, segment, layers=("splat", *STUB_LAYERS), score_chunks=score_chunks)
        measure_server("directory", store_directory, log_path, s3)
        upload_served_files(s3, store_directory, max(segments))
        measure_server("MinIO", "s3://bucket/out", log_path, s3)


if __name__ == "__main__":
    main()
