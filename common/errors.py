"""Errors that a user can act on, each with its exit code."""

import errno
import os

from splatlabel.common.credentials import has_credentials, redact_credentials


class SplatlabelError(Exception):
    """An expected failure, printed as `cause; remedy` without a traceback."""

    exit_code = 1

    def __init__(self, cause: str, remedy: str = "", *, upstream: str | None = None) -> None:
        # `remedy` has a default because PyTorch's DataLoader rebuilds a worker's error from its message alone.
        cause = redact_credentials(cause)  # it is stored, and may quote a library's message with a proxy or signed URL
        super().__init__(f"{cause}; {remedy}" if remedy else cause)
        self.cause = cause
        """What went wrong, starting with the file or value that it concerns."""
        self.remedy = remedy
        """What the user can do about it."""
        self.upstream = upstream
        """The upstream stage that must run again, if its result caused the error."""


class InputError(SplatlabelError):
    """Invalid input or usage."""

    exit_code = 2


class DeviceError(InputError):
    """This machine's GPU is missing or unusable. In a cluster, another node may have one that works."""


class TransientError(SplatlabelError):
    """A failure that a retry may resolve."""

    exit_code = 75


class CorruptResultError(TransientError):
    """A stored intermediate is missing or corrupt. Its stage no longer counts as complete, so a retry rebuilds it."""


class SigtermInterrupt(KeyboardInterrupt):
    """Raised on SIGTERM, so that the stack unwinds as it does on SIGINT."""


class SkipScan(Exception):
    """A quality rule excludes the scan from labelling. This is an outcome, not a failure."""


def reject_credentials(value: str, origin: str) -> None:
    """Raise an `InputError` if `value` contains a secret. The message names only `origin`, such as an option."""
    if has_credentials(value):
        raise InputError(
            f"{origin} contains credentials (a password, token or URL signature), which would be logged and stored",
            "set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, HF_TOKEN, RERUN_DB_TOKEN or ARGO_TOKEN instead, "
            "or download the file first; if it is a relative path, start it with ./",
        )


def is_disk_full(error: Exception) -> bool:
    """Return whether `error` reports ENOSPC or EDQUOT."""
    # Libraries written in Rust preserve the `strerror` text but not the errno.
    return any(os.strerror(code) in str(error) for code in (errno.ENOSPC, errno.EDQUOT))
