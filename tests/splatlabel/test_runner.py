"""Reruns, presets, outcomes and exit codes, through the command line."""

import shutil
from dataclasses import replace

import pytest
from pydantic import create_model

from splatlabel.common.errors import TransientError
from splatlabel.common.models.checkpoints import compute_checkpoint_id
from splatlabel.common.pipeline.records import Outcome
from splatlabel.common.storage.store import Store
from splatlabel.config import serialization
from splatlabel.config.stages import STAGES
from splatlabel.simulate import Simulation
from splatlabel.simulate.scan import simulate_scan
from splatlabel.state.outcome import is_finished
from tests.support.runs import QUICK_OPTIONS, TINY_OPTIONS, PipelineOutput
from tests.support.stored_data import ARCHIVE_VERSIONS

STAGES_FROM_FIT = ["fit", "render", "evaluate", "publish"]


def stat_files(root):
    return {path: (path.stat().st_mtime_ns, path.stat().st_size) for path in root.rglob("*") if path.is_file()}


@pytest.fixture
def rerun(corpus, output, cli):
    return lambda *options, source=corpus: cli("run", source, "--out", output.root, *TINY_OPTIONS, *options)


@pytest.fixture
def run_stage(output, cli):
    return lambda name, *options: cli("stage", name, "--segment", output.segment, "--out", output.root, *options)


def test_unchanged_rerun_executes_nothing_and_keeps_preset(corpus, output, rerun):
    initial_state = stat_files(output.root), stat_files(corpus)
    result = rerun("--device=cpu")
    assert (result.exit_code, result.executed_stages) == (0, [])
    assert result.err.splitlines()[0] == f"{output.segment}: preset offline, device cpu"
    assert result.out.startswith(f"{output.segment}: labelled; median depth error ")
    assert (stat_files(output.root), stat_files(corpus)) == initial_state


def test_changed_setting_reruns_only_dependent_stages(output, rerun):
    assert rerun("--set=fit.steps=11").executed_stages == STAGES_FROM_FIT
    assert rerun("--set=fit.steps=11", "--set=evaluate.max_frames=1").executed_stages == ["evaluate", "publish"]
    assert len(list(output.root.glob("work/*/fit/*"))) == 1


def test_changed_source_is_rerun_but_moved_source_is_not(corpus, tmp_path, output, rerun):
    moved = shutil.copytree(corpus, tmp_path / "moved")
    assert rerun(source=moved).executed_stages == []
    (moved / "video_ultrawide" / f"{output.segment}.rrd").unlink()
    assert len(rerun(source=moved).executed_stages) == 9
    assert "ultrawide_depth" not in output.layer_paths


def test_labels_stay_up_to_date_without_intermediates(output, rerun):
    shutil.rmtree(output.root / "work")
    assert rerun().executed_stages == []
    output.layer_paths["splat_depth"].unlink()
    assert rerun().executed_stages[-1] == "publish"
    assert "splat_depth" in output.layer_paths


def test_corrupt_intermediate_is_rebuilt(output, rerun):
    path = output.get_file_path("fuse", "mesh.safetensors")
    path.write_bytes(path.read_bytes()[:-4] + b"oops")
    result = rerun("--set=fit.steps=11")
    assert (result.exit_code, result.executed_stages) == (0, ["fuse", *STAGES_FROM_FIT])


def test_single_stage_inherits_stored_settings(output, run_stage):
    assert run_stage("fit").executed_stages == []
    assert run_stage("fit", "--force").executed_stages == ["fit"]
    assert output.read_record("outcome")["status"] == "labelled"  # the output is byte-identical
    assert run_stage("fit", "--set=fit.seed=1").executed_stages == ["fit"]
    assert output.read_record("fit")["settings"]["steps"] == 10
    assert output.read_record("outcome")["status"] == "unfinished"
    run_stage("publish").assert_input_error("`render` is out of date", "splatlabel stage render")
    assert [run_stage(name).executed_stages for name in STAGES_FROM_FIT[1:]] == [[name] for name in STAGES_FROM_FIT[1:]]
    assert output.read_record("outcome")["status"] == "labelled"


def test_rerun_inherits_settings_unless_preset_is_named(corpus, output, cli):
    result = cli("run", corpus, "--out", output.root)
    assert (result.exit_code, result.executed_stages) == (0, [])
    assert "of the 200 required" in cli("run", corpus, "--out", output.root, "--preset=offline").out
    assert "splat_depth" in output.layer_paths


def test_stage_rejects_stale_ancestor_without_writing(output, run_stage):
    initial_state = stat_files(output.root)
    run_stage("publish", "--preset=fast").assert_input_error("`select` is out of date")
    run_stage("render", "--set=depth.network_size=56").assert_input_error("`depth` is out of date")
    assert stat_files(output.root) == initial_state


def test_stage_rejects_missing_intermediates_and_labels_stay_current(output, run_stage, rerun):
    shutil.rmtree(output.root / "work")
    run_stage("evaluate", "--force").assert_input_error("`select` has been removed")
    assert rerun().executed_stages == []


def test_checkpoint_id_keeps_hub_commit_and_hashes_local_files(tmp_path):
    assert compute_checkpoint_id("nobody/nothing", "main", ("model.pt",), "nobody/nothing@abc") == "nobody/nothing@abc"
    (tmp_path / "model.pt").write_bytes(b"abc")
    assert compute_checkpoint_id(str(tmp_path), "main", ("model.pt",), "old").startswith("sha256:")


def test_failure_preserves_previous_result(monkeypatch, output, rerun):
    def upload_with_fault(store, local_path, key, upload=Store.upload):
        if key.endswith("splat.ply"):
            raise TransientError("the store is down")
        upload(store, local_path, key)

    initial_state = stat_files(output.root / "layers"), output.read_record("fit")
    with monkeypatch.context() as patch:
        patch.setattr(Store, "upload", upload_with_fault)
        assert rerun("--set=fit.steps=11").exit_code == 75
    assert (stat_files(output.root / "layers"), output.read_record("fit")) == initial_state
    assert output.read_record("outcome")["status"] == "failed"
    assert (rerun().executed_stages, output.read_record("outcome")["status"]) == ([], "labelled")


def test_missing_checkpoint_suggests_offline_preset_without_writing(output, rerun):
    rerun("--preset=quality", "--set=depth.model=nobody/nothing").assert_input_error(
        "nobody/nothing", "--preset offline"
    )
    assert (output.read_record("request")["preset"], output.read_record("outcome")["status"]) == ("offline", "labelled")
    assert rerun().executed_stages == []


def test_short_scan_is_recorded_as_skipped(corpus, tmp_path, cli, tiny_output):
    output = PipelineOutput(tmp_path, tiny_output.segment)
    options = ["--out", tmp_path, "--preset=offline"]
    result = cli("run", corpus, *options)
    assert (result.exit_code, result.executed_stages) == (1, ["ingest", "select"])
    assert result.out.startswith(f"{output.segment}: skipped at `select`: ")
    assert "of the 200 required; --min-frames" in result.out
    assert (output.read_record("outcome")["status"], output.read_record("outcome")["stage"]) == ("skipped", "select")
    assert [cli("stage", name, corpus, *options).exit_code for name in ("select", "fit", "publish")] == [0, 0, 0]
    assert not output.layer_paths


def test_failed_segment_does_not_stop_others(corpus, tmp_path, cli, tiny_output):
    mixed_corpus = shutil.copytree(corpus, tmp_path / "mixed")
    corrupt_segment = simulate_scan(str(mixed_corpus), Simulation(seconds=1, fps=10, size=128))
    (mixed_corpus / "depth" / f"{corrupt_segment}.rrd").write_bytes(b"RRF2")
    result = cli("run", mixed_corpus, "--out", tmp_path / "out", "--preset=offline", *TINY_OPTIONS)
    result.assert_input_error(f"depth/{corrupt_segment}.rrd")
    failed_verdict, labelled_verdict, counts, next_line = result.out.splitlines()
    assert failed_verdict.startswith(f"{corrupt_segment}: failed at `select`: ")
    assert labelled_verdict.startswith(f"{tiny_output.segment}: labelled; ")
    assert counts == "1 failed, 1 labelled"
    assert next_line.endswith(f" status {tmp_path / 'out'}")
    assert PipelineOutput(tmp_path / "out", corrupt_segment).read_record("outcome")["status"] == "failed"
    assert PipelineOutput(tmp_path / "out", tiny_output.segment).read_record("outcome")["status"] == "labelled"


@pytest.mark.parametrize("layer", ["base", "calibration", "video_wide", "depth"])
@pytest.mark.parametrize("damage", ["missing", "truncated", "empty"])
def test_corrupt_source_layer_is_named_and_labels_are_preserved(corpus, tmp_path, output, rerun, layer, damage):
    path = shutil.copytree(corpus, tmp_path / "damaged") / layer / f"{output.segment}.rrd"
    if damage == "missing":
        path.unlink()
    else:
        path.write_bytes(path.read_bytes()[: path.stat().st_size // 2 * (damage == "truncated")])
    initial_state = stat_files(output.root / "layers")
    rerun(source=tmp_path / "damaged").assert_input_error(str(path), "missing" if damage == "missing" else "truncated")
    assert stat_files(output.root / "layers") == initial_state


def test_rejects_layer_of_another_scan(corpus, tmp_path, cli):
    for path in shutil.copytree(corpus, tmp_path / "renamed").glob("*/*.rrd"):
        path.rename(path.with_stem("123"))
    cli("run", tmp_path / "renamed/base/123.rrd", "--out", tmp_path / "out", "--preset=offline").assert_input_error(
        "not '123'"
    )


NEUTRAL_OVERRIDES = {name: {"batch_size": 3, "compile": True} for name in ("depth", "normals")}
NEUTRAL_OPTIONS = [f"--set={assignment}" for assignment in serialization.format_assignments(NEUTRAL_OVERRIDES)]


def read_outcome(output):
    return Outcome(**output.read_record("outcome"))


@pytest.fixture
def patch_depth_stage(monkeypatch):
    """A function that simulates a release with another `depth` version, or with new fields or defaults."""

    def patch_stage(version=STAGES["depth"].version, **fields):
        settings = create_model("PatchedSettings", __base__=STAGES["depth"].settings, **fields)
        monkeypatch.setitem(STAGES, "depth", replace(STAGES["depth"], version=version, settings=settings))
        serialization._compute_cached_recipe_hash.cache_clear()

    yield patch_stage
    serialization._compute_cached_recipe_hash.cache_clear()


def test_result_neutral_settings_invalidate_nothing(output, rerun, run_stage):
    assert is_finished(read_outcome(output), None, NEUTRAL_OVERRIDES)
    assert not is_finished(read_outcome(output), None, {"depth": {"network_size": 56}})
    for result in (run_stage("depth", *NEUTRAL_OPTIONS), run_stage("publish"), rerun(*NEUTRAL_OPTIONS)):
        assert (result.exit_code, result.executed_stages) == (0, [])
    assert is_finished(read_outcome(output), None, {"depth": {"batch_size": 8}})
    assert run_stage("depth", "--force").executed_stages == ["depth"]
    assert rerun().executed_stages == []


def test_result_made_with_other_batch_size_stays_up_to_date(output, rerun):
    assert rerun("--set=depth.batch_size=3", "--set=depth.network_size=980").executed_stages[0] == "depth"
    manifests = {name: output.read_record(name) for name in STAGES}
    assert manifests["depth"]["settings"]["batch_size"] == 3
    outcome = read_outcome(output)
    overrides = outcome.request.overrides | {"depth": {"network_size": 980}}
    assert is_finished(outcome, "offline", overrides)
    result = rerun("--preset=offline", "--set=depth.network_size=980")
    assert (result.exit_code, result.executed_stages) == (0, [])
    assert {name: output.read_record(name) for name in STAGES} == manifests


def test_recipe_hash_matches_format_version_1(set_stage_versions):
    """The expected hashes are those that commit f7682cd stored."""
    set_stage_versions(ARCHIVE_VERSIONS)
    default_hash = serialization.compute_recipe_hash("offline", {}, {})
    assert default_hash == "d7b61f273081849bf91b6731758cba40baf23fa8f26069ed779144f6bf842fc9"
    batch_size_hash = serialization.compute_recipe_hash("offline", {}, {"depth": {"batch_size": 3}})
    assert batch_size_hash == "883cd71a12d4721f07eabc325a61034fc84447cd4e0d66e9887116c5dab1a0ef"


@pytest.mark.parametrize("fields", [{"compile": (bool, True), "batch_size": (int, 2)}, {"added": (int, 1)}])
def test_new_setting_or_neutral_default_rewrites_nothing(output, rerun, run_stage, patch_depth_stage, fields):
    initial_state = stat_files(output.root)
    patch_depth_stage(**fields)
    assert is_finished(read_outcome(output), None, {})
    for result in (rerun(), run_stage("depth"), run_stage("publish")):
        assert (result.exit_code, result.executed_stages) == (0, [])
    assert stat_files(output.root) == initial_state


@pytest.mark.parametrize(
    ("changes", "overrides"),
    [({"added": (int, 1)}, {"depth": {"added": 2}}), ({"network_size": (int, 980)}, {}), ({"version": 999}, {})],
)
def test_new_value_default_or_version_invalidates_result(output, run_stage, patch_depth_stage, changes, overrides):
    patch_depth_stage(**changes)
    assert not is_finished(read_outcome(output), None, overrides)
    options = [f"--set={assignment}" for assignment in serialization.format_assignments(overrides)]
    run_stage("fuse", *options).assert_input_error("`depth` is out of date")


def test_short_export_is_skipped_before_it_is_transcoded(scannerapp_export, cli, tmp_path):
    command = ["run", scannerapp_export, "--out", tmp_path, *QUICK_OPTIONS]
    result = cli(*command, "--min-frames=15")
    assert "skipped at `ingest`: it is too short: 14 usable wide frames of the 15 required" in result.out
    assert not (tmp_path / "layers").exists()
    assert cli(*command, "--min-frames=15").executed_stages == []
    assert cli(*command, "--min-frames=14", "--set=select.min_texture=999").executed_stages == ["ingest", "select"]
