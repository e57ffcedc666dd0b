"""Detecting and repairing missing or damaged published files."""

import json
import os

from splatlabel.common.pipeline.records import Outcome
from splatlabel.common.storage.store import Store
from splatlabel.state import integrity
from splatlabel.workflows import submit


def read_failures(cli, output):
    failures = json.loads(cli("status", output.root, "--json").out)["failures"]
    return [(failure["stage"], failure["reason"]) for failure in failures]


def list_segments_to_submit(output):
    store = Store(str(output.root))
    options = submit.SubmitOptions(out=store.uri, segments=[output.segment])
    _, unfinished = submit._classify_scans(store, *submit._find_scans(store, options), options)
    return unfinished


def invert_middle_byte(path):
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 0xFF
    path.write_bytes(content)


def test_listing_of_a_remote_store_finds_a_truncated_layer(tiny_output, monkeypatch, tmp_path):
    monkeypatch.setattr(integrity, "_MAX_UNLISTED_FILE_COUNT", 0)
    store = Store(f"memory://{tmp_path.name}")
    for path in tiny_output.root.rglob("*.*"):
        store.write(str(path.relative_to(tiny_output.root)), path.read_bytes())
    outcomes = {tiny_output.segment: Outcome(**tiny_output.read_record("outcome"))}
    assert integrity.mark_damaged_segments(store, outcomes) == outcomes
    store.write(f"layers/splat/{tiny_output.segment}.rrd", b"RRF2")
    assert "it has 4 bytes" in integrity.mark_damaged_segments(store, outcomes)[tiny_output.segment].reason


def test_status_reports_missing_and_truncated_files(cli, output, tmp_path):
    layer_path = output.layer_paths["splat_depth"]
    layer_path.symlink_to(layer_path.rename(tmp_path / "moved.rrd"))
    assert read_failures(cli, output) == []
    (output.root / f"segments/{output.segment}/index.parquet").unlink()
    ((stage, reason),) = read_failures(cli, output)
    assert (stage, "index.parquet: the file is missing" in reason) == ("publish", True)
    os.truncate(layer_path, 2000)
    ((_, reason),) = read_failures(cli, output)
    assert f"{layer_path}: damaged: it has 2000 bytes" in reason


def test_report_and_submit_notice_a_missing_layer_and_run_rebuilds_it(cli, corpus, output, tmp_path):
    assert list_segments_to_submit(output) == []
    layer_path = output.layer_paths["label_rgb"]
    layer_path.unlink()
    assert list_segments_to_submit(output) == [output.segment]
    assert cli("report", output.root).exit_code == 0
    assert f"{layer_path}: the file is missing" in (output.root / f"report/scans/{output.segment}.html").read_text()
    cli("report", output.root, "--allow-flag=all", "--list", tmp_path / "list").assert_input_error("1 failed")
    assert cli("run", corpus, "--out", output.root).executed_stages == ["publish"]
    assert layer_path.exists()
    assert (read_failures(cli, output), list_segments_to_submit(output)) == ([], [])


def test_verify_finds_damage_of_the_same_size_and_run_repairs_it(cli, corpus, output):
    assert cli("verify", output.root).out == "1 scans verified, 0 damaged\n"
    invert_middle_byte(output.layer_paths["splat_depth"])
    for _ in range(2):
        cli("verify", output.root).assert_input_error("splat_depth", "SHA-256")
    assert [stage for stage, _ in read_failures(cli, output)] == ["publish"]
    assert cli("run", corpus, "--out", output.root).executed_stages == ["publish"]
    assert (cli("verify", output.root).exit_code, read_failures(cli, output)) == (0, [])


def test_missing_source_layer_of_an_export_is_a_failure_of_ingest(cli, scannerapp_output, tmp_path):
    output = scannerapp_output.copy(tmp_path / "out")
    output.layer_paths["video_wide"].unlink()
    assert [stage for stage, _ in read_failures(cli, output)] == ["ingest"]
