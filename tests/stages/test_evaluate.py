"""Depth metrics, references, and quality flags."""

import numpy as np
import pytest

import splatlabel
from splatlabel.common.geometry.camera import Pinhole
from splatlabel.common.geometry.reprojection import reproject_depth
from splatlabel.common.metrics.accumulator import DepthCandidate, MetricAccumulator
from splatlabel.common.metrics.reference import DepthReference
from splatlabel.simulate import Simulation
from splatlabel.simulate.scan import simulate_scan
from tests.support.runs import SMALL_SCAN, TINY_OPTIONS, run_pipeline
from tests.support.stage_harness import PINHOLE, compute_angles_degrees, compute_plane_depth_m, create_camera_at


def add_single_row_frame(metrics, reference_m, **candidates_m):
    reference = DepthReference(np.array([reference_m], float), Pinhole(1, 1, 0, 0, len(reference_m), 1))
    candidates = {name: DepthCandidate(np.array([depth_m], float)) for name, depth_m in candidates_m.items()}
    metrics.add_frame(1, reference, candidates)


def read_checksums(output, stage):
    return {name: file["sha256"] for name, file in output.read_record(stage)["files"].items()}


def test_errors_use_shared_pixels_and_coverage_is_per_candidate():
    metrics = MetricAccumulator()
    add_single_row_frame(metrics, [1, 2, 4, 0], raw_lidar=[1.01, 2.03, 5, 9], sparse=[1, 2, 0, 9])
    add_single_row_frame(metrics, [2], raw_lidar=[1.98], sparse=[2])
    table = metrics.compute_score_table()
    assert (table.frames, table.shared) == (2, 0.75)
    expected_scores = {
        "l1_mm": 20,
        "rmse_mm": (1400 / 3) ** 0.5,
        "absrel": 0.035 / 3,
        "delta1": 1,
        "median_mm": 20,
        "scale": 1,
        "coverage": 1,
        "own_l1_mm": 265,
        "filled_l1_mm": 265,
    }
    assert table.candidates["raw_lidar"] == pytest.approx(expected_scores, rel=0.005)
    sparse_scores = table.candidates["sparse"]
    assert (sparse_scores["l1_mm"], sparse_scores["coverage"]) == (0, 0.75)
    assert sparse_scores["filled_l1_mm"] == pytest.approx(250), "a missing pixel takes the raw LiDAR's error"
    assert [error["l1_mm"] for error in metrics.per_frame_errors] == pytest.approx([20, 0, 20, 0])


def test_score_table_is_none_without_shared_pixels():
    metrics = MetricAccumulator()
    add_single_row_frame(metrics, [1, 1], empty=[0, 0])
    assert metrics.compute_score_table() is None


def test_scores_edges_normals_and_confident_pixels_separately():
    true_depth_m = np.full(PINHOLE.size[::-1], 2, np.float32)
    true_depth_m[:, 84:] = 3
    edge_mask = np.zeros(true_depth_m.shape, bool)
    edge_mask[:, 80:88] = True  # the two columns at the discontinuity, and three on either side
    candidate = DepthCandidate(
        depth_m=true_depth_m + np.where(edge_mask, 0.1, 0.002),
        normals=np.broadcast_to(np.float32([0, np.sin(0.1), np.cos(0.1)]), (*true_depth_m.shape, 3)),
        confidence=np.where(edge_mask, 10, 200).astype(np.uint8),
    )
    metrics = MetricAccumulator()
    metrics.add_frame(1, DepthReference.from_laser(true_depth_m, PINHOLE), {"splat": candidate})
    scores = metrics.compute_score_table().candidates["splat"]
    expected_scores = {
        "surface_l1_mm": 2,
        "edge_l1_mm": 100,
        "trusted_l1_mm": 2,
        "best_l1_mm": 2,
        "normal_degrees": np.degrees(0.1),
    }
    assert {metric: scores[metric] for metric in expected_scores} == pytest.approx(expected_scores, rel=0.01)


def test_boundary_and_mask_metrics_apply_the_default_mask():
    true_depth_m = np.full(PINHOLE.size[::-1], 2, np.float32)
    true_depth_m[:, 84:] = 3
    width = PINHOLE.width
    confidence = np.full(true_depth_m.shape, 128, np.uint8)
    confidence[:, 84] = 127
    candidates = {
        "masked_edge": DepthCandidate(true_depth_m, confidence=confidence),
        "shifted_2_px": DepthCandidate(np.pad(true_depth_m, ((0, 0), (2, 0)), "edge")[:, :width]),
        "shifted_3_px": DepthCandidate(np.pad(true_depth_m, ((0, 0), (3, 0)), "edge")[:, :width]),
        "extra_edge": DepthCandidate(np.where(np.arange(width) < 10, np.float32(1), true_depth_m)),
    }
    metrics = MetricAccumulator()
    metrics.add_frame(1, DepthReference.from_laser(true_depth_m, PINHOLE), candidates)
    expected_scores = {
        "masked_edge": [1 - 1 / width, 0, 0, None],
        "shifted_2_px": [1, 2 / width, 1, 1],
        "shifted_3_px": [1, 3 / width, 0, 0],
        "extra_edge": [1, 10 / width, 1, 0.5],
    }
    for name, scores in metrics.compute_score_table().candidates.items():
        values = [scores.get(metric) for metric in ("trusted", "wrong", "boundary_recall", "boundary_precision")]
        assert values == pytest.approx(expected_scores[name]), name


def test_laser_normals_are_robust_to_millimetre_quantisation():
    normal = np.array([0.36, 0.48, 0.8])
    pinhole = PINHOLE.scale_to_size(1008, 756)
    quantised_depth_m = compute_plane_depth_m(create_camera_at(pinhole=pinhole), normal, 2).round(3)
    reference = DepthReference.from_laser(quantised_depth_m, pinhole)
    assert compute_angles_degrees(reference.normals, normal).mean() < 1


def test_laser_does_not_affect_labels_or_flags(tiny_output, tmp_path):
    simulate_scan(str(tmp_path / "scans"), SMALL_SCAN.model_copy(update={"laser": False}))
    without_laser = run_pipeline(tmp_path / "scans", tmp_path / "out", ["--preset", "offline", *TINY_OPTIONS])
    assert "laser" in tiny_output.scores
    assert without_laser.scores == {name: table for name, table in tiny_output.scores.items() if name != "laser"}
    for stage in ("fuse", "fit", "render"):
        assert read_checksums(without_laser, stage) == read_checksums(tiny_output, stage) != {}
    expected_quality = tiny_output.read_record("evaluate")["facts"]["quality"]
    assert without_laser.read_record("evaluate")["facts"]["quality"] == expected_quality


def test_valid_scan_has_held_out_scores_and_no_flags(labelled_output):
    assert labelled_output.read_record("publish")["facts"]["flags"] == []
    layer = labelled_output.open_layer("evaluation")
    quality = layer.read_static("/__properties/quality")
    colour_scores = layer.read_static("/__properties/held_out_colour")
    assert [quality[flag] for flag in ("pose_jump", "poor_fit", "reflective")] == [[False]] * 3
    assert min(colour_scores["wide_psnr_db"][0], colour_scores["ultrawide_psnr_db"][0]) > 20


def test_trusted_fraction_is_that_of_the_delivered_labels(labelled_output):
    scan = splatlabel.open_scan(labelled_output.root)
    expected_fraction = np.mean([scan.read(frame).trusted().mask for frame in scan.frames()])
    assert scan.scores["default_mask.wide_trusted"] == pytest.approx(expected_fraction)
    assert expected_fraction < scan.scores["default_mask.wide_coverage"]


@pytest.mark.parametrize(("flag", "fault"), [("pose_jump", {"pose_jump_m": 0.1}), ("poor_fit", {"lidar_error": 6})])
def test_simulated_fault_sets_flag(tmp_path, flag, fault):
    simulation = Simulation(seed=21, seconds=4, fps=10, size=256, ultrawide=False, laser=False)
    simulate_scan(str(tmp_path / "scans"), simulation.model_copy(update=fault))
    overrides = ["--set=select.label_size=256", "--set=select.window_s=0.2", "--set=fuse.voxel_m=0.02"]
    output = run_pipeline(tmp_path / "scans", tmp_path / "out", ["--preset", "offline", *TINY_OPTIONS, *overrides])
    assert flag in output.read_record("publish")["facts"]["flags"]
    assert output.open_layer("evaluation").read_static("/__properties/quality")[flag] == [True]


def test_reprojects_depth_into_nearby_camera():
    normal = np.array([0.3, 0.1, 0.95])
    source, target = create_camera_at(), create_camera_at(0.03, -0.01, 0.05)
    depth_m = reproject_depth(compute_plane_depth_m(source, normal, 2), source, target)
    valid_mask = depth_m > 0
    assert valid_mask.mean() > 0.97
    np.testing.assert_allclose(depth_m[valid_mask], compute_plane_depth_m(target, normal, 2)[valid_mask], rtol=0.003)
