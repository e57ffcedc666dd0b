"""`splatlabel status`, on real records."""

import json
import os
import shlex
import shutil
import subprocess
import sys
from datetime import UTC, datetime, timedelta

import pytest

from splatlabel.common.pipeline.records import Manifest, Outcome, StageTiming, Submission
from splatlabel.common.storage.store import Store
from splatlabel.config.stages import STAGES
from tests.support.runs import TINY_OPTIONS


@pytest.fixture
def read_status(cli):
    return lambda root: json.loads(cli("status", root, "--json").out)


def test_reports_counts_reasons_and_working_retry_commands(
    cli, read_status, corpus, three_scan_corpus, output, tmp_path
):
    scans = shutil.copytree(corpus, shutil.copytree(three_scan_corpus, tmp_path / "it's here"), dirs_exist_ok=True)
    missing_layer = sorted(scans.glob("depth/*"))[0]
    missing_layer.rename(tmp_path / "moved_layer")
    cli("run", scans, "--out", output.root, "--preset=offline", *TINY_OPTIONS)
    status = read_status(output.root)
    expected_counts = {"total": 4, "labelled": 1, "skipped": 2, "failed": 1, "unfinished": 0, "waiting": 0}
    assert status["segments"] == expected_counts | {"superseded": 0}
    assert [status["stages"]["select"][key] for key in ("done", "skipped", "failed")] == [1, 2, 0]
    assert (status["skip_rate"], status["skip_rate_is_high"], status["seconds_left"]) == (2 / 3, True, 0)
    assert all("of the 5 required" in skip["reason"] for skip in status["skips"])
    (failure,) = status["failures"]
    table = cli("status", output.root).out
    for text in (
        "WARNING: the skip rate is 66.7%",
        str(missing_layer),
        status["skips"][0]["reason"],
        *failure["rerun"].values(),
    ):
        assert text in table

    assert cli("run", scans, "--out", output.root, "--preset=fast").exit_code == 2  # the checkpoints are unavailable
    assert read_status(output.root)["segments"] == status["segments"]

    (tmp_path / "moved_layer").rename(missing_layer)
    assert cli(*shlex.split(failure["rerun"]["workflow"])[1:], "--dry-run").out.count("entrypoint: only-ingest") == 1
    assert cli(*shlex.split(failure["rerun"]["local"])[1:]).executed_stages == ["ingest"]
    assert read_status(output.root)["failures"] == []


def test_computes_gpu_seconds_throughput_and_remaining_time(read_status, tiny_output, tmp_path):
    """One segment a day earlier, then 20 segments in 30 minutes, of which one is skipped, with 80 waiting."""
    store = Store(str(tmp_path))
    run_start = datetime(2027, 1, 2, tzinfo=UTC)
    labelled = Outcome(**tiny_output.read_record("outcome"))
    manifest = Manifest(**tiny_output.read_record("publish") | {"files": {}})
    for number in range(-1, 20):
        manifest.save(store, f"s{number}", "publish")
        segment_start = run_start + timedelta(seconds=90 * number if number >= 0 else -86400)
        timings = {
            name: StageTiming(
                device="cuda" if STAGES[name].node_type == "gpu" else "cpu",
                seconds=10,
                finished_at=(segment_start + timedelta(seconds=10 * index)).isoformat(),
            )
            for index, name in enumerate(STAGES if number != 7 else ["ingest", "select"], 1)
        }
        skip = {"status": "skipped", "stage": "select"} if number == 7 else {}
        labelled.model_copy(update={"done": timings, **skip}).save(store, f"s{number}", "outcome")
    submission = Submission(
        segments=[f"s{n}" for n in range(100)], preset=None, overrides={}, target=None, submitted_at=""
    )
    submission.write(store, submission.key)
    status = read_status(tmp_path)
    assert (status["segments"]["waiting"], status["segments_per_hour"], status["seconds_left"]) == (80, 40, 7200)
    assert (status["gpu_seconds"], status["stages"]["fit"]["gpu_seconds"]) == (800, 200)
    assert (status["skip_rate"], status["skip_rate_is_high"]) == (1 / 21, False)


def test_reports_corrupt_record_as_failure_and_rejects_missing_store(read_status, output, cli, tmp_path):
    cli("status", tmp_path / "absent").assert_input_error("absent", "no segment")
    (output.root / "segments" / "other").mkdir()
    (output.root / "segments" / "other" / "outcome.json").write_text("{")
    (output.root / "segments" / "notes.txt").touch()
    status = read_status(output.root)
    assert (status["segments"]["total"], status["segments"]["labelled"]) == (2, 1)
    assert "other/outcome.json: damaged" in status["failures"][0]["reason"]


def test_derives_missing_outcome_from_other_records(read_status, output):
    (output.root / "segments" / output.segment / "outcome.json").unlink()
    status = read_status(output.root)
    assert (status["segments"]["labelled"], status["stages"]["fit"]["done"]) == (1, 1)


def test_closed_pipe_causes_no_traceback(tiny_output):
    read_descriptor, write_descriptor = os.pipe()
    os.close(read_descriptor)
    with os.fdopen(write_descriptor, "w") as pipe:
        command = [sys.executable, "-m", "splatlabel", "status", tiny_output.root]
        result = subprocess.run(command, stdout=pipe, stderr=subprocess.PIPE, text=True, timeout=120)
    assert (result.returncode, result.stderr) == (141, "")
