"""A step whose kernel is loaded, and the same step with its sizes filled in."""

import hashlib
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from foxfire.backends.cuda.machine.calls import FLAG_WORDS, Call, Flag, Integer, Pointer, Scratch, Values
from foxfire.backends.cuda.machine.driver import Function
from foxfire.backends.cuda.machine.moving import Mover
from foxfire.backends.cuda.machine.packing import FLAGS, NOWHERE, SCRATCH, Work
from foxfire.backends.cuda.machine.pools import ALIGNMENT
from foxfire.backends.cuda.machine.programs import Program
from foxfire.compiler.ir.buffers import Buffer
from foxfire.compiler.run.machine import UnplannedError
from foxfire.errors import FoxfireError, Status
from foxfire.graph.symbolic import Dim

FLAG_BYTES = FLAG_WORDS * 8
_INT32_END = 1 << 31
_MAX_GRID = _INT32_END - 1, 65535, 65535


class LoadedStep:
    """`functions` are by tile. `overwritten` are the buffers that it writes and that hold something before it does."""

    def __init__(
        self,
        call: Call,
        programs: Sequence[Program],
        functions: Sequence[Function | None],
        overwritten: Sequence[Buffer],
    ) -> None:
        self.call, self.overwritten = call, overwritten
        self.arguments = [(each.name, call.arguments[each.name]) for each in programs[0].parameters]
        self.faults = [each.fault for _, each in self.arguments if isinstance(each, Flag)]
        self.functions = {tile: function for tile, function in enumerate(functions) if function is not None}
        if not self.functions:
            message = f"the GPU has too little shared memory or too few registers for the kernel {call.kernel.name}"
            raise FoxfireError(Status.NO_DEVICE_RESOURCES, message)
        self.digest = hashlib.sha256(repr((programs[0], call.kernel.tiles)).encode()).hexdigest()

    def sizes(self, numbers: Mapping[Buffer, int]) -> Iterator[Dim]:
        """As a SizedStep takes them."""
        for _, argument in self.arguments:
            if isinstance(argument, Pointer):
                yield from (numbers[argument.buffer], argument.offset, argument.buffer.size)
            elif isinstance(argument, Integer):
                yield argument.value
        for buffer in self.overwritten:
            yield from (numbers[buffer], buffer.size)


class Choice(NamedTuple):
    """The launches of a step with one tile, and the scratch memory that they use."""

    works: list[Work]
    scratch_bytes: int


class SizedStep:
    """`tiles` are those worth timing for its shape. `overwritten` has the number and size of each such buffer."""

    def __init__(self, step: LoadedStep, sizes: Iterator[int], first_flag: int) -> None:
        self.loaded = step
        self.integers: dict[str, int] = {}
        self._parameters: list[tuple[int, int] | Scratch] = []
        for name, argument in step.arguments:
            if isinstance(argument, Pointer):
                self._parameters.append((next(sizes), next(sizes)))
                size = next(sizes)
                if size >= _INT32_END and size >= _INT32_END * _item_size(argument.dtype) and not step.call.is_wide:
                    raise UnplannedError("a tensor has too many elements for the GPU's kernel")
            elif isinstance(argument, Integer):
                self.integers[name] = value = next(sizes)
                self._parameters.append((NOWHERE, value))
                if argument.dtype == "int32" and not -_INT32_END <= value < _INT32_END:
                    raise UnplannedError("a size or stride is too large for the GPU's kernel")
            elif isinstance(argument, Flag):
                self._parameters.append((FLAGS, first_flag * FLAG_BYTES))
                first_flag += 1
            else:
                self._parameters.append(argument)
        self.overwritten = [(next(sizes), next(sizes)) for _ in step.overwritten]
        self.tiles = self._suitable_tiles()

    def _values(self, tile: int) -> Values:
        return self.integers | dict(self.loaded.call.kernel.tiles[tile].constants)

    def _suitable_tiles(self) -> list[int]:
        call = self.loaded.call
        values = {tile: self._values(tile) for tile in self.loaded.functions}
        possible = [tile for tile, each in values.items() if all(map(int.__ge__, _MAX_GRID, _grid(call, each)))]
        if not possible:
            raise UnplannedError("an operator has too much work for one launch on the GPU")
        return [tile for tile in possible if call.suits is None or call.suits(values[tile])] or possible

    def with_tile(self, tile: int, mover: Mover) -> Choice:
        values = self._values(tile)
        if min(grid := _grid(self.loaded.call, values)) <= 0:
            return Choice([], 0)
        works, parameters, used = [], [], 0
        for parameter in self._parameters:
            if not isinstance(parameter, Scratch):
                parameters.append(parameter)
                continue
            if (count := parameter.count(values)) >= _INT32_END and not self.loaded.call.is_wide:
                raise UnplannedError("an operator needs too much scratch memory for the GPU's kernel")
            size = count * _item_size(parameter.dtype)
            size += -size % ALIGNMENT
            if parameter.is_zeroed and size:
                works.append(mover.clear((SCRATCH, used), size))
            parameters.append((SCRATCH, used))
            used += size
        return Choice([*works, Work(self.loaded.functions[tile], grid, parameters)], used)


def _grid(call: Call, values: Values) -> tuple[int, int, int]:
    x, y, z, *_ = *call.grid(values), 1, 1
    return int(x), int(y), int(z)


def _item_size(dtype: str) -> int:
    return np.dtype(dtype).itemsize
