"""The measurements, in order of priority. Each is saved as soon as it finishes, since the timeout may end the run."""

import json
import logging
import os
import statistics
import subprocess
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

from benchmarks.gpu.baseline import measure_baseline
from benchmarks.gpu.device_meter import DeviceMeter, count_cuda_calls
from benchmarks.gpu.networks import NetworkBenchmark
from benchmarks.gpu.scan import SimulatedScan
from benchmarks.gpu.workload import Workload
from splatlabel.common.kernels.cuda_graph import GRAPHS_VARIABLE
from splatlabel.common.progress import log
from splatlabel.common.scan.views import Views
from splatlabel.stages.fit.cuda import runner
from tests.support.stage_harness import StageHarness

type StageSettings = dict[str, dict[str, Any]]
_BUILD_SCRIPT = "from splatlabel.common.splat.raster.cuda import require_kernels; require_kernels()"


def run_measurements(directory: Path, results_path: Path, workload: Workload, device: str) -> None:
    logging.basicConfig(format="%(relativeCreated)7.0f ms  %(message)s")
    log.setLevel(logging.INFO)
    os.environ[GRAPHS_VARIABLE] = "1"
    _save_measurement(results_path, "hardware", DeviceMeter(device).describe_hardware)
    for name, measure in Benchmark(directory, workload, device).list_measurements().items():
        _save_measurement(results_path, name, measure)


def _save_measurement(results_path: Path, name: str, measure: Callable[[], object]) -> None:
    log.info("%s", name)
    try:
        line = json.dumps([name, measure()])
    except Exception:  # the other measurements can still run
        log.exception("%s failed", name)
    else:
        with results_path.open("a") as file:
            file.write(f"{line}\n")


class Benchmark:
    def __init__(self, directory: Path, workload: Workload, device: str) -> None:
        self._workload = workload
        self._device = device
        self._meter = DeviceMeter(device)
        self._splat_stages: StageSettings = {"fit": workload.fit_settings, "render": {}}
        # gsplat compiles at first use. The build overlaps with generating the inputs, and with nothing that is timed.
        environment = {"MAX_JOBS": str(len(os.sched_getaffinity(0))), **os.environ}
        build = subprocess.Popen([sys.executable, "-c", _BUILD_SCRIPT], env=environment) if device == "cuda" else None
        log.info("scan and weights")
        self._scan = SimulatedScan(directory, workload, device)
        views = Views(self._scan.create_segment().create_job("depth"))
        self._networks = NetworkBenchmark(directory, views, workload, device)
        self._warm_up_scan = SimulatedScan(directory, workload.create_warm_up_workload(), device)
        if build:
            log.info("gsplat's kernels")
            build.wait()

    def list_measurements(self) -> dict[str, Callable[[], object]]:
        cuda_measurements = {"step_calls": self._count_step_calls, "eager_splat": self._measure_eager_splat_stages}
        return {
            "splat": self._measure_splat_stages,
            **(cuda_measurements if self._device == "cuda" else {}),
            "networks": self._measure_network_stages,
            "promptda": self._networks.measure_promptda,
            "long_scan": self._measure_long_scan,
            "baseline": partial(measure_baseline, self._scan, self._workload, self._device),
            "eager_networks": self._networks.measure_eager_seconds,
        }

    def _measure_network_stages(self) -> dict[str, Any]:
        stages = {stage: self._networks.get_settings(stage) for stage in ("depth", "normals")}
        warm_up_s = self._warm_up(stages)
        segments = [self._scan.create_segment() for _ in range(self._workload.segment_count)]
        return self._measure_batch(stages, segments) | {"warm_up_s": warm_up_s}

    def _measure_splat_stages(self) -> dict[str, Any]:
        warm_up_s = self._warm_up({"fit": self._workload.create_warm_up_workload().fit_settings, "render": {}})
        return self._measure_labels(self._workload.segment_count) | {"warm_up_s": warm_up_s}

    def _measure_eager_splat_stages(self) -> dict[str, Any]:
        with mock.patch.dict(os.environ, {GRAPHS_VARIABLE: "0"}):
            return self._measure_labels(segment_count=1)

    def _measure_labels(self, segment_count: int) -> dict[str, Any]:
        segments = [self._scan.create_segment() for _ in range(segment_count)]
        return self._measure_batch(self._splat_stages, segments) | {
            "gaussian_count": segments[0].manifests["fit"].facts["gaussians"],
            "l1_mm": self._scan.compute_label_error_mm(segments[0]),
        }

    def _measure_long_scan(self) -> dict[str, Any]:
        segment = self._scan.create_repeated_segment(self._workload.long_scan_factor)
        return self._measure_batch(self._splat_stages, [segment])

    def _count_step_calls(self) -> dict[str, int]:
        """Count the CUDA calls of one batch of steps, without the loader's uploads and the capture."""
        with mock.patch.object(runner, "create_step_runner", wraps=runner.create_step_runner) as spy:
            self._warm_up_scan.create_segment().run("fit", steps=1)
        parameters, step = spy.call_args.args
        graph_runner = runner.GraphStepRunner(parameters)

        def run_batch() -> None:
            for _ in range(runner.STEPS_PER_BATCH):
                graph_runner.run_step(step)

        run_batch()
        return count_cuda_calls(run_batch) | {"steps": runner.STEPS_PER_BATCH}

    def _warm_up(self, stages: StageSettings) -> float:
        """Return the seconds that the stages take on a minimal scan: mostly model loading and compilation."""
        segment = self._warm_up_scan.create_segment()
        return sum(self._meter.measure_seconds(partial(segment.run, stage, **stages[stage])) for stage in stages)

    def _measure_batch(self, stages: StageSettings, segments: list[StageHarness]) -> dict[str, Any]:
        """Run each stage on all segments in turn, as a pod does. The seconds are the mean over the segments."""
        seconds: dict[str, float] = {}

        def run_stage(stage: str) -> None:
            calls = (partial(segment.run, stage, **stages[stage]) for segment in segments)
            seconds[stage] = statistics.mean(map(self._meter.measure_seconds, calls))

        with self._meter.sample_utilisation() as samples:
            peak_gb = max(self._meter.measure_peak_memory_gb(partial(run_stage, stage)) for stage in stages)
        return {"seconds": seconds, "peak_gb": peak_gb, "utilisation": statistics.mean(samples) if samples else None}
