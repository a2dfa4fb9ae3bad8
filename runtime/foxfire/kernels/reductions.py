"""Reductions and running totals."""

import math
from collections.abc import Callable, Sequence

import numpy as np

from foxfire.dtypes import Array
from foxfire.kernels.common import (
    highest,
    in_float32,
    index_on,
    lowest,
    mismatch,
    normalize_axes,
    normalize_axis,
    scalar,
)
from foxfire.kernels.elementwise import div
from foxfire.kernels.registry import kernel
from foxfire.kernels.sums import accumulate, accumulator, sum_along
from foxfire.limits import check_tensor_size

Axes = tuple[int, ...]
Reducer = Callable[[Array, Axes], Array]


def _reduction(op_type: str, axes_input_since: int = 18) -> Callable[[Reducer], Reducer]:
    """Register a function that keeps the reduced dimensions, with `axes` as an attribute and then as an input."""

    def register(reducer: Reducer) -> Reducer:
        @kernel(op_type, since=axes_input_since)
        @in_float32
        def reduce(
            x: Array, axes: Array | Sequence[int] | None = None, *, keepdims: int = 1, noop_with_empty_axes: int = 0
        ) -> Array:
            named = () if axes is None else normalize_axes(axes, max(x.ndim, 1))
            chosen = named if x.ndim else ()  # PyTorch lets a scalar be reduced along axis 0 or -1.
            if not chosen and not noop_with_empty_axes:
                chosen = tuple(range(x.ndim))
            if not x.size:
                check_tensor_size([dim for axis, dim in enumerate(x.shape) if axis not in chosen], 8)
            y = np.asarray(reducer(x, chosen), x.dtype)
            return y if keepdims else y.squeeze(chosen)

        @kernel(op_type)
        def reduce_by_attribute(x: Array, *, axes: Sequence[int] | None = None, keepdims: int = 1) -> Array:
            return reduce(x, axes, keepdims=keepdims)

        return reducer

    return register


def _real(x: Array) -> Array:
    return x if x.dtype.kind == "f" else x.astype(np.float64)


@_reduction("ReduceSum", axes_input_since=13)
def _sum(x: Array, axes: Axes) -> Array:
    return sum_along(x, axes)


@_reduction("ReduceMean")
def _mean(x: Array, axes: Axes) -> Array:
    total, count = _sum(x, axes), math.prod([x.shape[axis] for axis in axes])
    return total / count if x.dtype.kind == "f" else div(total, np.array(count, total.dtype))


@_reduction("ReduceProd")
def _product(x: Array, axes: Axes) -> Array:
    wide = accumulator(x.dtype, math.prod([x.shape[axis] for axis in axes]))
    return np.asarray(x.prod(axes, wide, keepdims=True))


@_reduction("ReduceMax")
def _maximum(x: Array, axes: Axes) -> Array:
    return x.max(axes, keepdims=True, initial=lowest(x.dtype))


@_reduction("ReduceMin")
def _minimum(x: Array, axes: Axes) -> Array:
    return x.min(axes, keepdims=True, initial=highest(x.dtype))


@_reduction("ReduceSumSquare")
def _sum_of_squares(x: Array, axes: Axes) -> Array:
    return _sum(np.square(x), axes)


@_reduction("ReduceL1")
def _l1(x: Array, axes: Axes) -> Array:
    return _sum(np.abs(x), axes)


@_reduction("ReduceL2")
def _l2(x: Array, axes: Axes) -> Array:
    return np.sqrt(_sum_of_squares(_real(x), axes))


@_reduction("ReduceLogSum")
def _log_sum(x: Array, axes: Axes) -> Array:
    return np.log(_sum(x, axes))


@_reduction("ReduceLogSumExp")
def _log_sum_exp(x: Array, axes: Axes) -> Array:
    peak = _maximum(_real(x), axes)
    peak = np.where(np.isfinite(peak), peak, 0)
    return _log_sum(np.exp(x - peak), axes) + peak


def _arg_extreme(function: Callable[..., Array]) -> Callable[..., Array]:
    def find(x: Array, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0) -> Array:
        axis = normalize_axis(axis, x.ndim)
        if not x.shape[axis]:
            raise mismatch(f"axis {axis} is empty")
        if select_last_index:
            return x.shape[axis] - 1 - find(np.flip(x, axis), axis=axis, keepdims=keepdims)
        return function(x, axis, keepdims=bool(keepdims)).astype(np.int64, copy=False)

    return in_float32(find)


kernel("ArgMax")(_arg_extreme(np.argmax))
kernel("ArgMin")(_arg_extreme(np.argmin))


def _cumulative(function: np.ufunc) -> Callable[..., Array]:
    def running_totals(x: Array, axis: Array, *, exclusive: int = 0, reverse: int = 0) -> Array:
        along = normalize_axis(scalar(axis, "axis"), x.ndim)
        order = index_on(along, slice(None, None, -1 if reverse else 1))
        x = x[order]
        if exclusive:
            x = np.roll(x, 1, along)
            x[index_on(along, slice(1))] = function.identity
        return accumulate(function, x, along)[order]

    return in_float32(running_totals)


kernel("CumSum", since=11)(_cumulative(np.add))
kernel("CumProd", since=26)(_cumulative(np.multiply))


@kernel("LogCumSumExp", since=29)
@in_float32
def log_cum_sum_exp(x: Array, *, axis: int = 0) -> Array:
    return np.logaddexp.accumulate(x, normalize_axis(axis, x.ndim), np.float64).astype(x.dtype)
