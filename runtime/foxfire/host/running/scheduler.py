"""Admits runs, gives their partitions to devices and threads, and delivers their results."""

import functools
import threading
import time
from collections.abc import Callable

from foxfire.errors import FoxfireError, Status
from foxfire.host.devices.device import DeviceContext, DeviceManager
from foxfire.host.running.itinerary import CompiledPartition
from foxfire.host.running.job import Job, Outcome
from foxfire.host.running.lane import Lane, Offer, most_urgent, pass_over
from foxfire.host.running.roster import Ended, Roster
from foxfire.host.running.run import Run
from foxfire.host.running.sequence import RunSequence
from foxfire.host.running.sharing import Sharing
from foxfire.host.running.task import Task
from foxfire.host.running.threads import Workers

# The longest that a queue waits for the callbacks of a step of sequences, any of which may block.
_REGROUP_NS = 50_000_000


class Scheduler:
    """One lock guards the lanes, the jobs and the devices' slots. Computing and callbacks happen outside it."""

    def __init__(self, max_host_queue: int) -> None:
        self.observers: tuple[Callable[[Run], None], ...] = ()
        self._roster = Roster(max_host_queue)
        self._reset()

    def _reset(self) -> None:
        self.lock = threading.RLock()  # A collected Session releases its network from inside any call.
        self._roster.reset(self.lock, self._ring)
        self._computing: dict[int, DeviceContext] = {}  # By thread.
        self._workers = Workers()
        self._sharing = Sharing(self.lock, self._reconsider)

    @property
    def queue_depth(self) -> int:
        return self._roster.queue_depth

    def has_work_older_than(self, age_ns: int) -> bool:
        """Whether a run that is computing began so long ago. It takes no lock, so the answer is only a hint."""
        if not self._roster.lanes:
            return False
        since_ns = time.monotonic_ns() - age_ns
        return any(job.runs[0].started_ns < since_ns for lane in list(self._roster.lanes) for job in list(lane.jobs))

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
            self._roster.cancel(lane, run, cause)
            self._dispatch()
            ended = self._roster.take_ended()
        self._deliver(ended)

    def open_sequence(self, lane: Lane, sequence: RunSequence) -> None:
        with self.lock:
            if refusal := self._roster.refusal(lane):
                raise refusal
            self._roster.stateful.add(lane)
            lane.turns.open(sequence, time.monotonic_ns())
            self._roster.sweep_at(sequence.expires_ns)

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
            self._roster.stateful.discard(lane)
            for sequence in list(lane.turns.sequences):
                lane.turns.close(sequence, lane.released_error().message)
        lane.unload()

    def close(self) -> None:
        with self.lock:
            self._roster.alarm.close()
            self._sharing.close()
        self._workers.close()

    def after_fork(self, lanes: list[Lane]) -> None:
        """The threads that served the runs in flight exist only in the parent."""
        cause = FoxfireError(Status.CANCELLED, "the run belongs to the parent of this process")
        for lane in lanes:
            for run in lane.unfinished:
                if not run.done:
                    self._roster.end(lane, run, cause)
                    run.publish(())
            lane.forget_runs()
            lane.turns.forget_runs(time.monotonic_ns())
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
            if refusal := self._roster.refusal(lane, run.sequence):
                self._roster.end(lane, run, refusal)
            elif not self._roster.lanes and (device := lane.idle_device_for(run, way := lane.itinerary(run.requested))):
                self._roster.lanes[lane] = None  # An idle host has nothing to choose.
                job = self._roster.open_job(lane, [run], way, run.queued_ns)
                task = self._start(lane, job, way.roots[0], device, inline)
            else:
                self._roster.lanes[lane] = None
                if run.sequence is None:
                    lane.enqueue(run)
                elif lane.turns.enter(run.sequence, run):
                    self._roster.begin_turn(lane, run)
                task = self._dispatch(run if inline else None)
                if run not in lane.job_of and not run.ended_ns:
                    refusal = self._roster.hold(lane, run)
            ended = self._roster.take_ended() if self._roster.ended else None
        if ended:
            self._deliver(ended)
        self._work(task)
        if refusal is not None:
            raise refusal

    # Starting.

    def _dispatch(self, own: Run | None = None) -> Task | None:
        """Start all that can start. One task of the run `own` is returned, for the caller to compute."""
        kept = None
        while self._roster.lanes and (choice := self._choose(now := time.monotonic_ns())):
            lane, offer = choice
            run, job, partition, device, _ = offer
            if job is None and run.expires_ns <= now:
                self._roster.cancel(lane, run, run.expiry())
                continue
            job = job or self._roster.open_job(lane, *lane.take_batch(offer, now), now)
            is_own = kept is None and own is not None and lane.job_of.get(own) is job
            kept = self._start(lane, job, partition, device, is_own) or kept
        return kept

    def _reconsider(self) -> None:
        with self.lock:
            self._dispatch()
        self._deliver_later()

    def _choose(self, now: int) -> tuple[Lane, Offer] | None:
        """Work for an idle device, or else for one where a long run gives way. Networks that tie take turns."""
        offers = [(lane, offer) for lane in self._roster.lanes if (offer := lane.offer(now))]
        if len(offers) > 1:
            lane, offer = most_urgent(offers)
            pass_over(offers, offer.run.priority)
        elif choice := offers[0] if offers else self._sharing.choose(self._roster.lanes, now):
            lane, offer = choice
        else:
            return None
        lane.passed_over = 0
        self._roster.lanes[lane] = self._roster.lanes.pop(lane)
        return lane, offer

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
                    self._roster.alarm.set(lane.paused_until_ns)
            own = None if self._roster.ended or job.error else job.runs[0]
            following = self._dispatch(own) if self._roster.lanes else None
            ended = self._roster.take_ended()
        self._deliver(ended)
        if regroups:
            return self._resume(lane, takes_next=is_worker and following is None) or following
        return following

    def _resume(self, lane: Lane, *, takes_next: bool) -> Task | None:
        with self.lock:
            lane.paused_until_ns = 0
            following = self._dispatch(lane.waiting[0] if takes_next and lane.waiting else None)
            ended = self._roster.take_ended()
        self._deliver(ended)
        return following

    def _complete(self, task: Task, outcome: Outcome) -> None:
        task.job.end(task.partition, outcome)
        if task.job.over:
            self._roster.close_job(task.lane, task.job)

    # Ending.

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
                    self._roster.close_job(lane, job)
            self._roster.cancel(lane, run, cause)
            self._roster.drop_if_idle(lane)
            self._dispatch()
            ended = self._roster.take_ended()
        self._deliver(ended)
        if run.ended_ns:
            run.mark_done()
            lane.unfinished.discard(run)

    def _deliver(self, ended: Ended) -> None:
        for lane, run in ended:
            run.publish(self.observers)
            lane.unfinished.discard(run)
        for _, run in ended:
            run.call_back()

    def _deliver_later(self) -> None:
        with self.lock:
            ended = self._roster.take_ended()
        if ended:
            try:
                self._workers.submit(functools.partial(self._deliver, ended))
            except FoxfireError:  # The system has no more threads.
                self._deliver(ended)

    def _ring(self) -> None:
        with self.lock:
            self._roster.expire()
            self._dispatch()
        self._deliver_later()


def _interrupted() -> FoxfireError:
    return FoxfireError(Status.CANCELLED, "the run was interrupted")
