"""Polling of a store for segments that are published, republished, superseded or removed."""

from collections.abc import Sequence

from splatlabel.catalog.layer_cache import LoadPolicy
from splatlabel.catalog.layer_files import NotPublishedError, get_published_version_tags
from splatlabel.catalog.sync import CatalogSync, SegmentErrors
from splatlabel.common.errors import InputError, TransientError
from splatlabel.common.pipeline.supersessions import list_superseded_segments

_RETRYABLE_ERRORS = (TransientError, NotPublishedError)
"""These end when the storage recovers, or when the manifest is written after its layers."""


class StoreWatcher:
    def __init__(self, catalog_sync: CatalogSync, requested_segments: Sequence[str] = ()) -> None:
        """Watch every segment, or only `requested_segments` and those that a client has had registered."""
        self._catalog_sync = catalog_sync
        self._layer_cache = catalog_sync.layer_cache
        self._requested_segments = requested_segments
        self._named_segments = set(requested_segments)
        self._initial_tags = self._list_version_tags()
        self._synced_tags: dict[str, str] = {}
        capacity = self._layer_cache.capacity
        if (segment_count := len(self._initial_tags)) > capacity.max_layers:
            raise InputError(
                f"{catalog_sync.store.uri}: {segment_count:,} scans need a layer each, "
                f"but only {capacity.max_layers:,} fit within {capacity.limit.description}",
                f"{capacity.limit.remedy}, or select fewer scans with --segments FILE",
            )

    def retain_superseded_segments(self, requested_segments: Sequence[str]) -> None:
        """Keep watching those of `requested_segments` that a client asked for although they are superseded."""
        self._named_segments.update(set(requested_segments) & {*list_superseded_segments(self._catalog_sync.store)})

    def sync_changes(self) -> SegmentErrors:
        """Apply the store's changes since the last call to the catalog."""
        tags = self._list_version_tags()
        for segment in self._layer_cache.entries.keys() - tags.keys():
            self._catalog_sync.unregister_segment(segment)
        self._layer_cache.expected_segments = set(tags)
        self._synced_tags = {segment: tag for segment, tag in self._synced_tags.items() if tags.get(segment) == tag}
        changed_tags = {segment: tag for segment, tag in tags.items() if segment not in self._synced_tags}
        errors: SegmentErrors = {}
        for policy in LoadPolicy:
            segments = [segment for segment, tag in changed_tags.items() if self._choose_policy(segment, tag) == policy]
            errors |= self._catalog_sync.sync_segments(segments, policy)
        self._synced_tags |= {
            segment: tag
            for segment, tag in changed_tags.items()
            if not isinstance(errors.get(segment), _RETRYABLE_ERRORS)
        }
        return errors

    def _list_version_tags(self) -> dict[str, str]:
        tags = get_published_version_tags(self._catalog_sync.store, self._named_segments)
        if not self._requested_segments:
            return tags
        watched_segments = [*self._requested_segments, *self._layer_cache.entries]
        return {segment: tags[segment] for segment in watched_segments if segment in tags}

    def _choose_policy(self, segment: str, version_tag: str) -> LoadPolicy:
        """Download a segment that existed at startup only on request, because a store can contain terabytes."""
        if self._requested_segments or self._initial_tags.get(segment) != version_tag:
            return LoadPolicy.ALL_LAYERS
        return LoadPolicy.LOCAL_LAYERS if self._catalog_sync.store.is_local else LoadPolicy.SCORES_ONLY
