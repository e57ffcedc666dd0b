"""`splatlabel export`. Independent readers check its files: Pillow, Open3D and the `json` module."""

import json

import numpy as np
import open3d as o3d
import pytest
from PIL import Image

from splatlabel import Camera, Pinhole, open_scan
from splatlabel.cli import main
from splatlabel.simulate.rig import Rig
from tests.support.runs import SMALL_SCAN
from tests.support.stage_harness import compute_angles_degrees
from tests.support.store_fixtures import copy_scan


@pytest.fixture(scope="module")
def scan_directory(labelled_output, tmp_path_factory):
    root = tmp_path_factory.mktemp("export")
    assert main(["export", str(labelled_output.root), "--out", str(root), "--allow-flag=all"]) == 0
    return root / labelled_output.segment


def read_image(path):
    return np.asarray(Image.open(path))


def iter_cameras(scan_directory, camera_name="wide"):
    for row in json.loads((scan_directory / camera_name / "cameras.json").read_text()):
        pinhole = Pinhole(*(row[key] for key in ("fx", "fy", "cx", "cy", "width", "height")))
        yield row["name"], Camera(pinhole, np.array(row["world_from_camera"]))


@pytest.mark.parametrize("camera_name", ["wide", "ultrawide"])
def test_images_match_ground_truth_under_the_exported_camera(scan_directory, camera_name):
    for stem, camera in list(iter_cameras(scan_directory, camera_name))[2::15]:
        depth_mm, normal_codes, confidence = (
            read_image(scan_directory / camera_name / image_name / f"{stem}.png")
            for image_name in ("depth", "normals", "confidence")
        )
        truth = Rig(SMALL_SCAN).trace_ground_truth(camera)
        has_label = depth_mm > 0
        assert depth_mm.dtype == np.uint16
        assert read_image(scan_directory / camera_name / "rgb" / f"{stem}.jpg").shape == normal_codes.shape
        np.testing.assert_array_equal(has_label, confidence >= 128)
        np.testing.assert_array_equal(has_label, (normal_codes != 128).any(-1))
        assert np.median(abs(depth_mm / 1000 - truth.depth_m)[has_label]) < 0.015
        expected_normals = -truth.normals_world @ camera.world_from_camera[:3, :3]
        assert np.median(compute_angles_degrees(normal_codes / 127.5 - 1, expected_normals)[has_label]) < 8


def test_nerfstudio_depth_unprojects_onto_the_mesh(scan_directory):
    scene = json.loads((scan_directory / "transforms.json").read_text())
    raycaster = o3d.t.geometry.RaycastingScene()
    mesh = o3d.t.io.read_triangle_mesh(scan_directory / scene["ply_file_path"])
    raycaster.add_triangles(mesh)
    assert mesh.vertex.colors.numpy().std() > 0
    assert len(scene["frames"]) == len(list(iter_cameras(scan_directory))) + len(
        list(iter_cameras(scan_directory, "ultrawide"))
    )
    frame = scene["frames"][7]
    _, camera = list(iter_cameras(scan_directory))[7]
    z_m = read_image(scan_directory / frame["depth_file_path"]) / 1000
    x, y = np.meshgrid(range(frame["w"]), range(frame["h"]))
    assert Image.open(scan_directory / frame["file_path"]).size == (frame["w"], frame["h"])
    rays = np.dstack(
        [(x + 0.5 - frame["cx"]) / frame["fl_x"], -(y + 0.5 - frame["cy"]) / frame["fl_y"], -np.ones(x.shape)]
    )
    pose = np.array(frame["transform_matrix"])
    points = ((rays * z_m[..., None]) @ pose[:3, :3].T + pose[:3, 3])[z_m > 0].astype(np.float32)
    np.testing.assert_allclose(points, camera.unproject_depth(z_m.astype(np.float32))[z_m > 0], atol=1e-4)
    assert np.percentile(raycaster.compute_distance(points).numpy(), 90) < 0.003


def test_splat_is_a_standard_ply(scan_directory, labelled_output):
    cloud = o3d.t.io.read_point_cloud(scan_directory / "splat.ply").point
    assert len(cloud.positions) == labelled_output.read_record("fit")["facts"]["gaussians"]
    assert (cloud.rot.shape[1], cloud.scale.shape[1], cloud.f_dc.shape[1]) == (4, 3, 3)


def test_files_keep_the_source_frame_names(scannerapp_output, scannerapp_export, tmp_path, cli):
    assert cli("export", scannerapp_output.root, "--out", tmp_path, "--only=frames", "--allow-flag=all").exit_code == 0
    scan_directory = tmp_path / scannerapp_output.segment
    stems = [path.stem for path in (scan_directory / "wide/depth").iterdir()]
    assert len(stems) >= 12
    result = cli("export", scannerapp_output.root, "--out", tmp_path, "--camera=ultrawide", "--allow-flag=all")
    result.assert_input_error("no ultrawide")
    assert not (scan_directory / "mesh.ply").exists()
    for stem in stems:
        exported_rgb = read_image(scan_directory / f"wide/rgb/{stem}.jpg").astype(int)
        assert abs(exported_rgb - read_image(scannerapp_export / f"{stem}.jpg")).mean() < 4


def test_unsafe_names_neither_escape_the_directory_nor_collide(tiny_output, tmp_path, cli):
    names = ["../../up.jpg", "A.png", "a.jpg", "..", "1.5.JPG", "c:\\x", "1.25", "é ü.jpg"]
    names = names[: len(open_scan(tiny_output.root).frames())]
    copy_scan(tiny_output, tmp_path / "store", "a", frame_names=names)
    assert (
        cli("export", tmp_path / "store", "--out", tmp_path / "exported", "--only=frames", "--camera=wide").exit_code
        == 0
    )
    stems = {path.stem.casefold() for path in (tmp_path / "exported/a/wide/depth").iterdir()}
    assert len(stems) == len(names) == len(list((tmp_path / "exported").rglob("*.jpg")))
    assert {"up", "a", "1.5", "1.25"} < stems


def test_excludes_flagged_scans_with_a_warning(tiny_output, tmp_path, cli):
    copy_scan(tiny_output, copy_scan(tiny_output, tmp_path / "store", "a"), "b", flags=["poor_fit"])
    export_arguments = ("export", tmp_path / "store", "--out", tmp_path / "exported", "--only=splat")
    assert "b is flagged poor_fit" in cli(*export_arguments).err
    assert [path.name for path in (tmp_path / "exported").iterdir()] == ["a"]
    cli(*export_arguments, "--segment=b").assert_input_error("b is flagged poor_fit", "--allow-flag")
    assert cli(*export_arguments, "--segment=b", "--allow-flag=poor_fit").exit_code == 0
    assert (tmp_path / "exported/b/splat.ply").exists()


def test_second_export_replaces_only_exported_files(tiny_output, tmp_path, cli):
    export_arguments = ("export", tmp_path / "store", "--out", tmp_path / "exported")
    frame_count = len(open_scan(tiny_output.root).frames())
    depth_directory = tmp_path / "exported/a/wide/depth"
    for fingerprint in ("p", "q"):
        frame_names = [f"{fingerprint}{number}" for number in range(frame_count)]
        copy_scan(tiny_output, tmp_path / "store", "a", frame_names=frame_names, fingerprint=fingerprint)
        if fingerprint == "p":
            assert cli(*export_arguments, "--only=nerfstudio", "--only=splat").exit_code == 0
        assert cli(*export_arguments, "--only=frames", "--camera=wide", "--min-confidence=0").exit_code == 0
        (depth_directory / "notes.txt").write_text("user data")
    expected_names = {"notes.txt", *(f"q{number}.png" for number in range(frame_count))}
    assert {path.name for path in depth_directory.iterdir()} == expected_names
    confidence = read_image(depth_directory.parent / "confidence/q1.png")
    np.testing.assert_array_equal(read_image(depth_directory / "q1.png") > 0, confidence > 0)
    other_names = [path.name for path in (tmp_path / "exported/a").rglob("*.*") if "wide" not in path.parts]
    assert other_names == [".splatlabel-export.json"]
    (tmp_path / "exported/a/splat.ply").write_text("user data")
    cli(*export_arguments, "--only=splat").assert_input_error("splat.ply", "choose another --out")
    assert (tmp_path / "exported/a/splat.ply").read_text() == "user data"


def test_exports_from_s3_to_s3(tiny_output, s3, tmp_path):
    s3.upload(copy_scan(tiny_output, tmp_path / "store", "a"), "bucket/to-export")
    result = s3.run_cli(
        "export", "s3://bucket/to-export", "--out=s3://bucket/exported", "--only=nerfstudio", "--camera=wide"
    )
    assert result.returncode == 0, result.stderr
    scan_directory = s3.download("bucket/exported/a", tmp_path / "exported")
    frames = json.loads((scan_directory / "transforms.json").read_text())["frames"]
    assert frames
    assert all(read_image(scan_directory / frame["depth_file_path"]).any() for frame in frames)


def test_long_names_are_truncated_without_colliding(tiny_output, tmp_path, cli):
    names = [f"{'é' * 115}{number}.jpg" for number in range(len(open_scan(tiny_output.root).frames()))]
    copy_scan(tiny_output, tmp_path / "store", "a", frame_names=names)
    assert (
        cli("export", tmp_path / "store", "--out", tmp_path / "files", "--only=frames", "--camera=wide").exit_code == 0
    )
    entries = json.loads((tmp_path / "files/a/wide/cameras.json").read_text())
    assert [entry["source_name"] for entry in entries] == names
    assert len({(tmp_path / f"files/a/wide/rgb/{entry['name']}.jpg").read_bytes() for entry in entries}) == len(names)


def test_exports_the_lidar_and_the_laser_on_request(tiny_output, tmp_path, cli):
    scan = open_scan(tiny_output.root)
    command = ("export", tiny_output.root, "--out", tmp_path, "--allow-flag=all", "--camera=wide")
    assert cli(*command, "--only=frames").exit_code == 0
    assert not list(tmp_path.rglob("l*"))
    assert cli(*command, "--only=lidar", "--only=laser").exit_code == 0
    for series, target in (("wide", "splat"), ("laser", "laser")):
        directory = tmp_path / scan.segment / series
        frames = scan.frames(target=target)
        assert frames
        for frame_info, (stem, camera) in zip(frames, iter_cameras(directory.parent, series), strict=True):
            frame = scan.read(frame_info).trusted()
            assert camera.pinhole == frame.camera.pinhole
            for name, expected_m in (("depth", frame.depth_m), ("lidar", frame.lidar.depth_m)):
                np.testing.assert_allclose(read_image(directory / name / f"{stem}.png") / 1000, expected_m, atol=1e-6)
            np.testing.assert_array_equal(
                read_image(directory / f"lidar_confidence/{stem}.png"), frame.lidar.confidence
            )
