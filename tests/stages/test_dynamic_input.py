"""The input checks, on captures with a stationary camera, moving objects or a depth scale error."""

from dataclasses import replace

import numpy as np
import pytest

from splatlabel.common.errors import InputError
from splatlabel.common.geometry.consistency_check import check_geometry
from tests.support import exports


def add_occluder(lidar, start_fraction, depth_m=0.7):
    """Cover half of the columns of `lidar`, from `start_fraction` of its width on."""
    width = lidar.depth_m.shape[1]
    is_covered = (np.arange(width) / width - start_fraction) % 1 < 0.5
    return replace(lidar, depth_m=np.where(is_covered, np.float32(depth_m), lidar.depth_m))


def add_walking_person(lidars):
    return [add_occluder(lidar, 0.03 * index, 0.5 + 0.03 * index) for index, lidar in enumerate(lidars)]


def select_frames(scene, indices):
    """Return a scene with the timestamps of `scene`, and the camera and images of each of `indices`."""
    cameras, rgbs, lidars = ([items[index] for index in indices] for items in (scene.cameras, scene.rgbs, scene.lidars))
    return replace(scene, cameras=cameras, rgbs=rgbs, lidars=lidars)


def check_scene(scene, **replacements):
    scene = replace(scene, **replacements)
    times_ns = np.rint(np.array(scene.times_s) * 1e9).astype(np.int64)
    check_geometry(times_ns, scene.cameras, scene.lidars.__getitem__, name="scan", stage="ingest")


def scale_depths(lidars, factor):
    return [replace(lidar, depth_m=lidar.depth_m * np.float32(factor)) for lidar in lidars]


def test_accepts_occluder_of_half_the_image_but_not_wrong_poses(scene):
    check_scene(scene, lidars=add_walking_person(scene.lidars))
    check_scene(scene, lidars=[add_occluder(lidar, 0.25, 0.3) for lidar in scene.lidars])
    with pytest.raises(InputError, match="other frames"):
        check_scene(scene, lidars=add_walking_person(scene.lidars), cameras=scene.cameras[::-1])
    with pytest.raises(InputError, match="not tracked"):
        check_scene(scene, cameras=scene.cameras[:1] * 24)


def test_leaves_small_scale_error_to_fuse_and_measures_a_large_one(scene):
    for factor in (0.9, 1.1, 1.25):
        check_scene(scene, lidars=scale_depths(scene.lidars, factor))
    with pytest.raises(InputError, match=r"were (2\.6[5-9]|2\.7[0-5]?)\d* times smaller"):
        check_scene(scene, lidars=scale_depths(scene.lidars, 2.7))


def test_selects_every_frame_of_tripod_capture_with_identical_poses(scene, run_selection, tmp_path):
    tripod_scene = select_frames(scene, [0] * 24)
    tripod_scene = replace(tripod_scene, lidars=add_walking_person(tripod_scene.lidars))
    output = run_selection(exports.write_plain(tmp_path / "scan", tripod_scene))
    assert len(output.load_selected_frames()) == 24


def test_keeps_repeated_pose_of_stationary_camera_but_not_of_lost_tracker(scene, run_selection, tmp_path):
    paused_scene = select_frames(scene, [0] * 6 + list(range(1, 19)))
    paused_scene.cameras[-4:] = [paused_scene.cameras[-5]] * 4
    output = run_selection(exports.write_plain(tmp_path / "scan", paused_scene))
    names = [output.frame_names[frame.time_ns] for frame in output.load_selected_frames()]
    assert names == [f"{index:06}.jpg" for index in range(19)]
