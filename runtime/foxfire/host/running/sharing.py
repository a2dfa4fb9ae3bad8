"""Shares a device between a long run and the others. The scheduler's lock guards all of it, but for the wait.

A partition that has had its turn loses its slot to other work, and is *paused*: its thread waits where it is, with all
that it holds. Paused work and new work then alternate, so that neither kind can shut out the other.
"""

import functools
import math
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

from foxfire.errors import FoxfireError
from foxfire.host.devices.device import DeviceContext, DeviceManager
from foxfire.host.running.lane import PATIENCE, Lane, Offer, most_urgent, pass_over
from foxfire.host.running.run import Run
from foxfire.host.running.task import Task
from foxfire.host.running.threads import Alarm
from foxfire.tracing import TraceLevel

TURN_NS = 10_000_000
# Each holds a thread. With so many on a device, new work waits for one to end.
MAX_PAUSED = 16
# A request overtakes one of its own model and priority if it is this many times smaller, and that one has begun this
# many turns ago. Otherwise both would end later, and batches would fall apart.
_SMALLER = 8
_OVERTAKE_AFTER_TURNS = 2


class _Change(NamedTuple):
    """A slot goes to `winner`, from `holder` if it is not free."""

    winner: Task | tuple[Lane, Offer]
    holder: Task | None
    rivals: Sequence[tuple[Lane, Offer]]


class Sharing:
    """`dispatch` starts all that can start. It is called without the lock, and calls `choose`."""

    def __init__(self, lock: "threading.RLock", dispatch: Callable[[], None]) -> None:
        self._lock, self._dispatch = lock, dispatch
        self._alarm = Alarm(lock, dispatch, lambda: False, "foxfire-turns")
        self._open_until_ns: dict[DeviceManager, int] = {}  # Until then new work goes before paused work.

    def close(self) -> None:
        self._alarm.close()

    def choose(self, lanes: Iterable[Lane], now: int) -> tuple[Lane, Offer] | None:
        """Pause and resume what is due, once no idle device has work. New work that has won a slot comes back."""
        for device in _contended(lanes):
            while change := self._next_change(device, lanes, now):
                if change.holder is not None and not self._take_slot(change.holder, change.winner, now):
                    continue
                if not isinstance(change.winner, Task):
                    pass_over(change.rivals, change.winner[1].run.priority)
                    return change.winner
                pass_over(change.rivals, change.winner.priority)
                change.winner.context.resume(now)
        return None

    def _next_change(self, device: DeviceManager, lanes: Iterable[Lane], now: int) -> _Change | None:
        is_open = now < self._open_until_ns.get(device, 0)
        if device.free_slots > 0:
            return self._contest(device, None, lanes, now, is_open) if device.paused else None
        turn_ends = [context.since_ns + TURN_NS for context in list(device.busy)]  # Slots are lent unlocked.
        self._wake_at(min([end for end in turn_ends if end > now], default=math.inf))
        if not device.paused and all(end > now for end in turn_ends) and not is_open:
            return None
        for holder in sorted(_tasks(lanes, device.busy), key=lambda task: (-task.priority, task.context.since_ns)):
            may_lose = _has_had_turn(holder, now) or (is_open and holder.context.was_paused)
            if (
                may_lose
                and not _is_finishing_step(holder.context)
                and (change := self._contest(device, holder, lanes, now, is_open))
            ):
                return change
        return None

    def _contest(
        self, device: DeviceManager, holder: Task | None, lanes: Iterable[Lane], now: int, is_open: bool
    ) -> _Change | None:
        paused = list(_tasks(lanes, device.paused))
        offers = self._offers(device, paused if holder is None else [holder, *paused], lanes, now)
        new = most_urgent(offers) if offers else None
        if holder is not None and new is not None:
            is_urgent = _urgency(*new) <= holder.priority
            new = new if is_urgent and len(paused) < MAX_PAUSED else None
            is_open = is_open or _opens(holder, now)
        old = self._longest_paused(paused, holder, now)
        if new is not None and old is not None:
            goes_first = _urgency(*new) <= old.priority if is_open else _urgency(*new) < _paused_urgency(old, now)
            return _Change(new if goes_first else old, holder, offers)
        winner = new or old
        return None if winner is None else _Change(winner, holder, offers)

    def _offers(
        self, device: DeviceManager, begun: list[Task], lanes: Iterable[Lane], now: int
    ) -> list[tuple[Lane, Offer]]:
        """Each lane's best for a slot of the device, where the partitions that have `begun` would wait for it."""
        if any(device in job.alone_on for lane in lanes for job in lane.jobs):
            return []
        offers = []
        for lane in lanes:
            own = [task for task in begun if task.lane is lane]
            overtakes = functools.partial(self._overtakes, own, now) if own else None
            if offer := lane.offer_for(device, now, overtakes, len(own)):
                offers.append((lane, offer))
        return offers

    def _overtakes(self, tasks: list[Task], now: int, run: Run) -> bool:
        for task in tasks:
            if run.priority < task.priority:
                continue
            if run.priority > task.priority or task.lane.size_of(run) * _SMALLER >= task.largest_request:
                return False
            if now < (due_ns := task.context.begun_ns + _OVERTAKE_AFTER_TURNS * TURN_NS):
                self._wake_at(due_ns)
                return False
        return True

    def _longest_paused(self, paused: list[Task], holder: Task | None, now: int) -> Task | None:
        """Of the most urgent, if it is owed the holder's slot."""
        if not paused or (holder is not None and not _has_had_turn(holder, now)):
            return None
        task = min(paused, key=lambda each: (_paused_urgency(each, now), each.context.last_turn_ns))
        if holder is None or _paused_urgency(task, now) <= holder.priority:
            return task
        self._wake_at(min(map(_overdue_ns, paused)))
        return None

    def _take_slot(self, holder: Task, winner: Task | tuple[Lane, Offer], now: int) -> bool:
        """If the holder is in a step that nothing may overlap, it dispatches when that has ended."""
        context = holder.context
        context.on_pause = functools.partial(self._wait_for_turn, holder)
        context.pause_flag.value = 1  # Before `can_overlap` is read, since the run clears that and then reads this.
        if _is_finishing_step(context):
            return False
        if not isinstance(winner, Task) and _opens(holder, now):
            self._open_until_ns[context.device] = now + TURN_NS
        if _has_had_turn(holder, now):
            context.last_turn_ns = now
        context.pause()
        return True

    def _wait_for_turn(self, task: Task) -> None:
        """On the thread that computes the task."""
        context, start_ns = task.context, time.monotonic_ns()
        context.is_waiting = True
        if context in context.device.busy:
            self._dispatch()
        while True:
            with self._lock:
                if context not in context.device.paused or context.cancel_flag.value:
                    context.is_waiting, context.pause_flag.value, context.on_pause = False, 0, None
                    end_ns = time.monotonic_ns()
                    task.job.discount(end_ns - start_ns)
                    break
            context.sleep()
        if context.trace is not None:
            context.trace.add("paused", TraceLevel.RUNTIME, start_ns, end_ns, {"device": context.device.name})

    def _wake_at(self, when_ns: float) -> None:
        if when_ns == math.inf:
            return
        if not self._alarm.is_running:
            try:
                self._alarm.start()
            except FoxfireError:  # The system has no more threads, so turns change only when a run comes or ends.
                return
        self._alarm.set(when_ns)


def _contended(lanes: Iterable[Lane]) -> dict[DeviceManager, None]:
    """The devices that some work may be waiting for."""
    devices: dict[DeviceManager, None] = {}
    for lane in lanes:
        if lane.waiting or any(job.ready for job in lane.jobs):
            devices |= lane.devices
        else:
            devices |= {device: None for device in lane.devices if device.paused}
    return devices


def _tasks(lanes: Iterable[Lane], contexts: set[DeviceContext]) -> Iterator[Task]:
    for lane in lanes:
        for job in lane.jobs:
            for partition, context in job.computing.items():
                if context in contexts:
                    yield Task(lane, job, partition, context)


def _has_had_turn(task: Task, now: int) -> bool:
    return now >= task.context.since_ns + TURN_NS


def _is_finishing_step(context: DeviceContext) -> bool:
    """Whether it has been asked for its slot, and is in a step that nothing may overlap."""
    return bool(context.pause_flag.value) and not context.can_overlap and not context.is_waiting


def _opens(holder: Task, now: int) -> bool:
    """Whether new work is owed a turn after this one. New work that was long does not earn more for its kind."""
    return _has_had_turn(holder, now) and (holder.context.was_paused or not holder.context.device.paused)


def _overdue_ns(task: Task) -> int:
    return task.context.last_turn_ns + PATIENCE * TURN_NS


def _paused_urgency(task: Task, now: int) -> float:
    return -math.inf if now >= _overdue_ns(task) else task.priority


def _urgency(lane: Lane, offer: Offer) -> float:
    return -math.inf if lane.passed_over >= PATIENCE else offer.run.priority
