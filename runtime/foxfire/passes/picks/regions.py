"""Finds the nodes before a pick that can work on its one position."""

import heapq
import itertools
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import TypeAlias

import onnx_ir as ir

from foxfire.analysis.axes import flow
from foxfire.graph.function import small_constant
from foxfire.graph.symbolic import Dim, exact_div, lower_bound, maximum, minimum, product, symbols_of
from foxfire.graph.tensors import is_large
from foxfire.operators.kit.facts import Shapes
from foxfire.operators.kit.parameters import axes_of, slice_steps
from foxfire.operators.record import inputs_with, is_matrix_product, is_random, operator_of
from foxfire.operators.traits import Role, Trait
from foxfire.passes.driver import is_operator, is_used

_VALUES_LOOKED_AT = 48


@dataclass(frozen=True)
class Positions:
    """Where a value keeps the positions: `length` of them lie on `axis`, which holds `outer` such blocks."""

    axis: int
    length: Dim
    outer: Dim = 1


# By the index of each of a node's inputs that has the positions.
InputPositions: TypeAlias = dict[int, Positions]


@dataclass(frozen=True)
class Pick:
    """`node` takes `position` from its input, as a Gather with an index of `index_rank` would."""

    node: ir.Node
    source: Positions
    position: int
    index_rank: int


@dataclass(frozen=True)
class Member:
    node: ir.Node
    inputs: InputPositions
    result: Positions


@dataclass(frozen=True)
class Region:
    """`witnesses` gives each dimension a value outside the region, and an axis of it, that has that length."""

    pick: Pick
    members: list[Member]
    witnesses: Mapping[Dim, tuple[ir.Value, int]]


def may_follow_product(node: ir.Node) -> bool:
    """A quick look at whether a node could be a pick worth moving, which spares most models an analysis."""
    source = node.inputs[0] if is_operator(node, "Gather", "Slice") else None
    if source is None or sum(not is_operator(use.node, "Shape") for use in source.uses()) > 1:
        return False
    values = [source]
    for value in itertools.islice(values, _VALUES_LOOKED_AT):
        earlier = value.producer()
        if earlier is None or _needs_all_positions(earlier) or operator_of(earlier).has(Trait.MEASUREMENT):
            continue
        if is_matrix_product(earlier):
            return True
        values += [each for each in earlier.inputs if each and each.producer() and each not in values]
    return False


def _needs_all_positions(node: ir.Node) -> bool:
    """Its inputs spell out lengths or are indices whose faults would go unseen, or it would draw other numbers."""
    if is_operator(node, "Reshape"):  # Its target is mended.
        return False
    return bool(inputs_with(node, Role.SIZES, Role.INDICES)) or is_random(node)


def shape_readers(value: ir.Value) -> list[ir.Node]:
    """The Shape nodes of the value's own graph. They do not keep it whole, since their results can be mended."""
    return [reader for reader in value.consumers() if is_operator(reader, "Shape") and reader.graph is value.graph]


class RegionFinder:
    """Valid until the graph changes."""

    def __init__(self, graph: ir.Graph, shapes: Shapes) -> None:
        self.shapes = shapes
        self._nodes = list(graph)
        self._order = {node: number for number, node in enumerate(graph)}
        # The first value that has a dimension stays whole, and so does the first node that checks a condition.
        self._witnesses: dict[Dim, tuple[ir.Value, int]] = {}
        for value in (*graph.inputs, *(value for node in graph for value in node.outputs)):
            for axis, dim in enumerate(self._shape(value)):
                self._witnesses.setdefault(dim, (value, axis))
        self._first_to_check = {guard.dim: node for node in reversed(graph) for guard in shapes.guards(node)}

    def region_before(self, node: ir.Node) -> Region | None:
        """None unless the node is a pick, and moving it makes a product smaller."""
        if not self.shapes.has_rule(node) or self.shapes[node.outputs[0]].contents is not None:
            return None
        pick = self._as_gather(node) if node.op_type == "Gather" else self._as_slice(node)
        if pick is None or pick.source.length == 1:
            return None
        members = self._members(pick)
        if not any(is_matrix_product(member.node) for member in members):
            return None
        return Region(pick, members, self._witnesses)

    def _shape(self, value: ir.Value | None) -> tuple[Dim, ...]:
        return () if value is None else self.shapes[value].shape or ()

    def _as_gather(self, node: ir.Node) -> Pick | None:
        index = small_constant(node.inputs[1])
        if index is None or index.size != 1:
            return None
        (axis,) = axes_of(node, self.shapes)
        return Pick(node, Positions(axis, self._shape(node.inputs[0])[axis]), int(index.item()), index.ndim)

    def _as_slice(self, node: ir.Node) -> Pick | None:
        before, after = self._shape(node.inputs[0]), self._shape(node.outputs[0])
        steps = slice_steps(node, self.shapes)
        cut = [axis for axis, dim in enumerate(before) if steps[axis] != (0, 1) or after[axis] != dim]
        if len(cut) != 1:
            return None
        (axis,) = cut
        (start, _), length, count = steps[axis], before[axis], after[axis]
        last = maximum(length - 1, 0)
        # A slice of an empty axis is empty, where a Gather fails.
        is_one_unless_empty = count in (minimum(length, 1), length - last)
        if count != 1 and not (is_one_unless_empty and self._is_never_empty(length)):
            return None
        if isinstance(start, int):
            return Pick(node, Positions(axis, length), start, 1)
        return Pick(node, Positions(axis, length), -1, 1) if start == last else None

    def _is_never_empty(self, length: Dim) -> bool:
        """Whether the model refuses a length of 0, as a Reshape does that keeps this axis and has a -1 to fill."""
        for node in self._nodes:
            if is_operator(node, "Reshape") and self.shapes.has_rule(node) and -1 in (target := self._target(node)):
                axes = zip(self._shape(node.inputs[0]), target, strict=False)
                if any(dim == length and entry in (0, length) for dim, entry in axes):
                    return True
        return lower_bound(length) > 0

    def _target(self, reshape: ir.Node) -> tuple[Dim, ...]:
        target = reshape.inputs[1]
        return () if target is None else self.shapes[target].contents or ()

    def _members(self, pick: Pick) -> list[Member]:
        """Walks backwards, so that all the readers of a node have been decided when it is met."""
        members: list[Member] = []
        wanted: dict[tuple[ir.Node, int], Positions] = {}
        met: set[ir.Node] = set()
        latest_first: list[int] = []

        def want(reader: ir.Node, inputs: InputPositions) -> None:
            for index, positions in inputs.items():
                wanted[reader, index] = positions
                value = reader.inputs[index]
                source = None if value is None else value.producer()
                if source is not None and source not in met:
                    met.add(source)
                    heapq.heappush(latest_first, -self._order[source])

        want(pick.node, {0: pick.source})
        while latest_first:
            node = self._nodes[-heapq.heappop(latest_first)]
            if (result := _what_all_readers_want(node.outputs[0], wanted)) is None:
                continue
            inputs = self._input_positions(node, result, pick)
            if inputs and all(self._can_be_picked(node.inputs[index], each, pick) for index, each in inputs.items()):
                members.append(Member(node, inputs, result))
                want(node, inputs)
        return members[::-1]

    def _can_be_picked(self, value: ir.Value | None, positions: Positions, pick: Pick) -> bool:
        """Gather cannot pick from an axis that holds more, so a plain chain must lead up to where it was merged."""
        while value is not None and self._shape(value)[positions.axis] != positions.length:
            node = value.producer()
            if node is None or value is not node.outputs[0] or len(value.uses()) != 1:
                return False
            inputs = self._input_positions(node, positions, pick)
            if len(inputs) != 1:
                return False
            ((index, positions),) = inputs.items()
            value = node.inputs[index]
        return value is not None and not (value.const_value is not None and is_large(value.const_value.shape.numpy()))

    def _input_positions(self, node: ir.Node, result: Positions, pick: Pick) -> InputPositions:
        """Empty if the node must stay whole."""
        if self._stays_whole(node, result):
            return {}
        if is_operator(node, "Reshape"):
            return self._before_reshape(node, result)
        axes, dim = flow(node, self.shapes), self._shape(node.outputs[0])[result.axis]
        label = axes.output_label(0, result.axis)
        inputs: InputPositions = {}
        for index, value in enumerate(node.inputs):
            for axis in axes.input_axes(index, label):
                own = self._shape(value)[axis]
                if own == dim:
                    inputs[index] = replace(result, axis=axis)
                elif own != 1:  # It may broadcast, and then only its ends are certain to be there.
                    if pick.position not in (0, -1) or dim != result.length or self._is_only_check(node, dim, own):
                        return {}
                    inputs[index] = Positions(axis, own)
        return inputs

    def _stays_whole(self, node: ir.Node, result: Positions) -> bool:
        value, *others = node.outputs
        if _needs_all_positions(node) or not self.shapes.has_rule(node):
            return True
        if value.is_graph_output() or any(map(is_used, others)):
            return True
        names_axes = "axes" in node.attributes or any(node.inputs[1:])
        if is_operator(node, "Squeeze") and not names_axes:  # It would remove the picked axis too.
            return True
        return not isinstance(result.length, int) and self._witnesses[result.length][0].producer() is node

    def _is_only_check(self, node: ir.Node, *lengths: Dim) -> bool:
        """Whether, with the node working on one position, nothing would check that these lengths agree."""
        own = (guard.dim for guard in self.shapes.guards(node) if self._first_to_check[guard.dim] is node)
        return any(symbols_of(dim) <= symbols_of(*lengths) for dim in own)

    def _before_reshape(self, node: ir.Node, result: Positions) -> InputPositions:
        """The positions were on the axis that has as many elements before them as they have now."""
        before, after, target = self._shape(node.inputs[0]), self._shape(node.outputs[0]), self._target(node)
        if not target or 0 in after:
            return {}
        if after[result.axis] != result.length and not isinstance(target[result.axis], int):
            return {}
        elements_before = product(after[: result.axis]) * result.outer
        for axis, dim in enumerate(before):
            length = dim if self._is_known_equal(node, dim, result.length) else result.length
            outer = exact_div(elements_before, product(before[:axis]))
            inner = None if outer is None else exact_div(dim, outer * length)
            if outer is None or inner is None:
                continue
            # An entry of 0 copies a dimension, which is right only if it shrinks on both sides or on neither.
            if axis == result.axis or (target[result.axis] != 0 and not _may_copy(target, axis, outer * inner)):
                return {0: Positions(axis, length, outer)}
        return {}

    def _is_known_equal(self, reshape: ir.Node, before: Dim, after: Dim) -> bool:
        """Whether the Reshape takes two lengths to be equal, as an earlier node has already done."""
        is_assumed = any(
            guard.dim == before - after for guard in self.shapes.guards(reshape) if guard.filler is not None
        )
        return is_assumed and self._first_to_check[before - after] is not reshape


def _may_copy(target: tuple[Dim, ...], axis: int, shrunken: Dim) -> bool:
    """Whether Reshape may copy this dimension of its input, other than as the 0 that it would have been anyway."""
    if axis >= len(target) or isinstance(entry := target[axis], int):
        return target[axis : axis + 1] == (0,)
    return lower_bound(entry) < 1 and exact_div(shrunken, entry) is None


def _what_all_readers_want(value: ir.Value, wanted: Mapping[tuple[ir.Node, int], Positions]) -> Positions | None:
    ignored = shape_readers(value)
    wishes = {wanted.get(use) for use in value.uses() if use.node not in ignored}
    return wishes.pop() if len(wishes) == 1 else None
