"""The depth of ultrawide keyframes outside the mesh, and its check against other keyframes."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from splatlabel.common.array_types import BoolArray, Float32Array
from splatlabel.common.image.ops import apply_mask, dilate_mask, get_image_size, open_mask, sample_nearest
from splatlabel.common.image.resize import resize_nearest
from splatlabel.common.scan.frames import Frame
from splatlabel.common.scan.views import Views
from splatlabel.stages.fuse.plane_fitting import Plane
from splatlabel.stages.fuse.ultrawide.blank_regions import extend_planes
from splatlabel.stages.fuse.ultrawide.patch_match import CELL_SIZE_PX, MIN_SOURCE_COUNT, StereoView, estimate_depth
from splatlabel.stages.fuse.ultrawide.source_views import select_sources

_MIN_HOLE_RADIUS_PX = 2  # the gaps along the mesh's silhouettes are narrower
_OVERLAP_PX = 6  # with the mesh, so that the two surfaces meet
_CONSISTENCY_TOLERANCE = 0.012  # relative to the depth
_MIN_CONSISTENT_VIEWS = 2


@dataclass(frozen=True, eq=False)
class KeyframeDepth:
    frame: Frame
    depth_m: Float32Array
    is_matched: BoolArray
    """Where `depth_m` is from stereo, and not the extension of a plane."""


def estimate_keyframe_depth(
    views: Views,
    frame: Frame,
    mesh_depth_m: Float32Array,
    is_static: BoolArray,
    planes: Sequence[Plane],
    distance_m: float,
) -> KeyframeDepth | None:
    """Return the depth of the static pixels that `mesh_depth_m` lacks, or None if there are none or no parallax."""
    mask = dilate_mask(open_mask(mesh_depth_m == 0, _MIN_HOLE_RADIUS_PX), _OVERLAP_PX) & is_static
    source_frames = select_sources(frame, mask, views.get_training_frames("ultrawide"), distance_m)
    if len(source_frames) < MIN_SOURCE_COUNT:
        return None
    rgb = views.read_rgb(frame)
    sources = [StereoView.from_rgb(source.camera, views.read_rgb(source)) for source in source_frames]
    stereo_depth_m = estimate_depth(StereoView.from_rgb(frame.camera, rgb), sources, mesh_depth_m, mask, distance_m)
    plane_depth_m = apply_mask(extend_planes(frame.camera, rgb, mesh_depth_m, planes), mask)
    is_matched = (stereo_depth_m > 0) & (plane_depth_m == 0)
    return KeyframeDepth(frame, np.where(is_matched, stereo_depth_m, plane_depth_m), is_matched)


def remove_inconsistent_depth(keyframe: KeyframeDepth, keyframes: Sequence[KeyframeDepth]) -> KeyframeDepth:
    """Return `keyframe` with only the cells whose depth is confirmed by enough of the other `keyframes`."""
    size = width, height = get_image_size(keyframe.depth_m)
    cell_depth_m = resize_nearest(keyframe.depth_m, (width // CELL_SIZE_PX, height // CELL_SIZE_PX))
    is_valid = cell_depth_m > 0
    points_world = keyframe.frame.camera.unproject_depth(cell_depth_m)[is_valid]
    view_counts = np.zeros(len(points_world), np.int64)
    for other in keyframes:
        if other is not keyframe:
            columns, rows, z_m = other.frame.camera.project_points(points_world)
            view_counts += abs(sample_nearest(other.depth_m, columns, rows) - z_m) < _CONSISTENCY_TOLERANCE * z_m
    is_valid[is_valid.copy()] = view_counts >= _MIN_CONSISTENT_VIEWS
    return replace(keyframe, depth_m=apply_mask(keyframe.depth_m, resize_nearest(is_valid, size)))
