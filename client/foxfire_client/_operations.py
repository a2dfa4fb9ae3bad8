"""What a client, a graph and an event do, as Steps. The blocking and the asyncio classes each carry them out."""

import time
import weakref
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, Any, Generic, TypeVar

import numpy as np

from foxfire.descriptors import Inputs, Outputs, Result, succeeded
from foxfire.errors import FoxfireError, Status
from foxfire.report import Report
from foxfire.state import CarriedPairs
from foxfire_client import _requests
from foxfire_client._channel import Call, Channel, Pem, Steps
from foxfire_client._leases import Leases
from foxfire_client._upload import Upload
from foxfire_proto import messages
from foxfire_proto.messages import pb

if TYPE_CHECKING:
    from foxfire.graph.loader import Source

GraphT = TypeVar("GraphT", bound="BaseGraph[Any, Any]")
EventT = TypeVar("EventT", bound="BaseEvent")
SequenceT = TypeVar("SequenceT", bound="BaseSequence")
PlanArgument = str | Mapping[str, Any] | None

_POLL_SECONDS = 0.05


class BaseClient(Generic[GraphT, EventT]):
    _api: Any
    _new_graph: Callable[..., GraphT]
    _new_event: Callable[..., EventT]

    def __init__(
        self,
        address: str = "localhost:8001",
        *,
        token: str | None = None,
        tls: bool = False,
        root_certificates: Pem = None,
        certificate: Pem = None,
        private_key: Pem = None,
    ) -> None:
        """Certificates and the key are PEM, as paths or bytes; any of them implies `tls`."""
        self._channel = Channel(self._api, address, token, tls, (root_certificates, certificate, private_key))
        self._leases = Leases()
        self._renewer: Any = None

    def _start_renewing(self) -> None:
        raise NotImplementedError

    def _check(self, model: "Source", *, plan: PlanArgument = None, timeout: float | None = None) -> Steps[Report]:
        """How and where each node would run. A fault in the model is not raised: it is the report's status."""
        try:
            upload = yield partial(Upload, model, None, plan)
        except FoxfireError as error:
            return Report(error.status, error.message)
        return messages.read_report((yield from upload.send("GetBackendCompatibility", timeout)))

    def _init_graph(
        self,
        model: "Source",
        weights: Inputs = (),
        *,
        plan: PlanArgument = None,
        carried: CarriedPairs = (),
        timeout: float | None = None,
    ) -> Steps[GraphT]:
        """Send a model and compile it. `weights` is read one at a time, so it may be a generator."""
        upload = yield partial(Upload, model, weights, plan, carried)
        yield from self._leases.release_dropped()
        info = yield from upload.send("InitGraph", timeout)
        graph = self._new_graph(self, info, {"graph": info.graph})
        self._lease(graph, info.graph, "ReleaseGraph", info.lifetime_seconds)
        return graph

    def _model(self, name: str, version: str | int = "") -> Steps[GraphT]:
        """A model that the server serves. Without a `version`, each run goes to the newest."""
        target = {"model": name, "model_version": str(version)}
        return self._new_graph(self, (yield Call("GetGraphInfo", pb.GetGraphInfoRequest(**target))), target)

    def _init_event(self) -> Steps[EventT]:
        """An event to signal, as the input fence of `run_graph`."""
        return (yield from self._event(Call("InitEvent", pb.Handle()), None))

    def _backend_info(self) -> Steps[dict[str, int | str]]:
        """ONNXIFI's info keys by name, such as OPSET_VERSION."""
        response = yield Call("GetBackendInfo", pb.GetBackendInfoRequest())
        return {entry.name: getattr(entry, entry.WhichOneof("value")) for entry in response.entries}

    def _event(self, call: Call, graph: "BaseGraph[Any, Any] | None") -> Steps[EventT]:
        yield from self._leases.release_dropped()
        response = yield call
        event = self._new_event(self, response.handle, graph)
        self._lease(event, response.handle, "ReleaseEvent", response.lifetime_seconds)
        return event

    def _lease(self, owner: object, handle: str, release_method: str, lifetime: float) -> None:
        self._leases.add(owner, handle, release_method, lifetime)
        if self._renewer is None:
            self._start_renewing()


class BaseGraph(Generic[EventT, SequenceT]):
    _new_sequence: Callable[..., SequenceT]

    def __init__(self, client: BaseClient[Any, EventT], info: Any, target: dict[str, str]) -> None:
        self.inputs = [messages.read_spec(each) for each in info.inputs]
        self.outputs = [messages.read_spec(each) for each in info.outputs]
        self.report = messages.read_report(info.report)
        self._client = client
        self._channel = client._channel
        self._target = target
        self._events: weakref.WeakSet[BaseEvent] = weakref.WeakSet()

    def _run(
        self,
        inputs: Inputs,
        outputs: Outputs = None,
        *,
        priority: int = 0,
        timeout: float | None = None,
        traceparent: str = "",
        sequence: SequenceT | None = None,
    ) -> Steps[dict[str, Any]]:
        """The outputs by name, in one round trip. A lower `priority` goes first; `timeout` is in seconds."""
        request = pb.RunRequest(**self._target)
        _requests.write_io(request, self.inputs, inputs, outputs)
        _requests.write_options(request.options, priority, timeout, False, sequence._handle if sequence else "")
        response = yield Call("Run", request, _requests.deadline(timeout), traceparent)
        return messages.read_result(response).outputs

    def _set_io_and_run(
        self,
        inputs: Inputs,
        outputs: Outputs = None,
        *,
        priority: int = 0,
        timeout: float | None = None,
        trace: bool | int = False,
        traceparent: str = "",
        sequence: SequenceT | None = None,
    ) -> Steps[EventT]:
        """Queue a run and return its event at once. `trace` may be a mask of TraceLevels."""
        request = pb.RunRequest(**self._target)
        _requests.write_io(request, self.inputs, inputs, outputs)
        _requests.write_options(request.options, priority, timeout, trace, sequence._handle if sequence else "")
        call = Call("SetIOAndRun", request, _requests.deadline(timeout), traceparent)
        return (yield from self._client._event(call, self))

    def _set_io(self, inputs: Inputs, outputs: Outputs = None) -> Steps[None]:
        """Bind what `run_graph` uses. Arrays are sent now; shared memory is read by each run."""
        request = pb.SetGraphIORequest(graph=self._handle())
        _requests.write_io(request, self.inputs, inputs, outputs)
        yield Call("SetGraphIO", request)

    def _run_graph(
        self,
        fence: EventT | None = None,
        *,
        priority: int = 0,
        timeout: float | None = None,
        trace: bool | int = False,
        traceparent: str = "",
        sequence: SequenceT | None = None,
    ) -> Steps[EventT]:
        """Return the event of a run on the binding of `set_io`, which starts when `fence` fires."""
        request = pb.RunGraphRequest(graph=self._handle(), input_fence=fence._as_fence() if fence else "")
        _requests.write_options(request.options, priority, timeout, trace, sequence._handle if sequence else "")
        return (yield from self._client._event(Call("RunGraph", request, traceparent=traceparent), self))

    def _init_sequence(self, initial: Mapping[str, Any] | None = None, *, room: int = 0) -> Steps[SequenceT]:
        """A state on the server, for runs to name. It starts from `initial` for the carried inputs named there."""
        if "graph" not in self._target:
            raise FoxfireError(Status.INVALID_GRAPH, "only a graph from init_graph carries state")
        if not isinstance(room, int) or not 0 <= room < 2**64:
            raise FoxfireError(Status.INVALID_VALUE, f"room must be a whole number from 0, got {room!r}")
        request = pb.InitSequenceRequest(graph=self._target["graph"], room=room)
        for name, value in (initial or {}).items():
            messages.write_value(request.initial[name], np.asarray(value))
        yield from self._client._leases.release_dropped()
        response = yield Call("InitSequence", request)
        sequence = self._new_sequence(self, response.handle)
        self._client._lease(sequence, response.handle, "ReleaseSequence", response.lifetime_seconds)
        return sequence

    def _release(self) -> Steps[None]:
        """Wait for the graph's runs and free it. A served model stays as it is."""
        yield from self._client._leases.release(self._target.get("graph", ""))

    def _leave(self, *, failed: bool) -> Steps[None]:
        """A block that raised does not wait for its runs, and a failure to release must not hide what it raised."""
        if not failed:
            return (yield from self._release())
        with suppress(FoxfireError):
            for event in list(self._events):
                yield from event._cancel()
            yield from self._release()

    def _handle(self) -> str:
        if "graph" not in self._target:
            message = "a served model is shared, so it keeps no binding; use run or set_io_and_run"
            raise FoxfireError(Status.INVALID_GRAPH, message)
        return self._target["graph"]


class BaseSequence:
    def __init__(self, graph: BaseGraph[Any, Any], handle: str) -> None:
        self._graph, self._channel, self._handle = graph, graph._channel, handle

    def _release(self) -> Steps[None]:
        """Free its state, once its queued runs have finished."""
        yield from self._graph._client._leases.release(self._handle)

    def _leave(self, *, failed: bool) -> Steps[None]:
        """A failure to release must not hide what a block raised."""
        with suppress(*[FoxfireError] * failed):
            yield from self._release()


class BaseEvent:
    def __init__(self, client: BaseClient[Any, Any], handle: str, graph: BaseGraph[Any, Any] | None) -> None:
        self._client = client
        self._channel = client._channel
        self._handle = handle
        self._graph = graph  # Its lease must last as long as the run.
        self._result: Result | None = None
        if graph is not None:
            graph._events.add(self)

    def _wait(self, timeout: float | None = None, *, check: bool = True) -> Steps[Result]:
        """The result, which the server then forgets. Without `check`, a failed run's is returned too.

        If the time is up first, DEADLINE_EXCEEDED is raised and the run goes on.
        """
        end = None if timeout is None else time.monotonic() + _requests.milliseconds(timeout) / 1000
        while self._result is None:
            left = None if end is None else end - time.monotonic()
            response = yield from self._wait_once(left)
            if response is not None and response.HasField("result"):
                self._result = messages.read_result(response.result)
                with suppress(FoxfireError):  # The result is still good.
                    yield from self._release()
            elif self._result is None and end is not None and time.monotonic() >= end:
                raise FoxfireError(Status.DEADLINE_EXCEEDED, f"the event has not fired after {timeout:g} s")
        return succeeded(self._result) if check else self._result

    def _wait_once(self, seconds: float | None) -> Steps[Any]:
        """A server that has too many waits is polled instead."""
        request = pb.WaitEventRequest(event=self._handle, timeout_ms=_requests.milliseconds(seconds))
        try:
            return (yield from self._ask(Call("WaitEvent", request, _requests.deadline(seconds))))
        except FoxfireError as error:
            if error.status != Status.NO_DEVICE_RESOURCES:
                raise
        return (yield partial(time.sleep, _POLL_SECONDS))

    def _done(self) -> Steps[bool]:
        """Whether the event has fired."""
        response = yield from self._ask(Call("GetEventState", pb.Handle(handle=self._handle)))
        return response is None or response.HasField("result")

    def _signal(self) -> Steps[None]:
        """Fire an event from `init_event`."""
        if (yield from self._ask(Call("SignalEvent", pb.Handle(handle=self._handle)))) is None:
            raise FoxfireError(Status.INVALID_STATE, "the event has fired already")

    def _cancel(self) -> Steps[None]:
        """Stop the event's run. An event that has not fired yet fires with CANCELLED."""
        yield from self._ask(Call("CancelEvent", pb.Handle(handle=self._handle)))

    def _release(self) -> Steps[None]:
        """Give up a result without waiting for it. The run goes on."""
        yield from self._client._leases.release(self._handle)

    def _ask(self, call: Call) -> Steps[Any]:
        """None if a wait has collected the result, perhaps on another thread meanwhile."""
        try:
            return None if self._result is not None else (yield call)
        except FoxfireError:
            if self._result is None:
                raise
            return None

    def _as_fence(self) -> str:
        if self._result is None:
            return self._handle
        if self._result.status != Status.SUCCESS:
            raise FoxfireError(self._result.status, f"the input fence failed: {self._result.message}")
        return ""
