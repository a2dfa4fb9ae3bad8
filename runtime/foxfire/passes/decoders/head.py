"""Computes logits only where they are read. Their product is a decoder's largest by far."""

from collections.abc import Callable

import onnx_ir as ir

from foxfire.graph.building import Builder
from foxfire.graph.copying import copy_function
from foxfire.graph.function import Function, publish, subgraphs, values_of
from foxfire.graph.names import Names
from foxfire.operators.record import is_matrix_product, operator_of
from foxfire.operators.traits import Trait
from foxfire.passes.driver import has_one_reader, is_operator, unattached

Pick = Callable[[ir.Value], ir.Value]


def keep_last_position(function: Function, logits: str) -> Function:
    """The same model, with logits for its last token only."""
    function = copy_function(function)
    output = next(value for value in function.graph.outputs if value.name == logits)
    if output.shape is None or len(output.shape) == 3:
        op = Builder(13)
        output.shape = output.shape and ir.Shape([output.shape[0], 1, output.shape[2]])
        pick_before_head(output, lambda value: op.Gather(value, [-1], axis=1))
    return publish(function.model, function.defaults)


def pick_before_head(logits: ir.Value, pick: Pick) -> None:
    """Apply `pick`, which selects along an axis other than the last, as early before this output as is known to fit."""
    node, graph = logits.producer(), logits.graph
    assert graph is not None
    if node is not None and node.graph is graph and is_operator(node, "If") and not logits.uses():
        for branch in subgraphs(node).values():
            result = branch.outputs[node.outputs.index(logits)]
            pick_before_head(result, pick)
            result.shape = None
        return
    value, reader = logits, None
    while (node := value.producer()) is not None and node.graph is graph:
        is_private = not value.uses() if reader is None else has_one_reader(value)
        if not is_private or (index := _only_varying_input(node)) is None:
            break
        value.shape = value.shape if reader is None else None
        value, reader = node.inputs[index], (node, index)  # type: ignore[assignment]
        if is_matrix_product(node):
            break
    if reader is None:
        position, name = graph.outputs.index(logits), logits.name
        graph.outputs[position] = picked = _insert(graph, pick(logits), None)
        logits.name, picked.name, picked.type = picked.name, name, logits.type
        picked.shape, logits.shape = logits.shape, None
    else:
        reader[0].replace_input_with(reader[1], _insert(graph, pick(value), reader[0]))


def _only_varying_input(node: ir.Node) -> int | None:
    """Of a node that does the same at every position: the input that has the positions."""
    if operator_of(node).has(Trait.ELEMENTWISE) or is_operator(node, "Identity"):
        varying = [index for index, value in enumerate(node.inputs) if not _is_row(value)]
        return varying[0] if len(varying) == 1 else None
    is_plain_product = is_operator(node, "MatMul") or (node.domain, node.op_type) == ("com.microsoft", "MatMulNBits")
    return 0 if is_plain_product else None


def _is_row(value: ir.Value | None) -> bool:
    """Whether it is a constant that is the same at every position."""
    return value is None or (value.const_value is not None and len(value.const_value.shape) <= 1)


def _insert(graph: ir.Graph, result: ir.Value, before: ir.Node | None) -> ir.Value:
    """Add the new nodes and constants that `result` depends on."""
    nodes, constants = unattached([result])
    value_names, node_names = Names(each.name for each in values_of(graph)), Names(node.name for node in graph)
    for value in (*constants, *(value for node in nodes for value in node.outputs)):
        value.name = value_names.fresh(f"{graph.name}/last_tokens")
    for value in constants:
        graph.initializers.add(value)
    for node in nodes:
        node.name = node_names.fresh(f"{graph.name}/last_tokens")
    if before is None:
        graph.extend(nodes)
    else:
        graph.insert_before(before, nodes)
    return result
