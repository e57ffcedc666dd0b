"""The simulator's motion and sensor errors, each against the same scan without it."""

from dataclasses import replace

import cv2
import numpy as np
import pytest
from scipy.spatial.transform import Rotation

from splatlabel.common.geometry.camera import Camera
from splatlabel.simulate import Simulation
from splatlabel.simulate.rig import MIRROR_CLASS, MOVING_CLASS, Rig
from splatlabel.simulate.room import FLOOR_INDEX
from splatlabel.simulate.scan import simulate_recording

EXACT_SCAN = {"seed": 1, "size": 256, "seconds": 6, "room_scale": 1.3, "drift": 0, "lidar_error": 0}


def create_rig(**settings):
    """Return a rig without noise, whose wide camera has the LiDAR's resolution."""
    return Rig(Simulation(**EXACT_SCAN | settings))


def trace_frame(rig, time_s):
    """Return the true depth and the class image."""
    hits = rig.trace_ground_truth(rig.get_true_camera(time_s), time_s)
    return hits.depth_m, rig.classify_hits(hits)


def erode_mask(mask):
    return cv2.erode(mask.astype(np.uint8), np.ones((9, 9))) > 0


def compute_lidar_error_m(rig, time_s):
    return rig.render_lidar(time_s).depth_m - trace_frame(rig, time_s)[0]


def test_default_rig_records_its_true_calibration():
    rig = create_rig()
    camera = rig.get_true_camera(2.0)
    assert rig.get_recorded_pinhole(2.0) == camera.pinhole
    np.testing.assert_allclose(rig.get_tracked_pose(2.0), camera.world_from_camera, atol=1e-12)
    np.testing.assert_array_equal(trace_frame(rig, 2.0)[0], rig.trace_ground_truth(camera).depth_m)


@pytest.mark.parametrize(("effect", "time_s"), [("person", 0.0), ("hand", 1.5)])
def test_moving_body_changes_only_its_own_pixels(effect, time_s):
    rig, static_rig = create_rig(**{effect: True}), create_rig()
    depth_m, classes = trace_frame(rig, time_s)
    moving_mask = classes == MOVING_CLASS
    assert 0.02 < moving_mask.mean() < 0.5
    np.testing.assert_array_equal(depth_m != trace_frame(static_rig, time_s)[0], moving_mask)
    assert np.median(np.abs(compute_lidar_error_m(rig, time_s))[erode_mask(moving_mask)]) < 0.003
    colour_difference = cv2.absdiff(rig.render_wide(time_s), static_rig.render_wide(time_s)).max(-1)
    assert np.median(colour_difference[moving_mask]) > 0
    assert not colour_difference[erode_mask(~moving_mask)].any()


def test_person_walks_and_pauses():
    rig = create_rig(person=True, trajectory="tripod")
    camera = create_rig().get_true_camera(0.0)
    start_m, walking_m, paused_m, still_paused_m = (
        rig.trace_ground_truth(camera, time_s).depth_m for time_s in (0.0, 1.0, 6.0, 6.5)
    )
    assert (start_m != walking_m).mean() > 0.01
    np.testing.assert_array_equal(paused_m, still_paused_m)
    assert (paused_m != rig.trace_ground_truth(camera).depth_m).any()


def test_hand_enters_at_arms_length():
    rig = create_rig(hand=True, trajectory="tripod")
    assert not trace_frame(rig, 0.0)[1].any()
    depth_m, classes = trace_frame(rig, 1.5)
    assert 0.3 < np.median(depth_m[classes == MOVING_CLASS]) < 0.7


def test_box_is_moving_only_in_transit():
    rig = create_rig(moved_box=True, trajectory="tripod")
    np.testing.assert_array_equal(rig.get_tracked_pose(1.0), rig.get_tracked_pose(5.0))
    camera = rig.get_true_camera(0.0)
    before, during, after = (rig.trace_ground_truth(camera, time_s) for time_s in (1.0, 3.0, 5.0))
    assert [rig.classify_hits(hits).max() for hits in (before, during, after)] == [0, MOVING_CLASS, 0]
    assert (before.depth_m < after.depth_m).sum() > 200
    assert (before.depth_m > after.depth_m).sum() > 200


def test_gripper_is_fixed_in_the_image_and_invisible_to_the_lidar():
    rig = create_rig(gripper=True, trajectory="desk")
    depth_m, classes = trace_frame(rig, 1.0)
    gripper_mask = erode_mask(classes == MOVING_CLASS)
    assert depth_m[gripper_mask].max() < 0.18
    assert (trace_frame(rig, 1.1)[1][gripper_mask] == MOVING_CLASS).all()
    lidar, background = rig.render_lidar(1.0), create_rig(trajectory="desk").render_lidar(1.0)
    np.testing.assert_array_equal(lidar.depth_m, background.depth_m)
    assert set(lidar.confidence[gripper_mask & (background.confidence == 2)]) == {0, 2}


def test_lidar_measures_the_reflection_in_a_standing_mirror():
    rig = create_rig(standing_mirror=True)
    camera = rig.get_true_camera(2.4)
    hits = rig.trace_ground_truth(camera)
    mirror_mask = erode_mask(rig.classify_hits(hits) == MIRROR_CLASS)
    assert np.median(compute_lidar_error_m(rig, 2.4)[mirror_mask]) > 0.5
    normal = hits.normals_world[mirror_mask][0]
    assert 0.05 < normal[2] < 0.25
    # Reflecting the measured points back through the glass puts them inside the room.
    points_m = camera.unproject_depth(rig.trace_with_reflections(camera).depth_m)[mirror_mask]
    distances_m = (points_m - camera.unproject_depth(hits.depth_m)[mirror_mask]) @ normal
    points_m -= 2 * distances_m[:, None] * normal
    assert (np.abs(points_m[:, :2]) < rig.room.half_size_m + 0.001).all()
    assert points_m[:, 2].min() == pytest.approx(0, abs=0.001)


def test_blank_walls_and_glossy_floor_change_only_colour():
    rig, matte_rig = create_rig(blank_walls=True, glossy_floor=True), create_rig()
    np.testing.assert_array_equal(rig.render_lidar(0.0).depth_m, matte_rig.render_lidar(0.0).depth_m)
    solid_index = rig.trace_ground_truth(rig.get_true_camera(0.0)).solid_index
    rgb, matte_rgb = rig.render_wide(0.0), matte_rig.render_wide(0.0)
    wall_mask = erode_mask(solid_index == max(rig.room.wall_indices, key=lambda index: (solid_index == index).sum()))
    assert rgb[wall_mask].std(0).max() == 0 < matte_rgb[wall_mask].std(0).max()
    assert cv2.absdiff(rgb, matte_rgb)[solid_index == FLOOR_INDEX].mean() > 3


def test_revisit_has_the_requested_drift():
    rig = create_rig(trajectory="revisit", accumulated_drift_m=0.2, accumulated_drift_degrees=3)
    start, revisit, end = (rig.get_true_camera(time_s).world_from_camera for time_s in (0, 6 / 1.15, 6))
    assert start[:3, 2] @ revisit[:3, 2] > 0.8
    np.testing.assert_allclose(rig.get_tracked_pose(0), start, atol=1e-12)
    tracked = rig.get_tracked_pose(6)
    assert np.linalg.norm(tracked[:3, 3] - end[:3, 3]) == pytest.approx(0.2, abs=0.06)
    assert np.degrees(Rotation.from_matrix(tracked[:3, :3] @ end[:3, :3].T).magnitude()) == pytest.approx(3)


def test_tracker_has_the_true_calibrations_time_offset_and_scale():
    rig = create_rig(time_offset=1, tracker_scale_error=1)
    calibration = rig.calibration
    assert 0.005 <= abs(calibration.time_offset_s) <= 0.075
    assert 0.004 <= abs(calibration.tracker_scale - 1) <= 0.012
    true_motion = np.subtract(*(rig.get_true_camera(t + calibration.time_offset_s).world_from_camera for t in (4, 1)))
    true_motion[:3, 3] *= calibration.tracker_scale
    np.testing.assert_allclose(rig.get_tracked_pose(4) - rig.get_tracked_pose(1), true_motion, atol=1e-12)


def test_recording_has_the_focal_error():
    simulation = Simulation(seconds=1, fps=2, size=128, focal_error=1, ultrawide=False, laser=False)
    rig = Rig(simulation)
    ratio = simulate_recording(simulation).cameras["wide"].pinholes[0].fx / rig.get_true_camera(0).pinhole.fx
    assert ratio == pytest.approx(rig.calibration.focal_ratio)
    assert 0.003 <= abs(ratio - 1) <= 0.01


def test_lidar_is_rendered_from_the_misregistered_camera():
    rig = create_rig(registration_error=3)
    camera = rig.get_true_camera(1.0)
    lidar_camera = replace(camera, world_from_camera=camera.world_from_camera @ rig.calibration.wide_from_lidar)
    registered_error_m, wide_error_m = (
        np.median(np.abs(rig.render_lidar(1.0).depth_m - rig.trace_ground_truth(view).depth_m))
        for view in (lidar_camera, camera)
    )
    assert registered_error_m < 0.001 < 0.005 < wide_error_m


@pytest.mark.parametrize(("row", "readout_fraction"), [(8, -0.458), (184, 0.463)])
def test_rolling_shutter_traces_each_row_at_its_own_time(row, readout_fraction):
    rig = create_rig(rolling_shutter=2, trajectory="revisit")
    camera = rig.get_true_camera(1.0)
    row_pose = rig.get_true_camera(1.0 + readout_fraction * rig.calibration.readout_time_s).world_from_camera
    depth_m = trace_frame(rig, 1.0)[0][row]
    row_error_m, global_error_m = (
        np.median(np.abs(depth_m - rig.trace_ground_truth(view).depth_m[row]))
        for view in (Camera(camera.pinhole, row_pose), camera)
    )
    assert row_error_m < 0.1 * global_error_m
    assert np.median(np.abs(compute_lidar_error_m(rig, 1.0)[row])) < 0.3 * global_error_m


def test_lidar_bias_follows_the_true_calibration():
    rig = create_rig(lidar_bias=1)
    camera = rig.get_true_camera(1.0)
    hits = rig.trace_ground_truth(camera)
    offsets_m = camera.position - camera.unproject_depth(hits.depth_m)
    cosines = (offsets_m * hits.normals_world).sum(-1) / np.linalg.norm(offsets_m, axis=-1)
    bias_m = rig.render_lidar(1.0).depth_m - create_rig().render_lidar(1.0).depth_m
    assert np.median(np.abs(bias_m)) > 0.005
    assert np.median(np.abs(bias_m - rig.calibration.compute_lidar_bias_m(hits.depth_m, cosines))) < 1e-4


def test_lidar_near_error_is_confident_and_limited_to_close_range():
    rig = create_rig(trajectory="close_up", lidar_near_error=1)
    assert np.median(np.abs(compute_lidar_error_m(rig, 0.0))) < 0.001
    assert 0.025 <= np.median(np.abs(compute_lidar_error_m(rig, 3.0))) <= 0.035
    assert (rig.render_lidar(3.0).confidence == 2).all()
