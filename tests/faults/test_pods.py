"""Stages run as a Workflow's pods run them: on a batch, even if an earlier pod failed."""

import json
import shlex
import shutil
import signal

import pytest

from splatlabel.common.errors import InputError
from splatlabel.config import serialization
from splatlabel.config.settings import read_overrides
from splatlabel.config.stages import STAGES
from splatlabel.execution import stage_executor
from tests.support.fault_injection import KillOnSegment, SignalAtFileOperation, Worker
from tests.support.runs import MINIMAL_SETTINGS, PipelineOutput

RECIPE = serialization.encode_recipe("offline", read_overrides(None, MINIMAL_SETTINGS))


class PodSimulator:
    """Runs each stage's pod command in this process, on all the scans of `corpus`."""

    def __init__(self, cli, corpus, out):
        self.cli = cli
        self.corpus = corpus
        self.out = out
        self.segments = sorted(path.stem for path in corpus.glob("base/*.rrd"))

    def build_command(self, stage, device="cpu"):
        batch = ",".join(self.segments)
        options = ["--out", self.out, "--batch", batch, "--recipe", RECIPE, "--device", device]
        return ["stage", stage, self.corpus, *options]

    def run_stages(self, first="select", last="publish"):
        """Return the exit code of each stage from `first` to `last`."""
        names = list(STAGES)
        return {
            name: self.cli(*self.build_command(name)).exit_code
            for name in names[names.index(first) : names.index(last) + 1]
        }

    def read_outcomes(self):
        records = [PipelineOutput(self.out, segment).read_record("outcome") for segment in self.segments]
        return [(record["status"], record["stage"]) for record in records]

    def read_failures(self):
        return json.loads(self.cli("status", self.out, "--json").out)["failures"]


@pytest.fixture
def pods(cli, three_scan_corpus, tmp_path):
    return PodSimulator(cli, shutil.copytree(three_scan_corpus, tmp_path / "scans"), tmp_path / "out")


LABELLED = ("labelled", "publish")


def test_failed_scan_is_isolated_and_fails_last_pod(pods):
    path = pods.corpus / "depth" / f"{pods.segments[0]}.rrd"
    original_content = path.read_bytes()
    path.write_bytes(original_content[:100])
    pods.segments.append("absent")
    assert set(pods.run_stages().values()) == {2}
    assert pods.read_outcomes() == [("failed", "select"), LABELLED, LABELLED, ("failed", "ingest")]
    absent, truncated = pods.read_failures()
    assert "absent is not in" in absent["reason"]
    assert str(path) in truncated["reason"]

    path.write_bytes(original_content)
    assert pods.cli(*shlex.split(truncated["rerun"]["local"])[1:]).executed_stages == ["ingest", "select"]
    pods.segments.pop()
    assert set(pods.run_stages().values()) == {0}
    assert pods.read_outcomes() == [LABELLED] * 3


def test_skipped_scan_exits_with_zero(pods, corpus, tiny_output):
    shutil.copytree(corpus, pods.corpus, dirs_exist_ok=True)
    pods.segments = [pods.segments[0], tiny_output.segment]
    command = [str(argument).replace("min_frames=2", "min_frames=6") for argument in pods.build_command("select")]
    assert pods.cli(*command).exit_code == 0
    assert [pods.cli("stage", name, *command[2:]).exit_code for name in list(STAGES)[2:]] == [0] * 7
    assert pods.read_outcomes() == [("skipped", "select"), LABELLED]


def test_crashing_scans_run_last_and_fail_after_max_crash_count(pods, tmp_path):
    pods.run_stages(last="depth")
    exit_codes = []
    fault = KillOnSegment(tuple(pods.segments[:2]))
    while not exit_codes or exit_codes[-1] == -signal.SIGKILL:
        exit_codes.append(Worker(tmp_path, *pods.build_command("fuse"), fault=fault).wait())
        assert len(exit_codes) <= 13, "Argo would have stopped retrying"
    assert exit_codes[-1] == 1
    pods.run_stages("normals", "normals")
    assert pods.run_stages("fit")["publish"] == 2
    assert pods.read_outcomes() == [("failed", "fuse"), ("failed", "fuse"), LABELLED]
    assert "killed 3 times" in pods.read_failures()[0]["reason"]
    assert set(pods.run_stages().values()) == {0}
    assert pods.read_outcomes() == [LABELLED] * 3


def test_corrupt_record_fails_only_its_segment(pods):
    pods.run_stages(last="select")
    (pods.out / "segments" / pods.segments[0] / "fit.json").write_text("{")
    assert set(pods.run_stages().values()) == {2}
    assert pods.read_outcomes() == [("failed", "publish"), LABELLED, LABELLED]
    assert "fit.json: damaged" in pods.read_failures()[0]["reason"]
    pods.cli("clean", pods.out, "--all").assert_input_error("fit.json: damaged")
    assert {path.parts[-4] for path in pods.out.glob("work/*/*/*/*")} == {pods.segments[0]}


def test_preemptions_do_not_count_as_crashes(pods, tmp_path):
    del pods.segments[1:]
    pods.run_stages(last="select")
    for _ in range(4):
        fault = SignalAtFileOperation(pods.out, 1, signal.SIGTERM, path_filter="/store/work/")
        assert Worker(tmp_path, *pods.build_command("depth"), fault=fault).wait() == 143
    assert pods.run_stages("depth", "depth") == {"depth": 0}


def test_rejected_stage_keeps_segment_labelled(cli, output):
    cli("clean", output.root)
    command = ["stage", "fit", "--out", output.root, "--batch", output.segment, "--recipe=fit.steps=3"]
    cli(*command).assert_input_error("has been removed")
    assert output.read_record("outcome")["status"] == "labelled"


def test_missing_upstream_result_is_recorded_under_its_stage(pods):
    pods.run_stages(last="select")
    assert pods.run_stages("normals") == {"normals": 0, "fuse": 2, "fit": 2, "render": 2, "evaluate": 2, "publish": 2}
    assert pods.read_outcomes() == [("failed", "depth")] * 3


def test_concurrent_stage_does_not_overwrite_failure(pods, monkeypatch):
    def execute_with_fault(segment, stage, *arguments, execute_stage=stage_executor.execute_stage):
        if stage.name == "depth":
            raise InputError("bad depth")
        if segment.id == pods.segments[-1]:
            assert pods.cli(*pods.build_command("depth")).exit_code == 2
        return execute_stage(segment, stage, *arguments)

    pods.run_stages(last="select")
    monkeypatch.setattr(stage_executor, "execute_stage", execute_with_fault)
    assert pods.run_stages("normals", "normals") == {"normals": 0}
    assert pods.read_outcomes() == [("failed", "depth")] * 3


def test_corrupt_intermediate_is_recorded_under_its_producer(pods):
    pods.run_stages(last="fuse")
    PipelineOutput(pods.out, pods.segments[1]).get_file_path("fuse", "mesh.safetensors").write_bytes(b"")
    PipelineOutput(pods.out, pods.segments[2]).get_file_path("select", "wide.parquet").unlink()
    assert pods.run_stages("fit")["publish"] == 2
    assert pods.read_outcomes() == [LABELLED, ("failed", "fuse"), ("failed", "select")]
    assert set(pods.run_stages().values()) == {0}
    assert pods.read_outcomes() == [LABELLED] * 3


def test_sticky_cuda_error_defers_rest_of_batch_to_new_pod(pods, monkeypatch):
    sticky_errors = []

    def execute_with_fault(segment, stage, _, scratch_directory, execute_stage=stage_executor.execute_stage):
        if sticky_errors or segment.id == pods.segments[0]:
            sticky_errors.append(True)
            raise RuntimeError("CUDA error: an illegal memory access was encountered")
        return execute_stage(segment, stage, "cpu", scratch_directory)

    pods.run_stages(last="select")
    monkeypatch.setattr(stage_executor, "execute_stage", execute_with_fault)
    monkeypatch.setattr("splatlabel.execution.batch_runner.choose_device", str)
    monkeypatch.setattr("torch.cuda.synchronize", lambda: sticky_errors and execute_with_fault(None, None, None, None))
    assert pods.cli(*pods.build_command("depth", "cuda")).exit_code == 75
    sticky_errors.clear()
    assert pods.cli(*pods.build_command("depth", "cuda")).exit_code == 1
    assert pods.read_outcomes() == [("failed", "depth"), ("unfinished", "normals"), ("unfinished", "normals")]


def test_new_segment_defaults_to_quality_and_finished_segment_is_not_rerun(pods, output, corpus, cli):
    assert cli("stage", "select", pods.corpus, "--out", pods.out, "--batch", pods.segments[0]).exit_code == 0
    assert PipelineOutput(pods.out, pods.segments[0]).read_record("request")["preset"] == "quality"
    shutil.rmtree(output.root / "work")
    results = [cli("stage", name, corpus, "--out", output.root, "--batch", output.segment) for name in STAGES]
    assert {(result.exit_code, len(result.executed_stages)) for result in results} == {(0, 0)}
