"""The start-up comparison of an optimised path with its eager reference."""

from collections.abc import Callable

import torch

from splatlabel.common.progress import log


class MismatchError(Exception):
    """An optimised path's result differs from that of its eager reference."""


def require_close(name: str, error: float, tolerance: float) -> None:
    """Raise `MismatchError` if `error` exceeds `tolerance` or is NaN."""
    if not error <= tolerance:
        raise MismatchError(f"{name} differs from the eager result by {error:.3g}, with a tolerance of {tolerance:.3g}")


def run_self_check(stage: str, check: Callable[[], object]) -> bool:
    """Return whether `check` passes, and log the cause if it does not."""
    try:
        check()
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # Dynamo, Inductor, Triton and the C compiler have no common exception type
        cause = f"{type(error).__name__}: {str(error).strip().partition('\n')[0]}"
        log.warning("%s: the compiled path failed its self-check (%s); using the slower eager path", stage, cause)
        log.debug("Traceback of the self-check", exc_info=True)
        return False
    return True
