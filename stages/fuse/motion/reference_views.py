"""Low-resolution reference views that vote on whether another frame's pixels belong to the static scene."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray

from splatlabel.common.array_types import BoolArray, Float32Array, Int64Array, UInt8Array
from splatlabel.common.concurrency import parallel_map, sample_evenly
from splatlabel.common.geometry.camera import transform_vectors
from splatlabel.common.image.ops import compute_normals_from_depth, compute_pixel_dot, get_image_size
from splatlabel.common.image.resize import resize_colour, resize_nearest
from splatlabel.common.scan.frames import Frame
from splatlabel.common.scan.lidar import Lidar, compute_tolerance_m
from splatlabel.stages.fuse.motion.voting import FREE_SPACE_RADII, QueryPoints, ReferenceArrays, Votes, count_votes

VOTING_SIZE = 128
"""Long side of the voting images in pixels."""
_REFERENCE_INTERVAL_NS = 250_000_000
_MIN_REFERENCE_COUNT = 64
_MAX_REFERENCE_COUNT = 1200
_NEARBY_VOTER_COUNT = 12
_DISTANT_VOTER_COUNT = 16
_MIN_OVERLAP_FRACTION = 0.1
_OVERLAP_SAMPLE_STRIDE = 12


@dataclass(frozen=True, kw_only=True, eq=False)
class VotingView:
    """A frame's images at `VOTING_SIZE`."""

    frame: Frame
    depth_m: Float32Array
    measured_mask: BoolArray
    colours: UInt8Array | None
    filled_mask: BoolArray | None = None
    """Where `depth_m` was filled in from around a hole."""

    @staticmethod
    def from_images(frame: Frame, lidar: Lidar, rgb: UInt8Array | None) -> "VotingView":
        size = frame.camera.pinhole.scale_to_long_side(VOTING_SIZE).size
        return VotingView(
            frame=frame,
            depth_m=resize_nearest(lidar.depth_m, size),
            measured_mask=resize_nearest(lidar.measured_mask, size),
            colours=None if rgb is None else resize_colour(rgb, size),
        )


class ReferenceViews:
    def __init__(self, frames: Sequence[Frame], load_view: Callable[[Frame], VotingView]) -> None:
        """Load an evenly spaced subset of `frames`, whose size is bounded."""
        count = (frames[-1].time_ns - frames[0].time_ns) // _REFERENCE_INTERVAL_NS
        self.frames = sample_evenly(frames, min(max(count, _MIN_REFERENCE_COUNT), _MAX_REFERENCE_COUNT))
        self._times_ns = np.array([frame.time_ns for frame in self.frames])
        packed_views = parallel_map(lambda frame: _pack_view(load_view(frame)), self.frames)
        self._arrays = ReferenceArrays(*map(np.stack, zip(*packed_views, strict=True)))

    def ignore_pixels(self, mask: BoolArray) -> None:
        """Take no more votes from the pixels of `mask` in any view."""
        self._arrays.depths_mm[:, mask] = 0

    def collect_votes(self, view: VotingView, *, tolerance_scale: float = 1.0, max_interval_s: float = np.inf) -> Votes:
        """Return the votes on `view` of the reference views within `max_interval_s` of it."""
        camera = view.frame.camera.scale_to_size(*get_image_size(view.depth_m))
        points_world = camera.unproject_depth(view.depth_m)
        rays = transform_vectors(camera.pinhole.compute_rays(), camera.world_from_camera[:3, :3])
        query = QueryPoints(
            points_world=points_world.reshape(-1, 3),
            directions=np.asarray(rays / np.sqrt(compute_pixel_dot(rays, rays))[..., None], np.float32).reshape(-1, 3),
            normals=compute_normals_from_depth(np.asarray(cv2.blur(view.depth_m, (3, 3))), rays).reshape(-1, 3),
            depths_m=view.depth_m.ravel(),
            tolerances_m=compute_tolerance_m(view.depth_m.ravel()) * np.float32(tolerance_scale),
            colours=np.empty((0, 3), np.uint8) if view.colours is None else view.colours.reshape(-1, 3),
            focal_length=float(camera.pinhole.fx),
        )
        counts = np.zeros((len(Votes._fields), view.depth_m.size), np.uint8)
        count_votes(query, self._arrays, self._select_voters(view, points_world, max_interval_s), counts)
        return Votes(*counts.reshape(-1, *view.depth_m.shape))

    def _select_voters(self, view: VotingView, points_world: Float32Array, max_interval_s: float) -> Int64Array:
        """Return the indices of overlapping views: the nearest in time, and others from the whole scan."""
        samples = np.s_[_OVERLAP_SAMPLE_STRIDE // 2 :: _OVERLAP_SAMPLE_STRIDE]
        overlaps = self._compute_overlaps(points_world[samples, samples][view.depth_m[samples, samples] > 0])
        intervals_s = abs(self._times_ns - view.frame.time_ns) * 1e-9
        is_candidate = (overlaps >= _MIN_OVERLAP_FRACTION) & (intervals_s > 0) & (intervals_s <= max_interval_s)
        candidates = np.flatnonzero(is_candidate)
        candidates = candidates[np.argsort(intervals_s[candidates], kind="stable")]
        distant = sample_evenly(sorted(candidates[_NEARBY_VOTER_COUNT:]), _DISTANT_VOTER_COUNT)
        return np.array([*candidates[:_NEARBY_VOTER_COUNT], *distant], np.int64)

    def _compute_overlaps(self, points_world: Float32Array) -> Float32Array:
        """Return the fraction of `points_world`, (M, 3), that is unoccluded in each reference view."""
        projections, _, depths_mm, _ = self._arrays
        x, y, z = np.einsum("nac,mc->anm", projections[..., :3], points_world) + projections[..., 3].T[..., None]
        view_count, height, width, _ = depths_mm.shape
        is_inside = (x > 0) & (x < (width - 1) * z) & (y > 0) & (y < (height - 1) * z)
        columns, rows = (np.divide(axis, z, np.zeros_like(z), where=is_inside).astype(np.int64) for axis in (x, y))
        is_visible = is_inside & (depths_mm[np.arange(view_count)[:, None], rows, columns, 0] > 800 * z)
        return np.asarray(is_visible.sum(1) / max(len(points_world), 1), np.float32)


def _pack_view(view: VotingView) -> tuple[NDArray[Any], ...]:
    """Return one row of each of the `ReferenceArrays`."""
    camera = view.frame.camera.scale_to_size(*get_image_size(view.depth_m))
    min_depths_m = [cv2.erode(view.depth_m, np.ones((2 * radius + 1,) * 2, np.uint8)) for radius in FREE_SPACE_RADII]
    depths_m = np.dstack([view.depth_m, *min_depths_m]) * view.measured_mask[..., None]
    return (
        (camera.pinhole.to_matrix() @ camera.camera_from_world[:3]).astype(np.float32),
        camera.position.astype(np.float32),
        (1000 * depths_m).clip(0, 65535).astype(np.uint16),
        np.empty((0, 0, 3), np.uint8) if view.colours is None else view.colours,
    )
