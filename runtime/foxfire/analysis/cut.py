"""Cuts some nodes out of a graph, as a Function that takes what they read and gives what the others need."""

from collections.abc import Sequence

import onnx_ir as ir

from foxfire.graph.extract import extract
from foxfire.graph.function import Function, publish, reads
from foxfire.operators.kit.facts import Shapes


class Cuts:
    def __init__(self, function: Function, shapes: Shapes) -> None:
        self._function = function
        self._shapes = shapes
        self.reads = {node: reads(node) for node in function.graph}
        self._readers: dict[ir.Value, list[ir.Node]] = {}
        for node, values in self.reads.items():
            for value in values:
                self._readers.setdefault(value, []).append(node)

    def outputs(self, nodes: Sequence[ir.Node]) -> list[ir.Value]:
        inside, graph = set(nodes), self._function.graph
        outputs = [
            value
            for node in nodes
            for value in node.outputs
            if value.is_graph_output() or not inside.issuperset(self._readers.get(value, ()))
        ]
        if graph[-1] in inside:  # Some piece has to hand out the outputs that are inputs or constants.
            outputs += dict.fromkeys(value for value in graph.outputs if value.producer() is None)
        return outputs

    def cut(self, nodes: Sequence[ir.Node]) -> Function:
        return self.between(nodes, self.outputs(nodes))

    def between(self, nodes: Sequence[ir.Node], outputs: Sequence[ir.Value]) -> Function:
        inside = set(nodes)
        used = dict.fromkeys([*(value for node in nodes for value in self.reads[node]), *outputs])
        inputs = [value for value in used if value.producer() not in inside and value.const_value is None]
        piece = extract(self._function, nodes, inputs, outputs)
        for original, copy in zip(inputs, piece.graph.inputs, strict=True):
            if original.producer() is not None:
                self._declare(copy, original)
        return publish(piece.model, {}, as_written=piece.as_written)

    def _declare(self, copy: ir.Value, original: ir.Value) -> None:
        """A backend trusts its inputs' declarations, so at a cut they say only what the analysis found."""
        info = self._shapes[original]
        if info.dtype:
            copy.type = ir.TensorType(info.dtype)
        copy.shape = None if info.shape is None else ir.Shape(d if isinstance(d, int) else None for d in info.shape)
