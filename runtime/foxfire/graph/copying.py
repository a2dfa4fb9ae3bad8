"""Copies graphs. Tensors are shared, never copied."""

from collections.abc import Iterable, Mapping
from dataclasses import replace

import onnx_ir as ir

from foxfire.graph.function import Function


class Copier:
    """`values` maps each value to its copy. A value with no entry is read from outside, and stays as it is."""

    def __init__(self, values: Mapping[ir.Value, ir.Value | None] | None = None) -> None:
        self.values = dict(values or {})

    def value(self, original: ir.Value) -> ir.Value:
        copy = ir.Value(name=original.name, type=original.type, shape=original.shape, const_value=original.const_value)
        self.values[original] = copy
        return copy

    def attribute(self, original: ir.Attr) -> ir.Attr | None:
        return ir.AttrGraph(original.name, self.graph(original.value)) if type(original.value) is ir.Graph else original

    def node(self, original: ir.Node) -> ir.Node:
        copy = ir.Node(
            original.domain,
            original.op_type,
            [value and self.values.get(value, value) for value in original.inputs],
            [copied for each in original.attributes.values() if (copied := self.attribute(each)) is not None],
            overload=original.overload,
            outputs=[self.value(value) for value in original.outputs],
            version=original.version,
            name=original.name,
        )
        if original.meta:
            copy.meta.update(original.meta)
        return copy

    def graph(self, original: ir.Graph) -> ir.Graph:
        inputs = [self.value(value) for value in original.inputs]
        constants = [self.value(value) for value in original.initializers.values()]
        nodes = [self.node(node) for node in original]
        return ir.Graph(
            inputs,
            self.copies(original.outputs),
            nodes=nodes,
            initializers=constants,
            name=original.name,
            opset_imports=dict(original.opset_imports),
        )

    def copies(self, originals: Iterable[ir.Value]) -> list[ir.Value]:
        return [self.values.get(value) or value for value in originals]


def model_like(function: Function, graph: ir.Graph) -> ir.Model:
    """A model with another main graph."""
    model = function.model
    return ir.Model(
        graph,
        ir_version=model.ir_version,
        producer_name=model.producer_name,
        functions=list(model.functions.values()),
        metadata_props=dict(model.metadata_props),
    )


def copy_function(function: Function) -> Function:
    """A copy that may be edited until it is published."""
    model = model_like(function, Copier().graph(function.graph))
    return replace(function, model=model)
