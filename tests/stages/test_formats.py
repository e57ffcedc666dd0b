"""Every reader, on the same simulated scene."""

import json
import shutil
import subprocess
from dataclasses import astuple, replace
from types import SimpleNamespace

import av
import numpy as np
import pyarrow.parquet as pq
import pytest
from scipy.spatial.transform import Rotation

from splatlabel.common.errors import InputError
from splatlabel.common.geometry.trajectory import make_se3_matrix
from splatlabel.common.image import codecs
from splatlabel.common.rrd import entities, video
from splatlabel.common.scan.image_table import ImageTableReader
from splatlabel.common.storage.store import Store
from splatlabel.discovery.sources import discover_sources
from splatlabel.stages.ingest import readers
from splatlabel.stages.ingest.capture import Capture, CaptureFrame, DroppedFrames
from splatlabel.stages.ingest.directory import Directory
from splatlabel.stages.ingest.frames import CaptureDecoder
from tests.support import exports
from tests.support.exports import FORMATS, STREET_ADDRESS
from tests.support.runs import QUICK_OPTIONS, run_pipeline

SHARED_INTRINSICS_FORMATS = ("stray-2022", "stray-2021", "r3d-old")


def load_indexed_frames(output, name, scene):
    """Return (scene index, frame) for each selected frame, matched by frame name."""
    indices = {FORMATS[name].get_frame_name(scene, index): index for index in range(len(scene.times_s))}
    return [(indices[output.frame_names[frame.time_ns]], frame) for frame in output.load_selected_frames()]


def load_depth_labels_m(output):
    blobs = output.open_layer("splat_depth").read_blobs(
        f"{entities.LABEL_PINHOLES['wide']}/depth_splat", "EncodedDepthImage:blob"
    )
    return {time_ns: codecs.decode_depth(blobs[row]) for row, time_ns in enumerate(blobs.times_ns.tolist())}


@pytest.mark.parametrize("name", FORMATS)
def test_format_preserves_geometry_and_frame_names(name, scene, get_export_path, run_selection):
    output = run_selection(get_export_path(name), "--set=select.window_s=0.01")
    world_from_scene = FORMATS[name].get_world_from_scene(scene)
    image_table = ImageTableReader(output.get_file_path("select", "wide.parquet"))
    frames = load_indexed_frames(output, name, scene)
    assert len(frames) >= 22
    for index, frame in frames:
        true_camera = scene.cameras[index]
        np.testing.assert_allclose(
            frame.camera.world_from_camera, world_from_scene @ true_camera.world_from_camera, atol=5e-4
        )
        tolerance = 0.03 if name in SHARED_INTRINSICS_FORMATS else 1e-5
        np.testing.assert_allclose(astuple(frame.camera.pinhole), astuple(true_camera.pinhole), rtol=tolerance)
        depth_m = codecs.decode_depth(image_table.read(frame.time_ns, "lidar"))
        np.testing.assert_allclose(depth_m, scene.lidars[index].depth_m, atol=2.1e-3 if "exr" in name else 1e-6)
        rgb = codecs.decode_rgb(image_table.read(frame.time_ns, "rgb")).astype(float)
        errors = [abs(rgb - other).mean() for other in scene.rgbs]
        assert np.argmin(errors) == index
        assert min(errors) < 8
        if name not in ("stray-2021", "record3d-exr"):
            confidence = codecs.decode_grey(image_table.read(frame.time_ns, "confidence"))
            np.testing.assert_array_equal(confidence[8:-8, 8:-8], scene.lidars[index].confidence[8:-8, 8:-8])
    assert output.read_record("select")["facts"]["world_up"] @ world_from_scene[:3, 2] > 0.8
    assert output.read_record("select")["facts"]["pose_jumps"] == 0 or name == "stray-2021"  # assumed to be 60 Hz
    for layer in output.layer_paths:
        content = b"".join(batch.serialize().to_pybytes() for batch in output.open_layer(layer).iter_batches())
        assert not any(location.encode() in content for location in (STREET_ADDRESS, "48.858"))
    assert not any("48.858" in path.read_text() for path in output.root.glob("segments/*/*.json"))


@pytest.fixture(scope="module")
def outputs_by_format(get_export_path, tmp_path_factory):
    options = [*QUICK_OPTIONS, "--set=fuse.voxel_m=0.025", "--set=evaluate.max_frames=3"]
    return {
        name: run_pipeline(get_export_path(name), tmp_path_factory.mktemp(name), options)
        for name in ("stray", "polycam", "r3d", "arkitscenes-zipped")
    }


def test_depth_labels_agree_across_formats(outputs_by_format, scene):
    depths_by_format = {}
    for name, output in outputs_by_format.items():
        labels = load_depth_labels_m(output)
        depths_by_format[name] = {
            index: labels[frame.time_ns] for index, frame in load_indexed_frames(output, name, scene)
        }
    reference_depths_m = depths_by_format.pop("stray")
    assert len(depths_by_format) == 3
    for name, depths_m in depths_by_format.items():
        common_indices = reference_depths_m.keys() & depths_m.keys()
        assert len(common_indices) >= 20, name
        for index in common_indices:
            valid_mask = (reference_depths_m[index] > 0) & (depths_m[index] > 0)
            assert valid_mask.mean() > 0.8, (name, index)
            assert np.median(abs(reference_depths_m[index] - depths_m[index])[valid_mask]) < 0.002, (name, index)


def test_arkitscenes_scores_laser_and_flags_omitted_ultrawide(outputs_by_format):
    output = outputs_by_format["arkitscenes-zipped"]
    assert output.scores["laser"]["frames"] == 3
    assert output.scores["laser"]["candidates"]["splat"]["median_mm"] < 10
    assert "ultrawide left out" in output.read_record("ingest")["facts"]["summary"]
    assert output.read_record("publish")["facts"]["flags"] == ["ultrawide_has_no_lens_model"]


def test_black_border_is_excluded_from_labels_and_sharpness(outputs_by_format, get_export_path, run_selection):
    bordered_output = outputs_by_format["polycam"]
    border_mask = exports.add_pincushion_border(np.ones((240, 320, 3), np.uint8))[..., 0] == 0
    for depth_m in load_depth_labels_m(bordered_output).values():
        assert not depth_m[border_mask].any()
        assert (depth_m > 0).mean() > 0.85
    sharpness = [
        np.median(pq.read_table(output.get_file_path("select", "scores.parquet"))["sharpness"])
        for output in (bordered_output, run_selection(get_export_path("polycam-uncorrected")))
    ]
    assert sharpness[0] == pytest.approx(sharpness[1], rel=0.1)


@pytest.mark.parametrize("options", [{"uncorrected": False}, {"medium_confidence": 54}])
def test_reads_polycam_with_only_corrected_frames_or_other_confidence_levels(scene, run_selection, tmp_path, options):
    output = run_selection(exports.write_polycam(tmp_path / "scan", scene, **options))
    image_table = ImageTableReader(output.get_file_path("select", "wide.parquet"))
    frame = output.load_selected_frames()[0]
    assert {1, 2} <= set(np.unique(codecs.decode_grey(image_table.read(frame.time_ns, "confidence"))))
    np.testing.assert_allclose(frame.camera.position, exports.Y_UP_FROM_Z_UP[:3, :3] @ scene.cameras[0].position, 1e-5)


def test_polycam_ignores_corrected_cameras_without_corrected_images(scene, get_export_path, run_selection, tmp_path):
    directory = shutil.copytree(get_export_path("polycam"), tmp_path / "scan")
    shutil.rmtree(directory / "keyframes/corrected_images")
    expected = exports.Y_UP_FROM_Z_UP[:3, :3] @ scene.cameras[0].position + exports.POLYCAM_OFFSET_M
    np.testing.assert_allclose(run_selection(directory).load_selected_frames()[0].camera.position, expected, atol=1e-5)


def test_video_is_reencoded_only_if_it_has_b_frames(get_export_path, run_selection):
    entity = entities.get_video_entity("wide")
    passthrough_layer = run_selection(get_export_path("stray")).open_layer("video_wide")
    reencoded_layer = run_selection(get_export_path("stray-b-frames")).open_layer("video_wide")
    assert passthrough_layer.read_static(entity)["VideoStream:codec"] == [video.HEVC]
    assert reencoded_layer.read_static(entity)["VideoStream:codec"] == [video.AV1]
    samples = passthrough_layer.read_blobs(entity, "VideoStream:sample")
    decoded = video.decode_packets((samples[row] for row in range(len(samples))), video.HEVC)
    with av.open(get_export_path("stray") / "rgb.mp4") as original:
        for frame, expected_frame in zip(decoded, original.decode(video=0), strict=True):
            np.testing.assert_array_equal(frame.to_ndarray(), expected_frame.to_ndarray())


@pytest.mark.parametrize("text", [STREET_ADDRESS, "VideoHandler"], ids=["container", "stream"])
def test_reads_video_with_non_utf8_metadata(get_export_path, run_selection, tmp_path, text):
    directory = shutil.copytree(get_export_path("stray"), tmp_path / "scan")
    content = (directory / "rgb.mp4").read_bytes()
    assert text.encode() in content
    (directory / "rgb.mp4").write_bytes(content.replace(text.encode(), text.encode()[:-2] + b"\xfc\xff"))
    assert len(run_selection(directory).load_selected_frames()) == 24


def test_source_layers_pass_rerun_verify(outputs_by_format):
    paths = [path for output in outputs_by_format.values() for path in output.layer_paths.values()]
    subprocess.run(["rerun", "rrd", "verify", *paths], check=True)


@pytest.mark.parametrize(
    ("frame_slice", "first_index"), [(slice(0, -1), 0), (slice(1, None), 1), (slice(1, -1), 1), (slice(2, None), 2)]
)
def test_aligns_trimmed_video_photometrically(scene, run_selection, tmp_path, frame_slice, first_index):
    directory = exports.write_stray(tmp_path / "scan", scene)
    exports.write_video(directory / "rgb.mp4", scene.rgbs[frame_slice])
    output = run_selection(directory)
    assert list(output.frame_names.values()) == [f"{index:06}" for index in range(24)[frame_slice]]
    assert output.frame_names[output.load_selected_frames()[0].time_ns] == f"{first_index:06}"


def test_rejects_video_with_missing_interior_frame(scene, tmp_path, cli):
    directory = exports.write_stray(tmp_path / "scan", scene)
    exports.write_video(directory / "rgb.mp4", scene.rgbs[:10] + scene.rgbs[11:], b_frames=True)
    cli("run", directory, "--out", tmp_path / "out", *QUICK_OPTIONS).assert_input_error("rgb.mp4", "in its middle")


def test_skips_frames_with_truncated_odometry_or_missing_depth(scene, get_export_path, run_selection, tmp_path):
    directory = shutil.copytree(get_export_path("stray"), tmp_path / "scan")
    lines = (directory / "odometry.csv").read_text().splitlines()
    (directory / "odometry.csv").write_text("\n".join([*lines[:-1], lines[-1][:30]]))
    (directory / "depth/000007.png").unlink()
    output = run_selection(directory)
    assert [index for index, _ in load_indexed_frames(output, "stray", scene)] == [*range(7), *range(8, 23)]
    assert output.read_record("ingest")["facts"]["unreadable_frames"] == 2


def write_toy_export(directory, scene):
    exports.write_plain(directory, scene, confidence=False)
    (directory / "poses.csv").unlink()
    (directory / "images").rename(directory / "toy_images")
    records = [
        {"time_s": time_s, "pose": camera.world_from_camera.tolist(), "intrinsics": astuple(camera.pinhole)[:4]}
        for _, time_s, camera, _, _ in scene.iter_frames()
    ]
    (directory / "toy.json").write_text(json.dumps(records))
    return directory


def read_toy_capture(directory):
    colour_files = directory.index_files_by_number("toy_images", "jpg")
    depth_files = directory.index_files_by_number("depth", "png")
    frames = [
        CaptureFrame(
            name=f"toy-{index}",
            time_s=record["time_s"],
            world_from_camera=np.array(record["pose"]),
            intrinsics=record["intrinsics"],
            colour=colour_files[index],
            depth=depth_files[index],
        )
        for index, record in enumerate(directory.require_file("toy.json").read(json.loads))
    ]
    dropped_frames = DroppedFrames(directory, len(frames))
    return Capture(kind="toy", directory=directory, frames=frames, dropped_frames=dropped_frames, world_up=None)


def test_new_reader_needs_only_a_registry_entry(scene, run_selection, tmp_path, monkeypatch):
    directory = write_toy_export(tmp_path / "scan", scene)
    with pytest.raises(InputError, match="no scan is there"):
        discover_sources(str(directory), [])
    reader = SimpleNamespace(is_export=lambda directory: "toy.json" in directory, read_capture=read_toy_capture)
    monkeypatch.setattr(readers, "READERS", [*readers.READERS, reader])
    (source,) = discover_sources(str(directory), [])
    assert (source.kind, source.is_export) == ("toy", True)
    output = run_selection(directory)
    names = [output.frame_names[frame.time_ns] for frame in output.load_selected_frames()]
    assert names == [f"toy-{index}" for index in range(24)]


def test_decoder_applies_sensor_limits_of_capture(scene, tmp_path):
    capture = read_toy_capture(Directory(Store(str(write_toy_export(tmp_path / "scan", scene)))))
    range_m = float(np.median(scene.lidars[0].depth_m))
    decoder = CaptureDecoder(replace(capture, sensor_range_m=range_m), tmp_path)
    lidar = decoder.try_read_lidar(capture.frames[0])
    np.testing.assert_array_equal(lidar.confidence > 0, (lidar.depth_m > 0) & (lidar.depth_m <= range_m))

    width, height = decoder.colour_size
    frames = [replace(frame, intrinsics=[width, width, 0.6 * width, 0.5 * height]) for frame in capture.frames]
    assert len(CaptureDecoder(replace(capture, frames=frames, principal_point_tolerance=0.15), tmp_path).cameras) == 24
    with pytest.raises(InputError, match="does not match its intrinsics"):
        CaptureDecoder(replace(capture, frames=frames), tmp_path)


def test_labels_scan_with_orientation_change(tmp_path):
    rolled_scene = exports.create_scene(roll=lambda time_s: np.pi / 2 * np.clip(time_s - 2, 0, 1))
    output = run_pipeline(
        exports.write_stray(tmp_path / "scan", rolled_scene),
        tmp_path / "out",
        [*QUICK_OPTIONS, "--set=fuse.voxel_m=0.025"],
    )
    labels = load_depth_labels_m(output)
    frames = load_indexed_frames(output, "stray", rolled_scene)
    assert output.read_record("publish")["facts"]["flags"] == []
    assert {frame.camera.compute_upright_rot90_count(np.array([0, 1, 0])) % 2 for _, frame in frames} == {0, 1}
    for index in (6, 18):
        depth_m = labels[dict(frames)[index].time_ns]
        laser_m = rolled_scene.laser_depths_m[index]
        assert np.median(abs(depth_m - laser_m)[laser_m > 0]) < 0.01


@pytest.mark.parametrize(
    "options", [{"depth": "exr", "confidence": False}, {"per_frame_intrinsics": False, "times": False}]
)
def test_reads_plain_layout_variants(scene, run_selection, tmp_path, options):
    output = run_selection(exports.write_plain(tmp_path / "scan", scene, **options))
    assert [index for index, _ in load_indexed_frames(output, "plain", scene)] == list(range(24))


@pytest.mark.parametrize("seed", range(6))
def test_reader_handles_arbitrary_world_frame_and_dropped_frames(scene, run_selection, tmp_path, seed):
    rng = np.random.default_rng(seed)
    name = ["stray", "polycam", "r3d", "scannerapp", "arkitscenes", "plain"][seed]
    world_transform = make_se3_matrix(Rotation.random(rng=rng), rng.uniform(-50, 50, 3))
    rows = np.sort(rng.choice(24, 18, replace=False))
    untracked_index = rng.integers(1, 17)
    cameras = [
        replace(camera, world_from_camera=world_transform @ camera.world_from_camera) for camera in scene.cameras
    ]
    cameras[rows[untracked_index]] = replace(cameras[0], world_from_camera=np.full((4, 4), np.nan))
    sparse_scene = exports.ExportScene(
        *([items[row] for row in rows] for items in (scene.times_s, cameras, scene.rgbs, scene.lidars)), {}
    )
    output = run_selection(FORMATS[name].write(tmp_path / "scan", sparse_scene))
    frames = load_indexed_frames(output, name, sparse_scene)
    assert [index for index, _ in frames] == [index for index in range(18) if index != untracked_index]
    for index, frame in frames:
        expected = FORMATS[name].get_world_from_scene(sparse_scene) @ sparse_scene.cameras[index].world_from_camera
        np.testing.assert_allclose(frame.camera.world_from_camera, expected, atol=2e-3)
