"""Sums that do not drift.

A float32 total that takes one term at a time loses a little with each, and stops growing after 2**24 equal ones.
So a long sum is kept in float64, and its result is rounded once.
"""

import math
from collections.abc import Sequence

import numpy as np

from foxfire.dtypes import Array
from foxfire.operators.kit.arrays import HALF_TYPES, DType, index_on

SHORT_SUM = 128  # Up to this many terms, float32 loses nothing that matters.
_ELEMENTS_AT_ONCE = 1 << 18


def can_drift(dtype: DType) -> bool:
    return dtype == np.float32 or dtype in HALF_TYPES


def accumulator(dtype: DType, terms: int) -> DType:
    """The type in which to add up so many terms, one at a time."""
    if not can_drift(dtype):
        return dtype
    return np.dtype(np.float32 if terms <= SHORT_SUM else np.float64)


def sum_along(x: Array, axes: int | Sequence[int]) -> Array:
    """The sum, with the summed dimensions kept. That of float16 or bfloat16 is float32."""
    axes = (axes % x.ndim,) if isinstance(axes, int) else tuple(axes)
    # NumPy adds in pairs, which is accurate, only where the terms lie side by side.
    in_pairs = x.dtype == np.float32 and x.flags.c_contiguous and min(axes, default=0) == x.ndim - len(axes)
    if in_pairs or not can_drift(x.dtype):
        return np.asarray(x.sum(axes, keepdims=True))
    if (longest := max(axes, key=x.shape.__getitem__, default=None)) is not None and x.shape[longest] > SHORT_SUM:
        x = _sums_of_runs(x, longest)
    wide = accumulator(x.dtype, math.prod([x.shape[axis] for axis in axes]))
    return np.asarray(x.sum(axes, wide, keepdims=True), np.float32)


def _sums_of_runs(x: Array, axis: int) -> Array:
    """Shorten an axis by summing short runs of it in float32, which is far quicker than float64."""
    runs, rest = np.split(x, [x.shape[axis] // SHORT_SUM * SHORT_SUM], axis)
    runs = runs.reshape(*x.shape[:axis], x.shape[axis] // SHORT_SUM, SHORT_SUM, *x.shape[axis + 1 :])
    return np.concatenate([runs.sum(axis + 1, np.float32), rest.sum(axis, np.float32, keepdims=True)], axis)


def mean_along(x: Array, axes: Sequence[int]) -> Array:
    return sum_along(x, axes) / math.prod([x.shape[axis] for axis in axes])


def accumulate(function: np.ufunc, x: Array, axis: int) -> Array:
    """Running totals. Those of a long axis are taken a block at a time, so that little is held in float64."""
    length = x.shape[axis]
    if accumulator(x.dtype, length) == x.dtype or not x.size:
        return function.accumulate(x, axis, x.dtype)
    y, step = np.empty(x.shape, x.dtype), max(1, _ELEMENTS_AT_ONCE * length // x.size)
    carried = function.identity
    for start in range(0, length, step):
        block = index_on(axis, slice(start, start + step))
        totals = x[block].astype(np.float64)
        first = totals[index_on(axis, slice(1))]
        function(first, carried, out=first)
        y[block] = function.accumulate(totals, axis, out=totals)
        carried = totals[index_on(axis, slice(-1, None))]
    return y


def combine_at(function: np.ufunc, y: Array, coordinates: tuple[Array, ...], updates: Array) -> None:
    """`function.at`, on a contiguous `y` whose leading axes the coordinates address. They are trusted."""
    if not can_drift(y.dtype) or not updates.size:
        function.at(y, coordinates, updates)
        return
    if y.size <= 2 * updates.size:
        totals = y.astype(np.float64)
        function.at(totals, coordinates, updates.astype(np.float64))
        y[...] = totals
        return
    # Few cells are written, and only they are widened.
    outer, inner = y.shape[: len(coordinates)], y.shape[len(coordinates) :]
    addresses = np.ravel_multi_index(coordinates, outer, mode="wrap")
    used, owners = np.unique(addresses, return_inverse=True)
    cells = y.reshape(-1, *inner)
    totals = cells[used].astype(np.float64)
    function.at(totals, owners.reshape(np.shape(addresses)), updates.astype(np.float64))
    cells[used] = totals
