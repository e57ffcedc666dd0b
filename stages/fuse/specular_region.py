"""A planar region whose depth the LiDAR cannot measure, such as a mirror or a dark screen, and its mesh patch."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import cv2
import numpy as np

from splatlabel.common.array_types import BoolArray, Float32Array, Float64Array
from splatlabel.common.geometry.camera import Camera
from splatlabel.common.geometry.mesh import Mesh
from splatlabel.common.image.ops import dilate_mask, get_image_size, sample_nearest
from splatlabel.common.scan.frames import Frame
from splatlabel.stages.fuse.plane_fitting import Plane

OCCLUSION_TOLERANCE = 0.04
"""A surface occludes a region if it is nearer by over this fraction of the depth."""
PATCH_DEPTH_CELLS = 5.0
"""A patch replaces the geometry up to this far behind it."""
_NEAR_PLANE_M = 1e-3

type _Window = tuple[slice, slice]


@dataclass(frozen=True, kw_only=True, eq=False)
class SpecularRegion:
    """A set of square grid cells in a plane."""

    plane: Plane
    """Its origin is the centre of cell (0, 0)."""
    cell_size_m: float
    cell_mask: BoolArray
    """The column index increases along the plane's first axis, and the row index along its second."""
    is_mirror: bool = False
    is_verified: bool = True
    """False for a probable mirror whose plane is only approximate: it gives a mask, but no depth and no patch."""

    @property
    def area_m2(self) -> float:
        return float(self.cell_mask.sum()) * self.cell_size_m**2

    def sample_points(self, cell_mask: BoolArray | None = None, *, subdivisions: int = 1) -> Float32Array:
        """Return world points, (N, 3): `subdivisions` squared in each cell of `cell_mask`, by default the region's."""
        mask = self.cell_mask if cell_mask is None else cell_mask
        rows, columns = np.nonzero(mask.repeat(subdivisions, 0).repeat(subdivisions, 1))
        local_m = ((np.c_[columns, rows] + 0.5) / subdivisions - 0.5) * self.cell_size_m
        return np.asarray(self.plane.origin_m + np.einsum("na,ac->nc", local_m, self.plane.tangents), np.float32)

    def contains_points(self, local_m: Float64Array | Float32Array) -> BoolArray:
        """Return which of `local_m`, (..., 3) in the plane's coordinates, project orthogonally into the region."""
        columns, rows = np.moveaxis(local_m[..., :2] / self.cell_size_m, -1, 0).astype(np.float32)
        return np.asarray(sample_nearest(self.cell_mask.astype(np.float32), columns, rows) > 0)

    def dilate_cells(self, margin_cells: int) -> "SpecularRegion":
        """Return the region with a margin, on a grid that is padded to hold it."""
        origin_m = self.plane.origin_m - margin_cells * self.cell_size_m * self.plane.tangents.sum(0)
        cell_mask = dilate_mask(np.pad(self.cell_mask, margin_cells), margin_cells)
        return replace(self, plane=replace(self.plane, origin_m=origin_m), cell_mask=cell_mask)

    def is_visible_in(self, frame: Frame) -> bool:
        """Return whether the region faces `frame` and its bounding box intersects the frustum, ignoring occlusion."""
        return self._find_image_window(frame.camera) is not None

    def compute_mask(self, frame: Frame, depth_m: Float32Array, margin_cells: int = 0) -> BoolArray:
        """Return the pixels of the region, dilated by `margin_cells`, that the measured `depth_m` does not occlude."""
        mask = np.zeros(depth_m.shape, np.bool_)
        if rendering := self.dilate_cells(margin_cells)._render_window(frame, depth_m):
            window, window_mask, _ = rendering
            mask[window] = window_mask
        return mask

    def overlay_depth(self, frame: Frame, depth_m: Float32Array) -> Float32Array:
        """Return a copy of `depth_m` with the region's depth wherever the region is not occluded."""
        depth_m = depth_m.copy()
        if rendering := self._render_window(frame, depth_m):
            window, mask, plane_depth_m = rendering
            np.copyto(depth_m[window], plane_depth_m, where=mask)
        return depth_m

    def _render_window(self, frame: Frame, depth_m: Float32Array) -> tuple[_Window, BoolArray, Float32Array] | None:
        """Return the region's bounding box in `depth_m`, and within it the unoccluded mask and the plane's depth."""
        camera = frame.camera.scale_to_size(*get_image_size(depth_m))
        window = self._find_image_window(camera)
        if window is None:
            return None
        cell_from_pixel = np.linalg.inv(self._compute_pixel_from_cell(camera))
        cell_from_window = cell_from_pixel @ [[1, 0, window[1].start], [0, 1, window[0].start], [0, 0, 1]]
        width, height = size = get_image_size(depth_m[window])
        in_region = cv2.warpPerspective(
            self.cell_mask.view(np.uint8), cell_from_window, size, flags=cv2.INTER_NEAREST | cv2.WARP_INVERSE_MAP
        )
        per_column, per_row, constant = cell_from_window[2].astype(np.float32)  # the homography's scale is 1 / depth
        inverse_depth = np.add.outer(
            per_row * np.arange(height, dtype=np.float32) + constant, per_column * np.arange(width, dtype=np.float32)
        )
        plane_depth_m = 1 / np.maximum(inverse_depth, np.float32(1e-3))
        is_unoccluded = (depth_m[window] == 0) | (depth_m[window] > (1 - OCCLUSION_TOLERANCE) * plane_depth_m)
        return window, (in_region > 0) & (inverse_depth > 0) & is_unoccluded, plane_depth_m

    def _compute_pixel_from_cell(self, camera: Camera) -> Float64Array:
        """Return the homography from the grid to pixel coordinates times z-depth."""
        steps_m = self.plane.tangents * self.cell_size_m
        origin_m = self.plane.origin_m - camera.position
        camera_from_world = camera.world_from_camera[:3, :3].T
        return np.asarray(camera.pinhole.to_matrix() @ camera_from_world @ np.c_[steps_m.T, origin_m])

    def _find_image_window(self, camera: Camera) -> _Window | None:
        """Return the rows and columns that the grid covers; None if it is not in view."""
        if self.plane.normal @ (camera.position - self.plane.origin_m) <= _NEAR_PLANE_M:
            return None
        right, bottom = np.subtract(get_image_size(self.cell_mask), 0.5)
        corners = np.array([[-0.5, -0.5, 1], [right, -0.5, 1], [right, bottom, 1], [-0.5, bottom, 1]])
        polygon = corners @ self._compute_pixel_from_cell(camera).T
        width, height = camera.pinhole.size
        for frustum_normal in ([1, 0, 0.5], [0, 1, 0.5], [-1, 0, width - 0.5], [0, -1, height - 0.5]):
            polygon = _clip_polygon(polygon, polygon @ frustum_normal)
        if not len(polygon):
            return None
        pixels = (polygon[:, :2] / polygon[:, 2:]).round().clip(0, [width - 1, height - 1]).astype(int)
        (left, top), (right, bottom) = pixels.min(0), pixels.max(0)
        return slice(top, bottom + 1), slice(left, right + 1)


def _clip_polygon(polygon: Float64Array, distances: Float64Array) -> Float64Array:
    """Return the part of the convex `polygon`, (N, 3), with positive signed `distances` (Sutherland-Hodgman)."""
    vertices = []
    for index, vertex in enumerate(polygon):
        if (distances[index - 1] > 0) != (distances[index] > 0):
            fraction = distances[index] / (distances[index] - distances[index - 1])
            vertices.append(vertex + fraction * (polygon[index - 1] - vertex))
        if distances[index] > 0:
            vertices.append(vertex)
    return np.reshape(vertices, (-1, 3))


def fill_convex_hull(mask: BoolArray) -> BoolArray:
    hull = cv2.convexHull(np.argwhere(mask)[:, ::-1].astype(np.int32))
    return np.asarray(cv2.fillConvexPoly(np.zeros(mask.shape, np.uint8), hull, (1,)) > 0)


def add_planar_patches(mesh: Mesh, regions: Sequence[SpecularRegion]) -> Mesh:
    """Return `mesh` with the geometry that was fused at each of `regions` replaced by a planar patch."""
    for region in regions:
        local_m = region.plane.to_local_coordinates(mesh.vertices_m)
        heights_m = local_m[:, 2]
        is_close = (heights_m < region.cell_size_m) & (heights_m > -PATCH_DEPTH_CELLS * region.cell_size_m)
        mesh = mesh.remove_vertices(is_close & region.contains_points(local_m))
        mesh = mesh.concatenate_mesh(_triangulate_region(region))
    return mesh


def _triangulate_region(region: SpecularRegion) -> Mesh:
    """Return a regular mesh of `region`, with 2x2 vertices in each cell."""
    vertices_m = region.sample_points(subdivisions=2)
    has_vertex = region.cell_mask.repeat(2, 0).repeat(2, 1)
    vertex_indices = has_vertex.cumsum().reshape(has_vertex.shape) - 1
    quad_corners = np.s_[:-1, :-1], np.s_[:-1, 1:], np.s_[1:, 1:], np.s_[1:, :-1]
    is_complete = np.logical_and.reduce([has_vertex[corner] for corner in quad_corners])
    quads = np.stack([vertex_indices[corner][is_complete] for corner in quad_corners], axis=1)
    return Mesh(
        vertices_m=vertices_m,
        normals=np.tile(region.plane.normal, (len(vertices_m), 1)).astype(np.float32),
        colours=np.full(vertices_m.shape, 128 if region.is_mirror else 20, np.uint8),
        triangles=np.r_[quads[:, [0, 1, 2]], quads[:, [0, 2, 3]]].astype(np.uint32, order="C"),
        flat=np.ones(len(vertices_m), np.bool_),
    )
