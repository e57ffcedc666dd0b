"""`splatlabel.score` and `splatlabel score`."""

import json
import shutil
from itertools import count

import cv2
import numpy as np
import pytest
import torch

import splatlabel
from splatlabel import InputError, Prediction
from splatlabel.cli import main


@pytest.fixture(scope="module")
def export_directory(tiny_output, tmp_path_factory):
    directory = tmp_path_factory.mktemp("exported")
    options = ["--only=frames", "--camera=wide", "--min-confidence=0", "--allow-flag=all"]
    assert main(["export", str(tiny_output.root), "--out", str(directory), *options]) == 0
    return directory


@pytest.fixture
def depth_directory(tiny_output, export_directory, tmp_path):
    """A writable directory with only the exported depth images."""
    return shutil.copytree(export_directory / tiny_output.segment / "wide/depth", tmp_path / "predictions")


@pytest.fixture
def score_predictions(tiny_output):
    def score_two_frames(predictions, **options):
        return splatlabel.score(tiny_output.root, predictions, **{"allow_flags": "all", "max_frames": 2} | options)

    return score_two_frames


def test_scores_a_callable_with_a_known_error(score_predictions, tiny_output):
    result = score_predictions(lambda frame: torch.from_numpy(1.1 * frame.depth_m)[None, None].requires_grad_())
    expected = {"frames": 2, "missing_frames": 0, "coverage": 1, "absrel": 0.1, "delta1": 1}
    assert {metric: result.overall[metric] for metric in expected} == pytest.approx(expected, rel=1e-4)
    assert result.scans == {tiny_output.segment: result.overall}
    assert result.overall["l1_mm"] < result.overall["rmse_mm"]
    assert 0 < result.lidar["l1_mm"] < result.overall["l1_mm"]
    assert len(result.frames) == 2
    assert not any("no prediction" in warning for warning in result.warnings)


def test_scores_against_the_laser_with_a_lidar_baseline(score_predictions):
    result = score_predictions(lambda frame: frame.lidar.depth_m, reference="laser", allow_missing=True)
    assert result.overall["l1_mm"] == pytest.approx(result.lidar["l1_mm"], rel=0.02)
    exact = score_predictions(lambda frame: frame.depth_m, reference="laser")
    assert (exact.overall["boundary_recall"], exact.overall["boundary_precision"]) == (1, 1)
    assert result.overall["boundary_recall"] < 1


@pytest.mark.parametrize(
    ("alignment", "distort_depth"),
    [
        ("scale", lambda depth_m: 40 * depth_m),
        ("scale_shift", lambda depth_m: 3 * depth_m - 5.0001),
        ("disparity", lambda depth_m: 7 / depth_m.clip(0.01) + 2),
    ],
)
def test_alignment_recovers_relative_depth(score_predictions, alignment, distort_depth):
    result = score_predictions(lambda frame: distort_depth(frame.depth_m), align=alignment)
    assert result.overall["l1_mm"] < 0.01


def test_alignment_does_not_invert_depth(score_predictions):
    assert score_predictions(lambda frame: 20 - frame.depth_m, align="scale_shift").overall["absrel"] > 0.05


@pytest.mark.parametrize("missing_value", [0, np.nan, np.inf, -1])
def test_missing_pixels_are_penalised_or_reported(score_predictions, missing_value):
    def predict_with_left_half(frame, value):
        depth_m = 1.01 * frame.depth_m
        depth_m[:, : depth_m.shape[1] // 2] *= value
        return depth_m

    poor = score_predictions(lambda frame: predict_with_left_half(frame, 1.3))
    with np.errstate(invalid="ignore"):
        penalised, allowed = (
            score_predictions(lambda frame: predict_with_left_half(frame, missing_value), allow_missing=allow_missing)
            for allow_missing in (False, True)
        )
    assert all(penalised.overall[metric] > poor.overall[metric] for metric in ("l1_mm", "absrel", "normal_degrees"))
    assert allowed.overall["absrel"] == pytest.approx(0.01, rel=1e-3)
    assert 0.3 < allowed.overall["coverage"] == penalised.overall["coverage"] < 0.7
    assert "count as a depth of 0" in penalised.warnings[0]
    assert "are not scored" in allowed.warnings[0]


@pytest.mark.parametrize(("axes", "signs"), [("away", 1), ("towards", -1), ("opengl", [-1, 1, 1])])
def test_scores_normals_alone(score_predictions, axes, signs):
    result = score_predictions(
        lambda frame: Prediction(normals=(frame.normals * signs).transpose(2, 0, 1)), normal_axes=axes
    )
    assert result.overall["normal_degrees"] < 0.05
    assert "l1_mm" not in result.overall


@pytest.mark.parametrize(
    ("predict", "options", "phrase"),
    [
        (lambda frame: 1000 * frame.depth_m, {}, "1e\\+03 times the reference"),
        (lambda frame: frame.depth_m, {"depth_unit": "mm"}, "wrong unit"),
        (lambda frame: frame.depth_m, {"depth_unit": "inch"}, "'inch' is invalid"),
        (lambda frame: frame.depth_m.T, {}, "aspect ratio"),
        (lambda frame: frame.depth_m[:200, :200], {}, "200x200"),
        (lambda frame: frame.normals, {}, "Prediction\\(normals"),
        (lambda frame: Prediction(normals=-frame.normals), {}, "reversed"),
        (lambda frame: {"depth": frame.depth_m}, {}, "is dict"),
        (lambda frame: None, {}, "is None"),
        (lambda frame: None, {"allow_missing": True}, "no pixel"),
        (lambda frame: frame.depth_m, {"max_frames": 0}, "not positive"),
        (lambda frame: None, {"camera": "ultrawide"}, "is None, and that frame has no LiDAR"),
        (lambda frame: frame.depth_m, {"reference": "laser", "exclude_moving": True}, "--exclude-moving"),
        (lambda frame: frame.depth_m, {"reference": "laser", "camera": "ultrawide"}, "--camera"),
    ],
)
def test_rejects_invalid_predictions(score_predictions, predict, options, phrase):
    with pytest.raises(InputError, match=phrase):
        score_predictions(predict, **options)


def test_reads_the_layout_of_an_export(score_predictions, export_directory, tiny_output):
    for directory in ("", tiny_output.segment, f"{tiny_output.segment}/wide"):
        result = score_predictions(export_directory / directory)
        assert (result.overall["l1_mm"], result.overall["normal_degrees"]) == pytest.approx((0, 0), abs=0.05)
        assert "equals the reference" in result.warnings[0]
    normals_directory = export_directory / tiny_output.segment / "wide/normals"
    assert score_predictions(normals_directory).overall["normal_within_11"] == 1


def test_reads_npy_files_of_another_size_and_unit(score_predictions, depth_directory):
    for path in list(depth_directory.iterdir()):
        depth_mm = cv2.imread(str(path), cv2.IMREAD_UNCHANGED)
        np.save(path.with_suffix(".npy"), np.float32(5.1) * depth_mm.repeat(2, 0).repeat(2, 1))
        path.unlink()
    assert score_predictions(depth_directory, depth_unit=0.0002).overall["absrel"] == pytest.approx(0.02, rel=0.01)


def test_missing_frame_is_an_error_unless_allowed(score_predictions, depth_directory):
    first_path = min(depth_directory.iterdir())
    first_path.unlink()
    with pytest.raises(InputError, match=f"1 of 2 frames have no prediction, such as .*{first_path.stem}"):
        score_predictions(depth_directory)
    result = score_predictions(depth_directory, allow_missing=True)
    assert (result.overall["frames"], result.overall["missing_frames"]) == (1, 1)
    assert "1 of 2 frames" in result.warnings[0]


@pytest.mark.parametrize(
    ("write_file", "phrase"),
    [
        (lambda path: path.write_bytes(b"truncated"), "not a readable image"),
        (lambda path: path.with_suffix(".npy").write_bytes(b""), "not a readable array"),
        (lambda path: np.save(path.with_suffix(".npy"), np.ones((3, 4))), "another file"),
        (lambda path: cv2.imwrite(str(path), np.ones((30, 40), np.uint8)), "8-bit"),
        (lambda path: cv2.imwrite(str(path), np.full((30, 40, 3), 250, np.uint8)), "colour map"),
    ],
)
def test_rejects_invalid_files(score_predictions, depth_directory, write_file, phrase):
    write_file(min(depth_directory.iterdir()))
    with pytest.raises(InputError, match=phrase):
        score_predictions(depth_directory)


def test_finds_files_by_source_frame_name(scannerapp_output, tmp_path):
    scan = splatlabel.open_scan(scannerapp_output.root)
    frame = scan.frames()[0]
    np.save(tmp_path / f"{frame.name}.npy", 1.05 * scan.read(frame).depth_m)
    result = splatlabel.score(scannerapp_output.root, tmp_path, allow_flags="all", max_frames=1)
    assert result.overall["absrel"] == pytest.approx(0.05, rel=1e-3)


def test_command_prints_table_or_json_and_writes_page(cli, tiny_output, depth_directory, tmp_path):
    command = ("score", tiny_output.root, depth_directory, "--allow-flag=all", "--max-frames=2", "--depth-unit=0.0011")
    header, *rows = cli(*command, "--page", tmp_path / "page.html").out.splitlines()
    assert header.split()[:4] == ["scan", "frames", "missing", "coverage"]
    assert [row.split()[0] for row in rows] == [tiny_output.segment, "overall", "bilinear"]
    assert "0.1000" in rows[1].split()
    result = json.loads(cli(*command, "--json", "--page", tmp_path / "page.html").out)
    assert result["overall"]["absrel"] == pytest.approx(0.1, rel=1e-4)
    page_text = (tmp_path / "page.html").read_text()
    assert all(f"{tiny_output.segment}/{frame['name']}" in page_text for frame in result["frames"])
    assert page_text.count("data:image/jpeg") == 2 * 8


def test_command_reports_errors_and_keeps_foreign_page(cli, tiny_output, depth_directory, tmp_path):
    command = ("score", tiny_output.root, "--allow-flag=all", "--max-frames=1")
    (tmp_path / "notes.html").write_text("foreign")
    cli(*command, depth_directory, "--page", tmp_path / "notes.html").assert_input_error("another --page")
    assert (tmp_path / "notes.html").read_text() == "foreign"
    cli(*command, depth_directory, "--page", tmp_path).assert_input_error("it is a directory")
    cli(*command, tmp_path / "absent").assert_input_error("absent", "missing")
    cli(*command, tmp_path).assert_input_error("no prediction of any frame", f"{tiny_output.segment}/")
    cli(*command, depth_directory, "--depth-unit=m").assert_input_error("wrong unit")


def test_worst_frames_are_ordered_and_not_adjacent(score_predictions):
    scales = count(1.3, -0.01)
    result = score_predictions(lambda frame: next(scales) * frame.depth_m, max_frames=None)
    times_s = [images.frame.time_ns * 1e-9 for images, _ in result.worst_frames]
    assert result.worst_frames[0][1]["absrel"] == pytest.approx(0.3, rel=1e-3)
    assert 1 < len(times_s) < len(result.frames)
    assert np.diff(times_s).min() > 0.999


def test_warns_if_reference_has_no_boundaries(score_predictions):
    result = score_predictions(lambda frame: frame.depth_m, reference="laser")
    assert not any("boundaries" in warning for warning in result.warnings)

    def predict_sparse_depth(frame):
        return frame.depth_m * (np.arange(frame.depth_m.shape[1]) % 2)

    result = score_predictions(predict_sparse_depth, reference="laser", allow_missing=True)
    assert "boundaries cannot be evaluated" in result.warnings[-1]


def test_several_scans_need_their_own_directories(output, depth_directory, tmp_path):
    for path in [path for path in output.root.glob("*/**/*") if output.segment == path.stem]:
        copy_path = shutil.copytree if path.is_dir() else shutil.copy
        copy_path(path, path.with_stem("second"))
    options = {"allow_flags": "all", "max_frames": 1}
    with pytest.raises(InputError, match="no prediction of any frame"):
        splatlabel.score(output.root, depth_directory, **options)
    shutil.copytree(depth_directory, tmp_path / "by_scan" / output.segment)
    with pytest.raises(InputError, match="1 of 2 frames have no prediction, such as second/"):
        splatlabel.score(output.root, tmp_path / "by_scan", **options)
    result = splatlabel.score(output.root, tmp_path / "by_scan", allow_missing=True, **options)
    assert result.scans["second"] == {"frames": 0, "missing_frames": 1}
