"""`run --reuse`, which takes the unchanged stages from another store."""

import pytest

import splatlabel
from splatlabel.common.storage.store import Store
from splatlabel.config.stages import STAGES
from tests.support.layer_comparison import hash_files, hash_layer_contents
from tests.support.runs import CliResult, PipelineOutput


def test_second_store_runs_only_the_changed_stages(corpus, output, cli, tmp_path):
    original_files = hash_files(output.root)
    second = PipelineOutput(tmp_path / "second", output.segment)
    result = cli("run", corpus, "--out", second.root, "--reuse", output.root, "--set=evaluate.max_frames=1")
    assert (result.exit_code, result.executed_stages) == (0, ["evaluate", "publish"]), result.err
    assert second.get_file_path("fit", "splat.ply").samefile(output.get_file_path("fit", "splat.ply"))
    assert second.read_record("request")["overrides"]["fit"]["steps"] == 10
    assert cli("clean", second.root, "--all").exit_code == 0
    assert hash_files(output.root) == original_files


def test_cleaned_export_is_reused_without_a_fit(scannerapp_export, scannerapp_output, cli, tmp_path):
    first = scannerapp_output.copy(tmp_path / "first")
    assert cli("clean", first.root).exit_code == 0
    (result,) = splatlabel.run(scannerapp_export, out=tmp_path / "second", reuse=first.root)
    assert result.status == "labelled"
    second = PipelineOutput(tmp_path / "second", first.segment)
    assert [second.read_record(name) for name in ("ingest", "fit")] == [
        first.read_record(name) for name in ("ingest", "fit")
    ]
    assert hash_layer_contents(second.root) == hash_layer_contents(first.root)


def test_corrupt_file_of_the_first_store_is_rebuilt(corpus, output, cli, tmp_path):
    path = output.get_file_path("evaluate", "preview.jpg")
    path.write_bytes(path.read_bytes()[:-4] + b"oops")
    result = cli("run", corpus, "--out", tmp_path / "second", "--reuse", output.root)
    assert (result.exit_code, result.executed_stages) == (0, list(STAGES)[-2:]), result.err
    assert path.read_bytes().endswith(b"oops")


def test_rejects_a_directory_that_is_not_a_store(corpus, cli, tmp_path):
    cli("run", corpus, "--out", tmp_path / "out", "--reuse", corpus).assert_input_error("no segment is recorded")


def test_warns_about_a_scan_that_the_other_store_lacks(three_scan_corpus, tiny_output, cli, tmp_path):
    result = cli("run", three_scan_corpus, "--out", tmp_path / "out", "--reuse", tiny_output.root, "--preset=offline")
    assert result.err.count("has no stage results of") == 3


@pytest.mark.parametrize("uris", [("memory://a", "memory://b"), ("memory://c", "local"), ("local", "memory://d")])
def test_copy_between_remote_and_local_stores_keeps_the_origin(uris, tmp_path):
    origin, target = (Store(uri.replace("local", str(tmp_path / "store"))) for uri in uris)
    origin.write("work/file", b"content")
    target.copy_from(origin, "work/file", tmp_path / "scratch")
    assert origin.get_size("work/file") == target.get_size("work/file") == len(b"content")


def test_reuses_an_s3_store(s3, tiny_output):
    s3.upload(tiny_output.root, "bucket/first")
    original_etags = s3.list_etags("bucket/first")
    result = s3.run_cli("run", "s3://bucket/scans", "--out=s3://bucket/second", "--reuse=s3://bucket/first")
    assert CliResult(result.returncode, result.stdout, result.stderr).executed_stages == ["publish"], result.stderr
    assert s3.list_etags("bucket/first") == original_etags
