"""Stores of stub segments, and queries of a catalog."""

import resource
import subprocess
import sys
from contextlib import contextmanager
from functools import partial

import rerun as rr
from rerun.chunk import Chunk

from splatlabel.common.pipeline.artifacts import PreviewLegend, PublishResult
from splatlabel.common.pipeline.records import Manifest, RunRequest, StoredFile
from splatlabel.common.rrd.writer import write_layer
from splatlabel.common.scan.source import Source
from splatlabel.common.storage.keys import get_layer_key
from splatlabel.common.storage.store import Store

STUB_LAYERS = ("splat_depth", "label_rgb", "evaluation")
_EMPTY_LEGEND = PreviewLegend(columns=[], times_s=[], depth_range_m=(0, 1), error_max_mm=1, error_against="lidar")


def publish_stub_segment(
    root, segment, fingerprint="first", layers=STUB_LAYERS, *, write_manifest=True, score_chunks=()
):
    """Publish `layers` that contain only `fingerprint` and, in `evaluation`, `score_chunks`. The source is missing."""
    store = Store(str(root))
    root.mkdir(exist_ok=True)
    temporary_path = root / ".layer"
    files = {}
    for layer in layers:
        layer_property = Chunk.from_property(f"layer_{layer}", rr.AnyValues(fingerprint=fingerprint))
        write_layer(temporary_path, segment, [layer_property, *(score_chunks if layer == "evaluation" else ())])
        key = get_layer_key(layer, segment)
        files[layer] = StoredFile(key=key, size=temporary_path.stat().st_size, sha256=fingerprint)
        store.upload(temporary_path, key)
    if write_manifest:
        _write_stub_records(store, segment, fingerprint, files)


def _write_stub_records(store, segment, fingerprint, files):
    source = Source(kind="plain", uri="/missing", segment=segment)
    RunRequest(source=source, preset="offline", overrides={}).save(store, segment, "request")
    manifest = Manifest(
        fingerprint=fingerprint,
        settings={},
        model_revision="",
        inputs={},
        files=files,
        facts=PublishResult(layers=list(files), scores={}, preview=_EMPTY_LEGEND).to_facts(),
        skipped=None,
        device="cpu",
        seconds=0,
        finished_at="",
    )
    manifest.save(store, segment, "publish")


def query_segment_rows(url):
    """Return the rows of the segment table, by segment."""
    client = rr.catalog.CatalogClient(url)  # a query fails once its client is garbage-collected
    table = client.get_dataset("splatlabel").segment_table().to_arrow_table()
    return {row["rerun_segment_id"]: row for row in table.to_pylist()}


def query_layer_names(url):
    return {segment: set(row["rerun_layer_names"]) for segment, row in query_segment_rows(url).items()}


def query_fingerprints(url):
    """Return the set of each segment's layer fingerprints."""
    return {
        segment: {
            values[0]
            for column, values in row.items()
            if values and column.startswith("property:layer_") and column.endswith(":fingerprint")
        }
        for segment, row in query_segment_rows(url).items()
    }


@contextmanager
def start_serve_process(*arguments, log_path, open_file_limits=None, env=None):
    """Yield a `splatlabel serve` process and its URL once it is ready. The URL is empty if it failed to start."""
    set_limits = open_file_limits and partial(resource.setrlimit, resource.RLIMIT_NOFILE, open_file_limits)
    command = [sys.executable, "-m", "splatlabel", "serve", *map(str, arguments), "--port=0"]
    with (
        log_path.open("w") as log_file,
        subprocess.Popen(
            command, stdout=subprocess.PIPE, stderr=log_file, text=True, env=env, preexec_fn=set_limits
        ) as process,
    ):
        try:
            yield process, process.stdout.readline().strip()
        finally:
            process.terminate()
