"""Proves that requests may be joined along their first axis and their results split again.

The walk follows where each value keeps the batch's rows. The proof holds if every output has them as its first axis,
and each row is computed from the same row of the inputs, in a way that knows neither its position nor their number.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from enum import Enum, auto
from typing import TypeAlias

import onnx_ir as ir

from foxfire.analysis.axes import flow
from foxfire.analysis.shapes import analyze
from foxfire.graph.function import Function, all_graphs, needed_nodes, place, reads, subgraphs
from foxfire.graph.symbolic import Dim, Expr, exact_div, is_nonnegative, product, symbol, symbols_of
from foxfire.operators.kit.facts import Shapes
from foxfire.operators.kit.parameters import axes_of, slice_steps
from foxfire.operators.record import is_random, operator_of
from foxfire.operators.traits import Role, Trait

_ROWS = symbol("rows#0")


class _Kind(Enum):
    SHARED = auto()  # The same in every run, whatever the rows are.
    COUNT = auto()  # Shape arithmetic on the number of rows.


@dataclass(frozen=True)
class _Rows:
    """Along `axis` lie `outer` blocks, each of which is all the rows in order, with an equal run for each.

    Indices that address a batch hold `step` times their row's number on top of what the row alone gives; in a
    `column`, only the first along the last axis does.
    """

    axis: int
    outer: Dim = 1
    step: Dim = 0
    column: bool = False


# A string is the reason why a value depends on other rows. That is harmless if only its shape is read.
_State: TypeAlias = _Kind | _Rows | str


class _MixedError(Exception):
    pass


def why_not_batchable(function: Function) -> str | None:
    """None if joining requests whose required inputs agree in all but their first dimension cannot change an answer."""
    required = [spec for spec in function.inputs if spec.required]
    if not required:
        return "the model has no required input"
    for spec in required:
        if spec.declared.kind != "tensor" or not spec.shape:
            return f"input {spec.name!r} is not declared as a tensor with a first axis"
        if isinstance(spec.shape[0], int) and spec.shape[0] >= 0:
            return f"input {spec.name!r} fixes its first dimension at {spec.shape[0]}"
    walk = _Walk(analyze(function, _ROWS), function.graph)
    for value, spec in zip(function.graph.inputs, function.inputs, strict=True):
        walk.states[value] = _Rows(0) if spec.required else _Kind.SHARED
    walk.visit(function.graph)
    return next(filter(None, map(walk.why_not_split, function.graph.outputs)), walk.doubt)


class _Walk:
    def __init__(self, shapes: Shapes, graph: ir.Graph) -> None:
        self.shapes = shapes
        self._inputs = set(graph.inputs)
        self.states: dict[ir.Value, _State] = {}
        # Integers that, but for their `step`, lie from 0 up to this.
        self.ceilings: dict[ir.Value, Dim] = {}
        # Even the shapes after such a node are uncertain, so it forbids batching wherever it stands.
        self.doubt: str | None = None
        self._counted: dict[Dim, bool] = {}

    def state(self, value: ir.Value | None) -> _State:
        return _Kind.SHARED if value is None else self.states.get(value, _Kind.SHARED)

    def shape(self, value: ir.Value | None) -> tuple[Dim, ...]:
        return () if value is None else self.shapes[value].shape or ()

    def counts(self, *dims: Dim) -> bool:
        """Whether any depends on the number of rows, or on what they hold, as the length of NonZero's result does."""
        for dim in dims:
            if isinstance(dim, Expr) and dim not in self._counted:
                self._counted[dim] = any(map(self._comes_from_rows, symbols_of(dim)))
        return any(self._counted.get(dim, False) for dim in dims)

    def _comes_from_rows(self, size: Expr) -> bool:
        if size == _ROWS:
            return True
        value, _ = self.shapes.sources[size]
        return value not in self._inputs and self.state(value) is not _Kind.SHARED

    def why_not_split(self, value: ir.Value) -> str | None:
        state = self.state(value)
        if isinstance(state, str):
            return state
        if state == _Rows(0) and self.shape(value)[:1] in ((_ROWS,), ()):  # ZipMap's sequence has no shape.
            return None
        producer = value.producer()
        where = f"{place(producer)}: " if producer else ""
        return f"{where}output {value.name!r} does not have one entry for each row along its first axis"

    def visit(self, graph: ir.Graph) -> None:
        for node in needed_nodes(graph, graph.outputs):
            self._note_ceiling(node)
            try:
                states = self._outputs(node)
            except _MixedError as error:
                states = [f"{place(node)}: {error}"] * len(node.outputs)
            self.states.update(zip(node.outputs, states, strict=True))

    def _outputs(self, node: ir.Node) -> Sequence[_State]:
        contents = [self.shapes[value].contents for value in node.outputs]
        if self._assumes_a_number_of_rows(node):
            self.doubt = self.doubt or f"{place(node)}: the shape of its result depends on the number of rows"
        if self.shapes.has_rule(node) and None not in contents:
            return [_Kind.COUNT if self.counts(*each or ()) else _Kind.SHARED for each in contents]
        states = list(map(self.state, reads(node)))
        for state in states:
            if isinstance(state, str):
                return [state] * len(node.outputs)
        if _draws_random_numbers(node):
            raise _MixedError("it draws random numbers")
        if all(state is _Kind.SHARED for state in states):
            return [_Kind.SHARED] * len(node.outputs)
        operator = node.op_type if not node.domain else f"{node.domain}.{node.op_type}"
        if operator == "ai.onnx.ml.ZipMap" and states == [_Rows(0)] and self.shape(node.inputs[0])[:-1] == (_ROWS,):
            return states
        if operator == "Identity":
            return states
        if not self.shapes.has_rule(node):
            raise _MixedError("the shape of its result is not known before it runs")
        if operator == "Scan":
            return self._scan(node)
        for index, value in enumerate(node.inputs):
            if self.state(value) is _Kind.COUNT and operator_of(node).role(index) is not Role.SIZES:
                raise _MixedError("it computes with the number of rows")
        batched = {i: state for i, value in enumerate(node.inputs) if isinstance(state := self.state(value), _Rows)}
        if not batched:
            return [self._repeated(node, operator)]
        if not _only_rearranges(node) and any(state.step != 0 for state in batched.values()):
            return [self._addressing(node, operator, batched)]
        record = operator_of(node)
        if record.has(Trait.RESHAPE) and record.batch_axes is None:  # It may merge and split axes.
            return [self._reshaped(node, batched)]
        return self._carried(node, batched)

    def _assumes_a_number_of_rows(self, node: ir.Node) -> bool:
        """Whether what the analysis says of the node may be true of a request, and false of a batch."""
        for guard in self.shapes.guards(node):
            if guard.assumed and not guard.mild and self.counts(guard.dim):
                for_each_row = exact_div(guard.dim, _ROWS)
                holds_for_any = guard.kind == "nonnegative" and is_nonnegative(guard.dim + 1 - _ROWS)
                if not holds_for_any and (for_each_row is None or self.counts(for_each_row)):
                    return True
        return False

    def _require_rows(self, value: ir.Value, rows: _Rows) -> _Rows:
        shape = self.shape(value)
        run = exact_div(shape[rows.axis], _ROWS * rows.outer)
        if run is None or self.counts(run, *shape[: rows.axis], *shape[rows.axis + 1 :]):
            raise _MixedError("the shape of its result does not keep the rows apart")
        return rows

    def _repeated(self, node: ir.Node, operator: str) -> _State:
        """A node that is given the number of rows, and none of their data."""
        output = node.outputs[0]
        if operator == "Range" and [self.shapes[each].contents for each in node.inputs if each] == [
            (0,),
            (_ROWS,),
            (1,),
        ]:
            return _Rows(0, step=1)
        axes = [axis for axis, dim in enumerate(self.shape(output)) if self.counts(dim)]
        if not axes or operator not in ("ConstantOfShape", "Expand", "Tile"):
            raise _MixedError("it computes with the number of rows")
        return self._require_rows(output, _Rows(axes[0]))

    def _reshaped(self, node: ir.Node, batched: dict[int, _Rows]) -> _Rows:
        """The rows land on the one axis whose length counts them, if as many elements come before them as did."""
        if list(batched) != [0] or batched[0].column:
            raise _MixedError("its shape comes from the rows' data")
        rows, shape = batched[0], self.shape(node.outputs[0])
        axis = next((axis for axis, dim in enumerate(shape) if self.counts(dim)), 0)
        outer = exact_div(product(self.shape(node.inputs[0])[: rows.axis]) * rows.outer, product(shape[:axis]))
        if outer is None or not shape:
            raise _MixedError("the shape of its result does not keep the rows apart")
        return self._require_rows(node.outputs[0], replace(rows, axis=axis, outer=outer))

    def _carried(self, node: ir.Node, batched: dict[int, _Rows]) -> list[_State]:
        """The rows must all meet on one of the axes along which the node treats each position alone."""
        axes = flow(node, self.shapes)
        if not axes.outputs:
            raise _MixedError("it is not known to keep the rows apart")
        places = {(axes.label(i, rows.axis), self.shape(node.inputs[i])[rows.axis]) for i, rows in batched.items()}
        (label, length), first = next(iter(places)), next(iter(batched.values()))
        if len(places) > 1 or label is None or any(rows.outer != first.outer for rows in batched.values()):
            raise _MixedError("it works across the rows")
        for index, value in enumerate(node.inputs):
            if index not in batched and any(self.shape(value)[axis] != 1 for axis in axes.input_axes(index, label)):
                raise _MixedError("it treats each row according to its position")
        if first.column or (node.op_type == "Slice" and self.counts(*(s for s, _ in slice_steps(node, self.shapes)))):
            raise _MixedError("it treats each row according to its position")
        states: list[_State] = []
        for index, value in enumerate(node.outputs):
            found = [axis for axis in axes.output_axes(index, label) if self.shape(value)[axis] == length]
            mixed = f"{place(node)}: its output {value.name!r} depends on the whole batch"
            states.append(self._require_rows(value, replace(first, axis=found[0])) if found else mixed)
        return states

    def _addressing(self, node: ir.Node, operator: str, batched: dict[int, _Rows]) -> _State:
        """Exporters write x[arange(rows), columns] with GatherND, or with Gather on the flattened x."""
        stepping = {index: rows for index, rows in batched.items() if rows.step != 0}
        (index, rows), *others = stepping.items()
        plain = batched | {index: replace(rows, step=0, column=False)}
        data, output = self.shape(node.inputs[0]), node.outputs[0]
        if operator in ("Gather", "GatherND") and list(stepping) == [1] and batched.get(0) == _Rows(0):
            ceiling = self.ceilings.get(node.inputs[1] or output)
            if operator == "GatherND":
                is_own_row = rows.column and not node.attributes.get_int("batch_dims", 0)
            else:
                within = ceiling is not None and is_nonnegative(rows.step - 1 - ceiling)
                is_own_row = within and not rows.column and axes_of(node, self.shapes) == (0,)
            if is_own_row and data[0] == _ROWS * rows.step:
                return self._require_rows(output, plain[1])
        elif not others and not rows.column:
            factor = self._factor(node, index) if operator == "Mul" else 1 if operator == "Add" else None
            is_first_column = operator == "Concat" and index == 0 and rows.step == 1 and data[-1] == 1
            if is_first_column and axes_of(node, self.shapes) == (len(data) - 1,) and self._ceiling(node, 0) == 0:
                factor = 1
            else:
                is_first_column = False
            if factor is not None and isinstance(result := self._carried(node, plain)[0], _Rows):
                return replace(result, step=rows.step * factor, column=is_first_column)
        raise _MixedError("it treats each row according to its position")

    def _factor(self, node: ir.Node, index: int) -> Dim | None:
        """The one number by which Mul scales this input."""
        other = node.inputs[1 - index]
        contents = None if other is None else self.shapes[other].contents
        return contents[0] if contents is not None and len(contents) == 1 else None

    def _ceiling(self, node: ir.Node, index: int) -> Dim | None:
        value = node.inputs[index]
        contents = None if value is None else self.shapes[value].contents
        if contents is not None and len(contents) == 1 and is_nonnegative(contents[0]):
            return contents[0]
        return None if value is None else self.ceilings.get(value)

    def _note_ceiling(self, node: ir.Node) -> None:
        if node.domain or not node.inputs or self.shapes[node.outputs[0]].dtype != ir.DataType.INT64:
            return
        first, ceiling = self._ceiling(node, 0), None
        if node.op_type == "Range" and first == 0 and self._ceiling(node, 2) == 1:
            limit = self._ceiling(node, 1)
            ceiling = None if limit is None else 0 if limit == _ROWS else limit - 1
        elif _only_rearranges(node):
            ceiling = first
        elif node.op_type in ("Add", "Mul") and first is not None and (second := self._ceiling(node, 1)) is not None:
            ceiling = first + second if node.op_type == "Add" else first * second
        if ceiling is not None:
            self.ceilings[node.outputs[0]] = ceiling

    def _scan(self, node: ir.Node) -> list[_State]:
        """Nearest-neighbour models scan their training set, with the batch as a state."""
        body, scanned = subgraphs(node)["body"], node.attributes["num_scan_inputs"].as_int()
        given = list(map(self.state, node.inputs))
        carried = given[: len(given) - scanned]
        if any(state is not _Kind.SHARED for state in given[len(carried) :]) or "scan_output_axes" in node.attributes:
            raise _MixedError("it scans across the rows")
        self.states.update(zip(body.inputs, given, strict=True))
        self.visit(body)
        results = list(map(self.state, body.outputs))
        if results[: len(carried)] != carried or _Kind.COUNT in results:
            raise _MixedError(next((each for each in results if isinstance(each, str)), "its state mixes the rows"))
        stacked = [replace(each, axis=each.axis + 1) if isinstance(each, _Rows) else each for each in results]
        return carried + stacked[len(carried) :]


def _draws_random_numbers(node: ir.Node) -> bool:
    nested = (inner for body in subgraphs(node).values() for graph in all_graphs(body) for inner in graph)
    return any(map(is_random, (node, *nested)))


def _only_rearranges(node: ir.Node) -> bool:
    """Whether its result holds the same numbers as its first input, in another shape or order."""
    return operator_of(node).has(Trait.RESHAPE) or (not node.domain and node.op_type in ("Expand", "Transpose"))
