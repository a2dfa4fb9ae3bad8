"""Runs that no device computes. They are counted and traced like the host's own."""

import math
import threading
import time
from abc import abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any

from foxfire.dtypes import ValueSpec
from foxfire.errors import FoxfireError, Status
from foxfire.host.binder import list_names
from foxfire.host.manager import HostManager, Run
from foxfire_server.repository.queueing import QueueOptions
from foxfire_server.repository.served import Executor, RequestOptions
from foxfire_server.repository.signature import Signature


class HostlessExecutor(Executor):
    """It is its runs' target. `_lock` guards its state and theirs, and nobody is called back while it is held."""

    inputs: tuple[ValueSpec, ...] = ()
    outputs: tuple[ValueSpec, ...] = ()

    def __init__(self, host: HostManager, name: str, signature: Signature) -> None:
        self.name, self.signature, self._host = name, signature, host
        self.target = self
        self._lock = threading.RLock()
        self._unfinished: set[Run] = set()
        self._closed = False

    @abstractmethod
    def cancel(self, run: Run, cause: FoxfireError) -> None: ...

    def abort(self, cause: FoxfireError) -> None:
        for run in self._unfinished.copy():
            self.cancel(run, cause)

    def _prepare(
        self, inputs: Mapping[str, Any], outputs: Sequence[str], options: RequestOptions, queue: QueueOptions
    ) -> Run:
        if missing := [name for name, each in self.signature.inputs.items() if each.required and name not in inputs]:
            subject = "input {} is" if len(missing) == 1 else "inputs {} are"
            raise FoxfireError(Status.UNIDENTIFIED_NAME, f"{subject.format(list_names(missing))} missing")
        trace, tracer = options.trace, self._host.tracer
        if tracer is not None and not options.is_step:
            trace = tracer(self)
        run = Run(
            self,
            dict(inputs),
            tuple(outputs),
            time.monotonic_ns(),
            queue.get("priority", 0),
            options.timeout,
            queue.get("queue_timeout"),
            None,
            queue.get("max_peers"),
            trace,
            None,
        )
        run.is_step, run.rows = options.is_step, self.signature.rows_of(inputs)
        if options.on_prepared is not None:
            options.on_prepared(run)
        return run

    def _admit(self, run: Run) -> None:
        """With the lock."""
        if self._closed:
            raise FoxfireError(Status.BACKEND_UNAVAILABLE, f"model {self.name!r} has been unloaded")
        run.mark_queued(time.monotonic_ns())
        self._unfinished.add(run)

    def _end(self, run: Run, outcome: dict[str, Any] | FoxfireError) -> bool:
        """Without the lock. Whether it was this call that ended the run."""
        with self._lock:
            if run.ended_ns:
                return False
            run.ended_ns, run.expires_ns = time.monotonic_ns(), math.inf
            if isinstance(outcome, FoxfireError):
                run.error = outcome
            else:
                run.outputs = outcome
        run.publish(self._host.scheduler.observers)
        self._unfinished.discard(run)
        run.call_back()
        return True

    def _drain(self) -> None:
        with self._lock:
            self._closed = True
        for run in self._unfinished.copy():
            run.wait()
