"""Building the index of the layers that were just written."""

import json
from collections import ChainMap
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from splatlabel.common.concurrency import parallel_map
from splatlabel.common.image import codecs
from splatlabel.common.layers import filters, index
from splatlabel.common.layers.registry import ImageSpec, LayerSpec, Series
from splatlabel.common.pipeline import artifacts
from splatlabel.common.pipeline.artifacts import EvaluateResult, FuseResult, SelectResult
from splatlabel.common.scan.frames import Frame
from splatlabel.stages.publish.blob_offsets import BlobOffsets, find_blob_offsets
from splatlabel.stages.publish.inputs import PublishInputs

SPLAT_FILES = {"ply": artifacts.SPLAT_PLY, "safetensors": artifacts.SPLAT_TENSORS}
"""`fit`'s files that are published, by extension."""
_EMPTY_BYTE_RANGE = np.zeros((), index.BYTE_RANGE_DTYPE).item()


def make_index(inputs: PublishInputs, layer_paths: Mapping[LayerSpec, Path]) -> index.ScanIndex:
    indexed_images = [
        (layer, image)
        for layer in layer_paths
        for image in layer.images
        if image.is_indexed and image.series in inputs.frames
    ]
    blob_offsets = ChainMap(*parallel_map(find_blob_offsets, {layer_paths[layer] for layer, _ in indexed_images}))
    rows = _make_rows(inputs)
    image_layers: dict[Series, dict[str, str]] = {series: {} for series in inputs.frames}
    for layer, image in indexed_images:
        set_byte_ranges(rows[image.series], image, blob_offsets)
        image_layers[image.series][image.name] = layer.name
    return index.ScanIndex(_make_summary(inputs, image_layers), rows, _read_frame_names(inputs))


def set_byte_ranges(rows: index.IndexRows, image: ImageSpec, blob_offsets: BlobOffsets) -> None:
    """Set the columns of `image` in `rows`. A frame without that image gets an empty range."""
    byte_ranges = blob_offsets.get(image.entity, {})
    rows[image.name] = [byte_ranges.get(time_ns, _EMPTY_BYTE_RANGE) for time_ns in rows["time_ns"].tolist()]


def _make_rows(inputs: PublishInputs) -> dict[Series, index.IndexRows]:
    """Return each series' rows, with empty byte ranges."""
    score_rows = inputs.read_rows("select", artifacts.FRAME_SCORES)
    sharpness = {(row["stream"], row["time_ns"]): row["sharpness"] for row in score_rows}
    rows_by_series = {}
    for series, frames in inputs.frames.items():
        rows = _make_camera_rows(frames)
        rows["sharpness"] = [sharpness[frame.stream, frame.time_ns] for frame in frames]
        rows["trusted_share"] = _get_trusted_fractions(inputs, series)
        rows_by_series[series] = rows
    return rows_by_series


def _make_camera_rows(frames: Sequence[Frame]) -> index.IndexRows:
    rows = np.zeros(len(frames), index.INDEX_ROW_DTYPE)
    for row, frame in zip(rows, frames, strict=True):
        row["time_ns"] = frame.time_ns
        row["held_out"] = frame.held_out
        index.set_row_camera(row, frame.camera)
    return rows


def _get_trusted_fractions(inputs: PublishInputs, series: Series) -> list[float]:
    column = artifacts.TRUSTED_FRACTION_COLUMN
    if series != "laser" and inputs.open_table("render", series).has_column(column):  # an older table lacks it
        return [float(text) for _, text in inputs.iter_images(series, ("render", column))]
    # Laser depth serves as its own confidence: every measurement exceeds DEFAULT_MIN_CONFIDENCE millimetres.
    source = ("evaluate", "depth") if series == "laser" else ("render", "confidence")
    pngs = (png for _, png in inputs.iter_images(series, source))
    return list(parallel_map(lambda png: index.compute_trusted_fraction(codecs.decode_single_channel(png)), pngs))


def _read_frame_names(inputs: PublishInputs) -> dict[Series, list[str]]:
    wide_names = json.loads(inputs.job.fetch_input("select", artifacts.FRAME_NAMES).read_text())
    return {
        series: [wide_names.get(str(frame.time_ns), "") if frame.stream == "wide" else "" for frame in frames]
        for series, frames in inputs.frames.items()
    }


def _make_summary(inputs: PublishInputs, image_layers: dict[Series, dict[str, str]]) -> index.IndexSummary:
    job = inputs.job
    selection = job.get_result(SelectResult)
    evaluation = job.get_result(EvaluateResult)
    return index.IndexSummary(
        fingerprint=job.fingerprint,
        flags=inputs.flags,
        scores=filters.flatten_scores(evaluation.scores, evaluation.quality.moving_fraction),
        split=selection.split,
        visit_id=selection.visit_id,
        world_up=selection.world_up,
        voxel_m=job.get_result(FuseResult).voxel_m,
        splat_crc={
            extension: index.compute_checksum(job.fetch_input("fit", name).read_bytes())
            for extension, name in SPLAT_FILES.items()
        },
        layers=image_layers,
    )
