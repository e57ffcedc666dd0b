"""`splatlabel copy`."""

import pytest
import torch

from splatlabel import InputError, LabelDataset, open_scan
from splatlabel.common.pipeline.supersessions import read_supersessions, update_supersession
from splatlabel.common.storage.store import Store
from tests.support.store_fixtures import copy_scan


def read_files(root):
    return {path: path.read_bytes() for path in root.rglob("*") if path.is_file()}


def assert_same_samples(first_root, second_root, **options):
    datasets = (LabelDataset(root, allow_flags="all", **options) for root in (first_root, second_root))
    for first, second in zip(*datasets, strict=True):
        assert first.pop("segment") == second.pop("segment")
        torch.testing.assert_close(first, second, rtol=0, atol=0)


def test_copy_is_smaller_has_no_paths_and_gives_the_same_samples(tiny_output, corpus, tmp_path, cli):
    assert cli("copy", tiny_output.root, "--out", tmp_path, "--allow-flag=all").exit_code == 0
    assert_same_samples(tiny_output.root, tmp_path)
    contents = read_files(tmp_path).values()
    assert not any(str(path).encode() in content for content in contents for path in (corpus, tiny_output.root))
    assert not list(tmp_path.rglob("*.json"))
    assert sum(map(len, contents)) < sum(path.stat().st_size for path in tiny_output.layer_paths.values()) / 3
    with pytest.raises(InputError, match="without a `per_frame` label"):
        LabelDataset(tmp_path, target="per_frame", allow_flags="all")
    scan = open_scan(tmp_path)
    with pytest.raises(InputError, match="is not in this copy"):
        scan.render(scan.frames()[0].camera)


def test_second_copy_updates_only_a_changed_or_incomplete_scan(tiny_output, tmp_path, cli):
    command = ("copy", tiny_output.root, "--out", tmp_path, "--allow-flag=all")
    assert cli(*command, "--include=ultrawide", "--include=per_frame", "--include=laser").exit_code == 0
    for options in ({"camera": "ultrawide"}, {"target": "per_frame"}, {"target": "laser"}):
        assert_same_samples(tiny_output.root, tmp_path, **options)
    assert cli(*command).out.endswith(" MB\n")
    assert not list(tmp_path.glob("layers/label_laser/*"))
    assert cli(*command).out.endswith("up to date\n")
    next(tmp_path.glob("layers/label_rgb/*")).unlink()
    assert cli(*command).out.endswith(" MB\n")
    assert_same_samples(tiny_output.root, tmp_path)


def test_replaces_neither_a_store_nor_a_foreign_file(tiny_output, output, tmp_path, cli):
    foreign_path = tmp_path / f"other/layers/label_rgb/{output.segment}.rrd"
    foreign_path.parent.mkdir(parents=True)
    foreign_path.write_text("user data")
    expected_files = read_files(tmp_path)
    command = ("copy", tiny_output.root, "--allow-flag=all", "--out")
    cli(*command, tiny_output.root).assert_input_error("is being copied")
    cli(*command, output.root).assert_input_error("records of a run")
    cli(*command, tmp_path / "other").assert_input_error(str(foreign_path))
    assert read_files(tmp_path) == expected_files


def test_scan_that_was_superseded_since_the_first_copy_is_withheld(tiny_output, tmp_path, cli):
    root = copy_scan(tiny_output, tmp_path / "store", "a")
    assert cli("copy", root, "--out", tmp_path / "copy").exit_code == 0
    copy_scan(tiny_output, root, "b")
    update_supersession(Store(str(root)), "a", successor="b", original_segment="a")
    assert cli("copy", root, "--out", tmp_path / "copy").exit_code == 0
    assert LabelDataset(tmp_path / "copy").segments == ["b"]
    assert read_supersessions(Store(str(tmp_path / "copy"))) == read_supersessions(Store(str(root)))


def test_copies_to_s3(tiny_output, s3, tmp_path):
    result = s3.run_cli("copy", tiny_output.root, "--out=s3://bucket/subset", "--allow-flag=all")
    assert result.returncode == 0, result.stderr
    assert_same_samples(tiny_output.root, s3.download("bucket/subset", tmp_path / "copy"))
