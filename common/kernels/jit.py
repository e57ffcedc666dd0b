"""Numba's `njit` decorator, typed, and with an on-disk cache that is keyed on everything that a kernel uses.

Numba itself checks only the file that defines a kernel, although it compiles callees and global constants into it.
"""

import hashlib
import inspect
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any, cast

import numba
import numpy as np
from numba.core.caching import FunctionCache
from numba.extending import is_jitted

# In a kernel, Python literals promote arithmetic to float64, a `prange` index is unsigned, and a signed index gets a
# wraparound check, which prevents vectorisation. These casts are typed as the Python types that they stand for.
to_float32 = cast(type[float], np.float32)
to_int64 = cast(type[int], np.int64)
to_uint64 = cast(type[int], np.uint64)

_EXTERNAL_PACKAGES = sys.stdlib_module_names | {"llvmlite", "numba", "numpy"}
_source_digests: dict[str, str] = {}


def jit[F: Callable[..., Any]](**options: Any) -> Callable[[F], F]:
    """Return `numba.njit(**options)` with NumPy's error model: Python's zero-division check would slow every kernel."""

    def compile_lazily(function: F) -> F:
        record_source_digest(function)
        kernel = numba.njit(error_model="numpy", **options)(function)
        if options.get("cache") and is_jitted(kernel):
            kernel._cache = _DependencyCache(function)
        return cast(F, kernel)

    return compile_lazily


def record_source_digest(function: Callable[..., Any]) -> None:
    """Hash the file of `function` at import, so that a later edit is not attributed to the code that is loaded."""
    path = function.__code__.co_filename
    _source_digests[path] = _hash_file(path)


class _DependencyCache(FunctionCache):  # type: ignore[misc]
    """Numba's cache, in Numba's choice of directory, with a source stamp that covers the kernel's dependencies."""

    def load_overload(self, signature: Any, target_context: Any) -> Any:
        # This precedes every compilation. At decoration time, the kernel's callees may not be defined yet.
        dependencies = [_source_digests[jit.__code__.co_filename], *_describe_dependencies(self._py_func, set())]
        self._cache_file._source_stamp = hashlib.sha256("\n".join(dependencies).encode()).hexdigest()
        return super().load_overload(signature, target_context)


def _describe_dependencies(value: Any, visited: set[FunctionType]) -> Iterator[str]:
    """Yield the value of a constant, or the source digest of a function and, recursively, what it refers to."""
    if isinstance(value, int | float | complex | str | bytes | slice | np.generic | np.dtype):
        yield repr(value)
    elif isinstance(value, np.ndarray):
        yield f"{value.dtype} {value.shape} {hashlib.sha256(value.tobytes()).hexdigest()}"
    elif isinstance(value, tuple):
        for item in value:
            yield from _describe_dependencies(item, visited)
    elif isinstance(value, type):
        yield f"{value.__qualname__} {getattr(value, '_fields', ())}"
    elif callable(value):
        if is_jitted(value):
            yield from _describe_dependencies(tuple(sorted(value.targetoptions.items())), visited)
        function = inspect.unwrap(value)  # dispatchers and intrinsics wrap their Python function
        if isinstance(function, FunctionType) and function not in visited and not _is_external(function.__module__):
            visited.add(function)
            path = function.__code__.co_filename
            yield _source_digests.get(path) or _hash_file(path)
            yield from _describe_dependencies(tuple(_find_references(function)), visited)


def _find_references(function: FunctionType) -> Iterator[Any]:
    """Yield the defaults, closure variables, globals and module attributes that `function` may read."""
    yield function.__defaults__
    yield from (cell.cell_contents for cell in function.__closure__ or ())
    names = sorted(_collect_names(function.__code__))
    namespaces = [function.__globals__]
    for namespace in namespaces:  # grows as modules are found
        for value in (namespace[name] for name in names if name in namespace):
            if not isinstance(value, ModuleType):
                yield value
            elif not _is_external(value.__name__) and all(vars(value) is not known for known in namespaces):
                namespaces.append(vars(value))


def _collect_names(code: CodeType) -> set[str]:
    """Return the global and attribute names in `code` and its nested functions."""
    return set(code.co_names).union(*(_collect_names(item) for item in code.co_consts if isinstance(item, CodeType)))


def _is_external(module_name: str | None) -> bool:
    return (module_name or "").partition(".")[0] in _EXTERNAL_PACKAGES


def _hash_file(path: str) -> str:
    """Return the SHA-256 of the file at `path`, or "" for code that has no source file."""
    return hashlib.sha256(Path(path).read_bytes()).hexdigest() if Path(path).is_file() else ""


record_source_digest(jit)
