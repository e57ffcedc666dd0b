"""Views of a checkerboard that is printed on a thick board, with a phone camera's blur, sharpening and noise."""

import cv2
import numpy as np
from scipy.spatial.transform import Rotation

from splatlabel.common.geometry.camera import Camera
from splatlabel.common.geometry.trajectory import make_se3_matrix
from splatlabel.common.image.resize import resize_colour
from splatlabel.common.scan.lidar import Lidar
from tests.support.stage_harness import PINHOLE, compute_plane_depth_m

BOARD_NORMAL = np.array([0, 0, 1.0])
BOARD_HALF_SIZE_M = np.array([0.15, 0.11])
THICKNESS_M = 0.02
_SQUARE_M = 0.025
_DISTANCE_M = 0.5
_SUPERSAMPLING = 2


def create_board_views(view_count, long_side):
    """Return (camera, rgb, lidar) tuples from an arc around the board. Each camera has a small error."""
    rng = np.random.default_rng(0)
    floor_texture = cv2.GaussianBlur(rng.random((512, 512), np.float32), (0, 0), 1.5)
    views = []
    for angle in np.linspace(-1, 1, view_count):
        rotation = Rotation.from_rotvec([0.45 + 0.15 * np.sin(3 * angle), 0.35 * angle, 0])
        position_m = rotation.apply([0, 0, -_DISTANCE_M])
        camera = Camera(PINHOLE.scale_to_long_side(long_side), make_se3_matrix(rotation, position_m))
        views.append((camera, _photograph(camera, floor_texture, rng), _measure_lidar(camera, rng)))
    return views


def trace_board(camera):
    """Return the depth, the mask of the board's top face, and the world points."""
    top_m = compute_plane_depth_m(camera, BOARD_NORMAL, 0)
    floor_m = compute_plane_depth_m(camera, BOARD_NORMAL, THICKNESS_M)
    directions = camera.pinhole.compute_rays() @ camera.world_from_camera[:2, :3].T
    with np.errstate(divide="ignore"):
        crossings_m = [(sign * BOARD_HALF_SIZE_M - camera.position[:2]) / directions for sign in (-1, 1)]
    entry_m = np.maximum(np.minimum(*crossings_m).max(-1), top_m)
    is_board = entry_m < np.minimum(np.maximum(*crossings_m).min(-1), floor_m)
    depth_m = np.where(is_board, entry_m, floor_m).astype(np.float32)
    return depth_m, is_board & (entry_m == top_m), camera.unproject_depth(depth_m)


def _compute_albedo(camera):
    """Return the board's albedo, NaN on the floor; the depth; and the world points."""
    depth_m, is_top, points = trace_board(camera)
    is_white = np.floor(points[..., :2] / _SQUARE_M).sum(-1) % 2 == 0
    side_albedo = np.where(points[..., 2] < THICKNESS_M - 1e-4, 0.5, np.nan)
    return np.where(is_top, np.where(is_white, 0.85, 0.04), side_albedo).astype(np.float32), depth_m, points


def _photograph(camera, floor_texture, rng):
    size = camera.pinhole.size
    pose_error = make_se3_matrix(Rotation.from_rotvec(rng.normal(0, 4e-4, 3)), rng.normal(0, 2e-4, 3))
    true_camera = Camera(camera.pinhole, camera.world_from_camera @ pose_error)
    albedo, _, points = _compute_albedo(true_camera.scale_to_long_side(_SUPERSAMPLING * size[0]))
    floor = cv2.remap(
        floor_texture, *np.moveaxis(400 * points[..., :2], -1, 0), cv2.INTER_LINEAR, None, cv2.BORDER_WRAP
    )
    radiance = np.where(
        np.isnan(albedo)[..., None], floor[..., None] ** 2 * np.float32([1.2, 0.8, 0.5]), albedo[..., None]
    )
    radiance = cv2.resize(radiance, size, interpolation=cv2.INTER_AREA) * rng.uniform(0.85, 1.15)
    blur_sigmas = rng.uniform(0.6, 2.0, 2) * size[0] / 1008
    image = 255 * cv2.GaussianBlur(radiance, (0, 0), blur_sigmas[0], sigmaY=blur_sigmas[1]) ** (1 / 2.2)
    sharpened = image + 0.8 * (image - cv2.GaussianBlur(image, (0, 0), 2 * size[0] / 1008))
    return resize_colour((sharpened + rng.normal(0, 2, (*size[::-1], 1))).clip(0, 255).astype(np.uint8), size)


def _measure_lidar(camera, rng):
    """The LiDAR is blurred and noisy, and measures dark print 3 mm too far."""
    albedo, depth_m, _ = _compute_albedo(camera.scale_to_long_side(256))
    noise_m = cv2.resize(rng.normal(0, 0.0015, (18, 24)).astype(np.float32), (256, 192), interpolation=cv2.INTER_CUBIC)
    depth_m = cv2.GaussianBlur(depth_m + np.float32(0.003) * (albedo < 0.1), (0, 0), 1.5) + noise_m
    return Lidar(depth_m, np.full(depth_m.shape, 2, np.uint8))
