"""One request, from binding to its result."""

import contextlib
import itertools
import logging
import math
import threading
import time
from collections.abc import Callable, Hashable, Iterable
from numbers import Real
from typing import Any, Protocol

from foxfire.dtypes import Value, ValueSpec
from foxfire.errors import FoxfireError, Status
from foxfire.host.running.sequence import RunSequence
from foxfire.limits import LIMITS
from foxfire.tracing import Trace, TraceLevel

_log = logging.getLogger("foxfire.host")
_ids = itertools.count(1)


class RunTarget(Protocol):
    """What a run knows of its network."""

    name: str
    inputs: tuple[ValueSpec, ...]
    outputs: tuple[ValueSpec, ...]

    def cancel(self, run: "Run", cause: FoxfireError) -> None: ...


class Run:
    """A bound request and the future of its result. It borrows its input arrays until it is done.

    Once it is done, it has `outputs` or an `error`. `batch_size` counts the rows that were computed together with it
    (1 where batching is off), and `merged` the requests. Until then only the scheduler changes it, under its lock.
    """

    outputs: dict[str, Value] | None = None
    error: FoxfireError | None = None
    done = False
    request_id = ""  # What its caller named it, for its trace.
    rows = batch_size = merged = 1
    is_step = False  # Of a larger run, which has its trace and takes its outputs on their device.
    leads_batch = False  # True of one run in each execution.
    batch_key: Hashable | None = None  # Runs with equal keys may be merged.
    goes_alone = False  # For a run of a sequence, which gets its key only when its turn has come.
    queued_ns = started_ns = ended_ns = 0
    paused_ns = 0  # How long it has waited since it started. That counts as time in the queue.
    size: int | None = None  # How many elements its inputs have, once the scheduler has asked.
    expires_ns = yields_ns = math.inf
    continues = False  # A later step of work that has been admitted, which a full queue does not refuse.
    has_yielded = False  # Whether it has waited past `yields_ns`, and so gone behind the others of its priority.

    def __init__(
        self,
        network: RunTarget,
        inputs: dict[str, Value],
        requested: tuple[str, ...],
        created_ns: int,
        priority: int,
        timeout: float | None,
        queue_timeout: float | None,
        yield_after: float | None,
        max_peers: int | None,
        trace: Trace | None,
        sequence: RunSequence | None,
    ) -> None:
        self.id = next(_ids)
        self.network = network
        self.inputs = inputs
        self.requested = requested
        self.created_ns = created_ns
        self.priority = priority
        self.max_peers = max_peers
        self.trace = trace
        self.sequence = sequence
        self.deadline_ns = math.inf if timeout is None else created_ns + timeout * 1e9
        self._timeout = timeout
        self._queue_timeout = queue_timeout
        self._yield_after = yield_after
        self._callbacks: list[Callable[[Run], None]] = []
        self._waiters: list[threading.Lock] = []  # A lock each, so that one who is interrupted holds up no other.

    @property
    def queue_ns(self) -> int:
        return (self.started_ns or self.ended_ns) - self.queued_ns + self.paused_ns if self.queued_ns else 0

    @property
    def compute_ns(self) -> int:
        return self.ended_ns - self.started_ns - self.paused_ns if self.started_ns else 0

    def wait(self, timeout: float | None = None) -> bool:
        """Whether the run is done, after at most `timeout` seconds."""
        if not self.done:
            waiter = threading.Lock()
            waiter.acquire()
            self._waiters.append(waiter)
            seconds = -1 if timeout is None else min(max(timeout, 0), threading.TIMEOUT_MAX)
            if not self.done and not waiter.acquire(timeout=seconds):
                with contextlib.suppress(ValueError):  # The run ended just now.
                    self._waiters.remove(waiter)
        return self.done

    def result(self) -> dict[str, Value]:
        """Wait for the outputs. If the wait is interrupted, as by Ctrl-C, the run is cancelled."""
        if not self.done:
            try:
                self.wait()
            except BaseException:
                self.cancel()
                raise
        if self.error is not None:
            raise self.error
        assert self.outputs is not None
        return self.outputs

    def cancel(self, cause: FoxfireError | None = None) -> None:
        """A queued run ends at once, and one that is computing at its next step. It does nothing to a finished one."""
        if not self.ended_ns:
            self.network.cancel(self, cause or FoxfireError(Status.CANCELLED, "the run was cancelled"))

    def add_done_callback(self, callback: Callable[["Run"], None]) -> None:
        """Call `callback(run)` once: on the thread that ends the run, or now if it is done."""
        self._callbacks.append(callback)
        if self.done:
            self.call_back()

    # The rest is for the scheduler.

    def feed(self) -> dict[str, Any]:
        """Its inputs with its sequence's state, which is the one that it will read once its turn has come."""
        return self.inputs if self.sequence is None else self.inputs | self.sequence.values()

    def mark_queued(self, now: int) -> None:
        self.queued_ns, self.expires_ns = now, self.deadline_ns
        if self._queue_timeout is not None:
            self.expires_ns = min(self.deadline_ns, now + self._queue_timeout * 1e9)
        if self._yield_after is not None:
            self.yields_ns = now + self._yield_after * 1e9

    def mark_started(self, now: int) -> None:
        self.started_ns = self.started_ns or now
        self._queue_timeout = None
        limit_ns = now + (LIMITS.max_run_seconds or math.inf) * 1e9
        self.expires_ns = limit_ns if limit_ns < self.deadline_ns else self.deadline_ns

    def mark_paused(self, duration_ns: int) -> None:
        """Its deadline stands, but `max_run_seconds` is for computing."""
        self.paused_ns += duration_ns
        if self.error is None:
            self.expires_ns = min(self.expires_ns + duration_ns, self.deadline_ns)

    def expiry(self) -> FoxfireError:
        """Why the run ends at `expires_ns`."""
        if self.expires_ns == self.deadline_ns or (self.started_ns and self.deadline_ns <= time.monotonic_ns()):
            state = "running" if self.started_ns else "queued"
            message = f"the timeout of {self._timeout:g} s passed while the request was {state}"
        elif self._queue_timeout is not None:
            message = f"the request was still queued after its queue timeout of {self._queue_timeout:g} s"
        else:
            message = f"the run was stopped; the limit max_run_seconds is {LIMITS.max_run_seconds}"
        return FoxfireError(Status.DEADLINE_EXCEEDED, message)

    def publish(self, observers: Iterable[Callable[["Run"], None]]) -> None:
        """Observers come before waiters, so that whoever has a result also finds it in the metrics."""
        try:
            if self.trace is not None:
                self._add_spans(self.trace)
            for observer in observers:
                _call(observer, self)
        finally:
            self.mark_done()

    def mark_done(self) -> None:
        self.done = True
        while self._waiters:
            with contextlib.suppress(IndexError):  # Another thread took the last one.
                self._waiters.pop().release()

    def call_back(self) -> None:
        while self._callbacks:
            try:
                callback = self._callbacks.pop(0)
            except IndexError:  # Another thread took the last one.
                return
            _call(callback, self)

    def _add_spans(self, trace: Trace) -> None:
        args = {"model": self.network.name, "run": str(self.id), "status": Status.SUCCESS.name}
        if self.request_id:
            args["request_id"] = self.request_id
        if self.error is not None:
            args |= {"status": self.error.status.name, "error": self.error.message}
        if self.queued_ns:
            until = self.started_ns or self.ended_ns
            trace.add("queue", TraceLevel.RUNTIME, self.queued_ns, until, {"priority": str(self.priority)})
        trace.add("run", TraceLevel.REQUEST, self.created_ns, time.monotonic_ns(), args)


def check_seconds(name: str, seconds: Any) -> None:
    if seconds is not None and not (isinstance(seconds, Real) and seconds == seconds):
        raise FoxfireError(Status.INVALID_VALUE, f"{name} must be a number of seconds, got {seconds!r}")


def _call(listener: Callable[[Run], None], run: Run) -> None:
    try:
        listener(run)
    except Exception:
        _log.exception("a listener of run %d failed", run.id)
