"""`torch.compile` for functions that run inside a CUDA graph. Importing this module takes seconds."""

from collections.abc import Callable
from typing import cast

import torch
import torch._dynamo

_MAX_COMPILED_VARIANTS = 256  # one for each image size; at the default of 8, a batch of mixed exports would fail


def compile_function[**P, R](function: Callable[P, R], *, dynamic: bool) -> Callable[P, R]:
    """Return `function` with fused kernels. It compiles at the first call, and for each new shape unless `dynamic`."""
    compiled = torch.compile(function, fullgraph=True, dynamic=dynamic)
    # Without `specialize_float`, dynamic compilation turns float constants into CPU tensors.
    options = torch._dynamo.config.patch(specialize_float=True, recompile_limit=_MAX_COMPILED_VARIANTS)
    return cast(Callable[P, R], options(compiled))
