"""Registration of a store's segments in a catalog that is already running (`--catalog`)."""

from collections.abc import Collection, Mapping, Sequence
from itertools import batched
from pathlib import Path
from urllib.parse import unquote, urlsplit

from rerun.catalog import CatalogClient, DatasetEntry

from splatlabel.catalog import request_queue
from splatlabel.catalog.address import DEFAULT_DATASET, CatalogAddress
from splatlabel.catalog.layer_files import MissingLayersError, read_published_segment
from splatlabel.catalog.registration import (
    REGISTRATION_BATCH_SIZE,
    SegmentRegistration,
    get_layer_urls,
    list_derived_layers,
    register_layers,
)
from splatlabel.catalog.sync import SegmentErrors
from splatlabel.common.errors import InputError, SplatlabelError
from splatlabel.common.pipeline.supersessions import get_successors, read_supersessions
from splatlabel.common.progress import log
from splatlabel.common.rrd.catalog import translate_catalog_errors
from splatlabel.common.scan.source import SOURCE_LAYERS
from splatlabel.common.storage.store import Store


class CatalogRegistrar:
    """A client of `splatlabel serve`, or of a plain Rerun catalog that can open the store's files."""

    def __init__(self, address: CatalogAddress, store: Store) -> None:
        """Connect to `address`. Raise an error if the catalog is unreachable or cannot read `store`."""
        self._address = address
        self._store = store
        with translate_catalog_errors(address.server):
            self._client = CatalogClient(address.server)
            served_uri = request_queue.get_served_store_uri(self._client)
        self._is_serving_store = served_uri == store.uri and address.dataset == DEFAULT_DATASET
        if not self._is_serving_store and not store.is_local:
            if served_uri:
                cause = f"it serves {served_uri} as `{DEFAULT_DATASET}`"
            else:
                cause = "a plain catalog reads only local files"
            raise InputError(f"{address.server}: {cause}", f"pass the URL that `splatlabel serve {store.uri}` prints")

    def register_segments(self, segments: Sequence[str], *, evict_others: bool = False) -> SegmentErrors:
        """Register `segments`, and return the errors of those that are not completely registered.

        With `evict_others`, a `splatlabel serve` that is at capacity evicts other segments' layers.
        """
        with translate_catalog_errors(self._address.server):
            if self._is_serving_store:
                return request_queue.request_registration(self._client, segments, evict_others=evict_others)
            dataset = self._client.create_dataset(self._address.dataset, exist_ok=True)
        errors: SegmentErrors = {}
        for batch in batched(segments, REGISTRATION_BATCH_SIZE):
            layer_urls = get_layer_urls(dataset, batch)
            registrations = (
                self._prepare_registration(dataset, segment, layer_urls.get(segment, {}), errors) for segment in batch
            )
            register_layers(dataset, list(filter(None, registrations)))
        self._unregister_predecessors(dataset, segments)
        return errors

    def register_segment(self, segment: str) -> None:
        """Register `segment`. Omitted layers are logged as a warning, and any other error is raised."""
        error = self.register_segments([segment]).get(segment)
        if isinstance(error, MissingLayersError):
            log.warning("warning: %s: %s", segment, error)
        elif error:
            raise error
        log.info("  registered in %s", self._address.url)

    def _unregister_predecessors(self, dataset: DatasetEntry, segments: Sequence[str]) -> None:
        """Remove the exports that `segments` supersede, since a plain catalog does not watch the store."""
        for predecessor, successor in get_successors(read_supersessions(self._store)).items():
            is_replaced = successor in segments and predecessor not in segments
            if is_replaced and (derived_layers := list_derived_layers(dataset, predecessor)):
                layers = [*derived_layers, *SOURCE_LAYERS]
                register_layers(dataset, [SegmentRegistration(segment=predecessor, files={}, previous_layers=layers)])

    def _prepare_registration(
        self, dataset: DatasetEntry, segment: str, registered_urls: Mapping[str, str], errors: SegmentErrors
    ) -> SegmentRegistration | None:
        """Collect the local files of `segment`, which the catalog opens itself. Add any failure to `errors`.

        `registered_urls` has the segment's layers that are already in `dataset`. Foreign ones are never replaced.
        """
        previous_layers = list_derived_layers(dataset, segment)
        files: dict[str, Path] = {}
        unused_download_directory = Path()
        try:
            published = read_published_segment(self._store, segment)
            self._require_no_foreign_layer(segment, published.layers, registered_urls.keys() - previous_layers)
            files = published.get_derived_layers(published.layers).fetch_files(unused_download_directory)
            if source_layers := published.get_source_layers(local_only=True):
                source_files = source_layers.fetch_files(unused_download_directory)
                # Source layers have no marker, so one that is registered from another file stays.
                files |= {
                    name: path
                    for name, path in source_files.items()
                    if _is_replaceable(registered_urls.get(name), path)
                }
            elif published.load_source().kind != "catalog":  # a source catalog already has these layers
                raise MissingLayersError(
                    "source layers are omitted: a plain catalog cannot read remote or zipped files",
                    "use `splatlabel serve` as the catalog",
                )
        except SplatlabelError as error:
            errors[segment] = error
        if not files:
            return None
        return SegmentRegistration(segment=segment, files=files, previous_layers=previous_layers)

    def _require_no_foreign_layer(self, segment: str, layers: Collection[str], foreign_layers: Collection[str]) -> None:
        for layer in layers:
            if layer in foreign_layers:
                raise InputError(
                    f"{self._address.url}: `{layer}` of {segment} would be replaced, but it is not splatlabel's layer",
                    "unregister it, or add /NAME to the URL for another dataset",
                )


def _is_replaceable(registered_url: str | None, path: Path) -> bool:
    """Return whether `registered_url` is None, or names `path` or a local file that no longer exists."""
    if registered_url is None:
        return True
    if not registered_url.startswith("file:"):
        return False
    registered_path = Path(unquote(urlsplit(registered_url).path))
    return not registered_path.exists() or registered_path.samefile(path)
