"""Turns the symbolic sizes of some steps into the numbers for one input shape. It compiles nothing.

A launch finds each buffer by its number, in an array of addresses. Once, the planner numbers the buffers and lists
every size that a plan needs. For each new shape it then evaluates them in one call, and picks them apart with NumPy.
"""

import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import numpy as np

from foxfire.compiler.ir.buffers import Buffer, Constant, Derived
from foxfire.compiler.ir.steps import Check, Step
from foxfire.compiler.run.checks import Conditions, DimList, pick
from foxfire.compiler.run.machine import Block, Prepared, UnplannedError
from foxfire.compiler.run.resources import Resources
from foxfire.dtypes import Array
from foxfire.errors import FoxfireError
from foxfire.graph.symbolic import Dim
from foxfire.limits import check_tensor_size


class ShapePlan(NamedTuple):
    """`addresses` are by number. Those of the arena's places count from its start, and outside buffers have none yet.

    `tables` keep the Derived buffers alive, and `shapes` are the values of those that the planner was asked for.
    """

    prepared: Prepared
    addresses: Array
    tables: list[Block]
    scratch_offset: int
    arena_bytes: int
    shapes: list[tuple[int, ...]]


class _Table(NamedTuple):
    """A Derived buffer, with the positions of its size and of its arguments."""

    number: int
    make: Callable[..., Array]
    size: int
    arguments: tuple[int, ...]


class Planner:
    """`places` share the arena. Other buffers that vary are left to the caller, with their numbers, in `left_out`."""

    def __init__(
        self,
        steps: list[Step],
        checks: list[Check],
        places: list[list[Buffer]],
        shapes: Iterable[Sequence[Dim]],
        resources: Resources,
    ) -> None:
        self._steps, self._code, self._machine = steps, resources.code, resources.machine
        used = list(dict.fromkeys(buffer for step in steps for buffer in step.buffers))

        # The buffers of one place share a number. The places come first, so that one slice has them all.
        first = self._machine.reserved_addresses
        self.places = slice(first, first + len(places))
        numbers = {buffer: number for number, place in enumerate(places, first) for buffer in place}
        others = {
            buffer: number for number, buffer in enumerate((b for b in used if b not in numbers), self.places.stop)
        }
        self.left_out = [(each, number) for each, number in others.items() if not isinstance(each, Constant | Derived)]
        self._addresses = np.zeros(self.places.stop + len(others), np.int64)
        for buffer, number in others.items():
            if isinstance(buffer, Constant):
                self._addresses[number] = resources.address(buffer)

        dims = DimList()
        self._step_sizes = np.array(dims.add(self._code.sizes(steps, numbers | others)), np.intp)
        self._buffer_sizes = np.array(dims.add(buffer.size for place in places for buffer in place), np.intp)
        self._place_starts = np.array([0, *itertools.accumulate(map(len, places))][:-1], np.intp)
        # Only the sizes so far must fit in 64 bits. A guard against overflow compares with larger numbers.
        self._word_count = len(dims)
        self._conditions = Conditions(checks, dims)
        self._tables = [
            _Table(number, each.make, dims.add([each.size])[0], dims.add(each.dims))
            for each, number in others.items()
            if isinstance(each, Derived)
        ]
        self._shapes = [dims.add(shape) for shape in shapes]
        self.symbols, self._evaluate = dims.compile()

    def plan(self, symbol_values: Sequence[int]) -> ShapePlan:
        sizes = self._evaluate(symbol_values)
        self._conditions.verify(sizes, has_empty_input=0 in symbol_values)
        try:
            words = np.array(sizes[: self._word_count], np.int64)
        except OverflowError:
            raise UnplannedError("a size or stride does not fit in 64 bits") from None
        prepared = self._code.prepare(self._steps, words[self._step_sizes])

        # A place is as large as the largest of its buffers, and the steps' scratch memory follows the last.
        place_sizes = np.maximum.reduceat(words[self._buffer_sizes], self._place_starts).tolist()
        alignment = self._machine.alignment
        *offsets, scratch_offset = itertools.accumulate([size + -size % alignment for size in place_sizes], initial=0)
        if scratch_offset >= 1 << 63:
            raise UnplannedError("the working memory does not fit in 64 bits")
        addresses = self._addresses.copy()
        addresses[self.places] = offsets

        tables = [self._make(table, sizes) for table in self._tables]
        for table, block in zip(self._tables, tables, strict=True):
            addresses[table.number] = block.address
        shapes = [pick(sizes, shape) for shape in self._shapes]
        return ShapePlan(prepared, addresses, tables, scratch_offset, scratch_offset + prepared.scratch_bytes, shapes)

    def _make(self, table: _Table, sizes: Sequence[int]) -> Block:
        try:
            check_tensor_size([sizes[table.size]], 1)
            return self._machine.as_block(table.make(*pick(sizes, table.arguments)))
        except FoxfireError as error:  # A table can be larger than any tensor of the model.
            raise UnplannedError(error.message) from None
