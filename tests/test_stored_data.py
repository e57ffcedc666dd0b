"""A store of format version 1, as commit f7682cd wrote it, with one labelled export and one skipped corpus scan."""

import json

import numpy as np
import pytest

import splatlabel
from splatlabel.catalog.layer_files import read_published_segment
from splatlabel.common.storage.store import Store
from splatlabel.config.stages import STAGES, get_ancestors
from tests.support.runs import PipelineOutput
from tests.support.stored_data import ARCHIVE_VERSIONS, SEGMENT


def test_dataset_returns_the_stored_labels(store_directory, tmp_path):
    samples = splatlabel.LabelDataset(store_directory, allow_flags=["all"])
    expected = json.loads((tmp_path / "expected.json").read_text())
    assert len(samples) == len(expected) == 3
    for sample, checksums in zip(samples, expected, strict=True):
        assert {key: float(sample[key].double().sum()) for key in checksums} == pytest.approx(checksums, rel=1e-6)


def test_every_layer_opens_and_has_the_published_fingerprint(store_directory):
    output = PipelineOutput(store_directory, SEGMENT)
    assert len(output.layer_paths) == 13
    assert {output.open_layer(name).recording_id for name in output.layer_paths} == {SEGMENT}
    assert output.fingerprints == {output.read_record("publish")["fingerprint"]}


def test_stored_splat_renders_the_stored_depth(store_directory):
    scan = splatlabel.open_scan(store_directory, SEGMENT)
    frame = scan.read(scan.frames()[0])
    is_labelled = frame.depth_m > 0
    assert is_labelled.mean() > 0.5
    view = scan.render(frame.camera)
    assert abs(view.depth_m - frame.depth_m)[is_labelled].max() < 0.002
    assert np.corrcoef(view.rgb[is_labelled].ravel(), frame.rgb[is_labelled].ravel())[0, 1] > 0.8


@pytest.mark.parametrize("version_increment", [0, 1])
def test_commands_use_the_labels_without_a_rerun(store_directory, cli, tmp_path, set_stage_versions, version_increment):
    set_stage_versions({name: version + version_increment for name, version in ARCHIVE_VERSIONS.items()})
    assert cli("clean", store_directory, "--all").exit_code == 0
    assert not any(path.is_file() for path in store_directory.glob("work/**/*"))
    counts = json.loads(cli("status", store_directory, "--json").out)["segments"]
    assert (counts["labelled"], counts["skipped"], counts["total"]) == (1, 1, 2)
    assert cli("report", store_directory, "--allow-flag=all", "--list", tmp_path / "list").exit_code == 0
    assert (tmp_path / "list").read_text().split() == ["segment", SEGMENT]
    assert SEGMENT in (store_directory / "report/index.html").read_text()
    assert cli("export", store_directory, "--out", tmp_path / "files", "--allow-flag=all").exit_code == 0
    assert len(json.loads((tmp_path / "files" / SEGMENT / "wide/cameras.json").read_text())) == 3
    assert cli("verify", store_directory).exit_code == 0
    assert cli("copy", store_directory, "--out", tmp_path / "copy", "--allow-flag=all").exit_code == 0
    assert len(splatlabel.LabelDataset(tmp_path / "copy", allow_flags="all")) == 3
    published = read_published_segment(Store(str(store_directory)), SEGMENT)  # as `serve` and `view` do
    assert published.get_derived_layers(published.layers).fetch_files(tmp_path).keys() == published.layers.keys()


def test_missing_motion_mask_is_reported_and_never_taken_as_empty(store_directory, cli, tmp_path):
    dataset = splatlabel.LabelDataset(store_directory, allow_flags="all")
    assert not dataset.has_motion_mask
    assert "motion_mask" not in dataset[0]
    with pytest.raises(splatlabel.InputError, match=f"{SEGMENT} is without a motion mask"):
        splatlabel.LabelDataset(store_directory, allow_flags="all", exclude_moving=True)
    scan = splatlabel.open_scan(store_directory, SEGMENT)
    with pytest.raises(splatlabel.InputError, match="has no motion mask"):
        scan.read(scan.frames()[0]).exclude_moving()
    command = ("export", store_directory, "--out", tmp_path / "files", "--only=frames", "--allow-flag=all")
    cli(*command, "--exclude-moving").assert_input_error("without a motion mask")
    assert "without a motion mask" in cli(*command).err
    assert not (tmp_path / "files" / SEGMENT / "wide/motion_mask").exists()
    assert cli("report", store_directory).exit_code == 0
    assert "has no motion mask" in (store_directory / f"report/scans/{SEGMENT}.html").read_text()


def test_publish_reads_the_stored_tables(store_directory, cli, set_stage_versions):
    set_stage_versions({name: version for name, version in ARCHIVE_VERSIONS.items() if name != "publish"})
    expected_depth_m = splatlabel.LabelDataset(store_directory, allow_flags="all")[0]["depth_m"]
    result = cli("stage", "publish", "--segment", SEGMENT, "--out", store_directory)
    assert (result.exit_code, result.executed_stages) == (0, ["publish"]), result.err
    assert "motion_mask" not in PipelineOutput(store_directory, SEGMENT).layer_paths
    dataset = splatlabel.LabelDataset(store_directory, allow_flags="all")
    assert not dataset.has_motion_mask
    assert dataset[0]["depth_m"].equal(expected_depth_m)


def test_unchanged_sources_are_up_to_date_for_the_same_versions(store_directory, cli, tmp_path, set_stage_versions):
    set_stage_versions(ARCHIVE_VERSIONS)
    result = cli("run", tmp_path / "kitchen", tmp_path / "corpus", "--out", store_directory)
    assert (result.exit_code, result.executed_stages) == (0, []), result.err


def test_only_changed_stages_rerun_from_the_stored_intermediates(store_directory, cli, tmp_path):
    changed = {"fit", *(name for name, stage in STAGES.items() if stage.version != ARCHIVE_VERSIONS.get(name))}
    expected_stages = [name for name, stage in STAGES.items() if changed & {name, *get_ancestors(stage)}]
    result = cli("run", tmp_path / "kitchen", "--out", store_directory, "--set=fit.seed=1")
    assert (result.exit_code, result.executed_stages) == (0, expected_stages), result.err
    assert splatlabel.open_scan(store_directory, SEGMENT).has_motion_mask
