"""Fit the weights of the confidence's error model to captures with true depth, which `make bench-motion` labelled."""

import argparse
import json
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple
from unittest.mock import patch

import numpy as np
from scipy.optimize import minimize
from scipy.special import expit

from benchmarks.accuracy.capture_metrics import TruthFrame
from benchmarks.accuracy.capture_scoring import read_truth
from benchmarks.accuracy.results import open_results
from splatlabel.common.array_types import BoolArray, Float32Array, Float64Array
from splatlabel.common.image.ops import compute_local_depth_range, get_image_size
from splatlabel.common.image.resize import resize_nearest
from splatlabel.common.labels import error_model
from splatlabel.common.labels.frame_labeller import FrameLabeller
from splatlabel.common.layers.index import DEFAULT_MIN_CONFIDENCE
from splatlabel.common.metrics.samples import find_wrong_pixels
from splatlabel.common.pipeline import artifacts
from splatlabel.common.splat.confidence import decode_confidence
from splatlabel.common.splat.gaussians import Splat
from splatlabel.common.splat.label_renderer import LabelRenderer
from splatlabel.common.storage import keys

_SAMPLE_STRIDE = 13
_MAX_ERROR = 0.1
_STEP_RATIO = 1.05
_THRESHOLD_SHARPNESS = 4
# The weights of the default mask's errors, against that of masking a correct pixel inside a surface. The first two set
# the balance between `boundary_recall` and `wrong`.
_MASKED_EDGE_WEIGHT = 40
_WRONG_EDGE_WEIGHT = 50
_WRONG_SURFACE_WEIGHT = 100


class Samples(NamedTuple):
    features: Float64Array
    """(N, K)."""
    errors: Float64Array
    """Relative to the depth. An edge may be displaced by one pixel."""
    is_wrong: BoolArray
    is_edge: BoolArray
    weights: Float64Array


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.accuracy.error_model", description=__doc__)
    parser.add_argument("store", type=Path)
    parser.add_argument("captures", nargs="+", type=Path, help="the captures to fit on, which count equally")
    arguments = parser.parse_args()
    samples = _concatenate(_sample_scan(capture, arguments.store) for capture in arguments.captures)
    print(error_model.ErrorFeatures(*fit_weights(samples).round(4).tolist()))


def fit_weights(samples: Samples) -> Float64Array:
    """Return the positive weights of the features.

    The loss is the Laplace likelihood of the errors inside surfaces, plus a logistic loss of the default mask.
    """
    features, errors, is_wrong, is_edge, sample_weights = samples
    likelihood_weights = sample_weights * ~is_edge
    mask_weights = sample_weights * np.select(
        [is_wrong & is_edge, is_wrong, is_edge], [_WRONG_EDGE_WEIGHT, _WRONG_SURFACE_WEIGHT, _MASKED_EDGE_WEIGHT], 1
    )
    signs = np.where(is_wrong, -1, 1)
    threshold = decode_confidence(np.array([[DEFAULT_MIN_CONFIDENCE]], np.uint8)).item()

    def compute_loss(log_weights: Float64Array) -> tuple[float, Float64Array]:
        weights = np.exp(log_weights)
        scales = features @ weights + error_model.MIN_ERROR
        logits = _THRESHOLD_SHARPNESS * signs * np.log(scales / threshold)
        loss = likelihood_weights @ (np.log(scales) + errors / scales)
        loss += mask_weights @ np.logaddexp(0, logits) / _THRESHOLD_SHARPNESS
        slopes = (likelihood_weights * (1 - errors / scales) + mask_weights * signs * expit(logits)) / scales
        return loss, slopes @ features * weights

    initial = np.log(error_model.MIN_ERROR / np.maximum(features.mean(0), 1e-9))
    return np.exp(minimize(compute_loss, initial, jac=True, method="L-BFGS-B").x)


def _concatenate(parts: Iterable[Samples]) -> Samples:
    return Samples(*map(np.concatenate, zip(*parts, strict=True)))


def _sample_scan(capture_directory: Path, store_directory: Path) -> Samples:
    (segment_directory,) = (store_directory / keys.SEGMENTS).glob(f"{capture_directory.name}-*")
    job = open_results(store_directory, segment_directory.name)
    labeller = FrameLabeller(job)
    render_splat = LabelRenderer(*Splat.load(job.fetch_input("fit", artifacts.SPLAT_TENSORS), job.device))
    names = json.loads(job.fetch_input("select", artifacts.FRAME_NAMES).read_text())
    parts = []
    for frame in labeller.views.get_chosen_frames("wide"):
        file_name = f"{Path(names[str(frame.time_ns)]).stem}.png"
        if (capture_directory / "truth" / file_name).exists():
            with patch.object(error_model, "estimate_confidence", wraps=error_model.estimate_confidence) as estimate:
                depth_m = labeller.label_frame(frame, render_splat(frame.camera)).labels.depth_m
            parts.append(_sample_frame(read_truth(capture_directory, file_name), depth_m, estimate.call_args.args[0]))
    samples = _concatenate(parts)
    return samples._replace(weights=samples.weights / samples.weights.sum())


def _sample_frame(truth: TruthFrame, depth_m: Float32Array, features: Iterable[Float32Array]) -> Samples:
    size = get_image_size(truth.depth_mm)
    depth_mm = 1000 * resize_nearest(depth_m, size)
    indices = np.flatnonzero(truth.scored_mask & (depth_mm > 0))[::_SAMPLE_STRIDE]
    errors_mm = abs(depth_mm - truth.depth_mm)
    is_wrong = find_wrong_pixels(errors_mm, truth.depth_mm)
    shifted_errors_mm = [abs(depth_mm - np.roll(truth.depth_mm, shift, axis)) for shift in (-1, 1) for axis in (0, 1)]
    errors_mm = np.where(is_wrong, np.min([errors_mm, *shifted_errors_mm], axis=0), errors_mm)
    min_depth_mm, max_depth_mm = compute_local_depth_range(depth_mm, 1)
    is_edge = (max_depth_mm > _STEP_RATIO * depth_mm) | (_STEP_RATIO * min_depth_mm < depth_mm)
    return Samples(
        features=np.column_stack([resize_nearest(image, size).take(indices) for image in features]).astype(np.float64),
        errors=np.minimum(errors_mm.take(indices) / truth.depth_mm.take(indices), _MAX_ERROR),
        is_wrong=is_wrong.take(indices),
        is_edge=is_edge.take(indices),
        weights=np.ones(len(indices)),
    )


if __name__ == "__main__":
    main()
