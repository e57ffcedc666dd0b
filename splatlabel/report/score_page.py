"""The table and the page of `splatlabel score`."""

import numpy as np

from splatlabel.common.image.colormap import DepthRange, ErrorScale
from splatlabel.common.image.ops import replace_zeros_with_nan
from splatlabel.common.metrics.samples import compute_angles_degrees, find_boundaries
from splatlabel.report.pages import render_template
from splatlabel.report.pictures import FramePictures, Picture
from splatlabel.report.score_format import SCORE_FORMATS, ScoreFormat
from splatlabel.report.tables import Table
from splatlabel.scoring.frame_scoring import FrameImages
from splatlabel.scoring.result import ScoreResult

_METRICS = ("coverage", "l1_mm", "rmse_mm", "absrel", "delta1", "edge_l1_mm", "normal_degrees")
_FORMATS = {
    "frames": ScoreFormat("frames", "d"),
    "missing_frames": ScoreFormat("missing", "d"),
    **{metric: SCORE_FORMATS[metric] for metric in _METRICS},
    "boundary_recall": ScoreFormat("b. recall", ".1%"),
    "boundary_precision": ScoreFormat("b. precision", ".1%"),
}
_DEPTH_ERROR_SCALE = ErrorScale("relative depth error", 10, "%")
_NORMAL_ERROR_SCALE = ErrorScale("angle to the reference's normal", 45, "degrees")
_REFERENCE_BOUNDARY_RGB = (0, 255, 0)
_PREDICTED_BOUNDARY_RGB = (255, 0, 255)


def build_score_table(result: ScoreResult) -> Table:
    """Return a row for each scan, for all of them, and for the LiDAR baseline."""
    rows = [*result.scans.items(), ("overall", result.overall)]
    if result.lidar:
        rows.append(("bilinear LiDAR", result.lidar))
    formats = {metric: _FORMATS[metric] for metric in _FORMATS if any(metric in scores for _, scores in rows)}
    return Table(
        header=["scan", *(score_format.title for score_format in formats.values())],
        rows=[
            [name, *(formats[metric].format_value(scores.get(metric)) for metric in formats)] for name, scores in rows
        ],
    )


def render_score_page(result: ScoreResult, title: str) -> bytes:
    frames = [(images.frame, _format_metrics(scores), _draw_frame(images)) for images, scores in result.worst_frames]
    return render_template("score.html", title=title, result=result, table=build_score_table(result), frames=frames)


def _format_metrics(scores: dict[str, float]) -> str:
    formats = {metric: SCORE_FORMATS[metric] for metric in _METRICS if metric in scores}
    return " · ".join(f"{form.title} {form.format_value(scores[metric])}" for metric, form in formats.items())


def _draw_frame(images: FrameImages) -> list[Picture]:
    frame = images.frame
    reference = images.reference
    assert frame.rgb is not None and reference.normals is not None and images.normals is not None
    rot90_count = frame.camera.compute_upright_rot90_count(frame.world_up)
    canvas = FramePictures(rot90_count, DepthRange.from_depths([reference.depth_m]))
    canvas.add_image("Photograph", frame.rgb)
    if images.depth_m is not None:
        canvas.add_depth("Reference depth", reference.depth_m)
        canvas.add_depth("Predicted depth", images.depth_m)
        relative_error = abs(images.depth_m / replace_zeros_with_nan(reference.depth_m) - 1)
        canvas.add_error("Depth error", np.float32(100) * relative_error, _DEPTH_ERROR_SCALE)
        boundary_rgb = frame.rgb // 3
        boundary_rgb[find_boundaries(reference.depth_m)] = _REFERENCE_BOUNDARY_RGB
        boundary_rgb[find_boundaries(images.depth_m)] |= np.array(_PREDICTED_BOUNDARY_RGB, np.uint8)
        canvas.add_image("Boundaries: reference green, predicted magenta", boundary_rgb)
    canvas.add_normals("Reference normals", reference.normals)
    canvas.add_normals("Predicted normals", images.normals)
    canvas.add_error("Normal error", compute_angles_degrees(images.normals, reference.normals), _NORMAL_ERROR_SCALE)
    return canvas.pictures
