"""Keeps NumPy's BLAS within a device's threads."""

import functools
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from threadpoolctl import ThreadpoolController

_lock = threading.Lock()
_budgets: list[int] = []
_own_settings: list[int] = []


@functools.cache
def _libraries() -> list[Any]:
    return ThreadpoolController().select(user_api="blas").lib_controllers


@contextmanager
def blas_threads(count: int) -> Iterator[None]:
    """BLAS has one setting for the process: the smallest budget of any run holds, and the last run restores it."""
    with _lock:
        if not _budgets:
            _own_settings[:] = [library.num_threads for library in _libraries()]
        _budgets.append(count)
        _apply()
    try:
        yield
    finally:
        with _lock:
            _budgets.remove(count)
            _apply()


def _apply() -> None:
    for library, own in zip(_libraries(), _own_settings, strict=True):
        library.set_num_threads(min([own, *_budgets]))
