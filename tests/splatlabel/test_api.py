"""The Python API."""

import json
import os
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from scipy.spatial.transform import Rotation

import splatlabel
from splatlabel.common.geometry.trajectory import make_se3_matrix
from splatlabel.simulate.rig import Rig
from tests.support.runs import MINIMAL_SETTINGS, SMALL_SCAN
from tests.support.stage_harness import compute_angles_degrees
from tests.support.store_fixtures import copy_scan


def test_run_returns_result_of_each_scan(three_scan_corpus, tmp_path):
    settings = dict(assignment.split("=") for assignment in MINIMAL_SETTINGS)
    segment = min(path.stem for path in three_scan_corpus.glob("base/*"))
    options = {"out": tmp_path, "segments": [segment], "preset": "offline", "device": "cpu"}
    (skipped,) = splatlabel.run(three_scan_corpus, settings=settings | {"select.min_frames": 500}, **options)
    assert (skipped.segment, skipped.status, skipped.scores) == (segment, "skipped", {})
    assert "too short" in skipped.reason
    missing, labelled = splatlabel.run([tmp_path / "nothing", three_scan_corpus], settings=settings, **options)
    assert (missing.status, labelled.status) == ("failed", "labelled")
    assert labelled.scores == splatlabel.open_scan(tmp_path).scores
    with pytest.raises(splatlabel.InputError, match=r"did you mean `fit\.steps`"):
        splatlabel.run(three_scan_corpus, settings={"fit.step": 5}, **options)
    with pytest.raises(splatlabel.InputError, match="give one of quality"):
        splatlabel.run(three_scan_corpus, out=tmp_path, preset="best")


def test_render_at_frame_camera_matches_stored_labels(labelled_output):
    scan = splatlabel.open_scan(labelled_output.root, labelled_output.segment)
    frame_info = scan.frames()[9]
    stored = scan.read(frame_info)
    with torch.autocast("cpu"):  # a training loop may have it enabled
        rendered = scan.render(frame_info.camera)
    assert stored.mask.mean() > 0.9
    # They differ where the frame's own measurements changed the label, which stereo does slightly on any texture.
    differences_m = abs(rendered.depth_m - stored.depth_m)[stored.mask]
    assert (differences_m < 0.0006).mean() > 0.85
    assert (differences_m < 0.01 * stored.depth_m[stored.mask]).mean() > 0.97
    assert np.median(abs(rendered.confidence.astype(int) - stored.confidence)[stored.mask]) < 24


def test_render_from_novel_camera_matches_ground_truth(labelled_output):
    scan = splatlabel.open_scan(labelled_output.root)
    pose_offset = make_se3_matrix(Rotation.from_rotvec([0.05, 0.1, 0.5]), np.array([0.15, -0.1, 0.2]))
    pose = scan.frames()[20].camera.world_from_camera @ pose_offset
    camera = splatlabel.Camera(splatlabel.Pinhole(400, 300, 70, 90, 201, 157), pose)
    labels = scan.render(camera)
    ground_truth = Rig(SMALL_SCAN).trace_ground_truth(camera)
    assert labels.mask.mean() > 0.8
    assert np.median(abs(labels.depth_m - ground_truth.depth_m)[labels.mask]) < 0.015
    assert (
        np.median(compute_angles_degrees(labels.normals, -ground_truth.normals_world @ pose[:3, :3])[labels.mask]) < 8
    )
    distant_camera = replace(
        camera, world_from_camera=pose @ make_se3_matrix(Rotation.identity(), np.array([0, 0, 100.0]))
    )
    assert not scan.render(distant_camera).mask.any()
    for invalid_pose in (np.eye(3), 2 * np.eye(4), np.diag([1.0, -1, 1, 1]), np.full((4, 4), np.nan)):
        with pytest.raises(splatlabel.InputError, match="is not a pose"):
            scan.render(replace(camera, world_from_camera=invalid_pose))
    with pytest.raises(splatlabel.InputError, match="focal lengths above 0"):
        scan.render(replace(camera, pinhole=replace(camera.pinhole, fx=0)))


def test_open_scan_requires_id_if_store_has_several_scans(tiny_output, tmp_path):
    copy_scan(tiny_output, copy_scan(tiny_output, tmp_path, "a"), "b", flags=["poor_fit"])
    with pytest.raises(splatlabel.InputError, match="name one, such as a or b"):
        splatlabel.open_scan(tmp_path)
    scan = splatlabel.open_scan(tmp_path, "b")
    assert scan.flags == ["poor_fit"]
    (tmp_path / "splats/b.safetensors").write_bytes(b"another run's")
    with pytest.raises(splatlabel.InputError, match=r"b\.safetensors: replaced"):
        scan.render(scan.frames()[0].camera)


def probe_process_state(*arguments):
    """Return the output of `tests.support.process_probe`, run without the variables that the command line sets."""
    prefixes = ("HF_HUB_DISABLE_TELEMETRY", "SVT_", "OPENCV_", "NUMBA_THREADING_", "GOMP_", "RERUN_STRICT")
    environment = {name: value for name, value in os.environ.items() if not name.startswith(prefixes)}
    command = [sys.executable, "-m", "tests.support.process_probe", *map(str, arguments)]
    result = subprocess.run(command, env=environment, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert "Svt[info]" not in result.stderr
    return json.loads(result.stdout)


def test_import_and_run_leave_process_state_unchanged(scannerapp_export, tmp_path):
    states = probe_process_state(scannerapp_export, tmp_path)
    assert states["status"] == "labelled"
    assert states["after_import"] == states["initial"]
    assert states["after_run"] == states["initial"]
    assert states["threading_layer"] == "omp"
    assert not states["initial"]["hub_telemetry_disabled"]
    assert states["during_run"]["hub_telemetry_disabled"]
    assert states["after_configure_allocator"]["has_called_mallopt"]
