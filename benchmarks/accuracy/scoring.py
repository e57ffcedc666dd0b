"""Scores every method on the same pixels of one scan."""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import numpy as np

from benchmarks.accuracy.ground_truth import GroundTruthView, iter_ground_truth_views
from benchmarks.accuracy.tsdf import fuse_lidar_tsdf
from benchmarks.gauss_surf_baseline import BaselineSplat
from splatlabel.common.array_types import Float32Array
from splatlabel.common.geometry.camera import Camera
from splatlabel.common.geometry.raycast import Raycaster
from splatlabel.common.image.ops import sample_nearest
from splatlabel.common.metrics.accumulator import DepthCandidate, MetricAccumulator
from splatlabel.common.pipeline.artifacts import ScoreTable
from splatlabel.common.pipeline.job import Job
from splatlabel.common.scan.frames import CAMERAS, Frame, Stream
from splatlabel.stages.evaluate.candidates import CandidateRenderer

type ScanScores = dict[Stream, ScoreTable]

_REFLECTION_THRESHOLD_M = 0.15  # depth this far behind a mirror counts as reflected
_CONSISTENCY_PIXELS = np.s_[::4, ::4]


class ComparedMethods:
    """splatlabel and its inputs; with `baseline`, also the gauss-surf baseline and a plain TSDF."""

    def __init__(self, job: Job[Any], baseline: BaselineSplat | None = None) -> None:
        self.job = job
        self._renderer = CandidateRenderer(job)
        self._baseline = baseline
        self._tsdf_raycaster = Raycaster(fuse_lidar_tsdf(self._renderer.views)) if baseline else None

    def render_candidates(self, view: GroundTruthView) -> dict[str, DepthCandidate]:
        frame = view.frame
        if view.lidar:
            candidates = self._renderer.build_wide_candidates(
                frame, view.lidar, self._renderer.views.read_rgb(frame) if frame.chosen else None
            )
            del candidates["mesh"]
        else:
            refined = self._renderer.get_refined_frame(frame)
            labels = self._renderer.labeller.label_frame(refined, self._renderer.render_labels(frame)).labels
            candidates = {"splat": DepthCandidate(labels.depth_m, labels.normals, labels.confidence)}
        if self._baseline and self._tsdf_raycaster:
            candidates["tsdf"] = DepthCandidate(self._tsdf_raycaster.render_depth(frame.camera))
            candidates["baseline"] = DepthCandidate(*self._baseline.render(frame.camera))
        return candidates

    def get_camera(self, method: str, frame: Frame) -> Camera:
        """Return the camera from which `method` renders `frame`; only splatlabel refines the poses."""
        return self._renderer.get_refined_camera(frame) if method == "splat" else frame.camera


def score_methods(methods: ComparedMethods) -> ScanScores:
    """Return a score table for each camera that has ground truth."""
    return {
        stream: table
        for stream in CAMERAS
        if (table := _score_views(methods, iter_ground_truth_views(methods.job, stream)))
    }


def _score_views(methods: ComparedMethods, views: Iterable[GroundTruthView]) -> ScoreTable | None:
    """Return the metrics of `evaluate`, plus `views_mm` (multi-view consistency) and `reflected` (of mirror pixels)."""
    accumulator = MetricAccumulator()
    extra_samples: defaultdict[tuple[str, str], list[Float32Array]] = defaultdict(list)
    previous_renders: dict[str, tuple[Camera, Float32Array]] = {}
    for view in views:
        candidates = methods.render_candidates(view)
        accumulator.add_frame(view.frame.time_ns, view.reference, candidates)
        for method, candidate in candidates.items():
            render = methods.get_camera(method, view.frame), candidate.depth_m
            if method in previous_renders:
                extra_samples[method, "views_mm"].append(_compute_inconsistency_mm(*previous_renders[method], *render))
            previous_renders[method] = render
            if view.mirror_depth_m is not None:
                is_reflected = candidate.depth_m > view.mirror_depth_m + _REFLECTION_THRESHOLD_M
                extra_samples[method, "reflected"].append(is_reflected[view.mirror_depth_m > 0])
    if table := accumulator.compute_score_table():
        for (method, metric), samples_by_view in extra_samples.items():
            if (samples := np.concatenate(samples_by_view)).size:
                # The median is robust to the pixels that are occluded in one of the two views.
                table.candidates[method][metric] = float(np.median(samples) if metric == "views_mm" else samples.mean())
    return table


def _compute_inconsistency_mm(
    source_camera: Camera, source_depth_m: Float32Array, target_camera: Camera, target_depth_m: Float32Array
) -> Float32Array:
    """Return the absolute differences between the source depth, reprojected into the target view, and the target's."""
    valid_mask = source_depth_m[_CONSISTENCY_PIXELS] > 0
    points_world = source_camera.unproject_depth(source_depth_m)[_CONSISTENCY_PIXELS][valid_mask]
    columns, rows, z_m = target_camera.project_points(points_world)
    sampled_depth_m = sample_nearest(target_depth_m, columns, rows)
    return np.asarray(1000 * abs(sampled_depth_m - z_m)[sampled_depth_m > 0])
