"""A lowered graph, before anything is compiled or any weight is read.

Native steps work on Buffers. Emulated nodes, inputs and outputs are ordinary values in numbered slots. An `owner` is
the number of the node that an item is for; a conversion that several nodes share has none.
"""

import functools
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

import onnx_ir as ir

from foxfire.backends.cpu.machine.calls import Address, Kernel
from foxfire.dtypes import Array
from foxfire.graph.shapes import Guard
from foxfire.graph.symbolic import Dim, Expr, compile_dims, symbols_of


@dataclass(eq=False)
class Buffer:
    """`size` bytes that steps write."""

    size: Dim


@dataclass(eq=False)
class Constant(Buffer):
    make: Callable[[], Array]


@dataclass(eq=False)
class Derived(Buffer):
    """A table that depends on shapes alone, made once for each plan as `make(*dims)`."""

    make: Callable[..., Array]
    dims: tuple[Dim, ...]


@dataclass(eq=False)
class Imported(Buffer):
    """The tensor in a slot."""

    slot: int
    dtype: str
    shape: tuple[Dim, ...]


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
    owner: int | None
    label: Label
    kernel: Kernel
    chunks: Dim
    scratch: Dim
    writes: tuple[Buffer, ...]

    @property
    def buffers(self) -> list[Buffer]:
        return [each.buffer for each in self.kernel.arguments if isinstance(each, Address)]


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
    """A node that runs its interpreter kernel. `bodies` are its subgraphs, lowered."""

    owner: int
    label: Label
    node: ir.Node
    reason: str
    reads: list[int]
    writes: list[int]
    readings: list[Reading]
    bodies: "dict[ir.Graph, LoweredGraph]"


Item = Step | Check | Export | Emulation


@dataclass
class LoweredGraph:
    """The first slots take the graph's inputs and captures. `producers` lists, for each node, the nodes that it
    reads, and `outputs` gives each output's slot and node."""

    items: list[Item] = field(default_factory=list)
    slot_count: int = 0
    readings: list[Reading] = field(default_factory=list)
    constants: dict[int, ir.TensorProtocol] = field(default_factory=dict)
    producers: list[list[int]] = field(default_factory=list)
    outputs: list[tuple[int, int | None]] = field(default_factory=list)

    def all_graphs(self) -> "list[LoweredGraph]":
        bodies = (body for item in self.items if isinstance(item, Emulation) for body in item.bodies.values())
        return [self, *(graph for body in bodies for graph in body.all_graphs())]


def needed_items(
    items: list[Item], producers: list[list[int]], outputs: Iterable[tuple[int, int | None]]
) -> list[Item]:
    """The items without which these outputs could not be had."""
    live: set[Buffer | int] = set()
    nodes: set[int | None] = {None}
    for slot, node in outputs:
        live.add(slot)
        nodes.add(node)
    for node in reversed(range(len(producers))):
        if node in nodes:
            nodes.update(producers[node])

    def use(buffers: list[Buffer]) -> None:
        live.update(each.slot if isinstance(each, Imported) else each for each in buffers)

    kept: list[Item] = []
    for item in reversed(items):
        if isinstance(item, Export) and item.slot in live:
            use([item.buffer])
        elif isinstance(item, Export) or item.owner not in nodes:
            continue
        elif isinstance(item, Step) and not live.isdisjoint(item.writes):
            use(item.buffers)
        elif isinstance(item, Emulation) and (item.readings or not live.isdisjoint(item.writes)):
            live.update(item.reads)
        elif not isinstance(item, Check):
            continue
        kept.append(item)
    return kept[::-1]


@functools.lru_cache(4096)
def typical(dim: Dim) -> int:
    """A size with every unknown at 256. It guides choices of layout, and no result depends on it."""
    if isinstance(dim, int):
        return dim
    symbols = list(symbols_of(dim))
    return compile_dims([dim], symbols)([256] * len(symbols))[0]
