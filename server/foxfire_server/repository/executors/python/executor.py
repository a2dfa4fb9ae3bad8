"""A Python step's queue, and the threads that feed its instances from it."""

import bisect
import itertools
import math
import threading
import time
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from foxfire.errors import FoxfireError, Status
from foxfire.host.manager import HostManager, Run
from foxfire.host.running.job import as_foxfire_error
from foxfire.host.running.threads import Alarm
from foxfire_server.repository.executors.hostless import HostlessExecutor
from foxfire_server.repository.executors.python import wire
from foxfire_server.repository.executors.python.instance import Instance
from foxfire_server.repository.executors.python.process import ModelProcess
from foxfire_server.repository.queueing import Queueing
from foxfire_server.repository.recipes import Recipe
from foxfire_server.repository.served import RequestOptions

_LOST = "the sequence's state was lost with the model's process"


@dataclass(eq=False)
class PythonSequence:
    """Its state is the model's own affair, so it keeps to one instance and ends with that one's process."""

    instance: Instance
    idle_seconds: float
    process: ModelProcess | None = None  # From its first request on.
    unfinished: int = 0
    idle_since_ns: int = field(default_factory=time.monotonic_ns)
    is_closed: bool = False

    @property
    def is_lost(self) -> bool:
        return self.process is not None and not self.process.is_alive

    @property
    def end_cause(self) -> str | None:
        if self.is_closed:
            return "the sequence has been closed"
        if self.is_lost:
            return _LOST
        if not self.unfinished and time.monotonic_ns() - self.idle_since_ns > self.idle_seconds * 1e9:
            return f"the sequence has expired: it was idle for {self.idle_seconds:g} s"
        return None


class _Waiting(NamedTuple):
    """Requests with equal `shapes` may be in one batch."""

    run: Run
    options: RequestOptions
    sequence: PythonSequence | None
    shapes: Hashable


class PythonExecutor(HostlessExecutor):
    """As in Triton, `execute` gets several requests only if the configuration asks for batching."""

    def __init__(
        self, host: HostManager, recipe: Recipe, instances: Sequence[Instance], queueing: Queueing, max_queue: int
    ) -> None:
        super().__init__(host, recipe.name, recipe.describe())
        config = recipe.config
        self._instances, self._queueing, self._max_queue = instances, queueing, max_queue
        self._max_rows = config.max_batch_size if config.WhichOneof("scheduling_choice") else 0
        self._ragged = {each.name for each in config.input if each.allow_ragged_batch}
        self._turns = itertools.cycle(instances)
        self._waiting: list[_Waiting] = []  # The most urgent first.
        self._computing: dict[Run, Instance] = {}
        self._idle = set(instances)
        self._changed = threading.Condition(self._lock)
        self._alarm = Alarm(self._lock, self._expire, lambda: bool(self._unfinished))
        self._threads = [
            threading.Thread(target=self._serve, args=(each,), name="foxfire-python", daemon=True) for each in instances
        ]
        for thread in self._threads:
            thread.start()

    @property
    def queue_depth(self) -> int:
        return len(self._waiting)

    def submit(
        self,
        inputs: Mapping[str, Any],
        outputs: Sequence[str],
        options: RequestOptions,
        *,
        wait: bool,
        sequence: PythonSequence | None = None,
    ) -> Run:
        run = self._prepare(inputs, outputs, options, self._queueing.options(options.priority, options.timeout_us))
        shapes = frozenset((name, value.shape[1:]) for name, value in inputs.items() if name not in self._ragged)
        with self._lock:
            if run.ended_ns:
                return run
            if not self._alarm.is_running:
                self._alarm.start()
            self._admit(run)
            if (refusal := self._lack_of_room(run)) is None:
                if sequence is not None:
                    run.priority = 0  # None may overtake another of its sequence.
                    sequence.unfinished += 1
                    run.add_done_callback(lambda _: self._rest(sequence))
                waiting = _Waiting(run, options, sequence, shapes)
                bisect.insort(self._waiting, waiting, key=lambda each: each.run.priority)
                self._alarm.set(run.expires_ns)
                self._changed.notify_all()
        if refusal is not None:
            self._end(run, refusal)
        return run

    def open_sequence(self, idle_seconds: float) -> PythonSequence:
        return PythonSequence(next(self._turns), idle_seconds)

    def close_sequence(self, sequence: PythonSequence) -> None:
        sequence.is_closed = True

    def cancel(self, run: Run, cause: FoxfireError) -> None:
        """The model's code cannot be stopped, but it can ask whether a request is cancelled."""
        with self._lock:
            self._waiting = [each for each in self._waiting if each.run is not run]
            instance = self._computing.get(run)
        if self._end(run, cause) and instance is not None:
            instance.process.send("cancel", run.id)

    def release(self) -> None:
        with self._lock:
            self._closed = True
            self._changed.notify_all()
        for thread in self._threads:
            thread.join()
        with self._lock:
            self._alarm.close()

    def abort(self, cause: FoxfireError) -> None:
        with self._lock:
            busy = set(self._computing.values())
        super().abort(cause)
        for instance in busy:
            instance.process.kill()

    def _rest(self, sequence: PythonSequence) -> None:
        with self._lock:
            sequence.idle_since_ns = time.monotonic_ns()
            sequence.unfinished -= 1

    def _lack_of_room(self, run: Run) -> FoxfireError | None:
        if len(self._waiting) >= self._max_queue + len(self._idle):
            limit = f"max_queue is {self._max_queue}"
        elif run.max_peers and sum(each.run.priority == run.priority for each in self._waiting) >= run.max_peers:
            limit = f"for its priority is {run.max_peers}"
        else:
            return None
        message = f"the queue of model {self.name!r} is full, try again later; the limit {limit}"
        return FoxfireError(Status.NO_DEVICE_RESOURCES, message)

    def _expire(self) -> None:
        with self._lock:
            now, runs = time.monotonic_ns(), self._unfinished.copy()
            overdue = [(run, run.expiry()) for run in runs if run.expires_ns <= now]
            self._alarm.set(min((run.expires_ns for run in runs if run.expires_ns > now), default=math.inf))
        for run, cause in overdue:
            self.cancel(run, cause)

    def _serve(self, instance: Instance) -> None:
        while batch := self._take_batch(instance):
            self._compute(instance, batch)
            del batch  # Its tensors are not kept while the next is awaited.
        instance.process.stop()

    def _take_batch(self, instance: Instance) -> list[_Waiting]:
        """Wait for one. It is empty when the model has been released and nothing is left for this instance."""
        with self._lock:
            self._idle.add(instance)
            while True:
                batch, now = self._best_batch(instance), time.monotonic_ns()
                is_full = sum(each.run.rows for each in batch) >= self._max_rows
                delay = self._queueing.max_delay - (now - batch[0].run.queued_ns) / 1e9 if batch else None
                if self._closed or (delay is not None and (is_full or delay <= 0)):
                    break
                self._changed.wait(delay and min(delay, threading.TIMEOUT_MAX))
            self._idle.remove(instance)
            taken = {each.run: instance for each in batch}
            self._waiting = [each for each in self._waiting if each.run not in taken]
            self._computing |= taken
            for run in taken:
                run.mark_started(now)
                self._alarm.set(run.expires_ns)
                run.batch_size, run.leads_batch = sum(each.rows for each in taken), run is batch[0].run
        return batch

    def _best_batch(self, instance: Instance) -> list[_Waiting]:
        batch: list[_Waiting] = []
        rows, sequences_seen = 0, set()
        for each in self._waiting:
            if each.sequence is not None:
                # By id, since a sequence that starts again must also wait for its former self.
                assert each.options.sequence is not None
                if each.sequence.instance is not instance or each.options.sequence.id in sequences_seen:
                    continue
                sequences_seen.add(each.options.sequence.id)
            if not batch or (each.shapes == batch[0].shapes and rows + each.run.rows <= self._max_rows):
                batch.append(each)
                rows += each.run.rows
                if rows >= self._max_rows:
                    break
        return batch

    def _compute(self, instance: Instance, batch: Sequence[_Waiting]) -> None:
        """If `execute` raises, each request gets a call to itself. Not so in a sequence, whose state may have moved."""
        try:
            outcomes = self._execute(instance, batch)
        except Exception as error:
            if len(batch) > 1 and batch[0].sequence is None:
                for each in batch:
                    self._compute(instance, [each])
                return
            outcomes = {each.run: as_foxfire_error(error, f"model {self.name!r}") for each in batch}
        with self._lock:
            for each in batch:
                del self._computing[each.run]
        for run, outcome in outcomes.items():
            self._end(run, outcome)

    def _execute(self, instance: Instance, batch: Sequence[_Waiting]) -> dict[Run, dict[str, Any] | FoxfireError]:
        outcomes: dict[Run, dict[str, Any] | FoxfireError] = {
            each.run: FoxfireError(Status.INVALID_STATE, _LOST)
            for each in batch
            if each.sequence is not None and each.sequence.is_lost
        }
        if not (live := [each for each in batch if not each.run.ended_ns and each.run not in outcomes]):
            return outcomes
        instance.revive()
        for each in live:
            if each.sequence is not None:
                each.sequence.process = instance.process
        instance.trace = live[0].run.trace if len(live) == 1 else None
        responses = instance.process.call("execute", [wire.request_fields(each.run, each.options) for each in live])
        for each, response in zip(live, responses, strict=True):
            outcomes[each.run] = wire.outcome_of(each.run, *response)
        return outcomes
