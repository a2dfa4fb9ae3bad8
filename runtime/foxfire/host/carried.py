"""Carried state: outputs of a model that are inputs of the next run."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import onnx_ir as ir

from foxfire.dtypes import Array, ValueSpec, ValueType, numpy_type
from foxfire.errors import FoxfireError, Status
from foxfire.graph.copying import copy_function
from foxfire.graph.function import Function, publish
from foxfire.host.binder import Binder, conform, list_names
from foxfire.host.states import StateSpec
from foxfire.limits import check_tensor_size
from foxfire.state import Carried


@dataclass(frozen=True)
class Carrying:
    """`function` is the one to compile, and `binder` has the inputs and outputs that are left for callers."""

    function: Function
    binder: Binder
    states: tuple[StateSpec, ...] = ()


def carry(function: Function, pairs: Sequence[Carried], *, rows_first: bool = False) -> Carrying:
    """Check the pairs, and have the graph give only the new part of each state that merely grows.

    With `rows_first`, a state such as an LSTM's [layers, N, size] is kept as [N, layers, size], which can be batched.
    """
    if not pairs:
        return Carrying(function, Binder(function.inputs, function.outputs, function.defaults))
    edited = copy_function(function)
    states: dict[str, StateSpec] = {}
    for pair in pairs:
        try:
            if pair.input in states:
                raise _bad_pair("it is in two pairs")
            states[pair.input] = _state_spec(pair, edited)
        except FoxfireError as error:
            raise error.within(f"carried input {pair.input!r}") from None
    hidden = {pair.output for pair in pairs} - {pair.output for pair in pairs if pair.visible}
    inputs = [spec for spec in function.inputs if spec.name not in states]
    outputs = [spec for spec in function.outputs if spec.name not in hidden]
    defaults = {name: value for name, value in function.defaults.items() if name not in states}
    if rows_first:
        states = {name: _with_rows_first(state, edited.graph, _row_names(inputs)) for name, state in states.items()}

    needed = {spec.name for spec in outputs} | {state.output for state in states.values()}
    edited.graph.outputs[:] = [value for value in edited.graph.outputs if value.name in needed]
    published = publish(edited.model, defaults)
    edited = replace(edited, inputs=published.inputs, outputs=published.outputs, defaults=defaults)
    return Carrying(edited, Binder(inputs, outputs, defaults), tuple(states.values()))


def _state_spec(pair: Carried, function: Function) -> StateSpec:
    """It adds to the graph's outputs the new part of a state that is found to grow."""
    graph = function.graph
    past, present = _named(graph.inputs, pair.input, "input"), _named(graph.outputs, pair.output, "output")
    declared = next(spec.declared for spec in function.inputs if spec.name == pair.input)
    if declared.kind != "tensor" or not declared.code:
        raise _bad_pair(f"only a tensor of a declared type can be carried, and it is {declared}")
    if present.type is not None and present.type != past.type:
        raise _bad_pair(f"it is {declared}, and output {pair.output!r} is of another type")
    output, axis = pair.output, None
    if pair.appends_along is not None:
        if (axis := _dynamic_axis(declared, pair.appends_along)) is None:
            raise _bad_pair(f"it cannot grow along axis {pair.appends_along}, which must be declared as dynamic")
    elif (concat := _extension_of(past, present)) is not None:
        axis, new = _dynamic_axis(declared, concat.attributes.get_int("axis", 1)), concat.inputs[1]
        if axis is not None and new is not None:
            output, new.type = str(new.name), past.type
            if new not in graph.outputs:
                graph.outputs.append(new)
    initial = pair.initial if pair.initial is not None else function.defaults.get(pair.input)
    if initial is None:
        initial = _zeros(declared, axis, [spec for spec in function.inputs if spec.name != pair.input])
    return StateSpec(pair.input, output, declared, np.array(conform(initial, declared)), axis)


def _with_rows_first(state: StateSpec, graph: ir.Graph, row_names: set[str]) -> StateSpec:
    """It puts a Transpose behind the state's input, and one before its output."""
    shape = state.declared.shape or ()
    axes = [axis for axis, dim in enumerate(shape) if dim in row_names]
    if state.axis is not None or len(axes) != 1 or axes == [0]:
        return state
    order = [*axes, *(axis for axis in range(len(shape)) if axis not in axes)]
    kept_shape = tuple(shape[axis] for axis in order)
    past, present = _named(graph.inputs, state.input, "input"), _named(graph.outputs, state.output, "output")
    kept = ir.Value(name=state.input, type=past.type, shape=ir.Shape(kept_shape))
    opening = ir.node("Transpose", [kept], {"perm": np.argsort(order).tolist()}, name=f"{state.input} as the model's")
    closing = ir.node("Transpose", [present], {"perm": order}, name=f"{state.input} with rows first")
    for node in (opening, closing):
        node.outputs[0].name, node.outputs[0].type = node.name, past.type
    graph.inputs[graph.inputs.index(past)] = kept
    graph.append(closing)
    graph.insert_before(graph[0], opening)
    ir.convenience.replace_all_uses_with(past, opening.outputs[0], replace_graph_outputs=True)
    graph.outputs.append(closing.outputs[0])
    return replace(
        state, output=str(closing.name), declared=replace(state.declared, shape=kept_shape), rows_axis=axes[0]
    )


def _row_names(inputs: Sequence[ValueSpec]) -> set[str]:
    """What the inputs call their first axis."""
    return {spec.shape[0] for spec in inputs if spec.shape and isinstance(spec.shape[0], str)}


def _named(values: Sequence[ir.Value], name: str, kind: str) -> ir.Value:
    known = {str(value.name): value for value in values}
    if name not in known:
        raise FoxfireError(
            Status.INVALID_NAME, f"the model has no {kind} {name!r}; its {kind}s are {list_names(known)}"
        )
    return known[name]


def _extension_of(past: ir.Value, present: ir.Value | None) -> ir.Node | None:
    """The node Concat(past, new) that computes `present`, if that is how it comes about."""
    while present is not None and (node := present.producer()) is not None and not node.domain:
        if node.op_type != "Identity":
            return node if node.op_type == "Concat" and len(node.inputs) == 2 and node.inputs[0] is past else None
        present = node.inputs[0]
    return None


def _dynamic_axis(declared: ValueType, axis: int) -> int | None:
    shape = declared.shape or ()
    return axis % len(shape) if -len(shape) <= axis < len(shape) and not isinstance(shape[axis], int) else None


def _zeros(declared: ValueType, growing_axis: int | None, others: Sequence[ValueSpec]) -> Array:
    """One row, and nothing along the axis that grows. Any other dynamic size would be a guess."""
    if declared.shape is None:
        raise _bad_pair("its shape is not declared, so it needs an initial value")
    row_names = _row_names(others)
    shape = []
    for axis, dim in enumerate(declared.shape):
        if isinstance(dim, int):
            shape.append(dim)
        elif axis == growing_axis:
            shape.append(0)
        elif dim in row_names:
            shape.append(1)
        else:
            raise _bad_pair(f"the size of its axis {axis} is not declared, so it needs an initial value")
    dtype = numpy_type(declared.code)
    check_tensor_size(shape, dtype.itemsize)
    return np.full(shape, "" if dtype.kind == "O" else 0, dtype)


def _bad_pair(cause: str) -> FoxfireError:
    return FoxfireError(Status.INVALID_PROPERTY, cause)
