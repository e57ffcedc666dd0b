"""The layer files of a published segment, as a catalog requires them: local, intact, and all from the same run."""

from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from pydantic import ValidationError

from splatlabel.common.errors import InputError, SplatlabelError, TransientError
from splatlabel.common.pipeline.artifacts import PublishResult
from splatlabel.common.pipeline.records import Manifest, RunRequest, StoredFile
from splatlabel.common.pipeline.supersessions import list_superseded_segments
from splatlabel.common.rrd.reader import LayerFile
from splatlabel.common.scan.source import STORED_LAYER_NAMES, Source, get_file_sizes
from splatlabel.common.storage.archive import ReadableStore, open_uri
from splatlabel.common.storage.keys import get_layer_directory, get_record_key
from splatlabel.common.storage.store import Store

SCORES_LAYER = "evaluation"
"""The small layer whose properties are a segment's scores and flags."""
LAYER_PROPERTY_PREFIX = "/__properties/layer_"
"""Followed by a derived layer's name, the entity path of the property with its run's fingerprint."""


class PublishInProgressError(TransientError):
    """A layer file does not match the manifest, because `publish` is running or was interrupted."""


class MissingLayersError(InputError):
    """A segment is usable, but some of its layers are omitted."""


class NotPublishedError(InputError):
    """A segment has no `publish` manifest."""


@dataclass(frozen=True, kw_only=True)
class LayerFileGroup:
    """Layers that are registered together or not at all."""

    layer_names: Collection[str]
    download_bytes: int
    """0 for local files, which are not copied."""
    fetch_files: Callable[[Path], dict[str, Path]]
    """Takes the download directory, and returns the validated local file of each layer."""


@dataclass(frozen=True, kw_only=True)
class PublishedSegment:
    """A segment as its `publish` manifest describes it."""

    store: Store
    segment: str
    fingerprint: str
    layers: Mapping[str, StoredFile]
    """The derived layers, by name."""

    def get_derived_layers(self, layer_names: Collection[str]) -> LayerFileGroup:
        """Return those of `layer_names` that are derived layers of this segment."""
        files = {name: file for name, file in self.layers.items() if name in layer_names}

        def fetch_files(download_directory: Path) -> dict[str, Path]:
            return {name: self._fetch_derived_layer(name, download_directory) for name in files}

        download_bytes = 0 if self.store.is_local else sum(file.size for file in files.values())
        return LayerFileGroup(layer_names=list(files), download_bytes=download_bytes, fetch_files=fetch_files)

    def load_source(self) -> Source:
        if (request := RunRequest.load(self.store, self.segment, "request")) is None:
            url = self.store.get_url(get_record_key(self.segment, "request"))
            raise InputError(f"{url}: the file is missing", "run the segment again")
        return request.source

    def get_source_layers(
        self, layer_names: Collection[str] = (), *, local_only: bool = False
    ) -> LayerFileGroup | None:
        """Return the source layers among `layer_names`, or all of them if it is empty.

        With `local_only`, return None if they need a download. Every failure, here or in `fetch_files`, is raised as
        `MissingLayersError`.
        """

        def is_requested(name: str) -> bool:
            return not layer_names or name in layer_names

        with _translate_source_errors():
            source = self.load_source()
            if local_only and "://" in source.uri and not source.is_export:
                return None
            if source.kind == "catalog":
                return self._get_catalog_layers(source, list(filter(is_requested, STORED_LAYER_NAMES)))
            source_store, keys = self._locate_source_layers(source)
            group = self._get_stored_layers(source_store, {name: keys[name] for name in filter(is_requested, keys)})
        return None if local_only and group.download_bytes else group

    def has_matching_sizes(self, files: Mapping[str, Path]) -> bool:
        """Return whether the derived layers in `files` have the manifest's sizes: a cheap check for replacement."""
        expected_sizes = {path: self.layers[name].size for name, path in files.items() if name in self.layers}
        return all(path.is_file() and path.stat().st_size == size for path, size in expected_sizes.items())

    def _locate_source_layers(self, source: Source) -> tuple[ReadableStore, dict[str, str]]:
        """Return the store with the source layers, and their keys by layer. `ingest` writes those of an export."""
        if not source.is_export:
            return open_uri(source.uri), {name: source.get_file_key(name) for name in source.get_layer_urls()}
        manifest = Manifest.load(self.store, self.segment, "ingest")
        return self.store, {name: file.key for name, file in manifest.files.items()} if manifest else {}

    def _get_stored_layers(self, source_store: ReadableStore, keys: dict[str, str]) -> LayerFileGroup:
        def fetch_files(download_directory: Path) -> dict[str, Path]:
            directory = download_directory / "source" / self.segment
            with _translate_source_errors():
                return {name: self._fetch_source_layer(source_store, key, directory) for name, key in keys.items()}

        download_bytes = 0 if source_store.is_local else sum(get_file_sizes(source_store, list(keys.values())).values())
        return LayerFileGroup(layer_names=list(keys), download_bytes=download_bytes, fetch_files=fetch_files)

    def _get_catalog_layers(self, source: Source, layer_names: list[str]) -> LayerFileGroup:
        def fetch_files(download_directory: Path) -> dict[str, Path]:
            with _translate_source_errors():
                downloads = source.fetch_layers(layer_names, download_directory / "source" / self.segment)
            return {name: path for name, (path, _) in downloads.items()}

        # A catalog does not report sizes in advance. The derived layers are somewhat larger than the source layers.
        estimated_bytes = sum(file.size for file in self.layers.values())
        return LayerFileGroup(layer_names=layer_names, download_bytes=estimated_bytes, fetch_files=fetch_files)

    def _fetch_derived_layer(self, name: str, download_directory: Path) -> Path:
        """Return the local file of layer `name`, after checking that it belongs to the manifest's run."""
        key = self.layers[name].key
        path = self.store.fetch(key, download_directory)
        url = self.store.get_url(key)
        remedy = "if `publish` is not running, run the segment again"
        if path is None or not self.has_matching_sizes({name: path}):
            raise PublishInProgressError(f"{url}: the file is missing, or its size differs from publish.json", remedy)
        properties = LayerFile(path, name=url).read_static(LAYER_PROPERTY_PREFIX + name)
        if properties.get("fingerprint") != [self.fingerprint]:
            raise PublishInProgressError(f"{url}: its fingerprint differs from publish.json", remedy)
        return path

    def _fetch_source_layer(self, source_store: ReadableStore, key: str, download_directory: Path) -> Path:
        """Return the validated local file of `key`.

        A catalog would accept a truncated file, and would create a new segment for another recording id.
        """
        path = source_store.fetch(key, download_directory)
        url = source_store.get_url(key)
        if path is None:
            raise InputError(f"{url}: the file is missing", "restore it, or run the segment again")
        if (recording_id := LayerFile(path, name=url).recording_id) != self.segment:
            raise InputError(
                f"{url}: its recording id is {recording_id!r}, not {self.segment!r}", "restore the scan's original file"
            )
        return path


def read_published_segment(store: Store, segment: str) -> PublishedSegment:
    manifest = Manifest.load(store, segment, "publish")
    if manifest is None or manifest.skipped:
        raise NotPublishedError(
            f"segment {segment} has no labels in {store.uri} yet", "check the id, or see `splatlabel status`"
        )
    try:
        layers = {name: manifest.files[name] for name in manifest.parse_result(PublishResult).layers}
    except (ValidationError, KeyError) as error:
        url = store.get_url(get_record_key(segment, "publish"))
        raise InputError(f"{url}: damaged", "delete it and run the segment again") from error
    return PublishedSegment(store=store, segment=segment, fingerprint=manifest.fingerprint, layers=layers)


def get_published_version_tags(store: Store, named_segments: Collection[str] = ()) -> dict[str, str]:
    """Return, by labelled segment, a tag that changes when it is republished. One S3 request lists 1,000 segments.

    A superseded segment is omitted unless it is among `named_segments`.
    """
    omitted_segments = set(list_superseded_segments(store)).difference(named_segments)
    version_tags = store.get_version_tags(get_layer_directory(SCORES_LAYER))
    segment_tags = {name.removesuffix(".rrd"): tag for name, tag in version_tags.items() if name.endswith(".rrd")}
    return {segment: tag for segment, tag in segment_tags.items() if segment not in omitted_segments}


@contextmanager
def _translate_source_errors() -> Iterator[None]:
    """Convert failures to `MissingLayersError`, because the labels are usable without the source."""
    try:
        yield
    except SplatlabelError as error:
        raise MissingLayersError(f"source layers are omitted: {error.cause}", error.remedy) from error
