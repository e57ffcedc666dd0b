"""Scores against the LiDAR and the images of held-out views, which neither `fuse` nor `fit` used."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from math import log10
from statistics import fmean

import cv2
import numpy as np

from splatlabel.common.array_types import BoolArray, Float32Array, UInt8Array
from splatlabel.common.image.ops import compute_local_depth_range, dilate_mask, get_image_size
from splatlabel.common.image.resize import resize_depth
from splatlabel.common.metrics.accumulator import DepthCandidate, MetricAccumulator
from splatlabel.common.metrics.reference import DepthReference
from splatlabel.common.pipeline.artifacts import ScoreTable
from splatlabel.common.scan.frames import Frame
from splatlabel.common.scan.pixel_classes import compute_motion_margin, compute_motion_mask, compute_specular_mask
from splatlabel.common.splat.label_renderer import RenderedLabels
from splatlabel.stages.evaluate.candidates import CandidateRenderer

_FREE_SPACE_DEPTH_RATIO = 1.15  # of the LiDAR's depth to the farthest label around its pixel


@dataclass(frozen=True, kw_only=True)
class HeldOutScores:
    lidar_metrics: MetricAccumulator
    colour_scores: ScoreTable | None
    """Each stream's mean PSNR over the labelled pixels, after exposure compensation."""
    free_space_violation_fraction: float
    """The fraction of high-confidence LiDAR pixels that lie well behind the label."""


def score_held_out(renderer: CandidateRenderer, frames: Iterable[Frame]) -> HeldOutScores:
    """Score `frames` without masking the labels against each view's own sensors, which would hide the worst errors."""
    views = renderer.labeller.views
    lidar_metrics = MetricAccumulator()
    psnrs_db: defaultdict[str, list[float]] = defaultdict(list)
    violation_count = 0
    lidar_pixel_count = 0
    for frame in frames:
        refined = renderer.get_refined_frame(frame)
        labels = renderer.render_labels(frame).mask_border(views.get_border(frame))
        static_labels = labels.mask_pixels(_find_excluded_pixels(renderer, frame, frame.camera.pinhole.size))
        if (static_labels.depth_m > 0).any():
            psnrs_db[frame.stream].append(_compute_psnr_db(static_labels, views.read_rgb(refined)))
        if frame.stream == "wide":
            reference, candidates = build_lidar_comparison(
                renderer, frame, views.warp_depth_to_photograph(refined, labels.depth_m)
            )
            lidar_metrics.add_frame(frame.time_ns, reference, candidates)
            violation_count += _count_free_space_violations(candidates["splat"].depth_m, reference.depth_m)
            lidar_pixel_count += int((reference.depth_m > 0).sum())
    colour_scores = ScoreTable(
        frames=sum(map(len, psnrs_db.values())),
        candidates={stream: {"psnr_db": fmean(values)} for stream, values in psnrs_db.items()},
    )
    return HeldOutScores(
        lidar_metrics=lidar_metrics,
        colour_scores=colour_scores if psnrs_db else None,
        free_space_violation_fraction=violation_count / max(lidar_pixel_count, 1),
    )


def build_lidar_comparison(
    renderer: CandidateRenderer, frame: Frame, splat_depth_m: Float32Array
) -> tuple[DepthReference, dict[str, DepthCandidate]]:
    """Return the calibrated, high-confidence LiDAR of the static scene, and the mesh and the splat at its size."""
    views = renderer.labeller.views
    refined = renderer.get_refined_frame(frame)
    lidar_depth_m = views.read_lidar(refined).high_confidence_depth_m
    size = get_image_size(lidar_depth_m)
    lidar_depth_m = views.warp_depth_to_photograph(
        refined, lidar_depth_m * ~_find_excluded_pixels(renderer, frame, size)
    )
    candidates = {
        "mesh": DepthCandidate(renderer.raycast_mesh_depth_m(frame, size)),
        "splat": DepthCandidate(resize_depth(splat_depth_m, size)),
    }
    return DepthReference(lidar_depth_m, frame.camera.pinhole.scale_to_size(*size)), candidates


def _find_excluded_pixels(renderer: CandidateRenderer, frame: Frame, size: tuple[int, int]) -> BoolArray:
    """Return the pixels of `frame`, at `size`, that show motion or a mirror rather than the static scene."""
    classes = renderer.labeller.classes.read(frame, size)
    if classes is None:
        return np.zeros(size[::-1], np.bool_)
    return dilate_mask(compute_motion_mask(classes) | compute_specular_mask(classes), compute_motion_margin(classes))


def _compute_psnr_db(labels: RenderedLabels, rgb: UInt8Array) -> float:
    is_labelled = labels.depth_m > 0
    squared_error = cv2.norm(labels.match_exposure(rgb), rgb, cv2.NORM_L2SQR, is_labelled.view(np.uint8))
    return 10 * log10(255**2 * 3 * is_labelled.sum() / max(squared_error, 1))


def _count_free_space_violations(label_depth_m: Float32Array, lidar_depth_m: Float32Array) -> int:
    _, max_depth_m = compute_local_depth_range(label_depth_m, 2)
    return int(((max_depth_m > 0) & (lidar_depth_m > _FREE_SPACE_DEPTH_RATIO * max_depth_m)).sum())
