"""`render.size` and `render.frames`, which need no new fit, even after `clean`."""

import json

import cv2
import numpy as np
import pytest

import splatlabel
from splatlabel.common.image import codecs
from splatlabel.common.labels.transferred_motion import mark_measured_motion
from splatlabel.common.scan.image_table import ImageTableReader
from splatlabel.common.scan.lidar import Lidar
from splatlabel.common.scan.pixel_classes import PixelClass
from splatlabel.execution import stage_executor
from tests.support.layer_comparison import hash_layer_contents
from tests.support.runs import MINIMAL_SETTINGS, run_pipeline, simulate_minimal_scans

STAGES_FROM_RENDER = ["render", "evaluate", "publish"]


@pytest.fixture(scope="module")
def minimal_corpus(tmp_path_factory):
    return simulate_minimal_scans(tmp_path_factory.mktemp("minimal"), 1)


@pytest.fixture(scope="module")
def half_size_output(minimal_corpus, tmp_path_factory):
    """Labels at half of the camera's resolution."""
    settings = [*MINIMAL_SETTINGS, "select.label_size=64", "evaluate.max_disagreement=1"]
    options = ["--preset=offline", *(f"--set={setting}" for setting in settings)]
    return run_pipeline(minimal_corpus, tmp_path_factory.mktemp("half"), options)


def compute_sharpness(rgb):
    return cv2.Laplacian(rgb[..., 1], cv2.CV_32F).var()


def test_every_frame_is_labelled_at_the_camera_size_after_clean(half_size_output, minimal_corpus, cli, tmp_path):
    output = half_size_output.copy(tmp_path / "out")
    small_scan = splatlabel.open_scan(output.root)
    small_frames = {frame.time_ns: frame for frame in map(small_scan.read, small_scan.frames())}
    upstream_records = [output.read_record(name) for name in ("depth", "fuse", "fit")]
    assert cli("clean", output.root).exit_code == 0
    result = cli("run", minimal_corpus, "--out", output.root, "--set=render.size=128", "--set=render.frames=all")
    assert (result.exit_code, result.executed_stages) == (0, STAGES_FROM_RENDER), result.err
    assert [output.read_record(name) for name in ("depth", "fuse", "fit")] == upstream_records

    scan = splatlabel.open_scan(output.root)
    frames = list(map(scan.read, scan.frames()))
    assert len(frames) > len(small_frames)
    labels = ImageTableReader(output.get_file_path("render", "wide.parquet"))
    for frame in frames:
        assert frame.camera.pinhole.size == (128, 96)
        assert codecs.decode_depth(labels.read(frame.time_ns, "depth")).shape == frame.rgb.shape[:2] == (96, 128)
        assert (labels.get(frame.time_ns, "per_frame_mask") is None) == (frame.lidar is None)
        if small := small_frames.get(frame.time_ns):
            expected_matrix = small.camera.pinhole.scale_to_size(128, 96).to_matrix()
            np.testing.assert_allclose(frame.camera.pinhole.to_matrix(), expected_matrix, atol=1e-3)
            upsampled_rgb = cv2.resize(small.rgb, (128, 96), interpolation=cv2.INTER_CUBIC)
            assert compute_sharpness(frame.rgb) > 1.5 * compute_sharpness(upsampled_rgb)
            assert np.median(abs(frame.depth_m[::2, ::2] - small.depth_m)) < 0.03
    assert sum(frame.lidar is not None for frame in frames) > len(small_frames)
    assert splatlabel.LabelDataset(output.root, allow_flags="all")[0]["depth_m"].shape == (1, 96, 128)
    assert cli("export", output.root, "--out", tmp_path / "files", "--only=frames", "--allow-flag=all").exit_code == 0
    exported_directory = tmp_path / "files" / output.segment / "wide"
    assert len(json.loads((exported_directory / "cameras.json").read_text())) == len(frames)
    assert cv2.imread(str(next(exported_directory.glob("depth/*")))).shape[:2] == (96, 128)

    assert cli("clean", output.root, "--all").out.endswith("; 0.0 MB stay in work/\n")


def test_cleaned_segment_is_published_identically_without_a_fit(corpus, output, cli):
    expected_hashes = hash_layer_contents(output.root)
    assert cli("clean", output.root).exit_code == 0
    output.layer_paths["splat_depth"].unlink()
    assert cli("run", corpus, "--out", output.root).executed_stages == STAGES_FROM_RENDER
    assert hash_layer_contents(output.root) == expected_hashes


def test_new_fit_after_clean_rebuilds_only_its_depth_targets(half_size_output, minimal_corpus, cli, tmp_path):
    output = half_size_output.copy(tmp_path / "out")
    assert cli("clean", output.root).exit_code == 0
    result = cli("run", minimal_corpus, "--out", output.root, "--set=fit.seed=1")
    assert result.executed_stages == ["fuse", "fit", *STAGES_FROM_RENDER]


def test_single_stage_decodes_its_frames_if_it_can(half_size_output, cli, tmp_path, monkeypatch):
    output = half_size_output.copy(tmp_path / "out")
    options = ["--segment", output.segment, "--out", output.root]
    with monkeypatch.context() as patch:
        patch.setattr(stage_executor, "can_extract_images", lambda: False)
        cli("stage", "render", *options, "--set=render.size=96").assert_input_error("`splatlabel stage select` with")
    for size in (96, 80):
        assert cli("stage", "render", *options, f"--set=render.size={size}", "--force").executed_stages == ["render"]
        assert [path.name for path in output.root.glob("work/*/select/*/wide_*")] == [f"wide_chosen_{size}.parquet"]


def test_pods_render_a_cleaned_segment_without_a_fit(half_size_output, minimal_corpus, cli, tmp_path):
    output = half_size_output.copy(tmp_path / "out")
    assert cli("clean", output.root).exit_code == 0
    options = [minimal_corpus, "--out", output.root, "--batch", output.segment, "--recipe=render.size=96"]
    results = [
        cli("stage", name, *options) for name in ("select", "depth", "normals", "fuse", "fit", *STAGES_FROM_RENDER)
    ]
    assert [stage for result in results for stage in result.executed_stages] == STAGES_FROM_RENDER
    assert output.read_record("outcome")["status"] == "labelled"


def test_unchosen_frame_measures_a_moving_object_but_not_an_attached_occluder():
    classes = np.full((48, 64), PixelClass.UNMEASURED, np.uint8)
    adjacent_classes = np.zeros_like(classes)
    adjacent_classes[:, :10] = PixelClass.UNMEASURED
    splat_depth_m = np.full(classes.shape, 2, np.float32)
    depth_m = splat_depth_m.copy()
    depth_m[:, :10] = depth_m[:, 30:40] = 1
    lidar = Lidar(depth_m, np.full(classes.shape, 2, np.uint8))
    expected = classes.copy()
    expected[:, 30:40] = PixelClass.MOVING
    assert np.array_equal(mark_measured_motion(classes, [adjacent_classes], splat_depth_m, depth_m, lidar), expected)
