"""The four GPU stages on small simulated inputs."""

import os
import subprocess
import sys
from contextlib import contextmanager
from functools import partial

import numpy as np
import pytest
import torch

from splatlabel.common.image import codecs
from splatlabel.common.kernels.cuda_graph import GRAPHS_VARIABLE
from splatlabel.common.models import inference
from splatlabel.config.presets import PRESETS
from splatlabel.simulate import Simulation
from splatlabel.simulate.rig import Rig
from splatlabel.stages.depth.models import promptda
from splatlabel.stages.normals.models import moge
from tests.support.stage_harness import StageHarness, compute_angles_degrees

RIG = Rig(Simulation(seed=5, size=320, drift=0))


def render_simulated_views(view_count):
    times_s = np.arange(view_count) * 0.25
    return [(RIG.get_true_camera(time_s), RIG.render_wide(time_s), RIG.render_lidar(time_s)) for time_s in times_s]


def run_networks(directory, weights_directory, device, **settings):
    """Return the depth in metres and the normals of three views, so that the last batch is incomplete."""
    harness = StageHarness(directory, device)
    harness.stub_select_stage(render_simulated_views(3))
    settings |= {"check_against_lidar": False, "batch_size": 2}
    harness.run("depth", model=str(weights_directory / "promptda"), network_size=112, **settings)
    harness.run("normals", model=str(weights_directory / "moge"), tokens=24, **settings)
    return (
        np.array(harness.read_images("depth", "depth", codecs.decode_depth)),
        np.array(harness.read_images("normals", "normals", codecs.decode_normals)),
    )


@pytest.mark.parametrize("is_compiled", [False, True], ids=["eager", "compiled"])
def test_float16_networks_match_float32_on_the_cpu(device, weights_directory, tmp_path, caplog, is_compiled):
    if is_compiled and device == "cpu":
        pytest.skip("compiled networks need a GPU: compiling them for a CPU takes minutes")
    depth_m, normals = run_networks(tmp_path / "half", weights_directory, device, precision="half", compile=is_compiled)
    expected_depth_m, expected_normals = run_networks(tmp_path / "full", weights_directory, "cpu", precision="full")
    assert "self-check" not in caplog.text
    assert (expected_depth_m > 0).mean() > 0.9
    assert abs(depth_m - expected_depth_m).mean() < 0.002
    assert expected_normals.any(-1).all()
    assert compute_angles_degrees(normals, expected_normals).mean() < 0.5


@pytest.mark.parametrize("stage", ["depth", "normals"])
def test_overlapping_batches_match_single_frames_without_synchronising(device, weights_directory, stage):
    if stage == "depth":
        network = promptda.load_network(str(weights_directory / "promptda"), "main", device, half=device == "cuda")
        predict_batch = partial(promptda.predict_batch, network)
    else:
        network = moge.load_network(str(weights_directory / "moge"), "main", device, half=device == "cuda")
        predict_batch = partial(moge.predict_batch, network, token_count=16)
    generator, requests = np.random.default_rng(0), []
    for index in range(4):
        prompt_m = (index + generator.uniform(1, 2, (6, 8))).astype(np.float32)
        rgb = generator.integers(0, 256, (42, 56, 3), np.uint8)
        images = (rgb, prompt_m, 0 * prompt_m) if stage == "depth" else (rgb,)
        requests.append(inference.InferenceRequest(tag=index, images=images, rot90_count=1))
    run_batches = partial(inference.run_batches, predict_batch, stage=stage, device=device)
    unbatched = [next(run_batches([request], batch_size=1))[1] for request in requests]
    with forbid_synchronisation(device):
        batched = dict(run_batches(requests, batch_size=2))
    for index, expected in enumerate(unbatched):
        np.testing.assert_allclose(batched[index].astype(int), expected, atol=2)


@contextmanager
def forbid_synchronisation(device):
    """Waiting for an event, as reading a finished batch does, stays allowed."""
    set_mode = torch.cuda.set_sync_debug_mode if device == "cuda" else str
    set_mode("error")
    try:
        yield
    finally:
        set_mode("default")


@pytest.mark.parametrize("use_graphs", [False, True], ids=["eager", "graphs"])
def test_fit_and_render_reduce_the_error_of_their_input(device, tmp_path, monkeypatch, caplog, use_graphs):
    if use_graphs and device == "cpu":
        pytest.skip("CUDA graphs need a GPU")
    monkeypatch.setenv(GRAPHS_VARIABLE, str(int(use_graphs)))
    harness, views = StageHarness(tmp_path, device), render_simulated_views(12)
    cameras = [camera for camera, _, _ in views]
    truths = [RIG.trace_ground_truth(camera) for camera in cameras]
    true_depth_m = np.array([truth.depth_m for truth in truths])
    true_normals = [
        -truth.normals_world @ camera.world_from_camera[:3, :3] for truth, camera in zip(truths, cameras, strict=True)
    ]
    harness.stub_select_stage(views, world_up=(0, 0, 1))
    harness.run("depth")
    harness.stub_stage_images("normals", "normals", map(codecs.encode_normals, true_normals))
    input_depth_m = np.array(harness.read_images("depth", "depth", codecs.decode_depth))
    harness.stub_fuse_stage(input_depth_m, [truth.normals_world for truth in truths], voxel_m=0.02)
    harness.run("fit", steps=200, image_size=240, max_memory_gb=2)
    harness.run("render")
    assert "self-check" not in caplog.text
    depth_m = np.array(harness.read_images("render", "depth", codecs.decode_depth))
    normals = np.array(harness.read_images("render", "normals", codecs.decode_normals))
    valid_mask = (depth_m > 0) & (input_depth_m > 0)
    assert valid_mask.mean() > 0.9
    input_error_m = np.median(abs(input_depth_m - true_depth_m)[valid_mask])
    assert np.median(abs(depth_m - true_depth_m)[valid_mask]) < 0.8 * input_error_m
    assert np.median(compute_angles_degrees(normals, true_normals)[valid_mask]) < 4


def test_released_weights_pass_the_lidar_check(device, tmp_path):
    models = {stage: PRESETS["fast"][stage]["model"] for stage in ("depth", "normals")}
    script = "import sys, huggingface_hub as hub; [hub.snapshot_download(name) for name in sys.argv[1:]]"
    environment = {**os.environ, "HF_HUB_OFFLINE": "0"}
    download = subprocess.run([sys.executable, "-c", script, *models.values()], env=environment, capture_output=True)
    if download.returncode:
        pytest.skip("the released weights cannot be downloaded")
    harness = StageHarness(tmp_path, device)
    harness.stub_select_stage(render_simulated_views(3), world_up=(0, 0, 1))
    assert harness.run("depth", model=models["depth"])["off_lidar_percent"] < 3
    assert harness.run("normals", model=models["normals"], tokens=1200)["off_lidar_degrees"] < 35
