"""Lens distortion models of the ultrawide camera, and image rectification."""

from dataclasses import dataclass, replace

import cv2
import numpy as np

from splatlabel.common.array_types import Float32Array, Float64Array, UInt8Array
from splatlabel.common.geometry.camera import Pinhole

_APPLE_COEFFICIENT_COUNT = 8
_OPENCV_COEFFICIENT_COUNT = 14
_ZOOM_BISECTION_STEPS = 40


@dataclass(frozen=True)
class LensDistortion:
    coefficients: tuple[float, ...]
    """8 values are Apple's radial polynomial, whichever model the file names; 14 are OpenCV's rational model."""
    centre_xy: tuple[float, float]
    """The distortion centre, in pixels of the reference image."""
    reference_wh: tuple[int, int]
    """Width and height of the reference image."""

    def compute_centre(self, pinhole: Pinhole) -> Float64Array:
        """Return the distortion centre in pixels of `pinhole`."""
        return np.asarray(np.multiply(self.centre_xy, pinhole.width / self.reference_wh[0]))

    def compute_max_radius(self, pinhole: Pinhole) -> float:
        """Return the distance in pixels from the centre to the farthest corner: radius 1 in Apple's polynomial."""
        corner_offset_xy = np.maximum(self.centre_xy, np.subtract(self.reference_wh, self.centre_xy))
        return float(np.hypot(*corner_offset_xy)) * pinhole.width / self.reference_wh[0]

    def compute_undistortion_ratio(self, radius: Float64Array) -> Float64Array:
        """Return undistorted / distorted radius by Apple's polynomial, at each normalised distorted `radius`."""
        return np.asarray(1 + 0.01 * np.polynomial.polynomial.polyval(radius**2, (0, *self.coefficients)))

    def distort_points(self, undistorted_xy: Float64Array, pinhole: Pinhole) -> Float64Array:
        """Return the (N, 2) pixel coordinates in the recorded image of (N, 2) pixels of the ideal `pinhole`."""
        if len(self.coefficients) == _OPENCV_COEFFICIENT_COUNT:
            return self._apply_opencv_model(undistorted_xy, pinhole)
        return self._apply_apple_model(undistorted_xy, pinhole)

    def _apply_opencv_model(self, undistorted_xy: Float64Array, pinhole: Pinhole) -> Float64Array:
        normalised_xy = (undistorted_xy - (pinhole.cx, pinhole.cy)) / (pinhole.fx, pinhole.fy)
        rays = np.c_[normalised_xy, np.ones(len(undistorted_xy))]
        pixels, _ = cv2.projectPoints(rays, np.zeros(3), np.zeros(3), pinhole.to_matrix(), np.array(self.coefficients))
        return np.asarray(pixels.reshape(-1, 2), np.float64)

    def _apply_apple_model(self, undistorted_xy: Float64Array, pinhole: Pinhole) -> Float64Array:
        """Invert Apple's polynomial with a lookup table."""
        table_distorted_radii = np.linspace(0, 1.25, 4096)
        table_ratios = self.compute_undistortion_ratio(table_distorted_radii)
        table_undistorted_radii = table_distorted_radii * table_ratios
        if not (np.diff(table_undistorted_radii) > 0).all():
            raise ValueError("the lens polynomial is not monotonic")
        centre_xy = self.compute_centre(pinhole)
        offsets_xy = undistorted_xy - centre_xy
        radii = np.linalg.norm(offsets_xy, axis=1) / self.compute_max_radius(pinhole)
        return np.asarray(centre_xy + offsets_xy / np.interp(radii, table_undistorted_radii, table_ratios)[:, None])


@dataclass(frozen=True, eq=False)
class Rectifier:
    """Undistorts an image at the same resolution, with the smallest zoom that leaves no empty border."""

    zoom: float
    centre_xy: Float64Array
    """The distortion centre, in pixels."""
    source_xy: Float32Array
    """(H, W, 2) coordinates in the recorded image of each rectified pixel."""

    @staticmethod
    def from_distortion(lens: LensDistortion, pinhole: Pinhole) -> "Rectifier":
        if len(lens.coefficients) not in (_APPLE_COEFFICIENT_COUNT, _OPENCV_COEFFICIENT_COUNT):
            raise ValueError(f"the lens has {len(lens.coefficients)} coefficients instead of 8 or 14")
        centre_xy = lens.compute_centre(pinhole)
        grid_xy = np.stack(np.meshgrid(np.arange(pinhole.width), np.arange(pinhole.height)), -1).astype(np.float64)
        zoom = _find_min_zoom(lens, pinhole, grid_xy)
        source_xy = lens.distort_points(centre_xy + (grid_xy.reshape(-1, 2) - centre_xy) / zoom, pinhole)
        return Rectifier(zoom, centre_xy, source_xy.reshape(grid_xy.shape).astype(np.float32))

    def rectify_image(self, image: UInt8Array) -> UInt8Array:
        columns, rows = self.source_xy[..., 0], self.source_xy[..., 1]
        return np.asarray(cv2.remap(image, columns, rows, cv2.INTER_LINEAR, borderMode=cv2.BORDER_REPLICATE), np.uint8)

    def rectify_pinhole(self, pinhole: Pinhole) -> Pinhole:
        """Return the rectified intrinsics. The zoom is about the distortion centre, so the principal point moves."""
        cx, cy = self.centre_xy + self.zoom * (np.array([pinhole.cx, pinhole.cy]) - self.centre_xy)
        return replace(pinhole, fx=pinhole.fx * self.zoom, fy=pinhole.fy * self.zoom, cx=float(cx), cy=float(cy))


def _find_min_zoom(lens: LensDistortion, pinhole: Pinhole, grid_xy: Float64Array) -> float:
    """Return, by bisection, the smallest zoom in [1, 2] that maps the border of `grid_xy` inside the recorded image."""
    centre_xy = lens.compute_centre(pinhole)
    border_xy = np.concatenate([grid_xy[0], grid_xy[-1], grid_xy[:, 0], grid_xy[:, -1]])
    low, high = 1.0, 2.0
    for _ in range(_ZOOM_BISECTION_STEPS):
        zoom = (low + high) / 2
        source_xy = lens.distort_points(centre_xy + (border_xy - centre_xy) / zoom, pinhole)
        is_inside = ((source_xy >= 0) & (source_xy <= grid_xy[-1, -1])).all()
        low, high = (low, zoom) if is_inside else (zoom, high)
    return high
