"""A mesh of the final labels, by TSDF fusion."""

from collections.abc import Iterator

import numpy as np

from splatlabel.common.array_types import Float32Array
from splatlabel.common.concurrency import parallel_map, sample_evenly
from splatlabel.common.errors import InputError, SkipScan
from splatlabel.common.geometry.mesh import Mesh
from splatlabel.common.progress import track
from splatlabel.dataset.frame import LabelledFrame
from splatlabel.dataset.scan import FrameInfo, LabelledScan
from splatlabel.dataset.transforms import crop_and_resize_frame
from splatlabel.export.mesh_filter import filter_mesh
from splatlabel.stages.fuse import FuseSettings
from splatlabel.stages.fuse.tsdf import FUSION_SIZE, TsdfInput, choose_voxel_m, fuse_tsdf

_MAX_FRAME_COUNT = 1000  # The labels are multi-view consistent, so more frames add nothing.
_MAX_SAMPLED_FRAME_COUNT = 60
_SAMPLE_IMAGE_SIZE = 96
_RELATIVE_VOXEL_SIZE = 0.6  # of the voxel of `fuse`: the labels are sharper than the LiDAR
_CONFIDENCE_LEVELS_PER_DOUBLING = np.float32(32)
_CONFIDENCE_HYSTERESIS = 96  # Labels this far below `min_confidence` are fused too, and kept next to trusted ones.
_PLY_VERTEX_DTYPE = np.dtype([("position", "<f4", 3), ("normal", "<f4", 3), ("colour", "u1", 3)])
_PLY_FACE_DTYPE = np.dtype([("vertex_count", "u1"), ("vertex_indices", "<i4", 3)])


def build_mesh_ply(scan: LabelledScan, min_confidence: int) -> bytes:
    """Return a binary PLY mesh of the static scene, fused from the wide labels weighted by their confidence."""
    try:
        mesh = _build_mesh(scan, min_confidence)
    except SkipScan:
        mesh = None
    if mesh is None or len(mesh.triangles) == 0:
        raise InputError(
            f"{scan.segment}: too few labels have a confidence of {min_confidence} for a mesh", "lower --min-confidence"
        )
    return _encode_ply(mesh)


def _build_mesh(scan: LabelledScan, min_confidence: int) -> Mesh:
    def iter_frames(max_count: int, long_side: int, description: str) -> Iterator[LabelledFrame]:
        def read_frame(frame_info: FrameInfo) -> LabelledFrame:
            pinhole = frame_info.camera.pinhole
            size = pinhole.scale_to_long_side(min(long_side, max(pinhole.size))).size
            frame = crop_and_resize_frame(scan.read(frame_info), size, allow_rotation=False)
            frame = frame.exclude_moving() if scan.has_motion_mask else frame
            return frame.trusted(max(0, min_confidence - _CONFIDENCE_HYSTERESIS))

        frames = sample_evenly(scan.frames(), max_count)
        return track(parallel_map(read_frame, frames), description, len(frames))

    max_bytes = FuseSettings().max_volume_mb << 20
    points_world = _unproject_frames(iter_frames(_MAX_SAMPLED_FRAME_COUNT, _SAMPLE_IMAGE_SIZE, "sample labels"))
    voxel_m = choose_voxel_m(
        points_world, 0, requested_voxel_m=_RELATIVE_VOXEL_SIZE * scan.voxel_m, max_bytes=max_bytes
    )
    long_side = max(FUSION_SIZE, round(FUSION_SIZE * scan.voxel_m / voxel_m))
    mesh, voxel_m, _ = fuse_tsdf(
        lambda: map(_convert_to_tsdf_input, iter_frames(_MAX_FRAME_COUNT, long_side, "fuse mesh")), voxel_m, max_bytes
    )
    return filter_mesh(mesh, iter_frames(_MAX_FRAME_COUNT, long_side, "filter mesh"), voxel_m, min_confidence)


def _unproject_frames(frames: Iterator[LabelledFrame]) -> Float32Array:
    """Return the labelled pixels of `frames` as (N, 3) world points."""
    return np.concatenate([frame.camera.unproject_depth(frame.depth_m)[frame.depth_m > 0] for frame in frames])


def _convert_to_tsdf_input(frame: LabelledFrame) -> TsdfInput:
    assert frame.rgb is not None
    weights = np.exp2(frame.confidence / _CONFIDENCE_LEVELS_PER_DOUBLING)
    return TsdfInput(camera=frame.camera, depth_m=frame.depth_m, weights=weights, rgb=frame.rgb)


def _encode_ply(mesh: Mesh) -> bytes:
    vertices = np.empty(len(mesh.vertices_m), _PLY_VERTEX_DTYPE)
    vertices["position"] = mesh.vertices_m
    vertices["normal"] = mesh.normals
    vertices["colour"] = mesh.colours
    faces = np.empty(len(mesh.triangles), _PLY_FACE_DTYPE)
    faces["vertex_count"] = 3
    faces["vertex_indices"] = mesh.triangles
    header_lines = [
        "ply",
        "format binary_little_endian 1.0",
        f"element vertex {len(vertices)}",
        *(f"property float {name}" for name in ("x", "y", "z", "nx", "ny", "nz")),
        *(f"property uchar {name}" for name in ("red", "green", "blue")),
        f"element face {len(faces)}",
        "property list uchar int vertex_indices",
        "end_header\n",
    ]
    return "\n".join(header_lines).encode() + vertices.tobytes() + faces.tobytes()
