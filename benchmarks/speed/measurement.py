"""Measures the wall time and peak memory of a subprocess."""

import os
import re
import subprocess
import sys
import time
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from threading import Thread

import psutil

from splatlabel.config.stages import STAGES

_STAGE_LOG_PATTERN = re.compile(rf"\s*(?P<stage>{'|'.join(STAGES)}) .*\((?P<seconds>[\d.]+) s\)$")
_SAMPLING_INTERVAL_S = 0.1


@dataclass(frozen=True, kw_only=True)
class Measurement:
    seconds: float
    peak_memory_gb: float
    stages: dict[str, "Measurement"] = field(default_factory=dict)
    output: str = ""
    """Standard output and standard error, interleaved."""


class _MemorySampler(Thread):
    """Samples the resident set size of a process until it exits."""

    def __init__(self, pid: int) -> None:
        super().__init__(daemon=True)
        self._pid = pid
        self._peak_gb = 0.0

    def run(self) -> None:
        with suppress(psutil.Error):
            process = psutil.Process(self._pid)
            while True:
                self._peak_gb = max(self._peak_gb, process.memory_info().rss * 1e-9)
                time.sleep(_SAMPLING_INTERVAL_S)

    def pop_peak_gb(self) -> float:
        """Return the peak since the previous call."""
        peak_gb = self._peak_gb
        self._peak_gb = 0.0
        return peak_gb


def measure_cli(*arguments: object, environment: Mapping[str, str] | None = None) -> Measurement:
    return measure_module("splatlabel", *arguments, environment=environment)


def measure_module(*arguments: object, environment: Mapping[str, str] | None = None) -> Measurement:
    return measure_command(sys.executable, "-m", *arguments, environment=environment)


def measure_command(*arguments: object, environment: Mapping[str, str] | None = None) -> Measurement:
    """Run a command. A stage's time comes from its log line, and its memory is sampled up to that line."""
    command = list(map(str, arguments))
    start_s = time.monotonic()
    process = subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    sampler = _MemorySampler(process.pid)
    sampler.start()
    lines = []
    stages = {}
    for line in process.stdout or ():
        lines.append(line)
        if match := _STAGE_LOG_PATTERN.match(line):
            stages[match["stage"]] = Measurement(seconds=float(match["seconds"]), peak_memory_gb=sampler.pop_peak_gb())
    _, wait_status, usage = os.wait4(process.pid, 0)
    output = "".join(lines)
    if wait_status:
        raise SystemExit(f"error: {' '.join(command)} failed:\n{output}")
    return Measurement(
        seconds=time.monotonic() - start_s, peak_memory_gb=usage.ru_maxrss * 1024e-9, stages=stages, output=output
    )
