"""A hand-held phone in the simulated room: its true trajectory and its sensor models."""

from dataclasses import replace

import cv2
import numpy as np
from numpy.random import Generator
from scipy.spatial.transform import Rotation

from splatlabel.common.array_types import BoolArray, Float32Array, Float64Array, UInt8Array
from splatlabel.common.geometry.camera import Camera, Pinhole, transform_vectors
from splatlabel.common.geometry.distortion import LensDistortion
from splatlabel.common.geometry.trajectory import make_se3_matrix
from splatlabel.common.image.ops import compute_local_depth_range, sample_nearest
from splatlabel.common.scan.lidar import Lidar
from splatlabel.simulate import Simulation
from splatlabel.simulate.bodies import Role
from splatlabel.simulate.calibration import sample_calibration
from splatlabel.simulate.noise import SmoothNoise
from splatlabel.simulate.room import generate_room
from splatlabel.simulate.scene import Scene
from splatlabel.simulate.tracer import RayHits, Rays, RayTracer
from splatlabel.simulate.trajectory import AccumulatedDrift, Trajectory

MIRROR_CLASS, MOVING_CLASS = 1, 7
"""Values of `Rig.classify_hits`. Every other pixel is 0."""

_EXPOSURE_TIME_S = 1 / 60

# Channels of the drift and optics signals.
_DRIFT_ROTATION, _DRIFT_TRANSLATION = slice(0, 3), slice(3, 6)
_WHITE_BALANCE, _EXPOSURE, _FOCAL_LENGTH = slice(0, 3), 3, 4

# A LiDAR noise vector is a coarse grid, a fine grid and one scale bias.
_COARSE_GRID_SIZE, _FINE_GRID_SIZE = 9, 50
_COARSE_NOISE = slice(0, _COARSE_GRID_SIZE**2)
_FINE_NOISE = slice(_COARSE_NOISE.stop, _COARSE_NOISE.stop + _FINE_GRID_SIZE**2)
_SCALE_BIAS = _FINE_NOISE.stop


def _create_rays(camera: Camera) -> Rays:
    return Rays.from_directions(camera.pinhole.compute_rays(), camera.world_from_camera)


class Rig:
    def __init__(self, simulation: Simulation) -> None:
        # Everything is drawn from one generator, so reordering these statements changes every simulated scan.
        rng = np.random.default_rng(simulation.seed)
        self._simulation = simulation
        self.room = generate_room(rng, simulation)
        self._tracer = RayTracer(self.room, rng)
        self._trajectory = Trajectory(simulation, self.room, rng)
        self._drift = SmoothNoise(rng, 6, (6, 30))
        self._optics = SmoothNoise(rng, 5, (4, 12))
        self.lidar_size = self._orient_size(256, 192)
        self.rig_from_ultrawide = make_se3_matrix(
            Rotation.from_rotvec(rng.normal(0, 0.003, 3)), np.array([0.012, 0.001, 0])
        )
        self.ultrawide_pinhole, self.lens = self._sample_ultrawide_intrinsics(rng)
        self._ultrawide_rays = self._compute_distorted_rays()
        self._true_rig_from_ultrawide = self.rig_from_ultrawide @ self._sample_extrinsic_error(rng)
        self._ultrawide_time_offset_s = 0.01 * simulation.mount_error
        self.calibration = sample_calibration(simulation)
        self._accumulated_drift = AccumulatedDrift(simulation)
        self._start_position_m = self._trajectory.get_pose(0)[:3, 3]
        self._scene = Scene(simulation, self.room, self._trajectory)

    def get_true_camera(self, time_s: float) -> Camera:
        """Return the wide camera of the frame at `time_s`: with a rolling shutter, that of its middle row."""
        width, height = self._orient_size(self._simulation.size, self._simulation.size * 3 // 4)
        focal_px = 0.83 * self._simulation.size * (1 + 0.005 * self._optics(time_s)[_FOCAL_LENGTH])
        pinhole = Pinhole(focal_px, focal_px, 0.497 * width, 0.502 * height, width, height)
        return Camera(pinhole, self._trajectory.get_pose(time_s))

    def get_recorded_pinhole(self, time_s: float) -> Pinhole:
        """Return the wide camera's intrinsics as the device reports them."""
        pinhole, ratio = self.get_true_camera(time_s).pinhole, self.calibration.focal_ratio
        return replace(pinhole, fx=ratio * pinhole.fx, fy=ratio * pinhole.fy)

    def get_tracked_pose(self, time_s: float) -> Float64Array:
        """Return the odometry's estimate of `world_from_rig`, shape (4, 4), with every error of the tracker."""
        drift = self._drift(time_s) * self._simulation.drift
        heading_drift, position_drift_m = self._accumulated_drift(time_s)
        true_pose = self.get_true_camera(time_s + self.calibration.time_offset_s).world_from_camera
        rotation_error = Rotation.from_rotvec(0.002 * drift[_DRIFT_ROTATION] + heading_drift)
        # Heading and scale errors bend and stretch the path, about its start.
        path_error = self.calibration.tracker_scale * Rotation.from_rotvec(heading_drift).as_matrix() - np.eye(3)
        position_drift_m += path_error @ (true_pose[:3, 3] - self._start_position_m)
        jump_m = self._simulation.pose_jump_m * (time_s > self._simulation.seconds / 2)
        position_m = true_pose[:3, 3] + 0.005 * drift[_DRIFT_TRANSLATION] + (0.8 * jump_m, 0.6 * jump_m, 0)
        return make_se3_matrix(rotation_error * Rotation.from_matrix(true_pose[:3, :3]), position_m + position_drift_m)

    def get_true_ultrawide_pose(self, time_s: float) -> Float64Array:
        """Return `world_from_camera` of the ultrawide frame whose recorded timestamp is `time_s`."""
        world_from_rig = self.get_true_camera(time_s + self._ultrawide_time_offset_s).world_from_camera
        return world_from_rig @ self._true_rig_from_ultrawide

    def trace_ground_truth(self, camera: Camera, time_s: float | None = None) -> RayHits:
        """Return the first surfaces: as in the photograph at `time_s`, or of only the static scene if it is None."""
        rays = _create_rays(camera)
        if time_s is None:
            return self._tracer.trace_surfaces(rays, self._scene.static_bodies)
        hits = self._tracer.trace_surfaces(
            self._apply_rolling_shutter(rays, time_s), self._scene.get_room_bodies(time_s)
        )
        return self._draw_handheld_bodies(hits, rays, time_s)

    def trace_with_reflections(self, camera: Camera) -> RayHits:
        """Return what an ideal sensor measures in the static scene."""
        return self._tracer.trace_with_reflections(_create_rays(camera), self._scene.static_bodies)

    def classify_hits(self, hits: RayHits) -> UInt8Array:
        """Return the class image, shape (H, W). A person, hand or gripper is always moving; the box only in transit."""
        solid_index = hits.solid_index
        is_mirror = (solid_index == self.room.mirror_index) | (solid_index == self._tracer.get_role_index(Role.MIRROR))
        is_moving = solid_index == self._tracer.get_role_index(Role.MOVING)
        return np.asarray(MIRROR_CLASS * is_mirror + MOVING_CLASS * is_moving, np.uint8)

    def render_wide(self, time_s: float) -> UInt8Array:
        camera = self.get_true_camera(time_s)
        return self._render_photograph(_create_rays(camera), time_s, camera.pinhole.fx)

    def render_ultrawide(self, time_s: float) -> UInt8Array:
        rays = Rays.from_directions(self._ultrawide_rays, self.get_true_ultrawide_pose(time_s))
        return self._render_photograph(rays, time_s, self.ultrawide_pinhole.fx)

    def render_lidar(self, time_s: float) -> Lidar:
        """Return depth with blurred edges, range-dependent noise, biases, and gross errors on the screen."""
        hits, rays, gripper_mask = self._trace_lidar(time_s)
        exact_m = np.asarray(cv2.resize(hits.depth_m, self.lidar_size, interpolation=cv2.INTER_AREA), np.float32)
        blurred_m = cv2.GaussianBlur(exact_m, (0, 0), 1.0, borderType=cv2.BORDER_REPLICATE)
        noise = self._sample_lidar_noise(time_s)
        coarse_noise, fine_noise = (
            cv2.resize(noise[grid].reshape(size, size), self.lidar_size, interpolation=cv2.INTER_CUBIC)
            for grid, size in ((_COARSE_NOISE, _COARSE_GRID_SIZE), (_FINE_NOISE, _FINE_GRID_SIZE))
        )
        noise_std_m = 0.002 + 0.0015 * blurred_m**2
        error_m = noise_std_m * (coarse_noise + 0.4 * fine_noise) + 0.002 * noise[_SCALE_BIAS] * blurred_m
        screen_mask = hits.solid_index[::2, ::2] == self.room.screen_index
        depth_m = blurred_m + self._simulation.lidar_error * error_m + screen_mask * 0.08 * (1 + coarse_noise)
        if self._simulation.lidar_bias or self._simulation.lidar_near_error:
            cosines = rays.compute_incidence_cosines(hits.normals_world)[::2, ::2]
            depth_m += self.calibration.compute_lidar_bias_m(np.asarray(blurred_m, np.float32), cosines)

        min_depth_m, max_depth_m = compute_local_depth_range(exact_m, 1)
        relative_step = (max_depth_m - min_depth_m) / np.maximum(exact_m, 0.1)
        low_confidence = screen_mask | (relative_step > 0.2) | (exact_m > 5) | (gripper_mask & (coarse_noise > 0.5))
        medium_confidence = (relative_step > 0.06) | (exact_m > 4)
        confidence = np.select([low_confidence, medium_confidence], [0, 1], 2)
        return Lidar(depth_m.clip(0.05).astype(np.float32), confidence.astype(np.uint8))

    def render_laser_depth_m(self, time_s: float) -> Float32Array:
        """Return exact depth, with 0 on the screen, on mirrors and where both scanner positions are occluded."""
        camera = self.get_true_camera(time_s)
        hits = self.trace_ground_truth(camera, time_s)
        points_world = camera.unproject_depth(hits.depth_m)
        scanner_pinhole = replace(camera.pinhole, fx=camera.pinhole.fx / 1.7, fy=camera.pinhole.fy / 1.7)
        valid_mask = np.zeros(hits.depth_m.shape, np.bool_)
        for offset_x_m in (-0.4, 0.4):
            camera_from_scanner = make_se3_matrix(Rotation.identity(), np.array([offset_x_m, -0.1, 0]))
            scanner = Camera(scanner_pinhole, camera.world_from_camera @ camera_from_scanner)
            columns, rows, z_m = scanner.project_points(points_world)
            valid_mask |= sample_nearest(self.trace_ground_truth(scanner).depth_m, columns, rows) > 0.97 * z_m
        valid_mask &= (hits.solid_index != self.room.screen_index) & (self.classify_hits(hits) != MIRROR_CLASS)
        return np.where(valid_mask, hits.depth_m, np.float32(0))

    def _render_photograph(self, rays: Rays, time_s: float, focal_px: float) -> UInt8Array:
        bodies = self._scene.get_room_bodies(time_s)
        rolling_rays = self._apply_rolling_shutter(rays, time_s)
        hits = self._tracer.trace_with_reflections(rolling_rays, bodies)
        if self.room.has_glossy_floor:
            self._tracer.draw_floor_gloss(hits, rolling_rays, bodies)
        return self._apply_camera_response(self._draw_handheld_bodies(hits, rays, time_s).radiance, time_s, focal_px)

    def _draw_handheld_bodies(self, hits: RayHits, rays: Rays, time_s: float) -> RayHits:
        """Draw the hand and the gripper. They move with the camera, so its motion does not skew them."""
        pose = self.get_true_camera(time_s).world_from_camera
        bodies = self._scene.get_hand_bodies(time_s, pose) + self._scene.get_gripper_bodies(time_s, pose)
        return self._tracer.draw_bodies(hits, rays, bodies)

    def _trace_lidar(self, time_s: float) -> tuple[RayHits, Rays, BoolArray]:
        """Return hits without the gripper and their rays, at twice `lidar_size`, and the gripper's mask."""
        width, height = self.lidar_size
        camera = self.get_true_camera(time_s).scale_to_size(2 * width, 2 * height)
        pose = camera.world_from_camera
        rays = _create_rays(Camera(camera.pinhole, pose @ self.calibration.wide_from_lidar))
        bodies = self._scene.get_room_bodies(time_s)
        hits = self._tracer.trace_with_reflections(self._apply_rolling_shutter(rays, time_s), bodies)
        self._tracer.draw_bodies(hits, rays, self._scene.get_hand_bodies(time_s, pose))
        gripper_mask = self._tracer.compute_silhouette(rays, self._scene.get_gripper_bodies(time_s, pose))
        return hits, rays, gripper_mask[::2, ::2]

    def _apply_rolling_shutter(self, rays: Rays, time_s: float) -> Rays:
        """Move each row's rays by the camera's motion since `time_s`, to first order."""
        if self.calibration.readout_time_s == 0:
            return rays
        top_pose, bottom_pose = (
            self.get_true_camera(time_s + sign * self.calibration.readout_time_s / 2).world_from_camera
            for sign in (-1, 1)
        )
        motion = np.linalg.inv(self.get_true_camera(time_s).world_from_camera) @ (bottom_pose - top_pose)
        fractions = np.linspace(-0.5, 0.5, len(rays.directions), dtype=np.float32)[:, None]
        directions = rays.directions + fractions[..., None] * transform_vectors(rays.directions, motion[:3, :3])
        return replace(rays, directions=directions, origins_m=fractions * motion[:3, 3])

    def _sample_ultrawide_intrinsics(self, rng: Generator) -> tuple[Pinhole, LensDistortion]:
        width, height = self._orient_size(*((640, 480) if self._simulation.size >= 640 else (320, 240)))
        focal_px = 0.385 * max(width, height)
        cx, cy = np.array([width, height]) / 2 + rng.normal(0, 1.5, 2)
        coefficients = (*rng.uniform((-0.3, -6, 2.5), (0.0, -5, 3)), 0, 0, 0, 0, 0)
        lens = LensDistortion(coefficients, ((cx + 0.5) * 5 - 0.5, (cy + 0.5) * 5 - 0.5), (5 * width, 5 * height))
        return Pinhole(focal_px, focal_px, cx, cy, width, height), lens

    def _sample_extrinsic_error(self, rng: Generator) -> Float64Array:
        """Return the transform from the true ultrawide frame to the recorded one, shape (4, 4)."""
        rotation, translation = (
            self._simulation.mount_error * vector / np.linalg.norm(vector) for vector in rng.normal(size=(2, 3))
        )
        return make_se3_matrix(Rotation.from_rotvec(np.radians(0.3) * rotation), 0.002 * translation)

    def _sample_lidar_noise(self, time_s: float) -> Float64Array:
        """Return a standard normal vector: independent for each frame, or interpolated over `lidar_memory_s`."""

        def sample_vector(key: int) -> Float64Array:
            return np.random.default_rng([self._simulation.seed, key]).normal(size=_SCALE_BIAS + 1)

        if self._simulation.lidar_memory_s == 0:
            return sample_vector(round(time_s * 1e3))
        key, fraction = divmod(time_s / self._simulation.lidar_memory_s, 1)
        return np.asarray((1 - fraction) ** 0.5 * sample_vector(int(key)) + fraction**0.5 * sample_vector(int(key) + 1))

    def _apply_camera_response(self, radiance: Float32Array, time_s: float, focal_px: float) -> UInt8Array:
        """Apply time-varying exposure and white balance, and the motion blur of the rotation during the exposure."""
        start_rotation, end_rotation = (
            self.get_true_camera(time_s + sign * _EXPOSURE_TIME_S / 2).world_from_camera[:3, :3] for sign in (-1, 1)
        )
        blur_x_px, blur_y_px = (start_rotation.T @ end_rotation)[:2, 2] * focal_px
        radius_px = int(np.hypot(blur_x_px, blur_y_px) / 2) + 2
        offsets_px = np.arange(-radius_px, radius_px + 1)
        y, x, fraction = np.meshgrid(offsets_px, offsets_px, np.linspace(-0.5, 0.5, 15), indexing="ij")
        kernel = np.exp(-((x - fraction * blur_x_px) ** 2 + (y - fraction * blur_y_px) ** 2) / 0.6).sum(-1)
        optics = self._optics(time_s)
        gains = 255 * np.exp(0.12 * optics[_EXPOSURE] + 0.02 * optics[_WHITE_BALANCE])
        exposed_image = cv2.convertScaleAbs(cv2.transform(radiance, np.diag(gains)))
        return np.asarray(cv2.filter2D(exposed_image, -1, kernel / kernel.sum()), np.uint8)

    def _compute_distorted_rays(self) -> Float32Array:
        """Return the camera-frame ray of each distorted ultrawide pixel, shape (H, W, 3), with z = 1."""
        pinhole = self.ultrawide_pinhole
        pixels = np.stack(np.meshgrid(np.arange(pinhole.width), np.arange(pinhole.height)), -1)
        centre_px = self.lens.compute_centre(pinhole)
        offsets_px = pixels - centre_px
        ratio = self.lens.compute_undistortion_ratio(
            np.linalg.norm(offsets_px, axis=-1) / self.lens.compute_max_radius(pinhole)
        )
        undistorted_px = centre_px + offsets_px * ratio[..., None]
        rays_xy = (undistorted_px - (pinhole.cx, pinhole.cy)) / pinhole.fx
        return np.dstack([rays_xy, np.ones(ratio.shape)]).astype(np.float32)

    def _orient_size(self, long_side: int, short_side: int) -> tuple[int, int]:
        """Return (width, height)."""
        return (short_side, long_side) if self._simulation.portrait else (long_side, short_side)
