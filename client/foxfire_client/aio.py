"""The client for asyncio. It has the methods of the blocking one, and each is awaited."""

import asyncio
import functools
import weakref
from collections.abc import AsyncIterator, Callable, Coroutine, Iterator
from typing import Any, Concatenate, ParamSpec, Self, TypeVar

import grpc

from foxfire_client._channel import Call, Channel, Steps, T
from foxfire_client._leases import Leases
from foxfire_client._operations import BaseClient, BaseEvent, BaseGraph, BaseSequence

__all__ = ["Client", "Event", "Graph", "Sequence"]

_Arguments = ParamSpec("_Arguments")
_Owner = TypeVar("_Owner", bound=BaseClient[Any, Any] | BaseGraph[Any, Any] | BaseSequence | BaseEvent)


async def _carry_out(channel: Channel, steps: Steps[T]) -> T:
    resume: Callable[[Any], Any] = steps.send
    outcome: Any = None
    while True:
        try:
            step = resume(outcome)
        except StopIteration as end:
            return end.value
        try:
            resume, outcome = steps.send, await _perform(channel, step)
        except Exception as error:
            resume, outcome = steps.throw, channel.error_of(error)


async def _perform(channel: Channel, step: Call | Callable[[], Any]) -> Any:
    if not isinstance(step, Call):
        return await asyncio.to_thread(step)
    return await channel.start(step, _off_the_loop(step.request) if step.streams else step.request)


async def _off_the_loop(parts: Iterator[Any]) -> AsyncIterator[Any]:
    """Making a part may read a file."""
    while (part := await asyncio.to_thread(next, parts, None)) is not None:
        yield part


def _awaited(
    operation: Callable[Concatenate[_Owner, _Arguments], Steps[T]],
) -> Callable[Concatenate[_Owner, _Arguments], Coroutine[Any, Any, T]]:
    @functools.wraps(operation)
    async def method(owner: _Owner, /, *args: _Arguments.args, **kwargs: _Arguments.kwargs) -> T:
        return await _carry_out(owner._channel, operation(owner, *args, **kwargs))

    return method


class Event(BaseEvent):
    """Cancelling a task that waits for it leaves its run going."""

    wait = _awaited(BaseEvent._wait)
    done = _awaited(BaseEvent._done)
    signal = _awaited(BaseEvent._signal)
    cancel = _awaited(BaseEvent._cancel)
    release = _awaited(BaseEvent._release)


class Sequence(BaseSequence):
    """The state that a graph's runs carry from one to the next."""

    release = _awaited(BaseSequence._release)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, failure: object, *_: object) -> None:
        await _carry_out(self._channel, self._leave(failed=failure is not None))


class Graph(BaseGraph[Event, Sequence]):
    """Cancelling a task that awaits `run` stops the run."""

    _new_sequence = Sequence

    init_sequence = _awaited(BaseGraph[Event, Sequence]._init_sequence)
    run = _awaited(BaseGraph[Event, Sequence]._run)
    set_io_and_run = _awaited(BaseGraph[Event, Sequence]._set_io_and_run)
    set_io = _awaited(BaseGraph[Event, Sequence]._set_io)
    run_graph = _awaited(BaseGraph[Event, Sequence]._run_graph)
    release = _awaited(BaseGraph[Event, Sequence]._release)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, failure: object, *_: object) -> None:
        await _carry_out(self._channel, self._leave(failed=failure is not None))


class Client(BaseClient[Graph, Event]):
    """A connection to a server. Make it in the event loop that will use it."""

    _api, _new_graph, _new_event = grpc.aio, Graph, Event

    check = _awaited(BaseClient[Graph, Event]._check)
    init_graph = _awaited(BaseClient[Graph, Event]._init_graph)
    model = _awaited(BaseClient[Graph, Event]._model)
    init_event = _awaited(BaseClient[Graph, Event]._init_event)
    backend_info = _awaited(BaseClient[Graph, Event]._backend_info)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def close(self) -> None:
        """Cancel the runs that have not finished, release what is left, and disconnect."""
        if self._renewer is not None:
            self._renewer.cancel()
        await _carry_out(self._channel, self._leases.release_all())
        self._channel.closed = True
        await self._channel.grpc.close()

    def _start_renewing(self) -> None:
        self._renewer = asyncio.create_task(_renew(self._channel, self._leases, weakref.ref(self)))


async def _renew(channel: Channel, leases: Leases, client: Callable[[], object]) -> None:
    while True:
        await asyncio.sleep(leases.renew_seconds)
        await _carry_out(channel, leases.renew())
        if client() is None:
            return
