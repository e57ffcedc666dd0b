"""Running the command line in a subprocess with an injected fault. The product has no hooks for this."""

import ctypes
import multiprocessing
import os
import shutil
import signal
import sys
import tempfile
import threading
from dataclasses import dataclass
from pathlib import Path

from splatlabel.cli import main

os.environ["GOMP_SPINCOUNT"] = "1000"  # as in the images, since workers share the cores
_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload([__name__, "tests.support.worker_preload"])
NO_NAMESPACES_EXIT_CODE = 99
_TIMEOUT_S = 300
_MS_REMOUNT = 32


def run_to_completion(arguments):
    """Run the command line in this process, without a fault, and assert that it succeeds."""
    assert main([*map(str, arguments)]) == 0


class Worker:
    """A running `splatlabel` process. Its log and scratch files are in a new directory under `parent_directory`."""

    def __init__(self, parent_directory, *arguments, fault=None, environment=None):
        self.directory = Path(tempfile.mkdtemp(dir=parent_directory))
        self.scratch_directory = self.directory / "scratch"
        self.scratch_directory.mkdir()
        worker_arguments = (self.directory, [*map(str, arguments)], fault or Fault(), environment or {})
        self.process = _CONTEXT.Process(target=_run_worker, args=worker_arguments, daemon=True)
        self.process.start()

    def wait(self):
        """Return the exit code, or the negated number of the signal that killed the process."""
        self.process.join(_TIMEOUT_S)
        assert self.process.exitcode is not None, f"the worker timed out:\n{self.log}"
        return self.process.exitcode

    @property
    def log(self):
        return (self.directory / "log").read_text()


def _run_worker(directory, arguments, fault, environment):
    log_descriptor = os.open(directory / "log", os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    os.dup2(log_descriptor, 1)
    os.dup2(log_descriptor, 2)
    if environment:
        os.environ.clear()
        os.environ.update(environment)
    tempfile.tempdir = str(directory / "scratch")
    fault.install(directory)
    exit_code = main(arguments)
    fault.finalize(directory)
    sys.exit(exit_code)


class Fault:
    """No fault. The worker calls `install` before the command, and `finalize` after it."""

    def install(self, directory):
        pass

    def finalize(self, directory):
        pass


@dataclass
class SignalAtFileOperation(Fault):
    """Sends a signal before the file open, rename or remove number `operation_number`. With None, only counts them."""

    store_directory: Path
    operation_number: int | None = None
    signal: int = signal.SIGKILL
    operation_count: int | None = 0
    path_filter: str = ""
    """Count only the paths that contain this substring."""

    def install(self, directory):
        def handle_audit_event(event, arguments):
            if event not in ("open", "os.rename", "os.remove") or self.operation_count is None:
                return
            path = str(arguments[0])
            reads_record = event == "open" and path.endswith(".json")
            if (
                path.startswith((str(self.store_directory), str(directory)))
                and self.path_filter in path
                and not reads_record
            ):
                self.operation_count += 1
                if self.operation_count == self.operation_number:
                    if event == "os.rename" and self.signal == signal.SIGKILL:  # simulate a kill during the write
                        os.truncate(path, Path(path).stat().st_size // 2)
                    os.kill(os.getpid(), self.signal)

        sys.addaudithook(handle_audit_event)

    def finalize(self, directory):
        final_count = self.operation_count
        self.operation_count = None  # audit hooks cannot be removed
        (directory / "operation_count").write_text(str(final_count))


@dataclass
class SignalAfterDelay(Fault):
    """Sends a signal after `seconds`, at an arbitrary point of the execution."""

    seconds: float
    signal: int = signal.SIGKILL

    def install(self, directory):
        timer = threading.Timer(self.seconds, os.kill, (os.getpid(), self.signal))
        timer.daemon = True
        timer.start()


@dataclass
class KillOnSegment(Fault):
    """Sends SIGKILL when a stage starts writing for one of `segments`, as the out-of-memory killer would."""

    segments: tuple[str, ...]

    def install(self, directory):
        def handle_audit_event(event, arguments):
            path = str(arguments[0]) if event == "os.mkdir" else ""
            if any(f"/store/work/{segment}/" in path for segment in self.segments):
                os.kill(os.getpid(), signal.SIGKILL)

        sys.addaudithook(handle_audit_event)


@dataclass
class FullDisk(Fault):
    """Mounts a tmpfs with `free_bytes` free, in a private mount namespace, over the store or the scratch directory."""

    free_bytes: int
    store_directory: Path | None = None

    def install(self, directory):
        libc = ctypes.CDLL(None)
        uid, gid = os.getuid(), os.getgid()
        if libc.unshare(os.CLONE_NEWUSER | os.CLONE_NEWNS):
            sys.exit(NO_NAMESPACES_EXIT_CODE)
        try:
            for name, text in ("setgroups", "deny"), ("uid_map", f"0 {uid} 1"), ("gid_map", f"0 {gid} 1"):
                Path("/proc/self", name).write_text(text)
        except PermissionError:
            sys.exit(NO_NAMESPACES_EXIT_CODE)
        mount_point = self.store_directory or directory / "scratch"
        backup_directory = shutil.copytree(mount_point, directory / "before")
        if libc.mount(b"tmpfs", bytes(mount_point), b"tmpfs", 0, b"size=1g"):
            sys.exit(NO_NAMESPACES_EXIT_CODE)
        shutil.copytree(backup_directory, mount_point, dirs_exist_ok=True)
        size = shutil.disk_usage(mount_point).used + self.free_bytes
        assert libc.mount(b"tmpfs", bytes(mount_point), b"tmpfs", _MS_REMOUNT, f"size={size}".encode()) == 0

    def finalize(self, directory):
        if self.store_directory:
            shutil.copytree(self.store_directory, directory / "after")
