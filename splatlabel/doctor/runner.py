"""Execution of the checks, each in a separate process, because a driver or network can hang and an import can crash."""

import logging
import multiprocessing
import signal
import time
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from multiprocessing.connection import Connection

from splatlabel.common.errors import SplatlabelError, TransientError
from splatlabel.doctor import checkpoint_checks, connectivity_checks, installation_checks
from splatlabel.doctor.results import CheckLevel, CheckResult, DoctorOptions

_PREPARE_TIMEOUT_S = 3600
_REINSTALL_REMEDY = "reinstall splatlabel in a new environment"


@dataclass(frozen=True, kw_only=True)
class Check:
    function: Callable[[DoctorOptions], Iterator[CheckResult]]
    remedy: str
    """The remedy for a timeout or an unexpected exception."""
    is_requested: Callable[[DoctorOptions], bool] = lambda _: False
    """Whether the options refer to the component that it checks."""
    error_level: CheckLevel = "warning"
    """The level of an exception: `FAILED` if it would also stop a default `run`."""
    has_preparation: bool = False
    """Whether it downloads or compiles with `--prepare`, and then needs a longer timeout."""


CHECKS = {
    "packages": Check(function=installation_checks.check_packages, remedy=_REINSTALL_REMEDY, error_level="FAILED"),
    "gpu": Check(function=installation_checks.check_gpu, remedy="check that `nvidia-smi` responds"),
    "gsplat": Check(
        function=installation_checks.check_gsplat,
        remedy="pass --prepare, in case it is compiling",
        error_level="FAILED",
        has_preparation=True,
    ),
    "weights": Check(
        function=checkpoint_checks.check_weights,
        remedy="check the network and HF_ENDPOINT",
        is_requested=lambda options: bool(options.preset or options.overrides or options.prepare),
        has_preparation=True,
    ),
    "store": Check(
        function=connectivity_checks.check_store,
        remedy="check the network and AWS_ENDPOINT_URL",
        is_requested=lambda options: bool(options.out),
    ),
    "cluster": Check(
        function=connectivity_checks.check_cluster,
        remedy="check the network, and the address in --server or the kubeconfig",
        is_requested=lambda options: bool(options.server or options.namespace or options.template),
    ),
}


def run_checks(options: DoctorOptions, *, check_names: Collection[str] = ()) -> Iterator[tuple[str, CheckResult]]:
    """Run the checks in `check_names`, or all if it is empty, and yield each result with its check's name.

    If `check_names` or `options` requests a check, each of its results other than `ok` becomes `FAILED`.
    """
    start_time_s = time.monotonic()
    with ExitStack() as stack:
        receivers = {
            name: stack.enter_context(_start_check_process(name, options))
            for name in CHECKS
            if not check_names or name in check_names
        }
        for name, receiver in receivers.items():
            check = CHECKS[name]
            timeout_s = max(options.timeout_s, _PREPARE_TIMEOUT_S if options.prepare and check.has_preparation else 0)
            is_required = name in check_names or check.is_requested(options)
            for result in _receive_results(check, receiver, start_time_s, timeout_s):
                yield name, replace(result, level="FAILED") if is_required and result.level != "ok" else result


def run_check(check: Check, options: DoctorOptions) -> list[CheckResult]:
    """Run `check` in this process, and convert an exception to a result."""
    try:
        return list(check.function(options))
    except ModuleNotFoundError as error:
        return [CheckResult("absent", f"{error.name} is missing; install splatlabel with its `all` extra")]
    except SplatlabelError as error:
        return [CheckResult(check.error_level, str(error), error.exit_code)]
    except Exception as error:  # the other checks must still be reported
        return [CheckResult(check.error_level, f"{type(error).__name__}: {error!s:.300}; {check.remedy}")]


@contextmanager
def _start_check_process(name: str, options: DoctorOptions) -> Iterator[Connection]:
    """Yield the connection on which the results arrive, and kill the process on exit."""
    context = multiprocessing.get_context("spawn")
    receiver, sender = context.Pipe(duplex=False)
    process = context.Process(target=_send_results, args=(name, options, sender))
    with sender:
        process.start()
    try:
        yield receiver
    finally:
        process.kill()
        process.join(timeout=1)
        receiver.close()


def _send_results(name: str, options: DoctorOptions, sender: Connection) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent reports the interrupt and kills this process
    logging.disable()  # client libraries would log each retry of a failure that the result already reports
    sender.send(run_check(CHECKS[name], options))


def _receive_results(check: Check, receiver: Connection, start_time_s: float, timeout_s: float) -> list[CheckResult]:
    if not receiver.poll(max(0, start_time_s + timeout_s - time.monotonic())):
        message = f"timed out after {timeout_s:g} s; {check.remedy}, or raise --timeout"
        return [CheckResult("warning", message, TransientError.exit_code)]
    try:
        return list(receiver.recv())
    except EOFError:
        return [CheckResult("FAILED", f"the check crashed; {_REINSTALL_REMEDY}")]
