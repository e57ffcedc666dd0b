"""Initialisation that the fork server of `fault_injection` does once, instead of each worker. It starts no thread."""

from importlib import import_module

import numba

from splatlabel.config.stages import STAGES

for name in STAGES:
    import_module(f"splatlabel.stages.{name}.stage")
numba.njit(lambda: None)()  # Numba loads its compiler at the first call of any kernel, even a cached one
