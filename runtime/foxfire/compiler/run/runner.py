"""Runs a lowered graph as a list of tasks over numbered slots. The interpreter's graphs have only emulated nodes."""

from __future__ import annotations

import functools
import itertools
import time
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Protocol

from foxfire.compiler.ir.buffers import Buffer
from foxfire.compiler.ir.steps import Emulation, Item, LoweredGraph, Reading, buffers_of, needed_items
from foxfire.compiler.run.resources import Resources
from foxfire.compiler.run.state import NumberedReading, Picker, RunState, Sizes, picker
from foxfire.compiler.run.stretch import Stretch
from foxfire.context import RunContext
from foxfire.dtypes import Value
from foxfire.forking import importing
from foxfire.tracing import TraceLevel
from foxfire.values import HOST_MEMORY, read_only

if TYPE_CHECKING:
    import onnx_ir as ir

    from foxfire.graph.outline import Outline

_CACHED_SCHEDULES = 16


class _Task(Protocol):
    """It `reads` and `writes` these slots."""

    reads: list[int]
    writes: list[int]

    def run(self, state: RunState) -> None: ...


def _numbered(readings: Iterable[Reading], resources: Resources | None) -> list[NumberedReading]:
    return [(resources.number_of(symbol), slot, axis) for symbol, slot, axis in readings] if resources else []


class _EmulatedNode:
    def __init__(self, item: Emulation, function: Outline, resources: Resources | None) -> None:
        with importing():
            from foxfire.compiler.run.nodes import NodeCall

        self.reads, self.writes, self._readings = item.reads, item.writes, _numbered(item.readings, resources)
        self._name, self._span_args = item.label.name, item.label.span_args()
        download = resources.machine.download if resources and resources.machine.memory is not HOST_MEMORY else None
        bodies = {graph: Program(body, function, resources).run for graph, body in item.bodies.items()}
        self._call = NodeCall(item.node, function, bodies, download)
        self._read = picker(self.reads)
        self._can_overlap = not self._call.is_opaque  # A user's operator keeps its slot, and may lend it.
        del item.node, item.bodies  # They hold the graph, and so the unpacked weights.

    def run(self, state: RunState) -> None:
        context, trace, slots = state.context, state.trace, state.slots
        context.can_overlap = self._can_overlap
        context.between_steps()
        start_ns = time.monotonic_ns() if trace else 0
        try:
            values, plain = self._read(slots), self._call.plain
            results = plain(*values) if plain else self._call(values, context, state.sizes)
        finally:
            if trace:
                trace.add(self._name, TraceLevel.OPERATOR, start_ns, time.monotonic_ns(), self._span_args)
        for index, slot in enumerate(self.writes):
            state.put(slot, results[index])
        context.claim_memory(state.held)
        if self._readings:
            state.read_sizes(self._readings)


class _LateConstant:
    """Reads a constant when its first reader is next, so that it is dropped after its last."""

    def __init__(self, slot: int, tensor: ir.TensorProtocol) -> None:
        self.reads: list[int] = []
        self.writes, self._tensor = [slot], tensor

    def run(self, state: RunState) -> None:
        state.put(self.writes[0], read_only(self._tensor.numpy()))


class _Schedules:
    """Makes the tasks for a choice of outputs, leaving out what none of them reads."""

    def __init__(
        self,
        lowered: LoweredGraph,
        function: Outline,
        resources: Resources | None,
        late: Mapping[int, ir.TensorProtocol],
    ) -> None:
        self._items, self._producers, self._outputs = lowered.items, lowered.producers, lowered.outputs
        self._resources, self._late = resources, late
        self._emulated = {
            item: _EmulatedNode(item, function, resources) for item in self._items if isinstance(item, Emulation)
        }

    def schedule(self, outputs: tuple[int, ...]) -> tuple[list[tuple[_Task, tuple[int, ...]]], Picker]:
        """The tasks in order, each with the slots that can be dropped after it, and what picks the outputs."""
        wanted = [self._outputs[index] for index in outputs]
        live = {slot for slot, _ in wanted}
        tasks = self._tasks(needed_items(self._items, self._producers, wanted))
        if self._late:
            tasks = self._with_late_constants(tasks, live)
        made = {slot for task in tasks for slot in task.writes}
        schedule: list[tuple[_Task, tuple[int, ...]]] = []
        for task in reversed(tasks):
            dying = {slot for slot in (*task.reads, *task.writes) if slot in made and slot not in live}
            schedule.append((task, tuple(dying) if schedule else ()))  # After the last, everything goes.
            live.update(task.reads)
        return schedule[::-1], picker([slot for slot, _ in wanted])

    def _tasks(self, items: list[Item]) -> list[_Task]:
        """Each emulated node is a task, and so is each stretch of the other items between them."""
        groups = [list(group) for _, group in itertools.groupby(items, lambda item: item in self._emulated)]
        last_users = {buffer: index for index, group in enumerate(groups) for buffer in buffers_of(group)}
        earlier: set[Buffer] = set()
        tasks: list[_Task] = []
        for index, group in enumerate(groups):
            if group[0] in self._emulated:
                tasks += [self._emulated[item] for item in group if isinstance(item, Emulation)]
                continue
            assert self._resources is not None
            used = buffers_of(group)
            later = {buffer for buffer in used if last_users[buffer] > index}
            tasks.append(Stretch(group, earlier, later, self._resources, is_last=group is groups[-1]))
            earlier.update(used)
        return tasks

    def _with_late_constants(self, tasks: list[_Task], outputs: Iterable[int]) -> list[_Task]:
        unread, result = dict(self._late), list[_Task]()
        for task in tasks:
            result += [_LateConstant(slot, unread.pop(slot)) for slot in task.reads if slot in unread]
            result.append(task)
        return result + [_LateConstant(slot, unread.pop(slot)) for slot in outputs if slot in unread]


class Program:
    """Any number of threads may run it at once. It holds its constants, unless it `reads_late`, in each run."""

    def __init__(
        self, lowered: LoweredGraph, function: Outline, resources: Resources | None, *, reads_late: bool = False
    ) -> None:
        self._slots: list[Value] = [None] * lowered.slot_count
        if not reads_late:
            for slot, tensor in lowered.constants.items():
                self._slots[slot] = read_only(tensor.numpy())
        self._readings = _numbered(lowered.readings, resources)
        self._all = tuple(range(len(lowered.outputs)))
        schedules = _Schedules(lowered, function, resources, lowered.constants if reads_late else {})
        self._schedule = functools.lru_cache(_CACHED_SCHEDULES)(schedules.schedule)
        self._schedule(self._all)

    def run(
        self, values: Sequence[Any], context: RunContext, sizes: Sizes, outputs: tuple[int, ...] | None = None
    ) -> list[Any]:
        """Compute the outputs at these positions, or else all, from the graph's inputs and then its captures."""
        tasks, pick_outputs = self._schedule(self._all if outputs is None else outputs)
        slots = self._slots.copy()
        slots[: len(values)] = values
        state = RunState(context, slots, sizes)
        state.read_sizes(self._readings)
        for task, dying in tasks:
            task.run(state)
            for slot in dying:
                state.drop(slot)
        return [*pick_outputs(slots)]
