"""`splatlabel serve`: a Rerun catalog server that is built from a store and synchronised with it."""

import ipaddress
import time
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import rerun as rr

from splatlabel.catalog import blueprint, capacity
from splatlabel.catalog.address import DEFAULT_DATASET, DEFAULT_HOST, DEFAULT_PORT
from splatlabel.catalog.layer_cache import LayerCache, LoadPolicy
from splatlabel.catalog.request_queue import RequestQueue
from splatlabel.catalog.sync import CatalogSync, SegmentErrors
from splatlabel.catalog.watcher import StoreWatcher
from splatlabel.common.errors import InputError, SplatlabelError
from splatlabel.common.pipeline import segment_listing
from splatlabel.common.pipeline.segment_ids import validate_segment_id
from splatlabel.common.progress import log
from splatlabel.common.rrd.catalog import translate_catalog_errors
from splatlabel.common.scan.source import STORED_LAYER_NAMES
from splatlabel.common.storage.store import Store

_REQUEST_POLL_INTERVAL_S = 0.3
_MAX_WARNINGS_PER_UPDATE = 5
_MAX_PORT = 65535


@dataclass(frozen=True, kw_only=True)
class ServeOptions:
    segments: Sequence[str] = ()
    """The segments to register. Empty selects all."""
    layers: Collection[str] = ()
    """The layers to register besides the scores layer. Empty selects all."""
    host: str = DEFAULT_HOST
    port: int = DEFAULT_PORT
    """0 selects a free port."""
    cache_gb: float = 20
    """The maximum size of the downloaded layers, excluding the scores layers."""
    interval_s: float = 10
    """The interval at which the store is polled."""

    def __post_init__(self) -> None:
        try:
            ipaddress.ip_address(self.host)
        except ValueError as error:
            raise InputError(
                f"--host {self.host}: not an IP address", "pass one such as 127.0.0.1 or 0.0.0.0"
            ) from error
        if not 0 <= self.port <= _MAX_PORT:
            raise InputError(f"--port {self.port}: out of range", f"pass 1 to {_MAX_PORT}, or 0 for a free port")
        if not self.cache_gb >= 0:  # negated so that NaN is rejected too
            raise InputError(f"--cache-gb {self.cache_gb:g}: out of range", "pass 0 or more")
        if not self.interval_s > 0:
            raise InputError(f"--interval {self.interval_s:g}: out of range", "pass a number of seconds above 0")
        for segment in self.segments:
            validate_segment_id(segment)


class CatalogServer:
    """A running server. The constructor registers the store's current segments."""

    def __init__(self, store: Store, server: rr.server.Server, options: ServeOptions) -> None:
        client = server.client()
        self.url = server.url()
        self.dataset = client.create_dataset(DEFAULT_DATASET)
        self._options = options
        self._request_queue = RequestQueue(client, store.uri)
        self._layer_cache = LayerCache(capacity.acquire_capacity(), max_download_bytes=options.cache_gb * 1e9)
        self._catalog_sync = CatalogSync(store, self.dataset, self._layer_cache, layer_names=options.layers)
        self._watcher = StoreWatcher(self._catalog_sync, options.segments)
        self._logged_messages: set[str] = set()
        self._layout = blueprint.ViewerLayout.from_layers(())
        self.poll_store()
        self._validate_requested_names()

    def poll_store(self) -> None:
        self._finish_update(self._watcher.sync_changes())

    def process_requests(self) -> None:
        with translate_catalog_errors(self.url):
            self._request_queue.process_requests(self._handle_request)

    def serve_forever(self) -> None:
        """Poll the store and the request queue until interrupted. A storage outage leaves the catalog unchanged."""
        interval_s = self._options.interval_s
        next_poll_s = time.monotonic() + interval_s
        while True:
            time.sleep(min(_REQUEST_POLL_INTERVAL_S, interval_s))
            try:
                if time.monotonic() >= next_poll_s:
                    try:
                        self.poll_store()
                    finally:
                        next_poll_s = time.monotonic() + interval_s
                self.process_requests()
            except SplatlabelError as error:
                self._log_once(f"warning: {error}")

    def _handle_request(self, segments: list[str], evict_others: bool) -> SegmentErrors:
        errors: SegmentErrors = {}
        for segment in segments:
            try:
                validate_segment_id(segment)
            except InputError as error:
                errors[segment] = error
        valid_segments = [segment for segment in dict.fromkeys(segments) if segment not in errors]
        policy = LoadPolicy.EVICT_OTHERS if evict_others else LoadPolicy.ALL_LAYERS
        self._watcher.retain_superseded_segments(valid_segments)
        errors |= self._catalog_sync.sync_segments(valid_segments, policy)
        self._finish_update(errors)
        return errors

    def _finish_update(self, errors: SegmentErrors) -> None:
        self._log_errors(errors)
        entries = self._layer_cache.entries.values()
        scores_only_count = sum(entry.evictable_layer_count == 0 for entry in entries)
        self._log_once(f"scans: {len(entries):,}; with only their scores: {scores_only_count:,}")
        self._update_blueprint({name for entry in entries for name in (*entry.published.layers, *entry.layers)})

    def _log_errors(self, errors: SegmentErrors) -> None:
        """Log one warning for each distinct error that has not been logged yet."""
        segments_by_message: defaultdict[str, list[str]] = defaultdict(list)
        for segment, error in errors.items():
            segments_by_message[str(error)].append(segment)
        warnings = [
            f"warning: {_summarise_segments(segments)}: {message}" for message, segments in segments_by_message.items()
        ]
        new_warnings = [warning for warning in warnings if warning not in self._logged_messages]
        for warning in new_warnings[:_MAX_WARNINGS_PER_UPDATE]:
            log.warning("%s", warning)
        if (suppressed_count := len(new_warnings) - _MAX_WARNINGS_PER_UPDATE) > 0:
            log.warning("warning: %d more warnings are not shown", suppressed_count)
        self._logged_messages.update(new_warnings)

    def _update_blueprint(self, layer_names: set[str]) -> None:
        if (layout := blueprint.ViewerLayout.from_layers(layer_names)) != self._layout:
            with translate_catalog_errors(self.url):
                blueprint.install_blueprint(self.dataset, layout)
            self._layout = layout

    def _validate_requested_names(self) -> None:
        """Warn of a `--segment` that is not published, and reject a `--layer` that no scan has."""
        entries = self._layer_cache.entries
        if unpublished := [segment for segment in self._options.segments if segment not in entries]:
            self._log_once(
                f"warning: {_summarise_segments(unpublished)}: not published yet; check the id, or wait for its run"
            )
        derived_layers = {name for entry in entries.values() for name in entry.published.layers}
        known_layers = derived_layers.union(*STORED_LAYER_NAMES.values())
        if entries and (unknown_layers := set(self._options.layers) - known_layers):
            raise InputError(
                f"--layer {min(unknown_layers)}: no scan has this layer",
                f"choose from {', '.join(sorted(known_layers))}",
            )

    def _log_once(self, message: str) -> None:
        if message not in self._logged_messages:
            self._logged_messages.add(message)
            log.info("%s", message)


@contextmanager
def serve_store(uri: str, options: ServeOptions) -> Iterator[CatalogServer]:
    """Start a server for the store at `uri`, and stop it on exit."""
    store = Store(uri)
    if store.is_local and not Path(store.uri).is_dir():
        error = segment_listing.make_not_a_store_error(uri)
        raise InputError(error.cause, f"{error.remedy}, or create the directory to wait for a run")
    with start_rerun_server(host=options.host, port=options.port) as server:
        if not ipaddress.ip_address(options.host).is_loopback:
            log.warning("warning: the catalog has no authentication; anyone who can connect to its port can use it")
        yield CatalogServer(store, server, options)


def start_rerun_server(*, host: str = DEFAULT_HOST, port: int = 0) -> rr.server.Server:
    try:
        return rr.server.Server(host=host, port=port, temporary=True)
    except ValueError as error:
        raise InputError(str(error), "pass another --port or --host") from error


def _summarise_segments(segments: list[str]) -> str:
    first, *others = segments
    return f"{first} and {len(others):,} more" if others else first
