"""Thread pools with bounded read-ahead."""

import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor

_MAX_DEFAULT_WORKERS = 16
_PENDING_ITEMS_PER_WORKER = 2


def get_cpu_count() -> int:
    """Return the number of usable cores, limited by `OMP_NUM_THREADS`: a pod's affinity has all of its node's."""
    affinity_count = len(os.sched_getaffinity(0))
    thread_limit = os.environ.get("OMP_NUM_THREADS", "")
    return min(affinity_count, int(thread_limit)) if thread_limit.isdecimal() and int(thread_limit) else affinity_count


def parallel_map[T, R](
    function: Callable[[T], R], items: Iterable[T], *, max_workers: int | None = None
) -> Iterator[R]:
    """Yield `function(item)` for each item in order, computed on `max_workers` threads (default: one per core).

    Unlike `Executor.map` on Python 3.12, it consumes `items` lazily, which bounds the memory in use.
    """
    max_workers = max_workers or min(_MAX_DEFAULT_WORKERS, get_cpu_count())
    with ThreadPoolExecutor(max_workers) as pool:
        pending: deque[Future[R]] = deque()
        for item in items:
            pending.append(pool.submit(function, item))
            if len(pending) > _PENDING_ITEMS_PER_WORKER * max_workers:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()


def sample_evenly[T](items: Sequence[T], limit: int) -> list[T]:
    """Return at most `limit` evenly spaced elements of `items`."""
    count = min(len(items), limit)
    return [items[index * len(items) // count] for index in range(count)]


def sample_midpoints[T](items: Sequence[T], limit: int) -> list[T]:
    """Return the midpoints of at most `limit` equal parts of `items`. A scan's ends often show only the floor."""
    count = min(len(items), limit)
    return [items[len(items) * (2 * part + 1) // (2 * count)] for part in range(count)]
