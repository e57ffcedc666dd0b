"""`list`, `--shard`, `--jobs` and lists of GPUs."""

import os

import pytest

from splatlabel.common import device
from splatlabel.common.errors import InputError
from splatlabel.common.pipeline.segment_ids import read_segment_list


def list_segments(root):
    return sorted(path.name for path in root.glob("segments/*"))


def test_shards_partition_the_listed_scans(three_scan_corpus, cli, tmp_path):
    (tmp_path / "ids.txt").write_text(cli("list", three_scan_corpus).out)
    segments = read_segment_list(tmp_path / "ids.txt")
    assert segments == sorted(path.stem for path in three_scan_corpus.glob("base/*.rrd"))
    processed_segments = []
    for index in range(4):
        out = tmp_path / str(index)
        result = cli("run", three_scan_corpus, "--out", out, "--preset=offline", f"--shard={index}/4")
        assert result.exit_code == int(bool(list_segments(out)))  # each scan is too short, but an empty shard succeeds
        processed_segments += list_segments(out)
    assert sorted(processed_segments) == segments


def test_jobs_process_every_scan_in_workers(three_scan_corpus, cli, tmp_path, monkeypatch):
    monkeypatch.setattr("splatlabel.execution.batch_runner.BatchRunner.run", None)  # only in this process
    result = cli("stage", "ingest", three_scan_corpus, "--out", tmp_path, "--preset=offline", "--jobs=2")
    assert (result.exit_code, result.out) == (0, "3 unfinished\n"), result.err
    assert len(list(tmp_path.glob("segments/*/ingest.json"))) == 3


@pytest.mark.parametrize(
    ("option", "phrase"),
    [("--shard=2/2", "not a shard"), ("--shard=1", "not a shard"), ("--jobs=0", "jobs=0"), ("--device=gpu", "cuda:1")],
)
def test_invalid_option_prints_one_error(cli, tmp_path, option, phrase):
    cli("run", tmp_path, "--out", tmp_path / "out", option).assert_input_error(phrase)


def test_gpu_indices_refer_to_the_visible_gpus(monkeypatch):
    monkeypatch.setattr(device, "choose_device", lambda requested: "cpu" if requested == "cpu" else "cuda")
    monkeypatch.setattr("torch.cuda.device_count", lambda: 2)
    monkeypatch.delitem(os.environ, device.VISIBLE_GPUS_VARIABLE, raising=False)
    assert [device.get_gpu_ids(name) for name in ("cpu", "auto", "cuda:1")] == [[], ["0", "1"], ["1"]]
    monkeypatch.setenv(device.VISIBLE_GPUS_VARIABLE, "5,3")
    assert device.get_gpu_ids("cuda:1,cuda:0") == ["3", "5"]
    with pytest.raises(InputError, match="sees 2 GPUs"):
        device.get_gpu_ids("cuda:2")
