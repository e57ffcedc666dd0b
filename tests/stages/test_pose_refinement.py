"""Pose refinement and stereo, on small simulated scenes."""

from dataclasses import replace

import cv2
import numpy as np
import pytest
from scipy.spatial.transform import Rotation

from splatlabel.common.image import codecs
from splatlabel.common.image.ops import dilate_mask
from splatlabel.common.scan.frames import load_frames
from splatlabel.common.scan.lidar import Lidar
from splatlabel.simulate import Simulation
from splatlabel.simulate.rig import Rig
from splatlabel.simulate.scan import simulate_scan
from tests.support.runs import TINY_OPTIONS, run_pipeline
from tests.support.stage_harness import PINHOLE, StageHarness, compute_plane_depth_m, create_camera_at

FRONTAL_NORMAL = np.array([0, 0, 1.0])
DRIFTING_SCAN = Simulation(seed=2, seconds=4, fps=10, size=512, drift=3, mount_error=2, laser=False)


@pytest.fixture(scope="module")
def drifting_output(tmp_path_factory):
    directory = tmp_path_factory.mktemp("drifting")
    simulate_scan(str(directory / "scans"), DRIFTING_SCAN)
    options = ["--preset", "offline", *TINY_OPTIONS, "--set=select.window_s=0.1", "--set=select.label_size=512"]
    return run_pipeline(directory / "scans", directory / "out", options)


def load_camera_frames(output, stage):
    return [frame for frame in load_frames(output.get_file_path(stage, "frames.parquet")) if frame.stream != "lidar"]


def compute_pose_errors_m(frames):
    """Return each frame's position error of a point 2 m along its optical axis, after a similarity alignment.

    No measurement shows the scale that the LiDAR and the tracker have in common.
    """
    rig = Rig(DRIFTING_SCAN)

    def get_true_pose(frame):
        time_s = frame.time_ns * 1e-9
        if frame.stream == "wide":
            return rig.get_true_camera(time_s).world_from_camera
        return rig.get_true_ultrawide_pose(time_s)

    point_camera = np.array([0, 0, 2, 1])
    true_points = np.array([get_true_pose(frame) @ point_camera for frame in frames])[:, :3]
    estimated_points = np.array([frame.camera.world_from_camera @ point_camera for frame in frames])[:, :3]
    true_points -= true_points.mean(0)
    estimated_points -= estimated_points.mean(0)
    estimated_points *= np.linalg.norm(true_points) / np.linalg.norm(estimated_points)
    rotation, _ = Rotation.align_vectors(true_points, estimated_points)
    return np.linalg.norm(rotation.apply(estimated_points) - true_points, axis=1)


def test_corrects_drift_and_ultrawide_extrinsics_and_time_offset(drifting_output):
    result = drifting_output.read_record("fuse")["facts"]
    assert (result["mount_degrees"], result["lag_ms"]) == pytest.approx((0.6, 20), rel=0.2)
    frames = load_camera_frames(drifting_output, "fuse")
    tracked_errors_m = compute_pose_errors_m(load_camera_frames(drifting_output, "select"))
    refined_errors_m = compute_pose_errors_m(frames)
    for stream in ("wide", "ultrawide"):
        for held_out in (False, True):
            mask = [frame.stream == stream and frame.held_out == held_out for frame in frames]
            assert refined_errors_m[mask].mean() < 0.35 * tracked_errors_m[mask].mean()


def test_refinement_preserves_world_frame(drifting_output):
    def load_wide_poses(stage):
        frames = load_camera_frames(drifting_output, stage)
        return np.array([frame.camera.world_from_camera for frame in frames if frame.stream == "wide"])

    tracked, refined = load_wide_poses("select"), load_wide_poses("fuse")
    assert np.linalg.norm((refined - tracked)[:, :3, 3].mean(0)) < 0.002
    assert Rotation.from_matrix(refined[:, :3, :3] @ tracked[:, :3, :3].transpose(0, 2, 1)).mean().magnitude() < 0.001


def test_held_out_view_does_not_affect_mesh_or_splat(tmp_path):
    rig = Rig(DRIFTING_SCAN)
    held_out_index = 5

    def compute_checksums(directory, held_out_delay_s):
        views = []
        for index, time_s in enumerate(np.arange(12) * 0.1):
            camera = replace(rig.get_true_camera(time_s), world_from_camera=rig.get_tracked_pose(time_s))
            capture_time_s = time_s + held_out_delay_s * (index == held_out_index)
            views.append((camera, rig.render_wide(capture_time_s), rig.render_lidar(capture_time_s)))
        harness = StageHarness(directory)
        harness.stub_select_stage(views, held_out=[held_out_index])
        for stage in ("depth", "normals", "fuse"):
            harness.run(stage)
        harness.run("fit", steps=10, image_size=128)
        return {name: file.sha256 for stage in ("fuse", "fit") for name, file in harness.manifests[stage].files.items()}

    baseline = compute_checksums(tmp_path / "baseline", 0)
    perturbed = compute_checksums(tmp_path / "perturbed", 0.03)
    assert [name for name in baseline if baseline[name] != perturbed[name]] == ["frames.parquet"]


def render_pole_view(camera, wall_texture):
    """Return the image, mixed-pixel LiDAR and pole mask of a thin pole at 1.6 m before a textured wall at 2 m."""
    wall_points = camera.unproject_depth(compute_plane_depth_m(camera, FRONTAL_NORMAL, 2.0))
    pole_plane_points = camera.unproject_depth(compute_plane_depth_m(camera, FRONTAL_NORMAL, 1.6))
    pole_mask = abs(pole_plane_points[..., 0]) < 0.012
    grey = cv2.remap(wall_texture, 150 * wall_points[..., 0] + 300, 150 * wall_points[..., 1] + 300, cv2.INTER_LINEAR)
    rgb = np.where(pole_mask[..., None], (200, 40, 40), (128 + 600 * (grey[..., None] - 0.5)).clip(0, 255))
    coarse_depth_m = cv2.resize(np.float32(2 - 0.4 * pole_mask), (168, 126), interpolation=cv2.INTER_AREA)
    mixed_depth_m = cv2.GaussianBlur(coarse_depth_m, (0, 0), 1.2)
    return rgb.astype(np.uint8), Lidar(mixed_depth_m, np.full(mixed_depth_m.shape, 2, np.uint8)), pole_mask


def test_stereo_recovers_thin_pole_from_mixed_lidar_pixels(tmp_path):
    wall_texture = cv2.GaussianBlur(np.random.default_rng(0).random((600, 600), np.float32), (0, 0), 2)
    cameras = [create_camera_at(x, pinhole=PINHOLE.scale_to_size(504, 378)) for x in np.linspace(-0.25, 0.25, 16)]
    images, lidars, pole_masks = zip(*(render_pole_view(camera, wall_texture) for camera in cameras), strict=True)
    harness = StageHarness(tmp_path)
    harness.stub_select_stage(list(zip(cameras, images, lidars, strict=True)))
    harness.run("depth")
    view_index = 8
    pole_mask = pole_masks[view_index]

    def compute_fused_depth_m(**settings):
        harness.run("fuse", refine_poses=False, **settings)
        return harness.read_images("fuse", "depth", codecs.decode_depth)[view_index]

    with_stereo_m = compute_fused_depth_m()
    without_stereo_m = compute_fused_depth_m(sweep=False)
    assert np.median(abs(with_stereo_m[pole_mask] - 1.6)) < 0.03
    assert np.median(abs(without_stereo_m[pole_mask] - 1.6)) > 0.1
    assert abs(with_stereo_m[~dilate_mask(pole_mask, 12)] - 2).max() < 0.01
