"""Streams, each lent to one thread at a time, so that one run's copies overlap another's kernels."""

import contextlib
import functools
import weakref
from collections.abc import Iterator

from foxfire.backends.cuda.machine.driver import Driver, Event, Stream
from foxfire.backends.cuda.machine.pools import Allocation, Pool
from foxfire.dtypes import Array
from foxfire.errors import FoxfireError

# Of each of a lane's two pinned buffers.
STAGING_BYTES = 2 << 20
_MAX_IDLE_LANES = 16


class Lane:
    def __init__(self, driver: Driver, pinned: Pool) -> None:
        self._driver, self._pinned = driver, pinned
        self.stream = driver.new_stream()
        self._events: list[Event] = []
        weakref.finalize(self, _close, driver, self.stream, self._events).atexit = False

    def events(self, count: int) -> list[Event]:
        while len(self._events) < count:
            self._events.append(self._driver.new_event())
        return self._events[:count]

    @functools.cached_property
    def _staging(self) -> list[tuple[Allocation, Array]]:
        buffers = [self._pinned.take(STAGING_BYTES, lasting=True) for _ in range(2)]
        return [(buffer, buffer.on_host()) for buffer in buffers]

    def upload(self, source: Array, address: int) -> None:
        """Of bytes. The host fills one buffer while the card reads the other."""
        driver, events = self._driver, self.events(2)
        for turn, start in enumerate(range(0, source.size, STAGING_BYTES)):
            (buffer, staged), part = self._staging[turn % 2], source[start : start + STAGING_BYTES]
            if turn >= 2:
                driver.wait(events[turn % 2])
            staged[: part.size] = part
            driver.copy(address + start, buffer.address, part.size, self.stream)
            if start + 2 * STAGING_BYTES < source.size:
                driver.record(events[turn % 2], self.stream)
        driver.finish(self.stream)

    def download(self, address: int, target: Array) -> None:
        """Of bytes. The card fills one buffer while the host reads the other."""
        driver, events = self._driver, self.events(2)
        parts = [target[start : start + STAGING_BYTES] for start in range(0, target.size, STAGING_BYTES)]
        for turn in range(len(parts) + 1):
            if turn < len(parts):
                buffer, _ = self._staging[turn % 2]
                driver.copy(buffer.address, address + turn * STAGING_BYTES, parts[turn].size, self.stream)
                driver.record(events[turn % 2], self.stream)
            if turn:
                (_, staged), part = self._staging[(turn - 1) % 2], parts[turn - 1]
                driver.wait(events[(turn - 1) % 2])
                part[:] = staged[: part.size]


def _close(driver: Driver, stream: Stream, events: list[Event]) -> None:
    for event in events:
        driver.free_event(event)
    driver.free_stream(stream)


class Lanes:
    def __init__(self, driver: Driver, pinned: Pool) -> None:
        self._driver, self._pinned = driver, pinned
        self._idle: list[Lane] = []

    @contextlib.contextmanager
    def borrow(self) -> Iterator[Lane]:
        """The borrower waits for the work that it gives. So no memory is ever freed while the card uses it."""
        self._driver.refuse_if_inherited()
        try:
            lane = self._idle.pop()
        except IndexError:
            lane = Lane(self._driver, self._pinned)
        try:
            yield lane
        except BaseException:
            with contextlib.suppress(FoxfireError):
                self._driver.finish(lane.stream)
            raise
        if len(self._idle) < _MAX_IDLE_LANES:
            self._idle.append(lane)
