"""Native steps that run in one call, with the GIL released."""

import ctypes
import functools
from collections.abc import Collection
from dataclasses import dataclass, field

import numpy as np

from foxfire.backends.cpu.machine import memory, scheduler
from foxfire.backends.cpu.machine.faults import DETAIL_WORDS, Fault
from foxfire.backends.cpu.machine.interrupts import Interruptible
from foxfire.backends.cpu.program.arena import Arena
from foxfire.backends.cpu.program.items import Buffer, Check, Export, Imported, Item, Step
from foxfire.backends.cpu.program.planner import Plan, Planner, UnplannedError
from foxfire.backends.cpu.program.resources import Resources
from foxfire.context import RunContext
from foxfire.dtypes import Array, Value, describe
from foxfire.errors import FoxfireError, Status
from foxfire.graph.symbolic import Expr
from foxfire.limits import LIMITS
from foxfire.tracing import Trace, TraceLevel

_Record = ctypes.c_int64 * scheduler.RUN_WORDS
_FAULTS = {fault.code: fault for fault in Fault}


@dataclass
class RunState:
    """`buffers` are those that outlive a stretch, and `held` counts the bytes of these and of emulated results."""

    context: RunContext
    slots: list[Value]
    sizes: dict[Expr, int]
    buffers: dict[Buffer, Array] = field(default_factory=dict)
    held: int = 0

    @property
    def trace(self) -> Trace | None:
        trace = self.context.trace
        return trace if trace is not None and TraceLevel.OPERATOR in trace.level else None


class Stretch:
    """`later` are the buffers that later stretches use, and `earlier` those that earlier ones did."""

    def __init__(
        self, items: list[Item], earlier: Collection[Buffer], later: Collection[Buffer], resources: Resources
    ) -> None:
        self._resources, self._interruptible = resources, Interruptible()
        self._steps = [item for item in items if isinstance(item, Step)]
        self._spans = [(step.label.name, step.label.span_args()) for step in self._steps]
        self._exports = [item for item in items if isinstance(item, Export)]
        exported = [export.buffer for export in self._exports]
        used = dict.fromkeys([*(buffer for step in self._steps for buffer in step.buffers), *exported])
        outside = exported + [each for each in used if each in earlier or each in later]
        imports = [each for each in used if isinstance(each, Imported)]
        shapes = [each.shape for each in imports] + [each.shape for each in self._exports]
        wanted = [dim for shape in shapes for dim in shape] + [each.size for each in exported]
        checks = [item for item in items if isinstance(item, Check)]
        self._planner = planner = Planner(self._steps, checks, outside, wanted, resources)
        self._own = list(dict.fromkeys([*planner.unplaced, *exported]))
        self._dying = [each for each in self._own if each not in later]
        self._plan = functools.lru_cache(LIMITS.max_cached_plans)(planner.plan)
        self.reads = [each.slot for each in imports]
        self.writes = [export.slot for export in self._exports]

    def run(self, state: RunState) -> None:
        planner, buffers = self._planner, state.buffers
        symbol_values = tuple([state.sizes[symbol] for symbol in planner.symbols])
        plan = self._plan(symbol_values)
        fresh = [each for each in self._own if each not in buffers]
        sizes = planner.values(plan.sizes, [each.size for each in fresh])
        state.held += sum([size for each, size in zip(fresh, sizes, strict=True) if type(each) is Buffer])
        arena = self._resources.arenas.borrow(plan.arena_bytes, state.context, state.held)
        for buffer, size in zip(fresh, sizes, strict=True):
            is_imported = isinstance(buffer, Imported)
            buffers[buffer] = self._import(buffer, state, plan) if is_imported else memory.own_bytes(size)  # type: ignore[arg-type]
        if self._steps:
            self._walk(plan, symbol_values, state, arena)
        self._resources.arenas.give_back(arena)
        for export in self._exports:
            shape = planner.values(plan.sizes, export.shape)
            state.slots[export.slot] = tensor = np.ndarray(shape, export.dtype, buffers[export.buffer])
            state.held += tensor.nbytes
        for buffer in self._dying:
            state.held -= buffers.pop(buffer).nbytes * (type(buffer) is Buffer)

    def _import(self, buffer: Imported, state: RunState, plan: Plan) -> Array:
        value, shape = state.slots[buffer.slot], self._planner.values(plan.sizes, buffer.shape)
        # Generated code trusts the shape analysis with memory, so whatever reaches it is held to that.
        if not isinstance(value, np.ndarray) or value.shape != shape or value.dtype != buffer.dtype:
            message = f"expected {buffer.dtype}{list(shape)}, got {describe(value)}"
            raise UnplannedError(f"a value differs from what the model implies: {message}")
        return value if value.flags.c_contiguous else np.ascontiguousarray(value)

    def _walk(self, plan: Plan, symbol_values: tuple[int, ...], state: RunState, arena: Arena) -> None:
        addresses, trace = plan.addresses.copy(), state.trace
        addresses[DETAIL_WORDS] = cancel_flag = ctypes.addressof(state.context.cancel_flag)
        for buffer in self._planner.unplaced:
            addresses[self._planner.numbers[buffer]] = state.buffers[buffer].ctypes.data
        times = (ctypes.c_int64 * (len(self._steps) + 1))() if trace else None
        addresses[self._planner.places] += arena.address
        record = _Record(
            plan.table_address,
            len(self._steps),
            addresses.ctypes.data,
            arena.address + plan.scratch_offset,
            plan.scratch_stride,
            cancel_flag,
            ctypes.addressof(times) if times else 0,
        )
        walk = functools.partial(self._resources.pool.walk, ctypes.addressof(record))
        self._interruptible.call(walk, symbol_values, state.context)
        if trace and times:
            stamps = list(times)
            for (name, args), start, end in zip(self._spans, stamps, stamps[1:], strict=False):
                if end:
                    trace.add(name, TraceLevel.OPERATOR, start, end, args)
        state.context.raise_if_cancelled()
        if fault := record[scheduler.FAULT]:
            raise self._error(self._steps[fault >> 8], _FAULTS[fault & 0xFF], addresses[:DETAIL_WORDS])

    @staticmethod
    def _error(step: Step, fault: Fault, details: Array) -> FoxfireError:
        suspects = [node for node in step.label.nodes if any(part in node[1] for part in fault.operators)]
        place = " or ".join(f"node {name!r} ({op_type})" for name, op_type in suspects or step.label.nodes[:1])
        return FoxfireError(Status.INVALID_VALUE, f"{place}: {fault.message.format(*details)}")
