"""Compute each Gaussian's support: the weighted number of views that observed it."""

import numpy as np
import torch
from torch import Tensor

from splatlabel.common.array_types import Float32Array
from splatlabel.common.concurrency import parallel_map
from splatlabel.common.image.ops import compute_local_depth_range, compute_normals_from_depth, get_image_size
from splatlabel.common.image.resize import resize_nearest
from splatlabel.common.kernels.cuda_graph import upload_tensor
from splatlabel.common.scan.frames import Frame
from splatlabel.common.scan.views import Views
from splatlabel.common.splat.surface import DevicePose, find_visible_gaussians
from splatlabel.stages.fit.targets import NORMAL_PRIOR_SCALE, TrainingViewLoader

_SURFACE_RELATIVE_TOLERANCE = 0.02
_MAX_PROXIMITY_WEIGHT = 4.0
_LIDAR_RELATIVE_TOLERANCE = 0.05
_ULTRAWIDE_RELATIVE_TOLERANCE = 0.01
_ULTRAWIDE_VIEW_WEIGHT = 0.05
_MAX_ULTRAWIDE_WEIGHT = 0.2  # the keyframes share their pose errors; this is trusted only on a fitted plane
_NORMALS_SIZE = 96  # depth is too noisy to give normals at full resolution


def compute_view_support(means: Tensor, views: Views, view_loader: TrainingViewLoader, distance_m: float) -> Tensor:
    """Return the (N,) count of views whose depth agrees with each of the world `means`.

    Views are weighted by confidence and proximity, and the count is discounted by free-space violations.
    """
    inlier_weights, free_space_weights = means.new_zeros(2, len(means))
    frames = views.get_training_frames("wide")

    def load_images(frame: Frame) -> list[Tensor]:
        images = _load_depth_and_weights(views, view_loader, frame)
        return [upload_tensor(torch.from_numpy(image), means.device) for image in images]

    for frame, images in zip(frames, parallel_map(load_images, frames), strict=True):
        visible_rows, u, v, z = _project_means(means, frame)
        depth_m, weights = (_sample_nearest(image, u, v) for image in images)
        weights *= (distance_m / z).square().clamp_max(_MAX_PROXIMITY_WEIGHT)
        relative_gap = depth_m / z - 1
        inlier_weights[visible_rows] += weights * (relative_gap.abs() < _SURFACE_RELATIVE_TOLERANCE)
        free_space_weights[visible_rows] += weights * (relative_gap > _SURFACE_RELATIVE_TOLERANCE)
    inlier_weights = inlier_weights.maximum(_compute_ultrawide_weights(means, views, view_loader))
    return torch.mul(inlier_weights, (inlier_weights / (inlier_weights + free_space_weights + 1e-6)).square())


def _compute_ultrawide_weights(means: Tensor, views: Views, view_loader: TrainingViewLoader) -> Tensor:
    """Return the (N,) weighted count of ultrawide keyframes whose stereo depth agrees with each of `means`."""
    weights = means.new_zeros(len(means))
    for frame in views.get_training_frames("ultrawide"):
        if (depth_m := view_loader.load_stereo_depth(frame)) is not None:
            visible_rows, u, v, z = _project_means(means, frame)
            relative_gap = _sample_nearest(upload_tensor(torch.from_numpy(depth_m), means.device), u, v) / z - 1
            weights[visible_rows] += _ULTRAWIDE_VIEW_WEIGHT * (relative_gap.abs() < _ULTRAWIDE_RELATIVE_TOLERANCE)
    return weights.clamp_max(_MAX_ULTRAWIDE_WEIGHT)


def _project_means(means: Tensor, frame: Frame) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Return the rows of `means` in the frustum of `frame`, their normalised coordinates u and v, and their depth."""
    pose = DevicePose.from_camera(frame.camera, means.device)
    pinhole = frame.camera.pinhole
    visible_rows = find_visible_gaussians(means, means.new_zeros(len(means)), pose, pinhole)
    x, y, z = pose.transform_to_camera(means[visible_rows])
    u = (x / z * pinhole.fx + pinhole.cx + 0.5) / pinhole.width
    v = (y / z * pinhole.fy + pinhole.cy + 0.5) / pinhole.height
    return visible_rows, u, v, z


def _sample_nearest(image: Tensor, u: Tensor, v: Tensor) -> Tensor:
    """Sample `image` at the normalised coordinates (`u`, `v`)."""
    rows, columns = (
        (coordinate * size).long().clamp(0, size - 1) for coordinate, size in zip((v, u), image.shape, strict=True)
    )
    return image[rows, columns]


def _load_depth_and_weights(
    views: Views, view_loader: TrainingViewLoader, frame: Frame
) -> tuple[Float32Array, Float32Array]:
    """Return a view's depth and its weights, which are 0 where the LiDAR did not measure it, as on glass."""
    depth_m = view_loader.load_depth(frame)
    lidar = views.read_lidar(frame)
    small_pinhole = frame.camera.pinhole.scale_to_long_side(_NORMALS_SIZE)
    coarse_m = resize_nearest(depth_m, get_image_size(lidar.depth_m))
    weights = lidar.confidence.clip(0, 2) / np.float32(2) * (coarse_m > 0)
    weights *= coarse_m > (1 - _LIDAR_RELATIVE_TOLERANCE) * compute_local_depth_range(lidar.depth_m, 2)[0]
    if (prior := view_loader.load_normal_prior(frame, small_pinhole.size)) is not None:
        depth_normals = compute_normals_from_depth(
            resize_nearest(depth_m, small_pinhole.size), small_pinhole.compute_rays()
        )
        weights *= resize_nearest(
            _compute_normal_agreement(depth_normals, (prior / NORMAL_PRIOR_SCALE).astype(np.float32)),
            get_image_size(weights),
        )
    return depth_m, np.asarray(weights, np.float32)


def _compute_normal_agreement(depth_normals: Float32Array, prior_normals: Float32Array) -> Float32Array:
    """Return 1 where the normals agree or either is missing, falling to 0.2 where they disagree."""
    cosines = np.where(depth_normals.any(-1) & prior_normals.any(-1), (depth_normals * prior_normals).sum(-1), 1)
    return np.asarray(np.maximum(cosines.clip(0, 1) ** 4, 0.2), np.float32)
