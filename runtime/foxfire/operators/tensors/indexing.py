"""Gathering and scattering."""

import math
from collections.abc import Sequence

import numpy as np

from foxfire.dtypes import Array
from foxfire.errors import FoxfireError, Status
from foxfire.limits import check_tensor_size
from foxfire.operators.kit.arrays import (
    along,
    check_choice,
    check_indices,
    invalid_value,
    mismatch,
    normalize_axis,
    widen,
)
from foxfire.operators.kit.axes import AxesSite, Flow
from foxfire.operators.kit.gradients import selection_gradient
from foxfire.operators.kit.shapes import ShapeSite, UnknownError, is_small, replaced, static
from foxfire.operators.kit.sums import combine_at
from foxfire.operators.record import operator
from foxfire.operators.traits import Role, Trait

_REDUCTIONS = {"add": np.add, "mul": np.multiply, "max": np.maximum, "min": np.minimum}


def gather(x: Array, indices: Array, *, axis: int = 0) -> Array:
    axis = normalize_axis(axis, x.ndim)
    check_indices(indices, x.shape[axis])
    check_tensor_size(x.shape[:axis] + indices.shape + x.shape[axis + 1 :], x.itemsize)
    return x.take(indices, axis)


def _gather_axes(site: AxesSite) -> Flow:
    (axis,), depth = site.axes, site.ranks[1]
    data = [*range(axis), None, *range(axis + depth, site.rank)]
    return Flow([data, range(axis, axis + depth)], [range(site.rank)])


def _gather_shape(site: ShapeSite) -> None:
    shape = site.shape(0, min_rank=1)
    axis = site.axis(len(shape), 0)
    result = replaced(shape, axis, *site.shape(1))
    array, indices, size = site.array(0) if is_small(result) else None, site.info(1).contents, shape[axis]
    if array is None or indices is None or not isinstance(size, int):
        return site.output(result)
    valid = all(isinstance(index, int) and -size <= index < size for index in indices)
    site.output(result, array.take(np.array(indices, np.int64), axis) if valid else None)


operator(
    "Gather",
    kernels={1: gather},
    inputs=(Role.DATA, Role.INDICES),
    traits=Trait.MOVEMENT | Trait.LOOKUP | Trait.CLERICAL,
    shape=_gather_shape,
    batch_axes=_gather_axes,
    gradient=selection_gradient,
)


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


def gather_elements(x: Array, indices: Array, *, axis: int = 0) -> Array:
    return x[_element_coordinates(x, indices, axis)]


def _gather_elements_axes(site: AxesSite) -> Flow:
    pairs = enumerate(zip(site.dims[0], site.result, strict=True))
    labels = site.all_but([axis for axis, (a, b) in pairs if a != b and axis not in site.axes])
    return Flow([[None if each in site.axes else each for each in labels], labels], [labels])


def _require_within(site: ShapeSite, axis: int) -> None:
    """The indices' other dimensions address the data directly."""
    shape = site.shape(0)
    for other, (dim, used) in enumerate(zip(shape, site.shape(1, len(shape)), strict=True)):
        if other != axis:
            site.require_nonnegative(
                dim - used, f"the indices exceed the data on axis {other}: {{}} and {{}}", used, dim
            )


def _gather_elements_shape(site: ShapeSite) -> None:
    _require_within(site, site.axis(len(site.shape(0)), 0))
    site.output(site.shape(1))


operator(
    "GatherElements",
    kernels={11: gather_elements},
    inputs=(Role.DATA, Role.INDICES),
    traits=Trait.MOVEMENT | Trait.LOOKUP,
    shape=_gather_elements_shape,
    batch_axes=_gather_elements_axes,
    gradient=selection_gradient,
)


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


def _gather_nd_axes(site: AxesSite) -> Flow:
    batch, lookups = site.flag("batch_dims"), site.ranks[1] - 1
    rest = range(lookups, site.rank)
    data = [*range(batch), *[None] * (site.ranks[0] - batch - len(rest)), *rest]
    return Flow([data, range(lookups)], [range(site.rank)])


def _gather_nd_shape(site: ShapeSite) -> None:
    shape, indices, batch = site.shape(0), site.shape(1, min_rank=1), site.attribute("batch_dims", 0)
    (depth,) = static(indices[-1:])
    if not 0 <= batch < len(indices) or batch + depth > len(shape):
        raise UnknownError
    for dim, used in zip(shape[:batch], indices, strict=False):
        site.assume_equal(dim, used, "the batch dimensions")
    site.output(indices[:-1] + shape[batch + depth :])


operator(
    "GatherND",
    kernels={11: gather_nd},
    inputs=(Role.DATA, Role.INDICES),
    traits=Trait.MOVEMENT | Trait.LOOKUP,
    shape=_gather_nd_shape,
    batch_axes=_gather_nd_axes,
    gradient=selection_gradient,
)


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


def scatter_elements(x: Array, indices: Array, updates: Array, *, axis: int = 0, reduction: str = "none") -> Array:
    _check_updates(updates, indices.shape)
    return _scatter(x, _element_coordinates(x, indices, axis), updates, reduction)


def _scatter_elements_shape(site: ShapeSite) -> None:
    _require_within(site, site.axis(len(site.shape(0)), 0))
    site.equal_shapes(site.shape(1), site.shape(2), "the indices' and the updates' shapes")
    site.output(site.shape(0))


operator(
    "Scatter",
    kernels={9: scatter_elements},
    inputs=(Role.DATA, Role.INDICES),
    traits=Trait.SCATTER,
    shape=_scatter_elements_shape,
)
operator(
    "ScatterElements",
    kernels={11: scatter_elements},
    inputs=(Role.DATA, Role.INDICES),
    traits=Trait.SCATTER,
    shape=_scatter_elements_shape,
)


def scatter_nd(x: Array, indices: Array, updates: Array, *, reduction: str = "none") -> Array:
    coordinates = _tuple_coordinates(x.shape, indices)
    _check_updates(updates, indices.shape[:-1] + x.shape[len(coordinates) :])
    if not coordinates:  # An empty tuple addresses the whole tensor.
        return _scatter(x[None], (np.broadcast_to(0, indices.shape[:-1]),), updates, reduction)[0]
    return _scatter(x, coordinates, updates, reduction)


def _scatter_nd_shape(site: ShapeSite) -> None:
    shape, indices = site.shape(0), site.info(1).shape
    site.output(shape)
    if not indices or not isinstance(depth := indices[-1], int) or depth > len(shape) or site.info(2).shape is None:
        return site.mark_incomplete()
    site.equal_shapes(site.shape(2), indices[:-1] + shape[depth:], "the updates' and the addressed shapes")


operator(
    "ScatterND",
    kernels={11: scatter_nd},
    inputs=(Role.DATA, Role.INDICES),
    traits=Trait.SCATTER,
    shape=_scatter_nd_shape,
)


def compress(x: Array, condition: Array, *, axis: int | None = None) -> Array:
    if condition.ndim != 1:
        raise mismatch(f"the condition must have rank 1, got rank {condition.ndim}")
    return gather(x.ravel() if axis is None else x, np.flatnonzero(condition), axis=axis or 0)


def compress_shape(site: ShapeSite) -> None:
    if "axis" not in site.node.attributes:
        return site.output([None])
    site.output(replaced(site.shape(0), site.axis(len(site.shape(0)), 0), None))


operator(
    "Compress", kernels={9: compress}, inputs=(Role.DATA, Role.INDICES), traits=Trait.MOVEMENT, shape=compress_shape
)


def non_zero(x: Array) -> Array:
    shape = (x.ndim, int(np.count_nonzero(x)))
    check_tensor_size(shape, 8)
    return np.array(np.nonzero(x), np.int64) if math.prod(shape) else np.empty(shape, np.int64)


def _non_zero_shape(site: ShapeSite) -> None:
    site.output([len(site.info(0).shape or ()) or None, None])


operator("NonZero", kernels={9: non_zero}, shape=_non_zero_shape)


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


def _tensor_scatter_shape(site: ShapeSite) -> None:
    shape = site.shape(0)
    axis = site.axis(len(shape), -2)
    site.expect(1, *replaced(shape, axis, None))
    site.expect(2, shape[0])
    length = site.shape(1)[axis]
    site.require_nonnegative(shape[axis] - length, "an update of {} does not fit a cache of {}", length, shape[axis])
    site.output(shape)


operator("TensorScatter", kernels={24: tensor_scatter}, shape=_tensor_scatter_shape)
