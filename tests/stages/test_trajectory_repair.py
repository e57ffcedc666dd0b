"""The geometric consistency check, and the repair of tracking jumps and tracking loss."""

from dataclasses import replace

import numpy as np
import pytest
from scipy.spatial.transform import Rotation

from splatlabel.common.errors import InputError
from splatlabel.common.geometry import consistency_check
from splatlabel.common.geometry.camera import Camera
from splatlabel.common.geometry.reprojection import select_confident_depth
from splatlabel.common.geometry.trajectory import make_se3_matrix
from splatlabel.common.rrd.scan_writer import write_source_layers
from splatlabel.simulate import Simulation
from splatlabel.simulate.rig import Rig
from splatlabel.simulate.scan import simulate_recording
from splatlabel.stages.select.jump_detection import DepthSequence
from splatlabel.stages.select.trajectory_repair import TrajectoryRepair
from tests.support import exports

OPENCV_FROM_OPENGL = np.diag([1.0, -1, -1, 1])
FLIP_Y = np.diag([1, -1, 1, 1])
ROLL_90_DEGREES = make_se3_matrix(Rotation.from_rotvec([0, 0, np.pi / 2]), np.zeros(3))
FRAME_COUNT = 40


class LidarSequence:
    """Simulated LiDAR frames at 10 Hz, with their tracked poses."""

    def __init__(self, seed):
        rig = Rig(Simulation(seed=seed, size=320, drift=2, lidar_error=1.5, clutter=6))
        times_s = np.arange(FRAME_COUNT) * 0.1
        self.times_ns = np.rint(times_s * 1e9).astype(np.int64)
        self.pinholes = [rig.get_true_camera(time_s).pinhole for time_s in times_s]
        self.poses = np.array([rig.get_tracked_pose(time_s) for time_s in times_s])
        self.lidars = [rig.render_lidar(time_s) for time_s in times_s]

    def create_cameras(self, poses, focal_scale=1):
        return [
            Camera(replace(pinhole, fx=focal_scale * pinhole.fx, fy=focal_scale * pinhole.fy), pose)
            for pinhole, pose in zip(self.pinholes, poses, strict=True)
        ]

    def check_geometry(self, poses, *, focal_scale=1, depth_scale=1):
        lidars = [replace(lidar, depth_m=lidar.depth_m * depth_scale) for lidar in self.lidars]
        cameras = self.create_cameras(poses, focal_scale)
        consistency_check.check_geometry(self.times_ns, cameras, lidars.__getitem__, name="scan", stage="ingest")

    def repair_poses(self, poses, indices=range(FRAME_COUNT)):
        """Return the repair of `poses[indices]`, and each retained frame's distance from its original position."""
        times_ns = self.times_ns[list(indices)]
        all_cameras = self.create_cameras(poses)
        cameras = [all_cameras[index] for index in indices]
        lidars = [self.lidars[index] for index in indices]
        repair = TrajectoryRepair(times_ns, DepthSequence(cameras, lambda index: select_confident_depth(lidars[index])))
        errors_m = {
            index: np.linalg.norm(camera.position - self.poses[index, :3, 3])
            for index, camera in zip(indices, repair.correct_cameras(times_ns, cameras), strict=True)
            if camera
        }
        return repair, errors_m


@pytest.fixture(scope="module", params=[31, 32, 33])
def sequence(request):
    return LidarSequence(request.param)


def corrupt_poses(poses, map_quaternions=lambda xyzw: xyzw, translation_scale=1):
    quaternions = map_quaternions(Rotation.from_matrix(poses[:, :3, :3]).as_quat())
    return make_se3_matrix(Rotation.from_quat(quaternions), translation_scale * poses[:, :3, 3])


def test_valid_scan_passes_in_any_world_frame_and_is_unchanged(sequence):
    rng = np.random.default_rng(0)
    sequence.check_geometry(make_se3_matrix(Rotation.random(rng=rng), rng.normal(0, 100, 3)) @ sequence.poses)
    repair, errors_m = sequence.repair_poses(sequence.poses)
    assert repair.jump_count == 0
    assert list(errors_m.values()) == [0] * FRAME_COUNT


@pytest.mark.parametrize(
    ("corrupt", "expected_message"),
    [
        (lambda poses: poses @ OPENCV_FROM_OPENGL, "OpenGL's and OpenCV's"),
        (np.linalg.inv, "world to camera"),
        (lambda poses: np.linalg.inv(poses @ OPENCV_FROM_OPENGL), "world to camera"),
        (lambda poses: corrupt_poses(poses, lambda xyzw: np.roll(xyzw, 1, 1)), "w, x, y, z"),
        (lambda poses: corrupt_poses(poses, lambda xyzw: xyzw * (1, 1, 1, -1)), "transposed"),
        (lambda poses: corrupt_poses(poses, translation_scale=100), "100 times larger"),
        (lambda poses: FLIP_Y @ poses @ FLIP_Y, "left-handed"),
        (lambda poses: poses @ ROLL_90_DEGREES, "turned by 270"),
        (lambda poses: np.tile(np.eye(4), (FRAME_COUNT, 1, 1)), "not tracked"),
        (lambda poses: np.random.default_rng(0).permutation(poses), "other frames"),
    ],
)
def test_rejects_wrong_poses_with_diagnosis(sequence, corrupt, expected_message):
    with pytest.raises(InputError, match=expected_message):
        sequence.check_geometry(corrupt(sequence.poses))


@pytest.mark.parametrize(
    ("scales", "expected_message"),
    [
        ({"depth_scale": 5}, "units differ"),
        ({"depth_scale": 1.4}, "units differ"),
        ({"depth_scale": 0.001}, "1000 times larger"),
        ({"focal_scale": 2}, "focal length"),
        ({"focal_scale": 0.7}, "focal length"),
    ],
)
def test_rejects_wrong_units_and_intrinsics_with_diagnosis(sequence, scales, expected_message):
    with pytest.raises(InputError, match=expected_message):
        sequence.check_geometry(sequence.poses, **scales)


def test_rejects_consistent_units_other_than_metres(sequence):
    with pytest.raises(InputError, match="not metres"):
        sequence.check_geometry(corrupt_poses(sequence.poses, translation_scale=1000), depth_scale=1000)


def test_select_checks_geometry_of_corpus_scan(tmp_path, cli):
    recording = simulate_recording(Simulation(seconds=3, fps=5, size=128, ultrawide=False, laser=False))
    inverted_recording = replace(recording, world_from_rig=np.linalg.inv(recording.world_from_rig))
    scan_directory = tmp_path / recording.segment
    scan_directory.mkdir()
    write_source_layers(inverted_recording, lambda layer: scan_directory / f"{layer}.rrd")
    result = cli("run", scan_directory, "--out", tmp_path / "out", "--preset=offline", "--min-frames=2")
    result.assert_input_error(recording.segment, "world to camera", "select.check_geometry")


@pytest.mark.parametrize("jump_m", [0.1, 1, 30])
@pytest.mark.parametrize("section", [slice(26, None), slice(None, 12)])
def test_jump_is_repaired_into_world_frame_of_longer_section(sequence, section, jump_m):
    direction = Rotation.random(rng=np.random.default_rng(1)).apply([1, 0, 0])
    jump = make_se3_matrix(Rotation.from_rotvec([0, 0, min(2, jump_m / 5)]), jump_m * direction)
    poses = sequence.poses.copy()
    poses[section] = jump @ poses[section]
    sequence.check_geometry(poses)
    repair, errors_m = sequence.repair_poses(poses)
    assert (repair.jump_count, repair.repaired_jump_count, len(errors_m)) == (1, 1, FRAME_COUNT)
    assert max(errors_m.values()) < 0.03  # `fuse` refines the remainder


def test_glitch_drops_only_its_own_frame(sequence):
    poses = sequence.poses.copy()
    poses[20] = np.eye(4)
    _, errors_m = sequence.repair_poses(poses)
    assert errors_m == {index: 0 for index in range(FRAME_COUNT) if index != 20}


def test_section_after_tracking_loss_is_dropped_if_inconsistent(sequence):
    tracked_indices = np.r_[:22, 27:FRAME_COUNT]
    poses = sequence.poses.copy()
    _, errors_m = sequence.repair_poses(poses, tracked_indices)
    assert len(errors_m) == 35

    for offset_m in (0.25, 0.7):
        poses[27:, :3, 3] = sequence.poses[27:, :3, 3] + offset_m * poses[27, :3, 2]
        repair, errors_m = sequence.repair_poses(poses, tracked_indices)
        assert (repair.jump_count, list(errors_m)) == (1, list(range(22)))

    poses[27:, :3, 3] += 50  # a section without overlap is still flagged
    repair, _ = sequence.repair_poses(poses, tracked_indices)
    assert repair.jump_count == 1


def test_transient_occluder_drops_no_other_frame(sequence, monkeypatch):
    lidars = list(sequence.lidars)
    occluded_depth_m = np.where(np.arange(256) < 160, 0.9, lidars[15].depth_m).astype(np.float32)
    lidars[15] = replace(lidars[15], depth_m=occluded_depth_m)
    monkeypatch.setattr(sequence, "lidars", lidars)
    _, errors_m = sequence.repair_poses(sequence.poses)
    assert set(errors_m) >= set(range(FRAME_COUNT)) - {15}


@pytest.mark.parametrize("is_on_tripod", [False, True])
def test_person_who_fills_most_of_the_image_is_not_a_jump(sequence, monkeypatch, is_on_tripod):
    source_indices = [0] * FRAME_COUNT if is_on_tripod else list(range(FRAME_COUNT))
    lidars = [sequence.lidars[index] for index in source_indices]
    for step, index in enumerate(range(14, 20)):
        is_person = abs(np.arange(256) - 50 * step) < 150
        depth_m = np.where(is_person, 0.5 + 0.08 * step, lidars[index].depth_m).astype(np.float32)
        lidars[index] = replace(lidars[index], depth_m=depth_m)
    monkeypatch.setattr(sequence, "lidars", lidars)
    repair, errors_m = sequence.repair_poses(sequence.poses[source_indices])
    assert (repair.jump_count, len(errors_m)) == (0, FRAME_COUNT)


def test_jump_between_keyframes_is_repaired(sequence):
    keyframe_indices = range(0, FRAME_COUNT, 4)
    assert sequence.repair_poses(sequence.poses, keyframe_indices)[0].jump_count == 0
    poses = sequence.poses.copy()
    poses[24:, :2, 3] += 0.3 * poses[24, :2, 2] / np.linalg.norm(poses[24, :2, 2])  # along the floor
    repair, errors_m = sequence.repair_poses(poses, keyframe_indices)
    assert (repair.jump_count, repair.repaired_jump_count, len(errors_m)) == (1, 1, len(keyframe_indices))
    assert max(errors_m.values()) < 0.1  # `fuse` refines the remainder


def test_frames_with_frozen_or_missing_pose_are_not_selected(scene, run_selection, tmp_path):
    cameras = list(scene.cameras)
    cameras[6:9] = [cameras[5]] * 3
    cameras[15:17] = [replace(cameras[0], world_from_camera=np.full((4, 4), np.nan))] * 2
    output = run_selection(exports.write_stray(tmp_path / "scan", replace(scene, cameras=cameras)))
    frame_numbers = [int(output.frame_names[frame.time_ns]) for frame in output.load_selected_frames()]
    assert frame_numbers == [*range(6), *range(9, 15), *range(17, 24)]
    assert output.read_record("ingest")["facts"]["untracked_frames"] == 2
