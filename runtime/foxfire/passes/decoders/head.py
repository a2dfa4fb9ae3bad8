"""Computes logits only where they are read. Their product is a decoder's largest by far."""

from collections.abc import Callable

import onnx_ir as ir

from foxfire.graph.building import Builder
from foxfire.graph.copying import copy_function
from foxfire.graph.function import Function, publish, small_constant, subgraphs
from foxfire.operators.record import is_matrix_product, operator_of
from foxfire.operators.traits import Trait
from foxfire.passes.decoders.splicing import Splicer
from foxfire.passes.driver import has_one_reader, is_operator, producer

_FAR = 2**31 - 1  # A Slice that ends here or later goes to the end.
Pick = Callable[[ir.Value], ir.Value]


def keep_last_position(function: Function, logits: str) -> Function:
    """The same model, with logits for its last token only."""
    function = copy_function(function)
    output = next(value for value in function.graph.outputs if value.name == logits)
    if output.shape is None or len(output.shape) == 3:
        op = Builder(13)
        output.shape = output.shape and ir.Shape([output.shape[0], 1, output.shape[2]])
        pick_before_head(output, lambda value: op.Gather(value, [-1], axis=1), Splicer(function.graph))
    return publish(function.model, function.defaults)


def pick_before_head(logits: ir.Value, pick: Pick, splicer: Splicer) -> None:
    """Apply `pick`, which selects along an axis other than the last, as early before this output as is known to fit."""
    node, graph = logits.producer(), logits.graph
    assert graph is not None
    if node is not None and node.graph is graph and is_operator(node, "If") and not logits.uses():
        for branch in subgraphs(node).values():
            result = branch.outputs[node.outputs.index(logits)]
            pick_before_head(result, pick, splicer)
            result.shape = None
        return
    value, reader = _before_head(logits)
    if reader is None:
        position, name = graph.outputs.index(logits), logits.name
        graph.outputs[position] = picked = splicer.insert(pick(logits), graph)
        logits.name, picked.name, picked.type = picked.name, name, logits.type
        picked.shape, logits.shape = logits.shape, None
    else:
        reader[0].replace_input_with(reader[1], splicer.insert(pick(value), graph, reader[0]))


def keep_all_positions(logits: ir.Value) -> None:
    """Take out an exporter's own pick of the last position, if it stands just before the head."""
    value, reader = _before_head(logits)
    pick = value.producer()
    if widened := producer(value, "Unsqueeze"):
        pick = producer(widened.inputs[0], "Gather")
    if reader is None or pick is None:
        return
    settings = [None if (known := small_constant(each)) is None else known.ravel().tolist() for each in pick.inputs[1:]]
    is_gather = is_operator(pick, "Gather") and pick.attributes.get_int("axis", 0) == 1 and settings == [[-1]]
    is_slice = is_operator(pick, "Slice") and settings[::2] == [[-1], [1]] and (settings[1] or [0])[0] >= _FAR
    if is_gather or is_slice:
        reader[0].replace_input_with(reader[1], pick.inputs[0])


def _before_head(logits: ir.Value) -> tuple[ir.Value, tuple[ir.Node, int] | None]:
    """The earliest value from which only the logits are made, position by position, and the node that reads it.

    The values after it lose their declared shapes, which are about to change.
    """
    value, reader = logits, None
    while (node := value.producer()) is not None and node.graph is logits.graph:
        is_private = not value.uses() if reader is None else has_one_reader(value)
        if not is_private or (index := _only_varying_input(node)) is None:
            break
        value.shape = value.shape if reader is None else None
        value, reader = node.inputs[index], (node, index)  # type: ignore[assignment]
        if is_matrix_product(node):
            break
    return value, reader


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
