"""Makes one product of those that project the same value into heads, such as attention's Q, K and V."""

import itertools
from collections import defaultdict
from typing import NamedTuple

import onnx_ir as ir

from foxfire.graph.building import Builder
from foxfire.graph.copying import copy_function
from foxfire.graph.function import Function, all_graphs, origins
from foxfire.passes import folding
from foxfire.passes.driver import Rewriter, has_one_reader, remove_dead_code

op = Builder(13)


class _Projection(NamedTuple):
    """`nodes` are the MatMul and, if there is a bias, its Add."""

    nodes: tuple[ir.Node, ...]
    weights: ir.Value
    bias: ir.Value | None
    columns: int


def _own_floats(value: ir.Value | None) -> tuple[int, ...]:
    """The shape of a float32 constant that nothing else reads, or ()."""
    if value is None or value.const_value is None or value.dtype != ir.DataType.FLOAT or not has_one_reader(value):
        return ()
    return tuple(value.const_value.shape.numpy())


def _reader(node: ir.Node, op_type: str) -> ir.Node | None:
    reader = node.outputs[0].consumers()[0] if has_one_reader(node.outputs[0]) else None
    return reader if reader and (reader.domain, reader.op_type, reader.graph) == ("", op_type, node.graph) else None


def _projection(node: ir.Node) -> _Projection | None:
    """Only a result that is reshaped next: any other could have had its reader fused into it."""
    if (node.domain, node.op_type) != ("", "MatMul") or len(shape := _own_floats(weights := node.inputs[1])) != 2:
        return None
    assert weights is not None
    add = _reader(node, "Add")
    bias = next((each for each in add.inputs if _own_floats(each) == shape[1:]), None) if add else None
    nodes = (node, add) if add and bias else (node,)
    return _Projection(nodes, weights, bias, shape[1]) if _reader(nodes[-1], "Reshape") else None


def _siblings(function: Function) -> list[list[_Projection]]:
    """Each list is in the order in which its results are made."""
    groups = defaultdict(list)
    for graph in all_graphs(function.graph):
        found = {each.nodes[-1]: each for each in map(_projection, graph) if each}
        for each in filter(None, map(found.get, graph)):
            groups[graph, each.nodes[0].inputs[0], _own_floats(each.weights)[0], len(each.nodes)].append(each)
    return [group for group in groups.values() if len(group) > 1]


def merge_projections(function: Function) -> Function:
    """x @ A + a, x @ B + b -> slices of x @ [A B] + [a b]; `function` itself if there are none such."""
    if function.model.opset_imports.get("", 0) < 7 or not _siblings(function):  # Add broadcast otherwise before.
        return function
    rewriter = Rewriter(copy_function(function))
    for group in _siblings(rewriter.function):
        parts = [op.MatMul(group[0].nodes[0].inputs[0], op.Concat(*(each.weights for each in group), axis=1))]
        if group[0].bias:
            parts.append(op.Add(parts[0], op.Concat(*(each.bias for each in group), axis=0)))
        ends = itertools.accumulate(each.columns for each in group)
        for each, end in zip(group, ends, strict=True):
            rewriter.replace(each.nodes[-1], op.Slice(parts[-1], [end - each.columns], [end], [-1]))
        for index, merged in enumerate(filter(None, map(ir.Value.producer, parts))):
            merged.meta["origins"] = tuple(name for each in group for name in origins(each.nodes[index]))
    rewriter.sweep([folding.fold_constants(folding.Budget(rewriter.function))])
    remove_dead_code(rewriter.function.graph)
    return rewriter.function
