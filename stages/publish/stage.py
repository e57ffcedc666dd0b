"""Run `publish`."""

import shutil
from itertools import chain
from pathlib import Path

from splatlabel.common.errors import SplatlabelError
from splatlabel.common.layers.registry import LayerSpec, list_layers
from splatlabel.common.pipeline import artifacts
from splatlabel.common.pipeline.artifacts import EvaluateResult, PublishResult
from splatlabel.common.pipeline.job import Job
from splatlabel.common.pipeline.published_files import PublishedFiles
from splatlabel.common.progress import track
from splatlabel.common.rrd.writer import write_layer
from splatlabel.common.storage import keys
from splatlabel.stages.publish import PublishSettings
from splatlabel.stages.publish.index import SPLAT_FILES, make_index
from splatlabel.stages.publish.inputs import PublishInputs
from splatlabel.stages.publish.layers import get_chunk_writer, make_version_chunk


def run(job: Job[PublishSettings]) -> PublishResult:
    inputs = PublishInputs(job)
    layers = inputs.list_available_layers()
    published_files = PublishedFiles(job.store, job.segment)
    published_files.require_replaceable(keys.get_published_keys(job.segment, (layer.name for layer in layers)))
    # Every layer is written and verified before the first one replaces its predecessor.
    layer_paths = {layer: _write_layer_file(inputs, layer) for layer in track(layers, "publish", len(layers))}
    _copy_splat_and_preview(job)
    # The old index is removed first and the new one is uploaded last, so an index implies layers of a single run.
    index_key = keys.get_index_key(job.segment)
    make_index(inputs, layer_paths).save(job.create_output_path(artifacts.INDEX, key=index_key))
    job.upload_outputs(invalidated_keys=[index_key])
    known_layers = list_layers(job.store.list_sizes(keys.LAYERS))
    stale_keys = [keys.get_layer_key(layer.name, job.segment) for layer in known_layers if layer not in layers]
    published_files.remove_owned_files(stale_keys)
    evaluation = job.get_result(EvaluateResult)
    return PublishResult(
        summary=f"{len(layers)} layers",
        layers=[layer.name for layer in layers],
        scores=evaluation.scores,
        preview=evaluation.preview,
        moving_fraction=evaluation.quality.moving_fraction,
        lidar_scale_to_tracker=evaluation.quality.lidar_scale_to_tracker,
        flags=inputs.flags,
    )


def _write_layer_file(inputs: PublishInputs, layer: LayerSpec) -> Path:
    job = inputs.job
    path = job.create_output_path(layer.name, key=keys.get_layer_key(layer.name, job.segment))
    version_tag = make_version_chunk(layer.name, job.fingerprint)
    chunk_count = write_layer(path, job.segment, chain([version_tag], get_chunk_writer(layer)(inputs, layer)))
    if chunk_count <= 1:
        raise SplatlabelError(f"the `{layer.name}` layer is empty", "label the scan again with --force")
    return path


def _copy_splat_and_preview(job: Job[PublishSettings]) -> None:
    for extension, name in SPLAT_FILES.items():
        splat_path = job.create_output_path(name, key=keys.get_splat_key(job.segment, extension))
        shutil.copyfile(job.fetch_input("fit", name), splat_path)
    preview_path = job.create_output_path(artifacts.PREVIEW, key=keys.get_preview_key(job.segment))
    shutil.copyfile(job.fetch_input("evaluate", artifacts.PREVIEW), preview_path)
