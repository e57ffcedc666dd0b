"""Copying a scan's training subset: layers with only the images that the dataset reads, and an index of them.

No record of the run is copied, because requests, outcomes and manifests contain the paths of sources and weights.
"""

import tempfile
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from itertools import batched
from pathlib import Path, PurePosixPath

from rerun.chunk import Chunk

from splatlabel.common.errors import InputError
from splatlabel.common.layers import index
from splatlabel.common.layers.registry import INDEXED_IMAGE_NAMES, ImageSpec, Series, list_layers
from splatlabel.common.pipeline import segment_listing, supersessions
from splatlabel.common.pipeline.published_files import PublishedFiles
from splatlabel.common.rrd import writer
from splatlabel.common.storage import keys
from splatlabel.common.storage.store import Store
from splatlabel.stages.publish.blob_offsets import find_blob_offsets
from splatlabel.stages.publish.index import set_byte_ranges
from splatlabel.stages.publish.layers import make_version_chunk

type _ImagesByLayer = Mapping[str, list[ImageSpec]]

_READ_BATCH_SIZE = 64


def copy_scan_subset(
    store: Store, output: Store, segment: str, scan_index: index.ScanIndex, optional_parts: Collection[str]
) -> int:
    """Copy the scan to `output`, and return the number of bytes written, which is 0 if the copy was up to date.

    `optional_parts` may contain `ultrawide`, `per_frame` and `laser`.
    """
    if _is_labelled_in(output, segment):
        raise InputError(f"{output.uri}: it has the records of a run on {segment}", "choose another --out")
    subset = _make_subset_index(scan_index, optional_parts)
    images_by_layer = _group_images_by_layer(subset.summary)
    if _is_up_to_date(output, segment, subset.summary, images_by_layer):
        return 0
    index_key = keys.get_index_key(segment)
    with tempfile.TemporaryDirectory(prefix="splatlabel-") as scratch_directory:
        paths_by_key = {}
        for layer, images in images_by_layer.items():
            path = paths_by_key[keys.get_layer_key(layer, segment)] = Path(scratch_directory, layer)
            writer.write_layer(path, segment, _iter_layer_chunks(store, segment, scan_index, layer, images))
            blob_offsets = find_blob_offsets(path)
            for image in images:
                set_byte_ranges(subset.rows[image.series], image, blob_offsets)
        paths_by_key[index_key] = Path(scratch_directory, "index")
        subset.save(paths_by_key[index_key])
        byte_count = sum(path.stat().st_size for path in paths_by_key.values())
        _upload_files(output, segment, paths_by_key)
    return byte_count


def copy_supersessions(store: Store, output: Store) -> None:
    """Mirror the records that withhold a copied scan, or that decide its split. They contain only ids and hashes."""
    stored_segments = set(segment_listing.list_segments(store))
    copied_segments = stored_segments.intersection(segment_listing.list_segments(output))
    records = supersessions.read_supersessions(store)
    for segment in records.keys() | stored_segments.intersection(supersessions.list_superseded_segments(output)):
        record = records.get(segment, supersessions.Supersession())
        if {segment, record.successor} & copied_segments and not _is_labelled_in(output, segment):
            supersessions.update_supersession(output, segment, **record.model_dump(exclude={"format_version"}))


def _is_labelled_in(output: Store, segment: str) -> bool:
    """Return whether `output` is the store of a run on `segment`, whose full layers a subset must not replace."""
    return output.get_size(keys.get_record_key(segment, "request")) is not None


def _make_subset_index(scan_index: index.ScanIndex, optional_parts: Collection[str]) -> index.ScanIndex:
    """Return the index of the subset, with empty byte ranges."""
    image_layers: dict[Series, dict[str, str]] = {
        series: {name: layer for name, layer in layers.items() if name != "per_frame" or name in optional_parts}
        for series, layers in scan_index.summary.layers.items()
        if series == "wide" or series in optional_parts
    }
    rows = {series: scan_index.rows[series].copy() for series in image_layers}
    for series_rows in rows.values():
        series_rows[list(INDEXED_IMAGE_NAMES)] = 0
    return replace(
        scan_index,
        summary=scan_index.summary.model_copy(update={"layers": image_layers, "splat_crc": {}}),
        rows=rows,
        frame_names={series: [PurePosixPath(name).name for name in scan_index.frame_names[series]] for series in rows},
    )


def _group_images_by_layer(summary: index.IndexSummary) -> _ImagesByLayer:
    images_by_layer: dict[str, list[ImageSpec]] = {}
    for layer in list_layers(name for names in summary.layers.values() for name in names.values()):
        for image in layer.images:
            if summary.layers.get(image.series, {}).get(image.name) == layer.name:
                images_by_layer.setdefault(layer.name, []).append(image)
    return images_by_layer


def _is_up_to_date(output: Store, segment: str, summary: index.IndexSummary, layers: Collection[str]) -> bool:
    """Return whether `output` has an index with `summary`, and layers that extend to the end of its byte ranges."""
    index_key = keys.get_index_key(segment)
    with suppress(InputError):  # a damaged index is replaced
        existing = index.ScanIndex.parse(output.read(index_key) or b"", index_key)
        if existing.summary == summary:
            sizes = dict(
                zip(layers, output.get_sizes([keys.get_layer_key(name, segment) for name in layers]), strict=True)
            )
            return all(
                (rows[name]["offset"] + rows[name]["length"] <= (sizes[layer] or 0)).all()
                for series, rows in existing.rows.items()
                for name, layer in summary.layers[series].items()
            )
    return False


def _iter_layer_chunks(
    store: Store, segment: str, scan_index: index.ScanIndex, layer: str, images: list[ImageSpec]
) -> Iterator[Chunk]:
    yield make_version_chunk(layer, scan_index.summary.fingerprint)
    for image in images:
        blobs = _iter_blobs(store, keys.get_layer_key(layer, segment), scan_index.rows[image.series], image.name)
        yield from writer.make_image_chunks(image.entity, image.encoding, blobs)


def _iter_blobs(store: Store, key: str, rows: index.IndexRows, image_name: str) -> Iterator[tuple[int, bytes]]:
    """Yield `time_ns` and the verified image of each of `rows` that has one."""
    for batch in batched((row for row in rows if row[image_name]["length"]), _READ_BATCH_SIZE):
        blobs = index.read_images(store, [(key, row[image_name]) for row in batch])
        yield from zip((int(row["time_ns"]) for row in batch), blobs, strict=True)


def _upload_files(output: Store, segment: str, paths_by_key: Mapping[str, Path]) -> None:
    """Replace the scan's files. The index must be last, so that it exists only with the layers that it describes."""
    published_files = PublishedFiles(output, segment)
    published_files.reserve_keys(paths_by_key)
    output.remove(keys.get_index_key(segment))
    layer_keys = {keys.get_layer_key(layer.name, segment) for layer in list_layers(output.list_sizes(keys.LAYERS))}
    published_files.remove_owned_files(layer_keys - paths_by_key.keys())
    for key, path in paths_by_key.items():
        output.upload(path, key)
