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
from foxfire.limits import check_tensor_size


@dataclass(frozen=True, eq=False)
class Carried:
    """`output` is the `input` of a sequence's next run. Callers see neither, unless the output is `visible`.

    A sequence starts from `initial`, or else from the input's default, or else from zeros. With `appends_along`, the
    output holds only what the state gains along that axis. That need not be said of `output = Concat(input, new)`.
    """

    input: str
    output: str
    initial: Array | None = None
    appends_along: int | None = None
    visible: bool = False


@dataclass(frozen=True, eq=False)
class StateSpec:
    """A pair that has been checked against its model. `output` replaces the state, or is appended along `axis`."""

    input: str
    output: str
    declared: ValueType
    initial: Array
    axis: int | None


@dataclass(frozen=True)
class Carrying:
    """`function` is the one to compile, and `binder` has the inputs and outputs that are left for callers."""

    function: Function
    binder: Binder
    states: tuple[StateSpec, ...] = ()


def carry(function: Function, pairs: Sequence[Carried]) -> Carrying:
    """Check the pairs, and have the graph give only the new part of each state that merely grows."""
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
    row_names = {spec.shape[0] for spec in others if spec.shape and isinstance(spec.shape[0], str)}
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
