"""The GPU inference path, as far as it can be tested on the CPU and the meta device."""

import subprocess
import sys

import numpy as np
import pytest
import torch

from splatlabel.common.errors import InputError
from splatlabel.common.image import codecs
from splatlabel.common.models import inference
from splatlabel.common.models.prompt import compute_min_fill_depth, mask_invalid_fill
from splatlabel.common.scan.lidar import Lidar
from splatlabel.stages.depth.models import promptda
from splatlabel.stages.depth.models.promptda_network import PromptDA
from splatlabel.stages.normals.models import moge
from splatlabel.stages.normals.models.moge_network import MoGe, apply_replicate_padding
from tests.support import random_weights

RNG = np.random.default_rng(0)


def create_requests(rot90_counts):
    return [
        inference.InferenceRequest(tag=index, images=(np.full((2, 3), index, np.float32),), rot90_count=rot90_count)
        for index, rot90_count in enumerate(rot90_counts)
    ]


def test_batches_overlap_and_are_grouped_by_rotation():
    events = []

    def predict_batch(rot90_count, images):
        events.append((rot90_count, images[:, 0, 0].tolist()))
        return images, images

    for tag, pixels in inference.run_batches(
        predict_batch, create_requests([0, 1, 0, 0, 1]), stage="depth", device="cpu", batch_size=2
    ):
        assert (pixels == tag).all()
        events.append(tag)
    assert events == [(0, [0, 2]), (1, [1, 4]), 0, 2, (0, [3]), 1, 4, 3]


@pytest.mark.parametrize("stage", ["depth", "normals"])
def test_rejects_non_finite_output(stage):
    rgb = np.zeros((28, 42, 3), np.uint8)
    prompt_m = np.ones((4, 6), np.float32)
    model = random_weights.create_promptda("tiny")
    model.head.conv3.bias.data.fill_(torch.nan)

    def predict_batch(rot90_count, rgb, prompt_m):
        if stage == "depth":
            return promptda.predict_batch(PromptDA(model), rot90_count, rgb, prompt_m, prompt_m)
        return moge.predict_batch(
            lambda image, _: (image * torch.nan, image[:, :1] * torch.nan), rot90_count, rgb, token_count=16
        )

    request = inference.InferenceRequest(tag=0, images=(rgb, prompt_m), rot90_count=0)
    with pytest.raises(InputError, match=f"not finite.*{stage}.precision=full"):
        list(inference.run_batches(predict_batch, [request], stage=stage, device="cpu", batch_size=1))


@pytest.mark.parametrize("rot90_count", range(4))
def test_device_depth_encoding_matches_host_encoding(rot90_count):
    lidar = Lidar(RNG.uniform(20, 40, (16, 32)).astype(np.float32), RNG.integers(0, 3, (16, 32), np.uint8))
    depth_m = RNG.uniform(0, 70, (63, 126)).astype(np.float32)  # some pixel centres are nearest-neighbour ties
    images = (torch.from_numpy(image)[None] for image in (depth_m, lidar.depth_m, compute_min_fill_depth(lidar)))
    depth_mm, _ = promptda.predict_batch(lambda image, _: image, rot90_count, *images)
    expected_mm = codecs.decode_single_channel(codecs.encode_depth(mask_invalid_fill(depth_m, lidar)))
    np.testing.assert_array_equal(depth_mm[0].numpy(), expected_mm, strict=True)


def test_device_normal_encoding_matches_host_encoding():
    facing_normals = torch.nn.functional.normalize(torch.randn(1, 3, 20, 30), dim=1)
    codes, normals = moge.predict_batch(
        lambda *_: (facing_normals, facing_normals[:, :1]), 0, torch.zeros(1, 20, 30, 3), token_count=16
    )
    np.testing.assert_array_equal(codes[0].numpy(), codecs.decode_rgb(codecs.encode_normals(normals[0].numpy())))
    assert (codes[facing_normals[:, 0] < 0] == 128).all()


@pytest.mark.parametrize("stage", ["depth", "normals"])
def test_half_precision_keeps_float16_and_channels_last_without_synchronising(monkeypatch, stage):
    """Meta tensors have no data, so any operation that would synchronise with the device raises."""
    rgb = torch.empty(2, 56, 84, 3, dtype=torch.uint8, device="meta")
    prompt_m = torch.empty(2, 6, 8, device="meta")
    with torch.device("meta"):
        model = (
            random_weights.create_promptda("tiny")
            if stage == "depth"
            else MoGe(random_weights.create_moge_config("small"))
        )
    module = promptda if stage == "depth" else moge
    layer_calls = []
    monkeypatch.setattr(module, "read_checkpoint", lambda *_: model)
    network = module.load_network.__wrapped__("fake", "main", "meta", half=True)
    for layer in model.modules():
        if isinstance(layer, torch.nn.Linear | torch.nn.Conv2d | torch.nn.ConvTranspose2d):
            layer.register_forward_hook(lambda layer, inputs, _: layer_calls.append((layer.weight, inputs[0].dtype)))
    with torch.inference_mode():
        if stage == "depth":
            pixels, output = promptda.predict_batch(network, 1, rgb, prompt_m, prompt_m)
        else:
            pixels, output = moge.predict_batch(network, 1, rgb, token_count=24)
    assert (pixels.shape[:3], output.dtype) == (rgb.shape[:3], torch.float32)
    assert all(weight.dtype == dtype for weight, dtype in layer_calls)
    assert [dtype for _, dtype in layer_calls].count(
        torch.float32
    ) == 2  # the last layer of two frames, or of two heads
    assert all(weight.stride(1) == 1 for weight, _ in layer_calls)


def test_channels_last_padding_matches_torch_padding():
    features = torch.randn(2, 4, 5, 6).contiguous(memory_format=torch.channels_last)
    actual = apply_replicate_padding(features)
    expected = torch.nn.functional.pad(features, (1,) * 4, mode="replicate")
    assert torch.equal(actual, expected)
    assert actual.is_contiguous(memory_format=torch.channels_last)


def test_batch_size_is_capped_by_cuda_index_range():
    assert [inference.compute_batch_size("cuda", size, token_count=3888) for size in (8, 256)] == [8, 32]
    assert inference.compute_batch_size("cpu", 8, token_count=3888) == 1


def test_stage_modules_do_not_import_torch():
    code = "import sys, splatlabel.stages.depth.stage, splatlabel.stages.normals.stage; print('torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "False\n"


def test_padded_batches_have_one_size_and_yield_each_frame_once():
    batch_sizes = []

    def predict_batch(_rot90_count, images):
        batch_sizes.append(len(images))
        return images, images

    requests = [inference.InferenceRequest(tag=i, images=(np.full((2, 3), i),), rot90_count=0) for i in range(4)]
    results = inference.run_batches(
        predict_batch, requests, stage="depth", device="cpu", batch_size=3, pad_batches=True
    )
    assert [(tag, pixels[0, 0]) for tag, pixels in results] == [(0, 0), (1, 1), (2, 2), (3, 3)]
    assert batch_sizes == [3, 3]
