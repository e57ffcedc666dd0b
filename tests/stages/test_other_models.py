"""Transformers depth models, plugins and precomputed images."""

import json
import sys

import cv2
import numpy as np
import pytest
import transformers

import splatlabel
from splatlabel.catalog.blueprint import ViewerLayout
from splatlabel.common.errors import InputError
from splatlabel.common.image import codecs
from splatlabel.common.layers.registry import find_layer
from splatlabel.common.models import plugins, registry
from splatlabel.common.pipeline import artifacts
from splatlabel.common.rrd.writer import write_layer
from splatlabel.common.scan.image_table import ImageTableReader
from splatlabel.common.scan.lidar import Lidar
from splatlabel.common.storage import keys
from splatlabel.stages import depth
from splatlabel.stages.depth.lidar_alignment import align_globally, align_locally
from splatlabel.stages.depth.models import transformers as transformers_model
from splatlabel.stages.publish.layers import make_version_chunk
from tests.support import random_weights
from tests.support.stage_harness import (
    PINHOLE,
    StageHarness,
    compute_angles_degrees,
    compute_plane_depth_m,
    create_camera_at,
)

UP_VECTORS = [(0, -1, 0), (1, 0, 0), (0, 1, 0), (-1, 0, 0)]
PLANE_NORMAL = np.array([0.36, 0.48, 0.8])
PLANE_DEPTH_M = compute_plane_depth_m(create_camera_at(), PLANE_NORMAL, 1.5)
SCENE_DEPTH_M = PLANE_DEPTH_M.copy()
SCENE_DEPTH_M[30:90, 45:100] *= 0.6


def create_lidar(depth_m):
    return Lidar(cv2.resize(depth_m, (64, 48), interpolation=cv2.INTER_AREA), np.full((48, 64), 2, np.uint8))


def create_harness(directory, up=UP_VECTORS[0]):
    """Return a harness with one view of the plane, whose grey level is proportional to inverse depth."""
    harness = StageHarness(directory)
    rgb = np.dstack([250 / PLANE_DEPTH_M] * 3).astype(np.uint8)
    harness.stub_select_stage([(create_camera_at(), rgb, create_lidar(PLANE_DEPTH_M))], world_up=up)
    return harness


def read_depth_error(harness):
    (depth_m,) = harness.read_images("depth", "depth", codecs.decode_depth)
    return abs(depth_m / PLANE_DEPTH_M - 1).mean()


@pytest.mark.parametrize("prediction", [SCENE_DEPTH_M, 40 * SCENE_DEPTH_M - 7, 3 / SCENE_DEPTH_M + 0.5])
def test_global_alignment_recovers_metres_despite_outliers(prediction):
    lidar = create_lidar(SCENE_DEPTH_M)
    lidar.depth_m[:, 48:] *= 2  # a mirror, in a quarter of the image
    np.testing.assert_allclose(align_globally(prediction, lidar), SCENE_DEPTH_M, rtol=0.005)


def test_local_alignment_removes_low_frequency_error_and_preserves_edges():
    distorted_m = SCENE_DEPTH_M * (1 + 0.04 * np.sin(np.arange(168, dtype=np.float32) / 25))
    distorted_m[30:90, 45:100] *= 1.06
    distorted_m[:5, :5] = 0
    depth_m = align_locally(distorted_m, create_lidar(SCENE_DEPTH_M))
    assert (depth_m > 0).tolist() == (distorted_m > 0).tolist()
    errors = abs(depth_m / SCENE_DEPTH_M - 1)[depth_m > 0]
    assert errors.mean() < 0.003
    assert errors.max() < 0.03


def test_frame_without_measurements_has_no_aligned_depth():
    lidar = create_lidar(0 * SCENE_DEPTH_M)
    assert not align_locally(align_globally(SCENE_DEPTH_M, lidar), lidar).any()


@pytest.fixture(scope="module")
def monocular_checkpoint(tmp_path_factory):
    checkpoint = tmp_path_factory.mktemp("checkpoints") / "Tiny-V2.hf"
    options = random_weights.create_promptda("tiny").config.to_dict()
    names = ("backbone_config", "reassemble_hidden_size", "neck_hidden_sizes", "fusion_hidden_size")
    config = transformers.DepthAnythingConfig(**{name: options[name] for name in names})
    transformers.DepthAnythingForDepthEstimation(config).save_pretrained(checkpoint)
    processor = {"image_processor_type": "DPTImageProcessor", "size": {"height": 84, "width": 84}}
    processor |= {"keep_aspect_ratio": True, "ensure_multiple_of": 14}
    (checkpoint / "preprocessor_config.json").write_text(json.dumps(processor))
    return checkpoint


def test_transformers_model_with_random_weights_runs_and_fails_the_lidar_check(monocular_checkpoint, tmp_path):
    harness = create_harness(tmp_path)
    with pytest.raises(InputError, match="differs from the high-confidence LiDAR"):
        harness.run("depth", model=str(monocular_checkpoint))
    result = harness.run("depth", model=str(monocular_checkpoint), check_against_lidar=False)
    assert (result["method"], result["layer"]) == ("transformers", "model_depth_tiny_v2_hf")


@pytest.mark.parametrize("up", UP_VECTORS)
def test_transformers_output_is_rotated_back_and_aligned(monocular_checkpoint, monkeypatch, tmp_path, up):
    def run_fake_network(pixel_values):
        assert (pixel_values.shape[2] > pixel_values.shape[3]) == (up[0] != 0)
        return transformers.modeling_outputs.DepthEstimatorOutput(predicted_depth=pixel_values[:, 0] + 5)

    processor, _ = transformers_model.load_network(str(monocular_checkpoint), "main", "cpu")
    monkeypatch.setattr(transformers_model, "load_network", lambda *_: (processor, run_fake_network))
    harness = create_harness(tmp_path, up)
    harness.run("depth", model=str(monocular_checkpoint))
    assert read_depth_error(harness) < 0.004


def test_fine_tuned_promptda_directory_is_still_promptda(tmp_path):
    random_weights.create_promptda("tiny").save_pretrained(tmp_path / "tuned")
    settings = {"model": str(tmp_path / "tuned"), "network_size": 56, "check_against_lidar": False}
    result = create_harness(tmp_path).run("depth", **settings)
    assert (result["method"], result["layer"]) == ("promptda", None)


PLUGIN_SOURCE = """
import numpy as np

class Depth:
    def __init__(self, device):
        assert device == "cpu"

    def predict(self, rgb, pinhole, lidar_m):
        assert rgb.shape[1::-1] == pinhole.size
        return lidar_m

class Normals(Depth):
    def predict(self, rgb, pinhole):
        # Inverse depth is linear in the ray, with the plane's normal as coefficients.
        normal = np.linalg.lstsq(pinhole.compute_rays().reshape(-1, 3), rgb[..., 0].ravel())[0]
        return np.broadcast_to(-normal, (8, 8, 3))
"""


@pytest.fixture
def plugin_path(tmp_path, monkeypatch):
    """Install a package whose entry points are both named `promptda`, and yield its module's path."""
    metadata_directory = tmp_path / "site" / "lab_models-1.0.dist-info"
    metadata_directory.mkdir(parents=True)
    (metadata_directory / "METADATA").write_text("Name: lab-models\nVersion: 1.0\n")
    (metadata_directory / "entry_points.txt").write_text(
        "[splatlabel.depth]\npromptda = lab_models:Depth\nbroken = lab_models:Absent\n"
        "[splatlabel.normals]\npromptda = lab_models:Normals\n"
    )
    path = tmp_path / "site" / "lab_models.py"
    path.write_text(PLUGIN_SOURCE)
    monkeypatch.syspath_prepend(path.parent)
    yield path
    sys.modules.pop("lab_models", None)
    plugins.create_plugin.cache_clear()


@pytest.mark.parametrize("up", UP_VECTORS)
def test_plugins_get_upright_inputs_and_their_own_layers(plugin_path, tmp_path, up):
    harness = create_harness(tmp_path, up)
    assert harness.run("depth", model="plugin:promptda")["layer"] == "model_depth_promptda"
    assert read_depth_error(harness) < 0.002
    with pytest.raises(InputError, match=r"1[78]\d degrees.*normals\.signs"):
        harness.run("normals", model="plugin:promptda")
    assert harness.run("normals", model="plugin:promptda", signs="---")["layer"] == "model_normals_promptda"
    (normals,) = harness.read_images("normals", "normals", codecs.decode_normals)
    assert normals.shape[1::-1] == PINHOLE.size
    assert compute_angles_degrees(normals, PLANE_NORMAL).max() < 1


def test_plugin_id_follows_its_source_and_doctor_reports_it(plugin_path, cli):
    first_id = plugins.compute_plugin_id("depth", "plugin:promptda")
    plugin_path.write_text(PLUGIN_SOURCE + "THRESHOLD = 2\n")
    assert plugins.compute_plugin_id("depth", "plugin:promptda") != first_id
    for name, exit_code, phrase in (
        ("promptda", 0, "lab-models==1.0"),
        ("absent", 2, "installed: broken, promptda"),
        ("broken", 2, "lab_models:Absent"),
    ):
        result = cli("doctor", "weights", "--preset=offline", f"--set=depth.model=plugin:{name}")
        assert (result.exit_code, phrase in result.out) == (exit_code, True), result.out


@pytest.fixture
def image_harness(tmp_path):
    """A harness whose frame is named `rgb/0007.jpg`, with the empty directory `images`."""
    harness = create_harness(tmp_path)
    select_files = harness.manifests["select"].files
    names_json = json.dumps({harness.frames[0].time_ns: "rgb/0007.jpg"})

    def write_names(job):
        job.create_output_path(artifacts.FRAME_NAMES).write_text(names_json)
        return {"world_up": UP_VECTORS[0]}

    harness.run("select", write_names)
    harness.manifests["select"].files.update(select_files)
    (tmp_path / "images").mkdir()
    return harness


def test_relative_images_need_alignment_and_their_content_is_the_revision(image_harness, tmp_path):
    model = f"images:{tmp_path / 'images'}"
    (tmp_path / "images/bench").mkdir()
    np.save(tmp_path / "images/bench/7.npy", np.where(PLANE_DEPTH_M > 2.9, np.nan, 9 / PLANE_DEPTH_M)[None])
    with pytest.raises(InputError, match=r"depth\.alignment=local"):
        image_harness.run("depth", model=model)
    assert image_harness.run("depth", model=model, alignment="global")["off_lidar_percent"] < 0.5

    def get_revision():
        return depth.STAGE.get_model_revision(depth.DepthSettings(model=model), "recorded", "bench")

    first_revision = get_revision()
    np.save(tmp_path / "images/other_scan.npy", PLANE_DEPTH_M)
    assert get_revision() == first_revision
    np.save(tmp_path / "images/bench/7.npy", PLANE_DEPTH_M[None])
    assert get_revision() != first_revision


@pytest.mark.parametrize(
    ("files", "phrase"),
    [
        ({"8.png": codecs.encode_depth(PLANE_DEPTH_M)}, "no .png or .npy file for the frame 0007.jpg"),
        ({"0007.png": b"", "7.npy": b""}, "0007.png: it and 7.npy are of the same frame"),
        ({"0007.jpg.png": b"text"}, "0007.jpg.png: not a readable image"),
        ({"7.npy": b""}, "7.npy: "),
        ({"7.png": codecs.encode_depth(PLANE_DEPTH_M.T.copy())}, r"7.png: its shape is \(168, 126\)"),
    ],
)
def test_rejects_invalid_images(image_harness, tmp_path, files, phrase):
    for name, content in files.items():
        (tmp_path / "images" / name).write_bytes(content)
    with pytest.raises(InputError, match=phrase):
        image_harness.run("depth", model=f"images:{tmp_path / 'images'}")


def test_black_pixels_of_precomputed_normals_are_invalid(image_harness, tmp_path):
    codes = codecs.quantise_normals(np.tile(np.float32(PLANE_NORMAL), (*PLANE_DEPTH_M.shape, 1)))
    codes[:10] = 0
    (tmp_path / "images/7.png").write_bytes(codecs.encode_png(codes))
    image_harness.run("normals", model=f"images:{tmp_path / 'images'}")
    (normals,) = image_harness.read_images("normals", "normals", codecs.decode_normals)
    assert not normals[:10].any()
    assert compute_angles_degrees(normals[10:], PLANE_NORMAL).max() < 1


@pytest.mark.parametrize("model", ["lab/promptda", "images:../moge_normals/", "plugin:splat", "images:深度", "a" * 300])
def test_layer_of_any_model_is_valid_and_collides_with_no_fixed_layer(model):
    layer = find_layer(registry.make_layer_name("depth", model))
    assert (layer.model_stage, layer.model, len(layer.name) < 100) == ("depth", None, True)


def test_precomputed_images_are_published_exported_and_removed_when_stale(output, corpus, cli, tmp_path):
    tables = {stage: ImageTableReader(output.get_file_path(stage, "wide.parquet")) for stage in ("depth", "render")}
    for stage, column in (("depth", "depth"), ("render", "normals")):
        (tmp_path / f"my {column}").mkdir()
        for frame in output.load_selected_frames():
            (tmp_path / f"my {column}/{frame.time_ns}.png").write_bytes(tables[stage].read(frame.time_ns, column))
    stale_path = output.root / keys.get_layer_key("model_depth_earlier", output.segment)
    foreign_path = output.root / keys.get_layer_key("model_depth_foreign", output.segment)
    for path in (stale_path, foreign_path):
        path.parent.mkdir()
    write_layer(stale_path, output.segment, [make_version_chunk("model_depth_earlier", "0")])
    foreign_path.write_text("another program's file")
    fixed_layers = set(output.read_record("publish")["facts"]["layers"]) - {"guided_depth"}

    options = [f"--set={stage}.model=images:{tmp_path}/my {stage}" for stage in ("depth", "normals")]
    result = cli("run", corpus, "--out", output.root, *options)
    assert result.exit_code == 0, result.err
    model_layers = {"model_depth_my_depth", "model_normals_my_normals"}
    assert set(output.layer_paths) == fixed_layers | model_layers | {"model_depth_foreign"}
    for name in model_layers:
        image = find_layer(name).images[0]
        component = "EncodedDepthImage:blob" if image.encoding == "depth" else "EncodedImage:blob"
        assert len(output.open_layer(name).read_blobs(image.entity, component)) == len(output.load_selected_frames())
    (depth_layer,) = ViewerLayout.from_layers(set(output.layer_paths) - {"model_depth_foreign"})._depth_layers
    assert depth_layer.name == "model_depth_my_depth"
    assert cli("run", corpus, "--out", output.root).executed_stages == []
    assert cli("export", output.root, "--out", tmp_path / "files", "--only=frames", "--allow-flag=all").exit_code == 0
    assert splatlabel.LabelDataset(output.root, target="per_frame", allow_flags="all")[0]["depth_m"].any()
