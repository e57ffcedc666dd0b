"""The `ingest` stage, on simulated 3D Scanner App exports."""

import json
import os
import shutil
import subprocess
import sys
import threading
from pathlib import Path
from types import SimpleNamespace

import av
import numpy as np
import pytest
from PIL import Image

from splatlabel.common.image import codecs
from splatlabel.common.rrd import entities, video
from splatlabel.discovery import sources
from splatlabel.simulate import Simulation
from splatlabel.simulate.rig import Rig
from tests.support.exports import STREET_ADDRESS, Y_UP_FROM_Z_UP
from tests.support.runs import QUICK_OPTIONS, run_pipeline

RIG = Rig(Simulation(seed=6, size=320, drift=0))


@pytest.fixture
def export(scannerapp_export, tmp_path):
    return shutil.copytree(scannerapp_export, tmp_path / "All_Data")


def test_labels_keyframes_in_export_world_frame_with_export_names(scannerapp_output):
    depth = scannerapp_output.open_layer("splat_depth").read_blobs(
        f"{entities.LABEL_PINHOLES['wide']}/depth_splat", "EncodedDepthImage:blob"
    )
    names = scannerapp_output.frame_names
    _, positions = scannerapp_output.open_layer("splat").read_numbers("/world/refined/wide", "Transform3D:translation")
    assert len(depth) == 14
    for row, time_ns in enumerate(depth.times_ns):
        camera = RIG.get_true_camera(int(names[time_ns][6:11]) / 6)
        depth_m = codecs.decode_depth(depth[row])
        assert np.median(abs(depth_m - RIG.trace_ground_truth(camera).depth_m)) < 0.015
        np.testing.assert_allclose(positions[row], Y_UP_FROM_Z_UP[:3, :3] @ camera.position, atol=0.02)
    assert scannerapp_output.read_record("select")["facts"]["world_up"] == [0, 1, 0]
    assert "ultrawide_depth" not in scannerapp_output.layer_paths


def test_encoding_restores_scheduling_policy(monkeypatch):
    """SVT-AV1 switches to SCHED_FIFO only for root, so a fake encoder and scheduler reproduce that for any user."""
    thread_id = threading.get_native_id()
    policies = {}

    class RealTimeEncoder:
        def open(self):
            policies[thread_id] = os.SCHED_FIFO

        def encode(self, frame):
            if not policies:
                self.open()
            return []

    monkeypatch.setattr(av, "CodecContext", SimpleNamespace(create=lambda *_: RealTimeEncoder()))
    monkeypatch.setattr(os, "sched_getscheduler", lambda pid: policies.get(pid or thread_id, os.SCHED_BATCH))
    monkeypatch.setattr(os, "sched_setscheduler", lambda pid, policy, _: policies.update({pid or thread_id: policy}))
    list(video.encode_frames([(0, np.zeros((64, 64, 3), np.uint8))], crf=40, keyframe_interval=1))
    assert policies == {thread_id: os.SCHED_BATCH}


def test_svt_av1_leaves_no_real_time_thread():
    probe = "import os; os.sched_setscheduler(0, os.SCHED_FIFO, os.sched_param(1))"
    if subprocess.run([sys.executable, "-c", probe], capture_output=True).returncode:
        pytest.skip("this process may not use SCHED_FIFO, so SVT-AV1 cannot switch to it")
    samples = video.encode_frames([(0, np.zeros((64, 64, 3), np.uint8))], crf=40, keyframe_interval=1)
    next(samples)  # suspends the generator while the encoder's threads exist
    assert os.SCHED_FIFO not in {os.sched_getscheduler(int(task.name)) for task in Path("/proc/self/task").iterdir()}


def test_output_contains_no_location_metadata(scannerapp_output):
    for name in scannerapp_output.layer_paths:
        for batch in scannerapp_output.open_layer(name).iter_batches():
            content = batch.serialize().to_pybytes()
            assert STREET_ADDRESS.encode() not in content
            assert "gps" not in str(batch.schema).lower()
    for record in scannerapp_output.root.glob("segments/*/*.json"):
        assert STREET_ADDRESS not in record.read_text()
        assert "48.858" not in record.read_text()


def test_ingested_layers_are_a_valid_corpus(scannerapp_output, tmp_path):
    corpus_output = run_pipeline(scannerapp_output.root / "layers", tmp_path, QUICK_OPTIONS)
    assert (
        corpus_output.get_file_path("render", "wide.parquet").read_bytes()
        == scannerapp_output.get_file_path("render", "wide.parquet").read_bytes()
    )


def test_fuses_depth_frames_without_colour(scannerapp_output):
    lidar_frames = scannerapp_output.load_selected_frames("lidar")
    assert len(lidar_frames) == 42
    training_count = sum(frame.is_training for frame in lidar_frames)
    colour_count = sum(frame.is_training for frame in scannerapp_output.load_selected_frames())
    assert scannerapp_output.read_record("fuse")["facts"]["lidar_frames"] == training_count - colour_count


def test_exports_with_same_name_have_distinct_ids(scannerapp_export, export):
    (original,) = sources.discover_sources(str(scannerapp_export), [])
    (duplicate,) = sources.discover_sources(str(export), [])
    assert (duplicate.segment, duplicate.content_id) == (original.segment, original.content_id)
    (export / "frame_00041.json").unlink()
    (modified,) = sources.discover_sources(str(export), [])
    assert modified.segment != original.segment
    assert modified.segment.startswith("All_Data-")


def test_file_names_and_text_encodings_do_not_change_labels(export, scannerapp_output, tmp_path):
    for path in list(export.iterdir()):
        if path.suffix == ".json":
            path.write_text(json.dumps(json.loads(path.read_text()), indent=2), "utf-8-sig", newline="\r\n")
        path.rename(path.with_suffix(path.suffix.upper()))
    for name in (".DS_Store", "._frame_00000.json", "thumb_00000.jpg", "frame_00003 copy.json"):
        (export / name).write_bytes(b"\0junk")
    variant_output = run_pipeline(
        export.rename(export.with_name("Küche [1] *.v2")), tmp_path / "out [x]", QUICK_OPTIONS
    )
    assert variant_output.segment.startswith("Kuche-1-v2-")
    assert (
        variant_output.get_file_path("render", "wide.parquet").read_bytes()
        == scannerapp_output.get_file_path("render", "wide.parquet").read_bytes()
    )


@pytest.mark.parametrize("name", ["frame_00003.json", "frame_00003.jpg", "depth_00004.png", "conf_00005.png"])
def test_skips_and_reports_truncated_file(export, run_selection, name):
    (export / name).write_bytes((export / name).read_bytes()[: (export / name).stat().st_size // 2])
    output = run_selection(export)
    (cause,) = output.read_record("ingest")["facts"]["unreadable"]
    assert cause.startswith(str(export / name))
    assert len(output.load_selected_frames()) == 14 - name.startswith("frame")


def test_uses_colour_image_outside_regular_interval(export, run_selection):
    Image.fromarray(RIG.render_wide(4 / 6)).save(export / "frame_00004.jpg", quality=92)
    assert len(run_selection(export).load_selected_frames()) == 15


def test_rejects_export_without_depth(export, tmp_path, cli):
    for path in export.glob("depth_*"):
        path.unlink()
    cli("run", export, "--out", tmp_path / "out", *QUICK_OPTIONS).assert_input_error(
        str(export), "depth_N.png", "LiDAR mode"
    )


def test_rejects_non_rigid_poses(export, tmp_path, cli):
    for path in export.glob("frame_0000*.json"):
        path.write_text(json.dumps(json.loads(path.read_text()) | {"cameraPoseARFrame": [0] * 16}))
    cli("run", export, "--out", tmp_path / "out", *QUICK_OPTIONS).assert_input_error("frame_00004.json", "rigid")


@pytest.mark.parametrize("transform", [lambda image: image.reduce(2), lambda image: image.rotate(90, expand=True)])
def test_rejects_resized_or_rotated_images(export, tmp_path, cli, transform):
    for path in export.glob("*.jpg"):
        transform(Image.open(path)).save(path)
    cli("run", export, "--out", tmp_path / "out", *QUICK_OPTIONS).assert_input_error(
        str(export), "intrinsics", "resized"
    )


def test_does_not_publish_scan_with_inconsistent_poses(export, tmp_path, cli):
    for path in export.glob("frame_*.json"):
        values = json.loads(path.read_text())
        inverted = np.linalg.inv(np.reshape(values["cameraPoseARFrame"], (4, 4)))
        path.write_text(json.dumps(values | {"cameraPoseARFrame": inverted.ravel().tolist()}))
    cli("run", export, "--out", tmp_path / "out", *QUICK_OPTIONS).assert_input_error(str(export), "world to camera")
    unchecked = ["--set=ingest.check_geometry=false", "--set=fuse.voxel_m=0.08"]
    result = cli("run", export, "--out", tmp_path / "out", *QUICK_OPTIONS, *unchecked)
    assert result.exit_code == 1
    assert "skipped" in result.out
    assert not list(tmp_path.glob("out/layers/splat*"))
