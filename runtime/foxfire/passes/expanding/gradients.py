"""Turns each Gradient node into the ordinary nodes that compute it.

Gradient names the values that it differentiates, and brings other values for them. So first the nodes between those
names are copied onto its inputs, and it becomes a node whose inputs are the copies of y and of the xs.
Then that node walks from y to the xs, and applies each operator's derivative.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

import onnx_ir as ir

from foxfire.errors import FoxfireError, Status
from foxfire.graph.copying import Copier, copy_function
from foxfire.graph.function import Function, origins, reads, values_of
from foxfire.operators.kit.facts import Shapes
from foxfire.operators.kit.gradients import GradientSite, op
from foxfire.operators.record import TRAINING, operator_of
from foxfire.passes.driver import Replacement, Rewriter, Rule, is_used, remove_dead_code, rule
from foxfire.passes.expanding import inlining
from foxfire.passes.simplifying import no_ops

_REWIRED = "ai.foxfire.rewired"


def expand_gradients(function: Function) -> Function:
    """`function` without the Gradient nodes of its main graph."""
    if not any(_is_gradient(node, TRAINING) for node in function.graph):
        return function
    rewriter = Rewriter(copy_function(function))
    graph = rewriter.function.graph
    own_outputs = len(graph.outputs)
    gradients = {str(node.name): node for node in graph if _is_gradient(node, TRAINING)}
    # As outputs, the named values outlive rewrites, even if nothing else reads them.
    wanted = {name for node in gradients.values() for name in _names(node)}
    graph.outputs.extend(value for value in values_of(graph) if value.name in wanted)
    positions = {str(value.name): index for index, value in enumerate(graph.outputs)}
    remove_dead_code(graph)
    inlining.inline_functions(rewriter)
    rewriter.sweep([_rewire(positions)])
    while len(graph.outputs) > own_outputs:
        graph.outputs.pop()
    remove_dead_code(graph)

    @rule()
    def decompose(node: ir.Node, rewriter: Rewriter) -> Replacement:
        """A copied operator that has no derivative of its own -> simpler ones."""
        if origins(node)[0] not in gradients or operator_of(node).gradient:
            return None
        define = operator_of(node).definition
        return define(node, rewriter.opset(node)) if define else inlining.expansion(node, rewriter.function)

    # A gradient of a gradient takes a round for each order.
    while any(_is_gradient(node, _REWIRED) for node in graph):
        rewriter.sweep([inlining.lift_constant, inlining.take_branch, no_ops.resolve_cast, decompose])
        if not rewriter.sweep([_backward]):
            break
    return rewriter.function


def _is_gradient(node: ir.Node, domain: str) -> bool:
    return (node.domain, node.op_type) == (domain, "Gradient")


def _names(node: ir.Node) -> list[str]:
    """The xs, the zs, and last y."""
    attributes = node.attributes
    return [*attributes.get_strings("xs", ()), *attributes.get_strings("zs", ()), attributes.get_string("y", "")]


def _rewire(positions: Mapping[str, int]) -> Rule:
    @rule("Gradient", domain=TRAINING)
    def rewire(node: ir.Node, rewriter: Rewriter) -> Replacement:
        graph, names, x_count = rewriter.function.graph, _names(node), len(node.attributes["xs"].value)
        if node.graph is not graph:
            raise FoxfireError(Status.UNSUPPORTED_OPERATOR, "it is supported only in the main graph")
        if missing := [name for name in names if name not in positions]:
            raise FoxfireError(Status.INVALID_MODEL, f"the main graph has no value named {missing[0]!r}")
        if not len(node.inputs) == len(set(names[:-1])) == len(names) - 1 or len(node.outputs) > x_count:
            message = f"expected an input for each of {names[:-1]}, all different, and at most {x_count} outputs"
            raise FoxfireError(Status.INVALID_MODEL, message)
        *sources, y = (graph.outputs[positions[name]] for name in names)
        # One value may be given for two names, and each has its own gradient.
        copier = Copier({source: op.Identity(given) for source, given in zip(sources, node.inputs, strict=True)})
        for each in _between(y, sources):
            if _is_gradient(each, TRAINING):
                raise FoxfireError(Status.INVALID_MODEL, f"its y depends on {each.name!r}, which does not precede it")
            copier.node(each)
        inputs = copier.copies([y, *sources[: len(node.outputs)]])
        return ir.node("Gradient", inputs, domain=_REWIRED, version=1, num_outputs=len(node.outputs))

    return rewire


def _between(y: ir.Value, sources: Sequence[ir.Value]) -> Iterator[ir.Node]:
    """The nodes that compute `y` if `sources` are given, in an order in which they can run."""
    known, seen = set(sources), set()
    stack: list[ir.Value | ir.Node] = [y]
    while stack:
        item = stack.pop()
        if isinstance(item, ir.Node):
            yield item
        elif item not in known and (node := item.producer()) is not None and node not in seen:
            seen.add(node)
            stack += [node, *reads(node)]


@rule("Gradient", domain=_REWIRED)
def _backward(node: ir.Node, rewriter: Rewriter) -> Replacement:
    shapes = rewriter.shapes
    y, *xs = reads(node)
    nodes = list(_between(y, xs))
    if not all(value in shapes.infos for each in nodes for value in each.outputs):
        return None  # It depends on a gradient that this sweep has just made.
    varying = {x for x, result in zip(xs, node.outputs, strict=True) if is_used(result)}
    if not all(_is_real(value, shapes) for value in (y, *varying)):
        raise FoxfireError(Status.UNSUPPORTED_DATATYPE, "its y and xs must be tensors of a floating-point type")
    for each in nodes:
        if not varying.isdisjoint(reads(each)):
            varying.update(value for value in each.outputs if _is_real(value, shapes))
    parts: dict[ir.Value, list[ir.Value]] = defaultdict(list)
    parts[y].append(_filled(y, 1.0))
    for each in reversed(nodes):
        if not any(value in parts and value in varying for value in each.outputs):
            continue
        derivative = operator_of(each).gradient
        if derivative is None:
            label = str(each.name).rpartition("/")[2]
            raise FoxfireError(Status.UNSUPPORTED_OPERATOR, f"node {label!r} ({each.op_type}) has no gradient")
        site = GradientSite(each, rewriter.opset(each), shapes, [_total(value, parts) for value in each.outputs])
        for value, part in zip(each.inputs, derivative(site), strict=False):
            if value in varying and part is not None:
                parts[value].append(part)
    return [_total(x, parts) if x in varying else None for x in xs]


def _is_real(value: ir.Value, shapes: Shapes) -> bool:
    dtype = shapes[value].dtype or value.dtype
    return dtype is None or dtype.is_floating_point()


def _filled(like: ir.Value, number: float) -> ir.Value:
    return op.Expand(op.CastLike(number, like), op.Shape(like))


def _total(value: ir.Value, parts: Mapping[ir.Value, list[ir.Value]]) -> ir.Value:
    """The gradient of a value is the sum of what each of its readers sends back."""
    first, *others = parts.get(value) or [_filled(value, 0.0)]
    return op.Sum(first, *others) if others else first
