"""TopK and Unique."""

import math

import numpy as np

from foxfire.dtypes import Array
from foxfire.limits import check_tensor_size
from foxfire.operators.kit.arrays import in_float32, invalid_value, normalize_axis, scalar, widen
from foxfire.operators.kit.axes import other_axes
from foxfire.operators.kit.shapes import ShapeSite, replaced
from foxfire.operators.record import operator
from foxfire.operators.tensors.indexing import compress_shape
from foxfire.operators.traits import Role


@in_float32
def top_k(x: Array, k: Array, *, axis: int = -1, largest: int = 1, sorted: int = 1) -> tuple[Array, Array]:
    """Of equal elements the first comes first, and NaN is larger than any number. The result is always sorted."""
    axis, count = normalize_axis(axis, x.ndim), scalar(k, "k")
    if not 0 <= count <= x.shape[axis]:
        raise invalid_value(f"k must be from 0 to {x.shape[axis]}, got {count}")
    check_tensor_size(x.shape, 8)
    rows = x.swapaxes(axis, -1)
    order = _candidates(rows, count, largest)
    values = np.take_along_axis(rows, order, -1)
    # Sorting the mirror image and reading it backwards descends, and still keeps ties in order.
    step = -1 if largest else 1
    ranks = np.argsort(values[..., ::step], -1, kind="stable")[..., ::step][..., :count]
    indices = np.take_along_axis(order[..., ::step], ranks, -1).swapaxes(axis, -1)
    return np.take_along_axis(x, indices, axis), indices.astype(np.int64, copy=False)


def _candidates(rows: Array, count: int, largest: int) -> Array:
    """Ascending positions in each row, which include those of the best `count` elements."""
    size = rows.shape[-1]
    if rows.size and 0 < count < size // 4 and not (rows != rows).any():
        edge = size - count if largest else count - 1
        threshold = np.partition(rows, edge)[..., edge, None]
        better, equal = rows > threshold if largest else rows < threshold, rows == threshold
        room = count - better.sum(-1, keepdims=True)
        chosen = np.flatnonzero(better | (equal & (equal.cumsum(-1) <= room)))
        return (chosen % size).reshape(*rows.shape[:-1], count)
    return np.broadcast_to(np.arange(size if rows.size else count), (*rows.shape[:-1], size if rows.size else count))


def top_k_by_attribute(x: Array, *, k: int, axis: int = -1) -> tuple[Array, Array]:
    return top_k(x, np.array(k), axis=axis)


def _top_k_shape(site: ShapeSite) -> None:
    shape, count = site.shape(0), site.attribute("k", site.scalar(1))
    axis = site.axis(len(shape), -1)
    if count is not None:
        site.require_nonnegative(shape[axis] - site.size(count), "cannot take {} of {} elements", count, shape[axis])
    site.output(replaced(shape, axis, count))
    site.output(replaced(shape, axis, count))


operator(
    "TopK",
    kernels={1: top_k_by_attribute, 10: top_k},
    inputs=(Role.DATA, Role.SETTING),
    shape=_top_k_shape,
    batch_axes=other_axes,
)


def unique(x: Array, *, axis: int | None = None, sorted: int = 1) -> tuple[Array, Array, Array, Array]:
    """The distinct elements or slices, where each first occurs, which of them each one is, and how many there are."""
    if axis is None:
        x, axis = x.ravel(), 0
    axis = normalize_axis(axis, x.ndim)
    check_tensor_size([max(x.size, x.shape[axis])], 8)
    keys = widen(x)
    if x.ndim > 1:  # NumPy compares slices of numbers only, so each element is replaced by its rank.
        ranks = np.moveaxis(np.unique(keys.ravel(), return_inverse=True)[1].reshape(x.shape), axis, 0)
        keys = ranks.reshape(len(ranks), math.prod(ranks.shape[1:]))
    _, first, inverse, counts = np.unique(keys, True, True, True, axis=0 if x.ndim > 1 else None)
    if not sorted:
        order = np.argsort(first)
        first, inverse, counts = first[order], np.argsort(order)[inverse], counts[order]
    return x.take(first, axis), first.astype(np.int64), inverse.ravel().astype(np.int64), counts.astype(np.int64)


def _unique_shape(site: ShapeSite) -> None:
    compress_shape(site)
    for _ in range(3):
        site.output([None])


operator("Unique", kernels={11: unique}, shape=_unique_shape)
