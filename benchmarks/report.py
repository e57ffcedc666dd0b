"""Time `report` on a store of 5,000 segments, on MinIO and in a directory, and time its index page in a browser.

Usage: python -m benchmarks.report [STORE]

The records and previews are copies of one scan's, with randomised scores. That scan is the first in the directory
STORE, or else a small simulated one. The benchmark needs Chromium, and up to 5 GB in TMPDIR.
"""

import random
import sys
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

from splatlabel.simulate.scan import simulate_scan
from tests.support.minio import start_minio
from tests.support.report_fixtures import ScanRecordFactory, launch_chromium, write_files
from tests.support.runs import SMALL_SCAN, TINY_OPTIONS, PipelineOutput, run_pipeline

SEGMENT_COUNT = 5000
FIRST_SEGMENT_ID = 41000000


def prepare_template_scan(work_directory):
    if len(sys.argv) > 1:
        store_directory = Path(sys.argv[1])
        return PipelineOutput(store_directory, min(store_directory.glob("segments/*")).name)
    simulate_scan(str(work_directory / "scans"), SMALL_SCAN)
    return run_pipeline(work_directory / "scans", work_directory / "template", ["--preset=offline", *TINY_OPTIONS])


def create_store_files(factory):
    """Return the files by key. Of the scans, 2% are failed, 4% skipped and 10% flagged, and half have laser scores."""
    rng = random.Random(0)
    files = {}
    for index in range(SEGMENT_COUNT):
        segment = str(FIRST_SEGMENT_ID + index)
        if index % 50 < 3:
            status = "skipped" if index % 50 else "failed"
            files |= factory.create_outcome(segment, status, "select", f"example {index}")
        else:
            flags = [rng.choice(["reflective", "pose_jump", "poor_fit"])] if index % 10 == 5 else []
            files |= factory.create_labelled_scan(
                segment, median_error_mm=rng.lognormvariate(0, 0.4), flags=flags, has_laser=index % 4 < 2
            )
    return files


@contextmanager
def print_elapsed_time(backend, action):
    start_time_s = time.monotonic()
    yield
    print(f"{backend:10}{action:24}{time.monotonic() - start_time_s:7.2f} s", flush=True)


def measure_index_page(index_path):
    with launch_chromium() as browser:
        page = browser.new_page()
        actions = {
            "open": lambda: page.goto(index_path.as_uri()),
            "sort by name": lambda: page.dispatch_event("[data-sort=segment]", "click"),
            "search": lambda: page.fill("[name=search]", "4100"),
        }
        for name, perform_action in actions.items():
            with print_elapsed_time("Chromium", name):
                perform_action()
                # Waits until the next frame is painted.
                page.evaluate("new Promise(resolve => requestAnimationFrame(() => setTimeout(resolve)))")


def main():
    with tempfile.TemporaryDirectory() as temporary_directory, start_minio(Path(temporary_directory)) as s3:
        work_directory = Path(temporary_directory)
        files = create_store_files(ScanRecordFactory(prepare_template_scan(work_directory)))
        s3.client.pipe({f"bucket/out/{key}": content for key, content in files.items()}, batch_size=32)
        store_directory = write_files(work_directory / "out", files)
        for backend, uri in {"MinIO": "s3://bucket/out", "directory": store_directory}.items():
            for action in "first report", "second report":
                with print_elapsed_time(backend, action):
                    result = s3.run_cli("report", uri)
                assert result.returncode == 0, result.stderr
        index_path = store_directory / "report" / "index.html"
        pages_mb = sum(path.stat().st_size for path in index_path.parent.glob("scans/*")) / 1e6
        print(f"Index page: {index_path.stat().st_size / 1e6:.1f} MB; scan pages: {pages_mb:,.0f} MB")
        measure_index_page(index_path)


if __name__ == "__main__":
    main()
