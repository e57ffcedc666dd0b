"""A corrected scan supersedes the earlier versions of its capture."""

import json
import shutil
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pytest
import rerun as rr

import splatlabel
from splatlabel.catalog.server import ServeOptions, serve_store
from splatlabel.common.layers.filters import ScanAttributes, get_split
from splatlabel.common.pipeline.supersessions import get_successors, read_supersessions, update_supersession
from splatlabel.common.storage.store import Store
from splatlabel.discovery.sources import discover_sources
from splatlabel.execution.batch_runner import BatchRunner
from splatlabel.stages.ingest import content
from tests.support import exports
from tests.support.catalog_fixtures import publish_stub_segment, query_segment_rows
from tests.support.runs import MINIMAL_OPTIONS, run_pipeline
from tests.support.source_edits import flip_middle_bit, install_mock_cluster, rescale_depth, shift_poses

OPTIONS = [*MINIMAL_OPTIONS, "--set=fuse.voxel_m=0.15", "--set=ingest.check_geometry=false"]


@dataclass(frozen=True)
class Workspace:
    export: Path
    out: Path

    @property
    def segment(self):
        (source,) = discover_sources(str(self.export), [])
        return source.segment

    @property
    def successors(self):
        return get_successors(read_supersessions(Store(str(self.out))))

    def list_dataset_segments(self, **options):
        return list(splatlabel.LabelDataset(self.out, allow_flags=["all"], min_trusted_share=0, **options).segments)


@pytest.fixture(scope="module")
def tiny_scene():
    return exports.create_scene(frame_count=4, period_s=0.5, size=128)


@pytest.fixture
def workspace(tiny_scene, tmp_path):
    return Workspace(exports.write_plain(tmp_path / "scans/kitchen", tiny_scene, depth="npy"), tmp_path / "out")


@pytest.fixture
def ingest(workspace, cli):
    """A function that ingests the export, and returns its segment id."""

    def run_ingest():
        result = cli("stage", "ingest", workspace.export, "--out", workspace.out, *OPTIONS)
        assert result.exit_code == 0, result.err
        return workspace.segment

    return run_ingest


def replace_first_frame(directory):
    with (directory / "images/000000.jpg").open("ab") as file:
        file.write(b"\0")


def trim_frames(directory):
    header, *rows = (directory / "poses.csv").read_text().splitlines(keepends=True)
    (directory / "poses.csv").write_text("".join([header, *rows[2:]]))
    for path in list(directory.glob("*/00000[01].*")):
        path.unlink()


def rescale_depth_and_shift_poses(directory):
    rescale_depth(directory)
    shift_poses(directory)


@pytest.mark.parametrize("edit", [shift_poses, replace_first_frame, trim_frames, rescale_depth_and_shift_poses])
def test_edit_supersedes_the_earlier_segment(workspace, ingest, edit):
    original = ingest()
    edit(workspace.export)
    corrected = ingest()
    assert workspace.successors == {original: corrected}


def test_captures_that_share_a_path_trajectory_and_confidence_both_stay_current(tiny_scene, workspace, ingest):
    first = ingest()
    other_scene = replace(
        tiny_scene,
        rgbs=[255 - rgb for rgb in tiny_scene.rgbs],
        lidars=[replace(lidar, depth_m=lidar.depth_m + np.float32(0.1)) for lidar in tiny_scene.lidars],
    )
    exports.write_plain(workspace.export, other_scene, depth="npy")
    assert ingest() != first
    assert workspace.successors == {}


def test_sketch_matches_a_short_excerpt_but_not_shared_blank_images():
    checksums = np.random.default_rng(0).integers(2**32, size=10_000).tolist()
    long_sketch = {"depth": content.compute_sketch(checksums[:5000])}
    assert content.is_same_capture(long_sketch, {"depth": content.compute_sketch(checksums[:300])})
    assert not content.is_same_capture(long_sketch, {"depth": content.compute_sketch(checksums[4500:])})
    blank_sketch = {"depth": content.compute_sketch([1] * 10)}
    assert not content.is_same_capture(blank_sketch, blank_sketch)


def test_chain_of_edits_has_one_current_version_and_can_be_reverted(workspace, ingest):
    original_poses = (workspace.export / "poses.csv").read_bytes()
    first = ingest()
    shift_poses(workspace.export)
    second = ingest()
    shift_poses(workspace.export)
    third = ingest()
    assert workspace.successors == {first: third, second: third}
    (workspace.export / "poses.csv").write_bytes(original_poses)
    ingest()
    assert workspace.successors == {second: first, third: first}


def test_backup_of_the_earlier_version_stays_superseded(workspace, ingest, cli):
    original = ingest()
    shutil.copytree(workspace.export, workspace.export.parent / "backup/kitchen")
    shift_poses(workspace.export)
    for _ in range(2):
        result = cli("stage", "ingest", workspace.export.parent, "--out", workspace.out, *OPTIONS)
        assert workspace.successors == {original: workspace.segment}
    assert f"{original}: superseded by {workspace.segment}" in result.out


def test_earlier_id_is_never_ingested_from_the_edited_export(workspace, ingest, cli):
    original = ingest()
    layers = {path: path.read_bytes() for path in workspace.out.glob("layers/*/*")}
    shift_poses(workspace.export)
    arguments = ["--out", workspace.out, "--segment", original, "--force"]
    cli("stage", "ingest", *arguments).assert_input_error("is now segment", workspace.segment)
    corrected = ingest()
    assert f"superseded by {corrected}" in cli("stage", "ingest", *arguments).out
    cli("run", workspace.export, *arguments).assert_input_error(f"superseded by {corrected}")
    pod_result = cli("stage", "ingest", workspace.export, "--out", workspace.out, "--batch", original)
    assert (pod_result.exit_code, pod_result.executed_stages) == (0, [])
    assert {path: path.read_bytes() for path in layers} == layers


def test_slow_pod_does_not_supersede_a_newer_version(workspace, ingest, cli, monkeypatch):
    stale_segment = workspace.segment
    plan_stages = BatchRunner.plan_stages

    def plan_after_concurrent_edit(runner, segment, stages):
        if segment.id == stale_segment:
            shift_poses(workspace.export)
            ingest()
        return plan_stages(runner, segment, stages)

    monkeypatch.setattr(BatchRunner, "plan_stages", plan_after_concurrent_edit)
    assert cli("stage", "ingest", workspace.export, "--out", workspace.out, "--batch", stale_segment).exit_code == 75
    assert workspace.segment not in workspace.successors
    corrected = ingest()
    assert workspace.successors == {stale_segment: corrected}


def test_log_file_in_the_export_does_not_prevent_supersession(workspace, ingest, monkeypatch):
    original = ingest()
    shift_poses(workspace.export)
    plan_stages = BatchRunner.plan_stages

    def plan_after_logging(runner, segment, stages):
        (workspace.export / "nohup.out").write_text("planning")
        return plan_stages(runner, segment, stages)

    monkeypatch.setattr(BatchRunner, "plan_stages", plan_after_logging)
    corrected = ingest()
    assert workspace.successors == {original: corrected}


def test_readers_deliver_only_the_corrected_scan(workspace, ingest, cli, tmp_path, monkeypatch):
    submitted_segments = install_mock_cluster(monkeypatch)
    original_poses = (workspace.export / "poses.csv").read_bytes()
    original = run_pipeline(workspace.export, workspace.out, OPTIONS).segment
    shift_poses(workspace.export)
    corrected = ingest()
    with pytest.raises(splatlabel.InputError, match=f"{original} is superseded by {corrected}"):
        workspace.list_dataset_segments()
    assert cli("run", workspace.export, "--out", workspace.out).exit_code == 0

    assert workspace.list_dataset_segments() == [corrected]
    assert workspace.list_dataset_segments(segments=[original]) == [original]
    assert splatlabel.open_scan(workspace.out).segment == corrected
    assert splatlabel.open_scan(workspace.out, original).frames()
    for val_share in np.linspace(0.05, 0.95, 10):
        split = get_split(original, ScanAttributes(flags=[], scores={}), val_share)
        assert workspace.list_dataset_segments(split=split, val_share=val_share) == [corrected]
    assert cli("export", workspace.out, "--out", tmp_path / "files", "--only=splat", "--allow-flag=all").exit_code == 0
    assert [path.name for path in (tmp_path / "files").iterdir()] == [corrected]
    export_arguments = ["export", workspace.out, "--out", tmp_path / "files", "--only=splat", "--allow-flag=all"]
    assert "earlier export" not in cli(*export_arguments, "--segment", original).err
    assert f"files/{original} remains from an earlier export" in cli(*export_arguments).err
    assert cli("report", workspace.out, "--list", tmp_path / "list.txt", "--allow-flag=all").exit_code == 0
    assert (tmp_path / "list.txt").read_text().split()[-2:] == ["segment", corrected]
    assert f"superseded by {corrected}" in (workspace.out / "report/index.html").read_text()
    assert f"{corrected}.html" in (workspace.out / f"report/scans/{original}.html").read_text()
    assert f"{original}: superseded by {corrected}" in cli("status", workspace.out).out
    counts = json.loads(cli("status", workspace.out, "--json").out)["segments"]
    assert (counts["total"], counts["labelled"], counts["superseded"]) == (2, 1, 1)

    assert cli("submit", "--out", workspace.out, "--segment", original, "--set=fit.seed=1").exit_code == 0
    assert (cli("submit", workspace.export, "--out", workspace.out).exit_code, submitted_segments) == (0, [])
    (workspace.export / "poses.csv").write_bytes(original_poses)
    assert (cli("submit", workspace.export, "--out", workspace.out).exit_code, submitted_segments) == (0, [original])
    assert cli("run", workspace.export, "--out", workspace.out).executed_stages == []
    assert workspace.list_dataset_segments() == [original]


def test_labels_of_an_edited_source_are_withheld_until_relabelled(workspace, ingest, cli, monkeypatch):
    submitted_segments = install_mock_cluster(monkeypatch)
    segment = run_pipeline(workspace.export, workspace.out, OPTIONS).segment
    depth_path = workspace.export / "depth/000002.npy"
    depth_path.touch()
    assert (cli("submit", workspace.export, "--out", workspace.out).exit_code, submitted_segments) == (0, [])
    flip_middle_bit(depth_path)
    assert (cli("submit", workspace.export, "--out", workspace.out).exit_code, submitted_segments) == (0, [segment])
    ingest()
    with pytest.raises(splatlabel.InputError, match="source changed"):
        workspace.list_dataset_segments()
    assert json.loads(cli("status", workspace.out, "--json").out)["outdated"] == [segment]
    flip_middle_bit(depth_path)
    ingest()
    assert workspace.list_dataset_segments() == [segment]
    flip_middle_bit(depth_path)
    assert cli("run", workspace.export, "--out", workspace.out).executed_stages[-1] == "publish"
    assert workspace.list_dataset_segments() == [segment]


def test_server_omits_a_superseded_segment_unless_it_is_named(tmp_path):
    for segment in ("old", "new"):
        publish_stub_segment(tmp_path, segment)
    with serve_store(str(tmp_path), ServeOptions(port=0)) as server:
        update_supersession(Store(str(tmp_path)), "old", successor="new")
        server.poll_store()
        assert set(query_segment_rows(server.url)) == {"new"}
    with serve_store(str(tmp_path), ServeOptions(port=0, segments=["old"])) as server:
        assert set(query_segment_rows(server.url)) == {"old"}


def test_plain_catalog_drops_the_predecessor_of_a_registered_segment(cli, tmp_path):
    with rr.server.Server(temporary=True) as server:
        publish_stub_segment(tmp_path, "old")
        assert cli("serve", tmp_path, "--catalog", server.url()).exit_code == 0
        publish_stub_segment(tmp_path, "new")
        update_supersession(Store(str(tmp_path)), "old", successor="new")
        assert cli("serve", tmp_path, "--catalog", server.url()).exit_code == 0
        assert set(query_segment_rows(server.url())) == {"new"}
