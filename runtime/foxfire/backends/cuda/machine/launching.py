"""A card as the shared runner sees it."""

import weakref
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from foxfire.backends.cuda.machine.calls import HINTED_MULTIPLE
from foxfire.backends.cuda.machine.driver import Driver, Function
from foxfire.backends.cuda.machine.memory import CudaMemory, CudaTensor
from foxfire.backends.cuda.machine.packing import RESERVED_ADDRESSES
from foxfire.backends.cuda.machine.plans import Plan
from foxfire.backends.cuda.machine.pools import ALIGNMENT
from foxfire.backends.cuda.machine.programs import Program, programs_of
from foxfire.backends.cuda.machine.steps import LoadedStep, SizedStep
from foxfire.backends.cuda.machine.tuning import Tuner
from foxfire.compiler.ir.buffers import Buffer, Imported
from foxfire.compiler.ir.steps import Step
from foxfire.compiler.run.machine import Block, Code, Machine, Prepared
from foxfire.dtypes import Array
from foxfire.graph.symbolic import Dim


class CudaMachine(Machine):
    """`threads` compile, and compute emulated nodes. Unless it `times_tiles`, a step gets the first that suits."""

    memory: CudaMemory
    alignment = ALIGNMENT
    reserved_addresses = RESERVED_ADDRESSES

    def __init__(self, driver: Driver, threads: int, *, times_tiles: bool) -> None:
        self.driver, self.host_threads, self.memory = driver, threads, CudaMemory(driver, threads)
        self._tuner = Tuner(self.memory, times_tiles)
        self._functions: weakref.WeakValueDictionary[Program, Function] = weakref.WeakValueDictionary()

    def allocate(self, size: int, *, lasting: bool = False) -> Block:
        allocation = self.memory.pool.take(size, lasting=lasting)
        return Block(allocation.address, size, allocation)

    def upload(self, array: Array, block: Block, offset: int = 0) -> None:
        assert offset + array.nbytes <= block.size
        self.memory.write(array, block.address + offset)

    def as_block(self, tensor: Any) -> Block:
        if not isinstance(tensor, CudaTensor):
            tensor = self.memory.upload(tensor)
        elif not tensor.is_dense or tensor.address % HINTED_MULTIPLE:
            tensor = self.memory.duplicate(tensor)
        return Block(tensor.address, tensor.nbytes, tensor.allocation)

    def as_tensor(self, block: Block, dtype: np.dtype[Any], shape: tuple[int, ...]) -> CudaTensor:
        return CudaTensor(self.memory, shape, dtype, block.owner, block.address)

    def load(self, steps: Sequence[Step]) -> Code:
        self.memory.mover()  # So that no run compiles.
        programs = {step: programs_of(step.call) for step in steps}
        functions = {program: self._functions.get(program) for each in programs.values() for program in each}
        missing = [program for program, function in functions.items() if function is None]
        for program, function in zip(missing, self.driver.load(missing, self.host_threads), strict=True):
            if function is not None:
                functions[program] = self._functions[program] = function
        loaded, used = {}, set[Buffer]()
        for step, own in programs.items():
            overwritten = [each for each in step.writes if each in used or isinstance(each, Imported)]
            loaded[step] = LoadedStep(step.call, own, [functions[program] for program in own], overwritten)
            used.update(step.buffers)
        return _CudaCode(loaded, self.memory, self._tuner)


class _CudaCode(Code):
    def __init__(self, steps: Mapping[Step, LoadedStep], memory: CudaMemory, tuner: Tuner) -> None:
        self._steps, self._memory, self._tuner = steps, memory, tuner

    def sizes(self, steps: Sequence[Step], numbers: Mapping[Buffer, int]) -> list[Dim]:
        return [size for step in steps for size in self._steps[step].sizes(numbers)]

    def prepare(self, steps: Sequence[Step], sizes: Array) -> Prepared:
        unread, sized, flags = iter(sizes.tolist()), [], 0
        for loaded in map(self._steps.__getitem__, steps):
            sized.append(SizedStep(loaded, unread, flags))
            flags += len(loaded.faults)
        return Plan(sized, self._memory, self._tuner)
