"""Metrics of a depth image against a capture's true depth, as docs/simulator.md defines them."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from splatlabel.common.array_types import BoolArray, Float32Array, UInt8Array
from splatlabel.common.image.ops import compute_local_depth_range, dilate_mask
from splatlabel.common.metrics.means import MetricMeans
from splatlabel.common.metrics.samples import compute_boundary_samples, find_wrong_pixels
from splatlabel.simulate.rig import MIRROR_CLASS, MOVING_CLASS

_EDGE_STEP_MM, _EDGE_RADIUS_PX = 50, 3


@dataclass(frozen=True, eq=False)
class TruthFrame:
    """A frame's images, all of shape (H, W). Depth is 0 where it is unknown."""

    depth_mm: Float32Array
    classes: UInt8Array
    lidar_mm: Float32Array

    @cached_property
    def scored_mask(self) -> BoolArray:
        return (self.depth_mm > 0) & (self.classes != MIRROR_CLASS)

    @cached_property
    def edge_mask(self) -> BoolArray:
        min_depth_mm, max_depth_mm = compute_local_depth_range(self.depth_mm, 1)
        return dilate_mask(max_depth_mm - min_depth_mm > _EDGE_STEP_MM, _EDGE_RADIUS_PX)


class MethodScores:
    """One method's metrics, pooled over the pixels of all frames."""

    def __init__(self) -> None:
        self._means = MetricMeans()

    def add_frame(self, truth: TruthFrame, depth_mm: Float32Array, confident_mask: BoolArray) -> float:
        """Add a frame, and return its `l1`: NaN if it has no scored pixel."""
        scored_mask, moving_mask = truth.scored_mask, truth.classes == MOVING_CLASS
        labelled_mask = depth_mm > 0
        trusted_mask = confident_mask & labelled_mask
        error_mm = np.abs(np.where(labelled_mask, depth_mm, truth.lidar_mm) - truth.depth_mm)
        wrong_mask = trusted_mask & find_wrong_pixels(error_mm, truth.depth_mm)
        self._means.add_samples(
            {
                "l1": error_mm[scored_mask],
                "surface_l1": error_mm[scored_mask & ~truth.edge_mask],
                "edge_l1": error_mm[scored_mask & truth.edge_mask],
                "coverage": labelled_mask[scored_mask],
                "trusted": trusted_mask[scored_mask],
                "trusted_l1": error_mm[scored_mask & trusted_mask],
                "wrong": wrong_mask[scored_mask & trusted_mask],
                **compute_boundary_samples(truth.depth_mm, depth_mm * trusted_mask, scored_mask),
                "moving_l1": error_mm[moving_mask],
                "moving_trusted": trusted_mask[moving_mask],
                "moving_wrong": wrong_mask[moving_mask],
                "mirror_wrong": wrong_mask[truth.classes == MIRROR_CLASS],
            }
        )
        return float(error_mm[scored_mask].mean()) if scored_mask.any() else np.nan

    def compute_means(self) -> dict[str, float | None]:
        """Return each metric in millimetres or percent, or None if no pixel contributes to it."""
        means = self._means.compute_means()
        scaled_means = {metric: mean if metric.endswith("l1") else 100 * mean for metric, mean in means.items()}
        return {metric: scaled_means.get(metric) for metric in self._means.list_metrics()}
