"""The parent of the workers. To its caller it is what a `Server` is."""

import dataclasses
import logging
import socket
import sys
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import wait
from contextlib import ExitStack, suppress
from typing import Any

from foxfire.errors import FoxfireError, Status
from foxfire.limits import LIMITS
from foxfire.observers.settings import ObserverSettings
from foxfire_server.door import listening
from foxfire_server.door.budgets import stopping
from foxfire_server.door.logs import log
from foxfire_server.door.notices import log_listening, log_readiness
from foxfire_server.onnxifi.settings import OnnxifiSettings
from foxfire_server.open_inference.diagnostics import TraceValues
from foxfire_server.settings import ServerSettings
from foxfire_server.workers.crew import Crew, WorkerProcess, call_each
from foxfire_server.workers.mirrored import Mirrored
from foxfire_server.workers.models import SharedModels
from foxfire_server.workers.plan import Plan, share_of
from foxfire_server.workers.tally import Tally

_ANSWER_SECONDS = 5.0  # For a step that waits for nothing.
_CLOSE_SECONDS = 60.0  # Beyond the grace, for Python steps to finalize and traces to be written.


class Supervisor:
    """It is live from when it is made, with one worker. The others take connections once they have the models."""

    def __init__(
        self, paths: Sequence[str], settings: ServerSettings, handles: OnnxifiSettings, observers: ObserverSettings
    ) -> None:
        if sys.platform != "linux":
            raise FoxfireError(Status.UNSUPPORTED_PROPERTY, "--workers needs Linux, which spreads a port's connections")
        settings = listening.resolved(settings)
        share_of(settings, 0)  # A wrong device is told before anything starts.
        self.obstacle: str | None = "the server is starting"  # Why it is not ready.
        self._has_started = self._is_stopping = False
        self._readiness = threading.Lock()
        self._ending = threading.Event()
        self._fault: FoxfireError | None = None
        handlers: dict[str, Callable[..., Any]] = {}
        self._crew = Crew(settings.workers, handlers, self._replace, self._on_crew_change)
        self._models = SharedModels(self._crew, self._on_models_change)
        self._mirrored = Mirrored(self._crew, settings.allow_shared_memory)
        self._tally = Tally(self._crew)
        handlers |= self._handlers()
        with ExitStack() as stack:
            self._settings, metrics_address = self._reserve_ports(settings, stack)
            log_settings = self._mirrored.exchange_log_settings({})
            self._plan = Plan(paths, self._settings, handles, observers, LIMITS, log_settings)
            stack.callback(self._kill_all)
            first, *self._waiting = self._crew.start()
            self._build([first])
            first.joined_at = time.monotonic()
            first.link.call("listen")
            self._resources = stack.pop_all()
        log_listening(self._settings, self.grpc_address, self.http_address, metrics_address)

    def served_names(self) -> list[str]:
        return sorted({name for name, _ in self._models.snapshot.served()})

    def change_trace_settings(self, changes: TraceValues) -> None:
        self._mirrored.exchange_trace_settings("", changes)

    def load(self) -> None:
        """One worker loads first, so that the others find the models compiled, and map the same weights."""
        self._models.change("start")
        self._build(self._waiting)
        self._enlist(self._waiting)
        self._has_started = True
        log("workers started", pids=" ".join(str(each.process.pid) for each in self._crew.serving()))
        self._crew.begin_replacing()
        self._update_readiness()

    def watch(self) -> None:
        """Follow the disk until the server stops, if that is asked for. Raises if no worker can be kept alive."""
        while not self._ending.wait(self._settings.watch or None):
            with suppress(FoxfireError):  # It has been logged, be it a model's fault or a worker's end.
                self._models.change("poll")
        if self._fault is not None:
            raise self._fault

    def stop(self, drain: bool = True) -> None:
        """All finish each step before any takes the next, so an owner is there for what others have accepted."""
        self._is_stopping = True
        self._ending.set()
        workers = [each for each in self._crew.stop_replacing() if each.is_built]
        _call_within(_ANSWER_SECONDS, workers, "begin_to_stop")
        self._update_readiness()
        log("stopping")
        time.sleep(self._settings.drain_seconds if drain else 0)
        deadline = time.monotonic() + self._settings.grace_seconds

        def step(method: str, margin: float) -> list[Any]:
            left = max(deadline - time.monotonic(), 0)
            return _call_within(left + margin, workers, method, left)

        step("refuse_new_work", _ANSWER_SECONDS)
        if unfinished := sum(step("finish_requests", _ANSWER_SECONDS)):
            log("requests cut off", logging.WARNING, count=unfinished, limit="grace_seconds")
        answered = sum(step("close", _CLOSE_SECONDS))
        self._resources.close()
        log("stopped", answered=answered)

    def _handlers(self) -> dict[str, Callable[..., Any]]:
        """The workers' calls."""
        calls: dict[str, Callable[..., Any]] = {
            "change": self._models.change,
            "upload": self._models.upload,
            "register_region": self._mirrored.register_region,
            "unregister_region": self._mirrored.unregister_region,
            "log_settings": self._mirrored.exchange_log_settings,
            "trace_settings": self._mirrored.exchange_trace_settings,
            "leave": self._crew.let_leave,
            "gather": self._tally.gather,
        }
        return {name: lambda _, *arguments, call=call: call(*arguments) for name, call in calls.items()}

    def _reserve_ports(self, settings: ServerSettings, stack: ExitStack) -> tuple[ServerSettings, str | None]:
        """The settings with the ports' real numbers, and the address of the metrics' own port."""
        http, metrics = listening.http_sockets(settings, stack, listening.reserve)
        grpc = None
        if settings.allow_grpc:
            grpc = stack.enter_context(listening.reserve(settings.host, settings.grpc_port, "--grpc-port"))
        self.grpc_address, self.http_address = listening.address_of(grpc), listening.address_of(http)
        sockets = {"grpc_port": grpc, "http_port": http, "metrics_port": metrics}
        ports = {name: each.getsockname()[1] for name, each in sockets.items() if each}
        return dataclasses.replace(settings, **ports), listening.address_of(metrics) if metrics else None

    def _build(self, workers: Sequence[WorkerProcess]) -> None:
        outcomes = [each.link.start("build", self._plan, each.index).outcome for each in workers]
        for worker, outcome in zip(workers, outcomes, strict=True):
            outcome.result()
            worker.is_built = True

    def _replace(self, worker: WorkerProcess) -> None:
        self._build([worker])
        self._enlist([worker])

    def _enlist(self, newcomers: Sequence[WorkerProcess]) -> None:
        with (
            self._models.catching_up(newcomers, at_start=not self._has_started),
            self._mirrored.catching_up(newcomers),
            self._readiness,
        ):
            if self._is_stopping:
                raise stopping()
            for worker in newcomers:
                for other in self._crew.serving():
                    _introduce(worker, other)
                worker.link.call("set_obstacle", self.obstacle)
                worker.joined_at = time.monotonic()
            for worker in newcomers:
                worker.link.call("listen")

    def _on_models_change(self) -> None:
        self._tally.keep_only(self._models.snapshot.served())
        self._update_readiness()

    def _on_crew_change(self) -> None:
        if (troubles := list(self._crew.troubles.values())) and not self._crew.serving():
            self._fault = FoxfireError(Status.FATAL_ERROR, f"no worker is left; {troubles[0]}")
            self._ending.set()
        self._update_readiness()

    def _update_readiness(self) -> None:
        with self._readiness:
            if self._is_stopping:
                obstacle: str | None = "the server is stopping"
            elif not self._has_started:
                return
            else:
                obstacle = next(iter(self._crew.troubles.copy().values()), self._models.snapshot.obstacle)
            if obstacle != self.obstacle:
                _call_within(_ANSWER_SECONDS, self._crew.serving(), "set_obstacle", obstacle)
                self.obstacle = obstacle
                if not self._is_stopping:
                    log_readiness(obstacle)

    def _kill_all(self) -> None:
        workers = self._crew.stop_replacing()
        for each in workers:
            each.process.kill()
        for each in workers:
            each.process.wait()


def _introduce(newcomer: WorkerProcess, other: WorkerProcess) -> None:
    one_end, other_end = socket.socketpair()
    with one_end, other_end:
        newcomer.link.call("meet", other.index, descriptor=one_end.fileno())
        call_each([other], "meet", newcomer.index, descriptor=other_end.fileno())


def _call_within(seconds: float, workers: Sequence[WorkerProcess], method: str, *arguments: Any) -> list[Any]:
    """The results of those that answer in time."""
    done, _ = wait([each.link.start(method, *arguments).outcome for each in workers], seconds)
    return [each.result() for each in done if each.exception() is None]
