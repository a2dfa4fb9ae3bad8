"""Operators that make a tensor from a few numbers."""

import math

import numpy as np

from foxfire.dtypes import Array, numpy_type
from foxfire.errors import FoxfireError, Status
from foxfire.kernels.common import along, full, ints, invalid_value, mismatch, normalize_axis, scalar, widen
from foxfire.kernels.registry import kernel
from foxfire.limits import check_tensor_size

_CONSTANT_TYPES = {"float": np.float32, "int": np.int64, "string": object}


@kernel("Constant")
def constant(**attributes: object) -> Array:
    if len(attributes) != 1:
        raise FoxfireError(Status.INVALID_MODEL, f"expected one attribute, got {sorted(attributes)}")
    ((name, value),) = attributes.items()
    return np.asarray(value, _CONSTANT_TYPES.get(name.removeprefix("value_").removesuffix("s")))


@kernel("ConstantOfShape", since=9)
def constant_of_shape(shape: Array, *, value: Array | None = None) -> Array:
    fill = np.zeros((), np.float32) if value is None else value.reshape(())
    return full(ints(shape), fill, fill.dtype)


@kernel("EyeLike", since=9)
def eye_like(x: Array, *, dtype: int | None = None, k: int = 0) -> Array:
    rows, columns = x.shape
    element = numpy_type(dtype) if dtype else x.dtype
    check_tensor_size(x.shape, element.itemsize)
    return np.eye(rows, columns, k, element)


@kernel("Range", since=11)
def range_of(start: Array, limit: Array, delta: Array, *, stash_type: int = 1) -> Array:
    first, last, step = scalar(start, "start"), scalar(limit, "limit"), scalar(delta, "delta")
    if step == 0 or not all(map(math.isfinite, (first, last, step))):
        raise invalid_value(f"there is no range from {first} to {last} in steps of {step}")
    integer = start.dtype.kind == "i"
    count = max(0, -((first - last) // step) if integer else math.ceil((last - first) / step))
    check_tensor_size([count], 8)
    return (np.arange(count, dtype=np.int64 if integer else np.float64) * step + first).astype(start.dtype, copy=False)


@kernel("OneHot", since=11)
def one_hot(indices: Array, depth: Array, values: Array, *, axis: int = -1) -> Array:
    positions = widen(indices).astype(np.int64)
    return one_hot_from_zero(
        np.where(positions < 0, positions + int(scalar(depth, "depth")), positions), depth, values, axis=axis
    )


@kernel("OneHot", since=9)
def one_hot_from_zero(indices: Array, depth: Array, values: Array, *, axis: int = -1) -> Array:
    """Before opset 11 a negative index is out of range, and so selects nothing."""
    classes, axis = int(scalar(depth, "depth")), normalize_axis(axis, indices.ndim + 1)
    if values.shape != (2,):
        raise mismatch(f"values must have shape [2], got {list(values.shape)}")
    check_tensor_size((*indices.shape, classes), values.itemsize)
    check_tensor_size([classes], 8)
    hot = np.expand_dims(indices.astype(np.int64), axis) == along(np.arange(classes), axis, indices.ndim + 1)
    return np.where(hot, values[1, ...], values[0, ...])
