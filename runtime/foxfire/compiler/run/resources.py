"""What a compiled Function computes with: its code and packed weights, and its device's machine and arenas."""

import itertools
from typing import Any

import numpy as np

from foxfire import progress
from foxfire.compiler.ir.buffers import Constant
from foxfire.compiler.ir.steps import LoweredGraph, Step
from foxfire.compiler.run.arena import Arenas
from foxfire.compiler.run.machine import Block, Machine
from foxfire.dtypes import Array, numpy_type
from foxfire.graph.symbolic import Expr


def _steps(lowered: LoweredGraph) -> list[Step]:
    return [item for graph in lowered.all_graphs() for item in graph.items if isinstance(item, Step)]


def constants_of(lowered: LoweredGraph) -> list[Constant]:
    """Those that steps read, in order of use."""
    buffers = (each for step in _steps(lowered) for each in step.buffers)
    return list(dict.fromkeys(each for each in buffers if isinstance(each, Constant)))


def _padded(constant: Constant, machine: Machine) -> int:
    assert isinstance(constant.size, int)
    return constant.size + -constant.size % machine.alignment


def weight_bytes(lowered: LoweredGraph, machine: Machine) -> int:
    tensors = {id(tensor): tensor for graph in lowered.all_graphs() for tensor in graph.constants.values()}
    emulated = sum(tensor.size * numpy_type(tensor.dtype).itemsize for tensor in tensors.values())
    return emulated + sum(_padded(each, machine) for each in constants_of(lowered))


def place_constants(constants: list[Constant], machine: Machine) -> list[tuple[Block, int]]:
    """A block and an offset for each: all in one block, in order of use."""
    *offsets, total = itertools.accumulate((_padded(each, machine) for each in constants), initial=0)
    block = machine.allocate(total, lasting=True)
    return [(block, offset) for offset in offsets]


class Resources:
    def __init__(self, lowered: LoweredGraph, machine: Machine, arenas: Arenas) -> None:
        self.machine, self.arenas = machine, arenas
        self._symbols: dict[Expr, int] = {}
        self.code = machine.load(_steps(lowered))
        constants = constants_of(lowered)
        self._weights = dict(zip(constants, place_constants(constants, machine), strict=True))
        for constant, (block, offset) in progress.counted("packing weights", self._weights.items()):
            machine.upload(constant.make(), block, offset)
            del constant.make  # It may hold the unpacked weights, and so do the origins.
            constant.origins = ()

    def __getstate__(self) -> dict[str, Any]:
        """Only for a machine that computes in the host's memory. A block is pickled as its bytes."""
        tensors: dict[int, Any] = {}
        weights = {}
        for constant, (block, offset) in self._weights.items():
            if id(block) not in tensors:
                tensors[id(block)] = self.machine.as_tensor(block, np.dtype(np.uint8), (block.size,))
            tensor = tensors[id(block)]
            if tensor.flags.writeable:  # The padding is whatever the memory held before, perhaps a request.
                tensor[offset + constant.size : offset + _padded(constant, self.machine)] = 0
            weights[constant] = tensor, offset
        return vars(self) | {"_weights": weights}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._weights = {each: (self.machine.as_block(tensor), at) for each, (tensor, at) in state["_weights"].items()}

    def number_of(self, symbol: Expr) -> int:
        """What stands for a symbol in a run's sizes. Numbers are quicker to look up."""
        return self._symbols.setdefault(symbol, len(self._symbols))

    def stored(self, constant: Constant) -> Array:
        """The bytes of a constant. Only for a machine that computes in the host's memory."""
        block, offset = self._weights[constant]
        assert isinstance(constant.size, int)
        return np.asarray(self.machine.as_tensor(block, np.dtype(np.uint8), (offset + constant.size,)))[offset:]

    def address(self, constant: Constant) -> int:
        block, offset = self._weights[constant]
        return block.address + offset
