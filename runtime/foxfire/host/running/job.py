"""One pass over a network's partitions, for a request or for a batch of them.

Each partition gathers its own inputs and hands out its own outputs, so all copying happens beside the computing and
outside the scheduler's lock. A value stays where it was made until another device, or a caller, needs it.
"""

import copy
import logging
import time
import traceback
from collections.abc import Collection, Iterable
from typing import Any

from foxfire.errors import FoxfireError, Status
from foxfire.host.devices.device import DeviceContext, DeviceManager
from foxfire.host.running.batching import Batcher
from foxfire.host.running.itinerary import CompiledPartition, Itinerary, Leg
from foxfire.host.running.run import Run
from foxfire.tracing import Trace, TraceLevel
from foxfire.values import HOST_MEMORY, PlacedValue, to_host

_log = logging.getLogger("foxfire.host")

# What a partition gave, or why it failed.
Outcome = dict[str, PlacedValue] | FoxfireError


class Job:
    """`compute` is called without the scheduler's lock, and the other methods with it.

    If it is over without an `error`, `answers` has each run's outputs, and each run's sequence has its state staged.
    """

    largest_request = 0  # Once it has been measured.
    # A partition that found its memory held by paused runs starts again when those, its `rivals`, have ended. If that
    # happens twice, the device takes no turns until the job is over.
    rivals: Collection[DeviceContext] = ()
    alone_on: Collection[DeviceManager] = ()
    _was_crowded_out = False

    def __init__(self, runs: list[Run], itinerary: Itinerary, batcher: Batcher | None) -> None:
        self.runs = runs
        self.itinerary = itinerary
        self.ready = list(itinerary.roots)
        self.computing: dict[CompiledPartition, DeviceContext] = {}
        self.error: FoxfireError | None = None
        self._finished: set[CompiledPartition] = set()
        self._between: dict[str, PlacedValue] = {}  # What partitions have given and others have yet to read.
        if len(runs) == 1:
            self._batcher, self.rows, self.trace = None, runs[0].rows, runs[0].trace
            self._feeds = [runs[0].feed()]
            is_lone = runs[0].sequence is None and not runs[0].is_step
            self._is_plain = len(itinerary.legs) == 1 and self.trace is None and is_lone
            self.answers: list[dict[str, Any]] = [{}]
        else:
            self._batcher, self.rows = batcher, sum([run.rows for run in runs])
            self.trace = Trace(~TraceLevel(0)) if any(run.trace is not None for run in runs) else None
            self._feeds = [run.feed() for run in runs]
            self._is_plain = False
            self.answers = [{} for _ in runs]

    @property
    def over(self) -> bool:
        return not self.ready and not self.computing

    @property
    def is_paused(self) -> bool:
        """Whether the time that passes now will be discounted."""
        return len(self.computing) == 1 and all(context.is_waiting for context in self.computing.values())

    @property
    def awaits_memory(self) -> bool:
        return any(rival in rival.device.paused or rival in rival.device.busy for rival in self.rivals)

    def begin(self, partition: CompiledPartition, device: DeviceManager) -> DeviceContext:
        """Take one of the device's slots."""
        self.ready.remove(partition)
        context = self.computing[partition] = DeviceContext(device, self.trace)
        device.busy.add(context)
        return context

    def compute(self, partition: CompiledPartition) -> Outcome:
        context, leg = self.computing[partition], self.itinerary.legs[partition]
        device = context.device
        try:
            if self._is_plain and device.memory is HOST_MEMORY:  # Most runs have nothing to join, move, time or keep.
                self.answers[0] = device.run(partition.executables[device], self._feeds[0], leg.gives, context)
                return self.answers[0]
            return self._hand_out(leg, self._run(partition, leg, context), device)
        except Exception as error:
            device.unclaim(context)
            _forget_locals(error)
            return as_foxfire_error(error, f"device {device.name!r}")

    def end(self, partition: CompiledPartition, outcome: Outcome) -> None:
        context = self.computing[partition]
        context.device.busy.discard(context)
        context.device.paused.discard(context)
        context.on_pause = None  # It refers to this job, whose values must not wait for the garbage collector.
        del self.computing[partition]
        if isinstance(outcome, FoxfireError):
            if context.is_crowded_out and outcome.status is Status.NO_DEVICE_MEMORY and self.error is None:
                self._try_later(partition, context.device)
            else:
                self.stop(outcome)
        elif self.error is None and len(self.itinerary.legs) > 1:
            self._move_past(partition, outcome)

    def stop(self, cause: FoxfireError) -> None:
        self.error = self.error or cause
        self.ready.clear()
        for context in self.computing.values():
            context.cancel(cause)

    def discount(self, paused_ns: int) -> None:
        """A partition has been paused for so long. The job was, too, unless another went on meanwhile."""
        if len(self.computing) == 1:
            for run in self.runs:
                if not run.ended_ns:
                    run.mark_paused(paused_ns)

    def abandon(self, thread: int, cause: FoxfireError) -> None:
        """Stop, and end the partitions that nobody else will: those of `thread`, and those that no worker has yet."""
        self.stop(cause)
        for partition, context in list(self.computing.items()):
            if context.thread in (None, thread):
                context.device.unclaim(context)
                self.end(partition, cause)

    def forget_values(self) -> None:
        """The traceback of a failed run leads to its job, and may be kept for long."""
        self._feeds, self._between = [], {}
        for answers in self.answers:
            answers.clear()

    def _try_later(self, partition: CompiledPartition, device: DeviceManager) -> None:
        """It holds no working memory while it waits, so no two runs can wait for each other's."""
        if self._was_crowded_out:
            self.alone_on = {device, *self.alone_on}
        self.rivals, self._was_crowded_out = list(device.paused), True
        self.ready.append(partition)

    def _move_past(self, partition: CompiledPartition, outputs: dict[str, PlacedValue]) -> None:
        legs, readers = self.itinerary.legs, self.itinerary.readers
        self._finished.add(partition)
        self._between.update({name: value for name, value in outputs.items() if name in readers})
        for name in legs[partition].from_parents:
            if readers[name] <= self._finished:
                del self._between[name]
        self.ready += [each for each in legs[partition].children if legs[each].parents <= self._finished]

    def _run(self, partition: CompiledPartition, leg: Leg, context: DeviceContext) -> dict[str, PlacedValue]:
        device, trace, start_ns = context.device, self.trace, time.monotonic_ns()
        try:
            inputs = self._gather(partition, leg, context)
            start_ns = time.monotonic_ns()
            return device.run(partition.executables[device], inputs, leg.gives, context)
        finally:
            if trace is not None:
                args = {"device": device.name, "requests": str(len(self.runs))}
                trace.add(f"partition {partition.index}", TraceLevel.RUNTIME, start_ns, time.monotonic_ns(), args)

    def _gather(self, partition: CompiledPartition, leg: Leg, context: DeviceContext) -> dict[str, PlacedValue]:
        """The partition's inputs, in its device's memory."""
        if self._batcher is None:
            feed = self._feeds[0]
            inputs = {name: feed[name] for name in leg.from_callers}
        else:
            start_ns = time.monotonic_ns()
            inputs = {name: self._batcher.join(name, self._feeds, context) for name in leg.from_callers}
            self._copied("merge", start_ns, inputs.values())
        crosses = bool(leg.from_parents) or context.device.memory is not HOST_MEMORY
        if crosses or any(run.sequence is not None or run.is_step for run in self.runs):
            start_ns = time.monotonic_ns()
            for name in leg.from_parents:  # Compiled code relies on what its inputs are declared to be.
                inputs[name] = partition.binder.bind_input(name, self._between[name])
            inputs = {name: context.bring(value) for name, value in inputs.items()}
            if crosses:
                self._copied("transfer", start_ns, inputs.values(), device=context.device.name)
        return inputs

    def _hand_out(self, leg: Leg, outputs: dict[str, PlacedValue], device: DeviceManager) -> dict[str, PlacedValue]:
        """Give the callers and the sequences their outputs. All come back, for the partitions that follow."""
        answers = {name: outputs[name] for name in leg.for_callers}
        if answers and device.memory is not HOST_MEMORY and not all(run.is_step for run in self.runs):
            start_ns = time.monotonic_ns()
            answers = {name: to_host(value) for name, value in answers.items()}
            self._copied("download", start_ns, answers.values(), device=device.name)
        if self._batcher is None:
            self.answers[0].update(answers)
        elif answers:
            self._share_out(self._batcher, answers)
        if leg.for_state:
            start_ns = time.monotonic_ns()
            carried = {name: outputs[name] for name in leg.for_state}
            self._stage(carried, owned=carried.keys() - answers.keys())
            self._copied("state", start_ns, carried.values())
        return outputs

    def _share_out(self, batcher: Batcher, answers: dict[str, PlacedValue]) -> None:
        """Each run gets a copy, so that none holds or sees another's rows."""
        start_ns = time.monotonic_ns()
        for name, value in answers.items():
            for run, own, part in zip(self.runs, self.answers, batcher.split(name, value, self._feeds), strict=True):
                if name in run.requested:
                    own[name] = copy.copy(part)
        self._copied("split", start_ns, answers.values())

    def _stage(self, carried: dict[str, PlacedValue], owned: set[str]) -> None:
        if self._batcher is None:
            shares = [carried]
        else:
            parts = {name: self._batcher.split(name, value, self._feeds) for name, value in carried.items()}
            shares, owned = [{name: parts[name][index] for name in parts} for index in range(len(self.runs))], set()
        for run, share in zip(self.runs, shares, strict=True):
            assert run.sequence is not None
            run.sequence.stage(share, owned)

    def _copied(self, name: str, start_ns: int, values: Iterable[PlacedValue], **args: str) -> None:
        if self.trace is not None:
            args["bytes"] = str(sum(getattr(value, "nbytes", 0) for value in values))
            self.trace.add(name, TraceLevel.COPY, start_ns, time.monotonic_ns(), args)


def _forget_locals(error: BaseException | None) -> None:
    """A failed run may be kept for long, and its traceback would keep every value that it had computed."""
    while error is not None:
        traceback.clear_frames(error.__traceback__)
        error = error.__context__


def as_foxfire_error(error: Exception, place: str) -> FoxfireError:
    if isinstance(error, FoxfireError):
        return error
    if isinstance(error, MemoryError):
        return FoxfireError(Status.NO_SYSTEM_MEMORY, f"{place}: the system has no more memory")
    _log.error("unexpected failure in %s", place, exc_info=error)
    failure = FoxfireError(Status.INTERNAL_ERROR, f"{place}: {type(error).__name__}: {' '.join(str(error).split())}")
    failure.__cause__ = error
    return failure
