"""Which runs the scheduler has: how they enter their queues and jobs, when they expire, and how they end."""

import math
import threading
import time
from collections.abc import Callable

from foxfire.dtypes import Value
from foxfire.errors import FoxfireError, Status
from foxfire.host.running.itinerary import Itinerary
from foxfire.host.running.job import Job
from foxfire.host.running.lane import Lane
from foxfire.host.running.run import Run
from foxfire.host.running.sequence import RunSequence
from foxfire.host.running.threads import Alarm

# Looking for idle sequences takes time in proportion to all of them, so it is not done for each one.
_SWEEP_INTERVAL_NS = 100_000_000
# How often a run is looked at whose time would be up, but for a pause that has yet to be discounted.
_PAUSE_POLL_NS = 100_000_000

Ended = list[tuple[Lane, Run]]


class Roster:
    """The scheduler's lock guards all of it. It starts no work and calls nobody back: runs wait in `ended` for that."""

    def __init__(self, max_host_queue: int) -> None:
        self.stateful: set[Lane] = set()  # Those that have had a sequence.
        self._max_host_queue = max_host_queue
        self._sweep_ns = math.inf

    def reset(self, lock: "threading.RLock", ring: Callable[[], None]) -> None:
        """Begin with no runs, as the child of a fork must too. `ring` is called when it is time to `expire` some."""
        self.lanes: dict[Lane, None] = {}  # Those with work, the least recently served first.
        self.ended: Ended = []
        self.alarm = Alarm(lock, ring, lambda: bool(self.lanes))
        if self.stateful:
            self._sweep_ns = 0

    @property
    def queue_depth(self) -> int:
        return sum([lane.depth for lane in list(self.lanes)])

    def refusal(self, lane: Lane, sequence: RunSequence | None = None) -> FoxfireError | None:
        if lane.closed:
            return lane.released_error()
        if sequence is not None and sequence.end_cause is not None:
            return FoxfireError(Status.INVALID_STATE, sequence.end_cause)
        if not self.alarm.is_running:
            try:
                self.alarm.start()
            except FoxfireError as error:  # No limit on time would hold.
                return error
            self.alarm.set(self._sweep_ns)
        return None

    def begin_turn(self, lane: Lane, run: Run) -> None:
        """Only now is the state known that the run will read, and with it which others it may join."""
        if lane.batcher is not None and run.sequence is not None:
            run.rows, key = lane.batcher.classify(run.feed())
            run.batch_key = None if key is None or run.goes_alone else (key, *run.sequence.pins.values())
        lane.enqueue(run)

    def hold(self, lane: Lane, run: Run) -> FoxfireError | None:
        """Leave a run in the queue if there is room."""
        if run.continues or (limit := self._limit_passed(lane, run)) is None:
            self._set_alarm(lane, run, run.queued_ns)
            return None
        refusal = lane.full_error(limit)
        self.cancel(lane, run, refusal)
        return refusal

    def open_job(self, lane: Lane, runs: list[Run], itinerary: Itinerary, now: int) -> Job:
        job = Job(runs, itinerary, lane.batcher)
        lane.jobs.append(job)
        runs[0].leads_batch = True
        for run in runs:
            lane.job_of[run] = job
        for run in runs:
            run.batch_size, run.merged = job.rows, len(runs)
            run.mark_started(now)
            self.alarm.set(run.expires_ns)
        return job

    def close_job(self, lane: Lane, job: Job) -> None:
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
        self.drop_if_idle(lane)

    def cancel(self, lane: Lane, run: Run, cause: FoxfireError) -> None:
        if run.ended_ns:
            return
        job = lane.job_of.get(run)
        if job is None:
            lane.withdraw(run)
            if run.sequence is not None and run.queued_ns:
                self._end_turn(lane, run, run.sequence)
            self.end(lane, run, cause)
            self.drop_if_idle(lane)
            return
        goes_on = any(lane.job_of.get(other) is job and other.error is None for other in job.runs if other is not run)
        if goes_on and not lane.in_place:
            self.end(lane, run, cause)
        elif run.error is None:  # It ends when its job has stopped, and no longer uses its inputs.
            run.error, run.expires_ns = cause, math.inf
            if not goes_on:
                job.stop(cause)
            if job.over:
                self.close_job(lane, job)

    def end(self, lane: Lane, run: Run, error: FoxfireError | None) -> None:
        lane.job_of.pop(run, None)
        run.error, run.ended_ns, run.expires_ns = error, time.monotonic_ns(), math.inf
        self.ended.append((lane, run))

    def take_ended(self) -> Ended:
        ended, self.ended = self.ended, []
        return ended

    def drop_if_idle(self, lane: Lane) -> None:
        if not lane.waiting and not lane.jobs:
            self.lanes.pop(lane, None)

    def sweep_at(self, when_ns: float) -> None:
        self._sweep_ns = min(self._sweep_ns, when_ns)
        self.alarm.set(self._sweep_ns)

    def expire(self) -> None:
        now = time.monotonic_ns()
        for lane in list(self.lanes):
            for run in [*lane.waiting, *lane.turns.behind, *lane.job_of]:
                if run.expires_ns <= now:
                    if now < run.deadline_ns and (job := lane.job_of.get(run)) and job.is_paused:
                        self.alarm.set(min(run.deadline_ns, now + _PAUSE_POLL_NS))
                    else:
                        self.cancel(lane, run, run.expiry())
                    continue
                if run.yields_ns <= now:
                    run.yields_ns = math.inf
                    if lane.withdraw(run):
                        run.has_yielded = True
                        lane.enqueue(run)
                self._set_alarm(lane, run, now)
        if self._sweep_ns <= now:
            soonest = min([lane.turns.expire(now) for lane in list(self.stateful)], default=math.inf)
            self._sweep_ns = max(soonest, now + _SWEEP_INTERVAL_NS)
        self.alarm.set(self._sweep_ns)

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

    def _settle(self, lane: Lane, job: Job, run: Run, answers: dict[str, Value]) -> None:
        if run.trace is not None and job.trace is not None and run.trace is not job.trace:
            run.trace.spans += [span for span in job.trace.spans if span.level & run.trace.level]
        if run.error is not None:
            self.end(lane, run, run.error)
        elif job.error is None:
            run.outputs = outputs = {}
            for name in run.requested:
                outputs[name] = answers[name]
            if run.sequence is not None:
                run.sequence.commit()
            self.end(lane, run, None)
        elif len(job.runs) > 1:  # Any one of the batch may be at fault, so each gets a run to itself.
            del lane.job_of[run]
            run.batch_key = None
            lane.enqueue(run)
        else:
            self.end(lane, run, lane.binder.explain(job.error, run.inputs))

    def _end_turn(self, lane: Lane, run: Run, sequence: RunSequence) -> None:
        if following := lane.turns.leave(sequence, run, time.monotonic_ns()):
            self.begin_turn(lane, following)
        self.sweep_at(sequence.expires_ns)

    def _set_alarm(self, lane: Lane, run: Run, now: int) -> None:
        """For when the run expires, yields its place, or has been held back for a batch long enough."""
        ends_of_holds = [each for each in (run.queued_ns + lane.delay_ns, lane.paused_until_ns) if each > now]
        self.alarm.set(min(run.expires_ns, run.yields_ns, *ends_of_holds))
