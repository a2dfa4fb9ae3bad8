"""Sequences of tensors, held as lists, and optional values, held as the value or None."""

import numpy as np

from foxfire.dtypes import Array, Value
from foxfire.errors import FoxfireError, Status
from foxfire.limits import check_tensor_size
from foxfire.operators.kit.arrays import ints, invalid_value, mismatch, normalize_axis, scalar
from foxfire.operators.kit.shapes import ShapeSite
from foxfire.operators.record import operator
from foxfire.operators.tensors.joining import concat, split_by
from foxfire.operators.traits import Trait

# What NumPy needs for an array that has no elements of its own.
_VIEW_BYTES = 128


def _position(position: Array | None, length: int, last: int) -> int:
    """A position from -length to `last`, counted from the front. It defaults to `last`."""
    index = last if position is None else scalar(position, "the position")
    if not -length <= index <= last:
        raise invalid_value(f"position {index} is out of range for a sequence of length {length}")
    return index + length if index < 0 else index


def sequence_empty(*, dtype: int = 1) -> list[Array]:
    return []


operator("SequenceEmpty", kernels={11: sequence_empty})


def sequence_construct(*inputs: Array) -> list[Array]:
    return list(inputs)


operator("SequenceConstruct", kernels={11: sequence_construct}, traits=Trait.KEEPS_PRECISION)


def sequence_length(sequence: list[Array]) -> Array:
    return np.array(len(sequence), np.int64)


def sequence_at(sequence: list[Array], position: Array) -> Array:
    return sequence[_position(position, len(sequence), len(sequence) - 1)]


operator("SequenceAt", kernels={11: sequence_at})


def sequence_insert(sequence: list[Array], x: Array, position: Array | None = None) -> list[Array]:
    if sequence and sequence[0].dtype != x.dtype:
        raise FoxfireError(Status.MISMATCHING_DATATYPE, f"a sequence of {sequence[0].dtype} cannot hold {x.dtype}")
    longer = sequence.copy()
    longer.insert(_position(position, len(sequence), len(sequence)), x)
    return longer


operator("SequenceInsert", kernels={11: sequence_insert}, traits=Trait.KEEPS_PRECISION)


def sequence_erase(sequence: list[Array], position: Array | None = None) -> list[Array]:
    shorter = sequence.copy()
    del shorter[_position(position, len(sequence), len(sequence) - 1)]
    return shorter


operator("SequenceErase", kernels={11: sequence_erase})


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


operator("SplitToSequence", kernels={11: split_to_sequence}, traits=Trait.KEEPS_PRECISION)


def concat_from_sequence(sequence: list[Array], *, axis: int, new_axis: int = 0) -> Array:
    if not sequence:
        raise mismatch("an empty sequence has nothing to join")
    if new_axis:
        axis = normalize_axis(axis, sequence[0].ndim + 1)
        sequence = [np.expand_dims(x, axis) for x in sequence]
    return concat(*sequence, axis=axis)


operator("ConcatFromSequence", kernels={11: concat_from_sequence})


def optional(x: Value = None, *, type: object = None) -> Value:
    return x


operator("Optional", kernels={15: optional}, traits=Trait.KEEPS_PRECISION)


def optional_has_element(x: Value = None) -> Array:
    return np.array(x is not None)


def _scalar_shape(site: ShapeSite) -> None:
    site.output(())


operator("SequenceLength", kernels={11: sequence_length}, shape=_scalar_shape)
operator("OptionalHasElement", kernels={15: optional_has_element}, shape=_scalar_shape)


def optional_get_element(x: Value) -> Value:
    if x is None:
        raise invalid_value("the optional value is empty")
    return x


operator("OptionalGetElement", kernels={15: optional_get_element})
