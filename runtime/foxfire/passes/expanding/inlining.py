"""Replaces calls with bodies: the model's own functions, the standard's, and the branch that an If always takes."""

import contextlib
from collections.abc import Mapping, Sequence

import onnx
import onnx_ir as ir

from foxfire.errors import FoxfireError, Status
from foxfire.graph.copying import Copier
from foxfire.graph.function import Function, all_graphs, constant, needed_nodes, small_constant, subgraphs
from foxfire.graph.protobuf.wire import too_deep
from foxfire.graph.reading.attributes import constant_of, read_attribute
from foxfire.graph.reading.reader import GraphReader, check_node_count, read_opsets
from foxfire.graph.schemas import check_node, find_schema
from foxfire.graph.tensors import TensorReader
from foxfire.graph.writer import value_info, write_node
from foxfire.limits import LIMITS
from foxfire.operators.record import operator_of
from foxfire.passes.driver import Replacement, Rewriter, rule


class _Instance(Copier):
    """Copies a body, with the caller's attributes in place of the references to them."""

    def __init__(self, values: Mapping[ir.Value, ir.Value | None], attributes: Mapping[str, ir.Attr]) -> None:
        super().__init__(values)
        self._attributes = attributes

    def attribute(self, original: ir.Attr) -> ir.Attr | None:
        if original.ref_attr_name is None:
            return super().attribute(original)
        given = self._attributes.get(original.ref_attr_name)
        if given is None or given.value is None:
            return None
        return Copier().attribute(ir.Attr(original.name, given.type, given.value))


def _instantiate(
    body: ir.Graph, inputs: Sequence[ir.Value | None], attributes: Mapping[str, ir.Attr]
) -> list[ir.Value | None]:
    padded = [*inputs, *[None] * (len(body.inputs) - len(inputs))]
    instance = _Instance(dict(zip(body.inputs, padded, strict=True)), attributes)
    for value in body.initializers.values():
        instance.value(value)
    for node in needed_nodes(body, body.outputs):
        instance.node(node)
    return [instance.values[value] for value in body.outputs]


def _call(function: ir.Function, node: ir.Node, defaults: Mapping[str, ir.Attr]) -> list[ir.Value | None]:
    for what, given, own in (("inputs", node.inputs, function.inputs), ("outputs", node.outputs, function.outputs)):
        if len(given) > len(own):
            raise FoxfireError(Status.INVALID_MODEL, f"expected at most {len(own)} {what}, got {len(given)}")
    return _instantiate(function.graph, node.inputs, {**defaults, **node.attributes})


@rule()
def _inline_function(node: ir.Node, rewriter: Rewriter) -> Replacement:
    """A call of one of the model's functions -> its body."""
    function = rewriter.function.model.functions.get(node.op_identifier())
    if function is None:
        if not subgraphs(node):  # The loader could not know the types of what functions return.
            check_node(node, rewriter.opset(node))
        return None
    return _call(function, node, function.attributes)


@rule()
def expand_operator(node: ir.Node, rewriter: Rewriter) -> Replacement:
    """An operator without a kernel -> the body that the standard gives it."""
    opset = rewriter.opset(node)
    return None if operator_of(node).kernel(opset) else expansion(node, rewriter.function)


def expansion(node: ir.Node, function: Function) -> list[ir.Value | None] | None:
    """The outputs of the body that the standard gives an operator, if it gives one."""
    opset = function.opset(node)
    schema = find_schema(node.domain, node.op_type, opset)
    if schema is None or (proto := _standard_body(node, schema.source, opset)) is None:
        return None
    del proto.output[len(node.outputs) :]  # The body does not compute those that the node leaves out.
    tensors = TensorReader()
    opsets = {"": function.model.opset_imports.get("", opset)} | read_opsets(proto.opset_import)
    stated = (each.default_value for each in schema.source.attributes.values() if each.default_value.type)
    defaults = {each.name: read_attribute(each, tensors) for each in stated}
    return _call(GraphReader(tensors, opsets).read_function(proto), node, defaults)


def _standard_body(node: ir.Node, schema: onnx.defs.OpSchema, opset: int) -> onnx.FunctionProto | None:
    fixed = [each for each in schema.function_opset_versions if each <= opset]  # type: ignore[attr-defined]
    made = [each for each in schema.context_dependent_function_opset_versions if each <= opset]  # type: ignore[attr-defined]
    data = b""
    if fixed:
        data = schema.get_function_with_opset_version(max(fixed))  # type: ignore[attr-defined]
    elif made and all(value is None or value.type is not None for value in node.inputs):
        types = [
            value_info("", value.type if value else None, value.shape if value else None).type for value in node.inputs
        ]
        with contextlib.suppress(RuntimeError, ValueError):  # The standard has no body for these attributes.
            data = schema.get_context_dependent_function_with_opset_version(  # type: ignore[attr-defined]
                max(made), write_node(node).SerializeToString(), [each.SerializeToString() for each in types]
            )
    proto = onnx.FunctionProto.FromString(data)
    return proto if proto.node else None


@rule("Constant")
def lift_constant(node: ir.Node, rewriter: Rewriter) -> Replacement:
    """A Constant whose value was a function's attribute -> that value."""
    return constant(constant_of(list(node.attributes.values())))


@rule("If")
def take_branch(node: ir.Node, rewriter: Rewriter) -> Replacement:
    """If(constant) -> the nodes of the branch that it takes."""
    condition = small_constant(node.inputs[0])
    if condition is None or condition.size != 1:
        return None
    branch = node.attributes["then_branch" if condition.item() else "else_branch"].as_graph()
    return None if branch.inputs else _instantiate(branch, [], {})


def inline_functions(rewriter: Rewriter) -> None:
    if rewriter.function.model.functions:
        _check_calls(rewriter.function)
        rewriter.sweep([_inline_function, lift_constant])
        rewriter.function.model.functions.clear()


def _check_calls(function: Function) -> None:
    """Refuse functions that call themselves, or that would inline to too many nodes, before any is inlined."""
    functions = function.model.functions
    sizes: dict[ir.OperatorIdentifier, int] = {}

    def size(graph: ir.Graph, callers: tuple[ir.OperatorIdentifier, ...]) -> int:
        if len(callers) > LIMITS.max_nesting:
            raise too_deep()
        total = len(graph.initializers) if callers else 0
        for node in (node for each in all_graphs(graph) for node in each):
            if (called := node.op_identifier()) in callers:
                chain = " -> ".join(name for _, name, _ in (*callers[callers.index(called) :], called))
                raise FoxfireError(Status.INVALID_MODEL, f"function {node.op_type!r} calls itself: {chain}")
            if called in functions and called not in sizes:
                sizes[called] = size(functions[called].graph, (*callers, called))
            total += 1 + sizes.get(called, 0)
        return total

    check_node_count(size(function.graph, ()))
