"""Synchronisation of a catalog's dataset with a store.

Every segment has its scores layer. Its other layers depend on its `LoadPolicy` and on the remaining capacity.
"""

import tempfile
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from itertools import batched
from pathlib import Path

from rerun.catalog import DatasetEntry

from splatlabel.catalog.layer_cache import CacheEntry, LayerCache, LoadPolicy
from splatlabel.catalog.layer_files import (
    SCORES_LAYER,
    LayerFileGroup,
    MissingLayersError,
    PublishedSegment,
    PublishInProgressError,
    read_published_segment,
)
from splatlabel.catalog.registration import REGISTRATION_BATCH_SIZE, SegmentRegistration, register_layers
from splatlabel.common.concurrency import parallel_map
from splatlabel.common.errors import InputError, SplatlabelError, TransientError
from splatlabel.common.progress import log, track
from splatlabel.common.storage.store import Store

type SegmentErrors = dict[str, SplatlabelError]
"""By segment id."""


@dataclass(frozen=True, kw_only=True)
class _PendingRegistration:
    """A segment whose layer files are being collected."""

    published: PublishedSegment
    load_policy: LoadPolicy
    download_directory: Path
    files: dict[str, Path]
    """By layer name."""

    @property
    def segment(self) -> str:
        return self.published.segment

    def to_cache_entry(self, *, is_complete: bool = False) -> CacheEntry:
        downloaded_bytes = sum(
            path.stat().st_size
            for name, path in self.files.items()
            if name != SCORES_LAYER and path.is_relative_to(self.download_directory)
        )
        return CacheEntry(
            published=self.published,
            layers=list(self.files),
            load_policy=min(self.load_policy, LoadPolicy.ALL_LAYERS),  # eviction applies to one request only
            is_complete=is_complete,
            downloaded_bytes=downloaded_bytes,
        )


class CatalogSync:
    """Registers and unregisters segments, and keeps `layer_cache` consistent with `dataset`."""

    def __init__(
        self, store: Store, dataset: DatasetEntry, layer_cache: LayerCache, *, layer_names: Collection[str] = ()
    ) -> None:
        """Register only `layer_names` and the scores layer, or every layer if `layer_names` is empty."""
        self.store = store
        self.dataset = dataset
        self.layer_cache = layer_cache
        self._layer_names = layer_names

    def sync_segments(self, segments: Sequence[str], load_policy: LoadPolicy) -> SegmentErrors:
        """Register the current version of `segments`. None of them is evicted in favour of another."""
        errors: SegmentErrors = {}
        pinned_segments = set(segments)
        batches = self._split_into_batches(segments, load_policy)
        for batch in track(batches, "register", len(batches)):
            # The server keeps each file open, so a download is unlinked now and its space is freed with its layer.
            with tempfile.TemporaryDirectory(prefix="splatlabel-", ignore_cleanup_errors=True) as download_directory:
                pending_batch = self._prepare_batch(batch, load_policy, Path(download_directory), errors)
                self._register_batch(self._reserve_capacity(pending_batch, errors), pinned_segments, errors)
        return errors

    def unregister_segment(self, segment: str, *, keep_scores: bool = False) -> None:
        entry = self.layer_cache.entries[segment]
        removed_layers = [name for name in entry.layers if name != SCORES_LAYER or not keep_scores]
        register_layers(self.dataset, [SegmentRegistration(segment=segment, files={}, previous_layers=removed_layers)])
        scores_entry = CacheEntry(published=entry.published, layers=[SCORES_LAYER], load_policy=LoadPolicy.SCORES_ONLY)
        self.layer_cache.set_entry(segment, scores_entry if keep_scores else None)

    def _split_into_batches(self, segments: Sequence[str], load_policy: LoadPolicy) -> list[Sequence[str]]:
        """Batch the new segments, and give each segment that replaces or evicts layers a separate batch.

        Old files stay open until new ones replace them, and the reserved file descriptors cover only one segment.
        """
        single_batches = {
            segment: [segment]
            for segment in segments
            if segment in self.layer_cache.entries or load_policy == LoadPolicy.EVICT_OTHERS
        }
        new_segments = (segment for segment in segments if segment not in single_batches)
        return [*single_batches.values(), *batched(new_segments, REGISTRATION_BATCH_SIZE)]

    def _prepare_batch(
        self, segments: Sequence[str], load_policy: LoadPolicy, download_directory: Path, errors: SegmentErrors
    ) -> list[_PendingRegistration]:
        """Fetch the scores layers, and return the segments whose registration is not up to date."""

        def prepare_segment(segment: str) -> _PendingRegistration | None:
            try:
                published = read_published_segment(self.store, segment)
                # Fetched even if the manifest is unchanged: it is written last, so a newer run may be in progress.
                files = published.get_derived_layers([SCORES_LAYER]).fetch_files(download_directory)
            except SplatlabelError as error:
                errors[segment] = error
                return None
            entry = self.layer_cache.entries.get(segment)
            if entry and _is_up_to_date(entry, published, load_policy):
                self.layer_cache.set_entry(segment, entry)  # moves it to the end of the eviction order
                return None
            return _PendingRegistration(
                published=published,
                load_policy=max(load_policy, entry.load_policy) if entry else load_policy,
                download_directory=download_directory,
                files=files,
            )

        results = parallel_map(prepare_segment, segments, max_workers=self.store.max_concurrent_requests)
        return list(filter(None, results))

    def _reserve_capacity(self, batch: list[_PendingRegistration], errors: SegmentErrors) -> list[_PendingRegistration]:
        """Return the part of `batch` whose scores layers fit. They take priority over other segments' image layers."""
        cache = self.layer_cache
        new_segments = [pending.segment for pending in batch if pending.segment not in cache.entries]
        rejected_segments = new_segments[cache.capacity.max_layers - len(cache.entries) :]
        limit = cache.capacity.limit
        errors |= dict.fromkeys(
            rejected_segments, InputError(f"the scan is omitted, as it would exceed {limit.description}", limit.remedy)
        )
        cache.expected_segments.update(new_segments)
        while cache.get_exceeded_limit() and self._evict_oldest_segment():
            pass
        return [pending for pending in batch if pending.segment not in rejected_segments]

    def _register_batch(
        self, batch: list[_PendingRegistration], pinned_segments: Collection[str], errors: SegmentErrors
    ) -> None:
        """Fetch the remaining layers of `batch` and register them. Restore the cache entries if that request fails."""
        previous_entries = {pending.segment: self.layer_cache.entries.get(pending.segment) for pending in batch}
        registrations = []
        for pending in batch:
            segment = pending.segment
            try:
                self._fetch_remaining_layers(pending, pinned_segments)
            except SplatlabelError as error:
                errors[segment] = error
            self.layer_cache.set_entry(segment, pending.to_cache_entry(is_complete=segment not in errors))
            previous_layers = entry.layers if (entry := previous_entries[segment]) else ()
            registrations.append(
                SegmentRegistration(segment=segment, files=pending.files, previous_layers=previous_layers)
            )
        try:
            register_layers(self.dataset, registrations)
        except SplatlabelError as error:
            for segment, entry in previous_entries.items():
                self.layer_cache.set_entry(segment, entry and replace(entry, is_complete=False))
                errors[segment] = TransientError(error.cause, error.remedy)
        else:
            self._unregister_replaced_segments(batch, errors)

    def _unregister_replaced_segments(self, batch: list[_PendingRegistration], errors: SegmentErrors) -> None:
        for pending in batch:
            if not pending.published.has_matching_sizes(pending.files):
                self.unregister_segment(pending.segment)
                errors[pending.segment] = PublishInProgressError(
                    "`publish` replaced its layers during registration", "try again when `publish` has finished"
                )

    def _fetch_remaining_layers(self, pending: _PendingRegistration, pinned_segments: Collection[str]) -> None:
        """Add the derived layers to `pending`, then the source layers. After an error it keeps those added so far."""
        if pending.load_policy == LoadPolicy.SCORES_ONLY:
            return
        published = pending.published
        derived_layers = published.get_derived_layers(set(self._layer_names or published.layers) - {SCORES_LAYER})
        try:
            self._add_layer_group(pending, derived_layers, pinned_segments)
        except PublishInProgressError as error:
            raise MissingLayersError(f"only the scores are registered: {error.cause}", error.remedy) from error
        local_only = pending.load_policy == LoadPolicy.LOCAL_LAYERS
        if source_layers := published.get_source_layers(self._layer_names, local_only=local_only):
            self._add_layer_group(pending, source_layers, pinned_segments)

    def _add_layer_group(
        self, pending: _PendingRegistration, group: LayerFileGroup, pinned_segments: Collection[str]
    ) -> None:
        cache = self.layer_cache
        entry = pending.to_cache_entry()
        cache.set_entry(pending.segment, entry)
        may_evict = (
            pending.load_policy == LoadPolicy.EVICT_OTHERS
            and entry.downloaded_bytes + group.download_bytes <= cache.max_download_bytes
        )
        layer_count = len(group.layer_names)
        while limit := cache.get_exceeded_limit(layer_count=layer_count, download_bytes=group.download_bytes):
            if not (may_evict and self._evict_oldest_segment(exclude=pinned_segments)):
                raise MissingLayersError(
                    f"layers are omitted, as they would exceed {limit.description}",
                    f"{limit.remedy}, or select fewer layers with --layer",
                )
        if group.download_bytes:
            log.info("%s: downloading %.0f MB", pending.segment, group.download_bytes / 1e6)
        pending.files.update(group.fetch_files(pending.download_directory))

    def _evict_oldest_segment(self, *, exclude: Collection[str] = ()) -> bool:
        """Reduce the least recently requested segment to its scores layer. Return whether there was one."""
        if (segment := self.layer_cache.find_eviction_candidate(exclude=exclude)) is None:
            return False
        log.info("%s: evicting all layers except the scores", segment)
        self.unregister_segment(segment, keep_scores=True)
        return True


def _is_up_to_date(entry: CacheEntry, published: PublishedSegment, load_policy: LoadPolicy) -> bool:
    return (
        entry.is_complete
        and entry.published.layers == published.layers
        and entry.load_policy >= min(load_policy, LoadPolicy.ALL_LAYERS)
    )
