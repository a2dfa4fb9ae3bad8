"""All that the machine asks of a card. NVIDIA's driver gives it, and so does the simulation."""

import os
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

from foxfire.backends.cuda.machine.programs import Program
from foxfire.errors import FoxfireError, Status

# Only the driver that made one knows what it is.
Stream: TypeAlias = Any
Event: TypeAlias = Any
Graph: TypeAlias = Any

FORKED = "a GPU cannot be used in a process that was forked after CUDA started; start it with 'spawn' or 'forkserver'"


@dataclass(eq=False)
class Function:
    """A loaded program. It is unloaded with its last reference."""

    handle: Any
    threads: int
    shared_bytes: int
    parameter_count: int


class Launch(NamedTuple):
    """`parameters` is the host address of a pointer to each parameter. A call that takes a Launch copies them."""

    function: Function
    grid: tuple[int, int, int]
    parameters: int


class Driver(ABC):
    """One card. Any thread may make any call.

    Work given to a stream is done in order, at some time before a wait for it returns.
    """

    # Cards of one model have the same name.
    name: str

    def __init__(self) -> None:
        self._process = os.getpid()

    @property
    def is_inherited(self) -> bool:
        """Whether this process is a fork of the one that opened the card. If so, nothing is its own to free."""
        return os.getpid() != self._process

    def refuse_if_inherited(self) -> None:
        if self.is_inherited:
            raise FoxfireError(Status.BACKEND_UNAVAILABLE, FORKED)

    @abstractmethod
    def free_bytes(self) -> int: ...

    @abstractmethod
    def allocate(self, size: int, *, pinned: bool) -> int | None:
        """An address that is a multiple of 256, or None for lack of room.

        Memory that is `pinned` is the host's, and the card reaches it at the same address.
        """

    @abstractmethod
    def free(self, address: int, *, pinned: bool) -> None: ...

    @abstractmethod
    def load(self, programs: Sequence[Program], threads: int) -> list[Function | None]:
        """None stands for a program that asks more than the card has. `threads` may compile."""

    @abstractmethod
    def new_stream(self) -> Stream: ...

    @abstractmethod
    def free_stream(self, stream: Stream) -> None: ...

    @abstractmethod
    def finish(self, stream: Stream) -> None:
        """Wait for all its work."""

    @abstractmethod
    def new_event(self) -> Event: ...

    @abstractmethod
    def free_event(self, event: Event) -> None: ...

    @abstractmethod
    def record(self, event: Event, stream: Stream) -> None: ...

    @abstractmethod
    def wait(self, event: Event) -> None:
        """For the work that came before its last record."""

    @abstractmethod
    def elapsed_ns(self, start: Event, end: Event) -> int:
        """By the card's clock, between two events that are past."""

    @abstractmethod
    def copy(self, target: int, source: int, size: int, stream: Stream) -> None:
        """Each side is the card's memory or pinned."""

    @abstractmethod
    def launch(self, launch: Launch, stream: Stream) -> None: ...

    @abstractmethod
    def new_graph(self, launches: Sequence[Launch]) -> Graph:
        """Of launches that follow one another."""

    @abstractmethod
    def free_graph(self, graph: Graph) -> None: ...

    @abstractmethod
    def update(self, graph: Graph, position: int, launch: Launch) -> None:
        """Give one of its launches new parameters, for later replays."""

    @abstractmethod
    def replay(self, graph: Graph, stream: Stream) -> None: ...
