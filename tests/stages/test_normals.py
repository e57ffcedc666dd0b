import numpy as np
import pytest
import torch

from splatlabel.common.errors import InputError
from splatlabel.common.image import codecs
from splatlabel.common.scan.lidar import Lidar
from splatlabel.stages.normals.models import moge
from tests.support import random_weights
from tests.support.stage_harness import (
    PINHOLE,
    StageHarness,
    compute_angles_degrees,
    compute_plane_depth_m,
    create_camera_at,
)


def create_abbreviated_config():
    """Return a configuration with the scalar options and the identity input blocks that upstream accepts."""
    config = random_weights.create_moge_config("small")
    config["encoder"]["intermediate_layers"] = 3
    config["neck"] |= {"num_res_blocks": 1, "dim_out": [None] * 5}
    config["normal_head"]["dim_in"] = [384, None, 128, None, 32]
    config["mask_head"] |= {"dim_in": None, "num_res_blocks": 0}
    return config


@pytest.mark.parametrize("size", ["small", "large", "abbreviated"])
def test_moge_matches_upstream_on_random_weights(tmp_path, size):
    from moge.model.v2 import MoGeModel

    config = create_abbreviated_config() if size == "abbreviated" else random_weights.create_moge_config(size)
    config |= {"points_head": config["normal_head"], "scale_head": {"dims": [config["encoder"]["dim_out"], 8, 1]}}
    torch.manual_seed(0)
    upstream = MoGeModel(**config).eval()
    # Upstream initialises many tensors to 0 or 1, which would hide two of them being swapped.
    for parameter in upstream.parameters():
        parameter.data += 0.01 * torch.randn_like(parameter)
    upstream.encoder.backbone.pos_embed.data *= 10
    random_weights.save_moge(tmp_path, config, upstream)
    model = moge.load_network(str(tmp_path), "main", "cpu")
    (tmp_path / "model.pt").unlink()
    cases = [((2, 3, 90, 120), 48), ((1, 3, 130, 70), 40)] + [((1, 3, 64, 64), 37 * 37)] * (size == "small")
    for shape, token_count in cases:
        image = torch.rand(shape)
        with torch.inference_mode():
            expected = upstream(image, token_count)
            normals, validity_logits = model(image, token_count)
        assert expected["normal"].std((0, 1, 2)).min() > 0.005
        torch.testing.assert_close(normals.permute(0, 2, 3, 1), expected["normal"], atol=1e-4, rtol=0)
        torch.testing.assert_close(validity_logits[:, 0].sigmoid(), expected["mask"], atol=1e-4, rtol=0)


def create_floor_harness(monkeypatch, directory, up, sign):
    """Return a harness with one view of a floor, and the floor's normal. The fake model requires upright input."""

    def run_fake_network(image, _token_count):
        assert image[0, :, 0].mean() > image[0, :, -1].mean() + 0.4
        facing_normals = sign * torch.tensor([0, -0.6, -0.8])[None, :, None, None].expand(image.shape)
        validity_logits = torch.ones_like(image[:, :1])
        validity_logits[..., :4, :] = -1
        return facing_normals, validity_logits

    monkeypatch.setattr(moge, "load_network", lambda *_, **__: run_fake_network)
    harness = StageHarness(directory)
    floor_normal = np.array([0, 0, 0.8]) - 0.6 * np.array(up)
    depth_m = compute_plane_depth_m(create_camera_at().scale_to_size(64, 48), floor_normal, 1.5)
    rgb = np.dstack([128 + 200 * PINHOLE.compute_rays() @ up] * 3).astype(np.uint8)
    lidar = Lidar(depth_m, np.full(depth_m.shape, 2, np.uint8))
    harness.stub_select_stage([(create_camera_at(), rgb, lidar)], world_up=up)
    return harness, floor_normal


@pytest.mark.parametrize("up", [(0, -1, 0), (1, 0, 0), (0, 1, 0), (-1, 0, 0)])
def test_normals_are_in_sensor_frame_and_point_away_from_camera(monkeypatch, tmp_path, up):
    harness, floor_normal = create_floor_harness(monkeypatch, tmp_path, up, 1)
    assert harness.run("normals", model="fake")["off_lidar_degrees"] < 1
    (normals,) = harness.read_images("normals", "normals", codecs.decode_normals)
    valid_mask = normals.any(-1)
    assert compute_angles_degrees(normals[valid_mask], floor_normal).max() < 0.5
    # The fake model masks the top rows of the upright image.
    assert (PINHOLE.compute_rays() @ up)[~valid_mask].min() > 0.35


def test_rejects_flipped_normals_unless_lidar_check_is_disabled(monkeypatch, tmp_path):
    harness, _ = create_floor_harness(monkeypatch, tmp_path, (0, -1, 0), -1)
    with pytest.raises(InputError, match="high-confidence LiDAR by a median of 180 degrees"):
        harness.run("normals", model="fake")
    assert harness.run("normals", model="fake", check_against_lidar=False)["flags"] == ["normals_unchecked"]


@pytest.mark.parametrize("corruption", ["no normal head", "other decoder", "missing tensor", "truncated", "text"])
def test_rejects_invalid_checkpoint(weights_directory, tmp_path, corruption):
    checkpoint = torch.load(weights_directory / "moge" / "model.pt")
    path = tmp_path / "model.pt"
    if corruption == "no normal head":
        del checkpoint["model_config"]["normal_head"]
    elif corruption == "other decoder":
        checkpoint["model_config"]["neck"]["res_block_in_norm"] = "layer_norm"
    elif corruption == "missing tensor":
        del checkpoint["model"]["encoder.backbone.norm.bias"]
    torch.save(checkpoint, path)
    if corruption in ("truncated", "text"):
        path.write_bytes(path.read_bytes()[:5000] if corruption == "truncated" else b"version https://git-lfs")
    with pytest.raises(InputError, match=r"MoGe-2 checkpoint.*--preset offline"):
        moge.load_network(str(path), "main", "cpu")
