"""The `render` stage: render, compose and encode the labels of each frame."""

from collections.abc import Iterator

import numpy as np
from torch import Tensor

from splatlabel.common.concurrency import parallel_map
from splatlabel.common.geometry.camera import Camera
from splatlabel.common.image import codecs
from splatlabel.common.image.colormap import ERROR_SCALES, LABEL_ERROR_SCALE
from splatlabel.common.image.ops import compute_pixel_dot, get_image_size
from splatlabel.common.image.resize import resize_nearest
from splatlabel.common.kernels.cuda_graph import should_use_graphs
from splatlabel.common.labels.frame_labeller import FrameLabeller
from splatlabel.common.layers.index import compute_trusted_fraction
from splatlabel.common.pipeline import artifacts
from splatlabel.common.pipeline.artifacts import RenderResult
from splatlabel.common.pipeline.job import Job
from splatlabel.common.pipeline.label_format import LabelFormat
from splatlabel.common.progress import track
from splatlabel.common.scan.frames import CAMERAS, Frame
from splatlabel.common.scan.image_table import ImageTableReader, ImageTableRow, write_image_table
from splatlabel.common.splat.confidence import quantise_confidence
from splatlabel.common.splat.gaussians import Splat
from splatlabel.common.splat.label_renderer import LabelRenderer, RenderedLabels
from splatlabel.stages.render import RenderSettings

_IMAGE_COLUMNS = ("depth", "normals", "confidence", "motion", "per_frame_mask", "rgb", "error_lidar", *ERROR_SCALES)


def run(job: Job[RenderSettings]) -> RenderResult:
    splat, support = Splat.load(job.fetch_input("fit", artifacts.SPLAT_TENSORS), job.device)
    labeller = FrameLabeller(job, LabelFormat.from_render_settings(job.settings.model_dump()))
    encode_labels = _LabelEncoder(job, labeller)
    frame_counts = {}
    for stream in CAMERAS:
        if frames := labeller.views.get_labelled_frames(stream):
            labels = _render_labels(splat, support, [frame.camera for frame in frames])
            rendered = zip(track(frames, f"render {stream}", len(frames)), labels, strict=True)
            write_image_table(
                job.create_output_path(artifacts.get_image_table_name(stream)),
                (*_IMAGE_COLUMNS, artifacts.TRUSTED_FRACTION_COLUMN),
                parallel_map(encode_labels, rendered),
            )
        frame_counts[stream] = len(frames)
    return RenderResult(
        summary=f"{frame_counts['wide']} wide and {frame_counts['ultrawide']} ultrawide frames", frames=frame_counts
    )


def _render_labels(splat: Splat, support: Tensor, cameras: list[Camera]) -> Iterator[RenderedLabels]:
    if not should_use_graphs(support.device):
        return map(LabelRenderer(splat, support), cameras)
    from splatlabel.stages.render.graph_renderer import render_labels  # imports gsplat and Dynamo

    return render_labels(splat, support, cameras)


class _LabelEncoder:
    """Combines a rendered view with its camera's measurements, and encodes it as a table row."""

    def __init__(self, job: Job[RenderSettings], labeller: FrameLabeller) -> None:
        self._labeller = labeller
        self._views = labeller.raw_views
        name = artifacts.get_image_table_name("ultrawide")
        self._ultrawide_tables = {
            stage: ImageTableReader(job.fetch_input(stage, name))
            for stage in ("fuse", "normals")
            if job.has_input(stage, name)
        }

    def __call__(self, rendered: tuple[Frame, RenderedLabels]) -> ImageTableRow:
        frame, splat = rendered
        images = {}
        if frame.stream == "ultrawide":
            images = {
                "rgb": codecs.encode_jpeg(splat.rgb),
                **(self._encode_error_maps(frame, splat) if frame.chosen else {}),
            }
        lidar = self._labeller.read_raw_lidar(frame)
        composed = self._labeller.label_frame(frame, splat, lidar)
        labels = composed.labels
        if composed.per_frame_mask is not None:
            images["per_frame_mask"] = codecs.encode_png(composed.per_frame_mask.view(np.uint8))
        if lidar:
            error = LABEL_ERROR_SCALE.colourise_depth_difference(
                resize_nearest(labels.depth_m, get_image_size(lidar.depth_m)), lidar.high_confidence_depth_m
            )
            images["error_lidar"] = codecs.encode_png(error)
        images["motion"] = codecs.encode_png(composed.motion_mask * np.uint8(255))
        images["depth"] = codecs.encode_depth(labels.depth_m)
        images["normals"] = codecs.encode_normals(labels.normals)
        images[artifacts.TRUSTED_FRACTION_COLUMN] = str(compute_trusted_fraction(labels.confidence)).encode()
        return frame.time_ns, {**images, "confidence": codecs.encode_png(quantise_confidence(labels.confidence))}

    def _encode_error_maps(self, frame: Frame, labels: RenderedLabels) -> dict[str, bytes]:
        valid = labels.depth_m > 0
        mesh_depth_m = codecs.decode_depth(self._ultrawide_tables["fuse"].read(frame.time_ns, "depth"))
        errors = {
            "error_rgb": (labels.compute_colour_error(self._views.read_rgb(frame)), valid),
            "error_depth": (abs(labels.depth_m - mesh_depth_m), valid & (mesh_depth_m > 0)),
        }
        if "normals" in self._ultrawide_tables:
            prior = codecs.decode_normals(self._ultrawide_tables["normals"].read(frame.time_ns, "normals"))
            angles_degrees = np.degrees(np.arccos(compute_pixel_dot(labels.normals, prior).clip(-1, 1)))
            errors["error_normal"] = (angles_degrees, valid & (compute_pixel_dot(prior, prior) > 0))
        return {name: codecs.encode_png(ERROR_SCALES[name].colourise_error(*error)) for name, error in errors.items()}
