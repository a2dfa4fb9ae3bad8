"""A loaded model: the door through which its runs enter the host."""

import time
from collections.abc import Callable, Mapping, Sequence
from numbers import Integral, Real
from typing import Any, Protocol

import numpy as np

from foxfire.dtypes import Value
from foxfire.errors import FoxfireError, Status
from foxfire.host.caching import CacheUse
from foxfire.host.running.batching import RaggedRows
from foxfire.host.running.job import as_foxfire_error
from foxfire.host.running.lane import Lane
from foxfire.host.running.run import Run, RunTarget, check_seconds
from foxfire.host.running.scheduler import Scheduler
from foxfire.host.running.sequence import RunSequence
from foxfire.report import Report
from foxfire.tracing import Trace, TraceLevel

IDLE_SECONDS = 300.0


class NetworkOwner(Protocol):
    """What a network needs of its host."""

    scheduler: Scheduler
    tracer: Callable[[RunTarget], Trace | None] | None

    def forget(self, network: "Network") -> None: ...


class Network:
    """It keeps the model's signature and its Executables, and nothing of its graph."""

    def __init__(self, host: NetworkOwner, lane: Lane, report: Report, cache_use: CacheUse) -> None:
        self.name = lane.name
        self.binder = lane.binder
        self.inputs = lane.binder.inputs
        self.outputs = lane.binder.outputs
        self.report = report
        self.cache_use = cache_use
        self.lane = lane
        self._host = host
        self._scheduler = host.scheduler

    @property
    def queue_depth(self) -> int:
        return self.lane.depth

    def hide(self, *names: str) -> None:
        """Keep optional inputs and outputs that its owner added to the model from the callers who do not name them."""
        self.binder.hide(names)
        self.inputs, self.outputs = self.binder.inputs, self.binder.outputs

    def prepare(
        self,
        inputs: Mapping[str, Any],
        outputs: Sequence[str] | None = None,
        *,
        priority: int = 0,
        timeout: float | None = None,
        queue_timeout: float | None = None,
        yield_after: float | None = None,
        max_peers: int | None = None,
        trace: Trace | None = None,
        sequence: RunSequence | None = None,
        ragged: bool = False,
        is_step: bool = False,
    ) -> Run:
        """Bind a request, for `start` or `execute`.

        A lower `priority` goes first. `timeout` counts in seconds from now to the end of the run, and
        `queue_timeout` from when it is queued to when it starts computing. Once queued for `yield_after` seconds,
        it goes behind the runs of its priority that have not yielded. It is refused if `max_peers` runs of its
        priority are waiting already. A model that carries state needs a `sequence`.

        With `ragged` the caller says that more masked positions on the right would not change the answers. The run
        may then be merged with longer ones, if it asks only for the report's `unpadded_outputs`.

        A run that `is_step` of a larger one is traced only into the `trace` of the whole, and leaves its outputs on
        their device, for the next step.
        """
        start_ns = time.monotonic_ns()
        if trace is None and self._host.tracer is not None and not is_step:
            trace = self._host.tracer(self)
        args = {}
        try:
            if timeout is not None or queue_timeout is not None or yield_after is not None:
                check_seconds("timeout", timeout)
                check_seconds("queue_timeout", queue_timeout)
                check_seconds("yield_after", yield_after)
            if not isinstance(priority, (int, np.integer)):
                raise FoxfireError(Status.INVALID_VALUE, f"priority must be a whole number, got {priority!r}")
            if sequence is not None or self.lane.states:
                self._check_sequence(sequence)
            bound, requested = self.binder.bind_inputs(inputs), self.binder.bind_outputs(outputs)
        except FoxfireError as error:
            args = {"status": error.status.name, "error": error.message}
            raise
        finally:
            if trace is not None:
                trace.add("bind", TraceLevel.RUNTIME, start_ns, time.monotonic_ns(), args)
        run = Run(
            self, bound, requested, start_ns, priority, timeout, queue_timeout, yield_after, max_peers, trace, sequence
        )
        run.is_step, batcher = is_step, self.lane.batcher
        if ragged and isinstance(batcher, RaggedRows) and batcher.outputs.issuperset(requested):
            run.rows, run.batch_key = batcher.classify_ragged(bound)
        elif batcher is not None and sequence is None:
            run.rows, run.batch_key = batcher.classify(bound)
        return run

    def start(self, run: Run) -> Run:
        """Queue a prepared run and return it. A refusal is raised, and also ends the run."""
        self._scheduler.admit(self.lane, run, wait=False)
        return run

    def execute(self, run: Run) -> dict[str, Value]:
        """Start a prepared run and wait for its outputs, computing on this thread if the device is idle."""
        self._scheduler.admit(self.lane, run, wait=True)
        return run.result()

    def cancel(self, run: Run, cause: FoxfireError) -> None:
        self._scheduler.cancel(self.lane, run, cause)

    def run(self, inputs: Mapping[str, Any], outputs: Sequence[str] | None = None, **options: Any) -> dict[str, Value]:
        """Prepare and execute a run. The options are `prepare`'s."""
        return self.execute(self.prepare(inputs, outputs, **options))

    def submit(self, inputs: Mapping[str, Any], outputs: Sequence[str] | None = None, **options: Any) -> Run:
        """Prepare and start a run. The options are `prepare`'s."""
        return self.start(self.prepare(inputs, outputs, **options))

    def open_sequence(
        self, initial: Mapping[str, Any] | None = None, *, room: int = 0, idle_seconds: float = IDLE_SECONDS
    ) -> RunSequence:
        """Start a sequence, from the `initial` values of some carried inputs and the model's for the others.

        Each state that grows has `room` for so many positions from the start, and needs no more memory until it is
        longer. The sequence expires when it has had no run for `idle_seconds`. If the model carries no state, the
        sequence only keeps its runs in order.
        """
        lane, partitions = self.lane, list(self.lane.partitions)
        if lane.closed:
            raise lane.released_error()
        if not isinstance(initial, Mapping | None):
            message = f"initial must be a dict from names to values, got {type(initial).__name__}"
            raise FoxfireError(Status.INVALID_VALUE, message)
        if not (isinstance(idle_seconds, Real) and idle_seconds > 0):
            raise FoxfireError(Status.INVALID_VALUE, f"idle_seconds must be above 0, got {idle_seconds!r}")
        if not (isinstance(room, Integral) and room >= 0):
            raise FoxfireError(Status.INVALID_VALUE, f"room must be a whole number from 0, got {room!r}")
        sequence = RunSequence(lane.states, partitions, idle_seconds)
        try:
            sequence.fill(initial or {}, int(room))
            self._scheduler.open_sequence(lane, sequence)
        except BaseException as error:
            sequence.free()
            if isinstance(error, MemoryError):
                raise as_foxfire_error(error, "opening a sequence") from None
            raise
        return sequence

    def close_sequence(self, sequence: RunSequence) -> None:
        """Refuse its new runs, and free its state after those that were admitted. It does not wait for them."""
        self._check_sequence(sequence)
        self._scheduler.close_sequence(self.lane, sequence)

    def cancel_runs(self, cause: FoxfireError | None = None) -> None:
        for run in list(self.lane.unfinished):
            run.cancel(cause)

    def release(self) -> None:
        """Refuse new runs, wait for those in flight, and give the memory back. It may be called again."""
        for run in self._scheduler.shut(self.lane):
            run.wait()
        self._scheduler.unload(self.lane)
        self._host.forget(self)

    def release_then(self, done: Callable[[], None]) -> None:
        """As `release`, without waiting: the thread that ends the last run gives the memory back and calls `done`."""
        runs = self._scheduler.shut(self.lane)

        def go_on(_: Run | None = None) -> None:
            while runs:
                if not (run := runs.pop()).done:
                    run.add_done_callback(go_on)
                    return
            try:
                self.release()
            finally:
                done()

        go_on()

    def _check_sequence(self, sequence: RunSequence | None) -> None:
        if sequence is None:
            raise FoxfireError(Status.INVALID_STATE, f"model {self.name!r} carries state, so a run needs a sequence")
        if sequence.specs is not self.lane.states:
            raise FoxfireError(Status.INVALID_STATE, f"the sequence is not one of model {self.name!r}")
