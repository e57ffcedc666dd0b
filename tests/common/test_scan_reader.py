"""`ScanReader` on each irregularity of the corpus's format."""

from dataclasses import replace

import numpy as np
import pytest
import rerun as rr
from scipy.spatial.transform import Rotation

from splatlabel.common.errors import SkipScan
from splatlabel.common.geometry.camera import Pinhole
from splatlabel.common.geometry.trajectory import make_se3_matrix
from splatlabel.common.image import codecs
from splatlabel.common.rrd import entities, video, writer
from splatlabel.common.rrd.reader import LayerFile
from splatlabel.common.rrd.scan_reader import ScanReader
from splatlabel.common.rrd.scan_writer import RecordedCamera, Recording, write_source_layers
from splatlabel.common.scan.frames import load_frames
from splatlabel.common.scan.image_table import ImageTableReader
from splatlabel.common.scan.lidar import Lidar
from splatlabel.simulate import Simulation
from splatlabel.simulate.rig import Rig
from splatlabel.simulate.scan import simulate_recording
from tests.support.runs import SMALL_SCAN, TINY_OPTIONS, PipelineOutput, run_pipeline

FRAME_COUNT = 70
BIT_COLOURS = np.array([(30, 100, 200), (220, 160, 40)], np.uint8)  # for 0 and 1 in a frame's index
TIMES_NS = np.rint(np.arange(FRAME_COUNT) * 1e9 / 60).astype(np.int64)
FILE_TIMES_NS = (TIMES_NS + 900_000) // 10**6 * 10**6  # whole milliseconds, mostly just after the frame
LIDAR_INDICES = np.setdiff1d(np.arange(FRAME_COUNT), [20, 21])


def create_indexed_recording(**overrides):
    """Return a portrait scan in which every value encodes its frame's index. LiDAR and intrinsics lack two frames."""
    positions = np.c_[np.arange(FRAME_COUNT).clip(4, FRAME_COUNT - 4) / 100, np.zeros((FRAME_COUNT, 2))]
    images = (
        BIT_COLOURS[np.kron(index >> np.arange(8)[:, None] & 1, np.ones((16, 96), int))] for index in range(FRAME_COUNT)
    )
    wide = RecordedCamera(
        samples=video.encode_frames(zip(TIMES_NS, images, strict=True), crf=4, keyframe_interval=25),
        pinhole_times_ns=FILE_TIMES_NS[LIDAR_INDICES],
        pinholes=[Pinhole(100.0 + index, 200.0 + index, 47.0, 63.0, 96, 128) for index in LIDAR_INDICES],
        rig_from_camera=np.eye(4),
    )
    lidar = (
        Lidar(np.full((16, 12), 1 + index / 100, np.float32), np.full((16, 12), index % 3, np.uint8))
        for index in LIDAR_INDICES
    )
    recording = Recording(
        segment="7",
        world_up=np.array([0, 0, 1.0]),
        properties={},
        pose_times_ns=TIMES_NS,
        world_from_rig=make_se3_matrix(Rotation.from_rotvec([0.1, 0.2, 0.3]), positions),
        cameras={"wide": wide},
        lidar_size=(12, 16),
        lidar=zip(FILE_TIMES_NS[LIDAR_INDICES].tolist(), lidar, strict=True),
        laser_depths_m=[
            (0, np.ones((128, 96), np.float32)),
            (int(FILE_TIMES_NS[30]), np.full((128, 96), 2, np.float32)),
        ],
    )
    return replace(recording, **overrides)


def open_scan(directory, recording=None):
    """Return a reader of the layers in `directory`, after writing `recording` there if it is given."""
    if recording:
        directory.mkdir(exist_ok=True)
        write_source_layers(recording, lambda layer: directory / f"{layer}.rrd")
    layers = {path.stem: (path, str(path)) for path in directory.glob("*.rrd")}
    return ScanReader(LayerFile(directory / "base.rrd").recording_id, layers)


def rewrite_layer(path, transform_chunks):
    chunks = transform_chunks(rr.chunk.RrdReader(path).store().stream().to_chunks())
    writer.write_layer(path, "7", chunks)


def get_posed_indices(scan):
    return [index for index, camera in enumerate(scan.get_cameras("wide", TIMES_NS)) if camera]


def test_av1_frames_match_their_timestamps_in_any_chunk_order(tmp_path):
    open_scan(tmp_path, create_indexed_recording())
    rewrite_layer(tmp_path / "video_wide.rrd", reversed)
    scan = open_scan(tmp_path)
    np.testing.assert_array_equal(scan.get_video_times_ns("wide"), TIMES_NS)
    stripes = np.array([video.convert_to_rgb(frame)[8::16, 48] for frame in scan.decode_video("wide")])
    assert ((stripes[..., 0] > 128) @ 2 ** np.arange(8)).tolist() == list(range(FRAME_COUNT))
    np.testing.assert_allclose(np.median(stripes[:, 7], axis=0), BIT_COLOURS[0], atol=2)


def test_intrinsics_are_per_frame_and_column_major(tmp_path):
    cameras = open_scan(tmp_path, create_indexed_recording()).get_cameras("wide", TIMES_NS)
    assert cameras[10].pinhole == Pinhole(110, 210, 47, 63, 96, 128)
    assert [cameras[index].pinhole.fx for index in (19, 20, 21, 22)] == [119, 119, 122, 122]


def test_skips_first_rows_at_time_zero(tmp_path):
    distinct_poses = make_se3_matrix(
        Rotation.identity(), np.c_[np.arange(FRAME_COUNT) / 100, np.zeros((FRAME_COUNT, 2))]
    )
    scan = open_scan(tmp_path, create_indexed_recording(world_from_rig=distinct_poses))
    assert get_posed_indices(scan) == list(range(1, FRAME_COUNT))
    assert scan.lidar.times_ns.tolist() == FILE_TIMES_NS[LIDAR_INDICES[1:]].tolist()
    assert (scan.lidar[0].depth_m[0, 0], scan.lidar[0].confidence[0, 0]) == (pytest.approx(1.01), 1)
    assert (len(scan.laser.times_ns), scan.laser.read_depth_m(0)[0, 0]) == (1, 2)


def test_skips_repeated_end_poses_with_or_without_declared_counts(tmp_path):
    assert get_posed_indices(open_scan(tmp_path / "a", create_indexed_recording())) == list(range(5, FRAME_COUNT - 4))
    counts = {"n_frames_before_pose_span": "NA", "n_frames_after_pose_span": 9}
    assert get_posed_indices(open_scan(tmp_path / "b", create_indexed_recording(properties=counts))) == list(
        range(5, FRAME_COUNT - 9)
    )


def test_constant_pose_is_stationary_unless_declared_as_padding(tmp_path):
    poses = np.tile(np.eye(4), (FRAME_COUNT, 1, 1))
    stationary_scan = open_scan(tmp_path / "a", create_indexed_recording(world_from_rig=poses))
    assert get_posed_indices(stationary_scan) == np.flatnonzero(TIMES_NS > 0).tolist()
    padding = {"n_frames_before_pose_span": FRAME_COUNT}
    with pytest.raises(SkipScan, match="tracked"):
        get_posed_indices(open_scan(tmp_path / "b", create_indexed_recording(world_from_rig=poses, properties=padding)))


def test_inverts_child_from_parent_transforms(tmp_path):
    original = open_scan(tmp_path, create_indexed_recording()).get_cameras("wide", TIMES_NS)[10]
    relation = writer.make_static_chunk(
        entities.RIG, rr.Transform3D.from_fields(relation=rr.TransformRelation.ChildFromParent)
    )
    rewrite_layer(tmp_path / "calibration.rrd", lambda chunks: [*chunks, relation])
    inverted = open_scan(tmp_path).get_cameras("wide", TIMES_NS)[10]
    np.testing.assert_allclose(inverted.world_from_camera, original.camera_from_world, atol=1e-6)


def test_select_pairs_each_frame_with_lidar_of_same_timestamp(tmp_path, cli):
    open_scan(tmp_path / "7", create_indexed_recording())
    disabled_thresholds = [
        f"--set=select.{key}=0" for key in ("min_sharpness", "min_texture", "min_relative_sharpness")
    ]
    options = ["--out", tmp_path / "out", "--preset=offline", "--min-frames=5", "--set=select.window_s=0.01"]
    options += ["--set=select.check_geometry=false"]  # the depth is only the frame's index
    assert cli("stage", "select", tmp_path / "7", *options, *disabled_thresholds).exit_code == 0
    output = PipelineOutput(tmp_path / "out", "7")
    frames = load_frames(output.get_file_path("select", "frames.parquet"))
    chosen_frames = [frame for frame in frames if frame.stream == "wide" and frame.chosen]
    indices = np.searchsorted(TIMES_NS, [frame.time_ns for frame in chosen_frames])
    assert indices.tolist() == [index for index in range(5, FRAME_COUNT - 4) if index in LIDAR_INDICES]
    image_table = ImageTableReader(output.get_file_path("select", "wide.parquet"))
    depths_m = [codecs.decode_depth(image_table.read(frame.time_ns, "lidar"))[0, 0] for frame in chosen_frames]
    np.testing.assert_allclose(depths_m, 1 + indices / 100, atol=1e-4)
    assert chosen_frames[0].camera.pinhole.size == (756, 1008)


def test_rectified_ultrawide_matches_ground_truth_at_interpolated_pose(tmp_path):
    simulation = Simulation(seed=4, seconds=1, fps=20, size=640, drift=0, laser=False)
    scan = open_scan(tmp_path, simulate_recording(simulation))
    rig = Rig(simulation)
    times_ns = scan.get_video_times_ns("ultrawide")
    cameras = scan.get_cameras("ultrawide", times_ns)
    images = list(map(video.convert_to_rgb, scan.decode_video("ultrawide")))
    assert cameras[0] is None
    true_pose = rig.get_true_camera(times_ns[4] * 1e-9).world_from_camera @ rig.rig_from_ultrawide
    np.testing.assert_allclose(cameras[4].world_from_camera, true_pose, atol=1e-3)
    rectified_camera = replace(cameras[4], pinhole=scan.rectifier.rectify_pinhole(cameras[4].pinhole))
    expected = rig.trace_ground_truth(rectified_camera).radiance

    def compute_correlation_distance(image):
        return 1 - np.corrcoef(image.ravel(), expected.ravel())[0, 1]

    assert compute_correlation_distance(scan.rectifier.rectify_image(images[4])) < 0.25 * compute_correlation_distance(
        images[4]
    )


def test_labels_do_not_depend_on_laser(tiny_output, tmp_path):
    directory = tmp_path / tiny_output.segment
    open_scan(directory, replace(simulate_recording(SMALL_SCAN), laser_depths_m=()))
    output_without_laser = run_pipeline(directory, tmp_path / "out", ["--preset", "offline", *TINY_OPTIONS])
    assert "laser" in tiny_output.scores
    assert "laser" not in output_without_laser.scores
    for name in ("wide.parquet", "ultrawide.parquet"):
        expected_bytes = tiny_output.get_file_path("render", name).read_bytes()
        assert output_without_laser.get_file_path("render", name).read_bytes() == expected_bytes


def test_excludes_and_flags_ultrawide_without_lens_model(tmp_path):
    recording = simulate_recording(Simulation(seconds=3, fps=10, size=256, portrait=True))
    cameras = {**recording.cameras, "ultrawide": replace(recording.cameras["ultrawide"], lens=None)}
    open_scan(tmp_path / recording.segment, replace(recording, cameras=cameras))
    output = run_pipeline(tmp_path / recording.segment, tmp_path / "out", ["--preset", "offline", *TINY_OPTIONS])
    assert output.read_record("publish")["facts"]["flags"] == ["ultrawide_has_no_lens_model"]
    assert "ultrawide_depth" not in output.layer_paths
    assert output.scores["laser"]["candidates"]["splat"]["median_mm"] < 30
