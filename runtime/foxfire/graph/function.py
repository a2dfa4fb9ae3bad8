"""A validated graph, and the questions that every layer asks of its nodes and values."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field

import onnx_ir as ir

from foxfire.dtypes import Array, Value, ValueSpec
from foxfire.graph.schemas import value_type
from foxfire.limits import SMALL_TENSOR_ELEMENTS

# Its operators may write to their inputs, so no model that is read may use them.
PRIVATE_DOMAIN = "ai.foxfire.private"


@dataclass(frozen=True, eq=False)
class Function:
    """A graph whose nodes are sorted and uniquely named. It is not changed once published.

    A constant is a value with `const_value`. `inputs` and `outputs` follow the graph's, and `defaults` holds a
    value for each input that may be left out. One that is to run `as_written` is a reference for others, so neither
    the passes nor a backend may simplify it.
    """

    model: ir.Model
    inputs: tuple[ValueSpec, ...]
    outputs: tuple[ValueSpec, ...]
    defaults: Mapping[str, Value] = field(default_factory=dict)
    as_written: bool = False

    @property
    def graph(self) -> ir.Graph:
        return self.model.graph

    def opset(self, node: ir.Node) -> int:
        """The version of the node's domain that gives it its meaning."""
        return node.version or self.model.opset_imports.get(node.domain, 1)


def publish(model: ir.Model, defaults: Mapping[str, Value], *, as_written: bool = False) -> Function:
    """The Function of a finished model. Defaults for inputs that it lacks are dropped."""
    kept = {str(value.name): defaults[str(value.name)] for value in model.graph.inputs if value.name in defaults}

    def specs(values: Iterable[ir.Value]) -> tuple[ValueSpec, ...]:
        return tuple(ValueSpec(str(v.name), value_type(v.type, v.shape), v.name not in kept) for v in values)

    return Function(model, specs(model.graph.inputs), specs(model.graph.outputs), kept, as_written)


def constant(tensor: ir.TensorProtocol, name: str | None = None) -> ir.Value:
    """A new constant, which belongs to no graph yet."""
    return ir.Value(
        name=name, type=ir.TensorType(tensor.dtype), shape=ir.Shape(tensor.shape.numpy()), const_value=tensor
    )


def make_constant(value: ir.Value, tensor: ir.TensorProtocol, graph: ir.Graph) -> None:
    """Turn a value that no node computes into a constant of `graph`."""
    value.const_value, value.type, value.shape = tensor, ir.TensorType(tensor.dtype), ir.Shape(tensor.shape.numpy())
    graph.initializers.add(value)


def small_constant(value: ir.Value | None) -> Array | None:
    """The contents of a constant that a check without weights also has."""
    tensor = None if value is None else value.const_value
    return tensor.numpy() if tensor is not None and tensor.size <= SMALL_TENSOR_ELEMENTS else None


def origins(node: ir.Node) -> tuple[str, ...]:
    """The names of the model's own nodes that this one stands for."""
    return node.meta.get("origins") or (str(node.name),)


def place(node: ir.Node) -> str:
    """A node as error messages name it."""
    return f"node {origins(node)[0]!r} ({node.op_type})"


def subgraphs(node: ir.Node) -> dict[str, ir.Graph]:
    return {name: each.value for name, each in node.attributes.items() if type(each.value) is ir.Graph}


def values_of(graph: ir.Graph) -> list[ir.Value]:
    """The values that a graph defines, without those of its subgraphs."""
    return [*graph.inputs, *graph.initializers.values(), *(value for node in graph for value in node.outputs)]


def captures(graph: ir.Graph) -> list[ir.Value]:
    """The values of enclosing graphs that a subgraph reads, in order of first use."""
    own = set(values_of(graph))
    used = [*(value for node in graph for value in reads(node)), *graph.outputs]
    return [value for value in dict.fromkeys(used) if value not in own]


def reads(node: ir.Node) -> list[ir.Value]:
    """Every value that a node depends on: its inputs, and what its subgraphs capture."""
    inputs = [value for value in node.inputs if value is not None]
    return inputs + [value for graph in subgraphs(node).values() for value in captures(graph)]


def all_graphs(graph: ir.Graph) -> Iterator[ir.Graph]:
    """A graph and, after it, every graph nested in it."""
    yield graph
    for node in graph:
        for inner in subgraphs(node).values():
            yield from all_graphs(inner)


def needed_nodes(graph: ir.Graph, outputs: Iterable[ir.Value]) -> list[ir.Node]:
    """The nodes of `graph` that `outputs` depend on, in order."""
    wanted, nodes = set(outputs), []
    for node in reversed(graph):
        if not wanted.isdisjoint(node.outputs):
            wanted.update(reads(node))
            nodes.append(node)
    return nodes[::-1]
