"""Operators that run a subgraph. A subgraph checks for cancellation each time that it is called."""

import itertools
from collections.abc import Sequence
from typing import Any, Protocol

import numpy as np

from foxfire.dtypes import Array, Value, ValueType, describe, describe_tensor, numpy_type, type_code
from foxfire.errors import FoxfireError, Status
from foxfire.limits import LIMITS, check_tensor_size
from foxfire.operators.kit.arrays import full, ints, invalid_value, mismatch, normalize_axis, scalar, zero_of
from foxfire.operators.record import operator
from foxfire.operators.traits import Trait


class Body(Protocol):
    """A subgraph, with its types as declared."""

    input_types: Sequence[ValueType]
    output_types: Sequence[ValueType]

    def __call__(self, *inputs: Any) -> list[Any]: ...


class _Stacks:
    """The scan outputs of the iterations so far. Rows are copied into buffers, so memory is what the limits count."""

    def __init__(self, declared: Sequence[ValueType]) -> None:
        self._declared = declared
        self._buffers: list[Array] = []
        self._count = self._capacity = 0

    def append(self, rows: Sequence[Value]) -> None:
        if not rows:
            return
        if not self._count:
            self._buffers = [np.empty((0, *row.shape), row.dtype) for row in map(_tensor, rows)]
        if self._count == self._capacity:
            self._grow()
        for buffer, row in zip(self._buffers, map(_tensor, rows), strict=True):
            if row.shape != buffer.shape[1:] or row.dtype != buffer.dtype:
                first = describe_tensor(type_code(buffer.dtype), buffer.shape[1:])
                raise mismatch(f"a scan output was {first} at first, but is {describe(row)} in iteration {self._count}")
            buffer[self._count, ...] = row
        self._count += 1

    def _grow(self) -> None:
        row_bytes = [buffer.itemsize * int(np.prod(buffer.shape[1:])) for buffer in self._buffers]
        most = min(LIMITS.max_tensor_bytes // max(1, *row_bytes), LIMITS.max_run_bytes // max(1, sum(row_bytes)))
        if self._count >= most:
            for buffer in self._buffers:
                check_tensor_size((self._count + 1, *buffer.shape[1:]), buffer.itemsize)
            message = f"the scan outputs have outgrown the limit max_run_bytes, {LIMITS.max_run_bytes}"
            raise FoxfireError(Status.NO_DEVICE_MEMORY, message)
        self._resize(min(most, self._count + self._count // 2 + 1))

    def _resize(self, capacity: int) -> None:
        self._capacity = capacity
        for buffer in self._buffers:
            buffer.resize((capacity, *buffer.shape[1:]), refcheck=False)  # No view of it exists yet.

    def finish(self) -> list[Array]:
        if not self._count:
            return [_no_rows(each) for each in self._declared]
        self._resize(self._count)
        return self._buffers


def _tensor(row: Value) -> Array:
    if not isinstance(row, np.ndarray):
        raise FoxfireError(Status.MISMATCHING_DATATYPE, f"a scan output must be a tensor, got {describe(row)}")
    return row


def _no_rows(declared: ValueType) -> Array:
    """With no iteration only the body's declaration tells the type. A dimension that it leaves open becomes 0."""
    dims = [dim if isinstance(dim, int) else 0 for dim in declared.shape or ()]
    return np.empty((0, *dims), numpy_type(declared.code or 1))


def _check_body(body: Body, inputs: int, least_outputs: int) -> None:
    if len(body.input_types) != inputs or len(body.output_types) < least_outputs:
        got = f"{len(body.input_types)} and {len(body.output_types)}"
        message = f"expected a body with {inputs} inputs and at least {least_outputs} outputs, got {got}"
        raise FoxfireError(Status.INVALID_MODEL, message)


def branch(condition: Array, *, then_branch: Body, else_branch: Body) -> tuple[Value, ...]:
    return tuple(then_branch() if scalar(condition, "the condition") else else_branch())


operator("If", kernels={1: branch}, traits=Trait.CLERICAL)


def loop(trips: Array | None = None, condition: Array | None = None, *initial: Value, body: Body) -> tuple[Value, ...]:
    """The body's condition counts even without one among the inputs: that is how exporters write a `break`."""
    carried, count = list(initial), len(initial)
    _check_body(body, 2 + count, 1 + count)
    stacks = _Stacks(body.output_types[1 + count :])
    # Exporters declare the iteration number and the condition with rank 0 or rank 1.
    number_rank, condition_rank = (min(len(each.shape or ()), 1) for each in body.input_types[:2])
    going = condition is None or bool(scalar(condition, "the condition"))
    for number in itertools.count() if trips is None else range(scalar(trips, "the trip count")):
        if not going:
            break
        again, *results = body(
            np.array(number, np.int64, ndmin=number_rank), np.array(True, ndmin=condition_rank), *carried
        )
        carried = results[:count]
        stacks.append(results[count:])
        going = scalar(again, "the body's condition")
    return *carried, *stacks.finish()


operator("Loop", kernels={1: loop}, traits=Trait.CLERICAL)


def _one_each(name: str, values: Sequence[int] | None, count: int) -> Sequence[int]:
    if values and len(values) != count:
        raise FoxfireError(Status.INVALID_MODEL, f"{name} must have {count} elements, got {list(values)}")
    return values or [0] * count


def _state_count(inputs: Sequence[Array], num_scan_inputs: int, body: Body) -> int:
    if not 0 < num_scan_inputs <= len(inputs):
        message = f"num_scan_inputs must be from 1 to {len(inputs)}, got {num_scan_inputs}"
        raise FoxfireError(Status.INVALID_MODEL, message)
    _check_body(body, len(inputs), len(inputs) - num_scan_inputs)
    return len(inputs) - num_scan_inputs


def _common_length(what: str, lengths: Sequence[int]) -> int:
    if len(set(lengths)) != 1:
        raise mismatch(f"{what} must have one length, got {list(lengths)}")
    return lengths[0]


def scan(
    *inputs: Array,
    body: Body,
    num_scan_inputs: int,
    scan_input_axes: Sequence[int] | None = None,
    scan_input_directions: Sequence[int] | None = None,
    scan_output_axes: Sequence[int] | None = None,
    scan_output_directions: Sequence[int] | None = None,
) -> tuple[Array, ...]:
    count = _state_count(inputs, num_scan_inputs, body)
    state, declared = list(inputs[:count]), body.output_types[count:]
    input_axes = _one_each("scan_input_axes", scan_input_axes, num_scan_inputs)
    input_directions = _one_each("scan_input_directions", scan_input_directions, num_scan_inputs)
    output_axes = _one_each("scan_output_axes", scan_output_axes, len(declared))
    output_directions = _one_each("scan_output_directions", scan_output_directions, len(declared))
    scanned = [
        np.moveaxis(x, normalize_axis(axis, x.ndim), 0)[:: -1 if backwards else 1]
        for x, axis, backwards in zip(inputs[count:], input_axes, input_directions, strict=True)
    ]
    stacks = _Stacks(declared)
    for step in range(_common_length("the scan inputs", [len(x) for x in scanned])):
        results = body(*state, *(x[step, ...] for x in scanned))
        state = results[:count]
        stacks.append(results[count:])
    return *state, *(
        np.moveaxis(y[:: -1 if backwards else 1], 0, normalize_axis(axis, y.ndim))
        for y, axis, backwards in zip(stacks.finish(), output_axes, output_directions, strict=True)
    )


def scan_batches(
    lengths: Array | None, *inputs: Array, body: Body, num_scan_inputs: int, directions: Sequence[int] | None = None
) -> tuple[Array, ...]:
    """In opset 8 every tensor begins with a batch axis, and each example may have its own length."""
    count = _state_count(inputs, num_scan_inputs, body)
    if any(x.ndim < 1 + (position >= count) for position, x in enumerate(inputs)):
        raise mismatch("every input needs a batch axis, and a scan input also a sequence axis")
    batch = _common_length("the batch axes", [len(x) for x in (*inputs, lengths) if x is not None])
    steps = _common_length("the scan inputs", [x.shape[1] for x in inputs[count:]])
    if lengths is not None and not all(0 < length <= steps for length in ints(lengths)):
        raise invalid_value(f"sequence lengths must be from 1 to {steps}")
    if not batch or not steps:
        empty = map(_no_rows, body.output_types[count:])
        return *inputs[:count], *(np.empty((batch, steps, *y.shape[1:]), y.dtype) for y in empty)
    stacks = _Stacks(body.output_types)
    for row in range(batch):
        length = steps if lengths is None else lengths[row]
        example = [x[row, ...] for x in inputs[:count]] + [x[row, :length] for x in inputs[count:]]
        results = scan(*example, body=body, num_scan_inputs=num_scan_inputs, scan_input_directions=directions)
        stacks.append([*results[:count], *(_lengthened(y, steps) for y in results[count:])])
    return tuple(stacks.finish())


operator("Scan", kernels={8: scan_batches, 9: scan}, traits=Trait.CLERICAL)


def _lengthened(rows: Array, length: int) -> Array:
    y = full((length, *rows.shape[1:]), zero_of(rows.dtype), rows.dtype)
    y[: len(rows)] = rows
    return y


def sequence_map(*inputs: Value, body: Body) -> tuple[list[Array], ...]:
    """Sequences are taken element by element; a tensor is given whole to every call."""
    _check_body(body, len(inputs), 1)
    outputs: tuple[list[Array], ...] = tuple([] for _ in body.output_types)
    held = 0
    for position in range(_common_length("the sequences", [len(x) for x in inputs if isinstance(x, list)])):
        results = body(*(x[position] if isinstance(x, list) else x for x in inputs))
        for sequence, result in zip(outputs, results, strict=True):
            sequence.append(result)
            held += result.nbytes
        if held > LIMITS.max_run_bytes:
            message = f"the sequences have outgrown the limit max_run_bytes, {LIMITS.max_run_bytes}"
            raise FoxfireError(Status.NO_DEVICE_MEMORY, message)
    return outputs


operator("SequenceMap", kernels={17: sequence_map})
