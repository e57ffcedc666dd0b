"""Tuning of glibc's memory allocator."""

import ctypes

_LIBC = ctypes.CDLL(None)
# Parameter numbers of `mallopt`, from <malloc.h>.
_M_TRIM_THRESHOLD = -1
_M_TOP_PAD = -2
_M_MMAP_THRESHOLD = -3
_MIB = 1 << 20


def configure_allocator() -> None:
    """Make `malloc` retain freed image-sized blocks. This is irreversible, so call it only in a process we own.

    By default each image buffer is returned to the kernel, and the page faults that zero it again cost more than most
    operations on the image.
    """
    _LIBC.mallopt(_M_MMAP_THRESHOLD, 64 * _MIB)
    _LIBC.mallopt(_M_TRIM_THRESHOLD, 256 * _MIB)
    _LIBC.mallopt(_M_TOP_PAD, 64 * _MIB)


def trim_heap() -> None:
    """Return free heap pages to the kernel. No allocator parameter changes."""
    _LIBC.malloc_trim(0)
