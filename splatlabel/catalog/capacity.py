"""The number of layers that this process can keep registered."""

import os
import resource
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

RESERVED_FILE_DESCRIPTORS = 160
"""For store and client connections, and for a segment's new files while its old ones are still open."""
_BYTES_PER_LAYER = 400_000
"""The server's memory use, once the segment table has been read."""
_CGROUP_MEMORY_LIMIT_PATH = Path("/sys/fs/cgroup/memory.max")


@dataclass(frozen=True, kw_only=True)
class ResourceLimit:
    description: str
    """A noun phrase with the limit's value, for an error's cause."""
    remedy: str
    """How to raise the limit."""


@dataclass(frozen=True, kw_only=True)
class LayerCapacity:
    max_layers: int
    limit: ResourceLimit
    """The limit that determines `max_layers`."""


def acquire_capacity() -> LayerCapacity:
    """Raise the soft limit on open files to the hard limit, and return the resulting capacity.

    The server keeps one file open for each layer.
    """
    _, max_open_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max_open_files, max_open_files))
    file_capacity = LayerCapacity(
        max_layers=max(0, max_open_files - RESERVED_FILE_DESCRIPTORS),
        limit=ResourceLimit(
            description=f"the hard limit of {max_open_files:,} open files", remedy="raise `ulimit -Hn`"
        ),
    )
    memory_bytes = _get_memory_limit_bytes()
    memory_capacity = LayerCapacity(
        max_layers=memory_bytes // 2 // _BYTES_PER_LAYER,
        limit=ResourceLimit(description=f"half of the {memory_bytes / 2**30:.1f} GiB of memory", remedy="add memory"),
    )
    return min(file_capacity, memory_capacity, key=lambda capacity: capacity.max_layers)


def _get_memory_limit_bytes() -> int:
    physical_bytes = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    with suppress(OSError, ValueError):  # the file contains "max" if the cgroup has no limit
        return min(physical_bytes, int(_CGROUP_MEMORY_LIMIT_PATH.read_text()))
    return physical_bytes
