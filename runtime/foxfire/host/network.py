"""A loaded model: the door through which its runs enter the host."""

import time
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from foxfire.dtypes import Value
from foxfire.errors import FoxfireError, Status
from foxfire.graph.function import Function
from foxfire.host.binder import Binder
from foxfire.host.running.lane import Lane
from foxfire.host.running.run import Run, check_seconds
from foxfire.report import Report
from foxfire.tracing import Trace, TraceLevel

if TYPE_CHECKING:
    from foxfire.host.manager import HostManager


class Network:
    """It keeps the model's signature and its Executables, and nothing of its graph."""

    def __init__(self, host: "HostManager", name: str, function: Function, report: Report) -> None:
        self.name = name
        self.inputs = function.inputs
        self.outputs = function.outputs
        self.report = report
        self.binder = Binder(function.inputs, function.outputs, function.defaults)
        self.scheduler = host.scheduler
        self.lane = Lane((), None, 0)
        self._host = host

    @property
    def queue_depth(self) -> int:
        return len(self.lane.waiting)

    def prepare(
        self,
        inputs: Mapping[str, Any],
        outputs: Sequence[str] | None = None,
        *,
        priority: int = 0,
        timeout: float | None = None,
        queue_timeout: float | None = None,
        trace: Trace | None = None,
    ) -> Run:
        """Bind a request, for `Run.start` or `Run.execute`.

        A lower `priority` goes first. `timeout` counts in seconds from now to the end of the run, and
        `queue_timeout` from when it is queued to when it starts computing.
        """
        start_ns = time.monotonic_ns()
        if trace is None and self._host.tracer is not None:
            trace = self._host.tracer(self)
        args = {}
        try:
            check_seconds("timeout", timeout)
            check_seconds("queue_timeout", queue_timeout)
            if not isinstance(priority, (int, np.integer)):
                raise FoxfireError(Status.INVALID_VALUE, f"priority must be a whole number, got {priority!r}")
            bound, requested = self.binder.bind_inputs(inputs), self.binder.bind_outputs(outputs)
        except FoxfireError as error:
            args = {"status": error.status.name, "error": error.message}
            raise
        finally:
            if trace is not None:
                trace.add("bind", TraceLevel.RUNTIME, start_ns, time.monotonic_ns(), args)
        run = Run(self, bound, requested, start_ns, priority, timeout, queue_timeout, trace)
        if self.lane.batcher is not None:
            run.rows, run.batch_key = self.lane.batcher.classify(inputs, bound)
        return run

    def run(self, inputs: Mapping[str, Any], outputs: Sequence[str] | None = None, **options: Any) -> dict[str, Value]:
        """Compute and return the outputs, on this thread if the device is idle. The options are `prepare`'s."""
        return self.prepare(inputs, outputs, **options).execute()

    def submit(self, inputs: Mapping[str, Any], outputs: Sequence[str] | None = None, **options: Any) -> Run:
        """Queue a run and return at once. The options are `prepare`'s."""
        return self.prepare(inputs, outputs, **options).start()

    def cancel_runs(self, cause: FoxfireError | None = None) -> None:
        for run in list(self.lane.unfinished):
            run.cancel(cause)

    def release(self) -> None:
        """Refuse new runs, wait for those in flight, and give the memory back. It may be called again."""
        self.scheduler.drain(self.lane)
        self.lane.unload()
        self._host.forget(self)
