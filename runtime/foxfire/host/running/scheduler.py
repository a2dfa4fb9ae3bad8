"""Admits runs, gives their partitions to idle devices, and enforces their deadlines."""

import functools
import math
import os
import threading
import time
import weakref
from collections.abc import Callable, Sequence
from typing import NamedTuple

from foxfire.dtypes import Value
from foxfire.errors import FoxfireError, Status
from foxfire.host.devices.device import DeviceManager
from foxfire.host.running.job import CompiledPartition, Job
from foxfire.host.running.lane import Lane, Offer
from foxfire.host.running.run import Run
from foxfire.host.running.workers import Workers

# A network that has lost this many turns to more urgent ones goes next, whatever its priority.
PATIENCE = 16


class Task(NamedTuple):
    lane: Lane
    job: Job
    stage: CompiledPartition
    device: DeviceManager


class Scheduler:
    """One lock guards the lanes, the jobs and the devices' slots. Computing and callbacks happen outside it."""

    def __init__(self, devices: Sequence[DeviceManager], max_host_queue: int) -> None:
        self.observers: tuple[Callable[[Run], None], ...] = ()
        self._devices = devices
        self._max_host_queue = max_host_queue
        self._closed = False
        self._reset()
        _schedulers.add(self)

    def _reset(self) -> None:
        self.lock = threading.RLock()  # A collected Session releases its network from inside any call.
        self._lanes: dict[Lane, None] = {}  # Those with work, the least recently served first.
        self._ended: list[Run] = []
        self._computing: dict[int, DeviceManager] = {}
        self._workers = Workers()
        self._alarm = threading.Condition(self.lock)
        self._alarm_ns = math.inf
        self._watching = False

    @property
    def queue_depth(self) -> int:
        return sum([len(lane.waiting) for lane in list(self._lanes)])

    def admit(self, run: Run, *, inline: bool) -> None:
        """Queue a run or refuse it. If `inline`, compute what can start at once on this thread."""
        lender = self._computing.get(threading.get_ident()) if inline else None
        if lender is None:
            self._admit(run, inline)
            return
        # A user's operator is running another model. It would wait for ever for the slot that it holds itself.
        with self.lock:
            lender.free_slots += 1
        try:
            self._admit(run, inline)
            run.wait()
        finally:
            with self.lock:
                lender.free_slots -= 1
            self._computing[threading.get_ident()] = lender

    def cancel(self, run: Run, cause: FoxfireError) -> None:
        with self.lock:
            self._cancel(run, cause)
            self._dispatch()
            ended = self._take_ended()
        self._deliver(ended)

    def drain(self, lane: Lane) -> None:
        """Refuse new runs, and wait for those that were admitted."""
        with self.lock:
            lane.closed = True
            runs = list(lane.unfinished)
            if runs:
                self._dispatch()
        if runs:
            self._deliver_later()
        for run in runs:
            run.wait()

    def close(self) -> None:
        with self.lock:
            self._closed = True
            self._alarm.notify()
        self._workers.close()

    def _admit(self, run: Run, inline: bool) -> None:
        lane, task, refusal = run.network.lane, None, None
        with self.lock:
            if run.queued_ns:
                raise FoxfireError(Status.INVALID_STATE, "the run has been started already")
            if run.ended_ns:  # It was cancelled before it started.
                return
            run.mark_queued(time.monotonic_ns())
            lane.unfinished.add(run)
            if lane.closed:
                refusal = FoxfireError(Status.INVALID_GRAPH, f"model {run.network.name!r} has been released")
                self._end(run, refusal)
            elif not self._lanes and (offer := lane.offer_alone(run)):  # An idle host has nothing to choose.
                self._lanes[lane] = None
                task = self._start(lane, offer, run.queued_ns, run if inline else None)
            else:
                lane.enqueue(run)
                self._lanes[lane] = None
                task = self._dispatch(run if inline else None)
                if run.job is None and not run.ended_ns:
                    refusal = self._hold(run, lane)
            ended = self._take_ended()
        if ended:
            self._deliver(ended)
        if refusal is not None:
            raise refusal
        self._work(task)

    def _hold(self, run: Run, lane: Lane) -> FoxfireError | None:
        """Leave a run in the queue if there is room. The host's limit never shuts out a model with no backlog."""
        if len(lane.waiting) > lane.max_queue:
            limit = f"max_queue is {lane.max_queue}"
        elif len(lane.waiting) > 1 and self.queue_depth > self._max_host_queue:
            limit = f"max_host_queue is {self._max_host_queue}"
        else:
            self._wake_at(min(run.expires_ns, run.queued_ns + lane.delay_ns) if lane.delay_ns else run.expires_ns)
            return None
        message = f"the queue of model {run.network.name!r} is full, try again later; the limit {limit}"
        refusal = FoxfireError(Status.NO_DEVICE_RESOURCES, message)
        self._cancel(run, refusal)
        return refusal

    def _dispatch(self, own: Run | None = None) -> Task | None:
        """Start all that can start. One task of the run `own` is returned, for the caller to compute."""
        kept = None
        while self._lanes and (choice := self._choose(now := time.monotonic_ns())):
            lane, offer = choice
            if offer.job is None and offer.run.expires_ns <= now:
                self._cancel(offer.run, offer.run.expiry())
            else:
                kept = self._start(lane, offer, now, None if kept else own) or kept
        return kept

    def _start(self, lane: Lane, offer: Offer, now: int, own: Run | None) -> Task | None:
        """Take the device. The task is returned if it belongs to the run `own`, and otherwise given to a worker."""
        run, job, stage, device = offer
        if job is None:
            job = lane.open_job(run, now)
            for each in job.runs:
                self._wake_at(each.expires_ns)
        job.begin(stage, device)
        device.free_slots -= 1
        task = Task(lane, job, stage, device)
        if own is not None and own.job is job:
            return task
        self._hand_over(task)
        return None

    def _choose(self, now: int) -> tuple[Lane, Offer] | None:
        """The lowest priority number goes first, and networks that tie take turns."""
        offers = [(lane, offer) for lane in self._lanes if (offer := lane.offer(now))]
        if not offers:
            return None
        lane, offer = offers[0]
        if len(offers) > 1:
            overdue = (each for each in offers if each[0].passed_over >= PATIENCE)
            lane, offer = next(overdue, None) or min(offers, key=lambda each: each[1].run.priority)
            for other, losing in offers:
                other.passed_over += losing.run.priority > offer.run.priority
        lane.passed_over = 0
        self._lanes[lane] = self._lanes.pop(lane)
        return lane, offer

    def _hand_over(self, task: Task) -> None:
        try:
            self._workers.submit(functools.partial(self._work, task))
        except RuntimeError as error:
            self._complete(task, FoxfireError(Status.NO_SYSTEM_RESOURCES, f"no thread for the run: {error}"))

    def _work(self, task: Task | None) -> None:
        """Compute a task, and then the next of its job for as long as there is one."""
        thread = threading.get_ident()
        while task is not None:
            try:
                self._computing[thread] = task.device
                outcome = task.job.compute(task.stage)
            except BaseException:
                self._finish(task, FoxfireError(Status.CANCELLED, "the run was interrupted"))
                raise
            task = self._finish(task, outcome)

    def _finish(self, task: Task, outcome: dict[str, Value] | FoxfireError) -> Task | None:
        self._computing.pop(threading.get_ident(), None)
        with self.lock:
            self._complete(task, outcome)
            ended = bool(self._ended)
            following = self._dispatch(None if ended or task.job.error else task.job.runs[0])
            runs = self._take_ended()
        self._deliver(runs)
        return following

    def _complete(self, task: Task, outcome: dict[str, Value] | FoxfireError) -> None:
        task.device.free_slots += 1
        task.job.end(task.stage, outcome)
        if task.job.over:
            self._close_job(task.lane, task.job)

    def _close_job(self, lane: Lane, job: Job) -> None:
        lane.jobs.remove(job)
        for index, run in enumerate(job.runs):
            if run.job is not job:  # It left the batch early.
                continue
            if run.trace is not None and job.trace is not None and run.trace is not job.trace:
                run.trace.spans += [span for span in job.trace.spans if span.level & run.trace.level]
            if run.error is not None:
                self._end(run, run.error)
            elif job.error is None:
                run.outputs = job.results[index]
                self._end(run, None)
            elif len(job.runs) > 1:  # Any one of the batch may be at fault, so each gets a run to itself.
                run.job = run.batch_key = None
                lane.enqueue(run)
            else:
                self._end(run, run.network.binder.explain(job.error, run.inputs))
        self._drop_if_idle(lane)

    def _cancel(self, run: Run, cause: FoxfireError) -> None:
        lane, job = run.network.lane, run.job
        if run.ended_ns or run.error is not None:
            return
        if job is None:
            if run.queued_ns:
                lane.waiting.remove(run)
                self._drop_if_idle(lane)
            self._end(run, cause)
        elif any(other.job is job for other in job.runs if other is not run):
            self._end(run, cause)
        else:
            run.error, run.expires_ns = cause, math.inf
            job.stop(cause)
            if job.over:
                self._close_job(lane, job)

    def _drop_if_idle(self, lane: Lane) -> None:
        if not lane.waiting and not lane.jobs:
            self._lanes.pop(lane, None)

    def _end(self, run: Run, error: FoxfireError | None) -> None:
        run.error, run.job, run.ended_ns, run.expires_ns = error, None, time.monotonic_ns(), math.inf
        self._ended.append(run)

    def _take_ended(self) -> list[Run]:
        ended, self._ended = self._ended, []
        return ended

    def _deliver(self, ended: list[Run]) -> None:
        for run in ended:
            run.publish(self.observers)
            run.network.lane.unfinished.discard(run)
        for run in ended:
            run.call_back()

    def _deliver_later(self) -> None:
        with self.lock:
            ended = self._take_ended()
        if ended:
            try:
                self._workers.submit(functools.partial(self._deliver, ended))
            except RuntimeError:  # The system has no more threads.
                self._deliver(ended)

    def _wake_at(self, when_ns: float) -> None:
        """Most runs need nothing here: the alarm that an earlier one set will ring sooner."""
        if when_ns < self._alarm_ns:
            self._alarm_ns = when_ns
            self._alarm.notify()
            if not self._watching:
                self._watching = True
                threading.Thread(target=self._watch, name="foxfire-deadlines", daemon=True).start()

    def _watch(self) -> None:
        with self.lock:
            while not self._closed and self._alarm_ns < math.inf:
                remaining = (self._alarm_ns - time.monotonic_ns()) / 1e9
                if remaining > 0:
                    self._alarm.wait(min(remaining, 3600))
                else:
                    self._ring()
            self._watching, self._alarm_ns = False, math.inf

    def _ring(self) -> None:
        now, self._alarm_ns = time.monotonic_ns(), math.inf
        for lane in list(self._lanes):
            for run in [*lane.waiting, *(run for job in lane.jobs for run in job.runs)]:
                if run.expires_ns <= now:
                    self._cancel(run, run.expiry())
                self._wake_at(run.expires_ns)
                if run.job is None and run.queued_ns + lane.delay_ns > now:
                    self._wake_at(run.queued_ns + lane.delay_ns)
        self._dispatch()
        self._deliver_later()

    def after_fork(self) -> None:
        """The threads that served the runs in flight exist only in the parent."""
        for lane in self._lanes:
            for run in lane.unfinished:
                if not run.done:
                    self._end(run, FoxfireError(Status.CANCELLED, "the run belongs to the parent of this process"))
                    run.publish(())
            lane.waiting, lane.jobs, lane.unfinished = [], [], set()
        for device in self._devices:
            device.forget_runs()
        self._reset()


_schedulers: "weakref.WeakSet[Scheduler]" = weakref.WeakSet()


def _after_fork() -> None:
    for scheduler in list(_schedulers):
        scheduler.after_fork()


os.register_at_fork(after_in_child=_after_fork)
