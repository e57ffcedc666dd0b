"""The corpus in schema v2, in either layout, and in a zip."""

import shutil
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import rerun as rr

from splatlabel.common.image import codecs
from splatlabel.common.rrd.scan_reader import ScanReader
from splatlabel.common.rrd.scan_writer import write_source_layers
from splatlabel.common.scan.frames import load_frames
from splatlabel.common.scan.image_table import ImageTableReader
from splatlabel.common.scan.source import SCORING_LAYERS, Source
from splatlabel.common.storage.store import Store
from splatlabel.discovery import rrd_scans, sources
from tests.support.corpus_v2 import (
    CORPUS_OPTIONS,
    SEGMENT_ID,
    get_corpus_scene,
    get_laser_times_ns,
    get_recording,
    get_rig,
    prepare_layer_path,
    write_laser_layers,
)
from tests.support.runs import PipelineOutput, run_pipeline


@pytest.fixture
def scene(tmp_path_factory):
    return get_corpus_scene(tmp_path_factory.getbasetemp())


@pytest.fixture
def v2_root(scene, tmp_path):
    return shutil.copytree(scene.v2_root, tmp_path / "v2")


def open_scan(root):
    source = Source(kind="corpus", uri=str(root), segment=SEGMENT_ID)
    return ScanReader(SEGMENT_ID, source.fetch_layers(SCORING_LAYERS, root / "unused"))


def list_laser_frames(root, scene):
    from splatlabel.stages.evaluate.candidates import iter_laser_frames

    views = SimpleNamespace(frames=load_frames(scene.v1_output.get_file_path("select", "frames.parquet")))
    return list(iter_laser_frames(open_scan(root), views))


def copy_to_scan_directory(corpus, directory):
    directory.mkdir(parents=True)
    for path in corpus.glob(f"*/{SEGMENT_ID}.rrd"):
        shutil.copyfile(path, directory / f"{path.parent.name}.rrd")
    return directory


def test_v2_matches_v1_geometry_and_laser_score(scene, tmp_path):
    output = run_pipeline(scene.v2_root, tmp_path, CORPUS_OPTIONS)
    scene.assert_v2_labels_match_v1(tmp_path)
    frames = load_frames(output.get_file_path("select", "frames.parquet"))
    time_ns = next(frame.time_ns for frame in frames if frame.stream == "ultrawide" and frame.chosen)
    image_tables = (
        ImageTableReader(run.get_file_path("select", "ultrawide.parquet")) for run in (output, scene.v1_output)
    )
    v2_rgb, v1_rgb = (codecs.decode_rgb(image_table.read(time_ns, "rgb")).astype(int) for image_table in image_tables)
    assert abs(v2_rgb - v1_rgb).mean() < 2


def test_reads_properties_from_either_schema(scene):
    assert [open_scan(root).get_text_property("split") for root in (scene.v1_root, scene.v2_root)] == ["Validation"] * 2
    assert [open_scan(scene.v2_root).get_text_property(name) for name in ("visit_id", "simulation")] == ["421378", None]


@pytest.mark.parametrize("rot90_count", range(4))
def test_registers_laser_in_every_orientation(scene, v2_root, rot90_count):
    write_laser_layers(v2_root, get_laser_times_ns()[:1], rotation_count=rot90_count)
    (laser,) = list_laser_frames(v2_root, scene)
    true_camera = get_rig().get_true_camera(laser.frame.time_ns * 1e-9).scale_to_size(128, 96)
    true_depth_m = get_rig().trace_ground_truth(true_camera).depth_m
    assert np.quantile(abs(laser.build_reference().depth_m - true_depth_m), 0.9) < 0.002


@pytest.mark.parametrize(
    "defect", [{"rotation_count": 1, "pose_rotation_count": 0}, {"tilt_degrees": 40}, "gt_poses", "gt_depth"]
)
def test_does_not_score_unregistrable_laser(scene, v2_root, defect):
    if isinstance(defect, str):
        shutil.rmtree(v2_root / defect)
    else:
        write_laser_layers(v2_root, get_laser_times_ns()[:1], **defect)
    assert list_laser_frames(v2_root, scene) == []


def test_scores_laser_frame_between_video_frames_at_interpolated_pose(scene, tmp_path):
    between_frames_ns = [650_000_000, 1_250_000_000]
    after_video_ns = 1_940_000_000
    lidar = [
        *get_recording().lidar,
        *((time_ns, get_rig().render_lidar(time_ns * 1e-9)) for time_ns in [*between_frames_ns, after_video_ns]),
    ]
    laser = [
        (time_ns, get_rig().render_laser_depth_m(time_ns * 1e-9))
        for time_ns in sorted([*between_frames_ns, 850_000_000, after_video_ns])
    ]
    recording = replace(get_recording(), lidar=sorted(lidar, key=lambda row: row[0]), laser_depths_m=laser)
    write_source_layers(recording, lambda layer: prepare_layer_path(tmp_path / "scans", layer))
    laser_frames = list_laser_frames(tmp_path / "scans", scene)
    assert [laser_frame.frame.time_ns for laser_frame in laser_frames] == between_frames_ns
    for laser_frame in laser_frames:
        true_pose = get_rig().get_tracked_pose(laser_frame.frame.time_ns * 1e-9)
        np.testing.assert_allclose(laser_frame.frame.camera.world_from_camera, true_pose, atol=3e-3)
    scores = run_pipeline(tmp_path / "scans", tmp_path / "out", CORPUS_OPTIONS).scores["laser"]
    assert scores["frames"] == 2
    v1_median_mm = scene.v1_output.scores["laser"]["candidates"]["mesh"]["median_mm"]
    assert scores["candidates"]["mesh"]["median_mm"] < 1.5 * v1_median_mm


def test_select_and_content_id_do_not_read_laser_layers(scene, v2_root, cli, tmp_path):
    for layer in ("gt_depth", "gt_poses"):
        prepare_layer_path(v2_root, layer).write_bytes(b"unreadable")
    assert cli("stage", "select", v2_root, "--out", tmp_path / "out", *CORPUS_OPTIONS).exit_code == 0
    intact_source = Source(kind="corpus", uri=str(scene.v2_root), segment=SEGMENT_ID).resolve_content_id()
    request = PipelineOutput(tmp_path / "out", SEGMENT_ID).read_record("request")
    assert request["source"]["content_id"] == intact_source.content_id


@pytest.mark.parametrize("layout", ["directories", "renamed", "zipped scan", "zipped corpus", "one file"])
def test_every_layout_gives_identical_views(scene, cli, tmp_path, layout):
    directory = copy_to_scan_directory(
        scene.v1_root, tmp_path / "scans" / (SEGMENT_ID if layout == "directories" else f"{SEGMENT_ID} copy")
    )
    source = directory / "base.rrd" if layout == "one file" else directory.parent
    if layout.startswith("zipped"):
        source = shutil.make_archive(tmp_path / "scan", "zip", directory if layout == "zipped scan" else scene.v1_root)
    assert cli("stage", "select", source, "--out", tmp_path / "out", *CORPUS_OPTIONS).exit_code == 0
    scene.assert_selection_matches_v1(tmp_path / "out")
    content_ids = {
        output.read_record("request")["source"]["content_id"]
        for output in (PipelineOutput(tmp_path / "out", SEGMENT_ID), scene.v1_output)
    }
    assert len(content_ids) == 1


def test_reports_incomplete_scan_and_processes_others(scene, cli, tmp_path):
    copy_to_scan_directory(scene.v2_root, tmp_path / "scans" / SEGMENT_ID)
    (tmp_path / "scans/48000000").mkdir()
    (tmp_path / "scans/48000000/video_wide.rrd").write_bytes(b"RRF2")
    run = cli("stage", "select", tmp_path / "scans", "--out", tmp_path / "out", *CORPUS_OPTIONS)
    run.assert_input_error("48000000/base.rrd", "missing")
    assert PipelineOutput(tmp_path / "out", SEGMENT_ID).get_file_path("select", "wide.parquet").exists()


def test_listed_and_requested_scan_give_equal_sources(scene):
    assert sources.discover_sources(str(scene.v2_root), []) == sources.discover_sources(
        str(scene.v2_root), [SEGMENT_ID]
    )


def test_does_not_list_depth_directory_of_export(tmp_path, monkeypatch):
    for directory in ("depth", "confidence"):
        (tmp_path / directory).mkdir()
    (tmp_path / "depth/000000.rrd").touch()
    store = Store(str(tmp_path))
    listed_keys = []
    entries = store.list_entries()
    monkeypatch.setattr(Store, "list_entries", lambda self, key="": listed_keys.append(key) or {})
    assert (rrd_scans.find_scans_in_directory(store, entries, []), listed_keys) == ([], [])


def test_does_not_register_zipped_layers_in_catalog(scene, cli, tmp_path):
    source = shutil.make_archive(tmp_path / "scan", "zip", scene.v1_root)
    output = scene.v1_output.copy(tmp_path / "out")
    with rr.server.Server(temporary=True) as server:
        result = cli("run", source, "--out", output.root, *CORPUS_OPTIONS, "--catalog", server.url())
        layers = server.client().get_dataset("splatlabel").segment(output.segment).layers()
    assert (result.exit_code, layers) == (0, set(output.layer_paths))
    assert "cannot read remote or zipped files" in result.err
