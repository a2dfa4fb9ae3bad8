"""Launches with their parameters laid out as the driver reads them, and CUDA graphs of such launches."""

import itertools
import weakref
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from foxfire.backends.cuda.machine.driver import Driver, Function, Graph, Launch, Stream
from foxfire.dtypes import Array

# The first words of a run's addresses: 0, the start of its scratch memory, and that of its flags.
NOWHERE, SCRATCH, FLAGS = range(RESERVED_ADDRESSES := 3)
_NO_ADDRESSES = np.zeros(1, np.int64)
_WORD_BYTES = 8


class Work(NamedTuple):
    """A launch for any run. Each parameter is the number of one of the run's addresses, and what is added to that."""

    function: Function
    grid: tuple[int, int, int]
    parameters: Sequence[tuple[int, int]]


class Packed:
    """Each parameter has a 64-bit word, whose first bytes serve for an int32. One thread may use it at a time."""

    def __init__(self, works: Sequence[Work], addresses: Array = _NO_ADDRESSES) -> None:
        counts = [work.function.parameter_count for work in works]
        hidden = ([(NOWHERE, 0)] * (count - len(work.parameters)) for work, count in zip(works, counts, strict=True))
        pairs = [pair for work, more in zip(works, hidden, strict=True) for pair in (*work.parameters, *more)]
        self._numbers, self._added = np.array(pairs, np.int64).reshape(-1, 2).T
        self._owners = np.repeat(np.arange(len(works)), counts)
        self._addresses = addresses.copy()
        self._words = addresses[self._numbers] + self._added
        self._pointers = self._words.ctypes.data + _WORD_BYTES * np.arange(len(pairs), dtype=np.int64)
        starts = itertools.accumulate((_WORD_BYTES * count for count in counts), initial=self._pointers.ctypes.data)
        self.launches = [Launch(work.function, work.grid, start) for work, start in zip(works, starts, strict=False)]

    def bind(self, addresses: Array) -> list[int]:
        """Take another run's addresses. It gives the positions of the launches that this changes."""
        moved = addresses != self._addresses
        if not moved.any():
            return []
        self._addresses[:] = addresses
        np.add(addresses[self._numbers], self._added, out=self._words)
        return list(dict.fromkeys(self._owners[moved[self._numbers]].tolist()))


class Graphs:
    """Launches as graphs of `length` launches each. One thread may use them at a time."""

    def __init__(self, driver: Driver, works: Sequence[Work], addresses: Array, length: int) -> None:
        self._driver, self._length, self._packed = driver, length, Packed(works, addresses)
        self._graphs: list[Graph] = []
        weakref.finalize(self, _free, driver, self._graphs, self._packed).atexit = False
        for start in range(0, len(works), length):
            self._graphs.append(driver.new_graph(self._packed.launches[start : start + length]))

    def __len__(self) -> int:
        return len(self._graphs)

    def bind(self, addresses: Array) -> None:
        for position in self._packed.bind(addresses):
            graph, within = divmod(position, self._length)
            self._driver.update(self._graphs[graph], within, self._packed.launches[position])

    def replay(self, index: int, stream: Stream) -> None:
        self._driver.replay(self._graphs[index], stream)


def _free(driver: Driver, graphs: list[Graph], _functions: Packed) -> None:
    """The functions stay loaded until their graphs are gone."""
    for graph in graphs:
        driver.free_graph(graph)
