"""Recovery from SIGKILL and SIGTERM."""

import signal

import pytest

from splatlabel.config.stages import STAGES
from tests.support.fault_injection import SignalAfterDelay, SignalAtFileOperation, Worker, run_to_completion


@pytest.mark.parametrize("stage", STAGES)
def test_sigkill_loses_no_data_and_rerun_matches_reference(scenario, stage, rng, tmp_path):
    operation_count = scenario.operation_counts[stage]
    faults = [
        SignalAtFileOperation(
            tmp_path / "out", rng.randint(1 + operation_count * quarter // 4, operation_count * (quarter + 1) // 4)
        )
        for quarter in range(4)
    ]
    faults.append(
        SignalAfterDelay(rng.uniform(0.1, 0.9) * scenario.get_expected_output(stage).read_record(stage)["seconds"])
    )
    for fault in faults:
        output = scenario.restore_store(stage, tmp_path)
        worker = Worker(tmp_path, *scenario.build_command(output.root, stage), fault=fault)
        assert worker.wait() == -signal.SIGKILL or isinstance(fault, SignalAfterDelay), worker.log
        scenario.assert_no_data_loss(output.root)
        run_to_completion(scenario.build_command(output.root, stage))
        scenario.assert_stage_matches_reference(output, stage)


@pytest.mark.parametrize("stage", STAGES)
def test_sigterm_exits_cleanly_and_run_resumes(scenario, stage, rng, tmp_path):
    output = scenario.restore_store(stage, tmp_path)
    fault = SignalAtFileOperation(
        output.root,
        rng.randint(scenario.operation_counts[stage] // 3, scenario.operation_counts[stage] * 2 // 3),
        signal.SIGTERM,
    )
    worker = Worker(tmp_path, *scenario.build_command(output.root, stage), fault=fault)
    assert worker.wait() == 143, worker.log
    assert "Traceback" not in worker.log
    assert not list(worker.scratch_directory.iterdir())
    assert not output.read_record("outcome")["running"]
    scenario.assert_no_data_loss(output.root)
    run_to_completion(scenario.build_command(output.root))
    scenario.assert_labels_match_reference(output.root)


def test_interrupted_publish_invalidates_previous_layers(output, tmp_path, cli):
    """The setting changes no layer's size, so only the attempt record reveals the interruption."""
    command = ["stage", "publish", "--out", output.root, "--segment", output.segment]
    fault = SignalAtFileOperation(output.root, 1, path_filter="/out/layers/splat_depth/.")  # its partial file
    assert Worker(tmp_path, *command, "--set=publish.dataset=splatlabeL", fault=fault).wait() == -signal.SIGKILL
    assert len(output.fingerprints) == 2
    assert cli(*command, "--set=publish.dataset=splatlabel").executed_stages == ["publish"]
    assert output.fingerprints == {output.read_record("publish")["fingerprint"]}
