"""The invalidation of Numba's on-disk cache, with a minimal kernel that each call loads in a new process."""

import os
import subprocess
import sys

import pytest

SOURCES = {
    "kernel.py": """
import helpers
from constants import OFFSET
from splatlabel.common.kernels.jit import jit

@jit(cache=True)
def compute_result(value):
    return _call_helper(value) + OFFSET

@jit()
def _call_helper(value):
    return helpers.scale_value(value)
""",
    "helpers.py": """
from splatlabel.common.kernels.elementwise import elementwise

@elementwise
def scale_value(value):
    return value * 2
""",
    "constants.py": "OFFSET = 1\nUNUSED = 7\n",
}
SCRIPT = "from kernel import compute_result as kernel; print(kernel(10), kernel.stats.cache_hits.total())"


@pytest.fixture
def source_directory(tmp_path):
    directory = tmp_path / "source"
    directory.mkdir()
    for name, source in SOURCES.items():
        (directory / name).write_text(source)
    return directory


def run_kernel(directory, **variables):
    """Return the kernel's result, and whether it was loaded from the cache."""
    environment = os.environ | {"NUMBA_CACHE_DIR": ""} | variables
    command = [sys.executable, "-B", "-c", f"import sys; sys.path.append({str(directory)!r}); {SCRIPT}"]
    result, hit_count = subprocess.check_output(command, env=environment).split()
    return int(result), int(hit_count) > 0


def test_recompiles_only_when_a_dependency_changes(source_directory, tmp_path):
    variables = {"NUMBA_CACHE_DIR": str(tmp_path / "cache")}
    assert run_kernel(source_directory, **variables) == (21, False)

    (source_directory / "constants.py").write_text("OFFSET = 1\nUNUSED = 8\n")
    for path in source_directory.iterdir():
        os.utime(path, (1, 1))
    assert run_kernel(source_directory, **variables) == (21, True)

    (source_directory / "helpers.py").write_text(SOURCES["helpers.py"].replace("* 2", "* 3"))
    assert run_kernel(source_directory, **variables) == (31, False)

    (source_directory / "constants.py").write_text("OFFSET = 5\n")
    assert run_kernel(source_directory, **variables) == (35, False)
    assert {path.name for path in source_directory.iterdir()} == set(SOURCES)


def test_falls_back_to_user_cache_when_package_is_not_writable(source_directory, tmp_path):
    (source_directory / "__pycache__").touch()  # a file blocks the directory even for root, unlike permissions
    variables = {"XDG_CACHE_HOME": str(tmp_path / "cache"), "HOME": str(tmp_path)}
    assert run_kernel(source_directory, **variables) == (21, False)
    assert run_kernel(source_directory, **variables) == (21, True)
