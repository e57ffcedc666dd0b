"""Image grids that compare methods and labels."""

from collections.abc import Sequence
from itertools import islice
from pathlib import Path
from typing import Any

import cv2
import numpy as np

from benchmarks.accuracy.ground_truth import iter_ground_truth_views
from benchmarks.accuracy.scoring import ComparedMethods
from benchmarks.accuracy.tables import METHOD_TITLES
from splatlabel.common.array_types import Float32Array, UInt8Array
from splatlabel.common.image import codecs
from splatlabel.common.image.ops import compute_normals_from_depth
from splatlabel.common.image.resize import resize_colour
from splatlabel.common.pipeline.job import Job
from splatlabel.stages.evaluate.candidates import CandidateRenderer

_TILE_WIDTH = 400
_MAX_ERROR_M = 0.05


def save_error_figure(path: Path, methods: ComparedMethods) -> None:
    """Save each method's depth error and normals in two of the scored views."""
    views = list(islice(iter_ground_truth_views(methods.job, "wide"), 14))
    rows = []
    for view in views[3::10] or views[:1]:
        candidates = methods.render_candidates(view)
        reference = view.reference
        error_tiles = []
        normal_tiles = []
        for method, title in METHOD_TITLES.items():
            if method not in candidates or method == "per_frame":
                continue
            depth_m, normals = candidates[method].depth_m, candidates[method].normals
            if normals is None:
                normals = compute_normals_from_depth(depth_m, reference.pinhole.compute_rays())
            scaled_errors = abs(depth_m - reference.depth_m) / _MAX_ERROR_M
            error_tiles.append((title.strip("*"), _apply_colour_map(scaled_errors, (reference.depth_m > 0) * depth_m)))
            normal_tiles.append(("", _colourise_normals(normals)))
        rows += [error_tiles, normal_tiles]
    _save_grid(path, rows)


def save_label_figure(path: Path, job: Job[Any]) -> None:
    """Save the labels of two held-out views of a capture that has no ground truth."""
    renderer = CandidateRenderer(job)
    held_out_frames = [frame for frame in renderer.views.get_chosen_frames("wide") if frame.held_out]
    rows = []
    for frame in held_out_frames[:: (len(held_out_frames) + 1) // 2]:
        labels = renderer.render_labels(frame)
        lidar_depth_m = renderer.views.read_lidar(frame).depth_m
        max_depth_m = np.percentile(lidar_depth_m, 95)
        images = {
            "Photograph": renderer.views.read_rgb(frame),
            "LiDAR": _apply_colour_map(lidar_depth_m / max_depth_m, lidar_depth_m),
            "Depth": _apply_colour_map(labels.depth_m / max_depth_m, labels.depth_m),
            "Normals": _colourise_normals(labels.normals),
            "Confidence": np.dstack([labels.confidence] * 3),
        }
        rows.append(list(images.items()))
    _save_grid(path, rows)


def _apply_colour_map(values: Float32Array, depth_m: Float32Array) -> UInt8Array:
    """Map `values` from 0 to 1 to Turbo RGB, with black where `depth_m` is 0."""
    bgr = cv2.applyColorMap((255 * values.clip(0, 1)).astype(np.uint8), cv2.COLORMAP_TURBO)
    return bgr[..., ::-1] * (depth_m > 0)[..., None]


def _colourise_normals(normals: Float32Array) -> UInt8Array:
    return (127.5 * normals + 128).clip(0, 255).astype(np.uint8)


def _draw_tile(title: str, image: UInt8Array) -> UInt8Array:
    tile = resize_colour(np.ascontiguousarray(image), (_TILE_WIDTH, _TILE_WIDTH * image.shape[0] // image.shape[1]))
    cv2.rectangle(tile, (0, 0), (11 * len(title) + 8, 24) if title else (0, 0), (0, 0, 0), cv2.FILLED)
    return cv2.putText(tile, title, (5, 18), cv2.FONT_HERSHEY_SIMPLEX, 0.6, (255, 255, 255), 1, cv2.LINE_AA)


def _save_grid(path: Path, rows: Sequence[Sequence[tuple[str, UInt8Array]]]) -> None:
    grid = np.vstack([np.hstack([_draw_tile(title, image) for title, image in row]) for row in rows])
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(codecs.encode_jpeg(grid))
