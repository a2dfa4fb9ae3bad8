"""What an Executable computes with: its machine code and packed weights, and its device's threads and arenas."""

from collections.abc import Iterable

import numpy as np

from foxfire.backends.cpu.machine import memory
from foxfire.backends.cpu.machine.calls import Kernel, Routine
from foxfire.backends.cpu.machine.compiler import MachineCode
from foxfire.backends.cpu.machine.pool import Pool
from foxfire.backends.cpu.machine.target import Target
from foxfire.backends.cpu.program.arena import Arenas
from foxfire.backends.cpu.program.items import Constant, LoweredGraph, Step
from foxfire.dtypes import Array, numpy_type


def _steps(lowered: LoweredGraph) -> list[Step]:
    return [item for graph in lowered.all_graphs() for item in graph.items if isinstance(item, Step)]


def _constants(steps: Iterable[Step]) -> list[Constant]:
    return list(dict.fromkeys(each for step in steps for each in step.buffers if isinstance(each, Constant)))


def _padded(constant: Constant) -> int:
    assert isinstance(constant.size, int)
    return constant.size + -constant.size % memory.ALIGNMENT


def weight_bytes(lowered: LoweredGraph) -> int:
    tensors = {id(tensor): tensor for graph in lowered.all_graphs() for tensor in graph.constants.values()}
    emulated = sum(tensor.size * numpy_type(tensor.dtype).itemsize for tensor in tensors.values())
    return emulated + sum(map(_padded, _constants(_steps(lowered))))


def place_constants(constants: list[Constant]) -> list[Array]:
    """One block, in order of use."""
    block, start, places = memory.lasting_bytes(sum(map(_padded, constants))), 0, []
    for constant in constants:
        places.append(block[start : start + constant.size])
        start += _padded(constant)
    return places


class Resources:
    def __init__(self, lowered: LoweredGraph, target: Target, pool: Pool, arenas: Arenas) -> None:
        self.pool, self.arenas = pool, arenas
        steps = _steps(lowered)
        functions: list[Kernel | Routine] = [step.kernel for step in steps]
        functions += {each for step in steps for each in step.kernel.arguments if isinstance(each, Routine)}
        self.code = MachineCode(functions, target)
        constants = _constants(steps)
        self.weights = dict(zip(constants, place_constants(constants), strict=True))
        for constant, place in self.weights.items():
            contents = constant.make()
            np.copyto(place.view(contents.dtype).reshape(contents.shape), contents)
            del constant.make  # It holds the unpacked weights.
