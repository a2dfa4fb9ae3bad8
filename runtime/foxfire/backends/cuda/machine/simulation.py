"""A card made of host memory and Triton's interpreter, for checking the backend where there is no GPU.

It is as unforgiving as a card may be: new memory holds garbage, and a stream does nothing until it is waited for.
"""

import bisect
import ctypes
import functools
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from foxfire import system
from foxfire.backends.cuda.machine.driver import Driver, Event, Function, Graph, Launch, Stream
from foxfire.backends.cuda.machine.interpreting import interpret
from foxfire.backends.cuda.machine.programs import Program
from foxfire.dtypes import Array

_ALIGNMENT = 256
_GARBAGE = 0xFF  # As floats, NaN.

_Work = Callable[[], object]


@dataclass
class _Event:
    stream: "deque[_Work] | None" = None
    pending_records: int = 0
    time_ns: int | None = None


class SimulatedDriver(Driver):
    """`total_bytes` is the size of the card's memory. It is half of the host's, unless given."""

    name = "simulation"

    def __init__(self, total_bytes: int | None = None) -> None:
        super().__init__()
        self._free_bytes = system.total_memory() // 2 if total_bytes is None else total_bytes
        self._lock = threading.RLock()  # The garbage collector may free memory from inside any call.
        self._allocations: dict[int, Array] = {}
        self._starts: list[int] = []

    def free_bytes(self) -> int:
        return self._free_bytes

    def allocate(self, size: int, *, pinned: bool) -> int | None:
        self.refuse_if_inherited()
        with self._lock:
            if not pinned and size > self._free_bytes:
                return None
            padded = np.full(size + _ALIGNMENT, _GARBAGE, np.uint8)
            skipped = -padded.ctypes.data % _ALIGNMENT
            address = padded.ctypes.data + skipped
            self._allocations[address] = padded[skipped : skipped + size]
            self._free_bytes -= 0 if pinned else size
            bisect.insort(self._starts, address)
            return address

    def free(self, address: int, *, pinned: bool) -> None:
        if self.is_inherited:
            return
        with self._lock:
            self._starts.remove(address)
            size = self._allocations.pop(address).size
            self._free_bytes += 0 if pinned else size

    def _span_of(self, address: int) -> tuple[int, int]:
        with self._lock:
            position = bisect.bisect_right(self._starts, address)
            start = self._starts[position - 1] if position else 0
            return (start, start + self._allocations[start].size) if start else (0, 0)

    def load(self, programs: Sequence[Program], threads: int) -> list[Function | None]:
        return [Function(program, 0, 0, len(program.parameters)) for program in programs]

    def new_stream(self) -> Stream:
        return deque()

    def free_stream(self, stream: Stream) -> None:
        stream.clear()

    def finish(self, stream: Stream) -> None:
        self._work_while(stream, lambda: bool(stream))

    def _work_while(self, stream: Stream, is_wanted: Callable[[], bool]) -> None:
        self.refuse_if_inherited()
        try:
            while is_wanted():
                stream.popleft()()
        except BaseException:
            stream.clear()
            raise

    def new_event(self) -> Event:
        return _Event()

    def free_event(self, event: Event) -> None:
        event.stream = None

    def record(self, event: Event, stream: Stream) -> None:
        def reach() -> None:
            event.pending_records -= 1
            event.time_ns = time.monotonic_ns()

        event.stream = stream
        event.pending_records += 1
        stream.append(reach)

    def wait(self, event: Event) -> None:
        self._work_while(event.stream, lambda: event.pending_records > 0)

    def elapsed_ns(self, start: Event, end: Event) -> int:
        assert not start.pending_records and not end.pending_records, "an event is not past"
        return int(end.time_ns - start.time_ns)

    def copy(self, target: int, source: int, size: int, stream: Stream) -> None:
        def move() -> None:
            assert all(address + size <= self._span_of(address)[1] for address in (target, source)), "a bad copy"
            ctypes.memmove(target, source, size)

        stream.append(move)

    def launch(self, launch: Launch, stream: Stream) -> None:
        stream.append(self._work_of(launch))

    def _work_of(self, launch: Launch) -> _Work:
        program = launch.function.handle
        assert min(launch.grid) > 0, "an empty grid"
        pointers = (ctypes.c_void_p * len(program.parameters)).from_address(launch.parameters)
        kinds = (ctypes.c_int32 if each.type == "i32" else ctypes.c_int64 for each in program.parameters)
        words = [kind.from_address(pointer).value for kind, pointer in zip(kinds, pointers, strict=True)]
        return functools.partial(interpret, program, launch.grid, words, self._span_of)

    def new_graph(self, launches: Sequence[Launch]) -> Graph:
        return [self._work_of(launch) for launch in launches]

    def free_graph(self, graph: Graph) -> None:
        graph.clear()

    def update(self, graph: Graph, position: int, launch: Launch) -> None:
        graph[position] = self._work_of(launch)

    def replay(self, graph: Graph, stream: Stream) -> None:
        stream.extend(graph)
