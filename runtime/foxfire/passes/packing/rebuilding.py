"""Builds a graph again, with its partial values packed: 1 on the axis of the rows, and the tokens on the other."""

import functools
from collections.abc import Mapping

import numpy as np
import onnx_ir as ir

from foxfire.analysis.padding.conditions import Layout
from foxfire.analysis.padding.proof import Proof, Spread, is_free_reshape
from foxfire.analysis.padding.recipe import Indices
from foxfire.graph.building import Builder
from foxfire.graph.function import origins, reads, subgraphs
from foxfire.graph.symbolic import Dim
from foxfire.operators.record import PRIVATE, operator_of
from foxfire.operators.traits import Trait
from foxfire.passes.driver import with_inputs

op, private = Builder(23), Builder(1, PRIVATE)


class Rebuilder:
    """Each value gets a `padded` form, and each partial one a packed form too. Only what is read is later kept.

    `given` has the new graph's inputs and constants. Where a padded form is made from a packed one, its dropped
    positions hold other tokens' numbers.
    """

    def __init__(self, proof: Proof, given: Mapping[ir.Value, ir.Value], indices: Indices[ir.Value]) -> None:
        self._proof, self._batch, self._indices = proof, proof.batch, indices
        self.padded = dict(given)
        self._packed: dict[ir.Value, ir.Value] = {}
        self._packings: dict[tuple[ir.Value, Spread], ir.Value] = {}
        sizes = op.Shape(given[proof.mask])
        self._sizes = [op.Gather(sizes, [axis]) for axis in range(2)]
        self._places = op.Reshape(indices.places, sizes)
        self._rows = op.Div(indices.tokens, self._sizes[1])
        self._positions = op.Sub(indices.tokens, op.Mul(self._rows, self._sizes[1]))
        for node in self._batch.function.graph:
            is_spoiled = any(proof.states[value].is_spoiled for value in node.outputs if value in proof.states)
            if not is_spoiled and not subgraphs(node):
                self._rebuild(node)
                made = (forms[each] for forms in (self.padded, self._packed) for each in node.outputs if each in forms)
                _mark_origin(list(made), node)

    def _rebuild(self, node: ir.Node) -> None:
        proof = self._proof
        if operator_of(node).has(Trait.MEASUREMENT) and any(value in proof.states for value in reads(node)):
            self.padded[node.outputs[0]] = self._measured(node.outputs[0])
            return
        copy = with_inputs(node, [value and self.padded[value] for value in node.inputs])
        self.padded.update(zip(node.outputs, copy.outputs, strict=True))
        if node in proof.plain:
            self._packed[node.outputs[0]] = self._attention(node)
        elif node in proof.operands:
            self._packed.update(zip(node.outputs, self._on_tokens(node), strict=True))
        for value in node.outputs:
            if (layout := proof.layout(value)) is None:
                continue
            if value not in self._packed:  # An attention that needs each token in its place.
                self._packed[value] = self._pack(value, layout)
            elif proof.states[value].blanked_by is None:
                self.padded[value] = self._unpack(value, layout)

    def _measured(self, shape: ir.Value) -> ir.Value:
        """A Shape's or a Size's result, from the mask's shape."""

        def size(dim: Dim) -> ir.Value:
            number, axes = self._batch.factors(dim) or (0, ())
            return functools.reduce(op.Mul, [self._sizes[axis] for axis in axes], op.Identity([number]))

        sizes = op.Concat(np.zeros(0, np.int64), *map(size, self._batch.shapes[shape].contents or ()), axis=0)
        return sizes if self._batch.shape(shape) else op.Squeeze(sizes)

    def _attention(self, node: ir.Node) -> ir.Value:
        parts = [value for value in node.inputs[:3] if value is not None]
        heads, kv_heads = (self._batch.shape(value)[1] for value in parts[:2])
        scoring = {name: each for name, each in node.attributes.items() if name in ("scale", "softcap", "zeroes_nan")}
        packed = [self._packed[value] for value in parts]
        return private.PackedAttention(*packed, self._indices.offsets, heads=heads, kv_heads=kv_heads, **scoring)

    def _on_tokens(self, node: ir.Node) -> list[ir.Value]:
        spreads, inputs = self._proof.operands[node], []
        for index, value in enumerate(node.inputs):
            inputs.append(value and (self._operand(value, spreads[index]) if index in spreads else self.padded[value]))
        if is_free_reshape(node):
            layout = self._proof.layout(node.outputs[0])
            assert layout is not None
            target = list(self._batch.shape(node.outputs[0]))
            target[layout.rows] = 1
            target[layout.positions] = -1
            return [op.Reshape(inputs[0], target)]
        return list(with_inputs(node, inputs).outputs)

    def _operand(self, value: ir.Value, spread: Spread) -> ir.Value:
        if value in self._packed:
            return self._packed[value]
        if (value, spread) not in self._packings:
            self._packings[value, spread] = self._at_tokens(value, spread)
        return self._packings[value, spread]

    def _at_tokens(self, value: ir.Value, spread: Spread) -> ir.Value:
        rows, positions, axis = spread
        if rows is None:
            return op.Gather(self.padded[value], self._positions, axis=axis)
        if positions is not None:
            return self._pack(value, Layout(rows, positions))
        order = list(range(len(self._batch.shape(value))))
        order[rows], order[axis] = axis, rows
        return op.Transpose(op.Gather(self.padded[value], self._rows, axis=rows), perm=order)

    def _pack(self, value: ir.Value, layout: Layout) -> ir.Value:
        if layout.is_merged:
            return op.Gather(self.padded[value], self._indices.tokens, axis=layout.rows)
        return self._looked_up(value, layout, self.padded[value], op.Unsqueeze(self._indices.tokens, [0]))

    def _unpack(self, value: ir.Value, layout: Layout) -> ir.Value:
        if layout.is_merged:
            return op.Gather(self._packed[value], op.Reshape(self._places, [-1]), axis=layout.rows)
        return self._looked_up(value, layout, self._packed[value], self._places)

    def _looked_up(self, value: ir.Value, layout: Layout, form: ir.Value, indices: ir.Value) -> ir.Value:
        """Take the two axes of one form of `value` as one, and put those of the `indices` in their place."""
        order = [*layout, *(axis for axis in range(len(self._batch.shape(value))) if axis not in layout)]
        table = op.Reshape(op.Transpose(form, perm=order), [-1, *self._others(value, layout)])
        return op.Transpose(op.Gather(table, indices), perm=np.argsort(order).tolist())

    def _others(self, value: ir.Value, layout: Layout) -> list[Dim]:
        return [dim for axis, dim in enumerate(self._batch.shape(value)) if axis not in layout]


def _mark_origin(values: list[ir.Value], source: ir.Node) -> None:
    """Errors and traces name the model's own node."""
    while values:
        node = values.pop().producer()
        if node is not None and "origins" not in node.meta:
            node.meta["origins"] = origins(source)
            values += reads(node)
