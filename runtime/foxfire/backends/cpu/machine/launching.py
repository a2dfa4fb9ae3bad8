"""The processor as the shared runner sees it. Steps become a table of words, which one native call walks."""

import array as c_arrays
import ctypes
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from foxfire.backends.cpu.machine import memory, walk
from foxfire.backends.cpu.machine.builder import DETAIL_WORDS, RESERVED_WORDS
from foxfire.backends.cpu.machine.calls import Jump, Routine
from foxfire.backends.cpu.machine.jit import MachineCode
from foxfire.backends.cpu.machine.memory import ALIGNMENT, address_of
from foxfire.backends.cpu.machine.pool import Pool, shared_pool
from foxfire.backends.cpu.machine.target import Target
from foxfire.compiler.ir.buffers import Address, Buffer
from foxfire.compiler.ir.faults import Fault
from foxfire.compiler.ir.steps import Step
from foxfire.compiler.run.machine import Block, Code, Failure, Machine, Outcome, Prepared, UnplannedError
from foxfire.context import RunContext
from foxfire.dtypes import Array
from foxfire.graph.symbolic import Dim
from foxfire.values import HOST_MEMORY

_FAULTS = {fault.code: fault for fault in Fault}
_DONE = Outcome()


class CpuMachine(Machine):
    """Machines with the same `pool`, threads and cores share their threads."""

    memory = HOST_MEMORY
    alignment = ALIGNMENT
    reserved_addresses = RESERVED_WORDS

    def __init__(self, target: Target, threads: int, pool: str, cores: frozenset[int]) -> None:
        self._target, self.host_threads, self._pool, self._cores = target, threads, pool, cores

    def allocate(self, size: int, *, lasting: bool = False) -> Block:
        array = memory.lasting_bytes(size) if lasting else memory.own_bytes(size)
        return Block(address_of(array), size, array)

    def upload(self, array: Array, block: Block, offset: int = 0) -> None:
        np.copyto(block.owner[offset : offset + array.nbytes].view(array.dtype).reshape(array.shape), array)

    def as_block(self, tensor: Any) -> Block:
        array = tensor if tensor.flags.c_contiguous else np.ascontiguousarray(tensor)
        return Block(address_of(array), array.nbytes, array)

    def as_tensor(self, block: Block, dtype: np.dtype[Any], shape: tuple[int, ...]) -> Array:
        return np.ndarray(shape, dtype, block.owner)

    def load(self, steps: Sequence[Step]) -> Code:
        calls = [step.call.kernel for step in steps]
        routines = {each for call in calls for each in call.arguments if isinstance(each, Routine)}
        return _CpuCode(MachineCode([*calls, *routines], self._target), self)

    def pool(self) -> Pool:
        return shared_pool(self._pool, self.host_threads, self._cores)


class _CpuCode(Code):
    def __init__(self, code: MachineCode, machine: CpuMachine) -> None:
        self._code, self._machine, self._pool = code, machine, machine.pool()

    def __reduce__(self) -> tuple[Any, ...]:
        return _CpuCode, (self._code, self._machine)

    def sizes(self, steps: Sequence[Step], numbers: Mapping[Buffer, int]) -> list[Dim]:
        """The table, which is a row for each step and then all their arguments; and last each step's scratch."""
        rows: list[Dim] = []
        arguments: list[Dim] = []
        positions = {step: position for position, step in enumerate(steps)}
        for step in steps:
            first_argument = len(steps) * walk.STEP_WORDS + len(arguments)
            rows += [self._code.addresses[step.call.kernel], step.call.chunks, first_argument]
            for each in step.call.kernel.arguments:
                if isinstance(each, Address):
                    arguments += [numbers[each.buffer], each.offset]
                elif isinstance(each, Jump):
                    assert each.target is not None
                    arguments.append(positions[each.target] - positions[step])
                else:
                    arguments.append(self._code.addresses[each] if isinstance(each, Routine) else each)
        return [*rows, *arguments, *(step.call.scratch for step in steps)]

    def prepare(self, steps: Sequence[Step], sizes: Array) -> Prepared:
        chunks = sizes[1 : len(steps) * walk.STEP_WORDS : walk.STEP_WORDS]
        if chunks.max(initial=0) > walk.MAX_CHUNKS:
            raise UnplannedError("an operator has too much work for one step")
        scratch = int(sizes[len(sizes) - len(steps) :].max(initial=0))
        return _StepTable(sizes, len(steps), scratch + -scratch % ALIGNMENT, self._pool)


class _StepTable(Prepared):
    def __init__(self, words: Array, step_count: int, thread_scratch: int, pool: Pool) -> None:
        self._words, self._address, self._step_count = words, words.ctypes.data, step_count
        self._thread_scratch, self._pool = thread_scratch, pool
        self.scratch_bytes = thread_scratch * pool.threads
        self._progress = bytes(8 * (walk.UNTAKEN + pool.threads - walk.FAULT))

    def launch(self, addresses: Array, scratch: int, context: RunContext, timed: bool) -> Outcome:
        addresses[DETAIL_WORDS] = cancel_flag = ctypes.addressof(context.cancel_flag)
        times = (ctypes.c_int64 * (self._step_count + 1))() if timed else None
        table = self._address, self._step_count, address_of(addresses), scratch, self._thread_scratch
        flags = cancel_flag, ctypes.addressof(context.pause_flag)
        record = c_arrays.array("q", (*table, *flags, ctypes.addressof(times) if times else 0))
        record.frombytes(self._progress)
        self._pool.walk(record.buffer_info()[0], context)
        fault = record[walk.FAULT]
        if not fault and not timed:
            return _DONE
        failure = Failure(fault >> 8, _FAULTS[fault & 0xFF], addresses[:DETAIL_WORDS].tolist()) if fault else None
        return Outcome(list(times or ()), failure)
