"""Native steps that are launched together, with no Python between them."""

import functools
import itertools
from collections.abc import Container
from typing import Any, NamedTuple

import numpy as np

from foxfire.compiler.ir.buffers import Buffer, Constant, Derived, Imported
from foxfire.compiler.ir.steps import Check, Export, Item, Label, Step, buffers_of
from foxfire.compiler.run.arena import share_places
from foxfire.compiler.run.interrupts import Interruptible
from foxfire.compiler.run.machine import Block, Failure, Outcome, UnplannedError
from foxfire.compiler.run.planner import Planner, ShapePlan
from foxfire.compiler.run.resources import Resources
from foxfire.compiler.run.state import RunState
from foxfire.errors import FoxfireError, Status
from foxfire.limits import LIMITS
from foxfire.tracing import TraceLevel
from foxfire.values import DeviceTensor, Tensor

_NOTHING_LAUNCHED = Outcome()


class _Binding(NamedTuple):
    """A plan, with the shapes and sizes of what lies outside its arena."""

    plan: ShapePlan
    imports: list[tuple[Imported, tuple[int, ...]]]
    allocations: list[tuple[Buffer, int]]
    allocated_bytes: int
    exports: list[tuple[Export, tuple[int, ...]]]


def _bind(
    planner: Planner, imports: list[Imported], allocated: list[Buffer], exports: list[Export], symbols: tuple[int, ...]
) -> _Binding:
    plan = planner.plan(symbols)
    sizes, *shapes = plan.shapes
    return _Binding(
        plan,
        list(zip(imports, shapes[: len(imports)], strict=True)),
        list(zip(allocated, sizes, strict=True)),
        sum(sizes),
        list(zip(exports, shapes[len(imports) :], strict=True)),
    )


class Stretch:
    """`earlier` has the buffers that earlier stretches used, and `later` those that later ones will."""

    def __init__(
        self, items: list[Item], earlier: Container[Buffer], later: Container[Buffer], resources: Resources
    ) -> None:
        self._resources = resources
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
        self._dying = [(each, not isinstance(each, Imported)) for each in outside if each not in later]
        self.reads = [each.slot for each in imports]
        self.writes = [export.slot for export in exports]

        checks = [item for item in items if isinstance(item, Check)]
        shapes = [[each.size for each in allocated], *(each.shape for each in imports), *(e.shape for e in exports)]
        self._planner = Planner(self._steps, checks, places, shapes, resources)
        bind = functools.partial(_bind, self._planner, imports, allocated, exports)
        self._binding = functools.lru_cache(LIMITS.max_cached_plans)(bind)

    def run(self, state: RunState) -> None:
        machine, arenas, blocks = self._resources.machine, self._resources.arenas, state.blocks
        symbols = tuple([state.sizes[symbol] for symbol in self._planner.symbols])
        plan, imports, allocations, allocated_bytes, exports = self._binding(symbols)
        state.held += allocated_bytes
        arena = arenas.borrow(plan.arena_bytes, state.context, state.held)
        for imported, shape in imports:
            blocks[imported] = machine.as_block(_as_expected(state.slots[imported.slot], imported.dtype, shape))
        for buffer, size in allocations:
            blocks[buffer] = machine.allocate(size)
        outcome = _NOTHING_LAUNCHED
        if self._steps:
            # The call refers to all the memory that it uses, in case this thread is interrupted and does not wait.
            launch = functools.partial(self._launch, plan, state, arena)
            outcome = self._interruptible.call(launch, symbols, state.context)
        arenas.give_back(arena)
        self._conclude(outcome, state)
        for export, shape in exports:
            state.put(export.slot, machine.as_tensor(blocks[export.buffer], export.dtype, shape))
        for buffer, is_counted in self._dying:
            size = blocks.pop(buffer).size
            if is_counted:
                state.held -= size

    def _launch(self, plan: ShapePlan, state: RunState, arena: Block) -> Outcome:
        addresses = plan.addresses.copy()
        addresses[self._planner.places] += arena.address
        for buffer, number in self._planner.left_out:
            addresses[number] = state.blocks[buffer].address
        scratch = arena.address + plan.scratch_offset
        return plan.prepared.launch(addresses, scratch, state.context, state.trace is not None)

    def _conclude(self, outcome: Outcome, state: RunState) -> None:
        if state.trace is not None:
            for (name, args), (start, end) in zip(self._spans, itertools.pairwise(outcome.times), strict=False):
                if end:
                    state.trace.add(name, TraceLevel.OPERATOR, start, end, args)
        state.context.raise_if_cancelled()
        if outcome.failure is not None:
            raise _error(self._steps[outcome.failure.step].label, outcome.failure)


def _as_expected(value: Any, dtype: str, shape: tuple[int, ...]) -> Tensor:
    """Steps trust the shape analysis with memory, so whatever reaches them is held to that."""
    if not isinstance(value, (np.ndarray, DeviceTensor)) or value.shape != shape or value.dtype != dtype:
        raise UnplannedError(f"a value is not the {dtype}{list(shape)} that the model implies")
    return value


def _error(label: Label, failure: Failure) -> FoxfireError:
    """Names those of the step's nodes that can cause the fault."""
    fault = failure.fault
    suspects = [(name, op_type) for name, op_type in label.nodes if any(part in op_type for part in fault.operators)]
    place = " or ".join(f"node {name!r} ({op_type})" for name, op_type in suspects or label.nodes[:1])
    return FoxfireError(Status.INVALID_VALUE, f"{place}: {fault.message.format(*failure.details)}")
