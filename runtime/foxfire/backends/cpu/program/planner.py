"""Turns a stretch's symbolic sizes into the numbers for one input shape. No LLVM, and little Python."""

import itertools
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from foxfire.backends.cpu.machine import memory, scheduler
from foxfire.backends.cpu.machine.calls import Address, Routine
from foxfire.backends.cpu.machine.faults import RESERVED_WORDS
from foxfire.backends.cpu.program import arena
from foxfire.backends.cpu.program.items import Buffer, Check, Constant, Derived, Imported, Step
from foxfire.backends.cpu.program.resources import Resources
from foxfire.dtypes import Array
from foxfire.errors import FoxfireError
from foxfire.graph.shapes import Guard
from foxfire.graph.symbolic import Dim, compile_dims, symbols_of
from foxfire.limits import LIMITS, check_tensor_size


class UnplannedError(Exception):
    """The steps were not made for inputs of this shape, though the model may have an answer for them."""


class Plan(NamedTuple):
    """`addresses` has a word for each buffer; those of the arena's places count from its start."""

    table: Array
    table_address: int
    addresses: Array
    derived: list[Array]
    scratch_offset: int
    scratch_stride: int
    arena_bytes: int
    sizes: tuple[int, ...]


def _aligned(size: Array) -> Array:
    return size + -size % memory.ALIGNMENT


class Planner:
    """`outside` buffers are not in the arena. `wanted` are further dims for the caller, read with `value`."""

    def __init__(
        self, steps: list[Step], checks: list[Check], outside: list[Buffer], wanted: Iterable[Dim], resources: Resources
    ) -> None:
        self._threads, self._steps = resources.pool.threads, len(steps)
        self._positions: dict[Dim, int] = {}
        used = dict.fromkeys(buffer for step in steps for buffer in step.buffers)
        places = arena.share_places(steps, {each for each in used if type(each) is Buffer} - set(outside))
        self.places = slice(RESERVED_WORDS, RESERVED_WORDS + len(places))
        self.numbers = {buffer: number for number, place in enumerate(places, RESERVED_WORDS) for buffer in place}
        others = [each for each in used if each not in self.numbers]
        self.numbers |= {buffer: number for number, buffer in enumerate(others, self.places.stop)}
        self._addresses = np.zeros(self.places.stop + len(others), np.int64)
        for constant in (each for each in others if isinstance(each, Constant)):
            self._addresses[self.numbers[constant]] = resources.weights[constant].ctypes.data
        self._derived = [each for each in others if isinstance(each, Derived)]
        self.unplaced = [each for each in others if type(each) in (Buffer, Imported)]

        self._table = self._gather(self._words(steps, resources))
        self._place_sizes = self._gather(buffer.size for place in places for buffer in place)
        self._place_starts = np.array([0, *itertools.accumulate(map(len, places))][:-1], np.intp)
        self._scratch = self._gather([0, *(step.scratch for step in steps)])
        # Only these must fit in a word. A guard against overflow compares with larger numbers.
        self._word_count = len(self._positions)

        self._guards: dict[tuple[int, str], tuple[str, Guard]] = {}
        self._results: dict[tuple[tuple[int, ...], int], str] = {}
        for check in checks:
            for guard in check.guards:
                self._guards.setdefault((self._position(guard.dim), guard.kind), (check.place, guard))
            for shape, itemsize in check.results:
                self._results.setdefault((tuple(map(self._position, shape)), itemsize), check.place)
        self._gather(itertools.chain(wanted, (each.size for each in others), *(each.dims for each in self._derived)))
        self._gather(dim for _, guard in self._guards.values() for dim in guard.dims)
        self.symbols = list(symbols_of(*self._positions))
        self._evaluate = compile_dims(self._positions, self.symbols)

    def _position(self, dim: Dim) -> int:
        return self._positions.setdefault(dim, len(self._positions))

    def _gather(self, dims: Iterable[Dim]) -> Array:
        return np.array([self._position(dim) for dim in dims], np.intp)

    def _words(self, steps: list[Step], resources: Resources) -> list[Dim]:
        rows: list[Dim] = []
        arguments: list[Dim] = []
        for step in steps:
            rows += [
                resources.code.addresses[step.kernel],
                step.chunks,
                len(steps) * scheduler.STEP_WORDS + len(arguments),
            ]
            for each in step.kernel.arguments:
                if isinstance(each, Address):
                    arguments += [self.numbers[each.buffer], each.offset]
                else:
                    arguments.append(resources.code.addresses[each] if isinstance(each, Routine) else each)
        return rows + arguments

    def values(self, sizes: Sequence[int], dims: Iterable[Dim]) -> tuple[int, ...]:
        return tuple([sizes[self._positions[dim]] for dim in dims])

    def plan(self, symbol_values: Sequence[int]) -> Plan:
        sizes = self._evaluate(symbol_values)
        self._check(sizes, is_empty=0 in symbol_values)
        try:
            numbers = np.array(sizes[: self._word_count], np.int64)
        except OverflowError:
            raise UnplannedError("a size or stride does not fit in 64 bits") from None
        table, addresses = numbers[self._table], self._addresses.copy()
        if table[1 : self._steps * scheduler.STEP_WORDS : scheduler.STEP_WORDS].max(initial=0) > scheduler.MAX_CHUNKS:
            raise UnplannedError("an operator has too much work for one step")
        places = _aligned(np.maximum.reduceat(numbers[self._place_sizes], self._place_starts))
        addresses[self.places] = places.cumsum() - places
        derived = []
        for each in self._derived:
            try:
                check_tensor_size(self.values(sizes, [each.size]), 1)
                derived.append(np.ascontiguousarray(each.make(*self.values(sizes, each.dims))))
            except FoxfireError as error:  # A table can be larger than any tensor of the model.
                raise UnplannedError(error.message) from None
            addresses[self.numbers[each]] = derived[-1].ctypes.data
        offset, stride = sum(places.tolist()), int(_aligned(numbers[self._scratch].max()))
        return Plan(
            table, table.ctypes.data, addresses, derived, offset, stride, offset + stride * self._threads, sizes
        )

    def _check(self, sizes: Sequence[int], is_empty: bool) -> None:
        for (position, kind), (place, guard) in self._guards.items():
            if sizes[position] < 0 or (kind == "zero" and sizes[position]):
                message = f"{place}: {guard.message.format(*self.values(sizes, guard.dims))}"
                # With nothing to compute, a NumPy kernel may accept shapes that disagree.
                raise UnplannedError(message) if guard.assumed or is_empty else FoxfireError(guard.status, message)
        for (positions, itemsize), place in self._results.items():
            size = itemsize
            for position in positions:
                size *= sizes[position]
            if size > LIMITS.max_tensor_bytes or size <= 0:
                try:
                    check_tensor_size([sizes[position] for position in positions], itemsize)
                except FoxfireError as error:
                    raise error.within(place) from None
