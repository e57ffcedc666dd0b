"""Resource leaks in a long run."""

import numpy as np
import psutil

from splatlabel.common.progress import log
from splatlabel.config.settings import read_overrides
from splatlabel.execution import runner
from splatlabel.execution.batch_runner import RunOptions
from tests.support.runs import MINIMAL_SETTINGS, simulate_minimal_scans


def test_memory_descriptors_and_threads_do_not_leak_over_50_segments(tmp_path, monkeypatch):
    monkeypatch.setattr(log, "handlers", [])
    options = RunOptions(
        out=str(tmp_path), preset="offline", overrides=read_overrides(None, MINIMAL_SETTINGS), device="cpu"
    )
    process = psutil.Process()
    usage_samples = []
    for result in runner.run([str(simulate_minimal_scans(tmp_path / "scans", 50))], [], options):
        assert result.outcome.status == "labelled", result
        usage_samples.append((process.memory_info().rss / 1e6, process.num_fds(), process.num_threads()))
    rss_growth_mb, descriptor_growth, thread_growth = np.median(usage_samples[40:], axis=0) - np.median(
        usage_samples[5:15], axis=0
    )
    assert len(usage_samples) == 50
    assert rss_growth_mb < 50
    assert descriptor_growth <= 1
    assert thread_growth <= 2
