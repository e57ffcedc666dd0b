"""The motion mask in the dataset and the export, from `render` tables with a known mask."""

import numpy as np
import pytest
from PIL import Image

from splatlabel import InputError, LabelDataset, open_scan
from splatlabel.cli import main
from splatlabel.common.image import codecs
from splatlabel.export import mesh
from splatlabel.stages.publish.inputs import PublishInputs
from tests.support.store_fixtures import copy_scan


def make_motion_mask(shape):
    """Return a mask of the image's top left quarter."""
    mask = np.zeros(shape, bool)
    mask[: shape[0] // 2, : shape[1] // 2] = True
    return mask


@pytest.fixture(scope="module")
def moving_output(tiny_output, tmp_path_factory):
    """`tiny_output`, published again with `make_motion_mask` in the column `motion` of every frame."""
    output = tiny_output.copy(tmp_path_factory.mktemp("moving") / "out")
    iter_stored_images = PublishInputs.iter_images

    def iter_images(inputs, series, source, frames=None):
        for time_ns, blob in iter_stored_images(inputs, series, source, frames):
            if source == ("render", "motion"):
                yield time_ns, codecs.encode_png(make_motion_mask(codecs.decode_grey(blob).shape) * np.uint8(255))
            else:
                yield time_ns, blob

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(PublishInputs, "iter_images", iter_images)
        assert main(["stage", "publish", "--segment", output.segment, "--out", str(output.root), "--force"]) == 0
    return output


@pytest.mark.parametrize(("camera", "target"), [("wide", "splat"), ("wide", "per_frame"), ("ultrawide", "splat")])
def test_moving_pixels_are_labelled_unless_excluded(moving_output, camera, target):
    options = {"camera": camera, "target": target, "allow_flags": "all", "min_confidence": 1}
    sample = LabelDataset(moving_output.root, **options)[1]
    static_sample = LabelDataset(moving_output.root, exclude_moving=True, **options)[1]
    is_moving = sample["motion_mask"]
    np.testing.assert_array_equal(is_moving[0], make_motion_mask(is_moving.shape[1:]))
    assert (sample["mask"] & is_moving).any()
    assert static_sample["motion_mask"].equal(is_moving)
    for name in ("mask", "normals_mask", "depth_m", "normals", "confidence"):
        assert static_sample[name].equal(sample[name] * ~is_moving)


def test_mask_is_rotated_and_resized_with_the_frame(moving_output):
    sample = LabelDataset(moving_output.root, size=(60, 80), allow_flags="all")[0]
    np.testing.assert_array_equal(sample["motion_mask"][0], np.rot90(make_motion_mask((60, 80))))


def test_laser_frames_have_no_mask(moving_output):
    assert "motion_mask" not in LabelDataset(moving_output.root, target="laser", allow_flags="all")[0]
    with pytest.raises(InputError, match="laser frames have no motion mask"):
        LabelDataset(moving_output.root, target="laser", exclude_moving=True)


def test_scans_with_and_without_a_mask_give_the_same_keys(moving_output, tmp_path, caplog, monkeypatch):
    monkeypatch.setattr("splatlabel.common.progress.log.propagate", True)
    image_layers = open_scan(moving_output.root)._index.summary.layers
    earlier_layers = {
        series: {name: layer for name, layer in layers.items() if name != "motion"}
        for series, layers in image_layers.items()
    }
    copy_scan(moving_output, copy_scan(moving_output, tmp_path, "current"), "earlier", layers=earlier_layers)
    dataset = LabelDataset(tmp_path)
    assert dataset[0].keys() == dataset[-1].keys()
    assert "no sample has `motion_mask`, because earlier is without" in caplog.text
    static_dataset = LabelDataset(tmp_path, exclude_moving=True)
    assert (static_dataset.segments, list(static_dataset.left_out)) == (["current"], ["earlier"])


@pytest.mark.parametrize("exclude_moving", [False, True])
def test_export_writes_the_mask_and_applies_it_on_request(moving_output, tmp_path, cli, exclude_moving):
    options = ["--only=frames", "--allow-flag=all", "--min-confidence=0", *["--exclude-moving"] * exclude_moving]
    assert cli("export", moving_output.root, "--out", tmp_path, *options).exit_code == 0
    scan = open_scan(moving_output.root)
    for camera in ("wide", "ultrawide"):
        frame_info = scan.frames(camera)[1]
        frame = scan.read(frame_info)
        depth_mm, normal_codes, motion = (
            np.asarray(Image.open(tmp_path / scan.segment / camera / name / f"{frame_info.name}.png"))
            for name in ("depth", "normals", "motion_mask")
        )
        np.testing.assert_array_equal(motion, 255 * make_motion_mask(motion.shape))
        expected_mask = frame.exclude_moving().mask if exclude_moving else frame.mask
        np.testing.assert_array_equal(depth_mm > 0, expected_mask)
        np.testing.assert_array_equal((normal_codes != 128).any(-1), expected_mask)


def test_mesh_is_fused_from_static_pixels_only(moving_output, monkeypatch):
    depths_m = []
    fuse_tsdf = mesh.fuse_tsdf

    def record_and_fuse(iter_inputs, *arguments):
        depths_m.extend(tsdf_input.depth_m for tsdf_input in iter_inputs())
        return fuse_tsdf(iter_inputs, *arguments)

    monkeypatch.setattr(mesh, "fuse_tsdf", record_and_fuse)
    assert mesh.build_mesh_ply(open_scan(moving_output.root), min_confidence=1)
    assert depths_m
    assert not any(depth_m[make_motion_mask(depth_m.shape)].any() for depth_m in depths_m)
