"""Bundle adjustment, sensor calibration and the checks of scale and colour, on small in-memory captures."""

from dataclasses import dataclass, replace
from types import SimpleNamespace

import cv2
import numpy as np
import pytest
from scipy.spatial.transform import Rotation

from splatlabel.common.geometry.camera import Camera, Pinhole
from splatlabel.common.geometry.trajectory import make_se3_matrix
from splatlabel.common.pipeline.calibration import SensorCalibration
from splatlabel.common.scan.frames import Frame
from splatlabel.common.scan.lidar import Lidar
from splatlabel.common.scan.views import Views
from splatlabel.simulate import Simulation
from splatlabel.simulate.rig import Rig
from splatlabel.stages.fuse import FuseSettings
from splatlabel.stages.fuse.alignment import scan_alignment
from splatlabel.stages.fuse.alignment.scan_alignment import align_scan

PINHOLE = Pinhole(100.0, 100.0, 63.5, 47.5, 128, 96)
ROOM_HALF_SIZE_M = np.array([2.0, 1.3, 2.5])


@dataclass(frozen=True)
class Capture:
    frames: list[Frame]
    rgbs: list[np.ndarray]
    lidars: list[Lidar]

    def map_colour(self, function):
        return replace(self, rgbs=[np.ascontiguousarray(function(rgb)) for rgb in self.rgbs])

    def map_depth(self, function):
        return replace(self, lidars=[replace(lidar, depth_m=function(lidar.depth_m)) for lidar in self.lidars])

    def select_frames(self, indices):
        return Capture(*([items[index] for index in indices] for items in (self.frames, self.rgbs, self.lidars)))

    def align(self, motion_mask=None, **settings):
        if motion_mask is None:
            motion_mask = np.zeros_like(self.lidars[0].measured_mask)
        job = SimpleNamespace(settings=FuseSettings(**settings))
        return align_scan(job, InMemoryViews(self), 2.0, lambda _: motion_mask)


class InMemoryViews(Views):
    world_up = np.array([0, 0, 1.0])

    def __init__(self, capture):
        super().__init__(None, capture.frames)
        self._capture = capture
        self._indices = {frame.time_ns: index for index, frame in enumerate(capture.frames)}

    def read_rgb(self, frame):
        return self._capture.rgbs[self._indices[frame.time_ns]]

    def read_lidar(self, frame):
        return self._capture.lidars[self._indices[frame.time_ns]]


def create_frames(times_s, cameras):
    return [
        Frame(stream="wide", time_ns=round(time_s * 1e9), camera=camera)
        for time_s, camera in zip(times_s, cameras, strict=True)
    ]


def simulate_capture(rig, times_s):
    cameras = [Camera(rig.get_recorded_pinhole(time_s), rig.get_tracked_pose(time_s)) for time_s in times_s]
    rgbs, lidars = ([render(time_s) for time_s in times_s] for render in (rig.render_wide, rig.render_lidar))
    return Capture(create_frames(times_s, cameras), rgbs, lidars)


def capture_blank_room(times_s, true_poses, tracked_poses):
    """Return a capture of an empty box whose images have only noise, and whose depth has 3 mm of noise."""
    rng = np.random.default_rng(0)
    rgbs, lidars = [], []
    for pose in true_poses:
        rays = PINHOLE.compute_rays() @ pose[:3, :3].T + 1e-9
        depth_m = ((np.sign(rays) * ROOM_HALF_SIZE_M - pose[:3, 3]) / rays).min(2) + rng.normal(0, 0.003, (96, 128))
        lidars.append(Lidar(depth_m.astype(np.float32), np.full(depth_m.shape, 2, np.uint8)))
        rgbs.append(rng.normal(128, 2, (96, 128, 3)).astype(np.uint8))
    return Capture(create_frames(times_s, [Camera(PINHOLE, pose) for pose in tracked_poses]), rgbs, lidars)


def get_poses(frames):
    return np.array([frame.camera.world_from_camera for frame in frames])


def compute_path_length_m(frames):
    return np.linalg.norm(np.diff(get_poses(frames)[:, :3, 3], axis=0), axis=1).sum()


def zoom_image(rgb, factor):
    height, width = rgb.shape[:2]
    matrix = cv2.getRotationMatrix2D(((width - 1) / 2, (height - 1) / 2), 0, factor)
    return cv2.warpAffine(rgb, matrix, (width, height), borderMode=cv2.BORDER_REPLICATE)


@pytest.fixture(scope="module")
def keyframes():
    """Fourteen frames at 2 Hz from an accurate sensor."""
    return simulate_capture(Rig(Simulation(seed=4, size=320, clutter=8, drift=0.5)), np.arange(14) * 0.5)


def test_accurate_sensor_is_not_corrected_or_flagged_and_reruns_are_identical(keyframes):
    alignment = keyframes.align()
    assert (alignment.flags, alignment.calibration) == ([], SensorCalibration())
    assert alignment.report.refinement == "colour_and_depth"
    assert alignment.report.lidar_scale_to_tracker == pytest.approx(1, abs=0.015)
    np.testing.assert_array_equal(get_poses(keyframes.align().frames), get_poses(alignment.frames))


@pytest.mark.parametrize("fault", ["mirrored", "zoomed", "other"])
def test_colour_that_does_not_belong_to_depth_is_flagged_and_not_used(keyframes, fault):
    other_rig = Rig(Simulation(seed=5, size=320, clutter=8))
    capture = {
        "mirrored": lambda: keyframes.map_colour(np.fliplr),
        "zoomed": lambda: keyframes.map_colour(lambda rgb: zoom_image(rgb, 1.25)),
        "other": lambda: replace(keyframes, rgbs=[other_rig.render_wide(0.5 * index) for index in range(14)]),
    }[fault]()
    alignment = capture.align()
    assert alignment.flags == ["colour_mismatch"]
    assert alignment.report.refinement != "colour_and_depth"


def test_colour_is_checked_on_a_tripod_and_without_refinement(keyframes):
    frames = [replace(frame, camera=keyframes.frames[0].camera) for frame in keyframes.frames]
    tripod = replace(keyframes.select_frames([0] * 14), frames=frames)
    assert tripod.align(refine_poses=False).flags == []
    alignment = tripod.map_colour(np.fliplr).align(refine_poses=False)
    assert (alignment.flags, alignment.frames) == (["colour_mismatch"], frames)


def test_hand_and_blur_are_not_a_colour_mismatch(keyframes):
    rgbs = [cv2.blur(rgb, (9, 3)) for rgb in keyframes.rgbs]
    for index, rgb in enumerate(rgbs):
        cv2.ellipse(rgb, (60 + 15 * index, 170), (70, 110), 0, 0, 360, (215, 150, 120), -1)
    assert replace(keyframes, rgbs=rgbs).align().flags == []


def test_holes_in_the_depth_are_not_a_colour_mismatch(keyframes):
    rng = np.random.default_rng(0)
    assert keyframes.map_depth(lambda depth_m: depth_m * (rng.random(depth_m.shape) < 0.6)).align().flags == []


def test_colour_focal_length_is_calibrated_separately_from_depth(keyframes):
    alignment = keyframes.map_colour(lambda rgb: zoom_image(rgb, 0.9)).align()
    assert alignment.flags == []
    focal_ratio = alignment.frames[0].camera.pinhole.fx / keyframes.frames[0].camera.pinhole.fx
    assert (focal_ratio, alignment.calibration.depth.focal_error) == pytest.approx((0.9, 0), abs=0.006)
    assert abs(get_poses(alignment.frames) - get_poses(keyframes.frames)).max() < 0.02


@pytest.mark.parametrize("depth_scale", [1.25, 0.9, 1.1])
def test_wrong_depth_scale_is_flagged_and_does_not_stretch_the_trajectory(keyframes, depth_scale):
    alignment = keyframes.map_depth(lambda depth_m: depth_m * depth_scale).align()
    assert alignment.flags == ["scale_mismatch"]
    assert alignment.report.lidar_scale_to_tracker == pytest.approx(depth_scale, rel=0.02)
    assert 1 + alignment.calibration.depth_correction.scale == pytest.approx(1 / depth_scale, rel=0.02)
    assert compute_path_length_m(alignment.frames) == pytest.approx(compute_path_length_m(keyframes.frames), rel=0.01)


@pytest.mark.parametrize("refine_poses", [True, False])
def test_known_depth_scale_is_applied_exactly(keyframes, refine_poses):
    alignment = keyframes.map_depth(lambda depth_m: depth_m * 1.25).align(depth_scale=0.8, refine_poses=refine_poses)
    assert alignment.flags == []
    assert alignment.calibration.depth_correction.scale == pytest.approx(-0.2, abs=1e-9)


def test_masked_pixels_do_not_affect_the_poses(keyframes):
    mask = np.broadcast_to(np.arange(256) < 100, (192, 256)).copy()
    moved = keyframes.map_depth(lambda depth_m: depth_m + mask * np.float32(0.01) * np.sin(depth_m.sum()))
    np.testing.assert_allclose(get_poses(moved.align(mask).frames), get_poses(keyframes.align(mask).frames), atol=1e-3)


def test_refinement_that_fails_validation_is_discarded(keyframes, monkeypatch):
    monkeypatch.setattr(scan_alignment, "compare_depth_errors", lambda *_: (0.3, 0.4))
    alignment = keyframes.align()
    assert (alignment.report.refinement, alignment.frames) == ("none", keyframes.frames)


def test_held_out_view_is_localised_and_affects_no_other_frame(keyframes):
    frames = [replace(frame, held_out=index == 6) for index, frame in enumerate(keyframes.frames)]

    def align_with_shifted_image(shift_px):
        rgbs = [np.roll(rgb, shift_px * frame.held_out, 1) for frame, rgb in zip(frames, keyframes.rgbs, strict=True)]
        return get_poses(replace(keyframes, frames=frames, rgbs=rgbs).align().frames)

    poses, shifted_poses = align_with_shifted_image(0), align_with_shifted_image(2)
    angle = Rotation.from_matrix(poses[6, :3, :3].T @ shifted_poses[6, :3, :3]).magnitude()
    assert angle == pytest.approx(2 / frames[6].camera.pinhole.fx, rel=0.5)
    np.testing.assert_array_equal(np.delete(poses, 6, 0), np.delete(shifted_poses, 6, 0))


@pytest.mark.parametrize("frame_count", [1, 5])
def test_few_keyframes_are_aligned_without_calibration(keyframes, frame_count):
    capture = keyframes.select_frames(range(frame_count))
    alignment = capture.align()
    assert (alignment.flags, alignment.calibration) == ([], SensorCalibration())
    assert abs(get_poses(alignment.frames) - get_poses(capture.frames)).max() < 0.01


def test_scan_without_usable_depth_keeps_its_poses(keyframes):
    alignment = keyframes.map_depth(np.zeros_like).align()
    assert (alignment.flags, alignment.frames) == ([], keyframes.frames)


def test_estimates_focal_length_time_offset_and_rolling_shutter():
    rig = Rig(Simulation(seed=4, size=320, trajectory="desk", focal_error=2, time_offset=1, rolling_shutter=1))
    colour = simulate_capture(rig, np.arange(30) * 0.1).align().calibration.colour
    assert 1 + colour.focal_error == pytest.approx(1 / rig.calibration.focal_ratio, abs=0.003)
    assert colour.time_offset_s == pytest.approx(-rig.calibration.time_offset_s, rel=0.25)
    assert colour.readout_s == pytest.approx(rig.calibration.readout_time_s, rel=0.25)


def create_loop_poses(fractions):
    """Return poses on a circle in the horizontal x-z plane, looking outwards and slightly down."""
    angles = 2 * np.pi * fractions
    rotations = Rotation.from_euler("YX", np.c_[angles, -0.25 + 0.1 * np.sin(5 * angles)])
    return make_se3_matrix(rotations, 0.9 * np.c_[np.sin(angles), 0 * angles, np.cos(angles)])


def test_loop_closure_gives_one_blank_wall_after_drift():
    fractions = np.linspace(0, 1.1, 45)
    true_poses = create_loop_poses(fractions)
    drifts = make_se3_matrix(
        Rotation.from_rotvec(np.outer(fractions, [0, np.radians(3), 0])), np.outer(fractions, [0.06, 0, 0.19])
    )
    capture = capture_blank_room(20 * fractions, true_poses, drifts @ true_poses)
    alignment = capture.align()
    assert alignment.flags == []
    assert alignment.report.loop_closure_count > 0

    def compute_wall_separation_m(frames):
        first, revisit = (frames[index].camera.unproject_depth(capture.lidars[index].depth_m) for index in (0, 40))
        normal = frames[0].camera.world_from_camera[:3, :3] @ true_poses[0, 2, :3]
        return abs(((first - revisit)[:40] @ normal).reshape(40, 4, -1).mean((0, 2))).max()

    assert compute_wall_separation_m(capture.frames) > 0.15
    assert compute_wall_separation_m(alignment.frames) < 0.005


def test_lidar_offset_is_estimated_from_several_ranges():
    fractions = np.linspace(0, 1, 30)
    positions_m = np.c_[0.5 * np.sin(9 * fractions), 0.3 * np.cos(7 * fractions), 4 * fractions - 2]
    poses = make_se3_matrix(Rotation.from_euler("y", 0.5 * np.sin(6 * fractions)[:, None]), positions_m)
    capture = capture_blank_room(12 * fractions, poses, poses).map_depth(lambda depth_m: depth_m - 0.015)
    assert capture.align().calibration.depth_correction.offset_m == pytest.approx(0.015, abs=0.003)


@pytest.mark.parametrize(
    ("rotation_vector", "translation_m"),
    [((0, 0, 0), (0, 0, 0)), ((0, 0.8, 0), (0, 0, 0)), ((0, 0, 0), (1, 0.3, 0))],
    ids=["tripod", "pure_rotation", "along_a_blank_wall"],
)
def test_unobservable_parameters_stay_at_their_priors(rotation_vector, translation_m):
    fractions = np.linspace(0, 1, 20)
    positions_m = np.outer(fractions, translation_m) + np.array([-0.5, 0, 1.5])
    poses = make_se3_matrix(Rotation.from_rotvec(np.outer(fractions, rotation_vector)), positions_m)
    alignment = capture_blank_room(2 * fractions, poses, poses).align()
    assert (alignment.flags, alignment.calibration) == ([], SensorCalibration())
    assert alignment.report.lidar_scale_to_tracker is None
    assert abs(get_poses(alignment.frames) - poses).max() < 0.005
