"""The captures and the metrics of the motion benchmark."""

import json

import numpy as np
import pytest

from benchmarks.accuracy import capture_scoring, motion
from benchmarks.accuracy.capture_scoring import score_export
from benchmarks.accuracy.captures import SCENARIOS, TRUTH_FILE_NAME, write_capture
from benchmarks.accuracy.error_model import Samples, fit_weights
from splatlabel.common.errors import InputError
from splatlabel.common.image import codecs
from splatlabel.common.labels.error_model import MIN_ERROR
from splatlabel.simulate import Simulation


def write_images(directory, file_name, **images):
    for subdirectory, image in images.items():
        (directory / subdirectory).mkdir(parents=True, exist_ok=True)
        (directory / subdirectory / file_name).write_bytes(codecs.encode_png(image))


def create_bands(values, dtype):
    """Return an image with a vertical band, 10 pixels wide, for each value."""
    return np.tile(np.repeat(np.array(values, dtype), 10), (8, 1))


@pytest.fixture
def banded_capture(tmp_path):
    """Five bands: a good label, no label, a wrong label, a moving object and a mirror. The LiDAR is 20 mm long."""
    truth_mm = create_bands([2000, 2000, 2000, 1000, 1000], np.uint16)
    write_images(
        tmp_path,
        "0.png",
        truth=truth_mm,
        truth_class=create_bands([0, 0, 0, 7, 1], np.uint8),
        depth=truth_mm + 20,
        confidence=create_bands([2, 2, 2, 1, 2], np.uint8),
    )
    write_images(
        tmp_path / "labels",
        "0.png",
        depth=create_bands([2002, 0, 2100, 1010, 3000], np.uint16),
        confidence=create_bands([223, 0, 128, 127, 255], np.uint8),
    )
    return tmp_path


def test_metrics_match_their_definitions(banded_capture):
    scores = score_export(banded_capture, banded_capture / "labels")
    expected = {
        "l1": (2 + 20 + 100 + 10) / 4,
        "surface_l1": (10 * 2 + 10 * 20 + 6 * 100 + 6 * 10) / 32,
        "edge_l1": (100 + 10) / 2,
        "coverage": 75,
        "trusted": 50,
        "trusted_l1": (2 + 100) / 2,
        "wrong": 50,
        "boundary_recall": 0,
        "boundary_precision": None,
        "moving_l1": 10,
        "moving_trusted": 0,
        "moving_wrong": 0,
        "mirror_wrong": 100,
    }
    assert scores.labels == pytest.approx(expected)
    assert scores.worst_frame_ratio == pytest.approx(33 / 20)
    assert "| `trusted` | 50.00 (75.00) |" in motion.format_metrics_table({"bands": scores})


def test_rescaled_error_ignores_a_common_scale(banded_capture):
    for path in (banded_capture / "truth").iterdir():
        (banded_capture / "labels/depth" / path.name).write_bytes(
            codecs.encode_depth(1.02 * codecs.decode_depth(path.read_bytes()))
        )
    scores = score_export(banded_capture, banded_capture / "labels")
    assert (scores.scale, scores.rescaled_l1_mm) == pytest.approx((1.02, 0), abs=1e-3)


def test_calibration_compares_predicted_and_actual_error(banded_capture, monkeypatch):
    monkeypatch.setattr(capture_scoring, "_compute_scale", lambda *_: 1.0)
    scores = score_export(banded_capture, banded_capture / "labels")
    assert motion.format_calibration_table({"bands": scores}).splitlines()[2:] == [
        "| bands | 192 to 223 | 33.33 | 0.10 | 0.10 | 0.10 |",
        "|  | 128 to 159 | 33.33 | 0.78 | 5.00 | 5.00 |",
        "|  | 96 to 127 | 33.33 | 0.80 | 1.00 | 1.00 |",
    ]


def test_capture_without_truth_is_an_input_error(tmp_path):
    with pytest.raises(InputError, match="has no truth"):
        score_export(tmp_path, tmp_path)


def test_simulated_capture_has_truth_that_matches_its_lidar(tmp_path):
    simulation = Simulation(**SCENARIOS["tripod"] | {"seconds": 2, "fps": 2, "size": 128})
    write_capture(tmp_path, simulation, truth_stride=2)
    truth = json.loads((tmp_path / TRUTH_FILE_NAME).read_text())
    assert Simulation(**truth["simulation"]) == simulation
    recorded_position_m = np.loadtxt(tmp_path / "odometry.csv", delimiter=",", skiprows=1, usecols=(2, 3, 4))[3]
    true_pose = np.array(truth["frames"]["000003"]["world_from_camera"])
    np.testing.assert_allclose(recorded_position_m, true_pose[:3, 3], atol=0.003)
    scores = score_export(tmp_path, tmp_path / "no_labels")
    assert (scores.labels["coverage"], scores.worst_frame_ratio) == (0, 1)
    assert scores.lidar["surface_l1"] < 30
    assert scores.lidar["moving_trusted"] > 20


def test_error_model_fit_recovers_the_weights():
    rng = np.random.default_rng(0)
    features = rng.random((20_000, 2)) * (rng.random((20_000, 2)) < 0.5)
    errors = rng.exponential(features @ [0.002, 0.0005] + MIN_ERROR)
    false_mask = np.zeros(len(errors), bool)
    samples = Samples(features, errors, false_mask, false_mask, np.full(len(errors), 1 / len(errors)))
    np.testing.assert_allclose(fit_weights(samples), [0.002, 0.0005], rtol=0.1)
