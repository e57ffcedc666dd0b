"""Accounting of a server's registered layers against its resource limits."""

from collections.abc import Collection
from dataclasses import dataclass
from enum import IntEnum

from splatlabel.catalog.capacity import LayerCapacity, ResourceLimit
from splatlabel.catalog.layer_files import PublishedSegment


class LoadPolicy(IntEnum):
    """Which layers of a segment to register. Each policy includes the ones before it."""

    SCORES_ONLY = 0
    LOCAL_LAYERS = 1
    """Also the layers that need no download."""
    ALL_LAYERS = 2
    """Every layer, if capacity remains."""
    EVICT_OTHERS = 3
    """Every layer, evicting the layers of the least recently requested segments if necessary."""


@dataclass(frozen=True, kw_only=True)
class CacheEntry:
    """A registered segment."""

    published: PublishedSegment
    layers: Collection[str]
    load_policy: LoadPolicy
    is_complete: bool = True
    """Whether `layers` includes every layer that `load_policy` requests."""
    downloaded_bytes: int = 0
    """Excludes the scores layer, which is small and never evicted."""

    @property
    def evictable_layer_count(self) -> int:
        """The number of layers besides the scores layer."""
        return len(self.layers) - 1


class LayerCache:
    """The registered segments, with running totals of their layers and downloads."""

    def __init__(self, capacity: LayerCapacity, *, max_download_bytes: float) -> None:
        self.capacity = capacity
        self.max_download_bytes = max_download_bytes
        self.entries: dict[str, CacheEntry] = {}
        """By segment, least recently set first."""
        self.expected_segments: set[str] = set()
        """The segments for whose scores layer capacity is reserved, whether or not they are registered."""
        self._evictable_layer_count = 0
        self._downloaded_bytes = 0

    def set_entry(self, segment: str, entry: CacheEntry | None) -> None:
        """Replace the entry of `segment` and make it the most recent, or remove it if `entry` is None."""
        if previous_entry := self.entries.pop(segment, None):
            self._evictable_layer_count -= previous_entry.evictable_layer_count
            self._downloaded_bytes -= previous_entry.downloaded_bytes
        if entry:
            self._evictable_layer_count += entry.evictable_layer_count
            self._downloaded_bytes += entry.downloaded_bytes
            self.entries[segment] = entry

    def get_exceeded_limit(self, *, layer_count: int = 0, download_bytes: int = 0) -> ResourceLimit | None:
        """Return the limit that `layer_count` more layers and `download_bytes` more bytes would exceed, if any."""
        if len(self.expected_segments) + self._evictable_layer_count + layer_count > self.capacity.max_layers:
            return self.capacity.limit
        if download_bytes and self._downloaded_bytes + download_bytes > self.max_download_bytes:
            description = f"the cache size of {self.max_download_bytes / 1e9:g} GB"
            return ResourceLimit(description=description, remedy="raise --cache-gb")
        return None

    def find_eviction_candidate(self, *, exclude: Collection[str] = ()) -> str | None:
        """Return the least recently set segment that has evictable layers and is not in `exclude`."""
        for segment, entry in self.entries.items():
            if entry.evictable_layer_count > 0 and segment not in exclude:
                return segment
        return None
