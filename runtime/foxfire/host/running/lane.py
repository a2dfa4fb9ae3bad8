"""One network's share of the scheduler: its queue and its jobs. The scheduler's lock guards all of it."""

import bisect
import functools
import itertools
import math
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from foxfire.errors import FoxfireError, Status
from foxfire.host.binder import Binder
from foxfire.host.devices.device import DeviceManager
from foxfire.host.running.batching import Batcher
from foxfire.host.running.itinerary import CompiledPartition, Itinerary
from foxfire.host.running.job import Job
from foxfire.host.running.run import Run
from foxfire.host.running.turns import Turns
from foxfire.host.states import StateSpec

# A network that has lost this many turns to more urgent ones goes next, whatever its priority.
PATIENCE = 16
_CACHED_ITINERARIES = 64
# How far down the queue a run is looked for that may overtake one under way.
_LOOK_AHEAD = 64
_rank = operator.attrgetter("priority", "has_yielded", "id")


class Offer(NamedTuple):
    """Work that could start now. Without a `job`, `run` has yet to leave the queue.

    If it overtakes a run of its lane, then so must all that join it: `admits` tells which do.
    """

    run: Run
    job: Job | None
    partition: CompiledPartition
    device: DeviceManager
    admits: Callable[[Run], bool] | None = None


class Lane:
    def __init__(
        self,
        name: str,
        partitions: Sequence[CompiledPartition],
        binder: Binder,
        states: Sequence[StateSpec],
        batcher: Batcher | None,
        max_queue: int,
    ) -> None:
        self.name = name
        self.partitions = list(partitions)
        self.binder = binder
        self.states = states
        self.turns = Turns()
        self.batcher = batcher
        self.max_queue = max_queue
        self.delay_ns = int(batcher.settings.max_delay * 1e9) if batcher else 0
        self.in_place = batcher is not None and batcher.settings.in_place
        carried = {state.output for state in states}
        self.itinerary = functools.lru_cache(_CACHED_ITINERARIES)(
            functools.partial(Itinerary, self.partitions, carried)
        )
        self.devices = {device: None for partition in partitions for device in partition.executables}
        # Enough jobs to keep every device of a pipeline busy; more would only pile up values between its partitions.
        self._max_jobs = 1 + sum(device.spec.runs for device in self.devices)
        self.passed_over = 0
        self.closed = False
        self.forget_runs()

    def forget_runs(self) -> None:
        self.waiting: list[Run] = []
        self.jobs: list[Job] = []
        self.job_of: dict[Run, Job] = {}  # A run that has left its batch early is in a job's `runs`, but not here.
        self.unfinished: set[Run] = set()
        self.paused_until_ns = 0  # No run leaves the queue before then.

    @property
    def depth(self) -> int:
        return len(self.waiting) + len(self.turns.behind)

    def released_error(self) -> FoxfireError:
        return FoxfireError(Status.INVALID_GRAPH, f"model {self.name!r} has been released")

    def full_error(self, limit: str) -> FoxfireError:
        message = f"the queue of model {self.name!r} is full, try again later; the limit {limit}"
        return FoxfireError(Status.NO_DEVICE_RESOURCES, message)

    def enqueue(self, run: Run) -> None:
        bisect.insort(self.waiting, run, key=_rank)

    def withdraw(self, run: Run) -> bool:
        """Take a run from the queue, and say whether it was there."""
        was_waiting = run in self.waiting
        if was_waiting:
            self.waiting.remove(run)
        return was_waiting

    def offer(self, now: int) -> Offer | None:
        """The most urgent work for which a device is idle."""
        offers = [
            Offer(job.runs[0], job, partition, device)
            for job in self.jobs
            for partition in job.ready
            if (device := _idle_device(partition, job.runs[0])) and not job.awaits_memory
        ]
        if self.waiting and len(self.jobs) < self._max_jobs and (offer := self._offer_waiting(now)):
            offers.append(offer)
        if len(offers) > 1:
            return min(offers, key=lambda offer: _rank(offer.run))
        return offers[0] if offers else None

    def offer_for(
        self, device: DeviceManager, now: int, admits: Callable[[Run], bool] | None, set_aside: int
    ) -> Offer | None:
        """The most urgent work that could use a device if it were idle. So many of the jobs would be `set_aside`."""
        offers = [
            Offer(job.runs[0], job, partition, device)
            for job in self.jobs
            for partition in job.ready
            if _may_use(device, partition, job.runs[0])
            and not job.awaits_memory
            and (admits is None or all(map(admits, job.runs)))
        ]
        has_room = len(self.jobs) - set_aside < self._max_jobs
        if device in self.devices and has_room and now >= self.paused_until_ns:
            waiting = (
                Offer(run, None, partition, device, admits)
                for run in itertools.islice(self._due(now), _LOOK_AHEAD)
                if admits is None or admits(run)
                for partition in self.itinerary(run.requested).roots
                if _may_use(device, partition, run)
            )
            offers += itertools.islice(waiting, 1)
        return min(offers, key=lambda offer: _rank(offer.run), default=None)

    def size_of(self, run: Run) -> int:
        """A guess at how its work compares with that of the lane's other runs."""
        if self.in_place:  # One input is the state of all callers.
            return run.rows
        if run.size is None:
            values = [run.inputs.get(spec.name) for spec in run.network.inputs if spec.required]
            run.size = sum(map(_element_count, values))
        return run.size

    def idle_device_for(self, run: Run, itinerary: Itinerary) -> DeviceManager | None:
        """Where a run that has no other beside it starts, if there is just one way to start and it need not wait."""
        if len(itinerary.roots) > 1 or self.states or self.in_place or self.delay_ns or run.expires_ns <= run.queued_ns:
            return None
        return itinerary.roots[0].idle_device()

    def take_batch(self, offer: Offer, now: int) -> tuple[list[Run], Itinerary]:
        """Take the offer's run from the queue, with the runs that can be merged with it."""
        first = offer.run
        self.waiting.remove(first)
        runs = [first, *self._take_companions(first, offer.admits, now)]
        requested = tuple(sorted({name for run in runs for name in run.requested})) if runs[1:] else first.requested
        return runs, self.itinerary(requested)

    def unload(self) -> None:
        self.partitions.clear()
        self.itinerary.cache_clear()

    def _offer_waiting(self, now: int) -> Offer | None:
        if now < self.paused_until_ns or not any(device.free_slots > 0 for device in self.devices):
            return None
        for run in self._due(now):
            for partition in self.itinerary(run.requested).roots:
                if device := _idle_device(partition, run):
                    return Offer(run, None, partition, device)
            if run.sequence is None:  # Only a sequence that is pinned to a busy replica may be overtaken.
                break
        return None

    def _due(self, now: int) -> Iterator[Run]:
        """The waiting runs that are not being held back for others to join them."""
        if self.batcher is None or not self.delay_ns or self.closed:
            yield from self.waiting
            return
        rows: dict[object, int] = {}
        for run in self.waiting:
            rows[run.batch_key] = rows.get(run.batch_key, 0) + run.rows
        for run in self.waiting:
            full = rows[run.batch_key] >= self.batcher.settings.max_batch_size
            if full or run.batch_key is None or now >= run.queued_ns + self.delay_ns:
                yield run

    def _take_companions(self, first: Run, admits: Callable[[Run], bool] | None, now: int) -> list[Run]:
        if self.batcher is None or first.batch_key is None:
            return []
        taken, left, room = [], [], self.batcher.settings.max_batch_size - first.rows
        for index, run in enumerate(self.waiting):
            if room <= 0:
                left += self.waiting[index:]
                break
            fits = run.rows <= room and run.batch_key == first.batch_key and run.expires_ns > now
            if fits and (admits is None or admits(run)):
                taken.append(run)
                room -= run.rows
            else:
                left.append(run)
        self.waiting = left
        return taken


def most_urgent(offers: Sequence[tuple[Lane, Offer]]) -> tuple[Lane, Offer]:
    """The lowest priority number goes first, and of those that tie, the earliest in the list."""
    overdue = (each for each in offers if each[0].passed_over >= PATIENCE)
    return next(overdue, None) or min(offers, key=lambda each: each[1].run.priority)


def pass_over(offers: Sequence[tuple[Lane, Offer]], priority: int) -> None:
    """Work of this priority has won a turn."""
    for lane, offer in offers:
        lane.passed_over += offer.run.priority > priority


def _element_count(value: object) -> int:
    return sum(map(_element_count, value)) if isinstance(value, list) else math.prod(getattr(value, "shape", ()))


def _may_use(device: DeviceManager, partition: CompiledPartition, run: Run) -> bool:
    pinned = device if run.sequence is None else run.sequence.pins.get(partition, device)
    return pinned is device and device in partition.executables


def _idle_device(partition: CompiledPartition, run: Run) -> DeviceManager | None:
    return partition.idle_device(None if run.sequence is None else run.sequence.pins.get(partition))
