"""Slicing, gathering and scattering."""

import math
from collections.abc import Sequence

import numpy as np

from foxfire.dtypes import Array
from foxfire.errors import FoxfireError, Status
from foxfire.kernels.common import (
    along,
    check_choice,
    check_indices,
    ints,
    invalid_value,
    mismatch,
    normalize_axes,
    normalize_axis,
    widen,
)
from foxfire.kernels.registry import kernel
from foxfire.kernels.sums import combine_at
from foxfire.limits import check_tensor_size

_REDUCTIONS = {"add": np.add, "mul": np.multiply, "max": np.maximum, "min": np.minimum}


@kernel("Slice", since=10)
def slice_of(
    x: Array,
    starts: Array | Sequence[int],
    ends: Array | Sequence[int],
    axes: Array | Sequence[int] | None = None,
    steps: Array | None = None,
) -> Array:
    starts, ends = ints(starts), ints(ends)
    axes = normalize_axes(range(len(starts)) if axes is None else axes, x.ndim)
    strides = [1] * len(starts) if steps is None else ints(steps)
    if not len(starts) == len(ends) == len(axes) == len(strides):
        raise mismatch("starts, ends, axes and steps differ in length")
    index = [slice(None)] * x.ndim
    for axis, start, end, step in zip(axes, starts, ends, strides, strict=True):
        if step == 0:
            raise invalid_value("a step must not be 0")
        # Python's clamping is ONNX's, except that a backward slice from before the start keeps element 0.
        index[axis] = slice(max(start, -x.shape[axis]), end, step)
    return x[(*index, ...)]  # type: ignore[arg-type]


@kernel("Gather")
def gather(x: Array, indices: Array, *, axis: int = 0) -> Array:
    axis = normalize_axis(axis, x.ndim)
    check_indices(indices, x.shape[axis])
    check_tensor_size(x.shape[:axis] + indices.shape + x.shape[axis + 1 :], x.itemsize)
    return x.take(indices, axis)


def _element_coordinates(x: Array, indices: Array, axis: int) -> tuple[Array, ...]:
    """Each index's own position, with the index itself in place of the coordinate along `axis`."""
    axis = normalize_axis(axis, x.ndim)
    if indices.ndim != x.ndim or any(indices.shape[i] > x.shape[i] for i in range(x.ndim) if i != axis):
        raise mismatch(f"indices of shape {list(indices.shape)} do not fit data of shape {list(x.shape)}")
    check_indices(indices, x.shape[axis])
    if not indices.size:
        return (indices,) * x.ndim
    return tuple(indices if i == axis else along(np.arange(dim), i, x.ndim) for i, dim in enumerate(indices.shape))


def _tuple_coordinates(dims: Sequence[int], indices: Array) -> tuple[Array, ...]:
    """The last axis of `indices`, as one index array for each of the first dimensions of `dims`."""
    if indices.ndim < 1 or indices.shape[-1] > len(dims):
        raise mismatch(f"indices of shape {list(indices.shape)} do not fit dimensions {list(dims)}")
    coordinates = tuple(indices[..., i] for i in range(indices.shape[-1]))
    for coordinate, dim in zip(coordinates, dims, strict=False):
        check_indices(coordinate, dim)
    return coordinates


@kernel("GatherElements", since=11)
def gather_elements(x: Array, indices: Array, *, axis: int = 0) -> Array:
    return x[_element_coordinates(x, indices, axis)]


@kernel("GatherND", since=11)
def gather_nd(x: Array, indices: Array, *, batch_dims: int = 0) -> Array:
    batch = x.shape[:batch_dims]
    if not 0 <= batch_dims < min(x.ndim, indices.ndim) or indices.shape[:batch_dims] != batch:
        raise mismatch(f"shapes {list(x.shape)} and {list(indices.shape)} do not share {batch_dims} batch dimensions")
    coordinates = _tuple_coordinates(x.shape[batch_dims:], indices)
    if not coordinates:
        raise mismatch("the last dimension of indices must not be 0")
    shape = indices.shape[:-1] + x.shape[batch_dims + len(coordinates) :]
    check_tensor_size(shape, x.itemsize)
    if 0 in shape:
        return np.empty(shape, x.dtype)
    rows = (along(np.arange(dim), axis, indices.ndim - 1) for axis, dim in enumerate(batch))
    return x[(*rows, *coordinates)]


def _scatter(x: Array, coordinates: tuple[Array, ...], updates: Array, reduction: str) -> Array:
    check_choice("reduction", reduction, ("none", "mean", *_REDUCTIONS))
    if reduction == "mean":
        return _scatter_mean(x, coordinates, updates)
    y = x.copy()
    if reduction == "none":
        y[(*coordinates, ...)] = updates  # type: ignore[index]
    elif reduction in ("add", "mul"):
        combine_at(_REDUCTIONS[reduction], y, coordinates, updates)
    else:
        _REDUCTIONS[reduction].at(y, coordinates, updates)
    return y


def _scatter_mean(x: Array, coordinates: tuple[Array, ...], updates: Array) -> Array:
    if x.dtype.kind in "bOc":
        raise FoxfireError(Status.UNSUPPORTED_DATATYPE, f"there is no mean of {x.dtype} values")
    counts = np.ones(x.shape, np.uint64 if x.dtype.kind == "u" else np.int64)
    np.add.at(counts, coordinates, 1)
    # Each term is divided before the sum, which could otherwise overflow although the mean cannot.
    if x.dtype.kind not in "iu":
        mean = widen(x) / counts
        np.add.at(mean, coordinates, widen(updates) / counts[coordinates])
        return mean.astype(x.dtype)
    quotients, remainders = np.divmod(x, counts)
    for sums, terms in zip((quotients, remainders), np.divmod(updates, counts[coordinates]), strict=True):
        np.add.at(sums, coordinates, terms)
    return (quotients + remainders // counts).astype(x.dtype)


def _check_updates(updates: Array, shape: tuple[int, ...]) -> None:
    if updates.shape != shape:
        raise mismatch(f"expected updates of shape {list(shape)}, got {list(updates.shape)}")


@kernel("Scatter", since=9)
@kernel("ScatterElements", since=11)
def scatter_elements(x: Array, indices: Array, updates: Array, *, axis: int = 0, reduction: str = "none") -> Array:
    _check_updates(updates, indices.shape)
    return _scatter(x, _element_coordinates(x, indices, axis), updates, reduction)


@kernel("ScatterND", since=11)
def scatter_nd(x: Array, indices: Array, updates: Array, *, reduction: str = "none") -> Array:
    coordinates = _tuple_coordinates(x.shape, indices)
    _check_updates(updates, indices.shape[:-1] + x.shape[len(coordinates) :])
    if not coordinates:  # An empty tuple addresses the whole tensor.
        return _scatter(x[None], (np.broadcast_to(0, indices.shape[:-1]),), updates, reduction)[0]
    return _scatter(x, coordinates, updates, reduction)


@kernel("Compress", since=9)
def compress(x: Array, condition: Array, *, axis: int | None = None) -> Array:
    if condition.ndim != 1:
        raise mismatch(f"the condition must have rank 1, got rank {condition.ndim}")
    return gather(x.ravel() if axis is None else x, np.flatnonzero(condition), axis=axis or 0)


@kernel("NonZero", since=9)
def non_zero(x: Array) -> Array:
    shape = (x.ndim, int(np.count_nonzero(x)))
    check_tensor_size(shape, 8)
    return np.array(np.nonzero(x), np.int64) if math.prod(shape) else np.empty(shape, np.int64)


@kernel("TensorScatter", since=24)
def tensor_scatter(
    cache: Array, update: Array, starts: Array | None = None, *, axis: int = -2, mode: str = "linear"
) -> Array:
    """Write each example's `update` into its cache, from its own position along `axis`."""
    check_choice("mode", mode, ("linear", "circular"))
    if not (axis := normalize_axis(axis, cache.ndim)):
        raise invalid_value("the axis must not be the batch axis")
    batch, room = len(cache), cache.shape[axis]
    length = update.shape[axis] if update.ndim == cache.ndim else room
    _check_updates(update, (*cache.shape[:axis], min(length, room), *cache.shape[axis + 1 :]))
    if starts is not None and starts.shape != (batch,):
        raise mismatch(f"expected {batch} write indices, got shape {list(starts.shape)}")
    if not update.size:
        return cache
    starts = np.zeros(batch, np.int64) if starts is None else starts
    if mode == "linear" and not 0 <= starts.min() <= starts.max() <= room - length:
        raise invalid_value(f"write indices must be from 0 to {room - length}, got {starts.min()} to {starts.max()}")
    y, positions = cache.copy(), (starts[:, None] % room + np.arange(length)) % room
    y.swapaxes(1, axis)[np.arange(batch)[:, None], positions] = update.swapaxes(1, axis)
    return y
