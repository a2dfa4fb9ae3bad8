"""The client for threads. Any number of them may share one."""

import functools
import threading
import weakref
from collections.abc import Callable
from typing import Any, Concatenate, ParamSpec, Self, TypeVar

import grpc

from foxfire_client._channel import Call, Channel, Steps, T
from foxfire_client._leases import Leases
from foxfire_client._operations import BaseClient, BaseEvent, BaseGraph, BaseSequence

_Arguments = ParamSpec("_Arguments")
_Owner = TypeVar("_Owner", bound=BaseClient[Any, Any] | BaseGraph[Any, Any] | BaseSequence | BaseEvent)


def _carry_out(channel: Channel, steps: Steps[T]) -> T:
    resume: Callable[[Any], Any] = steps.send
    outcome: Any = None
    while True:
        try:
            step = resume(outcome)
        except StopIteration as end:
            return end.value
        try:
            resume, outcome = steps.send, channel.start(step, step.request) if isinstance(step, Call) else step()
        except Exception as error:
            resume, outcome = steps.throw, channel.error_of(error)


def _blocking(
    operation: Callable[Concatenate[_Owner, _Arguments], Steps[T]],
) -> Callable[Concatenate[_Owner, _Arguments], T]:
    @functools.wraps(operation)
    def method(owner: _Owner, /, *args: _Arguments.args, **kwargs: _Arguments.kwargs) -> T:
        return _carry_out(owner._channel, operation(owner, *args, **kwargs))

    return method


class Event(BaseEvent):
    """It fires once: when its run ends, or when it is signalled."""

    wait = _blocking(BaseEvent._wait)
    done = _blocking(BaseEvent._done)
    signal = _blocking(BaseEvent._signal)
    cancel = _blocking(BaseEvent._cancel)
    release = _blocking(BaseEvent._release)


class Sequence(BaseSequence):
    """The state that a graph's runs carry from one to the next."""

    release = _blocking(BaseSequence._release)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, failure: object, *_: object) -> None:
        _carry_out(self._channel, self._leave(failed=failure is not None))


class Graph(BaseGraph[Event, Sequence]):
    """A compiled model on the server, with its `inputs`, `outputs` and `report`."""

    _new_sequence = Sequence

    init_sequence = _blocking(BaseGraph[Event, Sequence]._init_sequence)
    run = _blocking(BaseGraph[Event, Sequence]._run)
    set_io_and_run = _blocking(BaseGraph[Event, Sequence]._set_io_and_run)
    set_io = _blocking(BaseGraph[Event, Sequence]._set_io)
    run_graph = _blocking(BaseGraph[Event, Sequence]._run_graph)
    release = _blocking(BaseGraph[Event, Sequence]._release)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, failure: object, *_: object) -> None:
        _carry_out(self._channel, self._leave(failed=failure is not None))


class Client(BaseClient[Graph, Event]):
    """A connection to a server. It keeps its graphs and events from expiring."""

    _api, _new_graph, _new_event = grpc, Graph, Event

    check = _blocking(BaseClient[Graph, Event]._check)
    init_graph = _blocking(BaseClient[Graph, Event]._init_graph)
    model = _blocking(BaseClient[Graph, Event]._model)
    init_event = _blocking(BaseClient[Graph, Event]._init_event)
    backend_info = _blocking(BaseClient[Graph, Event]._backend_info)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Cancel the runs that have not finished, release what is left, and disconnect."""
        _carry_out(self._channel, self._leases.release_all())
        self._channel.closed = True
        if self._renewer is not None:
            self._renewer()
        self._channel.grpc.close()

    def _start_renewing(self) -> None:
        stop = threading.Event()
        self._renewer = weakref.finalize(self, stop.set)
        arguments = self._channel, self._leases, stop
        threading.Thread(target=_renew, args=arguments, name="foxfire-keep-alive", daemon=True).start()


def _renew(channel: Channel, leases: Leases, stop: threading.Event) -> None:
    while not stop.wait(leases.renew_seconds):
        _carry_out(channel, leases.renew())
