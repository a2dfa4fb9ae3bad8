"""Reductions and running totals."""

import functools
import math
from collections.abc import Callable, Sequence

import numpy as np
import onnx_ir as ir

from foxfire.dtypes import Array
from foxfire.graph.symbolic import Dim, maximum, minimum, product
from foxfire.limits import check_tensor_size
from foxfire.operators.elementwise.arithmetic import div
from foxfire.operators.kit.arrays import (
    highest,
    in_float32,
    index_on,
    lowest,
    mismatch,
    normalize_axes,
    normalize_axis,
    scalar,
)
from foxfire.operators.kit.axes import other_axes, unreduced_axes
from foxfire.operators.kit.facts import Shape
from foxfire.operators.kit.gradients import Derivative, GradientSite, attribute, op, shaped_like
from foxfire.operators.kit.shapes import ShapeSite, along_axis_shape, static
from foxfire.operators.kit.sums import accumulate, accumulator, sum_along
from foxfire.operators.record import operator
from foxfire.operators.traits import Role, Trait

Axes = tuple[int, ...]
Reducer = Callable[[Array, Axes], Array]


def _reduction_operator(
    op_type: str,
    reducer: Reducer,
    *,
    axes_input_since: int = 18,
    on_sizes: Callable[[Shape], Dim] | None = None,
    gradient: Derivative | None = None,
) -> None:
    """`reducer` keeps the reduced dimensions. `on_sizes` reduces a whole tensor of sizes."""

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

    def reduce_by_attribute(x: Array, *, axes: Sequence[int] | None = None, keepdims: int = 1) -> Array:
        return reduce(x, axes, keepdims=keepdims)

    operator(
        op_type,
        kernels={1: reduce_by_attribute, axes_input_since: reduce},
        inputs=(Role.DATA, Role.SETTING),
        traits=Trait.REDUCTION,
        shape=functools.partial(_reduction_shape, on_sizes),
        batch_axes=unreduced_axes,
        gradient=gradient,
    )


def _real(x: Array) -> Array:
    return x if x.dtype.kind == "f" else x.astype(np.float64)


def _sum(x: Array, axes: Axes) -> Array:
    return sum_along(x, axes)


def _mean(x: Array, axes: Axes) -> Array:
    total, count = _sum(x, axes), math.prod([x.shape[axis] for axis in axes])
    return total / count if x.dtype.kind == "f" else div(total, np.array(count, total.dtype))


def _product(x: Array, axes: Axes) -> Array:
    wide = accumulator(x.dtype, math.prod([x.shape[axis] for axis in axes]))
    return np.asarray(x.prod(axes, wide, keepdims=True))


def _maximum(x: Array, axes: Axes) -> Array:
    return x.max(axes, keepdims=True, initial=lowest(x.dtype))


def _minimum(x: Array, axes: Axes) -> Array:
    return x.min(axes, keepdims=True, initial=highest(x.dtype))


def _sum_of_squares(x: Array, axes: Axes) -> Array:
    return _sum(np.square(x), axes)


def _l1(x: Array, axes: Axes) -> Array:
    return _sum(np.abs(x), axes)


def _l2(x: Array, axes: Axes) -> Array:
    return np.sqrt(_sum_of_squares(_real(x), axes))


def _log_sum(x: Array, axes: Axes) -> Array:
    return np.log(_sum(x, axes))


def _log_sum_exp(x: Array, axes: Axes) -> Array:
    peak = _maximum(_real(x), axes)
    peak = np.where(np.isfinite(peak), peak, 0)
    return _log_sum(np.exp(x - peak), axes) + peak


def _reduced(site: ShapeSite, shape: Shape, axes: tuple[int, ...]) -> list[Dim]:
    site.parameters["axes"] = tuple(sorted(axes))
    keep = site.attribute("keepdims", 1)
    return [1 if axis in axes else dim for axis, dim in enumerate(shape) if keep or axis not in axes]


def _reduction_shape(on_sizes: Callable[[Shape], Dim] | None, site: ShapeSite) -> None:
    shape = site.shape(0)
    if site.is_dynamic(1):
        (count,) = static(site.shape(1))
        if count:
            return site.output_of_rank(max(len(shape) - (0 if site.attribute("keepdims", 1) else count), 0))
    given = () if site.is_dynamic(1) else site.listed("axes", 1)
    if not shape and given in ((0,), (-1,)):
        given = ()
    axes = site.axes(given or (() if site.attribute("noop_with_empty_axes") else range(len(shape))), len(shape))
    dtype, _, contents = site.info(0)
    total = (
        site.representable([on_sizes(contents)], dtype) if on_sizes and contents and len(axes) == len(shape) else None
    )
    site.output(_reduced(site, shape, axes), total)


def _kept_dimensions(site: GradientSite) -> ir.Value:
    """The gradient of the result, as if `keepdims` were set."""
    if attribute(site.node, "keepdims", 1):
        return site.dy
    return shaped_like(site.dy, site.again(site.x, keepdims=1).outputs[0])


def _sum_gradient(site: GradientSite) -> list[ir.Value]:
    return [op.Expand(_kept_dimensions(site), op.Shape(site.x))]


def mean_gradient(site: GradientSite) -> list[ir.Value]:
    dy, count = _kept_dimensions(site), op.Div(op.Size(site.x), op.Max(op.Size(site.y), 1))
    return [op.Expand(op.Div(dy, op.CastLike(count, dy)), op.Shape(site.x))]


_reduction_operator("ReduceSum", _sum, on_sizes=sum, gradient=_sum_gradient, axes_input_since=13)
_reduction_operator("ReduceMean", _mean, gradient=mean_gradient)
_reduction_operator("ReduceProd", _product, on_sizes=product)
_reduction_operator("ReduceMax", _maximum, on_sizes=lambda sizes: maximum(*sizes))
_reduction_operator("ReduceMin", _minimum, on_sizes=lambda sizes: minimum(*sizes))
_reduction_operator("ReduceSumSquare", _sum_of_squares)
_reduction_operator("ReduceL1", _l1)
_reduction_operator("ReduceL2", _l2)
_reduction_operator("ReduceLogSum", _log_sum)
_reduction_operator("ReduceLogSumExp", _log_sum_exp)


def _arg_extreme(function: Callable[..., Array]) -> Callable[..., Array]:
    def find(x: Array, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0) -> Array:
        axis = normalize_axis(axis, x.ndim)
        if not x.shape[axis]:
            raise mismatch(f"axis {axis} is empty")
        if select_last_index:
            return x.shape[axis] - 1 - find(np.flip(x, axis), axis=axis, keepdims=keepdims)
        return function(x, axis, keepdims=bool(keepdims)).astype(np.int64, copy=False)

    return in_float32(find)


def _arg_extreme_shape(site: ShapeSite) -> None:
    shape = site.shape(0)
    axis = site.axis(len(shape), 0)
    site.require_nonnegative(shape[axis] - 1, f"axis {axis} is empty")
    site.output(_reduced(site, shape, (axis,)))


operator(
    "ArgMax",
    kernels={1: _arg_extreme(np.argmax)},
    traits=Trait.REDUCTION,
    shape=_arg_extreme_shape,
    batch_axes=unreduced_axes,
)
operator(
    "ArgMin",
    kernels={1: _arg_extreme(np.argmin)},
    traits=Trait.REDUCTION,
    shape=_arg_extreme_shape,
    batch_axes=unreduced_axes,
)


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


def _cumulative_shape(site: ShapeSite) -> None:
    shape, axis = site.shape(0), site.scalar(1)
    if not isinstance(axis, int):
        site.output(shape)
        return site.mark_incomplete()
    site.parameters["axes"] = site.axes([axis], len(shape))
    site.output(shape)


operator(
    "CumSum",
    kernels={11: _cumulative(np.add)},
    inputs=(Role.DATA, Role.SETTING),
    traits=Trait.CUMULATIVE,
    shape=_cumulative_shape,
    batch_axes=other_axes,
)
operator(
    "CumProd",
    kernels={26: _cumulative(np.multiply)},
    inputs=(Role.DATA, Role.SETTING),
    traits=Trait.CUMULATIVE,
    shape=_cumulative_shape,
    batch_axes=other_axes,
)


@in_float32
def log_cum_sum_exp(x: Array, *, axis: int = 0) -> Array:
    return np.logaddexp.accumulate(x, normalize_axis(axis, x.ndim), np.float64).astype(x.dtype)


operator("LogCumSumExp", kernels={29: log_cum_sum_exp}, traits=Trait.CUMULATIVE, shape=along_axis_shape)
