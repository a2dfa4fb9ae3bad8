"""Keeps NumPy's BLAS within a device's threads."""

import functools
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from foxfire.forking import importing


class _Budget(NamedTuple):
    caller: int
    threads: int


_lock = threading.RLock()  # A signal handler may fork while its thread holds this.
_budgets: list[_Budget] = []
_own_settings: list[int] = []


@functools.cache
def _libraries() -> list[Any]:
    with importing():
        from threadpoolctl import ThreadpoolController

    return ThreadpoolController().select(user_api="blas").lib_controllers


@contextmanager
def blas_threads(count: int) -> Iterator[None]:
    """BLAS has one setting for the process: the smallest budget of any run holds, and the last run restores it."""
    budget = _Budget(threading.get_ident(), count)
    with _lock:
        if not _budgets:
            _own_settings[:] = [library.num_threads for library in _libraries()]
        _budgets.append(budget)
        _apply()
    try:
        yield
    finally:
        with _lock:
            _budgets.remove(budget)
            _apply()


def _apply() -> None:
    budgets = [budget.threads for budget in _budgets]
    for library, own in zip(_libraries(), _own_settings, strict=True):
        library.set_num_threads(min([own, *budgets]))


def _keep_only_this_threads_runs() -> None:
    """In the child of a fork, where the other threads will never end theirs."""
    ours = [budget for budget in _budgets if budget.caller == threading.get_ident()]
    if ours != _budgets:
        _budgets[:] = ours
        _apply()
    _lock.release()


os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_keep_only_this_threads_runs)
