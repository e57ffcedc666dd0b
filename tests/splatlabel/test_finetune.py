"""`splatlabel finetune`, on PromptDA's architecture with tiny random weights."""

import json
import shutil

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

import splatlabel
from splatlabel.common.layers.index import DEFAULT_MIN_CONFIDENCE
from splatlabel.finetuning.network import compute_loss
from splatlabel.finetuning.options import FinetuneOptions
from splatlabel.finetuning.splits import split_frames
from splatlabel.finetuning.trainer import Trainer
from tests.support.random_weights import create_promptda

NETWORK_SIZE = 56


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    directory = tmp_path_factory.mktemp("promptda")
    create_promptda("tiny").save_pretrained(directory)
    return directory


@pytest.fixture
def finetune(cli, labelled_output, checkpoint):
    def run_finetune(output_directory, *options):
        defaults = [f"--model={checkpoint}", f"--network-size={NETWORK_SIZE}", "--steps=12", "--batch-size=2"]
        defaults += ["--checkpoint-interval=6", "--learning-rate=3e-3", "--allow-flag=all", "--workers=0"]
        return cli("finetune", labelled_output.root, "--out", output_directory, "--device=cpu", *defaults, *options)

    return run_finetune


def read_validations(output_directory):
    return json.loads((output_directory / "finetune.json").read_text())["validations"]


def test_lowers_the_loss_resumes_and_works_as_depth_model(finetune, cli, output, checkpoint, tmp_path, monkeypatch):
    tuned, resumed = tmp_path / "tuned", tmp_path / "resumed"
    result = finetune(tuned)
    assert result.exit_code == 0, result.err
    assert f"--set depth.model={tuned / 'model'}" in result.out
    initial, middle, last = read_validations(tuned)
    assert last["training_loss_mm"] < middle["training_loss_mm"]
    assert last["model"]["l1_mm"] < initial["model"]["l1_mm"]
    assert last["lidar"] == initial["lidar"]
    assert sorted(path.name for path in tuned.iterdir()) == ["checkpoint-12", "finetune.json", "model"]
    weights, initial_weights = (load_file(path / "model.safetensors") for path in (tuned / "model", checkpoint))
    position_key = "backbone.embeddings.position_embeddings"
    assert not weights[position_key].equal(initial_weights[position_key])

    run_step = Trainer._run_step

    def interrupt_at_step_8(trainer, step, samples):
        if step == 8:
            raise KeyboardInterrupt
        return run_step(trainer, step, samples)

    with monkeypatch.context() as patch:
        patch.setattr(Trainer, "_run_step", interrupt_at_step_8)
        assert finetune(resumed).exit_code == 130
    assert "resuming after step 6" in finetune(resumed).err
    torch.testing.assert_close(load_file(resumed / "model/model.safetensors"), weights)
    finetune(resumed, "--seed=1").assert_input_error("other values of seed")
    shutil.rmtree(resumed / "checkpoint-12")
    finetune(resumed, "--steps=13").assert_input_error("checkpoint-12 is missing")

    scores = [
        splatlabel.score(
            output.root, splatlabel.load_promptda(path, network_size=NETWORK_SIZE), max_frames=2, allow_flags="all"
        ).overall["l1_mm"]
        for path in (tuned / "model", checkpoint)
    ]
    assert scores[0] < scores[1]

    settings = [
        f"depth.model={tuned / 'model'}",
        f"depth.network_size={NETWORK_SIZE}",
        "depth.check_against_lidar=false",
    ]
    result = cli("stage", "depth", "--segment", output.segment, "--out", output.root, *(f"--set={s}" for s in settings))
    assert result.exit_code == 0, result.err
    assert output.read_record("depth")["settings"]["model"] == str(tuned / "model")


@pytest.mark.parametrize(
    ("option", "message"),
    [
        ("--steps=0", "--steps=0"),
        ("--network-size=1008", "--set render.size=1008"),
        ("--val-segment=other", "other is not a selected scan"),
        ("--out=s3://bucket/model", "is not a directory"),
        ("--workers=-1", "is negative"),
        ("--model=./absent", "as --model"),
        ("--seed=0", "neither empty nor a fine-tuning run"),
    ],
)
def test_rejects_invalid_options_and_a_foreign_directory(finetune, tmp_path, option, message):
    (tmp_path / "notes.txt").write_text("foreign")
    finetune(tmp_path, option).assert_input_error(message)
    assert [path.name for path in tmp_path.iterdir()] == ["notes.txt"]


def test_rejects_a_gpu_index_instead_of_ignoring_it(cli, labelled_output, tmp_path, monkeypatch):
    monkeypatch.setenv("SPLATLABEL_DEVICE", "cuda:1")
    result = cli("finetune", labelled_output.root, "--out", tmp_path, "--network-size=56", "--allow-flag=all")
    result.assert_input_error("'cuda:1'", "CUDA_VISIBLE_DEVICES")


def test_predictor_omits_a_frame_without_lidar(labelled_output, checkpoint):
    predictor = splatlabel.load_promptda(checkpoint, network_size=NETWORK_SIZE)
    with pytest.raises(splatlabel.InputError, match=r"has no LiDAR.*allow_missing=True"):
        splatlabel.score(labelled_output.root, predictor, camera="ultrawide", max_frames=1, allow_flags="all")


@pytest.mark.parametrize(
    ("splits", "validation_segments", "expected_indices"),
    [
        (("train", "val", "train"), [], [2, 3, 4]),
        (("train", "val", "train"), ["a"], [0, 1]),
        (("train", "train", "train"), [], [5]),
        (("val", "val", "val"), [], [5]),
    ],
)
def test_validation_has_whole_scans(splits, validation_segments, expected_indices):
    split = split_frames({"a": 2, "b": 3, "c": 1}, dict(zip("abc", splits, strict=True)), validation_segments)
    assert split.validation_indices.tolist() == expected_indices
    assert sorted([*split.training_indices, *split.validation_indices]) == list(range(6))


def test_single_scan_is_split_in_time_with_a_gap():
    split = split_frames({"a": 100}, {"a": "val"})
    np.testing.assert_array_equal(split.training_indices, np.arange(70))
    np.testing.assert_array_equal(split.validation_indices, np.arange(80, 100))
    with pytest.raises(splatlabel.InputError, match="3 frames are too few"):
        split_frames({"a": 3}, {"a": "train"})


def test_loss_penalises_a_blurred_edge_and_ignores_masked_pixels():
    label_m = torch.tensor([[[1.0, 1.0, 2.0, 2.0, 0.0]]])
    blurred_m = torch.tensor([[[1.0, 1.4, 1.6, 2.0, 9.0]]])
    offset_m = torch.tensor([[[1.2, 1.2, 2.2, 2.2, 9.0]]])
    for transpose in (torch.clone, lambda image: image.mT):
        assert compute_loss(transpose(offset_m), transpose(label_m), 0.5).item() == pytest.approx(0.2)
        assert compute_loss(transpose(blurred_m), transpose(label_m), 0.5).item() == pytest.approx(0.4)
    assert compute_loss(blurred_m, torch.zeros_like(label_m), 0.5) == 0


def test_default_min_confidence_is_that_of_the_dataset():
    assert FinetuneOptions().min_confidence == DEFAULT_MIN_CONFIDENCE
