"""Registration of layer files in a catalog's dataset. No other module registers a layer."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path

from rerun.catalog import DatasetEntry, NotFoundError, OnDuplicateSegmentLayer

from splatlabel.catalog.layer_files import LAYER_PROPERTY_PREFIX
from splatlabel.common.errors import InputError
from splatlabel.common.rrd.catalog import translate_catalog_errors

REGISTRATION_BATCH_SIZE = 250
"""Segments per request. They are batched because the server's time per request grows with the dataset."""


@dataclass(frozen=True, kw_only=True)
class SegmentRegistration:
    segment: str
    files: dict[str, Path]
    """By layer name."""
    previous_layers: Collection[str] = ()
    """The registered layers that `files` replaces as a set."""


def register_layers(dataset: DatasetEntry, registrations: Sequence[SegmentRegistration]) -> None:
    """Unregister the stale layers, then replace the others in one request, so that no query mixes two runs."""
    with translate_catalog_errors(dataset.catalog.url):
        for registration in registrations:
            if stale_layers := [name for name in registration.previous_layers if name not in registration.files]:
                dataset.unregister(segments_to_drop=[registration.segment], layers_to_drop=stale_layers).wait()
        layer_names = [name for registration in registrations for name in registration.files]
        uris = [path.as_uri() for registration in registrations for path in registration.files.values()]
        if not uris:
            return
        try:
            dataset.register(uris, layer_name=layer_names, on_duplicate=OnDuplicateSegmentLayer.REPLACE).wait()
        except NotFoundError as error:
            raise InputError(
                f"{dataset.catalog.url}: {str(error).splitlines()[0]}",  # later lines are headers and trace ids
                "give the catalog this machine's directories at the same paths, or use `splatlabel serve`",
            ) from error


def list_derived_layers(dataset: DatasetEntry, segment: str) -> list[str]:
    """Return the layers of `segment` that splatlabel wrote. Their layer property distinguishes them from others."""
    with translate_catalog_errors(dataset.catalog.url):
        try:
            entity_paths = dataset.segment(segment).schema().entity_paths(include_properties=True)
        except NotFoundError:
            return []
    return [path.removeprefix(LAYER_PROPERTY_PREFIX) for path in entity_paths if path.startswith(LAYER_PROPERTY_PREFIX)]


def get_layer_urls(dataset: DatasetEntry, segments: Sequence[str]) -> dict[str, dict[str, str]]:
    """Return the storage URL of each registered layer, by segment and layer name."""
    with translate_catalog_errors(dataset.catalog.url):
        table = dataset.filter_segments(list(segments)).segment_table()
        rows = table.select("rerun_segment_id", "rerun_layer_names", "rerun_storage_urls").to_arrow_table().to_pylist()
    return {
        row["rerun_segment_id"]: dict(zip(row["rerun_layer_names"], row["rerun_storage_urls"], strict=True))
        for row in rows
    }
