"""Launches the steps for one input shape: one by one the first time and when they are traced, and else as a graph.

A card cannot be stopped. So work goes to it in pieces, and between two the host looks for a fault or a cancellation.
"""

import itertools
import time
from collections.abc import Sequence

import numpy as np

from foxfire.backends.cuda.machine.calls import FLAG_WORDS, ceil_div
from foxfire.backends.cuda.machine.lanes import Lane
from foxfire.backends.cuda.machine.memory import CudaMemory
from foxfire.backends.cuda.machine.packing import FLAGS, SCRATCH, Graphs, Packed
from foxfire.backends.cuda.machine.pools import Pool
from foxfire.backends.cuda.machine.steps import FLAG_BYTES, Choice, SizedStep
from foxfire.backends.cuda.machine.tuning import Tuner
from foxfire.compiler.ir.faults import Fault
from foxfire.compiler.run.machine import Failure, Outcome, Prepared
from foxfire.context import RunContext
from foxfire.dtypes import Array

# A plan that takes longer than this is cut into graphs of about this long.
_PIECE_NS = 10_000_000
# Of steps that are launched one by one.
_PIECE_STEPS = 32
_MAX_IDLE_REPLAYS = 8
_DONE = Outcome()


class _Flags:
    """Pinned memory, which a kernel writes only to refuse its input. So a run that succeeds copies nothing for it."""

    def __init__(self, pinned: Pool, faults: Sequence[tuple[int, Fault]]) -> None:
        self._faults, self.address = faults, 0
        if faults:
            self._allocation = pinned.take(len(faults) * FLAG_BYTES)
            self.address = self._allocation.address
            self._words = self._allocation.on_host()[: len(faults) * FLAG_BYTES].view(np.int64).reshape(-1, FLAG_WORDS)
            self._words[:] = 0

    def take_failure(self) -> Failure | None:
        """The earliest, since later steps ran on its garbage. The card must be idle."""
        if not self._faults or not self._words.any():
            return None
        first = int(self._words[:, 0].argmax())
        failure = Failure(*self._faults[first], self._words[first, 1:].tolist())
        self._words[:] = 0
        return failure


class Plan(Prepared):
    def __init__(self, steps: Sequence[SizedStep], memory: CudaMemory, tuner: Tuner) -> None:
        self._steps, self._memory, self._driver, self._tuner = steps, memory, memory.driver, tuner
        self._faults = [(position, fault) for position, step in enumerate(steps) for fault in step.loaded.faults]
        # For each step, by tile. Once there is only one, it is chosen.
        self._choices: list[dict[int, Choice]] = []
        for step in steps:
            known = tuner.known_tile(step)
            tiles = step.tiles if known is None else [known]
            self._choices.append({tile: step.with_tile(tile, memory.mover()) for tile in tiles})
        self.scratch_bytes = max((each.scratch_bytes for step in self._choices for each in step.values()), default=0)
        # Known once all the steps have run. A shape that never comes again is not worth a graph.
        self._duration_ns: int | None = None
        # By the address of the scratch memory, which moves with the arena, so that few launches need an update.
        self._idle_replays: dict[int, tuple[Graphs, _Flags]] = {}

    def launch(self, addresses: Array, scratch: int, context: RunContext, timed: bool) -> Outcome:
        addresses[SCRATCH] = scratch
        if timed or self._duration_ns is None:
            flags = _Flags(self._memory.pinned, self._faults)
            with self._memory.lanes.borrow() as lane:
                return self._launch_singly(addresses, flags, lane, context, timed)
        graphs, flags = self._replay_for(addresses, self._duration_ns)
        failure = None
        with self._memory.lanes.borrow() as lane:
            for piece in range(len(graphs)):
                if failure or not _may_go_on(context):
                    break
                graphs.replay(piece, lane.stream)
                self._driver.finish(lane.stream)
                failure = flags.take_failure()
        if len(self._idle_replays) < _MAX_IDLE_REPLAYS:
            self._idle_replays[scratch] = graphs, flags
        return Outcome(failure=failure) if failure else _DONE

    def _replay_for(self, addresses: Array, duration_ns: int) -> tuple[Graphs, _Flags]:
        """Graphs that are this run's alone, with its addresses."""
        nearest = self._idle_replays.pop(int(addresses[SCRATCH]), None)
        try:
            graphs, flags = nearest or self._idle_replays.popitem()[1]
        except KeyError:
            flags = _Flags(self._memory.pinned, self._faults)
            addresses[FLAGS] = flags.address
            works = [work for choices in self._choices for choice in choices.values() for work in choice.works]
            length = ceil_div(len(works), max(ceil_div(duration_ns, _PIECE_NS), 1))
            return Graphs(self._driver, works, addresses, max(length, 1)), flags
        addresses[FLAGS] = flags.address
        graphs.bind(addresses)
        return graphs, flags

    def _launch_singly(self, addresses: Array, flags: _Flags, lane: Lane, context: RunContext, timed: bool) -> Outcome:
        addresses[FLAGS] = flags.address
        times, duration_ns, done, failure = list[int](), 0, 0, None
        while done < len(self._steps) and not failure and _may_go_on(context):
            if len(choices := self._choices[done]) > 1:
                tile = self._tuner.best_tile(self._steps[done], choices, addresses, lane)
                self._choices[done] = {tile: choices[tile]}
            chosen = itertools.takewhile(lambda each: len(each) == 1, self._choices[done : done + _PIECE_STEPS])
            piece = [choice for each in chosen for choice in each.values()]
            marks = self._launch_piece(piece, addresses, lane, timed)
            # The time between two pieces counts for the step that follows it.
            times += marks[1:] if times else marks
            duration_ns, done, failure = duration_ns + marks[-1] - marks[0], done + len(piece), flags.take_failure()
        if done == len(self._steps) and self._duration_ns is None:
            self._duration_ns = duration_ns
        return Outcome(times if timed else (), failure)

    def _launch_piece(self, piece: list[Choice], addresses: Array, lane: Lane, timed: bool) -> list[int]:
        """The host's time before the first step and after the last, or if `timed` after each, by the card's clock."""
        driver, groups = self._driver, [choice.works for choice in piece]
        packed = Packed([work for works in groups for work in works], addresses)
        counts = [*map(len, groups)] if timed else [len(packed.launches)]
        launches, (first, *others) = iter(packed.launches), lane.events(len(counts) + 1)
        before = time.monotonic_ns()
        driver.record(first, lane.stream)
        for count, event in zip(counts, others, strict=True):
            for launch in itertools.islice(launches, count):
                driver.launch(launch, lane.stream)
            driver.record(event, lane.stream)
        driver.finish(lane.stream)
        after = time.monotonic_ns()
        offsets = [0, *(driver.elapsed_ns(first, event) for event in others)]
        start = max(after - offsets[-1], before)
        return [min(start + offset, after) for offset in offsets]


def _may_go_on(context: RunContext) -> bool:
    if context.pause_flag.value:
        context.give_way()
    return not context.cancel_flag.value
