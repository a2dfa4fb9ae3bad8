"""Keeps a forked child from waiting for ever on something that another thread of its parent held."""

import importlib
import logging  # noqa: F401  # Its fork hook takes a lock that imports need. Hooks run last to first, so ours must follow.
import os
import threading
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from types import ModuleType

# A fork waits this long for other threads' imports, in case one of them is waiting for the forking thread.
_MAX_WAIT_SECONDS = 30.0

_locks: "weakref.WeakSet[threading.Lock]" = weakref.WeakSet()
_imports = threading.Condition()
_importers: list[int] = []


def fork_safe_lock() -> "threading.Lock":
    """A lock that is free in a forked child. What it guards must be sound wherever its holder is cut short."""
    lock = threading.Lock()
    _locks.add(lock)
    return lock


@contextmanager
def importing() -> Iterator[None]:
    """Around an import that is put off until first use. A fork waits for it, since a child could never finish it."""
    with _imports:
        _importers.append(threading.get_ident())
    try:
        yield
    finally:
        with _imports:
            _importers.remove(threading.get_ident())
            _imports.notify_all()


def import_module(name: str) -> ModuleType:
    with importing():
        return importlib.import_module(name)


def _before_fork() -> None:
    _imports.acquire()
    _imports.wait_for(lambda: set(_importers) <= {threading.get_ident()}, _MAX_WAIT_SECONDS)


def _in_child() -> None:
    _importers[:] = [each for each in _importers if each == threading.get_ident()]
    _imports.release()
    for lock in list(_locks):
        if lock.locked():
            lock.release()


os.register_at_fork(before=_before_fork, after_in_parent=_imports.release, after_in_child=_in_child)
