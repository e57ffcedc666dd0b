"""The page of `splatlabel compare`."""

import math

import numpy as np

from splatlabel.common.concurrency import sample_midpoints
from splatlabel.common.image.colormap import DepthRange, ErrorScale
from splatlabel.common.image.ops import replace_zeros_with_nan
from splatlabel.common.image.resize import resize_depth, resize_nearest
from splatlabel.common.metrics.samples import compute_angles_degrees
from splatlabel.dataset.frame import LabelledFrame
from splatlabel.dataset.scan import open_scan
from splatlabel.report.comparison import ScanPair, StoreComparison
from splatlabel.report.pages import render_template
from splatlabel.report.pictures import FramePictures, Picture

_MAX_PICTURED_SCANS = 4
_FRAMES_PER_SCAN = 2
_FIRST_ONLY_RGB = (255, 0, 255)
_SECOND_ONLY_RGB = (0, 255, 0)
_DEPTH_DIFFERENCE_SCALE = ErrorScale("depth difference", 50, "mm")
_NORMAL_DIFFERENCE_SCALE = ErrorScale("angle between the normals", 45, "degrees")


def render_comparison_page(comparison: StoreComparison) -> bytes:
    """Render every table, and pictures of the scans whose AbsRel differs most."""
    pairs = sorted((pair for pair in comparison.pairs if pair.is_labelled), key=_compute_error_change, reverse=True)
    segments = [pair.first.segment for pair in pairs[:_MAX_PICTURED_SCANS]]
    return render_template(
        "comparison.html",
        descriptions=comparison.describe_stores(),
        tables=comparison.build_tables(),
        frames_by_segment={segment: _draw_scan(comparison, segment) for segment in segments},
    )


def _compute_error_change(pair: ScanPair) -> float:
    change = abs(pair.first.relative_error - pair.second.relative_error)
    return change if math.isfinite(change) else 0


def _draw_scan(comparison: StoreComparison, segment: str) -> list[tuple[str, list[Picture]]]:
    """Return the name and pictures of evenly spaced wide frames that both stores have labelled."""
    first_scan, second_scan = (open_scan(store.uri, segment) for store in comparison.stores)
    second_frames = {frame.time_ns: frame for frame in second_scan.frames()}
    frames = [frame for frame in first_scan.frames() if frame.time_ns in second_frames]
    pictured_frames = []
    for frame in sample_midpoints(frames, _FRAMES_PER_SCAN):
        rot90_count = frame.camera.compute_upright_rot90_count(np.array(first_scan.world_up))
        labels = first_scan.read(frame), second_scan.read(second_frames[frame.time_ns])
        pictured_frames.append((frame.name, _draw_frame(*labels, rot90_count)))
    return pictured_frames


def _draw_frame(first: LabelledFrame, second: LabelledFrame, rot90_count: int) -> list[Picture]:
    assert first.rgb is not None
    size = first.camera.pinhole.size
    first_trusted = first.trusted()
    second_trusted = second.trusted()
    canvas = FramePictures(rot90_count, DepthRange.from_depths([first.depth_m, second.depth_m]))
    canvas.add_image("Photograph", first.rgb)
    canvas.add_depth("A: depth", first_trusted.depth_m)
    canvas.add_depth("B: depth", second_trusted.depth_m)
    difference_m = replace_zeros_with_nan(first.depth_m) - replace_zeros_with_nan(resize_depth(second.depth_m, size))
    canvas.add_error("Depth difference", np.float32(1000) * abs(difference_m), _DEPTH_DIFFERENCE_SCALE)
    mask_rgb = first.rgb // 3
    second_mask = resize_nearest(second_trusted.mask, size)
    mask_rgb[first_trusted.mask & ~second_mask] = _FIRST_ONLY_RGB
    mask_rgb[second_mask & ~first_trusted.mask] = _SECOND_ONLY_RGB
    canvas.add_image("Trusted only in A (magenta) or B (green)", mask_rgb)
    canvas.add_normals("A: normals", first_trusted.normals)
    canvas.add_normals("B: normals", second_trusted.normals)
    angles_degrees = compute_angles_degrees(first.normals, resize_nearest(second.normals, size))
    canvas.add_error("Normal difference", angles_degrees, _NORMAL_DIFFERENCE_SCALE)
    return canvas.pictures
