"""Gives freed memory back to the system. These calls are glibc's; other allocators need no asking."""

import ctypes
import sys
from typing import Any

M_TRIM_THRESHOLD = -1
M_MMAP_THRESHOLD = -3
MOST_KEPT = 2 << 20
LARGEST_ON_HEAP = 32 << 20  # the most that glibc allows

_libc: Any = ctypes.CDLL(None) if sys.platform == "linux" else None
_frees_at_once = False


def trim_heap() -> None:
    """Returns the heap's free pages. Each thread that has once read a model would otherwise keep that much."""
    if hasattr(_libc, "malloc_trim"):
        _libc.malloc_trim(0)


def free_large_blocks_at_once() -> None:
    """Returns each large block as it is freed, until `expect_large_blocks`.

    Trimming alone misses the end of each thread's heap, where up to 64 MB stay.
    """
    global _frees_at_once
    if hasattr(_libc, "mallopt"):
        _frees_at_once = True
        _libc.mallopt(M_TRIM_THRESHOLD, MOST_KEPT)
        _libc.mallopt(M_MMAP_THRESHOLD, MOST_KEPT)


def expect_large_blocks() -> None:
    """Ends `free_large_blocks_at_once`, under which a 1080p frame on the host takes three quarters longer to decode."""
    global _frees_at_once
    if _frees_at_once:
        _frees_at_once = False
        keep_freed_blocks()


def keep_freed_blocks() -> None:
    """Keeps freed blocks for reuse, until `trim_heap`, as glibc does by itself once it has freed a very large one.

    A worker's heap would otherwise shrink and grow with each few uploads, for a seventh of its CPU time at 1080p.
    """
    if hasattr(_libc, "mallopt"):
        _libc.mallopt(M_TRIM_THRESHOLD, 2 * LARGEST_ON_HEAP)
        _libc.mallopt(M_MMAP_THRESHOLD, LARGEST_ON_HEAP)
