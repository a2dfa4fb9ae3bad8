"""Admits runs, gives their partitions to idle devices, and enforces their deadlines."""

import functools
import math
import threading
import time
from collections.abc import Callable

from foxfire.dtypes import Value
from foxfire.errors import FoxfireError, Status
from foxfire.host.devices.device import DeviceContext, DeviceManager
from foxfire.host.running.itinerary import CompiledPartition, Itinerary
from foxfire.host.running.job import Job, Outcome
from foxfire.host.running.lane import Lane, Offer, most_urgent, pass_over
from foxfire.host.running.run import Run
from foxfire.host.running.sequence import RunSequence
from foxfire.host.running.sharing import Sharing
from foxfire.host.running.task import Task
from foxfire.host.running.threads import Alarm, Workers

# Looking for idle sequences takes time in proportion to all of them, so it is not done for each one.
_SWEEP_INTERVAL_NS = 100_000_000
# The longest that a queue waits for the callbacks of a step of sequences, any of which may block.
_REGROUP_NS = 50_000_000

Ended = list[tuple[Lane, Run]]


class Scheduler:
    """One lock guards the lanes, the jobs and the devices' slots. Computing and callbacks happen outside it."""

    def __init__(self, max_host_queue: int) -> None:
        self.observers: tuple[Callable[[Run], None], ...] = ()
        self._max_host_queue = max_host_queue
        self._stateful: set[Lane] = set()  # Those that have had a sequence.
        self._sweep_ns = math.inf
        self._reset()

    def _reset(self) -> None:
        self.lock = threading.RLock()  # A collected Session releases its network from inside any call.
        self._lanes: dict[Lane, None] = {}  # Those with work, the least recently served first.
        self._ended: Ended = []
        self._computing: dict[int, DeviceContext] = {}  # By thread.
        self._workers = Workers()
        self._alarm = Alarm(self.lock, self._ring, lambda: bool(self._lanes))
        self._sharing = Sharing(self.lock, self._reconsider)

    @property
    def queue_depth(self) -> int:
        return sum([lane.depth for lane in list(self._lanes)])

    def has_work_older_than(self, age_ns: int) -> bool:
        """Whether a run that is computing began so long ago. It takes no lock, so the answer is only a hint."""
        if not self._lanes:
            return False
        since_ns = time.monotonic_ns() - age_ns
        return any(job.runs[0].started_ns < since_ns for lane in list(self._lanes) for job in list(lane.jobs))

    def admit(self, lane: Lane, run: Run, *, wait: bool) -> None:
        """Queue a run or refuse it. With `wait`, compute on this thread what can start at once, and see it done."""
        thread = threading.get_ident()
        lender = self._computing.get(thread) if wait else None
        if lender is not None and lender not in lender.device.busy:  # A signal's handler, on a thread that is paused.
            lender = None
        try:
            if lender is not None:
                # A user's operator is running another model. It would wait for ever for the slot that it holds itself.
                lender.device.busy.discard(lender)
            self._admit(lane, run, wait)
            if wait and not run.done:
                run.wait()
        except FoxfireError:
            raise
        except BaseException:
            self._abandon(lane, run)
            raise
        finally:
            if lender is not None:
                lender.device.busy.add(lender)
                self._computing[thread] = lender

    def cancel(self, lane: Lane, run: Run, cause: FoxfireError) -> None:
        with self.lock:
            self._cancel(lane, run, cause)
            self._dispatch()
            ended = self._take_ended()
        self._deliver(ended)

    def open_sequence(self, lane: Lane, sequence: RunSequence) -> None:
        with self.lock:
            if refusal := self._refusal(lane):
                raise refusal
            self._stateful.add(lane)
            lane.turns.open(sequence, time.monotonic_ns())
            self._sweep_at(sequence.expires_ns)

    def close_sequence(self, lane: Lane, sequence: RunSequence) -> None:
        with self.lock:
            lane.turns.close(sequence, "the sequence has been closed")

    def shut(self, lane: Lane) -> list[Run]:
        """Refuse new runs from now on. Those that were admitted and are not done come back."""
        with self.lock:
            lane.closed = True
            runs = list(lane.unfinished)
            if runs:
                self._dispatch()  # Nothing can join a batch that is being held back.
        if runs:
            self._deliver_later()
        return runs

    def unload(self, lane: Lane) -> None:
        """Free the state and the Executables of a lane that has been shut, and whose runs are done."""
        with self.lock:
            self._stateful.discard(lane)
            for sequence in list(lane.turns.sequences):
                lane.turns.close(sequence, lane.released_error().message)
        lane.unload()

    def close(self) -> None:
        with self.lock:
            self._alarm.close()
            self._sharing.close()
        self._workers.close()

    def after_fork(self, lanes: list[Lane]) -> None:
        """The threads that served the runs in flight exist only in the parent."""
        cause = FoxfireError(Status.CANCELLED, "the run belongs to the parent of this process")
        for lane in lanes:
            for run in lane.unfinished:
                if not run.done:
                    self._end(lane, run, cause)
                    run.publish(())
            lane.forget_runs()
            lane.turns.forget_runs(time.monotonic_ns())
        self._sweep_ns = 0
        self._reset()

    # Admitting.

    def _admit(self, lane: Lane, run: Run, inline: bool) -> None:
        task = None
        with self.lock:
            if run.queued_ns:
                raise FoxfireError(Status.INVALID_STATE, "the run has been started already")
            if run.ended_ns:  # It was cancelled before it started.
                return
            run.mark_queued(time.monotonic_ns())
            lane.unfinished.add(run)
            if refusal := self._refusal(lane, run.sequence):
                self._end(lane, run, refusal)
            elif not self._lanes and (device := lane.idle_device_for(run, way := lane.itinerary(run.requested))):
                self._lanes[lane] = None  # An idle host has nothing to choose.
                job = self._open_job(lane, [run], way, run.queued_ns)
                task = self._start(lane, job, way.roots[0], device, inline)
            else:
                self._lanes[lane] = None
                if run.sequence is None:
                    lane.enqueue(run)
                elif lane.turns.enter(run.sequence, run):
                    self._begin_turn(lane, run)
                task = self._dispatch(run if inline else None)
                if run not in lane.job_of and not run.ended_ns:
                    refusal = self._hold(lane, run)
            ended = self._take_ended() if self._ended else None
        if ended:
            self._deliver(ended)
        self._work(task)
        if refusal is not None:
            raise refusal

    def _refusal(self, lane: Lane, sequence: RunSequence | None = None) -> FoxfireError | None:
        if lane.closed:
            return lane.released_error()
        if sequence is not None and sequence.end_cause is not None:
            return FoxfireError(Status.INVALID_STATE, sequence.end_cause)
        if not self._alarm.is_running:
            try:
                self._alarm.start()
            except FoxfireError as error:  # No limit on time would hold.
                return error
            self._alarm.set(self._sweep_ns)
        return None

    def _begin_turn(self, lane: Lane, run: Run) -> None:
        """Only now is the state known that the run will read, and with it which others it may join."""
        if lane.batcher is not None and run.sequence is not None:
            run.rows, key = lane.batcher.classify(run.feed())
            run.batch_key = None if key is None or run.goes_alone else (key, *run.sequence.pins.values())
        lane.enqueue(run)

    def _hold(self, lane: Lane, run: Run) -> FoxfireError | None:
        """Leave a run in the queue if there is room."""
        if run.continues or (limit := self._limit_passed(lane, run)) is None:
            self._set_alarm(lane, run, run.queued_ns)
            return None
        refusal = lane.full_error(limit)
        self._cancel(lane, run, refusal)
        return refusal

    def _limit_passed(self, lane: Lane, run: Run) -> str | None:
        """The host's limit never shuts out a model with no backlog."""
        depth = lane.depth
        if depth > lane.max_queue:
            return f"max_queue is {lane.max_queue}"
        if run.max_peers is not None and sum(each.priority == run.priority for each in lane.waiting) > run.max_peers:
            return f"for its priority is {run.max_peers}"
        if depth > 1 and self.queue_depth > self._max_host_queue:
            return f"max_host_queue is {self._max_host_queue}"
        return None

    # Starting.

    def _dispatch(self, own: Run | None = None) -> Task | None:
        """Start all that can start. One task of the run `own` is returned, for the caller to compute."""
        kept = None
        while self._lanes and (choice := self._choose(now := time.monotonic_ns())):
            lane, offer = choice
            run, job, partition, device, _ = offer
            if job is None and run.expires_ns <= now:
                self._cancel(lane, run, run.expiry())
                continue
            job = job or self._open_job(lane, *lane.take_batch(offer, now), now)
            is_own = kept is None and own is not None and lane.job_of.get(own) is job
            kept = self._start(lane, job, partition, device, is_own) or kept
        return kept

    def _reconsider(self) -> None:
        with self.lock:
            self._dispatch()
        self._deliver_later()

    def _choose(self, now: int) -> tuple[Lane, Offer] | None:
        """Work for an idle device, or else for one where a long run gives way. Networks that tie take turns."""
        offers = [(lane, offer) for lane in self._lanes if (offer := lane.offer(now))]
        if len(offers) > 1:
            lane, offer = most_urgent(offers)
            pass_over(offers, offer.run.priority)
        elif choice := offers[0] if offers else self._sharing.choose(self._lanes, now):
            lane, offer = choice
        else:
            return None
        lane.passed_over = 0
        self._lanes[lane] = self._lanes.pop(lane)
        return lane, offer

    def _open_job(self, lane: Lane, runs: list[Run], itinerary: Itinerary, now: int) -> Job:
        job = Job(runs, itinerary, lane.batcher)
        lane.jobs.append(job)
        runs[0].leads_batch = True
        for run in runs:
            lane.job_of[run] = job
        for run in runs:
            run.batch_size, run.merged = job.rows, len(runs)
            run.mark_started(now)
            self._alarm.set(run.expires_ns)
        return job

    def _start(
        self, lane: Lane, job: Job, partition: CompiledPartition, device: DeviceManager, is_own: bool
    ) -> Task | None:
        """Take the device. The task is returned if it is the caller's own, and otherwise given to a worker."""
        task = Task(lane, job, partition, job.begin(partition, device))
        if is_own:
            task.context.thread = threading.get_ident()
            return task
        try:
            self._workers.submit(functools.partial(self._take_over, task))
        except FoxfireError as error:
            self._complete(task, error)
        return None

    # Computing.

    def _take_over(self, task: Task) -> None:
        with self.lock:
            if task.partition not in task.job.computing:  # Its caller has abandoned it.
                return
            task.context.thread = threading.get_ident()
        self._work(task, is_worker=True)

    def _work(self, task: Task | None, *, is_worker: bool = False) -> None:
        """Compute a task, and then the next of its job for as long as there is one.

        A worker also goes on to its sequences' next step, which spares waking another thread for each.
        """
        thread = threading.get_ident()
        while task is not None:
            try:
                self._computing[thread] = task.context
                outcome = task.job.compute(task.partition)
            except BaseException:
                task.context.device.unclaim(task.context)  # It may have been giving that back.
                self._finish(thread, task, _interrupted())
                raise
            task = self._finish(thread, task, outcome, is_worker=is_worker)

    def _finish(self, thread: int, task: Task, outcome: Outcome, *, is_worker: bool = False) -> Task | None:
        lane, job = task.lane, task.job
        self._computing.pop(thread, None)
        with self.lock:
            self._complete(task, outcome)
            # Callbacks start their sequences' next steps one by one. Were the first to leave the queue at once, the
            # sequences would take turns in two batches from then on.
            regroups = (lane.states or lane.in_place) and lane.batcher is not None and job.over
            if regroups:
                lane.paused_until_ns = time.monotonic_ns() + _REGROUP_NS
                if lane.waiting:
                    self._alarm.set(lane.paused_until_ns)
            following = self._dispatch(None if self._ended or job.error else job.runs[0]) if self._lanes else None
            ended = self._take_ended()
        self._deliver(ended)
        if regroups:
            return self._resume(lane, takes_next=is_worker and following is None) or following
        return following

    def _resume(self, lane: Lane, *, takes_next: bool) -> Task | None:
        with self.lock:
            lane.paused_until_ns = 0
            following = self._dispatch(lane.waiting[0] if takes_next and lane.waiting else None)
            ended = self._take_ended()
        self._deliver(ended)
        return following

    def _complete(self, task: Task, outcome: Outcome) -> None:
        task.job.end(task.partition, outcome)
        if task.job.over:
            self._close_job(task.lane, task.job)

    # Ending.

    def _close_job(self, lane: Lane, job: Job) -> None:
        for index, run in enumerate(job.runs):
            if lane.job_of.get(run) is job:  # Otherwise it left the batch early.
                self._settle(lane, job, run, job.answers[index])
            if run.sequence is not None:
                run.sequence.drop_staged()
                if run.ended_ns:  # Not before now, for the job wrote to the sequence even of a run that had left.
                    self._end_turn(lane, run, run.sequence)
        if job.error is not None:
            job.forget_values()
        lane.jobs.remove(job)
        self._drop_if_idle(lane)

    def _settle(self, lane: Lane, job: Job, run: Run, answers: dict[str, Value]) -> None:
        if run.trace is not None and job.trace is not None and run.trace is not job.trace:
            run.trace.spans += [span for span in job.trace.spans if span.level & run.trace.level]
        if run.error is not None:
            self._end(lane, run, run.error)
        elif job.error is None:
            run.outputs = outputs = {}
            for name in run.requested:
                outputs[name] = answers[name]
            if run.sequence is not None:
                run.sequence.commit()
            self._end(lane, run, None)
        elif len(job.runs) > 1:  # Any one of the batch may be at fault, so each gets a run to itself.
            del lane.job_of[run]
            run.batch_key = None
            lane.enqueue(run)
        else:
            self._end(lane, run, lane.binder.explain(job.error, run.inputs))

    def _end_turn(self, lane: Lane, run: Run, sequence: RunSequence) -> None:
        if following := lane.turns.leave(sequence, run, time.monotonic_ns()):
            self._begin_turn(lane, following)
        self._sweep_at(sequence.expires_ns)

    def _cancel(self, lane: Lane, run: Run, cause: FoxfireError) -> None:
        if run.ended_ns:
            return
        job = lane.job_of.get(run)
        if job is None:
            lane.withdraw(run)
            if run.sequence is not None and run.queued_ns:
                self._end_turn(lane, run, run.sequence)
            self._end(lane, run, cause)
            self._drop_if_idle(lane)
            return
        goes_on = any(lane.job_of.get(other) is job and other.error is None for other in job.runs if other is not run)
        if goes_on and not lane.in_place:
            self._end(lane, run, cause)
        elif run.error is None:  # It ends when its job has stopped, and no longer uses its inputs.
            run.error, run.expires_ns = cause, math.inf
            if not goes_on:
                job.stop(cause)
            if job.over:
                self._close_job(lane, job)

    def _abandon(self, lane: Lane, run: Run) -> None:
        """Cancel the run of a caller whom Ctrl-C has stopped, perhaps halfway through any method here.

        So each step that takes something is recorded first, and each that gives it back may be repeated.
        """
        thread, cause = threading.get_ident(), _interrupted()
        self._computing.pop(thread, None)
        with self.lock:
            for job in [each for each in lane.jobs if run in each.runs]:
                job.abandon(thread, cause)
                if job.over:
                    self._close_job(lane, job)
            self._cancel(lane, run, cause)
            self._drop_if_idle(lane)
            self._dispatch()
            ended = self._take_ended()
        self._deliver(ended)
        if run.ended_ns:
            run.mark_done()
            lane.unfinished.discard(run)

    def _drop_if_idle(self, lane: Lane) -> None:
        if not lane.waiting and not lane.jobs:
            self._lanes.pop(lane, None)

    def _end(self, lane: Lane, run: Run, error: FoxfireError | None) -> None:
        lane.job_of.pop(run, None)
        run.error, run.ended_ns, run.expires_ns = error, time.monotonic_ns(), math.inf
        self._ended.append((lane, run))

    def _take_ended(self) -> Ended:
        ended, self._ended = self._ended, []
        return ended

    def _deliver(self, ended: Ended) -> None:
        for lane, run in ended:
            run.publish(self.observers)
            lane.unfinished.discard(run)
        for _, run in ended:
            run.call_back()

    def _deliver_later(self) -> None:
        with self.lock:
            ended = self._take_ended()
        if ended:
            try:
                self._workers.submit(functools.partial(self._deliver, ended))
            except FoxfireError:  # The system has no more threads.
                self._deliver(ended)

    # Deadlines.

    def _set_alarm(self, lane: Lane, run: Run, now: int) -> None:
        """For when the run expires, yields its place, or has been held back for a batch long enough."""
        ends_of_holds = [each for each in (run.queued_ns + lane.delay_ns, lane.paused_until_ns) if each > now]
        self._alarm.set(min(run.expires_ns, run.yields_ns, *ends_of_holds))

    def _sweep_at(self, when_ns: float) -> None:
        self._sweep_ns = min(self._sweep_ns, when_ns)
        self._alarm.set(self._sweep_ns)

    def _ring(self) -> None:
        with self.lock:
            now = time.monotonic_ns()
            for lane in list(self._lanes):
                for run in [*lane.waiting, *lane.turns.behind, *lane.job_of]:
                    if run.expires_ns <= now:
                        self._cancel(lane, run, run.expiry())
                        continue
                    if run.yields_ns <= now:
                        run.yields_ns = math.inf
                        if lane.withdraw(run):
                            run.has_yielded = True
                            lane.enqueue(run)
                    self._set_alarm(lane, run, now)
            if self._sweep_ns <= now:
                soonest = min([lane.turns.expire(now) for lane in list(self._stateful)], default=math.inf)
                self._sweep_ns = max(soonest, now + _SWEEP_INTERVAL_NS)
            self._alarm.set(self._sweep_ns)
            self._dispatch()
        self._deliver_later()


def _interrupted() -> FoxfireError:
    return FoxfireError(Status.CANCELLED, "the run was interrupted")
