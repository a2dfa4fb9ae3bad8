"""Follows what would become wrong if the products with weights skipped the dropped positions.

Such a product's result is *partial*: right at the kept positions only. A node that treats each position alone passes
that on, and so does an attention that hides the dropped keys. A pick of a kept position is right everywhere again,
and so is a product with zeros at the dropped ones. Whatever else reads a partial value is *spoiled*.
"""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import onnx_ir as ir

from foxfire.analysis.axes import flow
from foxfire.analysis.padding.batches import BY_HEAD, LEADING, MERGED, TextBatch, is_attention, masks_of
from foxfire.analysis.padding.conditions import Blanked, Condition, Conditions, Hidden, Layout, Picked
from foxfire.analysis.padding.scores import WIDE_MARGIN, has_mild_mask, hiding_margin
from foxfire.analysis.sources import element_sources
from foxfire.graph.function import reads, small_constant, subgraphs
from foxfire.graph.symbolic import minimum
from foxfire.operators.attention.batched import FIRST_MASK
from foxfire.operators.kit.axes import Flow
from foxfire.operators.kit.parameters import axes_of, slice_steps
from foxfire.operators.record import inputs_with, is_repeatable, operator_of
from foxfire.operators.traits import Role, Trait


@dataclass(frozen=True)
class State:
    """Under the `conditions` a value is right everywhere, or if it has a `layout`, at the kept positions.

    A partial value is right everywhere too, if it is computed in padded form and `blanked_by` holds.
    """

    conditions: Conditions = frozenset()
    layout: Layout | None = None
    blanked_by: Conditions | None = None
    is_spoiled: bool = False

    @property
    def whole(self) -> Conditions | None:
        """The conditions under which it is right everywhere, if there are any."""
        if self.layout is None:
            return None if self.is_spoiled else self.conditions
        return None if self.blanked_by is None else self.conditions | self.blanked_by


_SPOILED = State(is_spoiled=True)


class Spread(NamedTuple):
    """The axes on which an operand differs from row to row, and from position to position."""

    rows: int | None
    positions: int | None
    # That along which it would differ by position if it did not broadcast.
    position_axis: int


def is_free_reshape(node: ir.Node) -> bool:
    """Whether it may merge and split axes."""
    record = operator_of(node)
    return record.has(Trait.RESHAPE) and record.batch_axes is None


class Proof:
    """A value that no skipped work leads to has no entry in `states`.

    `operands` has each node that can work on packed tokens, with those of its inputs that must then be packed.
    `plain` has the attentions whose masks need do nothing but keep the rows apart.
    """

    def __init__(self, batch: TextBatch, mask: ir.Value) -> None:
        self.batch, self.mask = batch, mask
        self.states: dict[ir.Value, State] = {}
        self.operands: dict[ir.Node, dict[int, Spread]] = {}
        self.plain: set[ir.Node] = set()
        for node in batch.function.graph:
            if states := self._states(node):
                self.states.update(zip(node.outputs, states, strict=True))

    def layout(self, value: ir.Value | None) -> Layout | None:
        return self.states[value].layout if value in self.states else None

    def outputs(self) -> dict[ir.Value, Conditions]:
        """The graph's outputs that are right although work is skipped, each with its conditions."""
        wholes = {
            value: self.states[value].whole for value in self.batch.function.graph.outputs if value in self.states
        }
        return {value: conditions for value, conditions in wholes.items() if conditions is not None}

    def _states(self, node: ir.Node) -> Sequence[State]:
        """Empty if its outputs are as they were."""
        given = [self.states[value] for value in reads(node) if value in self.states]
        record, count = operator_of(node), len(node.outputs)
        if subgraphs(node) or not is_repeatable(node, self.batch.function.opset(node)):
            return [_SPOILED] * count
        if given and record.has(Trait.MEASUREMENT):
            contents = self.batch.shapes[node.outputs[0]].contents
            return [] if contents is not None and all(map(self.batch.factors, contents)) else [_SPOILED] * count
        if _SPOILED in given or (given and not self.batch.shapes.has_rule(node)):
            return [_SPOILED] * count
        conditions = frozenset[Condition]().union(*(state.conditions for state in given))
        if is_attention(node):
            return [self._attended(node, conditions)]
        if layouts := self._alone(node):
            blanked_by = self._blanking(node, layouts[0])
            return [State(conditions, layout, blanked_by) for layout in layouts]
        if not given:
            return []
        wholes = [state.whole for state in given]
        if None not in wholes:
            return [State(conditions.union(*filter(None, wholes)))] * count
        condition = self._picking(node) or self._weighing(node)
        return [_SPOILED if condition is None else State(conditions | {condition})] * count

    # Nodes that treat each position alone.

    def _alone(self, node: ir.Node) -> list[Layout]:
        """The layouts of its outputs, if it can work on packed tokens and there is cause to."""
        batch, record = self.batch, operator_of(node)
        partial = {index: layout for index, value in enumerate(node.inputs) if (layout := self.layout(value))}
        starts = not partial and record.has(Trait.PRODUCT) and not record.has(Trait.WINDOW)
        if starts and batch.shapes.has_rule(node) and (layout := batch.leading_layout(node.inputs[0])):
            partial = {0: layout}
        if not partial or any(record.role(index) is Role.INDICES for index in partial):  # A bad index must be seen.
            return []
        first = min(partial)
        if is_free_reshape(node):
            return self._reshaped(node, partial[0]) if partial.keys() == {0} else []
        axes = flow(node, batch.shapes)
        labels = [axes.label(first, axis) for axis in partial[first]]
        layouts = [
            self._labelled(value, [axes.output_axes(i, each) for each in labels])
            for i, value in enumerate(node.outputs)
        ]
        operands = self._spreads(node, axes, *labels)
        if None in layouts or operands is None or self._names_lengths(node, partial[first]):
            return []
        if any(
            axes.input_axes(i, label) != [axis] for i in partial for label, axis in zip(labels, partial[i], strict=True)
        ):
            return []
        self.operands[node] = operands | {index: Spread(*each, each.positions) for index, each in partial.items()}
        return list(filter(None, layouts))

    def _reshaped(self, node: ir.Node, before: Layout) -> list[Layout]:
        batch, data, result = self.batch, node.inputs[0], node.outputs[0]
        kept_axes = max(before) + 1
        if batch.shape(data)[:kept_axes] == batch.shape(result)[:kept_axes] and batch.has(result, before):
            after: Layout | None = before
        else:
            after = batch.leading_layout(result) if before in (LEADING, MERGED) else None
        if after is None:
            return []
        self.operands[node] = {0: Spread(*before, before.positions)}
        return [after]

    def _labelled(self, value: ir.Value, axes: list[list[int]]) -> Layout | None:
        layout = Layout(axes[0][0], axes[1][0]) if list(map(len, axes)) == [1, 1] else None
        return layout if layout and self.batch.has(value, layout) else None

    def _spreads(
        self, node: ir.Node, axes: Flow, row_label: Hashable, position_label: Hashable
    ) -> dict[int, Spread] | None:
        """Of the inputs that are not the same for all tokens. None if one of them cannot be packed."""
        spreads = {}
        for index, value in enumerate(node.inputs):
            dims = self.batch.shape(value)
            labelled = [axes.input_axes(index, label) for label in (row_label, position_label)]
            rows, positions = (next((axis for axis in each if dims[axis] != 1), None) for each in labelled)
            if rows is None and positions is None:
                continue
            if len(labelled[0]) > 1 or len(labelled[1]) != 1:
                return None
            if rows is not None and positions is not None:
                fits = self.batch.has(value, Layout(rows, positions))
            elif rows is not None:
                fits = dims[rows] == self.batch.rows
            else:
                fits = dims[labelled[1][0]] == self.batch.length
            if not fits:
                return None
            spreads[index] = Spread(rows, positions, labelled[1][0])
        return spreads

    def _names_lengths(self, node: ir.Node, layout: Layout) -> bool:
        """Whether its settings would mean something else for one long row."""
        if node.op_type == "Slice":
            sliced = small_constant(node.inputs[3]) if len(node.inputs) > 3 else None
            rank = len(self.batch.shape(node.inputs[0]))
            return sliced is None or not set(layout).isdisjoint((sliced % rank).tolist())
        if node.op_type == "Squeeze":  # It would remove the rows' axis too.
            return "axes" not in node.attributes and not any(node.inputs[1:])
        return bool(inputs_with(node, Role.SIZES))

    # Nodes that leave the dropped positions out.

    def _blanking(self, node: ir.Node, layout: Layout) -> Conditions | None:
        """Under which the partial result of a node that treats each position alone is right everywhere."""
        wholes = [self.states[value].whole if value in self.states else frozenset() for value in node.inputs]
        unknown = [index for index, whole in enumerate(wholes) if whole is None]
        known = frozenset[Condition]().union(*filter(None, wholes))
        if not unknown:
            return None if operator_of(node).has(Trait.PRODUCT) else known
        if node.domain or len(unknown) > 1:
            return None
        if node.op_type == "Mul":
            blank, is_set = node.inputs[1 - unknown[0]], False
        elif node.op_type == "Where" and unknown != [0]:
            blank, is_set = node.inputs[0], unknown == [2]
        else:
            return None
        if blank is None or blank in self.states or self.mask not in element_sources([blank]):
            return None
        return known | {Blanked((str(blank.name),), layout, len(self.batch.shape(node.outputs[0])), is_set)}

    def _picking(self, node: ir.Node) -> Condition | None:
        layout = self.layout(node.inputs[0])
        if node.domain or layout is None or layout.is_merged or any(each in self.states for each in node.inputs[1:]):
            return None
        if node.op_type == "Gather" and axes_of(node, self.batch.shapes) == (layout.positions,):
            indices = small_constant(node.inputs[1])
            return None if indices is None else Picked(tuple(indices.ravel().tolist()))
        if node.op_type == "Slice":
            start, step = slice_steps(node, self.batch.shapes)[layout.positions]
            bounds = [small_constant(each) for each in node.inputs[1:3]]
            if step == 1 and start == 0 and all(each is not None and each.size == 1 for each in bounds):
                count = self.batch.shape(node.outputs[0])[layout.positions]
                return Picked((0,)) if count in (1, minimum(self.batch.length, 1)) else None
        return None

    def _weighing(self, node: ir.Node) -> Condition | None:
        """A pool written as [row, any, position] @ [row, position, any]."""
        if node.domain or node.op_type != "MatMul":
            return None
        weights, data = node.inputs
        if weights is None or weights in self.states or self.layout(data) != LEADING:
            return None
        is_pool = len(self.batch.shape(weights)) == len(self.batch.shape(data)) == 3
        return Blanked((str(weights.name),), Layout(0, 2), 3) if is_pool else None

    # Attention.

    def _attended(self, node: ir.Node, conditions: Conditions) -> State:
        masks, parts = masks_of(node), node.inputs[:3]
        layouts = list(map(self.layout, parts))
        has_window = any(node.attributes.get_int(side, -1) >= 0 for side in ("left", "right"))
        if has_window or any(node.inputs[3:FIRST_MASK]) or not masks or any(each in self.states for each in masks):
            return _SPOILED
        if not {*layouts} <= {None, BY_HEAD} or not all(self.batch.has(each, BY_HEAD) for each in parts[1:]):
            return _SPOILED
        is_plain = None not in layouts and not self._places_matter(masks)
        if is_plain:
            self.plain.add(node)
        hidden = Hidden(
            reads=tuple(str(each.name) for each in masks),
            margin=hiding_margin(node, self.batch) if has_mild_mask(node) else WIDE_MARGIN,
            kept_queries=layouts[0] is not None,
            nothing_else=is_plain,
            blind_gives_nan=bool(node.attributes.get_int("blind_gives_nan", 0)),
        )
        return State(conditions | {hidden}, layouts[0])

    def _places_matter(self, masks: Sequence[ir.Value]) -> bool:
        """Whether masks seem to hold a bias, a window or an order. It is a guess, on which no answer depends."""
        shapes, length = self.batch.shapes, self.batch.length
        for value in element_sources(masks):
            tensor, node = value.const_value, value.producer()
            if tensor is not None and tensor.dtype.is_floating_point() and tensor.size > 1:
                return True
            if node is not None and self.batch.shape(value)[-2:] == (length, length):
                by_query = (each for each in reads(node) if self.batch.shape(each)[-2:] == (length, 1))
                compares = operator_of(node).has(Trait.ELEMENTWISE) and any(
                    shapes[each].dtype in (ir.DataType.INT64, ir.DataType.INT32)
                    and self.mask not in element_sources([each])
                    for each in by_query
                )
                if compares or node.op_type == "Trilu":
                    return True
        return False
