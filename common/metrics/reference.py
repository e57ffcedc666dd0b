"""The reference depth and normals against which a view is scored."""

from dataclasses import dataclass
from typing import Self

from splatlabel.common.array_types import BoolArray, Float32Array
from splatlabel.common.geometry.camera import Pinhole
from splatlabel.common.image.laser_normals import compute_edge_mask, compute_laser_normals


@dataclass(frozen=True, eq=False)
class DepthReference:
    """A LiDAR reference has no `edge_mask` or `normals`, because its resolution is too low."""

    depth_m: Float32Array
    """(H, W), 0 where unknown."""
    pinhole: Pinhole
    edge_mask: BoolArray | None = None
    """True near occlusion boundaries."""
    normals: Float32Array | None = None
    """(H, W, 3) in the camera frame, zero where unknown."""

    @classmethod
    def from_ground_truth(cls, depth_m: Float32Array, pinhole: Pinhole, normals: Float32Array) -> Self:
        return cls(depth_m, pinhole, compute_edge_mask(depth_m), normals)

    @classmethod
    def from_laser(cls, depth_m: Float32Array, pinhole: Pinhole) -> Self:
        edge_mask = compute_edge_mask(depth_m)
        return cls(depth_m, pinhole, edge_mask, compute_laser_normals(depth_m, pinhole, edge_mask))
