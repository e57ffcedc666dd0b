"""The package's logger, and progress reporting for loops."""

import logging
import multiprocessing
import sys
import time
from collections.abc import Iterable, Iterator

from tqdm import tqdm

from splatlabel.common.credentials import redact_credentials

log = logging.getLogger("splatlabel")
_LOG_INTERVAL_S = 20.0


class _RedactingFormatter(logging.Formatter):
    """Masks secrets, which a library's traceback may contain in a proxy, endpoint or signed URL."""

    def format(self, record: logging.LogRecord) -> str:
        return redact_credentials(super().format(record))


def configure_logging(level: int, *, prefix: str = "") -> None:
    """Send the log to stderr, with `prefix` before each message. Call it only in a process that we own."""
    handler = logging.StreamHandler(sys.stderr)
    handler.setFormatter(_RedactingFormatter("%(prefix)s%(message)s", defaults={"prefix": prefix}))
    log.handlers = [handler]
    log.propagate = False
    log.setLevel(level)
    # A dropped connection can leave an asyncio task whose traceback only repeats the reported error.
    logging.getLogger("asyncio").setLevel(logging.CRITICAL)


def track[T](items: Iterable[T], label: str, total: int) -> Iterator[T]:
    """Yield `items`, showing a progress bar if stderr is a terminal and logging periodic lines otherwise."""
    if sys.stderr.isatty() and not multiprocessing.parent_process():  # workers would overwrite each other's bars
        yield from tqdm(items, desc=label, total=total, leave=False, unit="")
        return
    start_time = time.monotonic()
    last_log_time = start_time
    for completed_count, item in enumerate(items, 1):
        yield item
        now = time.monotonic()
        if now - last_log_time >= _LOG_INTERVAL_S:
            remaining_s = (now - start_time) * (total - completed_count) / completed_count
            log.info("  %s: %d of %d, about %.0f s left", label, completed_count, total, remaining_s)
            last_log_time = now
