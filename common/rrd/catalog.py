"""Scans in a running Rerun catalog. It merges a segment's layers, so each layer is identified by its entities."""

import hashlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from urllib.parse import parse_qs, quote, unquote, urlsplit

import numpy as np
from rerun.catalog import CatalogClient, DatasetEntry, NotFoundError

from splatlabel.common.errors import InputError, TransientError, is_disk_full
from splatlabel.common.rrd import entities
from splatlabel.common.rrd.writer import write_layer

_CAMERAS = tuple(entities.CAMERA)
_ENTITIES_BY_LAYER = {
    "base": [entities.WORLD, "/__properties/**"],
    "calibration": [
        entities.RIG,
        entities.LOWRES_PINHOLE,
        *entities.CAMERA.values(),
        *map(entities.get_pinhole_entity, _CAMERAS),
        *map(entities.get_valid_mask_entity, _CAMERAS),
    ],
    **{f"video_{camera}": [entities.get_video_entity(camera)] for camera in _CAMERAS},
    "depth": [entities.LIDAR, entities.LIDAR_CONFIDENCE, entities.USER_MASK],
    "gt_depth": [entities.LASER, entities.GT_DEPTH],
    "gt_poses": [entities.GT_WORLD, entities.GT_RIG, entities.GT_PINHOLE],
}
_REQUIRED_LAYERS = ("base", "calibration", "video_wide", "depth")
_IMAGE_ENTITIES = _ENTITIES_BY_LAYER["video_wide"] + _ENTITIES_BY_LAYER["video_ultrawide"] + _ENTITIES_BY_LAYER["depth"]
_MAX_TIME_NS = 1 << 62


def list_catalog_segments(uri: str) -> tuple[str, list[str]]:
    """Return the dataset's canonical URL, and the segment ids that `uri` selects.

    The URL contains the dataset's name, because its id changes when the catalog restarts.
    """
    dataset = _find_dataset(uri)
    requested_ids = parse_qs(urlsplit(uri).query).get("segment_id", [])
    with translate_catalog_errors(uri):
        dataset_url = f"{_parse_address(uri)}/dataset/{quote(dataset.name, safe='')}"
        registered_ids = sorted(dataset.segment_ids())
    if not registered_ids or not set(requested_ids) <= set(registered_ids):
        absence = "no such segment" if requested_ids else "no segment"
        raise InputError(f"{uri}: the dataset `{dataset.name}` has {absence}", "register it first")
    return dataset_url, requested_ids or registered_ids


class CatalogScan:
    def __init__(self, uri: str, segment: str) -> None:
        self._dataset = _find_dataset(uri)
        self._segment = segment
        self._name = f"{uri}?segment_id={segment}"
        with translate_catalog_errors(self._name):
            self._store = self._dataset.segment_store(segment, include_assets=False)
        entity_paths = set(self._store.schema().entity_paths())
        self._layers = {layer for layer, paths in _ENTITIES_BY_LAYER.items() if entity_paths.intersection(paths)}
        if missing_layers := [layer for layer in _REQUIRED_LAYERS if layer not in self._layers]:
            raise InputError(
                f"{self._name}: the scan's `{missing_layers[0]}` layer is missing", "register it in the dataset"
            )

    def compute_content_id(self) -> str:
        """Return a hash of the calibration's chunk ids and each image stream's chunk layout and last row.

        This downloads little data. `base` is excluded, because derived layers write to its entities too.
        """
        with translate_catalog_errors(self._name):
            chunk_ids = [chunk.id for chunk in self._store.stream().filter(content=_ENTITIES_BY_LAYER["calibration"])]
            images = self._dataset.filter_segments(self._segment).filter_contents(_IMAGE_ENTITIES)
            end_time = {self._segment: np.array([_MAX_TIME_NS])}
            query = images.reader(entities.TIMELINE, using_index_values=end_time, fill_latest_at=True)
            last_row = query.to_arrow_table().to_pydict()
        layout = [line for line in self._store.summary().splitlines() if line.partition(" ")[0] in _IMAGE_ENTITIES]
        description = repr([sorted(chunk_ids), sorted(layout), sorted(last_row.items())])
        return hashlib.sha256(description.encode()).hexdigest()

    def fetch_layers(self, layers: Sequence[str], scratch_directory: Path) -> dict[str, tuple[Path, str]]:
        """Return (path, display name) for each of `layers` that the scan has, cached in `scratch_directory`."""
        scratch_directory.mkdir(parents=True, exist_ok=True)
        paths = {layer: scratch_directory / f"{layer}.rrd" for layer in layers if layer in self._layers}
        for layer, path in paths.items():
            if not path.exists():
                partial_path = path.with_suffix(".part")
                with translate_catalog_errors(self._name):
                    chunks = self._store.stream().filter(content=_ENTITIES_BY_LAYER[layer])
                    write_layer(partial_path, self._segment, chunks)
                partial_path.replace(path)
        return {layer: (path, f"{self._name} ({layer})") for layer, path in paths.items()}


def _parse_address(uri: str) -> str:
    parts = urlsplit(uri)
    return f"{parts.scheme}://{parts.netloc}"


def _find_dataset(uri: str) -> DatasetEntry:
    """Return the dataset at `/dataset/ID`, `/entry/ID`, `/dataset/NAME` or `/NAME`; without a path, the only one."""
    with translate_catalog_errors(uri):
        address = _parse_address(uri)
        path = urlsplit(uri).path.strip("/")
        datasets = {dataset.name: dataset for dataset in CatalogClient(address).datasets()}
    is_root = path in ("", "catalog")
    name_or_id = unquote(path.removeprefix("dataset/").removeprefix("entry/"))
    matches = [
        dataset
        for name, dataset in datasets.items()
        if is_root or name_or_id == name or name_or_id.lower() == str(dataset.id).lower()
    ]
    if len(matches) == 1:
        return matches[0]
    if not datasets:
        raise InputError(f"{uri}: the catalog has no dataset", "register the scans, which every restart requires")
    cause = "the catalog has several datasets" if is_root else "the catalog has no such dataset"
    raise InputError(f"{uri}: {cause}", f"pass {address}/dataset/NAME with one of: {', '.join(sorted(datasets))}")


@contextmanager
def translate_catalog_errors(name: str) -> Iterator[None]:
    """Re-raise the catalog client's exceptions as `InputError` or `TransientError` about the URL `name`."""
    try:
        yield
    except Exception as error:  # the query engine raises plain exceptions
        if isinstance(error, InputError | TransientError) or is_disk_full(error):
            raise
        cause = str(error).partition("\n")[0]  # the rest is headers and trace ids
        if isinstance(error, NotFoundError | PermissionError | ValueError):
            raise InputError(
                f"{name}: {cause}", "check the URL, and RERUN_DB_TOKEN if the catalog needs one"
            ) from error
        raise TransientError(f"{name}: {cause}", "try again once the catalog is running") from error
