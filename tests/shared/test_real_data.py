"""End-to-end runs on real captures and independently simulated scans. They require the `--shared` option."""

import resource
import subprocess
import sys

import pytest

from splatlabel.common.image import codecs
from splatlabel.common.rrd.entities import LABEL_PINHOLES
from tests.support.runs import PipelineOutput, run_pipeline

SHORT_FIT = "--set=fit.steps=100"  # saves minutes; scan 90000001 uses the default
MAX_RSS_KB = 6e6


@pytest.fixture
def shared_directory(request):
    return request.config.getoption("shared")


def read_depth_labels(output, camera):
    """Return the number of depth labels of `camera`, and the middle label in metres."""
    entity_path = f"{LABEL_PINHOLES[camera]}/depth_splat"
    blobs = output.open_layer("splat_depth").read_blobs(entity_path, "EncodedDepthImage:blob")
    return len(blobs), codecs.decode_depth(blobs[len(blobs) // 2])


def read_flags(output):
    return output.read_record("publish")["facts"]["flags"]


def test_chair_labels_match_high_confidence_lidar(shared_directory, tmp_path):
    output = run_pipeline(shared_directory / "captures/scannerapp-chair", tmp_path, ["--preset=offline", SHORT_FIT])
    assert output.scores["lidar"]["frames"] == 24
    scores = output.scores["lidar"]["candidates"]["splat"]
    assert scores["coverage"] >= 0.95
    assert scores["median_mm"] < 10
    assert output.read_record("evaluate")["facts"]["quality"]["moving_fraction"] < 0.005
    assert read_flags(output) == []


def test_corridor_is_labelled_without_pose_or_fit_flags(shared_directory, tmp_path):
    options = ["--preset=offline", SHORT_FIT, "--set=select.label_size=504"]  # the other tests use the default size
    output = run_pipeline(shared_directory / "captures/scannerapp-corridor", tmp_path, options)
    label_count, _ = read_depth_labels(output, "wide")
    assert label_count >= 138
    assert output.scores["lidar"]["candidates"]["splat"]["coverage"] >= 0.9
    assert not {"pose_jump", "poor_fit"} & set(read_flags(output))


def test_splat_has_lower_laser_error_than_lidar_and_mesh(shared_directory, tmp_path):
    arguments = ["run", shared_directory / "scans", "--segment=90000001", "--out", tmp_path, "--preset=offline"]
    subprocess.run([sys.executable, "-m", "splatlabel", *arguments], check=True)
    assert resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss < MAX_RSS_KB
    output = PipelineOutput(tmp_path, "90000001")
    scores = output.scores["laser"]["candidates"]
    splat, raw_lidar = scores["splat"], scores["raw_lidar"]
    assert raw_lidar["own_l1_mm"] == pytest.approx(26.7, abs=0.2)  # as measured by the scan's authors
    assert splat["l1_mm"] < min(raw_lidar["l1_mm"] / 2, scores["mesh"]["l1_mm"])
    assert splat["filled_l1_mm"] < raw_lidar["filled_l1_mm"] / 2
    assert splat["rmse_mm"] < raw_lidar["rmse_mm"]
    assert splat["surface_l1_mm"] < 5
    assert splat["edge_l1_mm"] < 0.6 * raw_lidar["edge_l1_mm"]
    assert splat["normal_degrees"] < 5
    assert splat["coverage"] > 0.99
    assert splat["edge_coverage"] > 0.97
    assert splat["trusted_l1_mm"] < splat["own_l1_mm"] / 3
    assert read_flags(output) == []
    assert output.read_record("evaluate")["facts"]["quality"]["reflective"]
    label_count, depth_m = read_depth_labels(output, "ultrawide")
    assert label_count > 230
    assert (depth_m > 0).mean() > 0.4


def test_short_portrait_scan_is_skipped_unless_min_frames_is_lowered(shared_directory, tmp_path, cli):
    arguments = ["run", shared_directory / "scans", "--segment=90000002", "--out", tmp_path, "--preset=offline"]
    output = PipelineOutput(tmp_path, "90000002")
    skipped_run = cli(*arguments)
    assert (skipped_run.exit_code, output.read_record("outcome")["status"]) == (1, "skipped")
    assert "too short" in skipped_run.out
    assert cli(*arguments, "--min-frames=20", SHORT_FIT).exit_code == 0
    assert [read_depth_labels(output, camera)[1].shape for camera in LABEL_PINHOLES] == [(1008, 756), (640, 480)]
    assert output.scores["held_out_lidar"]["candidates"]["splat"]["median_mm"] < 20


def test_fast_preset_runs_real_architectures_on_real_frames(shared_directory, weights_directory, tmp_path):
    options = ["--preset=fast", "--set=select.window_s=8", "--min-frames=2", "--set=fit.steps=20"]
    options += ["--set=fuse.voxel_m=0.02"]  # random depth would otherwise seed 400,000 Gaussians
    for stage, model_name in (("depth", "promptda"), ("normals", "moge")):
        options += [f"--set={stage}.model={weights_directory / model_name}", f"--set={stage}.check_against_lidar=false"]
    output = run_pipeline(shared_directory / "captures/scannerapp-chair", tmp_path, options)
    assert {"promptda", "moge_normals", "splat_depth"} <= set(output.layer_paths)
    _, depth_m = read_depth_labels(output, "wide")
    assert depth_m.shape == (756, 1008)


@pytest.mark.parametrize(
    ("capture", "options", "expected_count"), [("polycam-book", [], 31), ("record3d-door", ["--min-frames=20"], 25)]
)
def test_close_up_labels_match_lidar(shared_directory, tmp_path, capture, options, expected_count):
    output = run_pipeline(shared_directory / "captures" / capture, tmp_path, ["--preset=offline", SHORT_FIT, *options])
    label_count, depth_m = read_depth_labels(output, "wide")
    assert label_count == expected_count
    assert read_flags(output) == []
    assert (depth_m > 0).mean() >= 0.95
    assert depth_m[378, :9].any() == (capture == "record3d-door")  # Polycam's black border has no labels
    scores = output.scores["lidar"]["candidates"]["splat"]
    assert scores["coverage"] >= 0.95
    assert scores["median_mm"] < 10
    assert output.read_record("evaluate")["facts"]["quality"]["moving_fraction"] < 0.005
