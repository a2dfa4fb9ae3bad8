"""One worker: a whole server on the shared ports, whose life the parent directs."""

import contextlib
import dataclasses
import threading
import time
from collections.abc import Callable
from typing import Any

from foxfire.errors import FoxfireError
from foxfire.host.manager import HostManager
from foxfire.limits import LIMITS
from foxfire_server.assembly import Assembly
from foxfire_server.door import logs
from foxfire_server.door.entrance import Door
from foxfire_server.door.grpc_port import GrpcPort
from foxfire_server.door.http.routes import RouteSet
from foxfire_server.door.tuning import tune_python
from foxfire_server.open_inference import grpc_stream
from foxfire_server.open_inference.calls import OpenInferenceCalls
from foxfire_server.open_inference.diagnostics import LogSettings, TraceValues
from foxfire_server.repository.snapshot import Mismatches, Snapshot
from foxfire_server.status.measures import Measures, slow_trace
from foxfire_server.workers.calls import WorkerCalls, WorkerRegions
from foxfire_server.workers.link import Link
from foxfire_server.workers.passing import STREAMED_INFERENCE, Passing, PassingPort, Peers
from foxfire_server.workers.plan import Plan, observers_of, share_of
from foxfire_server.workers.sums import Sums


class Worker(Assembly):
    """It takes no connection until the parent tells it to `listen`."""

    def __init__(self, plan: Plan, index: int, parent: Link) -> None:
        for field in dataclasses.fields(LIMITS):
            setattr(LIMITS, field.name, getattr(plan.limits, field.name))
        settings = share_of(plan.settings, index)
        logs.configure(settings.log_level, settings.log_format, settings.log_file)
        _set_logs(plan.log_settings)
        tune_python()
        self._parent, self._peers = parent, Peers(index, settings.workers)
        self.stopped = threading.Event()
        door = Door(settings)
        door.regions = self._regions = WorkerRegions(settings.allow_shared_memory, parent)
        self._passing = Passing(door, self._peers)
        with logs.quiet() if index else contextlib.nullcontext():
            super().__init__(door, plan.paths, plan.handles, observers_of(plan.observers, settings.workers))
        self._peers.handlers["slow_trace"] = lambda _, number: slow_trace(self.repository, number)

    def handlers(self) -> dict[str, Callable[..., Any]]:
        """The parent's calls."""
        plain: dict[str, Callable[..., Any]] = {
            "listen": self.listen,
            "set_obstacle": self.set_obstacle,
            "change": self._change,
            "adopt": self._adopt,
            "report": self._sums.report,
            "drop_region": self._regions.drop_here,
            "set_logs": _set_logs,
            "set_traces": self._set_traces,
            "begin_to_stop": self._begin_to_stop,
            "refuse_new_work": self.refuse_new_work,
            "finish_requests": self.finish_requests,
            "close": self.close,
        }
        return {name: _without_caller(each) for name, each in plain.items()} | {
            "meet": lambda caller, index: self._peers.meet(index, caller.descriptor),
            "add_region": lambda caller, *window: self._regions.add_here(*window, caller.descriptor),  # type: ignore[call-arg]
        }

    def stop_alone(self) -> None:
        """Finish what was accepted, and leave the rest to the others."""
        self._parent.call("leave", self._peers.index)
        deadline = time.monotonic() + self.door.settings.grace_seconds
        for step in (self.refuse_new_work, self.finish_requests):
            step(max(deadline - time.monotonic(), 0))
        self._peers.finish_calls(deadline)  # The requests of another worker's stream hold no place here.
        self._sums.hand_in()
        self.close(max(deadline - time.monotonic(), 0))

    # The parts in which it differs from a lone server

    def _make_host(self) -> HostManager:
        host = super()._make_host()
        for device in host.devices:
            device.memory_bytes = max(device.memory_bytes // self._peers.count, 1)
        return host

    def _make_measures(self) -> Measures:
        self._sums = Sums(self.door, self.repository, self._parent, self._peers)
        return self._sums

    def _make_calls(self, host: HostManager) -> OpenInferenceCalls:
        links: dict[str, Any] = {"parent": self._parent, "peers": self._peers, "passing": self._passing}
        calls = WorkerCalls(self.door, host, self.repository, self.trace_settings, **links, sums=self._sums)
        self._passing.answers[STREAMED_INFERENCE] = lambda caller, visit, message: grpc_stream.answer_passed(
            calls, message, visit, on_queued=lambda: caller.tell("queued")
        )
        return calls

    def _make_grpc_port(self) -> GrpcPort:
        return PassingPort(self.door, self._passing)

    def _make_inference_routes(self, calls: OpenInferenceCalls) -> RouteSet:
        return self._passing.wrap_routes(super()._make_inference_routes(calls))

    # Models and settings

    def _changes(self) -> dict[str, Callable[..., object]]:
        repository = self.repository
        return {
            "start": lambda: self.startup.load(self.stopped),
            "poll": repository.poll,
            "load": repository.load,
            "unload": lambda name, with_members: repository.unload(name, with_members=with_members),
            "reload": repository.reload,
            "withdraw": self.startup.withdraw,
        }

    def _change(self, method: str, *arguments: Any) -> tuple[FoxfireError | None, Snapshot]:
        """One that fails may have changed something too, if only a reason in the index."""
        fault = None
        try:
            self._changes()[method](*arguments)
        except FoxfireError as error:
            fault = FoxfireError(error.status, error.message)
        return fault, self.startup.snapshot()

    def _adopt(self, snapshot: Snapshot) -> Mismatches:
        with logs.quiet():  # The worker that made the change has said it all.
            return self.startup.adopt(snapshot, lambda name: self._parent.call("upload", name), self.stopped)

    def _set_traces(self, model: str, changes: TraceValues, is_repeat: bool) -> TraceValues:
        match changes.get("trace_count"):
            case [text] if text.isascii() and text.isdecimal() and len(text) < 11:
                share, rest = divmod(int(text), self._peers.count)
                changes = changes | {"trace_count": [str(share + (self._peers.index < rest))]}
        with logs.quiet() if is_repeat else contextlib.nullcontext():
            return self.trace_settings.exchange(model, changes)

    def _begin_to_stop(self) -> None:
        self.stopped.set()


def _set_logs(settings: dict[str, Any]) -> None:
    with logs.quiet():
        LogSettings().exchange(settings)


def _without_caller(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda _, *arguments: function(*arguments)
