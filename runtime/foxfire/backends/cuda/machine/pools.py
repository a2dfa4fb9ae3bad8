"""Memory from the driver. Asking for it is slow, and giving it back waits for the card, so some is kept for reuse."""

import ctypes
import sys
import weakref
from collections import defaultdict

import numpy as np

from foxfire.backends.cuda.machine.driver import Driver
from foxfire.dtypes import Array
from foxfire.errors import FoxfireError, Status

ALIGNMENT = 256


def _size_class(size: int) -> int:
    """At most an eighth more, so that tensors of nearly one size share their memory."""
    step = max(ALIGNMENT, 1 << max(size.bit_length() - 4, 0))
    return max(size + -size % step, ALIGNMENT)


class Allocation:
    """It returns to its pool with its last reference, by when the card must have finished with it."""

    __slots__ = ("_is_reused", "_pool", "address", "size")

    def __init__(self, pool: "Pool", address: int, size: int, is_reused: bool) -> None:
        self._pool, self.address, self.size, self._is_reused = pool, address, size, is_reused

    def __del__(self) -> None:
        if not sys.is_finalizing():
            self._pool.take_back(self.address, self.size, self._is_reused)

    def on_host(self) -> Array:
        """The bytes of pinned memory. They do not keep it alive."""
        return np.frombuffer(memoryview((ctypes.c_uint8 * self.size).from_address(self.address)), np.uint8)


class Pool:
    """The garbage collector may call it from inside any call, so it has no lock, and each step on a list is atomic."""

    def __init__(self, driver: Driver, max_idle_bytes: int, *, pinned: bool) -> None:
        self._driver, self._max_idle_bytes, self._pinned = driver, max_idle_bytes, pinned
        self._idle: defaultdict[int, list[int]] = defaultdict(list)
        self._finalizer = weakref.finalize(self, _free_all, driver, self._idle, pinned)
        self._finalizer.atexit = False

    def take(self, size: int, *, lasting: bool = False) -> Allocation:
        """What is `lasting` has no room to spare, and goes back to the driver."""
        self._driver.refuse_if_inherited()
        size = max(size, 1) if lasting else _size_class(size)
        try:
            address = self._new(size) if lasting else self._idle[size].pop()
        except IndexError:
            address = self._new(size)
        return Allocation(self, address, size, not lasting)

    def _new(self, size: int) -> int:
        if (address := self._driver.allocate(size, pinned=self._pinned)) is None:
            self.release_idle()
            address = self._driver.allocate(size, pinned=self._pinned)
        if address is not None:
            return address
        if self._pinned:
            raise FoxfireError(Status.NO_SYSTEM_MEMORY, f"the host cannot pin {size} bytes for the GPU")
        free = self._driver.free_bytes()
        raise FoxfireError(Status.NO_DEVICE_MEMORY, f"{size} more bytes are needed, and the GPU has {free} free")

    def take_back(self, address: int, size: int, is_reused: bool) -> None:
        # In a cycle of garbage the pool is finalized first.
        if not is_reused or size > self._max_idle_bytes or not self._finalizer.alive:
            self._driver.free(address, pinned=self._pinned)
            return
        if self.idle_bytes() + size > self._max_idle_bytes:  # The sizes that are wanted have changed.
            self.release_idle()
        self._idle[size].append(address)

    def idle_bytes(self) -> int:
        return sum(size * len(addresses) for size, addresses in self._idle.copy().items())

    def release_idle(self) -> None:
        _free_all(self._driver, self._idle, self._pinned)


def _free_all(driver: Driver, idle: dict[int, list[int]], pinned: bool) -> None:
    for addresses in idle.copy().values():
        while addresses:
            try:
                address = addresses.pop()
            except IndexError:
                break
            driver.free(address, pinned=pinned)
