"""Frame selection on real captures, with and without synthetic motion blur.

Usage: python benchmarks/selection.py CAPTURES
"""

import sys
from pathlib import Path

import cv2
import numpy as np

from splatlabel.common.geometry.camera import scale_size_to_long_side
from splatlabel.common.image import codecs
from splatlabel.common.image.ops import get_image_size
from splatlabel.common.image.resize import resize_colour
from splatlabel.common.rrd import video
from splatlabel.stages.select import SelectSettings, frame_scoring

_CAPTURE_PATTERNS = {
    "chair": "scannerapp-chair/frame_*.jpg",
    "corridor": "scannerapp-corridor/frame_*.jpg",
    "door": "record3d-door/rgb/*.jpg",
    "book": "polycam-book/keyframes/corrected_images/*.jpg",
}
_ENCODINGS = ("JPEG", "AV1", "AV1 at 640", "AV1, dimmed")
_BLUR_DEGREES = 1.0  # 30 pixels at a width of 1920: a rotation of 60 degrees per second during an exposure of 1/60 s
_BLURRED_FRAMES = slice(2, None, 5)
_FRAME_INTERVAL_NS = 500_000_000


def load_image(path: Path) -> np.ndarray:
    """Return RGB without the image border, which one app leaves black."""
    return np.ascontiguousarray(codecs.decode_rgb(path.read_bytes())[12:-12, 16:-16])


def apply_motion_blur(rgb: np.ndarray) -> np.ndarray:
    kernel_size = round(_BLUR_DEGREES * 30 * max(rgb.shape) / 1920 / 2**0.5)
    return cv2.filter2D(rgb, -1, np.eye(kernel_size) / kernel_size)


def score_images(images: list[np.ndarray], encoding: str) -> list[frame_scoring.FrameScore]:
    if encoding == "JPEG":
        return [frame_scoring.score_frame(cv2.cvtColor(rgb, cv2.COLOR_RGB2GRAY)) for rgb in images]
    if encoding == "AV1, dimmed":
        images = [rgb // 3 for rgb in images]
    if encoding == "AV1 at 640":
        width, height = scale_size_to_long_side(*get_image_size(images[0]), 640)
        images = [resize_colour(rgb, (width, height // 2 * 2)) for rgb in images]
    packets = [sample.packet for sample in video.encode_frames(enumerate(images), crf=30, keyframe_interval=60)]
    return [frame_scoring.score_frame(*video.extract_luma(frame)) for frame in video.decode_packets(packets)]


def compute_accepted_mask(scores: list[frame_scoring.FrameScore]) -> np.ndarray:
    times_ns = np.arange(len(scores)) * _FRAME_INTERVAL_NS
    reasons = frame_scoring.get_rejection_reasons(times_ns, scores, SelectSettings())
    return np.array([reason is None for reason in reasons])


def main(captures_directory: Path) -> None:
    print("| Capture | Encoding | Sharpness: minimum, median | Minimum texture | Accepted | Accepted when blurred |")
    print("|---|---|---|---|---|---|")
    for capture, pattern in _CAPTURE_PATTERNS.items():
        paths = sorted(captures_directory.glob(pattern), key=lambda path: (len(path.name), path.name))
        images = [load_image(path) for path in paths]
        partly_blurred_images = images.copy()
        partly_blurred_images[_BLURRED_FRAMES] = map(apply_motion_blur, images[_BLURRED_FRAMES])
        for encoding in _ENCODINGS:
            scores = score_images(images, encoding)
            sharpness = [score.sharpness for score in scores]
            accepted_count = compute_accepted_mask(scores).sum()
            blurred_accepted_mask = compute_accepted_mask(score_images(partly_blurred_images, encoding))[
                _BLURRED_FRAMES
            ]
            print(
                f"| {capture} | {encoding} | {min(sharpness):.0f}, {np.median(sharpness):.0f} "
                f"| {min(score.texture for score in scores):.0f} | {accepted_count} of {len(scores)} "
                f"| {blurred_accepted_mask.sum()} of {len(blurred_accepted_mask)} |",
                flush=True,
            )


if __name__ == "__main__":
    main(Path(sys.argv[1]))
