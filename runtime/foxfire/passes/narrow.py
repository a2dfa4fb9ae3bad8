"""Computes only the position that is read.

A classifier keeps token 0 of its last layer, and a decoder the last token. The nodes that lead to such a Gather or
Slice and treat each position alone can work on that one position. They keep their ranks, with 1 on the narrowed axis.
"""

import heapq
import itertools
from typing import NamedTuple, TypeAlias

import numpy as np
import onnx_ir as ir

from foxfire.dtypes import Array
from foxfire.graph.axes import flow
from foxfire.graph.function import Function, all_graphs, constant, origins, small_constant
from foxfire.graph.names import Names
from foxfire.graph.schemas import check_node
from foxfire.graph.shapes import analyze, axes_of, slice_steps
from foxfire.graph.symbolic import Dim, exact_div, maximum, minimum, product, symbols_of
from foxfire.graph.tensors import constant_tensor, is_large
from foxfire.passes.driver import is_used

# Without one of these on the way, too little is saved.
_PRODUCTS = {"MatMul", "Gemm", "MatMulInteger", "QLinearMatMul", "MatMulNBits", "FusedGemm", "MatMulIntegerToFloat"}
# Their inputs spell out the axis's length, or are indices whose faults would go unseen.
_STAY_WHOLE = {"Expand", "Tile", "Slice", "Pad", "Resize", "Upsample", "CenterCropPad", "OneHot"} | {
    *("Gather", "GatherElements", "GatherND", "ArrayFeatureExtractor")
}
_LOOKED_AT = 48
_FIRST_OPSET = 11  # Gather takes negative indices.


class _Place(NamedTuple):
    """The positions are `length` long and lie on `axis`, which holds `outer` blocks of them."""

    axis: int
    length: Dim
    outer: Dim = 1


# For a narrowed node, where the positions are in each input that has them.
_Inputs = dict[int, _Place]
_Operand: TypeAlias = ir.Value | Array | None


def narrow(function: Function) -> None:
    """Edits the main graph of a Function that is not yet published."""
    graph = function.graph
    roots = [node for node in graph if node.op_type in ("Gather", "Slice") and _follows_product(node)]
    if not roots or graph.opset_imports.get("", 0) < _FIRST_OPSET:
        return
    narrower = _Narrower(function)
    for root in roots:
        narrower.narrow(root)


def _follows_product(root: ir.Node) -> bool:
    """A quick look, which spares most models the analysis of their shapes."""
    source = root.inputs[0]
    if root.domain or source is None or sum(use.node.op_type != "Shape" for use in source.uses()) > 1:
        return False
    values = [source]
    for value in itertools.islice(values, _LOOKED_AT):
        node = value.producer()
        if node is not None and node.op_type in _PRODUCTS:
            return True
        if node is not None and node.op_type not in _STAY_WHOLE and node.op_type != "Shape":
            values += [each for each in node.inputs if each and each.producer() and each not in values]
    return False


class _Narrower:
    def __init__(self, function: Function) -> None:
        self.graph, self.shapes = function.graph, analyze(function)
        self.names = Names()
        for graph in all_graphs(self.graph):
            named = (*graph.inputs, *graph.initializers.values(), *graph, *(v for node in graph for v in node.outputs))
            self.names.reserve(each.name for each in named)
        self.order = {node: position for position, node in enumerate(self.graph)}
        # The first value that has a dimension stays whole, and so does the first node with a guard.
        self.witnesses: dict[Dim, tuple[ir.Value, int]] = {}
        for value in (*self.graph.inputs, *(value for node in self.graph for value in node.outputs)):
            for axis, dim in enumerate(self.shape(value)):
                self.witnesses.setdefault(dim, (value, axis))
        self.guards = {guard.dim: node for node in reversed(self.graph) for guard in self.shapes.guards(node)}
        self.nonempty = [
            guard.dim + 1
            for node in self.graph
            if node.op_type == "Reshape"
            for guard in self.shapes.guards(node)
            if guard.kind == "nonnegative" and self.guards[guard.dim] is node
        ]

    def shape(self, value: ir.Value | None) -> tuple[Dim, ...]:
        return () if value is None else self.shapes[value].shape or ()

    def narrow(self, root: ir.Node) -> None:
        if (choice := self._choice(root)) is None:
            return
        place, position, rank = choice
        region = self._region(root, place, position)
        if not any(node.op_type in _PRODUCTS for node in region):
            return
        picked: dict[tuple[ir.Value, int], ir.Value] = {}
        for node, (output, inputs) in reversed(region.items()):
            for index, each in inputs.items():
                value = node.inputs[index]
                if value is not None and value.producer() not in region:
                    if (value, each.axis) not in picked:
                        picked[value, each.axis] = self._add(
                            node, "Gather", value, np.array([position], np.int64), axis=each.axis
                        )
                    node.replace_input_with(index, picked[value, each.axis])
            self._mend(node, output)
        self._become(root, "Gather", root.inputs[0], np.zeros((1,) * rank, np.int64), axis=place.axis)

    def _choice(self, root: ir.Node) -> tuple[_Place, int, int] | None:
        """The axis from which the node takes one position, that position, and the rank of it as an index."""
        if not self.shapes.has_rule(root) or self.shapes[root.outputs[0]].contents is not None:
            return None
        before, after = self.shape(root.inputs[0]), self.shape(root.outputs[0])
        if root.op_type == "Gather":
            (axis,), index = axes_of(root, self.shapes), small_constant(root.inputs[1])
            if index is None or index.size != 1 or before[axis] == 1:
                return None
            return _Place(axis, before[axis]), int(index.item()), index.ndim
        steps = slice_steps(root, self.shapes)
        cut = [axis for axis, dim in enumerate(before) if steps[axis] != (0, 1) or after[axis] != dim]
        if len(cut) != 1:
            return None
        (start, _), length, count = steps[cut[0]], before[cut[0]], after[cut[0]]
        if count != 1:  # A slice of an empty axis is empty where a Gather fails, so the model must refuse one anyway.
            is_one = count in (minimum(length, 1), length - maximum(length - 1, 0))
            if not is_one or all(exact_div(each, length) is None for each in self.nonempty):
                return None
        position = start if isinstance(start, int) else -1 if start == maximum(length - 1, 0) else None
        return None if position is None else (_Place(cut[0], length), position, 1)

    def _region(self, root: ir.Node, place: _Place, position: int) -> dict[ir.Node, tuple[_Place, _Inputs]]:
        """The nodes to narrow, last first. Each reader of a node is met before the node is."""
        region: dict[ir.Node, tuple[_Place, _Inputs]] = {}
        wanted: dict[tuple[ir.Node, int], _Place] = {}
        pending: dict[int, ir.Node] = {}
        heap: list[int] = []

        def want(node: ir.Node, inputs: _Inputs) -> None:
            for index, each in inputs.items():
                wanted[node, index] = each
                source = (value := node.inputs[index]) and value.producer()
                if source in self.order and self.order[source] not in pending:
                    pending[self.order[source]] = source
                    heapq.heappush(heap, -self.order[source])

        want(root, {0: place})
        while heap:
            node = pending[-heapq.heappop(heap)]
            places = {wanted.get(use) for use in node.outputs[0].uses() if not self._is_shape(use.node)}
            output = places.pop() if len(places) == 1 else None
            inputs = output and self._inputs(node, output, position)
            if output and inputs and all(self._can_pick(node.inputs[i], each, position) for i, each in inputs.items()):
                region[node] = output, inputs
                want(node, inputs)
        return region

    def _is_shape(self, node: ir.Node) -> bool:
        return (node.domain, node.op_type) == ("", "Shape") and node.graph is self.graph

    def _can_pick(self, value: ir.Value | None, place: _Place, position: int) -> bool:
        """Gather cannot pick from an axis that holds more, so a plain chain must lead up to where it was merged."""
        while value is not None and self.shape(value)[place.axis] != place.length:
            node = value.producer()
            if node is None or len(value.uses()) != 1 or len(inputs := self._inputs(node, place, position) or {}) != 1:
                return False
            ((index, place),) = inputs.items()
            value = node.inputs[index]
        return value is not None and not (value.const_value is not None and is_large(value.const_value.shape.numpy()))

    def _inputs(self, node: ir.Node, output: _Place, position: int) -> _Inputs | None:
        """None if the node must stay whole."""
        result, dim = node.outputs[0], self.shape(node.outputs[0])[output.axis]
        if node.op_type in _STAY_WHOLE or result.is_graph_output() or any(map(is_used, node.outputs[1:])):
            return None
        is_first = not isinstance(output.length, int) and self.witnesses[output.length][0] is result
        if is_first or not self.shapes.has_rule(node):
            return None
        if (node.domain, node.op_type) == ("", "Reshape"):
            return self._before_reshape(node, output)
        axes, inputs = flow(node, self.shapes), dict[int, _Place]()
        label = axes.outputs[0][output.axis] if axes.outputs and output.axis < len(axes.outputs[0]) else None
        for index, value in enumerate(node.inputs):
            for axis in axes.input_axes(index, label) if value is not None else ():
                own = self.shape(value)[axis]
                if own == dim:
                    inputs[index] = output._replace(axis=axis)
                elif own != 1:  # It may broadcast, and then only its ends are certain to be there.
                    if position not in (0, -1) or dim != output.length or self._has_own_guard(node, dim, own):
                        return None
                    inputs[index] = _Place(axis, own)
        return inputs

    def _has_own_guard(self, node: ir.Node, *lengths: Dim) -> bool:
        """Whether narrowing the node would lose the only check that its inputs' lengths agree."""
        guards = (guard.dim for guard in self.shapes.guards(node))
        return any(self.guards[each] is node and symbols_of(each) <= symbols_of(*lengths) for each in guards)

    def _before_reshape(self, node: ir.Node, output: _Place) -> _Inputs | None:
        before, after = self.shape(node.inputs[0]), self.shape(node.outputs[0])
        target = node.inputs[1] and self.shapes[node.inputs[1]].contents
        if (
            not target
            or 0 in after
            or (after[output.axis] != output.length and not isinstance(target[output.axis], int))
        ):
            return None
        for axis, dim in enumerate(before):
            outer = exact_div(product(after[: output.axis]) * output.outer, product(before[:axis]))
            # The first axis is narrowed to 1, and so cannot be the source of a 0 elsewhere in the target.
            is_copied = target[axis : axis + 1] == (0,) and (axis != output.axis or dim != after[axis])
            if outer is not None and exact_div(dim, outer * output.length) is not None and not is_copied:
                return {0: _Place(axis, output.length, outer)}
        return None

    def _mend(self, node: ir.Node, output: _Place) -> None:
        """Make the node's target shape, and the nodes that read its result's shape, fit the narrowed axis."""
        result, shape = node.outputs[0], self.shape(node.outputs[0])
        mask = np.arange(len(shape)) == output.axis
        for value in node.outputs:
            value.shape = None
        if node.op_type == "Reshape" and node.inputs[1] is not None:
            narrowed = exact_div(shape[output.axis], output.length)
            if isinstance(narrowed, int):  # Otherwise the entry is -1 or 0, and stays right.
                node.replace_input_with(
                    1, self._add(node, "Where", mask, np.array([narrowed], np.int64), node.inputs[1])
                )
        for reader in [use.node for use in result.uses() if self._is_shape(use.node)]:
            length: _Operand
            if isinstance(output.length, int):
                length = np.array([output.length], np.int64)
            else:
                witness, axis = self.witnesses[output.length]
                length = self._add(reader, "Gather", self._add(reader, "Shape", witness), np.array([axis], np.int64))
            start, end = reader.attributes.get_int("start", 0), reader.attributes.get_int("end")
            part = {name: each.as_int() for name, each in reader.attributes.items()}
            self._become(reader, "Where", mask[start:end], length, self._add(reader, "Shape", result, **part))

    def _add(self, reader: ir.Node, op_type: str, *inputs: _Operand, **attributes: int) -> ir.Value:
        """The result of a new node, which counts as a part of `reader`."""
        name = self.names.fresh(f"{origins(reader)[0]}/{op_type}")
        node = ir.Node("", op_type, [], outputs=[ir.Value(name=name)], name=name)
        node.meta["origins"] = origins(reader)
        self.graph.insert_before(reader, node)
        self._become(node, op_type, *inputs, **attributes)
        check_node(node, self.graph.opset_imports[""])
        return node.outputs[0]

    def _become(self, node: ir.Node, op_type: str, *inputs: _Operand, **attributes: int) -> None:
        """Change a node in place, so that what the analysis found of its result stays true."""
        node.op_type, node.version = op_type, None
        node.attributes.clear()
        node.attributes.update({name: ir.AttrInt64(name, number) for name, number in attributes.items()})
        node.resize_inputs(len(inputs))
        for index, given in enumerate(inputs):
            if isinstance(given, np.ndarray):
                given = constant(constant_tensor(given), self.names.fresh(f"{node.name}/{index}"))
                self.graph.initializers.add(given)
            node.replace_input_with(index, given)
