"""`splatlabel clean`."""

import signal

from tests.support.fault_injection import SignalAtFileOperation, Worker
from tests.support.layer_comparison import hash_files
from tests.support.runs import TINY_OPTIONS


def hash_published_files(root):
    return {path: content for path, content in hash_files(root).items() if "work" not in path.relative_to(root).parts}


def test_removes_only_intermediates_and_segment_stays_up_to_date(cli, output, corpus):
    user_file = output.root / "work" / output.segment / "fit" / "notes.txt"
    user_file.write_text("user data")
    all_files = hash_files(output.root)
    published_files = hash_published_files(output.root)
    assert cli("clean", output.root, "--keep-finished").out.startswith("removed 0 files")
    intermediate_count = len(all_files) - len(published_files) - 1
    assert cli("clean", output.root, "--all", "--dry-run").out.startswith(f"would remove {intermediate_count} files")
    assert hash_files(output.root) == all_files
    assert cli("clean", output.root, "--all").out.startswith(f"removed {intermediate_count} files")
    assert hash_files(output.root) == published_files | {user_file: all_files[user_file]}
    assert cli("run", corpus, "--out", output.root).executed_stages == []
    assert "labelled" in cli("run", corpus, "--out", output.root, "--set=fit.seed=1").out


def test_keeps_files_of_running_attempt_until_superseded(cli, output, tmp_path):
    command = ["stage", "fit", "--out", output.root, "--segment", output.segment, "--set=fit.seed=1"]
    fault = SignalAtFileOperation(
        output.root, 1, path_filter=str(output.root / "segments" / output.segment / ".fit.json")
    )
    assert Worker(tmp_path, *command, fault=fault).wait() == -signal.SIGKILL
    assert cli("clean", output.root).out.startswith("removed 0 files")
    assert cli(*command).executed_stages == ["fit"]
    assert cli("clean", output.root).out.startswith("removed 2 files")
    assert [cli("stage", name, *command[2:]).exit_code for name in ("render", "evaluate", "publish")] == [0, 0, 0]


def test_keeps_intermediates_of_segment_with_missing_layer(cli, output):
    partial_file = output.layer_paths["splat"].with_name(f".{output.segment}.rrd.{'a' * 32}")
    output.layer_paths["splat"].rename(partial_file)
    assert cli("clean", output.root).out.startswith("removed 1 files")
    assert not partial_file.exists()


def test_skipped_segment_is_not_rerun_after_clean(cli, corpus, tmp_path):
    options = ["--preset=offline", *TINY_OPTIONS, "--set=evaluate.max_disagreement=1e-6"]
    command = ["run", corpus, "--out", tmp_path, *options]
    assert cli(*command).executed_stages[-1] == "evaluate"
    assert cli("clean", tmp_path).out.endswith("; 0.0 MB stay in work/\n")
    assert not list((tmp_path / "work").iterdir())
    rerun_result = cli(*command)
    assert rerun_result.executed_stages == []
    assert "skipped" in rerun_result.out


def test_cleans_s3_store(s3, tiny_output):
    s3.upload(tiny_output.root, "bucket/to[clean]")
    published_files = {key: etag for key, etag in s3.list_etags("bucket/to[clean]").items() if "/work/" not in key}
    assert s3.run_cli("clean", "s3://bucket/to[clean]", "--all").returncode == 0
    assert s3.list_etags("bucket/to[clean]") == published_files
    assert len(published_files) > 20


def test_rejects_non_store_directory_and_unknown_segment(cli, output, tmp_path):
    (tmp_path / "work").mkdir()
    cli("clean", tmp_path).assert_input_error("no segment")
    cli("clean", output.root, "--segment=404").assert_input_error("404 is not in")
