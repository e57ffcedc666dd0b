"""The command line: usage errors, settings precedence, progress and verdicts."""

import io
import logging
import re
import shlex
import subprocess
import sys

import pytest
import torch

from splatlabel.cli.verdicts import format_verdict
from splatlabel.common import progress
from splatlabel.common.pipeline.artifacts import PublishResult, ScoreTable
from splatlabel.common.pipeline.records import Outcome
from splatlabel.config import settings
from splatlabel.config.presets import PRESETS
from splatlabel.config.stages import STAGES
from splatlabel.execution.batch_runner import SegmentResult


def test_help_imports_no_heavy_library():
    result = subprocess.run(
        [sys.executable, "-Ximporttime", "-m", "splatlabel", "--help"], capture_output=True, text=True
    )
    assert result.returncode == 0
    assert "simulate" in result.stdout
    imported = set(re.findall(r"\| +(\w+)$", result.stderr, re.MULTILINE))
    assert "pydantic" in imported
    assert not imported & {"numpy", "torch", "rerun", "open3d", "cv2", "numba", "pyarrow", "fsspec", "huggingface_hub"}


@pytest.mark.parametrize(
    ("options", "phrase"),
    [
        (["--set", "fit.stpes=3"], "did you mean `fit.steps`"),
        (["--set", "nothing.x=3"], "no setting `nothing.x`"),
        (["--set", "fit.steps=many"], "fit.steps=many"),
        (["--set", "fit.depth_weight=nan"], "fit.depth_weight=nan"),
        (["--set", "steps"], "stage.key=value"),
        (["--min-frames", "0"], "min_frames=0"),
        (["--config", "absent.toml"], "absent.toml"),
        (["--segment", "../up"], "not a segment id"),
        ([], "no scan is there"),
    ],
)
def test_invalid_option_prints_one_error(cli, tmp_path, options, phrase):
    (tmp_path / "notes.txt").touch()
    cli("run", tmp_path, "--out", tmp_path / "out", *options).assert_input_error(phrase)
    assert not (tmp_path / "out").exists()


def test_invalid_source_segment_or_output_prints_one_error(cli, corpus, tmp_path):
    options = ["--out", tmp_path / "out", "--preset=offline"]
    cli("run", tmp_path / "absent", *options).assert_input_error("does not exist")
    cli("run", tmp_path / "absent", "--segment=1", *options).assert_input_error("does not exist")
    cli("run", "nonsense://a/b", *options).assert_input_error("nonsense://a/b")
    cli("run", corpus, "--segment=404", *options).assert_input_error("404 is not in")
    cli("stage", "fit", *options).assert_input_error("--segment")
    cli("stage", "fit", "--segment=404", *options).assert_input_error("SOURCE")
    cli("stage", "fit", corpus, *options).assert_input_error("`ingest` is missing")
    (tmp_path / "file").touch()
    cli("run", corpus, "--out", tmp_path / "file", "--preset=offline").assert_input_error(str(tmp_path / "file"))
    cli("simulate", "--out", tmp_path, "--size=100").assert_input_error("--size=100")


def test_uri_password_is_neither_stored_nor_printed(cli, tmp_path):
    result = cli("run", "s3://me:hunter2@bucket/scans", "--out", tmp_path)
    result.assert_input_error("password")
    assert "hunter2" not in result.err + result.out
    assert not list(tmp_path.iterdir())


def test_cuda_device_never_falls_back_to_cpu_and_a_pod_requests_a_retry(cli, corpus, tmp_path):
    segment = next(corpus.glob("base/*")).stem
    result = cli("stage", "ingest", corpus, "--out", tmp_path, "--preset=offline", "--device=cuda")
    if torch.cuda.is_available():
        assert "device cuda" in result.err
    else:
        result.assert_input_error("no GPU")
        pod_result = cli("stage", "ingest", corpus, "--out", tmp_path, f"--batch={segment}", "--device=cuda")
        assert (pod_result.exit_code, "no GPU" in pod_result.out + pod_result.err) == (75, True)


def test_set_overrides_config_file_and_config_file_overrides_preset(tmp_path):
    path = tmp_path / "settings.toml"
    path.write_text("[fit]\nsteps = 5\nseed = 6\n[select]\n", "utf-8-sig", newline="\r\n")
    fit = settings.resolve_settings("offline", settings.read_overrides(path, ["fit.seed=7"]))["fit"]
    assert (fit.steps, fit.seed, fit.max_gaussians) == (5, 7, PRESETS["offline"]["fit"]["max_gaussians"])


@pytest.mark.parametrize("text", ["steps = 5", "fit = 5", "[fit]\nstep = 5", "[fit", "[fit]\nsteps = -1"])
def test_invalid_config_file_error_names_file(cli, tmp_path, text):
    (tmp_path / "settings.toml").write_text(text)
    cli("run", tmp_path, "--out", tmp_path, "--config", tmp_path / "settings.toml").assert_input_error("settings.toml")


def test_stages_are_topologically_ordered():
    for index, stage in enumerate(STAGES.values()):
        assert set(stage.upstream) <= set(list(STAGES)[:index])


def test_progress_uses_bar_on_terminal_and_log_lines_otherwise(monkeypatch):
    stream = io.StringIO()
    monkeypatch.setattr(sys, "stderr", stream)
    monkeypatch.setattr(progress, "_LOG_INTERVAL_S", 0)
    monkeypatch.setattr(progress, "log", logging.Logger("test"))
    progress.log.addHandler(logging.StreamHandler(stream))
    assert list(progress.track("ab", "work", 2)) == ["a", "b"]
    assert stream.getvalue() == "  work: 1 of 2, about 0 s left\n  work: 2 of 2, about 0 s left\n"
    stream.isatty = lambda: True
    assert list(progress.track("ab", "bar", 2)) == ["a", "b"]
    assert re.search(r"\rbar: +0%.*0/2 \[00:00<", stream.getvalue())


def test_run_ends_with_verdict_and_quoted_next_command(cli, corpus, tiny_output, tmp_path):
    output = tiny_output.copy(tmp_path / "it's a store")
    verdict, next_line = cli("run", corpus, "--out", output.root).out.splitlines()
    scores = output.scores["laser"]["candidates"]["splat"]
    accuracy = f"median depth error {scores['median_mm']:.1f} mm against the laser, coverage {scores['coverage']:.1%}"
    assert verdict.startswith(f"{output.segment}: labelled; {accuracy}; ")
    assert next_line.startswith("Next: ")
    assert shlex.split(next_line)[-2:] == ["report", str(output.root)]


@pytest.mark.parametrize(
    ("median_mm", "flags", "expected"),
    [
        (4.0, [], "median depth error 4.0 mm against held-out LiDAR, coverage 50.0%; no flags"),
        (None, [], "no pixel could be scored; no flags"),
        (4.0, ["reflective"], "flagged reflective, so the dataset leaves it out by default"),
        (4.0, ["ultrawide_has_no_lens_model"], "flagged ultrawide_has_no_lens_model, but the dataset includes it"),
    ],
)
def test_verdict_states_error_reference_and_effect_of_flags(median_mm, flags, expected):
    table = ScoreTable(frames=1, candidates={"splat": {"median_mm": median_mm, "coverage": 0.5}})
    metadata = PublishResult.model_construct(scores={"held_out_lidar": table}, flags=flags)
    result = SegmentResult(segment="a", outcome=Outcome(status="labelled", stage="publish"), publish_metadata=metadata)
    assert format_verdict(result).endswith(expected)
