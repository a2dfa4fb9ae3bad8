"""What one run of one graph holds."""

import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from foxfire.compiler.ir.buffers import Buffer
from foxfire.compiler.run.machine import Block, UnplannedError
from foxfire.context import RunContext
from foxfire.tracing import TraceLevel
from foxfire.values import PlacedValue

# The value of each symbol, by its number.
Sizes = dict[int, int]
# The number of a symbol, and the slot and axis that give its value.
NumberedReading = tuple[int, int, int]
Picker = Callable[[list[Any]], Sequence[Any]]

_NBYTES = operator.attrgetter("nbytes")


def picker(positions: Sequence[int]) -> Picker:
    """The function that gives the items of a list at these positions, in one call."""
    if len(positions) > 1:
        return operator.itemgetter(*positions)
    return operator.itemgetter(slice(positions[0], positions[0] + 1) if positions else slice(0))


class RunState:
    """`slots` have the values that cross between tasks, and `blocks` the buffers that do. `held` counts their bytes.

    A subgraph shares its `sizes` with the graphs around it.
    """

    __slots__ = ("_slot_bytes", "blocks", "context", "held", "sizes", "slots", "trace")

    def __init__(self, context: RunContext, slots: list[Any], sizes: Sizes) -> None:
        self.context, self.slots, self.sizes = context, slots, sizes
        self.blocks: dict[Buffer, Block] = {}
        self.held = 0
        self._slot_bytes: dict[int, int] = {}
        trace = context.trace
        self.trace = trace if trace is not None and TraceLevel.OPERATOR in trace.level else None

    def put(self, slot: int, value: PlacedValue) -> None:
        self.slots[slot] = value
        self._slot_bytes[slot] = size = value.nbytes if type(value) is np.ndarray else _value_bytes(value)
        self.held += size

    def drop(self, slot: int) -> None:
        self.slots[slot] = None
        self.held -= self._slot_bytes.pop(slot)

    def read_sizes(self, readings: Iterable[NumberedReading]) -> None:
        for symbol, slot, axis in readings:
            try:
                self.sizes[symbol] = self.slots[slot].shape[axis]
            except (AttributeError, IndexError):
                raise UnplannedError(f"a value has no axis {axis}, unlike what the model implies") from None


def _value_bytes(value: PlacedValue) -> int:
    if not isinstance(value, list):
        return getattr(value, "nbytes", 0)
    if not value or isinstance(value[0], dict):
        return 0
    return sum(map(_NBYTES if isinstance(value[0], np.ndarray) else _value_bytes, value))
