"""Scoring the trained networks and two untrained methods against true depth, on the same pixels."""

from collections.abc import Iterable, Mapping

import cv2
import numpy as np
import torch

from benchmarks.accuracy.tables import format_markdown
from benchmarks.training.truth_frames import TruthFrame
from examples.train_depth import GuidedUpsampler
from splatlabel.common.array_types import Float32Array
from splatlabel.common.geometry.camera import Pinhole
from splatlabel.common.image.laser_normals import compute_edge_mask
from splatlabel.common.image.ops import get_image_size, to_channels_first
from splatlabel.common.image.resize import resize_colour, resize_depth
from splatlabel.common.metrics.accumulator import DepthCandidate, MetricAccumulator
from splatlabel.common.metrics.reference import DepthReference
from splatlabel.common.pipeline.artifacts import ScoreTable
from splatlabel.common.scan.guided_upsampling import upsample_depth

_BILINEAR = "Bilinear LiDAR"
_GUIDED = "`depth.model=guided`, untrained"
_SCALE = 4
"""The side of a LiDAR pixel, in pixels of the network's input."""
_METRIC_TITLES = {"l1_mm": "L1", "edge_l1_mm": "L1 at edges", "surface_l1_mm": "L1 on surfaces", "rmse_mm": "RMSE"}


def score_networks(networks: Mapping[str, GuidedUpsampler], frames: Iterable[TruthFrame]) -> ScoreTable:
    accumulator = MetricAccumulator()
    for frame_index, frame in enumerate(frames):
        size = get_image_size(frame.true_depth_m)
        bilinear_m = cv2.resize(frame.lidar.depth_m, size, interpolation=cv2.INTER_LINEAR)
        guided_m = resize_depth(upsample_depth(frame.rgb, frame.lidar), size)
        depths_m = {_BILINEAR: bilinear_m, _GUIDED: np.where(guided_m > 0, guided_m, bilinear_m)}
        depths_m |= {name: resize_depth(_predict_depth_m(network, frame), size) for name, network in networks.items()}
        # Only the normal metrics, which are not computed, would use the focal length.
        reference = DepthReference(
            frame.true_depth_m, Pinhole(1, 1, 0, 0, *size), compute_edge_mask(frame.true_depth_m)
        )
        accumulator.add_frame(frame_index, reference, {name: DepthCandidate(depth) for name, depth in depths_m.items()})
    table = accumulator.compute_score_table()
    assert table, "no pixel has true depth"
    return table


def _predict_depth_m(network: GuidedUpsampler, frame: TruthFrame) -> Float32Array:
    width, height = get_image_size(frame.lidar.depth_m)
    rgb = to_channels_first(resize_colour(frame.rgb, (_SCALE * width, _SCALE * height)))
    return network(torch.from_numpy(rgb)[None], torch.from_numpy(frame.lidar.depth_m)[None, None])[0, 0].numpy()


def format_tables(tables: Mapping[str, ScoreTable]) -> str:
    """Return a table for each metric, in mm, with the mean over the scenes of the ratio to bilinear LiDAR."""
    sections = []
    for metric, title in _METRIC_TITLES.items():
        rows = []
        for method in next(iter(tables.values())).candidates:
            errors_mm = [table.candidates[method][metric] for table in tables.values()]
            ratios = np.divide(errors_mm, [table.candidates[_BILINEAR][metric] for table in tables.values()])
            cells = (f"{error_mm:.1f} ({ratio:.2f})" for error_mm, ratio in zip(errors_mm, ratios, strict=True))
            rows.append([method, *cells, f"{ratios.mean():.2f}"])
        sections.append(format_markdown([title, *tables, "Mean ratio"], rows))
    return "\n\n".join(sections)
