"""Fault scenarios: a labelled store, a setting that reruns every stage, and the results of a fault-free run."""

import random
import shutil
from dataclasses import dataclass
from pathlib import Path

import pytest

from splatlabel import open_scan
from splatlabel.config.stages import STAGES
from splatlabel.simulate import Simulation
from splatlabel.simulate.scan import simulate_scan
from tests.support import exports
from tests.support.fault_injection import SignalAtFileOperation, Worker
from tests.support.layer_comparison import hash_files, hash_layer_contents
from tests.support.runs import MINIMAL_OPTIONS, PipelineOutput, run_pipeline

# The tests rerun each stage dozens of times, so the scans are small. They still yield every layer.
_OPTIONS = [*MINIMAL_OPTIONS, "--set=select.hold_out_every_s=1.5"]


@dataclass(frozen=True)
class RelabellingScenario:
    source: Path
    segment: str
    changed_options: list
    snapshots: dict
    """A copy of the store before each stage, and under `end` after the last."""
    operation_counts: dict
    """The number of file operations of each stage."""
    source_hashes: dict

    def restore_store(self, stage, directory):
        shutil.rmtree(directory / "out", ignore_errors=True)
        return PipelineOutput(shutil.copytree(self.snapshots[stage], directory / "out"), self.segment)

    def build_command(self, out, stage=None):
        return [
            *(["stage", stage] if stage else ["run"]),
            self.source,
            "--out",
            out,
            "--device=cpu",
            *self.changed_options,
        ]

    def get_expected_output(self, stage):
        return PipelineOutput(self.snapshots[[*STAGES, "end"][list(STAGES).index(stage) + 1]], self.segment)

    def assert_no_data_loss(self, root):
        """Assert that every layer is complete in its old or its new version, and that the source is unchanged."""
        old_hashes = hash_layer_contents(self.snapshots["ingest"])
        new_hashes = hash_layer_contents(self.snapshots["end"])
        actual_hashes = hash_layer_contents(root)
        assert actual_hashes.keys() == old_hashes.keys()
        assert all(content in (old_hashes[name], new_hashes[name]) for name, content in actual_hashes.items())
        assert hash_files(self.source) == self.source_hashes

    def assert_stage_matches_reference(self, output, stage):
        """Assert exact equality with the fault-free run: the CPU path is deterministic on one machine."""
        expected = self.get_expected_output(stage)
        assert hash_layer_contents(output.root) == hash_layer_contents(expected.root)
        assert not list(output.root.glob("segments/*/*.attempt.json"))
        scan = open_scan(output.root)
        assert scan.read(scan.frames()[-1]).mask.any()
        for name, file in expected.read_record(stage)["files"].items():
            if not file["key"].endswith((".rrd", "/index.parquet")):  # their bytes depend on random chunk ids
                assert (
                    output.get_file_path(stage, name).read_bytes() == expected.get_file_path(stage, name).read_bytes()
                ), name

    def assert_labels_match_reference(self, root):
        assert hash_layer_contents(root) == hash_layer_contents(self.snapshots["end"])
        assert PipelineOutput(root, self.segment).read_record("outcome")["status"] == "labelled"
        assert hash_files(self.source) == self.source_hashes


def _record_scenario(source, changed_options, directory):
    labelled_output = run_pipeline(source, directory / "labelled", _OPTIONS)
    scenario = RelabellingScenario(source, labelled_output.segment, changed_options, {}, {}, hash_files(source))
    out = labelled_output.copy(directory / "out").root
    for stage in STAGES:
        scenario.snapshots[stage] = shutil.copytree(out, directory / stage)
        worker = Worker(directory, *scenario.build_command(out, stage), fault=SignalAtFileOperation(out))
        assert worker.wait() == 0, worker.log
        scenario.operation_counts[stage] = int((worker.directory / "operation_count").read_text())
    scenario.snapshots["end"] = out
    assert hash_layer_contents(out) != hash_layer_contents(labelled_output.root)
    return scenario


@pytest.fixture(scope="session")
def corpus_scenario(tmp_path_factory):
    source = tmp_path_factory.mktemp("corpus")
    simulate_scan(str(source), Simulation(seed=3, seconds=2, fps=6, size=192))
    return _record_scenario(source, ["--set=select.label_size=112"], tmp_path_factory.mktemp("relabelling"))


@pytest.fixture(scope="session")
def export_scenario(tmp_path_factory):
    scene = exports.create_scene(frame_count=18, period_s=1 / 6, size=160)
    source = exports.write_scannerapp(tmp_path_factory.mktemp("export") / "All_Data", scene, jpeg_interval=3)
    return _record_scenario(source, ["--set=ingest.crf=20"], tmp_path_factory.mktemp("relabelling"))


@pytest.fixture
def scenario(request, stage):
    """The scenario for `stage`: only an export exercises `ingest`, and only the corpus has an ultrawide camera."""
    return request.getfixturevalue("export_scenario" if stage == "ingest" else "corpus_scenario")


@pytest.fixture
def rng(request):
    return random.Random(request.node.name)
