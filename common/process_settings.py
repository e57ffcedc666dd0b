"""Process-wide settings of third-party libraries: permanent for the command line, temporary for the Python API."""

import os
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from importlib import import_module
from importlib.util import find_spec

HUB_HEADERS = {"user-agent": "splatlabel"}
"""The Hub client's own user agent carries its telemetry, such as the versions of installed libraries."""
_NUMBA_PRIORITY_VARIABLE = "NUMBA_THREADING_LAYER_PRIORITY"
_ENVIRONMENT_DEFAULTS = {
    "HF_HUB_DISABLE_TELEMETRY": "1",
    # Errors only: SVT-AV1 otherwise prints its whole configuration.
    "SVT_LOG": "1",
    # The stages report unreadable images themselves, by file name.
    "OPENCV_LOG_LEVEL": "SILENT",
    # Share torch's OpenMP thread pool rather than start a second pool with Open3D's TBB.
    _NUMBA_PRIORITY_VARIABLE: "omp tbb workqueue",
    # Idle OpenMP threads otherwise spin so long that any other load on the same cores stalls them.
    "GOMP_SPINCOUNT": "1000",
}


def set_environment_defaults() -> None:
    """Set the variables that are unset, permanently. Call it before the libraries are imported, which read them."""
    for name, value in _ENVIRONMENT_DEFAULTS.items():
        os.environ.setdefault(name, value)


@contextmanager
def apply_library_settings() -> Iterator[None]:
    """Apply the settings that can be reverted, and revert them on exit."""
    # SVT-AV1's log level can be set only through the environment.
    with disable_hub_telemetry(), prefer_openmp_threading(), _set_temporary_default("SVT_LOG"):
        yield


def disable_hub_telemetry() -> AbstractContextManager[None]:
    """Return a context in which requests to the Hugging Face Hub carry no telemetry."""
    return _override_attribute("huggingface_hub", "constants", "HF_HUB_DISABLE_TELEMETRY", True)


def prefer_openmp_threading() -> AbstractContextManager[None]:
    """Return a context in which Numba prefers its OpenMP threading layer, unless the user chose another.

    Numba starts one threading layer per process, at the first parallel kernel, and keeps it.
    """
    if _NUMBA_PRIORITY_VARIABLE in os.environ:
        return nullcontext()
    priority = _ENVIRONMENT_DEFAULTS[_NUMBA_PRIORITY_VARIABLE].split()
    return _override_attribute("numba", "core.config", "THREADING_LAYER_PRIORITY", priority)


@contextmanager
def _override_attribute(package: str, module_name: str, attribute: str, value: object) -> Iterator[None]:
    """Set a module's `attribute` until exit. Do nothing if the optional `package` is not installed."""
    if find_spec(package) is None:
        yield
        return
    module = import_module(f"{package}.{module_name}")
    previous_value = getattr(module, attribute)
    setattr(module, attribute, value)
    try:
        yield
    finally:
        setattr(module, attribute, previous_value)


@contextmanager
def _set_temporary_default(variable: str) -> Iterator[None]:
    if variable in os.environ:
        yield
        return
    os.environ[variable] = _ENVIRONMENT_DEFAULTS[variable]
    try:
        yield
    finally:
        os.environ.pop(variable, None)
