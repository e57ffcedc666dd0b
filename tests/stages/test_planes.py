"""Plane fitting, and the distinction between screens, mirrors and real openings in a wall."""

import cv2
import numpy as np
import pytest

from splatlabel.common.geometry.camera import Camera
from splatlabel.common.geometry.mesh import Mesh
from splatlabel.common.geometry.raycast import Raycaster
from splatlabel.common.image import codecs
from splatlabel.common.scan.frames import load_frames
from splatlabel.common.scan.image_table import ImageTableReader
from splatlabel.common.scan.lidar import Lidar
from splatlabel.simulate import Simulation
from splatlabel.simulate.rig import Rig
from splatlabel.simulate.scan import simulate_scan
from tests.support.runs import TINY_OPTIONS, run_pipeline
from tests.support.stage_harness import (
    PINHOLE,
    StageHarness,
    compute_angles_degrees,
    compute_plane_depth_m,
    create_camera_at,
)

FRONTAL_NORMAL = np.array([0, 0, 1.0])
CAMERAS = [create_camera_at(x, pinhole=PINHOLE.scale_to_size(336, 252)) for x in (0, -0.02, 0.02, 0.04)]
MIRROR_ROOM = Simulation(seed=21, seconds=26, fps=3, size=256, mirror=True, ultrawide=False, laser=False)


def run_fuse(directory, compute_depth_m, compute_low_confidence_mask=lambda camera: False, **settings):
    """Fuse textured views from `CAMERAS`, and return the stage's result and its mesh."""
    rgb = np.random.default_rng(0).integers(0, 255, (252, 336, 3), np.uint8)
    depths_m = [compute_depth_m(camera).astype(np.float32) for camera in CAMERAS]
    views = []
    for camera, depth_m in zip(CAMERAS, depths_m, strict=True):
        confidence = np.where(compute_low_confidence_mask(camera), 0, np.full(depth_m.shape, 2, np.uint8))
        views.append((camera, rgb, Lidar(depth_m, confidence)))
    harness = StageHarness(directory)
    harness.stub_select_stage(views)
    harness.stub_stage_images("depth", "depth", map(codecs.encode_depth, depths_m))
    result = harness.run("fuse", refine_poses=False, sweep=False, **settings)
    return result, Mesh.load(harness.get_file_path("fuse", "mesh.safetensors"))


def render_depth_m(mesh):
    return Raycaster(mesh).render_depth(CAMERAS[0])


def compute_wall_coordinates(camera):
    """Return the world x and y, (2, H, W), at which each pixel's ray meets the plane z = 2."""
    return np.moveaxis(camera.unproject_depth(compute_plane_depth_m(camera, FRONTAL_NORMAL, 2))[..., :2], -1, 0)


def compute_square_mask(camera, half_width_m):
    return abs(compute_wall_coordinates(camera)).max(0) < half_width_m


def test_flattens_dents_but_preserves_a_picture_on_the_wall(tmp_path):
    def compute_depth_m(camera):
        x, y = compute_wall_coordinates(camera)
        is_picture = (abs(x - 0.5) < 0.25) & (abs(y) < 0.25)
        return 2 + 0.004 * np.sin(14 * x) * np.sin(14 * y) - 0.02 * is_picture

    flattened_m = render_depth_m(run_fuse(tmp_path / "flattened", compute_depth_m, flatten=True)[1])
    dented_m = render_depth_m(run_fuse(tmp_path / "dented", compute_depth_m, flatten=False)[1])
    wall_pixels = np.s_[20:-20, 20:180]
    assert abs(flattened_m[wall_pixels] - 2).mean() < 0.3 * abs(dented_m[wall_pixels] - 2).mean()
    np.testing.assert_allclose(flattened_m[106:146, 222:262], 1.98, atol=0.003)


@pytest.mark.parametrize("radius_m", [0.17, 0.5, 1.2])
def test_cylinder_is_not_segmented_into_planes(tmp_path, radius_m):
    def compute_depth_m(camera):
        ray_x = camera.pinhole.compute_rays()[..., 0]
        centre_xz = np.array([-camera.position[0], 2 + radius_m])
        ray_dot_centre = ray_x * centre_xz[0] + centre_xz[1]
        squared_length = ray_x * ray_x + 1
        discriminant = ray_dot_centre**2 - squared_length * (centre_xz @ centre_xz - radius_m**2)
        return np.where(discriminant > 0, (ray_dot_centre - np.sqrt(abs(discriminant))) / squared_length, 0)

    _, mesh = run_fuse(tmp_path, compute_depth_m)
    radial_directions = (mesh.vertices_m - (0, 0, 2 + radius_m)) * (1, 0, 1)
    assert np.median(compute_angles_degrees(mesh.normals, radial_directions)) < 4
    assert mesh.flat.mean() < 0.1


def test_window_into_another_room_is_not_patched(tmp_path):
    result, mesh = run_fuse(tmp_path, lambda camera: np.where(compute_square_mask(camera, 0.3), 3.5, 2))
    assert (result["mirrors_m2"], result["screens_m2"]) == (0, 0)
    np.testing.assert_allclose(render_depth_m(mesh)[106:146, 148:188], 3.5, atol=0.01)


@pytest.mark.parametrize("interior_depth_m", [2.15, 3.5, None])
def test_dark_region_is_a_screen_only_if_its_interior_is_unmeasured(tmp_path, interior_depth_m):
    is_screen = interior_depth_m is None

    def compute_depth_m(camera):
        squares = [compute_square_mask(camera, 0.3), compute_square_mask(camera, 0.45)]
        return np.select(squares, [interior_depth_m or 1.9, 1.9], 2)

    def compute_low_confidence_mask(camera):
        return compute_square_mask(camera, 0.45) & (~compute_square_mask(camera, 0.3) | is_screen)

    result, mesh = run_fuse(tmp_path, compute_depth_m, compute_low_confidence_mask)
    assert (result["screens_m2"] > 0) == is_screen
    centre_depth_m = render_depth_m(mesh)[116:136, 158:178]
    np.testing.assert_allclose(centre_depth_m, interior_depth_m or 1.95, atol=0.08 if is_screen else 0.01)


@pytest.fixture(scope="module")
def room_output(tmp_path_factory):
    directory = tmp_path_factory.mktemp("room")
    simulate_scan(str(directory / "scans"), MIRROR_ROOM)
    overrides = ["select.label_size=256", "select.window_s=0.2", "fuse.voxel_m=0.02", "fit.steps=100"]
    options = ["--preset", "offline", *TINY_OPTIONS, *(f"--set={override}" for override in overrides)]
    return run_pipeline(directory / "scans", directory / "out", options)


def read_solid_pixels(output, get_solid_index):
    """Return (3, N): the depth error, depth and confidence of the labels on one solid, away from its boundary."""
    rig = Rig(MIRROR_ROOM)
    label_table = ImageTableReader(output.get_file_path("render", "wide.parquet"))
    samples = []
    for frame in load_frames(output.get_file_path("fuse", "frames.parquet")):
        if frame.stream == "wide" and frame.chosen:
            true_pose = rig.get_true_camera(frame.time_ns * 1e-9).world_from_camera
            ground_truth = rig.trace_ground_truth(Camera(frame.camera.pinhole, true_pose))
            solid_mask = ground_truth.solid_index == get_solid_index(rig.room)
            interior_mask = cv2.erode(solid_mask.view(np.uint8), np.ones((9, 9), np.uint8)) > 0
            depth_m = codecs.decode_depth(label_table.read(frame.time_ns, "depth"))[interior_mask]
            confidence = codecs.decode_grey(label_table.read(frame.time_ns, "confidence"))[interior_mask]
            samples.append([depth_m - ground_truth.depth_m[interior_mask], depth_m, confidence])
    return np.concatenate(samples, axis=1)


def test_dark_screen_is_labelled_with_low_confidence(room_output):
    errors_m, depth_m, confidence = read_solid_pixels(room_output, lambda room: room.screen_index)
    _, _, wall_confidence = read_solid_pixels(room_output, lambda room: 0)
    assert (depth_m > 0).mean() > 0.95
    assert np.median(abs(errors_m)) < 0.07  # at worst it lies in the wall's plane
    assert np.percentile(confidence, 90) < 128 < np.percentile(wall_confidence, 10)


def test_mirror_reflection_is_not_trusted_and_raises_no_flag(room_output):
    errors_m, depth_m, confidence = read_solid_pixels(room_output, lambda room: room.mirror_index)
    assert (errors_m > 0.15).mean() < 0.02
    assert ((errors_m > 0.15) & (confidence >= 128)).mean() < 0.005
    assert np.percentile(confidence[depth_m > 0], 90) < 128
    assert room_output.read_record("publish")["facts"]["flags"] == []
    assert room_output.open_layer("evaluation").read_static("/__properties/quality")["reflective"] == [True]
