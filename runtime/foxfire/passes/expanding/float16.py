"""Keeps float16 values in float32 on their way from one computing node to the next.

An operator computes float16 in float32 and rounds its result. But a square need not fit float16 although the root of
its mean does, so a normalisation that is spelled out would overflow. Hence only what leaves a chain of arithmetic is
rounded, as in ONNX Runtime. Weights stay float16, behind a Cast that a backend may look through.
"""

import onnx_ir as ir

from foxfire.graph.building import Builder
from foxfire.graph.function import all_graphs, small_constant, values_of
from foxfire.operators.record import never_fails, operator_of
from foxfire.operators.traits import Trait
from foxfire.passes.driver import Replacement, Rewriter, is_operator, with_inputs

_HALF, _SINGLE = ir.DataType.FLOAT16, ir.DataType.FLOAT
_COMPUTING = (Trait.ELEMENTWISE, Trait.REDUCTION, Trait.NORMALIZATION, Trait.CUMULATIVE, Trait.PRODUCT, Trait.WINDOW)

op = Builder(13)


def carry_float32(rewriter: Rewriter) -> None:
    graphs = list(all_graphs(rewriter.function.graph))
    _complete_types([value for graph in graphs for value in values_of(graph)], rewriter)
    nodes = [node for graph in graphs for node in graph if _takes_float16(node)]
    nodes = _without_those_that_make_weights(nodes)
    computed_with = _values_computed_with(nodes)
    unrounded: dict[ir.Value, ir.Value] = {}
    replacements: dict[ir.Node, Replacement] = {}
    for node in nodes:
        halves = [value for value in node.inputs if value is not None and value.dtype == _HALF]
        continues_chain = any(value in unrounded for value in halves)
        leads_on = not computed_with.isdisjoint(node.outputs)
        if _moves(node):  # Never at the price of widening a table or a cache.
            moved = halves[:1] if _is_idle_cast(node) else halves
            is_cheap = all(value in unrounded or small_constant(value) is not None for value in moved)
            widens = continues_chain and leads_on and is_cheap
        else:
            widens = _computes(node) and (continues_chain or (leads_on and not _widens_exactly(node)))
        if widens:
            replacements[node] = _in_float32(node, unrounded)
    rewriter.replace_together(replacements)


def _complete_types(values: list[ir.Value], rewriter: Rewriter) -> None:
    """The loader does not know the types after a subgraph or an operator without a schema, but the analysis may."""
    if any(value.dtype == _HALF for value in values):
        for value in values:
            if value.type is None and (dtype := rewriter.shapes[value].dtype) is not None:
                value.type = ir.TensorType(dtype)


def _takes_float16(node: ir.Node) -> bool:
    """An input whose type is unknown could not be widened with the others."""
    dtypes = {value.dtype for value in node.inputs if value is not None}
    return _HALF in dtypes and None not in dtypes


def _in_float32(node: ir.Node, unrounded: dict[ir.Value, ir.Value]) -> list[ir.Value]:
    """The outputs in their own types. Their float32 forms are added to `unrounded`."""

    def widened(value: ir.Value | None) -> ir.Value | None:
        if value is None or value.dtype != _HALF:
            return value
        return unrounded.get(value) or op.Cast(value, to=_SINGLE)

    inputs = [widened(value) for value in node.inputs]
    results = [op.Identity(inputs[0])] if _is_idle_cast(node) else list(with_inputs(node, inputs).outputs)
    for index, value in enumerate(node.outputs):
        if value.dtype == _HALF:
            unrounded[value] = results[index]
            results[index] = op.Cast(results[index], to=_HALF)
    return results


def _values_computed_with(nodes: list[ir.Node]) -> set[ir.Value | None]:
    """Those that reach a computing node, perhaps after being moved about."""
    values: set[ir.Value | None] = set()
    for node in reversed(nodes):
        if _computes(node) or (_moves(node) and not values.isdisjoint(node.outputs)):
            values.update(node.inputs)
    return values


def _moves(node: ir.Node) -> bool:
    is_movement = operator_of(node).has(Trait.MOVEMENT, Trait.RESAMPLING) or is_operator(node, "Dropout")
    return (is_movement or _is_idle_cast(node)) and node.outputs[0].dtype == _HALF


def _is_cast(node: ir.Node) -> bool:
    return Trait.CONVERSION | Trait.ELEMENTWISE in operator_of(node).traits


def _is_idle_cast(node: ir.Node) -> bool:
    """Exporters write one for each `x.to(dtype)`, even where x has that type."""
    return _is_cast(node) and all(value is not None and value.dtype == _HALF for value in (*node.inputs, *node.outputs))


def _computes(node: ir.Node) -> bool:
    """A comparison, a cast to an integer and an output's own cast see the rounded value that the model names."""
    record = operator_of(node)
    if record.has(Trait.CONVERSION):
        return _widens_exactly(node) and bool(node.outputs[0].uses())
    if _moves(node) or is_operator(node, "BitCast"):
        return False
    is_arithmetic = record.has(*_COMPUTING) or is_operator(node, "Einsum")
    return is_arithmetic and not node.domain and not record.has(Trait.ROUNDING) and node.outputs[0].dtype == _HALF


def _widens_exactly(node: ir.Node) -> bool:
    return _is_cast(node) and node.outputs[0].dtype in (_SINGLE, ir.DataType.DOUBLE)


def _without_those_that_make_weights(nodes: list[ir.Node]) -> list[ir.Node]:
    """What is made of a large constant is folded at load, and should stay as small as that is."""
    made: set[ir.Value] = set()
    others = []
    for node in nodes:
        variables = [value for value in node.inputs if value is not None and small_constant(value) is None]
        of_weights = variables and all(value.const_value is not None or value in made for value in variables)
        if of_weights and never_fails(node):
            made.update(node.outputs)
        else:
            others.append(node)
    return others
