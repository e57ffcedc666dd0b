"""The readers of public datasets and of `transforms.json`. Most tests stop before the video is encoded."""

import json
from dataclasses import astuple, replace

import numpy as np
import pytest
from PIL import Image

from splatlabel.common.errors import InputError
from splatlabel.common.image import codecs
from splatlabel.common.scan.image_table import ImageTableReader
from splatlabel.discovery.source_versions import VersionReader
from splatlabel.discovery.sources import discover_sources
from splatlabel.stages.ingest.content import hash_capture
from splatlabel.stages.ingest.frames import CaptureDecoder
from splatlabel.stages.ingest.masks import UserMasks
from splatlabel.stages.ingest.readers import read_segment_capture
from tests.support import dataset_exports
from tests.support.archives import write_zip_archive
from tests.support.dataset_exports import WRITERS
from tests.support.export_files import write_files
from tests.support.exports import ExportScene


@pytest.fixture(scope="module")
def short_scene(scene):
    """Five frames with constant intrinsics."""
    cameras = [replace(camera, pinhole=scene.cameras[0].pinhole) for camera in scene.cameras]
    return ExportScene(*(items[:5] for items in (scene.times_s, cameras, scene.rgbs, scene.lidars)), {})


def open_decoder(path):
    (source,) = discover_sources(str(path), [])
    assert discover_sources(str(path), [source.segment]) == [source]
    return CaptureDecoder(read_segment_capture(source), path.parent / "scratch")


def edit_transforms(directory, edit):
    metadata = json.loads((directory / "transforms.json").read_text())
    edit(metadata)
    (directory / "transforms.json").write_text(json.dumps(metadata))


@pytest.mark.parametrize("name", WRITERS)
def test_directory_and_zip_preserve_geometry(name, short_scene, tmp_path):
    directory = WRITERS[name](tmp_path / "scan", short_scene)
    for path in (directory, write_zip_archive(directory, tmp_path / "scan.zip")):
        decoder = open_decoder(path)
        lidars = [lidar for _, lidar in decoder.iter_lidar_images()]
        assert not decoder.capture.dropped_frames.causes
        for camera, true_camera in zip(decoder.cameras.values(), short_scene.cameras, strict=True):
            np.testing.assert_allclose(camera.world_from_camera, true_camera.world_from_camera, atol=1e-4)
            np.testing.assert_allclose(astuple(camera.pinhole), astuple(true_camera.pinhole))
        for lidar, true_lidar in zip(lidars, short_scene.lidars, strict=True):
            assert abs(lidar.depth_m - true_lidar.depth_m).max() < 1e-4
        for index, (_, rgb) in enumerate(decoder.iter_colour_images(decoder.image_frames)):
            assert np.argmin([abs(rgb.astype(int) - other)[::4, ::4].sum() for other in short_scene.rgbs]) == index


def test_selects_frames_from_scannetpp_video_and_packed_depth(short_scene, run_selection, tmp_path):
    output = run_selection(WRITERS["scannetpp"](tmp_path / "02455b3d20", short_scene))
    assert output.segment.startswith("02455b3d20-iphone-")
    table = ImageTableReader(output.get_file_path("select", "wide.parquet"))
    for index, frame in zip(range(5), output.load_selected_frames(), strict=True):
        assert output.frame_names[frame.time_ns] == f"frame_{index:06}"
        assert abs(codecs.decode_rgb(table.read(frame.time_ns, "rgb")).astype(int) - short_scene.rgbs[index]).mean() < 8


def test_skips_truncated_end_of_packed_depth(short_scene, tmp_path):
    path = WRITERS["scannetpp"](tmp_path / "scan", short_scene) / "iphone/depth.bin"
    path.write_bytes(path.read_bytes()[:-10])
    decoder = open_decoder(tmp_path / "scan")
    assert len(list(decoder.iter_lidar_images())) == 4
    assert "depth.bin, frame 4" in "".join(decoder.capture.dropped_frames.causes.values())


def test_scannet_frame_with_infinite_pose_is_untracked(short_scene, tmp_path):
    directory = WRITERS["scannet"](tmp_path / "scan", short_scene)
    (directory / "pose/6.txt").write_text("-inf -inf -inf -inf\n" * 4)
    assert [frame.name for frame in open_decoder(directory).cameras] == ["0.jpg", "12.jpg", "18.jpg", "24.jpg"]


def test_7_scenes_depth_is_resampled_to_colour_camera(tmp_path):
    depth_mm = np.full((480, 640), 2000, np.uint16)
    depth_mm[:, 320 + 117 :] = 65535  # from x / z = 0.2 on
    files = {
        "frame-000000.color.png": codecs.encode_png(np.zeros((480, 640, 3), np.uint8)),
        "frame-000000.depth.png": codecs.encode_png(depth_mm),
        "frame-000000.pose.txt": b"1 0 0 0\n0 1 0 0\n0 0 1 0\n0 0 0 1\n",
    }
    decoder = open_decoder(write_files(tmp_path / "chess/seq-01", files))
    ((_, lidar),) = decoder.iter_lidar_images()
    valid_columns = np.flatnonzero(lidar.depth_m[240])
    np.testing.assert_allclose(valid_columns[[0, -1]], 320 + 525 * np.array([-320 / 585, 0.2]), atol=1)
    assert decoder.capture.to_source().segment.startswith("chess-seq-01-")


def test_edit_of_calibration_in_parent_directory_changes_digest_and_version_tag(short_scene, tmp_path):
    path = WRITERS["replica"](tmp_path / "scan", short_scene) / "cam_params.json"
    identities = []
    for scale in ("6553.5", "5000"):
        path.write_text(path.read_text().replace("6553.5", scale))
        (source,) = discover_sources(str(path.parent), [])
        digest = hash_capture(read_segment_capture(source), tmp_path).digest
        identities += [digest, VersionReader("").read_version(source, ()).tag]
    assert len(set(identities)) == 4


def test_transforms_resolves_paths_and_omits_second_camera(short_scene, tmp_path):
    def edit(metadata):
        first, second, third, fourth, fifth = metadata["frames"]
        first["file_path"] = first["file_path"].removesuffix(".jpg")
        second["file_path"] = second["file_path"].upper().replace("/", "\\")
        third["depth_file_path"] = f"/home/user/scan/{third['depth_file_path']}"
        fourth["mask_path"] = "keep.png"
        metadata["frames"].append(fifth | {"w": 640, "h": 480})

    edit_transforms(directory := WRITERS["spectacular"](tmp_path / "scan", short_scene), edit)
    Image.fromarray(np.tri(24, 32, dtype=bool)).save(directory / "keep.png")
    decoder = open_decoder(directory)
    assert [frame.name for frame in decoder.depth_frames] == [f"frame_{index:05}.jpg" for index in range(5)]
    assert decoder.capture.notices == ["1 frames of another image size left out"]
    ((frame, mask),) = UserMasks(decoder.capture, decoder.colour_size, "auto").iter_masks()
    assert frame.name == "frame_00003.jpg"
    np.testing.assert_array_equal(mask, ~np.tri(24, 32, dtype=bool))


@pytest.mark.parametrize(
    ("fields", "phrase"),
    [
        ({"camera_model": "OPENCV_FISHEYE"}, "not a perspective camera"),
        ({"k1": -0.2}, "lens distortion"),
        ({"w": 640, "h": 480}, "does not match its intrinsics"),
        ({"frames": [{"file_path": "a.png", "transform_matrix": np.eye(4).tolist()}]}, "no `fl_x`"),
    ],
)
def test_transforms_rejects_unsupported_camera(short_scene, tmp_path, fields, phrase):
    edit_transforms(directory := WRITERS["nerfstudio"](tmp_path / "scan", short_scene), lambda old: old.update(fields))
    with pytest.raises(InputError, match=phrase):
        open_decoder(directory)


def test_reads_own_export(tiny_output, cli, tmp_path):
    arguments = ("--out", tmp_path / "files", "--allow-flag=all", "--only=nerfstudio")
    assert cli("export", tiny_output.root, *arguments).exit_code == 0
    records = json.loads((tmp_path / "files" / tiny_output.segment / "wide/cameras.json").read_text())
    decoder = open_decoder(tmp_path / "files")
    for camera, record in zip(decoder.cameras.values(), records, strict=True):
        np.testing.assert_allclose(camera.world_from_camera, record["world_from_camera"], atol=1e-9)
        assert (camera.pinhole.fx, camera.pinhole.cx) == pytest.approx((record["fx"], record["cx"]))
    assert len(list(decoder.iter_lidar_images())) == len(records)


@pytest.mark.parametrize(
    ("names", "phrase"),
    [
        (["color/1.png", "depth/1.png", "pose.txt"], "layout is unknown"),
        (["images/frame_00001.jpg", "depths/depth_00001.png"], "layout is unknown"),
        (["rgb.mp4"], "layout is unknown"),
        (["scene0000_00.sens"], "SensReader"),
    ],
)
def test_unsupported_layout_is_named(tmp_path, names, phrase):
    with pytest.raises(InputError, match=phrase) as caught:
        discover_sources(str(write_files(tmp_path, dict.fromkeys(names, b"0"))), [])
    assert "ScanNet" in caught.value.remedy


def test_tum_without_intrinsics_requires_kinect_image_size(short_scene, tmp_path):
    (dataset_exports.write_tum(tmp_path / "scan", short_scene) / "intrinsics.csv").unlink()
    with pytest.raises(InputError, match="does not match its intrinsics"):
        open_decoder(tmp_path / "scan")
