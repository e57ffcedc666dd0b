"""The chunk writer of each layer in `common/layers/registry.py`."""

import json
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from importlib.metadata import version
from itertools import batched, chain
from typing import Any

import numpy as np
import rerun as rr
from rerun.chunk import Chunk
from safetensors.numpy import load_file
from scipy.special import expit

from splatlabel.common.geometry.mesh import Mesh
from splatlabel.common.image import codecs
from splatlabel.common.image.colormap import ERROR_SCALES, LABEL_ERROR_SCALE, ErrorScale
from splatlabel.common.image.ops import get_image_size
from splatlabel.common.layers import registry
from splatlabel.common.layers.filters import get_score_columns
from splatlabel.common.layers.registry import ImageSpec, LayerSpec, Series
from splatlabel.common.models.registry import DEPTH_MODELS
from splatlabel.common.pipeline import artifacts
from splatlabel.common.pipeline.artifacts import EvaluateResult
from splatlabel.common.rrd import writer
from splatlabel.common.scan.frames import Frame
from splatlabel.stages.publish.inputs import PublishInputs

type _ChunkWriter = Callable[[PublishInputs, LayerSpec], Iterator[Chunk]]
type _LidarFrames = Iterable[tuple[Frame, Mapping[str, bytes]]]
"""Frames with their encoded `lidar` and `confidence` images."""

_NORMAL_CONVENTION = "camera frame (x right, y down, z forward), pointing away from the camera"
_SELECTION_RULES = {"wide": "window_best", "ultrawide": "all"}


@writer.enable_strict_mode()
def make_version_chunk(layer_name: str, fingerprint: str) -> Chunk:
    """Return the property that identifies a layer as splatlabel's, and the run that wrote it."""
    return Chunk.from_property(f"layer_{layer_name}", rr.AnyValues(fingerprint=fingerprint, format_version=1))


def _write_images(inputs: PublishInputs, layer: LayerSpec) -> Iterator[Chunk]:
    """Yield every image of `layer` at the published frames."""
    for image in layer.images:
        yield from _make_image_chunks(inputs, image)


def _write_pinholes_and_images(inputs: PublishInputs, layer: LayerSpec) -> Iterator[Chunk]:
    """Yield the pinhole of the first image of `layer`, and then every image."""
    first_image = layer.images[0]
    yield _make_pinhole_chunk(first_image.pinhole_entity, inputs.frames[first_image.series])
    yield from _write_images(inputs, layer)


def _write_frame_selection(inputs: PublishInputs, _layer: LayerSpec) -> Iterator[Chunk]:
    score_rows = inputs.read_rows("select", artifacts.FRAME_SCORES)
    held_out_frames = {(frame.stream, frame.time_ns) for frame in inputs.views.frames if frame.held_out}
    for camera, rule in _SELECTION_RULES.items():
        if rows := [row for row in score_rows if row["stream"] == camera]:
            times_ns = [row["time_ns"] for row in rows]
            sharpness = rr.Scalars.columns(scalars=np.array([row["sharpness"] for row in rows], np.float32))
            yield writer.make_temporal_chunk(registry.get_sharpness_entity(camera), times_ns, sharpness)
        if chosen := [row for row in rows if row["chosen"]]:
            held_out = [(camera, row["time_ns"]) in held_out_frames for row in chosen]
            entity = registry.get_selection_entity(camera, "chosen")
            yield _make_candidate_chunk(entity, chosen, rule=[rule] * len(chosen), held_out=held_out)
        if rejected := [row for row in rows if row["candidate"] and not row["chosen"]]:
            entity = registry.get_selection_entity(camera, "rejected")
            yield _make_candidate_chunk(entity, rejected, reason=[row["rejection"] for row in rejected])


def _write_per_frame_depth(inputs: PublishInputs, layer: LayerSpec) -> Iterator[Chunk]:
    (image,) = layer.images
    frames = inputs.views.get_chosen_frames("wide")
    _, first_png = next(inputs.iter_images(image.series, image.source, frames))
    yield _make_pinhole_chunk(image.pinhole_entity, frames, get_image_size(codecs.decode_depth(first_png)))
    yield from _make_image_chunks(inputs, image, frames)
    (mesh_entity,) = layer.other_entities
    mesh = Mesh.load(inputs.job.fetch_input("fuse", artifacts.MESH))
    archetype = rr.Mesh3D(
        vertex_positions=mesh.vertices_m,
        triangle_indices=mesh.triangles,
        vertex_normals=mesh.normals,
        vertex_colors=mesh.colours,
    )
    yield writer.make_static_chunk(mesh_entity, archetype)


def _write_per_frame_normals(inputs: PublishInputs, layer: LayerSpec) -> Iterator[Chunk]:
    wide_image, *ultrawide_images = layer.images
    frames = inputs.views.get_chosen_frames("wide")
    yield _make_pinhole_chunk(wide_image.pinhole_entity, frames)
    yield from _make_image_chunks(inputs, wide_image, frames)
    for image in ultrawide_images:
        yield from _make_image_chunks(inputs, image)


def _write_splat(inputs: PublishInputs, _layer: LayerSpec) -> Iterator[Chunk]:
    splat = load_file(inputs.job.fetch_input("fit", artifacts.SPLAT_TENSORS))
    rgba = np.c_[splat["colours"], expit(splat["opacity_logits"])]
    quaternions_xyzw = np.roll(splat["quaternions"], -1, axis=1)
    archetype = rr.GaussianSplats3D(
        splat["means"],
        scales=np.exp(splat["log_scales"]),
        quaternions=quaternions_xyzw / np.linalg.norm(quaternions_xyzw, axis=1, keepdims=True),
        colors=np.rint(255 * rgba).astype(np.uint8),
    )
    yield writer.make_static_chunk(registry.SPLAT_ENTITY, archetype)
    yield writer.make_world_axes_chunk(inputs.views.world_up)
    for camera in registry.CAMERA_SERIES:
        if camera in inputs.frames:
            yield from _make_refined_camera_chunks(camera, inputs.frames[camera])


def _write_splat_triage(inputs: PublishInputs, layer: LayerSpec) -> Iterator[Chunk]:
    """Yield each image that this run has, with static components that say how to interpret it."""
    annotations: dict[str, dict[str, Any]] = {
        "normals": {"normal_convention": _NORMAL_CONVENTION},
        "rgb_splat": {"jpeg_quality": codecs.JPEG_QUALITY},
        "error_lidar": _make_legend(LABEL_ERROR_SCALE),
        **{name: _make_legend(scale) for name, scale in ERROR_SCALES.items()},
    }
    for image in layer.images:
        chunks = _make_image_chunks(inputs, image)
        first_chunk = next(chunks, None)
        if first_chunk is not None:
            yield from chain([first_chunk], chunks)
        # Every scan has the wide camera's entities, even if no frame has the image.
        if first_chunk is not None or image.series == "wide":
            yield writer.make_static_chunk(image.entity, rr.AnyValues(**annotations[image.name]))


def _write_label_lidar(inputs: PublishInputs, layer: LayerSpec) -> Iterator[Chunk]:
    return _make_lidar_chunks(layer, "wide", _iter_stored_lidar(inputs, layer, "wide"))


def _write_label_laser(inputs: PublishInputs, layer: LayerSpec) -> Iterator[Chunk]:
    frames = inputs.frames["laser"]
    depth_image = layer.get_image("laser", "depth")
    yield from _make_refined_camera_chunks("laser", frames)
    yield _make_pinhole_chunk(depth_image.pinhole_entity, frames)
    yield from _make_image_chunks(inputs, depth_image)
    yield from _make_image_chunks(inputs, layer.get_image("laser", "rgb"))
    yield from _make_lidar_chunks(layer, "laser", _iter_stored_lidar(inputs, layer, "laser"))


def _write_evaluation(inputs: PublishInputs, _layer: LayerSpec) -> Iterator[Chunk]:
    job = inputs.job
    errors_by_entity: dict[str, dict[int, float]] = {}
    for row in inputs.read_rows("evaluate", artifacts.FRAME_ERRORS):
        entity = registry.get_l1_error_entity(row["reference"], row["candidate"])
        errors_by_entity.setdefault(entity, {})[row["time_ns"]] = row["l1_mm"]
    for entity, errors_mm in errors_by_entity.items():
        yield writer.make_temporal_chunk(entity, list(errors_mm), rr.Scalars.columns(scalars=list(errors_mm.values())))
    evaluation = job.get_result(EvaluateResult)
    for reference, table in evaluation.scores.items():
        yield Chunk.from_property(reference, rr.AnyValues(**get_score_columns(table)))
    yield Chunk.from_property("quality", rr.AnyValues(**evaluation.quality.model_dump(exclude_none=True)))
    provenance = rr.AnyValues(
        fingerprint=job.fingerprint,
        preset=job.preset,
        flags=[",".join(inputs.flags)],  # Rerun would drop an empty string that is not in a list.
        depth_model=job.upstream["depth"].model_revision,
        normals_model=job.upstream["normals"].model_revision,
        settings=json.dumps({stage: manifest.settings for stage, manifest in job.upstream.items()}),
        version=version("splatlabel"),
        rerun_version=rr.__version__,
    )
    yield Chunk.from_property("splatlabel", provenance)


CHUNK_WRITERS: dict[str, _ChunkWriter] = {
    "frame_selection": _write_frame_selection,
    **{model.layer: _write_per_frame_depth for model in DEPTH_MODELS if model.layer},
    "moge_normals": _write_per_frame_normals,
    "ultrawide_normals": _write_images,
    "ultrawide_depth": _write_pinholes_and_images,
    "splat": _write_splat,
    "splat_depth": _write_pinholes_and_images,
    "splat_triage": _write_splat_triage,
    "splat_confidence": _write_images,
    "motion_mask": _write_images,
    "label_rgb": _write_images,
    "label_lidar": _write_label_lidar,
    "label_laser": _write_label_laser,
    "evaluation": _write_evaluation,
}


def get_chunk_writer(layer: LayerSpec) -> _ChunkWriter:
    """Return the entry of `CHUNK_WRITERS`, or the writer for a user's model."""
    model_writer = _write_per_frame_depth if layer.model_stage == "depth" else _write_per_frame_normals
    return CHUNK_WRITERS.get(layer.name, model_writer)


def _iter_stored_lidar(inputs: PublishInputs, layer: LayerSpec, series: Series) -> _LidarFrames:
    stage, _ = layer.get_image(series, "lidar").source
    table = inputs.open_table(stage, series)
    for frame in inputs.frames[series]:
        if depth_png := table.get(frame.time_ns, "lidar"):
            yield frame, {"lidar": depth_png, "confidence": table.read(frame.time_ns, "confidence")}


def _make_image_chunks(
    inputs: PublishInputs, image: ImageSpec, frames: Sequence[Frame] | None = None
) -> Iterator[Chunk]:
    rows = inputs.iter_images(image.series, image.source, frames)
    return writer.make_image_chunks(image.entity, image.encoding, rows)


def _make_lidar_chunks(layer: LayerSpec, series: Series, lidar_frames: _LidarFrames) -> Iterator[Chunk]:
    depth_image = layer.get_image(series, "lidar")
    confidence_image = layer.get_image(series, "lidar_confidence")
    for batch in batched(lidar_frames, writer.IMAGES_PER_CHUNK):
        _, first_blobs = batch[0]
        size = get_image_size(codecs.decode_depth(first_blobs["lidar"]))
        yield _make_pinhole_chunk(depth_image.pinhole_entity, [frame for frame, _ in batch], size)
        for image in (depth_image, confidence_image):
            _, column = image.source
            rows = [(frame.time_ns, blobs[column]) for frame, blobs in batch]
            yield from writer.make_image_chunks(image.entity, image.encoding, rows)


def _make_refined_camera_chunks(series: Series, frames: Sequence[Frame]) -> Iterator[Chunk]:
    times_ns = [frame.time_ns for frame in frames]
    world_from_camera = np.array([frame.camera.world_from_camera for frame in frames])
    yield writer.make_pose_chunk(registry.get_refined_pose_entity(series), times_ns, world_from_camera)
    yield _make_pinhole_chunk(registry.get_refined_pinhole_entity(series), frames)


def _make_pinhole_chunk(entity: str, frames: Sequence[Frame], size: tuple[int, int] | None = None) -> Chunk:
    """Return the frames' intrinsics, scaled to `size` (width, height) if it is given."""
    pinholes = [frame.camera.pinhole.scale_to_size(*size) if size else frame.camera.pinhole for frame in frames]
    return writer.make_pinhole_chunk(entity, [frame.time_ns for frame in frames], pinholes)


def _make_candidate_chunk(entity: str, rows: list[dict[str, Any]], **extra_columns: Any) -> Chunk:
    columns = rr.AnyValues.columns(
        sharpness=np.array([row["sharpness"] for row in rows], np.float32),
        window=np.array([row["window"] for row in rows]),
        **extra_columns,
    )
    return writer.make_temporal_chunk(entity, [row["time_ns"] for row in rows], columns)


def _make_legend(scale: ErrorScale) -> dict[str, Any]:
    return {
        "colormap": "turbo",
        "invalid_color": "black",
        "error_quantity": scale.quantity,
        "error_range": [0.0, scale.maximum],
        "error_unit": scale.unit,
    }
