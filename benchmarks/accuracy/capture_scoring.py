"""Scores a capture's exported labels and its raw LiDAR against its `truth/` and `truth_class/` images."""

import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray

from benchmarks.accuracy.capture_metrics import MethodScores, TruthFrame
from benchmarks.accuracy.confidence_calibration import ConfidenceBin, ConfidenceCalibration
from splatlabel.common.errors import InputError
from splatlabel.common.image import codecs
from splatlabel.common.image.ops import get_image_size
from splatlabel.common.image.resize import resize_nearest
from splatlabel.common.layers.index import DEFAULT_MIN_CONFIDENCE

_HIGH_LIDAR_CONFIDENCE = 2
_SCALE_SAMPLE_STRIDE = 17


@dataclass(frozen=True)
class CaptureScores:
    labels: dict[str, float | None]
    lidar: dict[str, float | None]
    worst_frame_ratio: float
    scale: float
    """The median ratio of the labels to the truth."""
    rescaled_l1_mm: float | None
    """`l1` after dividing the labels by `scale`, like `confidence_bins`."""
    confidence_bins: list[ConfidenceBin]


def score_store(capture_directory: Path, store_directory: Path, segment: str = "") -> CaptureScores:
    """Export and score the capture's labels. Without `segment`, the store must hold exactly one scan."""
    with tempfile.TemporaryDirectory(prefix="splatlabel-") as export_directory:
        command = [sys.executable, "-m", "splatlabel", "export", str(store_directory), f"--out={export_directory}"]
        command += ["--only=frames", "--camera=wide", "--min-confidence=0", "--allow-flag=all"]
        subprocess.run(command + [f"--segment={segment}"] * bool(segment), check=True, stdout=subprocess.DEVNULL)
        label_directories = list(Path(export_directory).glob("*/wide"))
        if len(label_directories) != 1:
            raise InputError(f"{store_directory} has {len(label_directories)} scans", "give a store with one scan")
        return score_export(capture_directory, label_directories[0])


def score_export(capture_directory: Path, label_directory: Path) -> CaptureScores:
    """Score the labels in `label_directory`, which is the `wide` directory of an export with no pixel masked."""
    truth_paths = sorted((capture_directory / "truth").glob("*.png"))
    if not truth_paths:
        raise InputError(f"{capture_directory} has no truth/*.png", "give a capture with true depth")
    labels, lidar, calibration = MethodScores(), MethodScores(), ConfidenceCalibration()
    rescaled_labels = MethodScores()
    scale = _compute_scale(truth_paths, label_directory)
    l1_ratios = []
    for name in (path.name for path in truth_paths):
        truth = read_truth(capture_directory, name)
        size = get_image_size(truth.depth_mm)
        depth_mm = _read_optional_image(label_directory / "depth" / name, size).astype(np.float32)
        confidence = _read_optional_image(label_directory / "confidence" / name, size)
        lidar_confidence = _read_optional_image(capture_directory / "confidence" / name, size)
        label_l1_mm = labels.add_frame(truth, depth_mm, confidence >= DEFAULT_MIN_CONFIDENCE)
        lidar_l1_mm = lidar.add_frame(truth, truth.lidar_mm, lidar_confidence == _HIGH_LIDAR_CONFIDENCE)
        l1_ratios.append(np.divide(label_l1_mm, lidar_l1_mm))
        rescaled_labels.add_frame(truth, depth_mm / scale, confidence >= DEFAULT_MIN_CONFIDENCE)
        calibration.add_frame(truth, depth_mm / scale, confidence)
    return CaptureScores(
        labels=labels.compute_means(),
        lidar=lidar.compute_means(),
        worst_frame_ratio=float(np.nanmax(l1_ratios)),
        scale=scale,
        rescaled_l1_mm=rescaled_labels.compute_means()["l1"],
        confidence_bins=calibration.compute_bins(),
    )


def _compute_scale(truth_paths: list[Path], label_directory: Path) -> float:
    ratios = []
    for path in truth_paths:
        true_mm = codecs.decode_single_channel(path.read_bytes())
        depth_mm = _read_optional_image(label_directory / "depth" / path.name, get_image_size(true_mm))
        is_scored = (true_mm > 0) & (depth_mm > 0)
        ratios.append((depth_mm[is_scored] / true_mm[is_scored])[::_SCALE_SAMPLE_STRIDE])
    samples = np.concatenate(ratios)
    return float(np.median(samples)) if len(samples) else 1.0


def read_truth(capture_directory: Path, file_name: str) -> TruthFrame:
    depth_mm, lidar_mm = (
        codecs.decode_single_channel((capture_directory / subdirectory / file_name).read_bytes()).astype(np.float32)
        for subdirectory in ("truth", "depth")
    )
    size = get_image_size(depth_mm)
    classes = _read_optional_image(capture_directory / "truth_class" / file_name, size)
    return TruthFrame(depth_mm, classes, cv2.resize(lidar_mm, size, interpolation=cv2.INTER_LINEAR))


def _read_optional_image(path: Path, size: tuple[int, int]) -> NDArray[Any]:
    """Return the image at `size`. A frame without labels or classes has no file, and gets zeros."""
    image = codecs.decode_single_channel(path.read_bytes()) if path.exists() else np.zeros((1, 1), np.uint8)
    return resize_nearest(image, size)
