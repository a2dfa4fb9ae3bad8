"""The threads of a device."""

import contextlib
import ctypes
import functools
import os
import threading
import weakref
from collections.abc import Callable

import numpy as np

from foxfire.backends.cpu.machine import walk
from foxfire.backends.cpu.machine.jit import MachineCode
from foxfire.backends.cpu.machine.memory import aligned_bytes
from foxfire.backends.cpu.machine.target import host_target
from foxfire.context import RunContext
from foxfire.dtypes import Array


class _Walker:
    def __init__(self) -> None:
        self._code = MachineCode(walk.ROUTINES.values(), host_target())
        self.prepare, self.walk, self.work, self.stop = map(self._function, ("prepare", "walk", "work", "stop"))

    def _function(self, name: str) -> Callable[..., int]:
        routine = walk.ROUTINES[name]
        return ctypes.CFUNCTYPE(ctypes.c_int32, *[ctypes.c_int64] * len(routine.abi))(self._code.addresses[routine])


_walker = functools.cache(_Walker)


def _work(native: _Walker, record: Array, thread: int, cores: frozenset[int]) -> None:
    if cores:
        with contextlib.suppress(OSError):  # Pinning is only a hint for speed.
            os.sched_setaffinity(0, cores)
    native.work(record.ctypes.data, thread)


def _stop(native: _Walker, record: Array, process: int) -> None:
    if process == os.getpid():  # After a fork the workers are gone, and one may have held the mutex.
        native.stop(record.ctypes.data)


class Pool:
    """`threads - 1` workers, which help whichever thread calls `walk`. They end when the pool is collected."""

    def __init__(self, threads: int, cores: frozenset[int]) -> None:
        self.threads, self._cores = threads, cores
        self._native = _walker()
        self._start()
        _POOLS.add(self)

    def _start(self) -> None:
        self._record = aligned_bytes(walk.RANGES + self.threads * walk.LINE).view(np.int64)
        self._record[:] = 0
        self._record[walk.THREADS // 8] = self.threads
        self._address = self._record.ctypes.data
        self._native.prepare(self._address)
        self._unstarted = list(range(1, self.threads))
        # At exit the workers stay asleep: woken, they would run code that is being unloaded.
        weakref.finalize(self, _stop, self._native, self._record, os.getpid()).atexit = False

    def walk(self, run_record: int, context: RunContext) -> None:
        """Run a step table, with the GIL released."""
        if self._unstarted:
            self._start_workers()
        while self._native.walk(self._address, run_record):
            if context.pause_flag.value:  # Otherwise a loop has come back so that Python can handle a signal.
                context.give_way()

    def _start_workers(self) -> None:
        """If the system has no thread to give, the others take that worker's chunks, and the next walk tries again."""
        while True:
            try:
                thread = self._unstarted.pop()
            except IndexError:
                return
            arguments = (self._native, self._record, thread, self._cores)
            try:
                threading.Thread(target=_work, args=arguments, name="foxfire-compute", daemon=True).start()
            except (RuntimeError, MemoryError):
                self._unstarted.append(thread)
                return


_POOLS: weakref.WeakSet[Pool] = weakref.WeakSet()
_SHARED: weakref.WeakValueDictionary[tuple[str, int, frozenset[int]], Pool] = weakref.WeakValueDictionary()


def _restart_after_fork() -> None:
    for pool in _POOLS:
        pool._start()


os.register_at_fork(after_in_child=_restart_after_fork)


def shared_pool(name: str, threads: int, cores: frozenset[int]) -> Pool:
    key = (name, threads, cores)
    return _SHARED.get(key) or _SHARED.setdefault(key, Pool(threads, cores))
