"""Measurement in a child process, because neither a kernel nor a compiler can be interrupted at the timeout."""

import json
import multiprocessing
import os
import signal
import sys
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import Any

from benchmarks.gpu.workload import Workload


def measure_with_timeout(workload: Workload, device: str, *, timeout_s: float) -> dict[str, Any]:
    """Return the measurements that finished within `timeout_s`, by name."""
    with tempfile.TemporaryDirectory(prefix="splatlabel-") as directory:
        results_path = Path(directory, "results.jsonl")
        results_path.touch()
        worker = multiprocessing.get_context("spawn").Process(target=_run_worker, args=(results_path, workload, device))
        signal.signal(signal.SIGTERM, signal.default_int_handler)  # otherwise the worker would outlive this process
        worker.start()
        try:
            worker.join(timeout_s)
            if worker.is_alive():
                print(f"Stopped at the limit of {timeout_s:g} s; raise --limit-s for the other rows.", file=sys.stderr)
        finally:
            worker.kill()
            with suppress(ProcessLookupError):
                os.killpg(worker.pid, signal.SIGKILL)
            worker.join()
        return dict(map(json.loads, results_path.read_text().splitlines()))


def _run_worker(results_path: Path, workload: Workload, device: str) -> None:
    os.setsid()  # so that the compilers that it starts are killed with it
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # only the table goes to standard output
    from benchmarks.gpu.measure import run_measurements

    run_measurements(results_path.parent, results_path, workload, device)
