"""A lowered graph, before anything is compiled or any weight is read.

Native steps work on Buffers. Emulated nodes, inputs and outputs are ordinary values in numbered slots. An `owner` is
the number of the node that an item is for; a conversion that several nodes share has none.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

from foxfire.compiler.ir.buffers import Buffer, Imported
from foxfire.dtypes import Array
from foxfire.graph.guards import Guard
from foxfire.graph.symbolic import Dim, Expr

if TYPE_CHECKING:
    import onnx_ir as ir


class Label(NamedTuple):
    """The (name, operator) of each of the model's nodes that an item covers, the main one first."""

    nodes: tuple[tuple[str, str], ...]

    @property
    def name(self) -> str:
        return self.nodes[0][0]

    def span_args(self) -> dict[str, str]:
        return {"op_type": self.nodes[0][1], "nodes": ",".join(dict.fromkeys(name for name, _ in self.nodes))}


@dataclass(eq=False)
class Step:
    """Work for a device. Only the backend knows what `call` is. `buffers` are all that it reads or writes."""

    owner: int | None
    label: Label
    call: Any
    buffers: list[Buffer]
    writes: tuple[Buffer, ...]


@dataclass(eq=False)
class Check:
    """What a node asks of shapes, and the (shape, element size) of its results."""

    owner: int | None
    place: str
    guards: list[Guard]
    results: list[tuple[tuple[Dim, ...], int]]


@dataclass(eq=False)
class Export:
    """Puts a whole buffer in a slot, as a tensor."""

    buffer: Buffer
    dtype: str
    shape: tuple[Dim, ...]
    slot: int


class Reading(NamedTuple):
    """Where a symbol gets its value."""

    symbol: Expr
    slot: int
    axis: int


@dataclass(eq=False)
class Emulation:
    """A node that runs its NumPy kernel. `bodies` are its subgraphs, lowered."""

    owner: int | None
    label: Label
    node: ir.Node
    reason: str
    reads: list[int]
    writes: list[int]
    readings: list[Reading]
    bodies: dict[ir.Graph, LoweredGraph]


class _Elements(NamedTuple):
    """Stands in for a constant's tensor, whose class takes long to import."""

    array: Array

    def numpy(self) -> Array:
        return self.array


Item = Step | Check | Export | Emulation


@dataclass
class LoweredGraph:
    """The first slots take the graph's inputs and captures. `producers` lists, for each node, the nodes that it
    reads, and `outputs` gives each output's slot and node."""

    items: list[Item] = field(default_factory=list)
    rounded_nodes: list[ir.Node] = field(default_factory=list)
    slot_count: int = 0
    readings: list[Reading] = field(default_factory=list)
    constants: dict[int, ir.TensorProtocol] = field(default_factory=dict)
    producers: list[list[int]] = field(default_factory=list)
    outputs: list[tuple[int, int | None]] = field(default_factory=list)

    def __getstate__(self) -> dict[str, Any]:
        """Only what running it takes."""
        constants = {slot: _Elements(tensor.numpy()) for slot, tensor in self.constants.items()}
        return vars(self) | {"rounded_nodes": [], "constants": constants}

    def all_graphs(self) -> list[LoweredGraph]:
        bodies = (body for item in self.items if isinstance(item, Emulation) for body in item.bodies.values())
        return [self, *(graph for body in bodies for graph in body.all_graphs())]


def buffers_of(items: Iterable[Item]) -> list[Buffer]:
    """Each once, in order of first use."""
    buffers: list[Buffer] = []
    for item in items:
        if isinstance(item, Step):
            buffers += item.buffers
        elif isinstance(item, Export):
            buffers.append(item.buffer)
    return list(dict.fromkeys(buffers))


def needed_items(
    items: list[Item], producers: list[list[int]], outputs: Iterable[tuple[int, int | None]]
) -> list[Item]:
    """The items without which these outputs could not be had."""
    # The slots and buffers that something later reads, and the nodes that the outputs depend on.
    live: set[Buffer | int] = set()
    nodes: set[int | None] = {None}
    for slot, node in outputs:
        live.add(slot)
        nodes.add(node)
    for node in reversed(range(len(producers))):
        if node in nodes:
            nodes.update(producers[node])

    def is_needed(item: Item) -> bool:
        if isinstance(item, Export):
            return item.slot in live
        if item.owner not in nodes:
            return False
        # Checks refuse bad shapes, and readings give later sizes, even where no data is wanted.
        if isinstance(item, Check) or (isinstance(item, Emulation) and item.readings):
            return True
        return not live.isdisjoint(item.writes)

    kept: list[Item] = []
    for item in filter(is_needed, reversed(items)):
        kept.append(item)
        if isinstance(item, Emulation):
            live.update(item.reads)
        else:
            live.update(each.slot if isinstance(each, Imported) else each for each in buffers_of([item]))
    return kept[::-1]
