"""Nodes that run their NumPy kernels: whether they can, and a whole graph of them."""

from collections.abc import Iterable

import onnx_ir as ir

from foxfire.compiler.ir.steps import Emulation, Label, LoweredGraph
from foxfire.errors import FoxfireError
from foxfire.graph.function import Function, captures, origins, reads, subgraphs
from foxfire.operators.calling import prepare


def refusal(node: ir.Node, function: Function) -> FoxfireError | None:
    """Why there is no kernel for a node, or for something that its subgraphs hold."""
    try:
        prepare(node, function.opset(node), {})
    except FoxfireError as error:
        return error
    for name, graph in subgraphs(node).items():
        for inner in graph:
            if cause := refusal(inner, function):
                return cause.within(f"in {name}, node {inner.name!r} ({inner.op_type})")
    return None


def label_of(nodes: Iterable[ir.Node]) -> Label:
    return Label(tuple((name, node.op_type) for node in nodes for name in origins(node)))


def emulate(graph: ir.Graph) -> LoweredGraph:
    """Every node as it stands. Nothing is assumed of shapes."""
    constants = list(graph.initializers.values())
    computed = [value for node in graph for value in node.outputs]
    slots = {value: slot for slot, value in enumerate([*graph.inputs, *captures(graph), *constants, *computed])}
    lowered = LoweredGraph(slot_count=len(slots), outputs=[(slots[value], None) for value in graph.outputs])
    lowered.constants = {slots[value]: value.const_value for value in constants if value.const_value is not None}
    for node in graph:
        taken, given = [slots[value] for value in reads(node)], [slots[value] for value in node.outputs]
        bodies = {body: emulate(body) for body in subgraphs(node).values()}
        lowered.items.append(Emulation(None, label_of([node]), node, "", taken, given, [], bodies))
    return lowered
