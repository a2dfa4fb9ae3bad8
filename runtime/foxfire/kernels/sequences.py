"""Sequences of tensors, held as lists, and optional values, held as the value or None."""

import numpy as np

from foxfire.dtypes import Array, Value
from foxfire.errors import FoxfireError, Status
from foxfire.kernels.common import ints, invalid_value, mismatch, normalize_axis, scalar
from foxfire.kernels.layout import concat, split_by
from foxfire.kernels.registry import kernel
from foxfire.limits import check_tensor_size

# What NumPy needs for an array that has no elements of its own.
_VIEW_BYTES = 128


def _position(position: Array | None, length: int, last: int) -> int:
    """A position from -length to `last`, counted from the front. It defaults to `last`."""
    index = last if position is None else scalar(position, "the position")
    if not -length <= index <= last:
        raise invalid_value(f"position {index} is out of range for a sequence of length {length}")
    return index + length if index < 0 else index


@kernel("SequenceEmpty", since=11)
def sequence_empty(*, dtype: int = 1) -> list[Array]:
    return []


@kernel("SequenceConstruct", since=11)
def sequence_construct(*inputs: Array) -> list[Array]:
    return list(inputs)


@kernel("SequenceLength", since=11)
def sequence_length(sequence: list[Array]) -> Array:
    return np.array(len(sequence), np.int64)


@kernel("SequenceAt", since=11)
def sequence_at(sequence: list[Array], position: Array) -> Array:
    return sequence[_position(position, len(sequence), len(sequence) - 1)]


@kernel("SequenceInsert", since=11)
def sequence_insert(sequence: list[Array], x: Array, position: Array | None = None) -> list[Array]:
    if sequence and sequence[0].dtype != x.dtype:
        raise FoxfireError(Status.MISMATCHING_DATATYPE, f"a sequence of {sequence[0].dtype} cannot hold {x.dtype}")
    longer = sequence.copy()
    longer.insert(_position(position, len(sequence), len(sequence)), x)
    return longer


@kernel("SequenceErase", since=11)
def sequence_erase(sequence: list[Array], position: Array | None = None) -> list[Array]:
    shorter = sequence.copy()
    del shorter[_position(position, len(sequence), len(sequence) - 1)]
    return shorter


@kernel("SplitToSequence", since=11)
def split_to_sequence(x: Array, sizes: Array | None = None, *, axis: int = 0, keepdims: int = 1) -> list[Array]:
    axis = normalize_axis(axis, x.ndim)
    if sizes is not None and sizes.ndim:
        return split_by(x, ints(sizes), axis)
    chunk = 1 if sizes is None else int(sizes)
    if chunk < 1:
        raise invalid_value(f"the size of a part must be positive, got {chunk}")
    whole, rest = divmod(x.shape[axis], chunk)
    check_tensor_size([whole], _VIEW_BYTES)
    parts = split_by(x, [chunk] * whole + [rest] * (rest > 0), axis)
    return parts if keepdims or sizes is not None else [part.squeeze(axis) for part in parts]


@kernel("ConcatFromSequence", since=11)
def concat_from_sequence(sequence: list[Array], *, axis: int, new_axis: int = 0) -> Array:
    if not sequence:
        raise mismatch("an empty sequence has nothing to join")
    if new_axis:
        axis = normalize_axis(axis, sequence[0].ndim + 1)
        sequence = [np.expand_dims(x, axis) for x in sequence]
    return concat(*sequence, axis=axis)


@kernel("Optional", since=15)
def optional(x: Value = None, *, type: object = None) -> Value:
    return x


@kernel("OptionalHasElement", since=15)
def optional_has_element(x: Value = None) -> Array:
    return np.array(x is not None)


@kernel("OptionalGetElement", since=15)
def optional_get_element(x: Value) -> Value:
    if x is None:
        raise invalid_value("the optional value is empty")
    return x
