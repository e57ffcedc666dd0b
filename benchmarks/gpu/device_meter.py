"""Time, utilisation and memory of the device. On a CPU they are those of the process."""

import os
import platform
import resource
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import torch

_SAMPLE_INTERVAL_S = 0.05


class DeviceMeter:
    def __init__(self, device: str) -> None:
        self._is_cuda = device == "cuda"
        self._core_count = len(os.sched_getaffinity(0))

    def describe_hardware(self) -> str:
        lines = Path("/proc/cpuinfo").read_text().splitlines()
        cpu = next((line.partition(": ")[2] for line in lines if "model name" in line), platform.machine())
        gpu = f"{torch.cuda.get_device_name()}, CUDA {torch.version.cuda}" if self._is_cuda else "No GPU"
        return f"{gpu}; {self._core_count} cores of {cpu}; PyTorch {torch.__version__}"

    def time_call[T](self, function: Callable[[], T]) -> tuple[float, T]:
        """Return the seconds until the device has finished the work of `function`, and its result."""
        start_s = self._read_synchronised_clock_s()
        result = function()
        return self._read_synchronised_clock_s() - start_s, result

    def measure_seconds(self, function: Callable[[], object]) -> float:
        return self.time_call(function)[0]

    def measure_peak_memory_gb(self, function: Callable[[], object]) -> float:
        """Return the most memory that PyTorch's allocator reserved, including the models that were already loaded."""
        if not self._is_cuda:
            function()
            return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
        function()
        return torch.cuda.max_memory_reserved() / 1e9

    @contextmanager
    def sample_utilisation(self) -> Iterator[list[float]]:
        """Collect periodic samples of the fraction of time in which a kernel ran. A GPU needs `nvidia-ml-py`."""
        samples: list[float] = []
        stop_event = threading.Event()
        read_utilisation = (lambda: torch.cuda.utilization() / 100) if self._is_cuda else self._create_cpu_reader()

        def collect_samples() -> None:
            while not stop_event.wait(_SAMPLE_INTERVAL_S):
                samples.append(read_utilisation())

        thread = threading.Thread(target=collect_samples)
        thread.start()
        try:
            yield samples
        finally:
            stop_event.set()
            thread.join()

    def _create_cpu_reader(self) -> Callable[[], float]:
        previous_cpu_s, previous_wall_s = time.process_time(), time.perf_counter()

        def read_utilisation() -> float:
            nonlocal previous_cpu_s, previous_wall_s
            cpu_s, wall_s = time.process_time(), time.perf_counter()
            utilisation = (cpu_s - previous_cpu_s) / (wall_s - previous_wall_s) / self._core_count
            previous_cpu_s, previous_wall_s = cpu_s, wall_s
            return utilisation

        return read_utilisation

    def _read_synchronised_clock_s(self) -> float:
        if self._is_cuda:
            torch.cuda.synchronize()
        return time.perf_counter()


def count_cuda_calls(function: Callable[[], object]) -> dict[str, int]:
    """Return how many launches (kernels, graphs and copies) and stream synchronisations `function` issues."""
    with torch.profiler.profile() as profiler:
        function()
    names = Counter(event.name for event in profiler.events() if event.name.startswith("cu"))
    launch_names = [name for name in names if any(word in name for word in ("Launch", "Memcpy", "Memset"))]
    return {
        "launches": sum(names[name] for name in launch_names),
        "synchronisations": names["cudaStreamSynchronize"] + names["cudaEventSynchronize"],
    }
