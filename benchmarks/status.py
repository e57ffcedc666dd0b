"""Time `status` and `submit --dry-run` on a store of 5,000 segments, on MinIO and in a directory.

Usage: python -m benchmarks.status

The records are copies of one real segment's. Of the segments, 2% are failed and 4% skipped.
"""

import json
import tempfile
import time
from pathlib import Path

from splatlabel.common.storage.keys import get_segment_directory
from tests.support.minio import start_minio
from tests.support.report_fixtures import write_files
from tests.support.runs import MINIMAL_SETTINGS, run_pipeline, simulate_minimal_scans

SEGMENT_COUNT = 5000
FIRST_SEGMENT_ID = 41000000


def create_store_files(output):
    """Return, by key, copies of the records of `output` and stubs of each segment's source and published files."""
    record_paths = (output.root / get_segment_directory(output.segment)).glob("*.json")
    templates = {path.name: path.read_text() for path in record_paths}
    files = {}
    for index in range(SEGMENT_COUNT):
        segment = str(FIRST_SEGMENT_ID + index)
        for file_name, template in templates.items():
            record = json.loads(template.replace(output.segment, segment))
            if file_name == "outcome.json" and index % 50 < 3:
                record |= {"status": "skipped" if index % 50 else "failed", "stage": "select", "reason": "an example"}
            for file in record["files"].values() if file_name == "publish.json" else ():
                file["size"] = 1
                files[file["key"]] = b"0"
            files[f"{get_segment_directory(segment)}/{file_name}"] = json.dumps(record, indent=1).encode()
        files[f"scans/base/{segment}.rrd"] = b"0"
    return files


def measure_commands(backend, uri, s3):
    commands = {
        "status": ["status", uri],
        "status --json": ["status", uri, "--json"],
        "submit --dry-run": ["submit", f"{uri}/scans", "--out", uri, "--dry-run"],
    }
    for name, arguments in commands.items():
        start_time_s = time.monotonic()
        result = s3.run_cli(*arguments)
        assert result.returncode == 0, result.stderr
        print(f"{backend:10}{name:18}{time.monotonic() - start_time_s:6.1f} s")


def main():
    with tempfile.TemporaryDirectory() as temporary_directory, start_minio(Path(temporary_directory)) as s3:
        work_directory = Path(temporary_directory)
        options = ["--preset=offline", *(f"--set={assignment}" for assignment in MINIMAL_SETTINGS)]
        source_directory = simulate_minimal_scans(work_directory / "scans", 1)
        files = create_store_files(run_pipeline(source_directory, work_directory / "template", options))
        s3.client.pipe({f"bucket/out/{key}": content for key, content in files.items()})
        store_directory = write_files(work_directory / "out", files)
        measure_commands("MinIO", "s3://bucket/out", s3)
        measure_commands("directory", store_directory, s3)


if __name__ == "__main__":
    main()
