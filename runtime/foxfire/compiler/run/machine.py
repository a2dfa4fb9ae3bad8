"""What the runner asks of a device: memory, and a way to load and launch the steps that its Emitter made."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from foxfire.compiler.ir.buffers import Buffer
from foxfire.compiler.ir.faults import Fault
from foxfire.compiler.ir.steps import Step
from foxfire.context import RunContext
from foxfire.dtypes import Array, Value
from foxfire.graph.symbolic import Dim
from foxfire.values import DeviceMemory, PlacedValue, Tensor, to_host


@dataclass(slots=True)
class Block:
    """Bytes of a device. They stay at `address` for as long as something refers to `owner`."""

    address: int
    size: int
    owner: Any


class Failure(NamedTuple):
    """The step, by its position, that refused its input, and the numbers that the fault's message shows."""

    step: int
    fault: Fault
    details: Sequence[int]


class Outcome(NamedTuple):
    """`times` are by `time.monotonic_ns`: before the first step, and after each. A step that did not run has 0."""

    times: Sequence[int] = ()
    failure: Failure | None = None


class Prepared(ABC):
    """Steps with their sizes filled in. Any number of runs may launch them at once."""

    # What a launch needs beside its buffers.
    scratch_bytes = 0

    @abstractmethod
    def launch(self, addresses: Array, scratch: int, context: RunContext, timed: bool) -> Outcome:
        """Run the steps in order, and return when they are done, when one fails, or soon after a cancellation.

        `addresses` has that of each buffer, by its number, and is lent to this call, which may write the reserved
        words. Any thread may make the call. A launch that can be long calls `context.give_way()` between its steps
        whenever `context.pause_flag` is set.
        """


class Code(ABC):
    """The compiled steps of one model."""

    @abstractmethod
    def sizes(self, steps: Sequence[Step], numbers: Mapping[Buffer, int]) -> Sequence[Dim]:
        """All that must be evaluated before `steps` can be launched. `numbers` are those of their buffers."""

    @abstractmethod
    def prepare(self, steps: Sequence[Step], sizes: Array) -> Prepared:
        """Once for each input shape, with the values of `sizes`. It compiles nothing, and may raise UnplannedError."""


class Machine(ABC):
    # Where the tensors of inputs and outputs are.
    memory: DeviceMemory
    # For the nodes that NumPy computes.
    host_threads: int
    # Buffers that share a block start at multiples of this.
    alignment: int
    # The first words of a launch's addresses are left for the machine's own use.
    reserved_addresses = 0

    @abstractmethod
    def allocate(self, size: int, *, lasting: bool = False) -> Block:
        """Bytes that are not set. Those of weights and arenas are `lasting`."""

    @abstractmethod
    def upload(self, array: Array, block: Block, offset: int = 0) -> None:
        """Copy a host array's elements, in row-major order, into a block."""

    def download(self, value: PlacedValue) -> Value:
        """A value as a NumPy kernel takes it."""
        return to_host(value)

    @abstractmethod
    def as_block(self, tensor: Tensor) -> Block:
        """The elements of a tensor of the host or of this device, in row-major order. Steps only read them."""

    @abstractmethod
    def as_tensor(self, block: Block, dtype: np.dtype[Any], shape: tuple[int, ...]) -> Tensor:
        """A whole block as a tensor, without a copy."""

    @abstractmethod
    def load(self, steps: Sequence[Step]) -> Code:
        """Compile every step of a model."""


class UnplannedError(Exception):
    """The steps were not made for inputs of this shape, though the model may have an answer for them."""
