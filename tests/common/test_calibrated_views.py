"""The warps between the photograph, the LiDAR and the ideal camera."""

from dataclasses import replace

import numpy as np
import pytest
from scipy.spatial.transform import Rotation

from splatlabel.common.geometry.camera import Camera
from splatlabel.common.geometry.trajectory import make_se3_matrix
from splatlabel.common.pipeline.calibration import DepthCorrection, ImagingCalibration, SensorCalibration
from splatlabel.common.scan.calibrated_views import CalibratedViews
from splatlabel.common.scan.lidar import Lidar
from tests.support.stage_harness import PINHOLE, StageHarness, compute_plane_depth_m

WALL_NORMAL = np.array([0.5, 0.3, 1]) / np.linalg.norm([0.5, 0.3, 1])
ROLLING_SHUTTER = ImagingCalibration(readout_s=0.03)
INTERIOR = np.s_[12:-12, 12:-12]


def get_camera(time_s, pinhole=PINHOLE):
    """The camera pans at 1 rad/s and moves at 1 m/s. The frames are at 0.1 s to 0.5 s."""
    rotation = Rotation.from_rotvec([0, time_s - 0.3, 0])
    return Camera(pinhole, make_se3_matrix(rotation, np.array([0.8, 0, 0.6]) * (time_s - 0.3)))


def render_wall_depth_m(time_s, readout_s=0.0, pinhole=PINHOLE):
    row_times_s = time_s + readout_s * ((np.arange(pinhole.height) + 0.5) / pinhole.height - 0.5)
    return np.array(
        [compute_plane_depth_m(get_camera(t, pinhole), WALL_NORMAL, 2)[row] for row, t in enumerate(row_times_s)]
    )


@pytest.fixture
def create_views(tmp_path):
    def create(calibration, depth_m):
        lidar = Lidar(depth_m, np.full(depth_m.shape, 2, np.uint8))
        rgb = np.dstack([255 * (np.indices(depth_m.shape)[1] >= 84)] * 3).astype(np.uint8)
        harness = StageHarness(tmp_path)
        harness.stub_select_stage([(get_camera(0.1 * index), rgb, lidar) for index in range(1, 6)])
        return CalibratedViews(harness.create_job("fuse"), harness.frames, calibration), harness.frames[2]

    return create


@pytest.mark.parametrize("readout_s", [0, 1e-5])
def test_negligible_calibration_returns_the_input_itself(create_views, readout_s):
    depth_m = render_wall_depth_m(0.3)
    views, frame = create_views(SensorCalibration(colour=ImagingCalibration(readout_s=readout_s)), depth_m)
    warps = views.correct_depth, views.rectify_image, views.warp_image_to_photograph, views.warp_depth_to_photograph
    assert all(warp(frame, depth_m) is depth_m for warp in warps)


def test_lidar_is_corrected_into_the_ideal_camera(create_views):
    calibration = SensorCalibration(
        depth=ImagingCalibration(focal_error=-0.03, shift_x=0.01, time_offset_s=-0.04, readout_s=0.02),
        depth_correction=DepthCorrection(scale=0.02, offset_m=0.01),
    )
    lidar_pinhole = replace(PINHOLE, fx=0.97 * PINHOLE.fx, fy=0.97 * PINHOLE.fy, cx=PINHOLE.cx + 0.01 * PINHOLE.fx)
    raw_depth_m = (render_wall_depth_m(0.26, 0.02, lidar_pinhole) - 0.01) / 1.02
    views, frame = create_views(calibration, raw_depth_m)
    lidar = views.read_lidar(frame)
    assert lidar.depth_m.all()
    assert not lidar.measured_mask[:, -1].any()  # the LiDAR did not see this column
    assert abs(lidar.depth_m - render_wall_depth_m(0.3))[INTERIOR].max() < 0.004


@pytest.mark.parametrize("time_ns", [300_000_000, 340_000_000], ids=["recorded", "interpolated"])
def test_labels_are_warped_onto_the_rolling_shutter_photograph(create_views, time_ns):
    views, frame = create_views(SensorCalibration(colour=ROLLING_SHUTTER), render_wall_depth_m(0.3))
    frame = replace(frame, time_ns=time_ns, camera=get_camera(time_ns * 1e-9))
    pinhole = PINHOLE.scale_to_long_side(112)
    ideal_m, expected_m = (render_wall_depth_m(time_ns * 1e-9, readout_s, pinhole) for readout_s in (0, 0.03))
    assert abs(ideal_m - expected_m)[INTERIOR].max() > 0.01
    assert abs(views.warp_depth_to_photograph(frame, ideal_m) - expected_m)[INTERIOR].max() < 0.002


def test_warps_keep_edges_sharp_and_in_register(create_views):
    step_m = np.where(np.indices((126, 168))[1] >= 84, np.float32(3), np.float32(1))
    views, frame = create_views(SensorCalibration(colour=ROLLING_SHUTTER, depth=ROLLING_SHUTTER), step_m)
    depth_m = views.read_lidar(frame).depth_m
    assert np.minimum(abs(depth_m - 1), abs(depth_m / 3 - 1)).max() < 0.03
    is_far = views.rectify_image(frame, step_m > 2)
    assert (is_far != (step_m > 2)).sum() > 100
    np.testing.assert_array_equal(depth_m > 2, is_far)
    assert ((views.read_rgb(frame)[..., 0] > 127) != is_far).sum() < 20
    assert (views.warp_image_to_photograph(frame, is_far) != (step_m > 2)).sum() < 20


@pytest.mark.parametrize(("shift_px", "edge_column"), [(1, 84), (6, 78)])
def test_dense_depth_keeps_the_edges_of_the_photograph_unless_grossly_misregistered(
    create_views, shift_px, edge_column
):
    step_m = np.where(np.indices((126, 168))[1] >= 84, np.float32(3), np.float32(1))
    views, frame = create_views(SensorCalibration(depth=ImagingCalibration(shift_x=shift_px / PINHOLE.fx)), step_m)
    assert set((views.read_lidar(frame).depth_m > 2).argmax(1)) == {84 - shift_px}
    assert set((views.correct_depth(frame, step_m) > 2).argmax(1)) == {edge_column}


def test_ultrawide_frames_are_not_corrected(create_views):
    depth_m = render_wall_depth_m(0.3)
    calibration = SensorCalibration(colour=ROLLING_SHUTTER, depth_correction=DepthCorrection(scale=0.1))
    views, frame = create_views(calibration, depth_m)
    ultrawide = replace(frame, stream="ultrawide")
    assert views.correct_depth(ultrawide, depth_m) is depth_m
    assert views.warp_depth_to_photograph(ultrawide, depth_m) is depth_m
