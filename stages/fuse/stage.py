"""The `fuse` stage: alignment, motion detection, stereo, TSDF fusion, plane fitting, and specular patches."""

from collections.abc import Iterator
from functools import cache
from itertools import compress

import numpy as np

from splatlabel.common.array_types import Float32Array
from splatlabel.common.concurrency import parallel_map
from splatlabel.common.errors import SkipScan
from splatlabel.common.geometry.raycast import Raycaster
from splatlabel.common.geometry.trajectory import find_nearest_timestamps
from splatlabel.common.image import codecs
from splatlabel.common.image.resize import resize_colour, resize_depth, resize_nearest
from splatlabel.common.pipeline import artifacts
from splatlabel.common.pipeline.artifacts import FuseResult
from splatlabel.common.pipeline.job import Job
from splatlabel.common.progress import track
from splatlabel.common.scan.calibrated_views import CalibratedViews
from splatlabel.common.scan.frames import Frame, save_frames
from splatlabel.common.scan.image_table import ImageTableReader
from splatlabel.common.scan.views import Views
from splatlabel.stages.fuse import FuseSettings, outputs
from splatlabel.stages.fuse.alignment.scan_alignment import align_scan
from splatlabel.stages.fuse.depth_maps import filter_depth_maps
from splatlabel.stages.fuse.mirrors import find_mirrors
from splatlabel.stages.fuse.motion.detector import create_motion_mask_getter
from splatlabel.stages.fuse.plane_fitting import flatten_planar_regions
from splatlabel.stages.fuse.scene_masks import SceneMasks
from splatlabel.stages.fuse.specular_region import add_planar_patches
from splatlabel.stages.fuse.specular_surfaces import find_specular_regions
from splatlabel.stages.fuse.tsdf import FUSION_SIZE, TsdfInput, choose_voxel_m, fuse_tsdf
from splatlabel.stages.fuse.tsdf_weights import compute_tsdf_weights
from splatlabel.stages.fuse.ultrawide.completion import complete_mesh

_MAX_TRAINING_VIEW_GAP_NS = 300_000_000
_MAX_MOTION_GAP_NS = 150_000_000
_SAME_VIEW_TOLERANCE_NS = 50_000_000
_MAX_SAMPLED_FRAMES = 400
_SAMPLE_IMAGE_SIZE = 64


def run(job: Job[FuseSettings]) -> FuseResult:
    settings = job.settings
    tracked_views = Views(job)
    points_world, distance_m = _sample_scene_points(tracked_views)
    alignment = align_scan(job, tracked_views, distance_m, create_motion_mask_getter(tracked_views))
    save_frames(job.create_output_path(artifacts.FRAMES), alignment.frames)
    views = CalibratedViews(job, alignment.frames, alignment.calibration)
    mirrors = find_mirrors(views, distance_m) if settings.close_openings else []
    lidar_frames = [frame for frame in _select_fusion_frames(views) if frame.stream == "lidar"]
    masks = SceneMasks(views, mirrors, {*lidar_frames, *_select_lidar_frames_in_gaps(views)})

    filtered_depth = filter_depth_maps(job, views, masks)
    max_bytes = settings.max_volume_mb << 20
    requested_voxel_m = None if settings.voxel_m == "auto" else settings.voxel_m
    voxel_m = choose_voxel_m(points_world, distance_m, requested_voxel_m=requested_voxel_m, max_bytes=max_bytes)
    mesh, voxel_m, empty_frame_count = fuse_tsdf(
        lambda: _iter_tsdf_inputs(views, masks, filtered_depth, use_weights=settings.weigh), voxel_m, max_bytes
    )
    mesh, planes = flatten_planar_regions(mesh, distance_m) if settings.flatten else (mesh, [])
    regions = mirrors + (find_specular_regions(mesh, planes, views, voxel_m) if settings.close_openings else [])
    patches = [region for region in regions if region.is_verified]
    mesh = add_planar_patches(mesh, patches)
    mesh, ultrawide_stereo_depth = complete_mesh(
        mesh, views, masks, settings, planes=planes, regions=regions, distance_m=distance_m, voxel_m=voxel_m
    )

    mesh.save(job.create_output_path(artifacts.MESH))
    get_raycaster = cache(lambda: Raycaster(mesh))  # building it takes seconds, and some scans need none
    outputs.write_wide_depth(job, views, filtered_depth, patches)
    outputs.write_ultrawide_depth(job, views, get_raycaster, ultrawide_stereo_depth)
    outputs.write_pixel_classes(job, views, masks, regions, get_raycaster)
    return FuseResult(
        summary=f"{len(mesh.triangles):,} triangles from {voxel_m * 1000:.1f} mm voxels",
        voxel_m=voxel_m,
        distance_m=distance_m,
        empty_frames=empty_frame_count,
        lidar_frames=len(lidar_frames),
        mirrors_m2=sum(region.area_m2 for region in regions if region.is_mirror),
        screens_m2=sum(region.area_m2 for region in regions if not region.is_mirror),
        median_shift_mm=alignment.median_shift_mm,
        mount_degrees=alignment.mount_degrees,
        lag_ms=alignment.lag_ms,
        calibration=alignment.calibration,
        alignment=alignment.report,
        flags=alignment.flags,
    )


def _select_fusion_frames(views: Views) -> list[Frame]:
    """Return the wide training views, and the LiDAR frames that they do not cover.

    Those are the frames far from any training view, as on a textureless wall, and those without a wide image.
    """
    wide = views.get_training_frames("wide")
    lidar = views.get_training_frames("lidar")
    lidar_times_ns = np.array([frame.time_ns for frame in lidar])
    training_times_ns = np.array([frame.time_ns for frame in wide])
    recorded_times_ns = np.array([frame.time_ns for frame in views.frames if frame.stream == "wide"])
    is_uncovered = find_nearest_timestamps(training_times_ns, lidar_times_ns, _MAX_TRAINING_VIEW_GAP_NS) < 0
    is_uncovered |= find_nearest_timestamps(recorded_times_ns, lidar_times_ns, _SAME_VIEW_TOLERANCE_NS) < 0
    return wide + list(compress(lidar, is_uncovered))


def _select_lidar_frames_in_gaps(views: Views) -> list[Frame]:
    """Return the LiDAR frames far from every selected view. Only they show the motion in the frames around them."""
    lidar = views.get_chosen_frames("lidar")
    wide_times_ns = np.array([frame.time_ns for frame in views.get_chosen_frames("wide")])
    lidar_times_ns = np.array([frame.time_ns for frame in lidar])
    return list(compress(lidar, find_nearest_timestamps(wide_times_ns, lidar_times_ns, _MAX_MOTION_GAP_NS) < 0))


def _sample_scene_points(views: Views) -> tuple[Float32Array, float]:
    """Return measured LiDAR points from the whole scan, (N, 3) in the world frame, and their median depth in metres."""
    frames = _select_fusion_frames(views)
    points_world = []
    depths_m = []
    for frame in frames[:: 1 + len(frames) // _MAX_SAMPLED_FRAMES]:
        lidar = views.read_lidar(frame)
        size = frame.camera.pinhole.scale_to_long_side(_SAMPLE_IMAGE_SIZE).size
        depth_m = resize_nearest(lidar.depth_m, size)
        measured_mask = resize_nearest(lidar.measured_mask, size)
        points_world.append(frame.camera.unproject_depth(depth_m)[measured_mask])
        depths_m.append(depth_m[measured_mask])
    if not any(map(len, points_world)):
        raise SkipScan("its LiDAR has no confident depth")
    return np.concatenate(points_world), float(np.median(np.concatenate(depths_m)))


def _iter_tsdf_inputs(
    views: Views, masks: SceneMasks, filtered_depth: ImageTableReader, *, use_weights: bool
) -> Iterator[TsdfInput]:
    def load_input(frame: Frame) -> TsdfInput:
        camera = frame.camera.scale_to_long_side(FUSION_SIZE)
        width, height = size = camera.pinhole.size
        lidar = views.read_lidar(frame)
        if frame.stream == "lidar":
            depth_m = masks.remove_excluded_depth(frame, lidar.high_confidence_depth_m)
            rgb = np.full((height, width, 3), 128, np.uint8)
        else:
            depth_m = codecs.decode_depth(filtered_depth.read(frame.time_ns, "depth"))
            rgb = views.read_rgb(frame)
        weights = compute_tsdf_weights(lidar, camera.pinhole) if use_weights else np.ones((height, width), np.float32)
        return TsdfInput(
            camera=camera, depth_m=resize_depth(depth_m, size), weights=weights, rgb=resize_colour(rgb, size)
        )

    frames = _select_fusion_frames(views)
    return track(parallel_map(load_input, frames), "fuse", len(frames))
