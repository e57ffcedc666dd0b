"""Processing segments in worker processes, each of which sees one GPU."""

import multiprocessing
import os
import signal
import threading
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from dataclasses import replace
from functools import partial
from itertools import cycle, islice
from multiprocessing.queues import SimpleQueue
from typing import NoReturn

from splatlabel.common.allocator import configure_allocator
from splatlabel.common.device import VISIBLE_GPUS_VARIABLE, get_gpu_ids
from splatlabel.common.errors import SigtermInterrupt, TransientError
from splatlabel.common.process_settings import set_environment_defaults
from splatlabel.common.progress import configure_logging, log
from splatlabel.common.scan.source import Source
from splatlabel.common.storage.store import Store
from splatlabel.execution.batch_runner import BatchRunner, RunOptions, SegmentResult


def run_in_processes(sources: list[Source], options: RunOptions, *, refresh_sources: bool) -> Iterator[SegmentResult]:
    """Yield the result of each source, in order. The workers take the GPUs of `options.device` in turn."""
    gpu_ids = get_gpu_ids(options.device)
    worker_count = min(options.job_count or len(gpu_ids), len(sources))
    context = multiprocessing.get_context("spawn")  # a forked process can use neither CUDA nor OpenMP
    assigned_gpu_ids: SimpleQueue[str] = context.SimpleQueue()
    for gpu_id in islice(cycle(gpu_ids or [""]), worker_count):
        assigned_gpu_ids.put(gpu_id)
    worker_options = replace(options, device="cuda" if gpu_ids else "cpu")
    executor = ProcessPoolExecutor(worker_count, context, _initialise_worker, (assigned_gpu_ids,))
    try:
        yield from executor.map(
            partial(_process_source, worker_options, refresh_sources, log.getEffectiveLevel()), sources
        )
        executor.shutdown()
    except BrokenProcessPool as error:
        raise TransientError(
            "a worker process was killed, or could not start", "lower --jobs if memory ran out, and repeat the command"
        ) from error
    finally:
        executor.terminate_workers()


def _initialise_worker(assigned_gpu_ids: "SimpleQueue[str]") -> None:
    # Unlike `torch.cuda.set_device`, the variable applies to every thread and library.
    os.environ[VISIBLE_GPUS_VARIABLE] = assigned_gpu_ids.get()
    set_environment_defaults()
    configure_allocator()
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent converts Ctrl-C to SIGTERM
    threading.Thread(target=_stop_with_parent, daemon=True).start()


def _stop_with_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        os.kill(os.getpid(), signal.SIGTERM)


def _process_source(options: RunOptions, refresh_sources: bool, log_level: int, source: Source) -> SegmentResult:
    configure_logging(log_level, prefix=f"[{source.segment}] ")
    signal.signal(signal.SIGTERM, _interrupt_once)
    try:
        (result,) = BatchRunner(Store(options.out), options, refresh_sources=refresh_sources).run([source])
    except KeyboardInterrupt:
        os._exit(1)  # the executor would catch any exception, and start the next source
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    return result


def _interrupt_once(*_: object) -> NoReturn:
    """Slurm signals every process, and the parent's own SIGTERM must not interrupt the clean-up."""
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    raise SigtermInterrupt
