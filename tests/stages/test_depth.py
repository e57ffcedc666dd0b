import shutil
import sys

import cv2
import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from splatlabel.common.errors import InputError
from splatlabel.common.image import codecs
from splatlabel.common.models import registry
from splatlabel.common.models.prompt import fill_prompt, mask_invalid_fill
from splatlabel.common.scan.lidar import Lidar
from splatlabel.stages.depth import STAGE, DepthSettings, models
from splatlabel.stages.depth.models import guided, promptda
from tests.support import random_weights
from tests.support.stage_harness import PINHOLE, StageHarness, compute_plane_depth_m, create_camera_at

RGB = np.random.default_rng(0).integers(0, 256, (126, 168, 3), np.uint8)
PLANE_DEPTH_M = compute_plane_depth_m(create_camera_at().scale_to_size(64, 48), np.array([0.0, 0.7, 0.7]), 1.5)


def create_lidar(depth_m, confidence=2):
    return Lidar(np.array(depth_m, np.float32), np.full(np.shape(depth_m), confidence, np.uint8))


@pytest.fixture(scope="module")
def tiny_checkpoint(tmp_path_factory):
    checkpoint = tmp_path_factory.mktemp("tiny-promptda")
    random_weights.create_promptda("tiny").save_pretrained(checkpoint)
    return checkpoint


def run_promptda(checkpoint, prompts_m, precision="full"):
    rgb = torch.from_numpy(RGB).expand(len(prompts_m), -1, -1, -1)
    with torch.inference_mode():
        model = promptda.load_network(str(checkpoint), "main", "cpu", half=precision == "half")
        return model(rgb, torch.tensor(np.array(prompts_m)))


def test_prompt_fills_holes_and_low_confidence_pixels():
    lidar = create_lidar(PLANE_DEPTH_M)
    lidar.depth_m[10:14, 20:30] = 14
    lidar.confidence[10:14, 20:30] = 0
    lidar.depth_m[30, 30] = 0
    prompt_m = fill_prompt(lidar)
    np.testing.assert_array_equal(prompt_m[lidar.measured_mask], PLANE_DEPTH_M[lidar.measured_mask])
    np.testing.assert_allclose(prompt_m, PLANE_DEPTH_M, rtol=0.05)


def test_masks_fill_nearer_than_low_confidence_depth():
    lidar = create_lidar(np.full((48, 64), 2))
    lidar.depth_m[10:40, 10:30] = 9  # an open doorway
    lidar.confidence[10:40, 10:30] = 0
    lidar.confidence[10:40, 40:60] = 0
    depth_m = mask_invalid_fill(fill_prompt(lidar), lidar)
    assert (depth_m[13:37, 13:27] == 0).all()
    np.testing.assert_allclose(depth_m[:, 32:], 2, rtol=1e-6)


def create_reference_promptda():
    """Return the transformers model with the original DINOv2's position interpolation, as MoGe's package has it."""
    from moge.model.dinov2.models.vision_transformer import DinoVisionTransformer

    model = random_weights.create_promptda("tiny")
    embeddings = model.backbone.embeddings
    backbone = DinoVisionTransformer(img_size=518, patch_size=14, embed_dim=32, depth=1, num_heads=2)
    assert backbone.interpolate_offset == 0.1
    backbone.pos_embed = embeddings.position_embeddings
    embeddings.interpolate_pos_encoding = backbone.interpolate_pos_encoding
    return model


def test_batched_promptda_matches_transformers_forward_with_original_position_embeddings(tiny_checkpoint):
    prompts_m = np.array([PLANE_DEPTH_M, 2 * PLANE_DEPTH_M[::-1]])
    mean = torch.tensor([0.485, 0.456, 0.406])
    std = torch.tensor([0.229, 0.224, 0.225])
    pixels = ((torch.from_numpy(RGB) / 255 - mean) / std).permute(2, 0, 1)[None]
    for prompt_m, actual_m in zip(prompts_m, run_promptda(tiny_checkpoint, prompts_m), strict=True):
        inputs = {"pixel_values": pixels, "prompt_depth": torch.tensor(prompt_m)[None, None]}
        expected_m = create_reference_promptda()(**inputs).predicted_depth[0]
        without_offset_m = random_weights.create_promptda("tiny")(**inputs).predicted_depth[0]
        assert actual_m.std() > 0.01
        torch.testing.assert_close(actual_m, expected_m, atol=1e-4, rtol=0)
        assert (actual_m - expected_m).abs().mean() < 0.1 * (actual_m - without_offset_m).abs().mean()


def test_half_precision_does_not_quantise_depth(tiny_checkpoint):
    half_m, full_m = (run_promptda(tiny_checkpoint, [4 * PLANE_DEPTH_M], precision) for precision in ("half", "full"))
    assert 0 < (half_m - full_m).abs().mean() < 0.002
    assert len(half_m.unique()) > 0.9 * half_m.numel()  # a float16 sigmoid has 1,024 values above 0.5


@pytest.mark.parametrize("bias", [-30, 30])
def test_saturated_depth_is_zero(tmp_path, bias):
    model = random_weights.create_promptda("tiny")
    model.head.conv3.bias.data.fill_(bias)
    model.save_pretrained(tmp_path)
    assert not run_promptda(tmp_path, [PLANE_DEPTH_M]).any()


@pytest.mark.parametrize("model", ["guided", "tiny"])
def test_empty_and_constant_prompts_give_no_nan(tiny_checkpoint, tmp_path, model):
    harness = StageHarness(tmp_path)
    flat_m = np.full((48, 64), 1.5)
    lidars = [create_lidar(0 * flat_m), create_lidar(flat_m), create_lidar(flat_m, confidence=0)]
    harness.stub_select_stage([(create_camera_at(), RGB, lidar) for lidar in lidars])
    harness.run("depth", model=str(tiny_checkpoint) if model == "tiny" else model, network_size=168)
    empty_m, constant_m, low_confidence_m = harness.read_images("depth", "depth", codecs.decode_depth)
    assert not empty_m.any()
    assert not low_confidence_m.any()
    np.testing.assert_allclose(constant_m, 1.5, atol=0.011)


@pytest.mark.parametrize("up", [(0, -1, 0), (1, 0, 0), (0, 1, 0), (-1, 0, 0)])
def test_network_receives_upright_image_and_prompt(monkeypatch, tmp_path, up):
    def run_fake_network(rgb, prompt_m):
        assert rgb[0, 0].float().mean() > rgb[0, -1].float().mean() + 100
        assert prompt_m[0, 0].min() > prompt_m[0, -1].max()
        return torch.nn.functional.interpolate(prompt_m[None], rgb.shape[1:3], mode="bilinear")[0]

    monkeypatch.setattr(promptda, "load_network", lambda *_, **__: run_fake_network)
    harness = StageHarness(tmp_path)
    up_component = PINHOLE.compute_rays() @ up
    rgb = np.dstack([128 + 200 * up_component] * 3).astype(np.uint8)
    harness.stub_select_stage(
        [(create_camera_at(), rgb, create_lidar(cv2.resize(2 + up_component, (64, 48))))], world_up=up
    )
    harness.run("depth", model="fake", network_size=168)
    np.testing.assert_allclose(
        harness.read_images("depth", "depth", codecs.decode_depth)[0], 2 + up_component, atol=0.01
    )


def test_rejects_wrong_weights_unless_lidar_check_is_disabled(tiny_checkpoint, tmp_path):
    harness = StageHarness(tmp_path)
    harness.stub_select_stage([(create_camera_at(), RGB, create_lidar(PLANE_DEPTH_M))])
    with pytest.raises(InputError, match=r"high-confidence LiDAR by a median of \d+%.*--preset offline"):
        harness.run("depth", model=str(tiny_checkpoint), network_size=168)
    result = harness.run("depth", model=str(tiny_checkpoint), network_size=168, check_against_lidar=False)
    assert result["flags"] == ["depth_unchecked"]


@pytest.mark.parametrize("corruption", ["missing tensor", "truncated", "no file"])
def test_rejects_incomplete_checkpoint(tiny_checkpoint, tmp_path, corruption):
    path = shutil.copytree(tiny_checkpoint, tmp_path / "weights") / "model.safetensors"
    if corruption == "missing tensor":
        save_file({name: value.clone() for name, value in load_file(path).items() if "conv3" not in name}, path)
    elif corruption == "truncated":
        path.write_bytes(path.read_bytes()[:-100])
    else:
        path.unlink()
    with pytest.raises(InputError, match="--preset offline"):
        run_promptda(path.parent, [PLANE_DEPTH_M])


def test_input_size_is_multiple_of_patch_size():
    sizes = [promptda.compute_input_size(*size, 1008) for size in ((640, 480), (720, 960), (1920, 1000))]
    assert sizes == [(1008, 756), (756, 1008), (1008, 532)]


def test_guided_upsampling_aligns_depth_edge_with_colour_edge():
    is_foreground = np.add.outer(np.arange(192) * 0.3, np.arange(256)) < 150
    true_depth_m = np.where(is_foreground, 1, 2).astype(np.float32)
    lidar = create_lidar(
        cv2.GaussianBlur(cv2.resize(true_depth_m, (64, 48), interpolation=cv2.INTER_AREA), (0, 0), 0.7)
    )
    rgb = np.where(is_foreground[..., None], (200, 60, 50), (60, 90, 180)).astype(np.uint8)
    depth_m = guided.upsample_depth(rgb, lidar)
    assert abs(depth_m - true_depth_m).mean() < 0.1 * abs(cv2.resize(lidar.depth_m, (256, 192)) - true_depth_m).mean()


def test_guided_upsampling_does_not_copy_texture_into_plane():
    depth_m = guided.upsample_depth(RGB, create_lidar(PLANE_DEPTH_M))
    true_depth_m = compute_plane_depth_m(create_camera_at(), np.array([0.0, 0.7, 0.7]), 1.5)
    np.testing.assert_allclose(depth_m[2:-2], true_depth_m[2:-2], atol=0.001)


TOY_MODEL_SOURCE = """
def predict_depth(views, frames, settings, device):
    for frame in frames:
        yield frame, 1.02 * views.read_lidar(frame).depth_m
"""


def test_new_model_needs_only_module_and_registry_entry(monkeypatch, request, tmp_path):
    (tmp_path / "toy.py").write_text(TOY_MODEL_SOURCE)
    monkeypatch.setattr(models, "__path__", [*models.__path__, str(tmp_path)])
    request.addfinalizer(lambda: sys.modules.pop(f"{models.__name__}.toy", None))
    spec = registry.ModelSpec(name="toy", setting_pattern="toy", layer="toy_depth")
    monkeypatch.setitem(registry.MODELS_BY_STAGE, "depth", (spec, *registry.DEPTH_MODELS))
    harness = StageHarness(tmp_path)
    harness.stub_select_stage([(create_camera_at(), RGB, create_lidar(PLANE_DEPTH_M))])
    result = harness.run("depth", model="toy")
    assert result["method"] == "toy"
    assert result["off_lidar_percent"] == pytest.approx(2, abs=0.001)
    (depth_m,) = harness.read_images("depth", "depth", codecs.decode_depth)
    np.testing.assert_allclose(depth_m, 1.02 * PLANE_DEPTH_M, atol=0.0011)
    assert STAGE.get_model_revision(DepthSettings(model="toy"), "", "7") == "toy"
