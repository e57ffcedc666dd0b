"""Discovery of scans that are already stored as source layers.

`segment_ids` only reduces the number of requests: a result may contain other scans too. A scan that lacks a layer is
still returned, so that it is reported instead of silently omitted.
"""

import re
import tempfile
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from splatlabel.common.errors import InputError
from splatlabel.common.scan.source import CATALOG_SCHEMES, SOURCE_LAYERS, STORED_LAYER_NAMES, Source, get_file_sizes
from splatlabel.common.storage.archive import ReadableStore, is_archive, open_uri
from splatlabel.common.storage.store import DirectoryListing

_SOURCE_LAYER_NAMES = [name for layer in SOURCE_LAYERS for name in STORED_LAYER_NAMES[layer]]
_UNUSED_LAYER_NAMES = ["imu", "gt", "arkit_mesh", "gt_boxes"]
_ALL_LAYER_NAMES = [name for names in STORED_LAYER_NAMES.values() for name in names] + _UNUSED_LAYER_NAMES
_VIDEO_ID_PATTERN = re.compile(r"[0-9]{8}")
_MAX_DIRECT_LOOKUPS = 20  # for more segments, a listing takes fewer requests


def find_scans_without_listing(uri: str, segment_ids: Sequence[str] = ()) -> list[Source] | None:
    """Return the scans of a catalog or layer file, or `segment_ids` of a remote corpus; None if `uri` needs listing."""
    if uri.startswith(CATALOG_SCHEMES):
        from splatlabel.common.rrd import catalog  # imports Rerun, which listing a corpus does not need

        dataset_uri, segments = catalog.list_catalog_segments(uri)
        return [Source(kind="catalog", uri=dataset_uri, segment=segment) for segment in segments]
    if uri.endswith(".rrd"):
        return _find_scan_of_layer_file(uri)
    unique_ids = list(dict.fromkeys(segment_ids))
    if not 0 < len(unique_ids) <= _MAX_DIRECT_LOOKUPS:
        return None
    store = open_uri(uri)
    if store.max_concurrent_requests == 1:
        return None
    scans = _probe_layer_directories(store, unique_ids) or _probe_scan_directories(store, unique_ids)
    return scans if len(scans) == len(unique_ids) else None


def find_scans_in_directory(
    store: ReadableStore, entries: DirectoryListing, segment_ids: Sequence[str] = ()
) -> list[Source]:
    """Return the scans of a directory that is one scan, or a corpus in either layout. `entries` is its listing."""
    if any(entries.get(f"{name}.rrd") is not None for name in _ALL_LAYER_NAMES):
        return [_create_scan_source(store)]
    subdirectories = [name for name, size in entries.items() if size is None]
    scans = _list_per_layer_corpus(store, subdirectories, list(dict.fromkeys(segment_ids)))
    return scans or _list_per_scan_corpus(store, entries, set(segment_ids))


def _list_per_layer_corpus(store: ReadableStore, subdirectories: list[str], segment_ids: list[str]) -> list[Source]:
    """Return the scans of a corpus with the layout `<layer>/<segment>.rrd`."""
    layers = [name for name in _SOURCE_LAYER_NAMES if name in subdirectories and name != "depth"]
    if layers and len(segment_ids) <= _MAX_DIRECT_LOOKUPS and (scans := _probe_layer_directories(store, segment_ids)):
        return scans
    sizes = Counter[str]()
    for layer in layers:
        sizes.update(_list_layer_sizes(store, layer))
    # Exports also have a `depth` directory, so it is listed only after another layer has identified a corpus.
    if sizes and "depth" in subdirectories:
        sizes.update(_list_layer_sizes(store, "depth"))
    return _create_corpus_sources(store, sizes)


def _list_layer_sizes(store: ReadableStore, layer: str) -> dict[str, int]:
    return {name.removesuffix(".rrd"): size for name, size in store.list_sizes(layer).items() if name.endswith(".rrd")}


def _list_per_scan_corpus(store: ReadableStore, entries: DirectoryListing, segment_ids: set[str]) -> list[Source]:
    """Return the scans of a corpus with the layout `<segment>/<layer>.rrd`, without listing every scan's directory.

    The result is empty if the directory may contain other captures as well.
    """
    names = [name for name, size in entries.items() if (size is None and name != "blueprints") or is_archive(name)]
    if segment_ids and segment_ids <= set(names):
        names = sorted(segment_ids)
    if not names or not all(map(_VIDEO_ID_PATTERN.fullmatch, names)) or not _probe_scan_directories(store, names[:1]):
        return []
    scans = {source.segment: [source] for source in _probe_scan_directories(store, names)}
    for name in names:
        if name not in scans:
            scans[name] = find_scans_in_directory(store.get_subdirectory(name), store.list_entries(name))
    return [source for name in names for source in scans[name]] if all(scans.values()) else []


def _probe_layer_directories(store: ReadableStore, segment_ids: Sequence[str]) -> list[Source]:
    """Return the scans among `segment_ids` that have any `<layer>/<segment>.rrd`."""
    segment_by_key = {
        Source(kind="corpus", uri=store.uri, segment=segment).get_file_key(name): segment
        for segment in segment_ids
        for name in _SOURCE_LAYER_NAMES
    }
    sizes = Counter[str]()
    for key, size in get_file_sizes(store, list(segment_by_key)).items():
        sizes[segment_by_key[key]] += size
    return _create_corpus_sources(store, sizes)


def _probe_scan_directories(store: ReadableStore, segment_ids: Sequence[str]) -> list[Source]:
    """Return the scans among `segment_ids` that have `<segment>/base.rrd`."""
    existing_keys = get_file_sizes(store, [f"{segment}/base.rrd" for segment in segment_ids])
    segments = [key.partition("/")[0] for key in existing_keys]
    return [Source(kind="scan", uri=store.get_url(segment), segment=segment) for segment in segments]


def _create_corpus_sources(store: ReadableStore, size_by_segment: Mapping[str, int]) -> list[Source]:
    return [
        Source(kind="corpus", uri=store.uri, segment=segment, size_bytes=size)
        for segment, size in sorted(size_by_segment.items())
    ]


def _create_scan_source(store: ReadableStore) -> Source:
    # Copying and zipping change a directory's name, so the name is preferred only if it is a video id.
    segment = store.uri.rsplit("/", 1)[-1]
    if not _VIDEO_ID_PATTERN.fullmatch(segment):
        segment = _read_recording_id(store) or re.sub(r"\W", "_", segment)
    return Source(kind="scan", uri=store.uri, segment=segment)


def _read_recording_id(store: ReadableStore) -> str | None:
    """Return the recording id from a small layer. An unreadable layer is reported later, when the scan is read."""
    from splatlabel.common.rrd.reader import LayerFile

    with tempfile.TemporaryDirectory(prefix="splatlabel-") as scratch_directory:
        for key in ("base.rrd", "calibration.rrd"):
            with suppress(InputError):
                if path := store.fetch(key, Path(scratch_directory)):
                    return LayerFile(path).recording_id
    return None


def _find_scan_of_layer_file(uri: str) -> list[Source] | None:
    directory_uri, _, file_name = uri.rpartition("/")
    store = open_uri(directory_uri or "/")
    if store.get_size(file_name) is None:
        return None
    stem = file_name.removesuffix(".rrd")
    if stem in _ALL_LAYER_NAMES:
        return [_create_scan_source(store)]
    corpus_uri, _, layer = directory_uri.rpartition("/")
    return [Source(kind="corpus", uri=corpus_uri, segment=stem)] if layer in _ALL_LAYER_NAMES else []
