"""Copying many buffers into one while other threads need the GIL.

NumPy hands the GIL over for each buffer, and getting it back takes longer than the copy. A memoryview keeps it
throughout. Linux can copy them all in one call, which hands it over once.
"""

import os
import sys
from collections.abc import Sequence
from ctypes import CDLL, c_int, c_size_t, c_ssize_t, c_ulong, c_void_p

import numpy as np

LEAST_FOR_LINUX = 1 << 19  # bytes. Fewer are not worth a system call.

_process_vm_readv = CDLL(None).process_vm_readv if sys.platform == "linux" else None
if _process_vm_readv:
    _process_vm_readv.argtypes = c_int, c_void_p, c_ulong, c_void_p, c_ulong, c_ulong
    _process_vm_readv.restype = c_ssize_t


def gather(sources: Sequence[np.ndarray], target: np.ndarray) -> None:
    """All are contiguous rows of bytes, and `target` is as long as the sources together."""
    if _process_vm_readv and target.size >= LEAST_FOR_LINUX:
        copied = _process_vm_readv(os.getpid(), _iovecs([target]), 1, _iovecs(sources), len(sources), 0)
        if copied == target.size:  # a sandbox may forbid it
            return
    view, end = target.data, 0
    for source in sources:
        view[end : (end := end + source.size)] = source.data


def _iovecs(arrays: Sequence[np.ndarray]) -> object:
    return (c_size_t * (2 * len(arrays)))(*[field for array in arrays for field in (array.ctypes.data, array.size)])
