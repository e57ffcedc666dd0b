"""The GPU benchmark's code, run on a CPU."""

import os
import subprocess
import sys
from pathlib import Path

from benchmarks.gpu.table import NOT_MEASURED


def run_benchmark(module_directory, *arguments):
    """Return the finished process, and the table's measured cells by row name."""
    for name in ("rerun", "open3d", "av"):
        (module_directory / f"{name}.py").write_text(f"raise ImportError('{name} is not installed on a GPU host')")
    process = subprocess.run(
        [sys.executable, "-m", "benchmarks.gpu", "--device=cpu", "--small", *arguments],
        cwd=Path(__file__).parents[2],
        env={**os.environ, "PYTHONPATH": str(module_directory)},
        capture_output=True,
        text=True,
    )
    rows = [line.removeprefix("| ").split(" | ") for line in process.stdout.splitlines() if line.startswith("| ")]
    return process, {name: cell for name, cell, *_ in rows[1:]}


def test_measures_every_row_without_rerun_open3d_or_av(tmp_path):
    process, cells = run_benchmark(tmp_path)
    assert process.returncode == 0, process.stderr
    assert process.stdout.startswith("No GPU; ")
    assert len(cells) == 12
    assert "extrapolated from 14 of 7000 steps" in cells["The gauss-surf baseline"]
    assert 0 < float(cells["Mean error of the wide depth labels"].removesuffix(" mm")) < 100
    difference_mm, *_, deviation_mm, _ = cells["PromptDA's mean difference from float32"].split()
    assert 0 < float(difference_mm) < 0.02 * float(deviation_mm)
    assert float(deviation_mm) > 100


def test_marks_rows_as_not_measured_after_the_timeout(tmp_path):
    process, cells = run_benchmark(tmp_path, "--limit-s=0")
    assert process.returncode == 1
    assert "Stopped at the limit" in process.stderr
    assert set(cells.values()) == {NOT_MEASURED}
