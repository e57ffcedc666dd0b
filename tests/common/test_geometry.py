from dataclasses import astuple

import numpy as np
import pytest
from scipy.spatial.transform import Rotation

from splatlabel.common.geometry.camera import Camera, Pinhole
from splatlabel.common.geometry.distortion import LensDistortion, Rectifier
from splatlabel.common.geometry.trajectory import Trajectory, find_nearest_timestamps, make_se3_matrix
from splatlabel.common.image import codecs
from splatlabel.common.image.ops import compute_normals_from_depth
from splatlabel.common.image.resize import resize_depth
from tests.support.stage_harness import PINHOLE, compute_plane_depth_m, create_camera_at

# The ultrawide of ARKitScenes scan 47115416.
APPLE_COEFFICIENTS = (-0.08353952, -6.350463, 5.248554, -1.9897834, 0.5831521, -0.10259675, 0.009266047, -0.0003309832)
OPENCV_COEFFICIENTS = (
    0.14226905,
    -0.03264365,
    -1.7744861e-5,
    -1.9211448e-5,
    0.00754465,
    0.14195952,
    -0.04144133,
    0.00897725,
)
ULTRAWIDE = Pinhole(245.391006, 245.391006, 321.873993, 238.026993, 640, 480)
NS_PER_MS = 10**6


def create_lens(coefficients):
    return LensDistortion(coefficients, (1853.150635, 1371.031738), (3680, 2760))


def test_apple_polynomial_matches_reference_values():
    radii = np.array([0.25, 0.5, 0.75, 1])
    assert create_lens(APPLE_COEFFICIENTS).compute_max_radius(ULTRAWIDE) == pytest.approx(402.7655, abs=1e-4)
    undistorted = radii * create_lens(APPLE_COEFFICIENTS).compute_undistortion_ratio(radii)
    np.testing.assert_allclose(undistorted, [0.249928, 0.498285, 0.740313, 0.973143], atol=1e-6)


@pytest.mark.parametrize(
    ("coefficients", "tolerance_px"), [(APPLE_COEFFICIENTS, 1e-3), (OPENCV_COEFFICIENTS + (0,) * 6, 0.02)]
)
def test_rectification_matches_reference_values(coefficients, tolerance_px):
    rectifier = Rectifier.from_distortion(create_lens(coefficients), ULTRAWIDE)
    assert rectifier.rectify_pinhole(ULTRAWIDE).fx == pytest.approx(252.14319, abs=tolerance_px)
    np.testing.assert_allclose(rectifier.centre_xy, (322.28708, 238.44031), atol=1e-4)
    source_xy = rectifier.source_xy[[0, 100, 300], [0, 100, 500]]
    np.testing.assert_allclose(
        source_xy, [(0.0583, 0.0432), (104.2525, 102.6484), (495.67, 298.5001)], atol=tolerance_px
    )


def test_rectified_pinhole_is_consistent_with_remap_table():
    rectifier = Rectifier.from_distortion(create_lens(APPLE_COEFFICIENTS), ULTRAWIDE)
    undistorted = (rectifier.rectify_pinhole(ULTRAWIDE).compute_rays().reshape(-1, 3) @ ULTRAWIDE.to_matrix().T)[:, :2]
    np.testing.assert_allclose(
        create_lens(APPLE_COEFFICIENTS).distort_points(undistorted, ULTRAWIDE),
        rectifier.source_xy.reshape(-1, 2),
        atol=1e-3,
    )


@pytest.mark.parametrize("coefficients", [(1.0,) * 5, (-80.0,) + (0,) * 7])
def test_rejects_invalid_lens_coefficients(coefficients):
    with pytest.raises(ValueError, match="lens"):
        Rectifier.from_distortion(create_lens(coefficients), ULTRAWIDE)


def test_resizing_preserves_field_of_view_and_plane_depth():
    small_pinhole = PINHOLE.scale_to_size(56, 42)
    normal = np.array([0.3, 0.2, 0.9])
    np.testing.assert_allclose(small_pinhole.compute_rays(), PINHOLE.compute_rays()[1::3, 1::3], atol=1e-6)
    assert astuple(small_pinhole.scale_to_size(*PINHOLE.size)) == pytest.approx(astuple(PINHOLE))
    downsampled_m = resize_depth(compute_plane_depth_m(create_camera_at(), normal, 2), (84, 63))
    expected_m = compute_plane_depth_m(create_camera_at().scale_to_size(84, 63), normal, 2)
    np.testing.assert_allclose(downsampled_m, expected_m, rtol=1e-5)


def test_resizing_does_not_blend_depth_across_edges_or_holes():
    depth_m = np.repeat(np.array([[1, 1, 1, 3, 3, 0, 0, 2]], np.float32), 8, axis=0)
    for size in ((4, 4), (29, 29)):
        assert set(np.unique(resize_depth(depth_m, size).round(1))) <= {0, 1, 2, 3}


def test_projection_inverts_unprojection():
    camera = Camera(PINHOLE, make_se3_matrix(Rotation.from_rotvec([1, 2, 0.5]), np.array([3.0, -1, 2])))
    depth_m = np.random.default_rng(0).uniform(1, 4, PINHOLE.size[::-1]).astype(np.float32)
    columns, rows, z_m = camera.project_points(camera.unproject_depth(depth_m))
    np.testing.assert_allclose([rows, columns], np.indices(depth_m.shape), atol=1e-3)
    np.testing.assert_allclose(z_m, depth_m, atol=1e-5)


@pytest.mark.parametrize("rot90_count", range(4))
def test_upright_rotation_points_world_up_to_image_top(rot90_count):
    up = Rotation.from_euler("z", 90 * rot90_count + 20, degrees=True).apply([0, -1, 0.3])
    up_component = np.rot90(PINHOLE.compute_rays() @ up, create_camera_at().compute_upright_rot90_count(up))
    assert up_component[0].min() > up_component[-1].max()


def test_finds_nearest_timestamp_within_tolerance():
    stream_times_ns = np.array([17, 34, 84]) * NS_PER_MS
    query_times_ns = np.array([16.7, 33.3, 50, 66.7, 83.3, 200]) * NS_PER_MS
    assert find_nearest_timestamps(stream_times_ns, query_times_ns, 5 * NS_PER_MS).tolist() == [0, 1, -1, -1, 2, -1]


def test_interpolates_poses_except_across_gaps_discontinuities_and_ends():
    rotations = Rotation.from_euler("z", [[170], [-170], [0], [0]], degrees=True)
    positions = np.array([[0, 0, 0], [0.1, 0, 0], [0.2, 0, 0], [5, 0, 0]])
    trajectory = Trajectory(np.array([100, 200, 1000, 1100]) * NS_PER_MS, make_se3_matrix(rotations, positions))
    poses, is_valid = trajectory.interpolate_poses(np.array([50, 125, 600, 1000, 1050, 1099, 1200]) * NS_PER_MS)
    assert is_valid.tolist() == [False, True, False, True, False, True, False]
    expected = make_se3_matrix(Rotation.from_euler("z", 175, degrees=True), np.array([0.025, 0, 0]))
    np.testing.assert_allclose(poses[1], expected, atol=1e-9)
    np.testing.assert_allclose(poses[[3, 5]], trajectory.world_from_rig[2:], atol=1e-9)


def test_frontoparallel_plane_has_documented_normal_code():
    depth_m = compute_plane_depth_m(create_camera_at(), np.array([0, 0, 1]), 2)
    depth_m[:10] = 0
    blob = codecs.encode_normals(compute_normals_from_depth(depth_m, PINHOLE.compute_rays()))
    assert codecs.decode_rgb(blob)[[0, 50], 50].tolist() == [[128, 128, 128], [128, 128, 255]]
    assert codecs.decode_normals(blob)[[0, 50], 50].tolist() == [[0, 0, 0], [0, 0, 1]]


def test_encodes_depth_as_rounded_millimetres_and_zero_out_of_range():
    blob = codecs.encode_depth(np.array([[0, 1.2346, 65.535, 70, -1, np.nan, np.inf]], np.float32))
    assert codecs.decode_depth(blob, units_per_metre=1).tolist() == [[0, 1235, 65535, 0, 0, 0, 0]]
