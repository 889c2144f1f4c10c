"""A forked child inherits objects without their threads, locks that nobody will release, and a dead CUDA context."""

import ctypes
import os
from typing import Protocol
from weakref import WeakSet


class ForkAware(Protocol):
    def after_fork(self) -> None:
        """Runs in the child, before `os.fork` returns there."""


_registered: WeakSet[ForkAware] = WeakSet()


def register(target: ForkAware) -> None:
    _registered.add(target)


def abandon(inherited: object) -> None:
    """Keeps an object from being freed, even at exit, since its destructor would wait for the parent's threads."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(inherited))


def _notify() -> None:
    for target in list(_registered):
        target.after_fork()


if hasattr(os, "register_at_fork"):  # Windows has no fork
    os.register_at_fork(after_in_child=_notify)
