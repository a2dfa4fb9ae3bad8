"""Runs a lowered graph: stretches of native steps, and the emulated nodes between them."""

import contextlib
import functools
import itertools
import time
from collections.abc import Mapping, Sequence
from contextvars import ContextVar
from typing import NamedTuple

import numpy as np

from foxfire.backends.cpu.program.items import (
    Buffer,
    Emulation,
    Export,
    Item,
    LoweredGraph,
    Reading,
    Step,
    needed_items,
)
from foxfire.backends.cpu.program.planner import UnplannedError
from foxfire.backends.cpu.program.resources import Resources
from foxfire.backends.cpu.program.stretch import RunState, Stretch
from foxfire.backends.interpreter import BoundNode
from foxfire.backends.interpreter.blas import blas_threads
from foxfire.backends.interpreter.executable import InterpretedFunction, owned, read_only
from foxfire.backends.interpreter.program import value_bytes
from foxfire.context import RunContext
from foxfire.dtypes import Value, describe
from foxfire.errors import FoxfireError, Status
from foxfire.graph.function import Function
from foxfire.graph.symbolic import Expr
from foxfire.tracing import TraceLevel

_CACHED_SCHEDULES = 16
# The symbols' values in this thread's run. A subgraph's sizes may be in the symbols of the graphs around it.
_SIZES: ContextVar[dict[Expr, int]] = ContextVar("sizes")


def _read_sizes(readings: list[Reading], state: RunState) -> None:
    for symbol, slot, axis in readings:
        value = state.slots[slot]
        if not isinstance(value, np.ndarray) or axis >= value.ndim:
            raise UnplannedError(f"a value differs from what the model implies: {describe(value)} has no axis {axis}")
        state.sizes[symbol] = value.shape[axis]


class _EmulatedNode:
    def __init__(self, item: Emulation, function: Function, resources: Resources) -> None:
        self._node = BoundNode(item.node, function, lambda graph: Program(item.bodies[graph], function, resources).run)
        self.reads, self.writes, self._readings = item.reads, item.writes, item.readings
        self._name, self._span_args = item.label.name, item.label.span_args()
        del item.node, item.bodies  # They hold the graph, and so the unpacked weights.

    def run(self, state: RunState) -> None:
        state.context.raise_if_cancelled()
        start_ns = time.monotonic_ns()
        try:
            results = self._node([state.slots[slot] for slot in self.reads], state.context)
        finally:
            if trace := state.trace:
                trace.add(self._name, TraceLevel.OPERATOR, start_ns, time.monotonic_ns(), self._span_args)
        for slot, result in zip(self.writes, results, strict=True):
            state.slots[slot] = result
            state.held += value_bytes(result)
        state.context.claim_memory(state.held)
        _read_sizes(self._readings, state)


class _Stage(NamedTuple):
    work: Stretch | _EmulatedNode
    dying: set[int]


def _buffers(items: list[Item]) -> list[Buffer]:
    exported = [item.buffer for item in items if isinstance(item, Export)]
    return exported + [buffer for item in items if isinstance(item, Step) for buffer in item.buffers]


class _Scheduler:
    """Builds the stages for a choice of outputs, leaving out what none of them reads."""

    def __init__(self, lowered: LoweredGraph, function: Function, resources: Resources) -> None:
        self._items, self._producers, self._outputs = lowered.items, lowered.producers, lowered.outputs
        self._resources = resources
        self._emulated = {
            item: _EmulatedNode(item, function, resources) for item in self._items if isinstance(item, Emulation)
        }

    def stages(self, outputs: tuple[int, ...]) -> list[_Stage]:
        wanted = [self._outputs[index] for index in outputs]
        items = needed_items(self._items, self._producers, wanted)
        runs = [list(run) for _, run in itertools.groupby(items, lambda item: isinstance(item, Emulation) and item)]
        first_use = {buffer: index for index, run in reversed(list(enumerate(runs))) for buffer in _buffers(run)}
        last_use = {buffer: index for index, run in enumerate(runs) for buffer in _buffers(run)}
        works: list[Stretch | _EmulatedNode] = []
        for index, run in enumerate(runs):
            earlier = {buffer for buffer in _buffers(run) if first_use[buffer] < index}
            later = {buffer for buffer in _buffers(run) if last_use[buffer] > index}
            is_emulated = isinstance(run[0], Emulation)
            works.append(self._emulated[run[0]] if is_emulated else Stretch(run, earlier, later, self._resources))  # type: ignore[index]
        made = {slot for work in works for slot in work.writes}
        live, stages = {slot for slot, _ in wanted}, []
        for work in reversed(works):
            stages.append(
                _Stage(work, {slot for slot in (*work.reads, *work.writes) if slot in made and slot not in live})
            )
            live.update(work.reads)
        return stages[::-1]


class Program:
    def __init__(self, lowered: LoweredGraph, function: Function, resources: Resources) -> None:
        self._slots: list[Value] = [None] * lowered.slot_count
        for slot, tensor in lowered.constants.items():
            self._slots[slot] = read_only(tensor.numpy())
        self._readings = lowered.readings
        self._output_slots = [slot for slot, _ in lowered.outputs]
        self._all = tuple(range(len(lowered.outputs)))
        self._stages = functools.lru_cache(_CACHED_SCHEDULES)(_Scheduler(lowered, function, resources).stages)
        self._stages(self._all)

    def run(self, values: Sequence[Value], context: RunContext, outputs: tuple[int, ...] | None = None) -> list[Value]:
        """Compute the outputs at these positions, or else all, from the graph's inputs and then its captures."""
        outputs = self._all if outputs is None else outputs
        state = RunState(context, [*values, *self._slots[len(values) :]], _SIZES.get())
        _read_sizes(self._readings, state)
        for work, dying in self._stages(outputs):
            work.run(state)
            for slot in dying:
                state.held -= value_bytes(state.slots[slot])
                state.slots[slot] = None
        return [state.slots[self._output_slots[index]] for index in outputs]


class CompiledFunction:
    """`lowered` is of `function`, a rewrite of `given`, which is interpreted for inputs that have no plan."""

    def __init__(self, lowered: LoweredGraph, function: Function, given: Function, resources: Resources) -> None:
        is_fixed = not lowered.readings and not any(isinstance(item, Emulation) for item in lowered.items)
        self._given, self._threads = None if is_fixed else given, resources.pool.threads
        self._blas_threads = resources.pool.threads if any(isinstance(item, Emulation) for item in lowered.items) else 0
        self._program = Program(lowered, function, resources)
        self._inputs = [spec.name for spec in function.inputs]
        self._outputs = {spec.name: index for index, spec in enumerate(function.outputs)}

    def run(self, inputs: Mapping[str, Value], outputs: Sequence[str], context: RunContext) -> dict[str, Value]:
        try:
            return self._run_as_planned(inputs, outputs, context)
        except UnplannedError as unplanned:
            if self._given is None:
                raise FoxfireError(Status.UNSUPPORTED_SHAPE, str(unplanned)) from None
        return InterpretedFunction(self._given, self._threads).run(inputs, outputs, context)

    def _run_as_planned(
        self, inputs: Mapping[str, Value], outputs: Sequence[str], context: RunContext
    ) -> dict[str, Value]:
        values = [read_only(inputs[name]) for name in self._inputs]
        wanted = tuple([self._outputs[name] for name in outputs])
        token = _SIZES.set({})
        try:
            with blas_threads(self._blas_threads) if self._blas_threads else contextlib.nullcontext():
                results = self._program.run(values, context, wanted)
        finally:
            _SIZES.reset(token)
        handed_out: set[int] = set()
        return {name: owned(result, handed_out) for name, result in zip(outputs, results, strict=True)}
