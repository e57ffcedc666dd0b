"""The dataset's `input="promptda"`, `make_batches` and `transform`."""

from types import SimpleNamespace

import pytest
import torch
from torch.utils.data import DataLoader

from splatlabel import InputError, LabelDataset, open_scan
from splatlabel.common.scan.views import Views
from splatlabel.dataset.promptda_input import DEFAULT_NETWORK_SIZE
from splatlabel.stages.depth import DepthSettings
from splatlabel.stages.depth.models import promptda
from tests.support.store_fixtures import copy_scan

NETWORK_SIZE = 154  # its 11x8 patches have another aspect ratio than the frames


def get_world_up(output, rot90_count):
    """Return an up vector for which the first frame needs `rot90_count` rotations."""
    camera = open_scan(output.root).frames()[0].camera
    up_camera = [(0, -1, 0), (1, 0, 0), (0, 1, 0), (-1, 0, 0)][rot90_count]
    return (camera.world_from_camera[:3, :3] @ up_camera).tolist()


@pytest.mark.parametrize("rot90_count", range(4))
def test_sample_equals_the_network_input_of_the_depth_stage(tiny_output, tmp_path, monkeypatch, rot90_count):
    world_up = get_world_up(tiny_output, rot90_count)
    network_inputs = []

    def record_inputs(rgb, prompt_m):
        network_inputs.append((rgb, prompt_m))
        return torch.ones(rgb.shape[:3])

    monkeypatch.setattr(promptda, "load_network", lambda *_, **__: record_inputs)
    job = SimpleNamespace(
        fetch_input=tiny_output.get_file_path, get_result=lambda _: SimpleNamespace(world_up=world_up)
    )
    views = Views(job)
    frames = views.get_chosen_frames("wide")[:1]
    list(promptda.predict_depth(views, frames, DepthSettings(network_size=NETWORK_SIZE), "cpu"))
    ((rgb, prompt_m),) = network_inputs

    copy_scan(tiny_output, tmp_path, "a", world_up=world_up)
    sample = LabelDataset(tmp_path, input="promptda", network_size=NETWORK_SIZE, min_trusted_share=0)[0]
    assert sample["time_ns"] == frames[0].time_ns
    assert sample["rgb"].equal(rgb[0].permute(2, 0, 1))
    assert sample["prompt_m"].equal(prompt_m)
    depth_m = torch.nn.functional.interpolate(sample["depth_m"][None], prompt_m.shape[1:], mode="nearest-exact")[0]
    assert (depth_m - prompt_m).abs()[depth_m > 0].median() < 0.05
    assert (sample["world_from_camera"][:3, 1].numpy() @ world_up) < -0.99


def test_default_network_size_is_that_of_the_depth_stage():
    assert DepthSettings().network_size == DEFAULT_NETWORK_SIZE


def test_batches_cover_the_dataset_and_stack(tiny_output, tmp_path):
    for rot90_count in (0, 1):
        copy_scan(tiny_output, tmp_path, f"s{rot90_count}", world_up=get_world_up(tiny_output, rot90_count))
    dataset = LabelDataset(tmp_path, input="promptda", network_size=NETWORK_SIZE)
    batches = dataset.make_batches(3, seed=1)
    assert sorted(index for batch in batches for index in batch) == list(range(len(dataset)))
    assert batches == dataset.make_batches(3, seed=1) != dataset.make_batches(3, seed=2)
    shapes = {batch["rgb"].shape[2:] for batch in DataLoader(dataset, batch_sampler=batches)}
    assert shapes == {(112, 154), (154, 112)}


def test_transform_is_applied_to_each_sample(tiny_output):
    def flip_rgb(sample):
        return sample | {"rgb": sample["rgb"].flip(-1)}

    (batch, *_) = DataLoader(LabelDataset(tiny_output.root, allow_flags="all", transform=flip_rgb), batch_size=2)
    assert batch["rgb"][1].equal(LabelDataset(tiny_output.root, allow_flags="all")[1]["rgb"].flip(-1))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"input": "promptda", "network_size": 100}, "a multiple of 14"),
        ({"input": "promptda", "size": (28, 28)}, "give network_size"),
        ({"input": "promptda", "camera": "ultrawide"}, "only the wide camera"),
        ({"network_size": 56}, "has no effect"),
    ],
)
def test_rejects_invalid_options(tmp_path, options, message):
    with pytest.raises(InputError, match=message):
        LabelDataset(tmp_path, **options)
