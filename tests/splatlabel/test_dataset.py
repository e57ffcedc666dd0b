"""`LabelDataset`: its samples, filters, splits and errors."""

import pickle
import re
import runpy
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest
import torch
from torch.utils.data import DataLoader, DistributedSampler

from splatlabel import Camera, InputError, LabelDataset, Pinhole, open_scan
from splatlabel.common.image.ops import compute_normals_from_depth
from splatlabel.common.image.resize import resize_nearest
from splatlabel.common.layers import index
from splatlabel.common.layers.filters import (
    ExclusionReason,
    ScanAttributes,
    ScanFilter,
    ScanSelection,
    ScoreCondition,
    get_split,
)
from splatlabel.common.pipeline.segment_ids import read_segment_list
from splatlabel.common.rrd import writer
from splatlabel.common.storage.store import Store
from splatlabel.simulate import Simulation, scan
from splatlabel.simulate.rig import Rig
from splatlabel.stages.publish.blob_offsets import find_blob_offsets
from tests.support.runs import SMALL_SCAN, TINY_OPTIONS, run_pipeline
from tests.support.stage_harness import compute_angles_degrees
from tests.support.store_fixtures import copy_scan

NUMBERED_SCAN = Simulation(seed=5, seconds=3, fps=20, size=256, portrait=True, drift=0)
BIT_COUNT = 9


def encode_frame_number(image, time_s, set_value=None):
    """Return `image` with the frame number in binary along its top. Set bits get `set_value`, or keep their pixels."""
    image = image.copy()
    frame_number = round(time_s * 100)  # Hundredths of a second suit the frame rates of both cameras.
    for bit, cell in enumerate(np.array_split(image[: len(image) // 16], BIT_COUNT, axis=1)):
        if not frame_number >> bit & 1:
            cell[...] = 0
        elif set_value is not None:
            cell[...] = set_value
    return image


def decode_frame_number(image, threshold):
    cells = np.array_split(np.asarray(image, np.float32)[: len(image) // 20], BIT_COUNT, axis=1)
    return sum(int(np.median(cell) > threshold) << bit for bit, cell in enumerate(cells))


class FrameNumberRig(Rig):
    def render_wide(self, time_s):
        return encode_frame_number(super().render_wide(time_s), time_s, 255)

    def render_lidar(self, time_s):
        lidar = super().render_lidar(time_s)
        return replace(lidar, confidence=encode_frame_number(lidar.confidence, time_s, 1))

    def render_laser_depth_m(self, time_s):
        return encode_frame_number(self.trace_ground_truth(self.get_true_camera(time_s)).depth_m, time_s)


@pytest.fixture(scope="module")
def numbered_output(tmp_path_factory):
    """A portrait scan with the frame number in each colour, LiDAR and laser image, without its source or work/."""
    root = tmp_path_factory.mktemp("numbered")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(scan, "Rig", FrameNumberRig)
        scan.simulate_scan(str(root / "scans"), NUMBERED_SCAN.model_copy(update={"ultrawide": False}))
    options = ["--preset=offline", *TINY_OPTIONS, "--set=select.label_size=256", "--set=select.window_s=0.2"]
    output = run_pipeline(
        root / "scans", root / "out", [*options, "--set=render.frames=all", "--set=fuse.refine_poses=false"]
    )
    assert subprocess.run([sys.executable, "-m", "splatlabel", "clean", output.root]).returncode == 0
    (root / "scans").rename(root / "moved")
    return output


def get_sample_camera(sample):
    (fx, _, cx), (_, fy, cy), _ = sample["intrinsics"].tolist()
    return Camera(
        Pinhole(fx, fy, cx, cy, *sample["depth_m"].shape[:0:-1]), sample["world_from_camera"].double().numpy()
    )


def assert_matches_ground_truth(sample, rig, tolerance_m=0.02):
    """Assert that depth, normals and LiDAR match the ground truth for the sample's camera."""
    camera = get_sample_camera(sample)
    mask = sample["mask"][0].numpy()
    assert sample["normals_mask"].equal(sample["normals"].norm(dim=0, keepdim=True) > 0.9)
    truth = rig.trace_ground_truth(camera)
    assert mask.mean() > 0.2
    assert np.median(abs(sample["depth_m"][0].numpy() - truth.depth_m)[mask]) < tolerance_m
    normals = sample["normals"].permute(1, 2, 0).numpy()
    expected_normals = -truth.normals_world @ camera.world_from_camera[:3, :3]
    assert np.median(compute_angles_degrees(normals, expected_normals)[mask]) < 10
    if "lidar_m" in sample:
        lidar_m = resize_nearest(sample["lidar_m"][0].numpy(), camera.pinhole.size)
        assert np.median(abs(lidar_m - truth.depth_m)) < 0.03


def list_frame_ids(samples):
    return [(sample["segment"], int(sample["time_ns"])) for sample in samples]


@pytest.mark.parametrize("target", ["splat", "per_frame", "laser"])
def test_all_fields_of_a_sample_come_from_one_frame(numbered_output, target):
    dataset = LabelDataset(numbered_output.root, target=target, allow_flags="all", min_confidence=0)
    rig = Rig(NUMBERED_SCAN)
    assert len(dataset) >= {"splat": 50, "per_frame": 12, "laser": 4}[target]
    for sample in DataLoader(dataset, batch_size=None, shuffle=True, num_workers=1):
        frame_number = round(sample["time_ns"] / 1e7)
        true_camera = rig.get_true_camera(sample["time_ns"] * 1e-9)
        assert decode_frame_number(sample["rgb"][1], 128) == frame_number
        assert decode_frame_number(sample["lidar_confidence"][0], 0.5) == frame_number
        assert target != "laser" or decode_frame_number(sample["mask"][0], 0.5) == frame_number
        np.testing.assert_allclose(sample["world_from_camera"], true_camera.world_from_camera, atol=1e-4)
        np.testing.assert_allclose(sample["intrinsics"], true_camera.pinhole.to_matrix(), atol=0.01)
        # The label matches its frame better than it matches the previous and the next frame.
        times_s = sample["time_ns"] * 1e-9 + np.array([0, -0.05, 0.05])
        mask = sample["mask"][0].numpy()
        if target == "per_frame":
            depths_m = [rig.render_lidar(time_s).depth_m for time_s in times_s]
        else:
            depths_m = [rig.trace_ground_truth(rig.get_true_camera(time_s)).depth_m for time_s in times_s]
        errors_m = [abs(sample["depth_m"][0].numpy() - depth_m)[mask] for depth_m in depths_m]
        assert np.argmin([np.minimum(error_m, 0.05).mean() for error_m in errors_m]) == 0
        assert_matches_ground_truth(sample, rig)


def test_ultrawide_has_labels_but_no_lidar(labelled_output):
    dataset = LabelDataset(labelled_output.root, camera="ultrawide", allow_flags="all")
    assert dataset[5]["rgb"].shape == (3, 240, 320)
    assert "lidar_m" not in dataset[5]
    assert_matches_ground_truth(dataset[5], Rig(SMALL_SCAN))


@pytest.mark.parametrize(
    ("size", "turn"), [((160, 120), True), ((160, 120), False), ((96, 96), True), ((300, 500), True)]
)
def test_camera_follows_rotation_cropping_and_resizing(numbered_output, size, turn):
    sample = LabelDataset(
        numbered_output.root, target="laser", size=size, turn=turn, allow_upsampling=True, allow_flags="all"
    )[1]
    assert sample["rgb"].shape[:0:-1] == sample["normals"].shape[:0:-1] == size
    assert max(sample["lidar_m"].shape) == 256
    assert_matches_ground_truth(sample, Rig(NUMBERED_SCAN), tolerance_m=0.001)
    derived_normals = compute_normals_from_depth(
        sample["depth_m"][0].numpy(), get_sample_camera(sample).pinhole.compute_rays()
    )
    errors_degrees = compute_angles_degrees(derived_normals, sample["normals"].permute(1, 2, 0).numpy())
    assert np.median(errors_degrees[derived_normals.any(-1)]) < 5


def test_portrait_and_landscape_scans_stack_by_default(numbered_output, labelled_output, tmp_path):
    copy_scan(labelled_output, copy_scan(numbered_output, tmp_path, "portrait"), "wide")
    dataset = LabelDataset(tmp_path)
    batch = torch.utils.data.default_collate([dataset[0], dataset[-1]])
    assert batch["segment"] == ["portrait", "wide"]
    assert batch["rgb"].shape == (2, 3, 256, 192)
    assert batch["lidar_m"].shape == (2, 1, 256, 192)
    assert_matches_ground_truth(dataset[-1], Rig(SMALL_SCAN))
    assert LabelDataset(tmp_path, size="native")[-1]["rgb"].shape == (3, 252, 336)


def test_upsampling_is_an_error_unless_allowed_or_automatic(
    numbered_output, labelled_output, tmp_path, caplog, monkeypatch
):
    monkeypatch.setattr("splatlabel.common.progress.log.propagate", True)
    copy_scan(numbered_output, tmp_path, "small")
    for options, long_side in (
        ({"size": (384, 288)}, 384),
        ({"size": (256, 192), "turn": False}, 341),
        ({"input": "promptda", "network_size": 266}, 266),
    ):
        with pytest.raises(InputError, match=rf"upsamples the 192x256 labels of small.*--set render.size={long_side},"):
            LabelDataset(tmp_path, **options)
        assert max(LabelDataset(tmp_path, allow_upsampling=True, **options)[0]["depth_m"].shape) >= 256
    assert LabelDataset(tmp_path, size=(256, 192)).size == (256, 192)
    assert "upsamples" not in caplog.text
    for number in range(len(LabelDataset(tmp_path)) // len(open_scan(labelled_output.root).frames()) + 2):
        copy_scan(labelled_output, tmp_path, f"large{number}")
    assert LabelDataset(tmp_path).size == (336, 252)
    assert "upsamples the 192x256 labels of small" in caplog.text


@pytest.mark.parametrize("target", ["splat", "laser"])
def test_sample_without_normals_is_otherwise_equal(numbered_output, target):
    options = {"target": target, "size": (64, 48), "allow_flags": "all"}
    expected = LabelDataset(numbered_output.root, **options)[1]
    _, sample = LabelDataset(numbered_output.root, normals=False, **options).__getitems__([0, 1])
    assert sample.pop("segment") == expected.pop("segment")
    del expected["normals"], expected["normals_mask"]
    torch.testing.assert_close(sample, expected, rtol=0, atol=0)


def test_untrusted_pixels_are_masked_by_default(labelled_output):
    masked = LabelDataset(labelled_output.root, allow_flags="all")[3]
    unmasked = LabelDataset(labelled_output.root, allow_flags="all", min_confidence=0)[3]
    assert torch.equal(masked["mask"], unmasked["confidence"] >= 128)
    assert 0.5 < masked["mask"].float().mean() < unmasked["mask"].float().mean()
    for name in ("depth_m", "normals", "confidence"):
        assert torch.equal(masked[name], unmasked[name] * masked["mask"])


def test_frames_are_filtered_by_sharpness_and_trusted_fraction(labelled_output):
    frames = open_scan(labelled_output.root).frames()
    min_sharpness = float(np.median([frame.sharpness for frame in frames]))
    sharp_samples = LabelDataset(labelled_output.root, min_sharpness=min_sharpness, input="lidar", allow_flags="all")
    expected_times_ns = [frame.time_ns for frame in frames if frame.sharpness >= min_sharpness]
    assert [sample["time_ns"] for sample in sharp_samples] == expected_times_ns
    assert "rgb" not in sharp_samples[0]
    fractions = [
        sample["mask"].float().mean().item() for sample in LabelDataset(labelled_output.root, allow_flags="all")
    ]
    min_fraction = float(np.median(fractions)) + 1e-6
    trusted_samples = LabelDataset(labelled_output.root, min_trusted_share=min_fraction, allow_flags="all")
    assert len(trusted_samples) == sum(fraction > min_fraction for fraction in fractions)


def test_filters_by_flags_scores_and_ids_and_warns_of_exclusions(tiny_output, tmp_path, caplog, monkeypatch):
    monkeypatch.setattr("splatlabel.common.progress.log.propagate", True)
    for segment, flags, error_mm in ("a", [], 3), ("b", ["reflective"], 3), ("c", ["ultrawide_has_no_lens_model"], 9):
        copy_scan(tiny_output, tmp_path, segment, flags=flags, scores={"lidar.splat_l1_mm": error_mm})
    (tmp_path / "segments/d").mkdir()
    assert LabelDataset(tmp_path).segments == ["a", "c"]
    assert "left out 2 of 4 scans: b is flagged reflective" in caplog.text
    assert "d is not labelled" in caplog.text
    assert LabelDataset(tmp_path, allow_flags=["reflective"], where="lidar.splat_l1_mm < 5").segments == ["a", "b"]
    (tmp_path / "list.txt").write_text("segment\r\nc\r\nb\r\n")
    for segments in (tmp_path / "list.txt", str(tmp_path / "list.txt"), ["b", "c"], "c"):
        assert LabelDataset(tmp_path, segments=segments).segments == ["c"]


def test_filter_gives_typed_reasons_and_tests_flags_last():
    scans = {
        "passing": ScanAttributes(flags=[], scores={"error": 1}, official_split="Training"),
        "validation": ScanAttributes(flags=["poor_fit"], scores={"error": 1}, official_split="Validation"),
        "unscored": ScanAttributes(flags=["poor_fit"], scores={}, official_split="Training"),
        "inaccurate": ScanAttributes(flags=["poor_fit"], scores={"error": 9}, official_split="Training"),
        "flagged": ScanAttributes(flags=["poor_fit"], scores={"error": 1}, official_split="Training"),
    }
    selection = ScanSelection(ScanFilter(split="train", conditions=[ScoreCondition.parse("error < 5")]))
    assert [segment for segment, attributes in scans.items() if selection.add_scan(segment, attributes)] == ["passing"]
    assert {segment: exclusion.reason for segment, exclusion in selection.exclusions.items()} == {
        "validation": ExclusionReason.OTHER_SPLIT,
        "unscored": ExclusionReason.SCORE_MISSING,
        "inaccurate": ExclusionReason.SCORE_OUT_OF_BOUNDS,
        "flagged": ExclusionReason.FLAGGED,
    }
    assert [segment for segment, exclusion in selection.exclusions.items() if not exclusion.is_requested] == ["flagged"]


def test_split_is_official_or_else_hashed_by_visit_or_scan(tiny_output, tmp_path):
    scans = {f"official{number}": (("Training", "Validation")[number % 2], "7") for number in range(4)}
    scans |= {f"visit{number % 6}_{number}": (None, str(number % 6)) for number in range(12)}
    scans |= {f"single{number}": (None, "NA") for number in range(8)}
    for segment, (split, visit_id) in scans.items():
        copy_scan(tiny_output, tmp_path, segment, split=split, visit_id=visit_id)
    train, val = (LabelDataset(tmp_path, split=split, val_share=0.5).segments for split in ("train", "val"))
    assert sorted(train + val) == sorted(scans)
    assert [segment for segment in val if segment.startswith("official")] == ["official1", "official3"]
    train_visits, val_visits = (
        {segment.partition("_")[0] for segment in segments if segment.startswith("visit")} for segments in (train, val)
    )
    assert train_visits and val_visits and not train_visits & val_visits
    assert all(any(segment.startswith("single") for segment in segments) for segments in (train, val))
    subset = sorted(scans)[::2]
    assert LabelDataset(tmp_path, split="val", val_share=0.5, segments=subset).segments == sorted({*val} & {*subset})


def find_separating_val_fraction(segments):
    """Return a `val_share` that puts the two `segments` in different splits."""
    attributes = ScanAttributes(flags=[], scores={})
    fractions = (step / 50 for step in range(50))
    return next(
        fraction
        for fraction in fractions
        if len({get_split(segment, attributes, fraction) for segment in segments}) == 2
    )


def test_copies_of_one_export_are_in_the_same_split(tiny_output, tmp_path):
    pose_hashes = ("c0448070", "c0448071")
    for pose_hash in pose_hashes:
        for number in range(4):
            copy_scan(tiny_output, tmp_path, f"kitchen_{number}-{pose_hash}", split=None, visit_id=None)
    val_fraction = find_separating_val_fraction([f"a-{pose_hash}" for pose_hash in pose_hashes])
    for split in ("train", "val"):
        segments = LabelDataset(tmp_path, split=split, val_share=val_fraction).segments
        assert len({segment.rpartition("-")[2] for segment in segments}) == 1


def test_reports_a_missing_index_and_a_later_skip(corpus, output, cli):
    index_path = output.root / f"segments/{output.segment}/index.parquet"
    backup_path = index_path.rename(output.root / "backup")
    with pytest.raises(InputError, match=r"labelled, but without an index\.parquet"):
        LabelDataset(output.root, allow_flags="all")
    backup_path.rename(index_path)
    assert cli("run", corpus, "--out", output.root, "--min-frames=500").exit_code == 1
    with pytest.raises(InputError, match="skipped by a later run"):
        LabelDataset(output.root, allow_flags="all")
    assert open_scan(output.root).frames()


def test_reads_the_id_column_of_a_spreadsheet_list(tmp_path):
    for content in (
        'note,segment\n"good, keep",a\n#1 best,b\n',
        "# of, segment\na # first, good\nb\n",
        'x;ID\n"1,5";a\n2,5;b',
    ):
        (tmp_path / "list.csv").write_text(content)
        assert read_segment_list(tmp_path / "list.csv") == ["a", "b"]


def test_index_stores_the_official_split(labelled_output):
    assert len(LabelDataset(labelled_output.root, split="val", allow_flags="all")) > 0
    with pytest.raises(InputError, match="is in the split `val`"):
        LabelDataset(labelled_output.root, split="train", allow_flags="all")


def test_ranks_and_workers_partition_the_frames(labelled_output):
    options = {"allow_flags": "all", "size": (32, 24)}
    dataset = LabelDataset(labelled_output.root, **options)
    shards = [
        list_frame_ids(LabelDataset(labelled_output.root, rank=rank, world_size=3, **options)) for rank in range(3)
    ]
    assert [len(shard) for shard in shards] == [len(dataset) // 3] * 3
    assert len(set().union(*shards)) == 3 * (len(dataset) // 3)
    unpickled = pickle.loads(pickle.dumps(dataset))  # as a spawned worker receives it
    loaders = [
        DataLoader(unpickled, None, sampler=DistributedSampler(dataset, 2, rank), num_workers=2) for rank in (0, 1)
    ]
    assert {key for loader in loaders for key in list_frame_ids(loader)} == set(list_frame_ids(dataset))


def test_dataset_loads_only_the_common_package(tiny_output):
    program = """import sys, splatlabel
for target in ("splat", "per_frame", "laser"):
    assert splatlabel.LabelDataset(sys.argv[1], target=target, allow_flags="all")[0]["normals"].any()
scan = splatlabel.open_scan(sys.argv[1])
assert scan.render(scan.frames()[0].camera).mask.any()
print(*{name.split(".")[1] for name in sys.modules if name.startswith("splatlabel.")})"""
    packages = subprocess.check_output([sys.executable, "-c", program, tiny_output.root], text=True, timeout=600)
    assert set(packages.split()) == {"common", "dataset"}


def test_index_without_the_columns_of_a_newer_image_still_opens(tiny_output, tmp_path):
    index_path = copy_scan(tiny_output, tmp_path, "a") / "segments/a/index.parquet"
    table = pq.ParquetFile(index_path).read()
    pq.write_table(table.select([name for name in table.column_names if not name.startswith("per_frame.")]), index_path)
    assert LabelDataset(tmp_path)[0]["mask"].any()
    assert open_scan(tmp_path).frames(target="per_frame") == []


def test_s3_gives_the_same_samples_to_forked_workers(tiny_output, s3, tmp_path):
    s3.upload(copy_scan(tiny_output, tmp_path / "out", "a"), "bucket/dataset")
    program = """import sys, torch, splatlabel
dataset = splatlabel.LabelDataset("s3://bucket/dataset")
dataset[0]
torch.save(list(torch.utils.data.DataLoader(dataset, None, num_workers=2)), sys.argv[1])
assert "rerun" not in sys.modules"""
    subprocess.run([sys.executable, "-c", program, tmp_path / "samples"], env=s3.environment, check=True, timeout=300)
    for s3_sample, local_sample in zip(torch.load(tmp_path / "samples"), LabelDataset(tmp_path / "out"), strict=True):
        assert s3_sample.pop("segment") == local_sample.pop("segment")
        torch.testing.assert_close(s3_sample, local_sample, rtol=0, atol=0)


def test_rejects_layers_of_another_run(corpus, output, cli, monkeypatch):
    dataset = LabelDataset(output.root, allow_flags="all")
    assert cli("run", corpus, "--out", output.root, "--set=fit.steps=3").exit_code == 0
    with pytest.raises(InputError, match=r"\.rrd: replaced.*open the scan again"):
        dataset[0]
    assert LabelDataset(output.root, allow_flags="all")[0]["mask"].any()

    def raise_disk_full(_, path, key):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr("splatlabel.common.storage.store.Store.upload", raise_disk_full)
    assert cli("stage", "publish", "--segment", output.segment, "--out", output.root, "--force").exit_code == 75
    with pytest.raises(InputError, match="is not labelled"):
        LabelDataset(output.root, allow_flags="all")


def test_locates_images_in_compressed_and_uncompressed_chunks(tmp_path):
    blobs_by_entity = {
        "/compressed": [bytes([value]) * 5000 for value in range(20)],
        "/uncompressed": [np.random.bytes(90_000) for _ in range(3)],
    }
    chunks = (
        chunk
        for entity, blobs in blobs_by_entity.items()
        for chunk in writer.make_image_chunks(entity, "png", enumerate(blobs))
    )
    writer.write_layer(tmp_path / "a.rrd", "a", chunks)
    blob_offsets = find_blob_offsets(tmp_path / "a.rrd")
    assert blob_offsets.keys() == blobs_by_entity.keys()
    for entity, blobs in blobs_by_entity.items():
        byte_ranges = np.array(list(blob_offsets[entity].values()), index.BYTE_RANGE_DTYPE)
        assert byte_ranges["unpacked"].all() == (entity == "/compressed")
        assert index.read_images(Store(str(tmp_path)), [("a.rrd", byte_range) for byte_range in byte_ranges]) == blobs


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"target": "lazer"}, "target='lazer' is not supported; give one of 'splat'"),
        ({"camera": "ultrawide", "target": "laser"}, "only the wide camera"),
        ({"camera": "ultrawide", "input": "rgb+lidar"}, "only the wide camera"),
        ({"split": "test"}, "give one of 'train'"),
        ({"where": ["laser.splat_l1 < 5"]}, "the nearest names are laser.splat_l1_mm"),
        ({"where": ["__import__('os')"]}, "is not a condition"),
        ({"where": ["laser.splat_l1_mm < 0"]}, "no scan is left"),
        ({"segments": ["nope"]}, "segment nope is not in"),
        ({"segments": []}, "none was named"),
        ({"min_confidence": 0.5}, "from 0 to 255"),
        ({"min_sharpness": 1e9}, "passes min_sharpness"),
        ({"world_size": 100}, "too few for world_size=100"),
        ({"allow_flags": ["reflectve"]}, "there is no flag `reflectve`"),
        ({"size": 224}, "a width and a height"),
        ({"rank": 2, "world_size": 2}, "rank=2"),
    ],
)
def test_rejects_invalid_options(tiny_output, options, message):
    with pytest.raises(InputError, match=re.escape(message)):
        LabelDataset(tiny_output.root, **{"allow_flags": "all", **options})


def test_reports_a_damaged_store(tiny_output, tmp_path):
    with pytest.raises(InputError, match="no segment is recorded there"):
        LabelDataset(tmp_path)
    dataset = LabelDataset(copy_scan(tiny_output, tmp_path, "a"))
    (tmp_path / "layers/label_rgb/a.rrd").unlink()
    with pytest.raises(InputError, match=r"label_rgb/a\.rrd: replaced, removed or damaged"):
        dataset[0]
    (tmp_path / "segments/a/index.parquet").write_bytes(b"PAR1")
    with pytest.raises(InputError, match=r"a/index\.parquet: damaged"):
        LabelDataset(tmp_path)


def test_example_beats_its_input(labelled_output, tmp_path, capsys):
    example = runpy.run_path(str(Path(__file__).parents[2] / "examples/train_depth.py"))
    example["main"](str(copy_scan(labelled_output, tmp_path, "a")), "60")
    network_mm, lidar_mm = map(float, re.findall(r": ([\d.]+) mm", capsys.readouterr().out))
    assert network_mm < 0.95 * lidar_mm
