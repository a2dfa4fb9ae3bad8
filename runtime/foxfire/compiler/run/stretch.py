"""Native steps that are launched together, with no Python between them."""

import functools
import itertools
import time
from collections.abc import Container

import numpy as np

from foxfire.compiler.ir.buffers import Buffer, Constant, Derived, Imported
from foxfire.compiler.ir.steps import Check, Export, Item, Label, Step, buffers_of
from foxfire.compiler.run.arena import share_places
from foxfire.compiler.run.interrupts import Interruptible
from foxfire.compiler.run.machine import Block, Failure, Outcome, UnplannedError
from foxfire.compiler.run.planner import Planner
from foxfire.compiler.run.resources import Resources
from foxfire.compiler.run.state import RunState
from foxfire.dtypes import Array
from foxfire.errors import FoxfireError, Status
from foxfire.limits import LIMITS
from foxfire.tracing import Trace, TraceLevel
from foxfire.values import DeviceTensor

_NOTHING_LAUNCHED = Outcome()
_TENSORS = (np.ndarray, DeviceTensor)


class _Binding:
    """A plan, with the shapes and sizes of what lies outside its arena.

    `spare_addresses` are those of earlier launches, each with the address of the arena that they were made for.
    """

    def __init__(
        self,
        planner: Planner,
        imports: list[Imported],
        allocated: list[Buffer],
        exports: list[Export],
        *symbols: int,
    ) -> None:
        start_ns = time.monotonic_ns()
        self.symbols, self.plan = symbols, planner.plan(symbols)
        # When it was planned, until the run that needed it has taken note.
        self.planning: tuple[int, int] | None = start_ns, time.monotonic_ns()
        sizes, *shapes = self.plan.shapes
        imported = zip(imports, shapes[: len(imports)], strict=True)
        exported = zip(exports, shapes[len(imports) :], strict=True)
        self.imports = [(each, np.dtype(each.dtype), shape) for each, shape in imported]
        self.allocations, self.allocated_bytes = list(zip(allocated, sizes, strict=True)), sum(sizes)
        self.exports = [(each, np.dtype(each.dtype), shape) for each, shape in exported]
        self.spare_addresses: list[tuple[int, Array]] = []


class Stretch:
    """`earlier` has the buffers that earlier stretches used, and `later` those that later ones will."""

    def __init__(
        self,
        items: list[Item],
        earlier: Container[Buffer],
        later: Container[Buffer],
        resources: Resources,
        *,
        is_last: bool,
    ) -> None:
        self._machine, self._arenas = resources.machine, resources.arenas
        self._steps = [item for item in items if isinstance(item, Step)]
        self._spans = [(step.label.name, step.label.span_args()) for step in self._steps]
        self._interruptible = Interruptible()
        exports = [item for item in items if isinstance(item, Export)]
        exported = {export.buffer for export in exports}

        # A buffer has a block of its own, outside the arena, if it comes from a slot or outlives the stretch.
        variable = [each for each in buffers_of(items) if not isinstance(each, Constant | Derived)]
        lasting = {each for each in variable if each in exported or each in earlier or each in later}
        places = share_places(self._steps, {b for b in variable if b not in lasting and not isinstance(b, Imported)})
        placed = {buffer for place in places for buffer in place}
        outside = [each for each in variable if each not in placed]
        imports = [each for each in outside if each not in earlier and isinstance(each, Imported)]
        allocated = [each for each in outside if each not in earlier and not isinstance(each, Imported)]
        self._dying = [(each, not isinstance(each, Imported)) for each in outside if each not in later and not is_last]
        self.reads = [each.slot for each in imports]
        self.writes = [export.slot for export in exports]

        checks = [item for item in items if isinstance(item, Check)]
        shapes = [[each.size for each in allocated], *(each.shape for each in imports), *(e.shape for e in exports)]
        self._planner = Planner(self._steps, checks, places, shapes, resources)
        self._symbols = [resources.number_of(symbol) for symbol in self._planner.symbols]
        bind = functools.partial(_Binding, self._planner, imports, allocated, exports)
        self._binding = functools.lru_cache(LIMITS.max_cached_plans)(bind)

    def run(self, state: RunState) -> None:
        machine, blocks, context = self._machine, state.blocks, state.context
        context.can_overlap = True
        if context.pause_flag.value:
            context.between_steps()
        binding = self._binding(*map(state.sizes.__getitem__, self._symbols))
        if planning := binding.planning:
            binding.planning = None
            if context.trace is not None:
                context.trace.add("plan", TraceLevel.RUNTIME, *planning, {"steps": str(len(self._steps))})
        state.held += binding.allocated_bytes
        arena = self._arenas.borrow(binding.plan.arena_bytes, context, state.held)
        for imported, dtype, shape in binding.imports:
            # Steps trust the shape analysis with memory, so whatever reaches them is held to that.
            value = state.slots[imported.slot]
            if not isinstance(value, _TENSORS) or value.shape != shape or value.dtype != dtype:
                raise UnplannedError(f"a value is not the {dtype}{list(shape)} that the model implies")
            blocks[imported] = machine.as_block(value)
        for buffer, size in binding.allocations:
            blocks[buffer] = machine.allocate(size)
        outcome = self._launch(binding, state, arena) if self._steps else _NOTHING_LAUNCHED
        self._arenas.give_back(arena)
        if state.trace is not None:
            self._add_spans(outcome, state.trace)
        context.raise_if_cancelled()
        if outcome.failure is not None:
            raise _error(self._steps[outcome.failure.step].label, outcome.failure)
        for export, dtype, shape in binding.exports:
            state.put(export.slot, machine.as_tensor(blocks[export.buffer], dtype, shape))
        for buffer, is_counted in self._dying:
            size = blocks.pop(buffer).size
            if is_counted:
                state.held -= size

    def _launch(self, binding: _Binding, state: RunState, arena: Block) -> Outcome:
        plan, blocks, context = binding.plan, state.blocks, state.context
        try:
            made_for, addresses = binding.spare_addresses.pop()
        except IndexError:
            made_for, addresses = 0, plan.addresses.copy()
        if made_for != arena.address:
            addresses[self._planner.places] += arena.address - made_for
        for buffer, number in self._planner.left_out:
            addresses[number] = blocks[buffer].address
        arguments = addresses, arena.address + plan.scratch_offset, context, state.trace is not None
        outcome = self._interruptible.call(
            plan.prepared.launch, arguments, binding.symbols, context, (plan, arena, blocks)
        )
        binding.spare_addresses.append((arena.address, addresses))
        return outcome

    def _add_spans(self, outcome: Outcome, trace: Trace) -> None:
        for (name, args), (start, end) in zip(self._spans, itertools.pairwise(outcome.times), strict=False):
            if 0 < start <= end:  # Steps in a loop show their last iteration, and those that were skipped nothing.
                trace.add(name, TraceLevel.OPERATOR, start, end, args)


def _error(label: Label, failure: Failure) -> FoxfireError:
    """Names those of the step's nodes that can cause the fault."""
    fault = failure.fault
    suspects = [(name, op_type) for name, op_type in label.nodes if any(part in op_type for part in fault.operators)]
    place = " or ".join(f"node {name!r} ({op_type})" for name, op_type in suspects or label.nodes[:1])
    return FoxfireError(Status.INVALID_VALUE, f"{place}: {fault.message.format(*failure.details)}")
