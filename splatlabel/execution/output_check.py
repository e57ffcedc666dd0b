"""Detecting a foreign file at an output's key before any stage runs."""

from collections.abc import Iterable
from typing import cast

from splatlabel.common.layers.registry import LAYERS, LayerSpec
from splatlabel.common.models.selection import select_model
from splatlabel.common.models.settings import ModelSettings
from splatlabel.common.pipeline import artifacts
from splatlabel.common.pipeline.published_files import PublishedFiles
from splatlabel.common.pipeline.stage import Stage
from splatlabel.common.scan.source import OPTIONAL_LAYERS, SOURCE_LAYERS
from splatlabel.common.storage import keys
from splatlabel.config.stages import STAGES
from splatlabel.state.segment import Segment


def require_replaceable_outputs(segment: Segment, stages: Iterable[Stage]) -> None:
    """Raise `InputError` if `stages` are certain to write a key that has a foreign file.

    `publish` checks the others when it starts: those of a user's model, and those that depend on unknown sensors.
    """
    stage_names = {stage.name for stage in stages}
    output_keys = []
    if "ingest" in stage_names and segment.request.source.is_export:
        output_keys += [keys.get_layer_key(name, segment.id) for name in SOURCE_LAYERS if name not in OPTIONAL_LAYERS]
    if "publish" in stage_names:
        layer_names = [layer.name for layer in LAYERS if _is_layer_expected(segment, layer)]
        output_keys += keys.get_published_keys(segment.id, layer_names)
    if output_keys:
        PublishedFiles(segment.store, segment.id).require_replaceable(output_keys)


def _is_layer_expected(segment: Segment, layer: LayerSpec) -> bool:
    if layer.model_stage and layer.model != _get_model_name(segment, layer.model_stage):
        return False
    if layer.required_table is None:
        return True
    _, series = layer.required_table
    # Any earlier run has found out whether the scan has that sensor.
    manifest = segment.manifests.get("evaluate" if series == "laser" else "select")
    return series == "wide" or (manifest is not None and artifacts.get_image_table_name(series) in manifest.files)


def _get_model_name(segment: Segment, stage: str) -> str:
    # A worker that only publishes may have no access to the checkpoint, whose configuration selects the depth model.
    if stage == "depth" and segment.is_consistent(STAGES[stage]):
        return segment.manifests[stage].parse_result(artifacts.DepthResult).method
    return select_model(stage, cast(ModelSettings, segment.settings[stage])).name
