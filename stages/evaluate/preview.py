"""The report's preview: a grid of thumbnails, with a column per image to compare, and two rows per view.

The second row enlarges a crop around a depth edge, so that single label pixels are visible.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import cv2
import numpy as np

from splatlabel.common.array_types import BoolArray, Float32Array, Float64Array, UInt8Array
from splatlabel.common.concurrency import sample_midpoints
from splatlabel.common.geometry.camera import scale_size_to_long_side
from splatlabel.common.image import codecs
from splatlabel.common.image.colormap import LABEL_ERROR_SCALE, DepthRange, colourise_normals
from splatlabel.common.image.ops import get_image_size
from splatlabel.common.image.resize import resize_colour, resize_nearest
from splatlabel.common.metrics.accumulator import DepthCandidate
from splatlabel.common.metrics.samples import find_boundaries
from splatlabel.common.pipeline.artifacts import PreviewLegend
from splatlabel.common.scan.frames import Frame
from splatlabel.common.scan.image_table import ImageTableReader
from splatlabel.common.scan.pixel_classes import compute_motion_mask
from splatlabel.stages.evaluate.candidates import CandidateRenderer, LaserFrame

_ROW_COUNT = 3
_THUMBNAIL_SIZE = 256
_CROP_SIZE = 128
_CROP_OUTLINE_RGB = (255, 255, 0)
_MOTION_TINT = np.array([128, 0, 128], np.uint8)


@dataclass(frozen=True, kw_only=True, eq=False)
class PreviewRow:
    """One view's images, each at any resolution."""

    frame: Frame
    rgb: UInt8Array
    motion_mask: BoolArray | None
    depths_m: Mapping[str, Float32Array]
    """By column name. It includes `raw_lidar` and `splat`."""
    normals: Float32Array
    trusted_mask: BoolArray
    """The pixels of `splat` that the default mask keeps."""
    reference_depth_m: Float32Array


def build_laser_rows(
    renderer: CandidateRenderer, laser_frames: Sequence[LaserFrame], laser_table: ImageTableReader
) -> list[PreviewRow]:
    """Return rows that compare a few of `laser_frames`, whose images are in `laser_table`, with the laser."""
    rows = []
    for laser in sample_midpoints(laser_frames, _ROW_COUNT):
        laser_depth_m = laser.read_depth_m()
        rgb = codecs.decode_rgb(laser_table.read(laser.frame.time_ns, "rgb"))
        candidates = renderer.build_wide_candidates(laser.frame, laser.read_lidar(), rgb)
        classes = renderer.labeller.classes.read(laser.frame, get_image_size(rgb))
        depths_m = {name: candidates[name].depth_m for name in ("raw_lidar", "per_frame", "splat")}
        normals = candidates["splat"].normals
        assert normals is not None
        rows.append(
            PreviewRow(
                frame=laser.frame,
                rgb=rgb,
                motion_mask=None if classes is None else compute_motion_mask(classes),
                depths_m=depths_m | {"laser": laser_depth_m},
                normals=normals,
                trusted_mask=candidates["splat"].trusted_mask,
                reference_depth_m=laser_depth_m,
            )
        )
    return rows


def build_lidar_rows(renderer: CandidateRenderer, label_table: ImageTableReader) -> list[PreviewRow]:
    """Return rows that compare a few of the wide labels in `label_table` with the high-confidence LiDAR."""
    rows = []
    for frame in sample_midpoints(renderer.views.get_chosen_frames("wide"), _ROW_COUNT):
        lidar = renderer.views.read_lidar(frame)
        labels = read_labels(label_table, frame)
        rows.append(
            PreviewRow(
                frame=frame,
                rgb=renderer.views.read_rgb(frame),
                motion_mask=codecs.decode_grey(label_table.read(frame.time_ns, "motion")) > 0,
                depths_m={
                    "raw_lidar": lidar.depth_m,
                    "per_frame": renderer.read_per_frame_depth_m(frame),
                    "splat": labels.depth_m,
                },
                normals=codecs.decode_normals(label_table.read(frame.time_ns, "normals")),
                trusted_mask=labels.trusted_mask,
                reference_depth_m=lidar.high_confidence_depth_m,
            )
        )
    return rows


def read_labels(label_table: ImageTableReader, frame: Frame) -> DepthCandidate:
    """Return the stored depth and confidence of `frame`."""
    return DepthCandidate(
        codecs.decode_depth(label_table.read(frame.time_ns, "depth")),
        confidence=codecs.decode_grey(label_table.read(frame.time_ns, "confidence")),
    )


def render_preview(rows: Sequence[PreviewRow], world_up: Float64Array) -> tuple[bytes, PreviewLegend]:
    """Return the upright grid as a JPEG, and its legend."""
    depth_range = DepthRange.from_depths(row.depths_m["raw_lidar"] for row in rows)
    rot90_count = rows[0].frame.camera.compute_upright_rot90_count(world_up)
    strips = [
        np.hstack([np.rot90(tile, rot90_count) for tile in tiles])
        for row in rows
        for tiles in _render_tiles(row, depth_range)
    ]
    legend = PreviewLegend(
        columns=["photo", *rows[0].depths_m, "trusted", "normals", "error", "motion"],
        times_s=[row.frame.time_ns * 1e-9 for row in rows],
        depth_range_m=depth_range,
        error_max_mm=round(1000 * LABEL_ERROR_SCALE.maximum),
        error_against="laser" if "laser" in rows[0].depths_m else "lidar",
        crop_size_px=_find_edge_crop(rows[0].depths_m["splat"]).long_side,
    )
    return codecs.encode_jpeg(np.vstack(strips)), legend


class _CropBox(NamedTuple):
    left: int
    top: int
    width: int
    height: int

    @property
    def long_side(self) -> int:
        return max(self.width, self.height)


def _render_tiles(row: PreviewRow, depth_range: DepthRange) -> tuple[list[UInt8Array], list[UInt8Array]]:
    """Return the thumbnails of `row` and their enlarged crops."""
    images = _render_images(row, depth_range)
    size = scale_size_to_long_side(*get_image_size(row.rgb), _THUMBNAIL_SIZE)
    box = _find_edge_crop(row.depths_m["splat"])
    left, top, width, height = box
    crops = [resize_nearest(image[top : top + height, left : left + width], size) for image in images]
    thumbnails = [resize_colour(image, size) for image in images]
    scale = size[0] / images[0].shape[1]
    cv2.rectangle(thumbnails[0], [round(scale * value) for value in box], _CROP_OUTLINE_RGB)
    return thumbnails, crops


def _render_images(row: PreviewRow, depth_range: DepthRange) -> list[UInt8Array]:
    """Return the image of each column, at the labels' size."""
    label_depth_m = row.depths_m["splat"]
    size = get_image_size(label_depth_m)
    rgb = resize_colour(row.rgb, size)
    depths_m = [*row.depths_m.values(), label_depth_m * row.trusted_mask]
    return [
        rgb,
        *(depth_range.colourise_depth(resize_nearest(depth_m, size)) for depth_m in depths_m),
        colourise_normals(resize_nearest(row.normals, size)),
        LABEL_ERROR_SCALE.colourise_depth_difference(label_depth_m, resize_nearest(row.reference_depth_m, size)),
        _draw_motion(rgb, row.motion_mask),
    ]


def _find_edge_crop(depth_m: Float32Array) -> _CropBox:
    """Return the box around the highest density of occlusion boundaries, or the central one if there is none."""
    size = get_image_size(depth_m)
    width, height = scale_size_to_long_side(*size, min(_CROP_SIZE, max(size)))
    density = cv2.GaussianBlur(find_boundaries(depth_m).astype(np.float32), (0, 0), _CROP_SIZE / 8)
    _, max_density, _, densest_pixel = cv2.minMaxLoc(density)
    centre = np.array(densest_pixel) if max_density else np.array(size) // 2
    left, top = (centre - (width // 2, height // 2)).clip(0, np.subtract(size, (width, height))).tolist()
    return _CropBox(left, top, width, height)


def _draw_motion(rgb: UInt8Array, motion_mask: BoolArray | None) -> UInt8Array:
    """Return `rgb` darkened, with the moving pixels tinted."""
    thumbnail = rgb // 2
    if motion_mask is not None:
        thumbnail[resize_nearest(motion_mask, get_image_size(rgb))] += _MOTION_TINT
    return thumbnail
