"""`torch.compile` for the modules of a network, each checked against its eager output at its first call."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

from torch import Tensor, nn

from splatlabel.common.kernels.compilation import compile_function
from splatlabel.common.kernels.self_check import require_close, run_self_check

_TOLERANCE = 0.02  # relative; fused kernels skip the float16 rounding of intermediate results


def compile_modules(modules: Iterable[nn.Module], *, stage: str) -> None:
    """Compile each module in place. Modules of one class share their code, so only the first one costs time.

    After a failed self-check, the modules that have not run yet stay eager too.
    """
    has_failed = False

    def run_first_call(module: nn.Module, eager_forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        nonlocal has_failed
        expected = eager_forward(*args, **kwargs)
        compiled_forward = compile_function(eager_forward, dynamic=False)

        def check() -> None:
            _compare_outputs(compiled_forward(*args, **kwargs), expected)

        has_failed = has_failed or not run_self_check(stage, check)
        module.forward = eager_forward if has_failed else compiled_forward
        return expected

    for module in modules:
        module.forward = partial(run_first_call, module, module.forward)


def _compare_outputs(actual: Tensor | list[Tensor], expected: Tensor | list[Tensor]) -> None:
    if isinstance(actual, Tensor) and isinstance(expected, Tensor):
        error = (actual - expected).abs().mean() / expected.abs().mean().float().clamp_min(1e-6)
        require_close("a module's output", float(error), _TOLERANCE)
        return
    for actual_tensor, expected_tensor in zip(actual, expected, strict=True):
        _compare_outputs(actual_tensor, expected_tensor)
