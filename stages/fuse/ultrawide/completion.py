"""Fuse the ultrawide keyframes' depth into a surface that complements the mesh."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from splatlabel.common.array_types import BoolArray, Float32Array
from splatlabel.common.concurrency import parallel_map, sample_evenly
from splatlabel.common.errors import SkipScan
from splatlabel.common.geometry.mesh import Mesh
from splatlabel.common.geometry.mesh_graph import build_adjacency_matrix, compute_component_sizes
from splatlabel.common.geometry.raycast import Raycaster
from splatlabel.common.image import codecs
from splatlabel.common.image.ops import apply_mask, compute_inverse_depth, dilate_mask, erode_mask, sample_nearest
from splatlabel.common.image.resize import resize_nearest
from splatlabel.common.progress import track
from splatlabel.common.scan.frames import Frame
from splatlabel.common.scan.pixel_classes import PixelClass, compute_motion_margin
from splatlabel.common.scan.views import Views
from splatlabel.stages.fuse import FuseSettings
from splatlabel.stages.fuse.plane_fitting import Plane, flatten_planar_regions
from splatlabel.stages.fuse.scene_masks import SceneMasks
from splatlabel.stages.fuse.specular_region import SpecularRegion
from splatlabel.stages.fuse.tsdf import TsdfInput, fuse_tsdf
from splatlabel.stages.fuse.ultrawide.blank_regions import select_large_planes
from splatlabel.stages.fuse.ultrawide.keyframes import KeyframeDepth, estimate_keyframe_depth, remove_inconsistent_depth

_FRAMES_PER_KEYFRAME = 4
_MIN_KEYFRAME_COUNT = 12
_MAX_KEYFRAME_COUNT = 128
_MAX_WIDE_VIEW_COUNT = 120
_WIDE_IMAGE_SIZE = 128
_OCCLUSION_TOLERANCE = 0.04  # relative to the depth
_NORMAL_SMOOTHING_ITERATIONS = 20
_MIN_COMPONENT_VERTICES = 200


class Completion(NamedTuple):
    mesh: Mesh
    """The given mesh, and the new surface."""
    stereo_depth: dict[int, bytes]
    """By timestamp, the encoded depth of each keyframe that stereo measured and other keyframes confirmed."""


def complete_mesh(
    mesh: Mesh,
    views: Views,
    masks: SceneMasks,
    settings: FuseSettings,
    *,
    planes: Sequence[Plane],
    regions: Sequence[SpecularRegion],
    distance_m: float,
    voxel_m: float,
) -> Completion:
    """Add the surfaces that only the ultrawide saw to `mesh`, whose `planes` and specular `regions` are given."""
    frames = views.get_training_frames("ultrawide")
    frames = sample_evenly(
        frames, min(max(len(frames) // _FRAMES_PER_KEYFRAME, _MIN_KEYFRAME_COUNT), _MAX_KEYFRAME_COUNT)
    )
    if not frames:
        return Completion(mesh, {})
    raycaster = Raycaster(mesh)
    large_planes = select_large_planes(planes, views.world_up)

    def estimate_depth(frame: Frame) -> KeyframeDepth | None:
        is_excluded = masks.classify_frame_without_lidar(frame, regions, raycaster) != PixelClass.STATIC.value
        is_static = resize_nearest(
            ~dilate_mask(is_excluded, compute_motion_margin(is_excluded)), frame.camera.pinhole.size
        )
        return estimate_keyframe_depth(
            views, frame, raycaster.render_depth(frame.camera), is_static, large_planes, distance_m
        )

    keyframes = list(filter(None, track(parallel_map(estimate_depth, frames), "ultrawide stereo", len(frames))))
    keyframes = list(parallel_map(partial(remove_inconsistent_depth, keyframes=keyframes), keyframes))
    if (surface := _fuse_keyframes(views, keyframes, voxel_m, settings.max_volume_mb << 20)) is None:
        return Completion(mesh, {})
    surface = surface.remove_vertices(_find_observed_points(surface.vertices_m, views, raycaster))
    surface = _smooth_normals(surface.remove_vertices(compute_component_sizes(surface) < _MIN_COMPONENT_VERTICES))
    if settings.flatten and len(surface.triangles):
        surface, _ = flatten_planar_regions(surface, distance_m)
    stereo_depth = {
        keyframe.frame.time_ns: codecs.encode_depth(apply_mask(keyframe.depth_m, keyframe.is_matched))
        for keyframe in keyframes
    }
    return Completion(mesh.concatenate_mesh(surface), stereo_depth)


def _fuse_keyframes(views: Views, keyframes: Sequence[KeyframeDepth], voxel_m: float, max_bytes: int) -> Mesh | None:
    """Return the surface of `keyframes`, or None if they have too little depth for one."""

    def iter_inputs() -> Iterator[TsdfInput]:
        for keyframe in keyframes:
            weights = compute_inverse_depth(keyframe.depth_m) ** 3  # as for the LiDAR; unused where the depth is 0
            rgb = views.read_rgb(keyframe.frame)
            yield TsdfInput(camera=keyframe.frame.camera, depth_m=keyframe.depth_m, weights=weights, rgb=rgb)

    if not any(keyframe.depth_m.any() for keyframe in keyframes):
        return None
    try:
        return fuse_tsdf(iter_inputs, voxel_m, max_bytes)[0]
    except SkipScan:
        return None


def _find_observed_points(points_world: Float32Array, views: Views, raycaster: Raycaster) -> BoolArray:
    """Return which of the (N, 3) `points_world` a wide view sees on or in front of the mesh in `raycaster`."""

    def find_in_view(frame: Frame) -> BoolArray:
        camera = frame.camera.scale_to_long_side(_WIDE_IMAGE_SIZE)
        depth_m = raycaster.render_depth(camera)
        columns, rows, z_m = camera.project_points(points_world)
        max_depth_m = sample_nearest(apply_mask(depth_m, erode_mask(depth_m > 0, 1)), columns, rows)
        return np.asarray((z_m > 0) & (z_m < (1 + _OCCLUSION_TOLERANCE) * max_depth_m))

    is_observed = np.zeros(len(points_world), np.bool_)
    for is_in_view in parallel_map(
        find_in_view, sample_evenly(views.get_training_frames("wide"), _MAX_WIDE_VIEW_COUNT)
    ):
        is_observed |= is_in_view
    return is_observed


def _smooth_normals(mesh: Mesh) -> Mesh:
    """Stereo is too noisy at the scale of a voxel for plane fitting, and for the orientation of a Gaussian."""
    adjacency = build_adjacency_matrix(mesh)
    normals = mesh.normals
    for _ in range(_NORMAL_SMOOTHING_ITERATIONS):
        normals = adjacency @ normals
        normals /= np.maximum(np.linalg.norm(normals, axis=1, keepdims=True), 1e-12)
    return replace(mesh, normals=normals)
