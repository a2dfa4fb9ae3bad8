"""Slice."""

from collections.abc import Sequence

import numpy as np

from foxfire.dtypes import Array
from foxfire.graph.symbolic import Dim, Expr, ceil_div, if_zero, is_nonnegative, maximum, minimum, upper_bound
from foxfire.operators.kit.arrays import ints, invalid_value, mismatch, normalize_axes
from foxfire.operators.kit.axes import AxesSite, Flow
from foxfire.operators.kit.gradients import selection_gradient
from foxfire.operators.kit.parameters import slice_steps
from foxfire.operators.kit.shapes import ShapeSite, is_small, static
from foxfire.operators.record import operator
from foxfire.operators.traits import Role, Trait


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


def _early_slice_of(
    x: Array, *, starts: Sequence[int], ends: Sequence[int], axes: Sequence[int] | None = None
) -> Array:
    return slice_of(x, starts, ends, axes)


def _slice_axes(site: AxesSite) -> Flow:
    axes = zip(slice_steps(site.node, site.shapes), site.dims[0], site.result, strict=True)
    return site.shared(site.all_but([axis for axis, (step, a, b) in enumerate(axes) if step != (0, 1) or a != b]))


# Exporters write "to the end" as the largest 32-bit or 64-bit integer.
_FAR = 2**31 - 1


_BEYOND_ANY = 2**63 - 1


def _position(site: ShapeSite, index: Dim, size: Dim, low: int, high: Dim) -> Dim:
    """An index that may count from the end, clamped between `low` and `high`, which is `size` or one less."""
    if isinstance(index, int) and abs(index) >= _FAR and isinstance(size, Expr):
        if abs(index) < _BEYOND_ANY:
            site.assume_nonnegative(abs(index) - 1 - size, "an axis of {} is too long to slice", size, mild=True)
        return high if index > 0 else low if high == size else minimum(low, high)
    if high == size and index in (0, size):
        return index
    from_start, from_end = minimum(index, high), maximum(index + size, low)
    if high != size:
        from_end = minimum(from_end, high)
    if is_nonnegative(index):
        return from_start
    return from_end if upper_bound(index) < 0 else if_zero(minimum(index, 0), from_start, from_end)


def _sliced(site: ShapeSite, size: Dim, start: Dim, end: Dim, step: int) -> tuple[Dim, Dim]:
    """The first position and the number of positions."""
    if step < 0:
        first, stop = _position(site, start, size, 0, size - 1), _position(site, end, size, -1, size - 1)
        return first, ceil_div(maximum(first - stop, 0), -step)
    first, stop = _position(site, start, size, 0, size), _position(site, end, size, 0, size)
    return first, ceil_div(stop - first if first == 0 or stop == size else maximum(stop - first, 0), step)


def _slice_shape(site: ShapeSite) -> None:
    shape = site.shape(0)
    if site.is_dynamic(3):
        return site.output_of_rank(len(shape))
    count = len(site.attribute("starts")) if site.opset < 10 else static(site.shape(1))[0]
    axes = site.axes(site.listed("axes", 3) or range(min(count, len(shape) + 1)), len(shape))
    if site.is_dynamic(1, 2, 4):
        return site.output([None if axis in axes else dim for axis, dim in enumerate(shape)])
    starts, ends = site.listed("starts", 1) or (), site.listed("ends", 2) or ()
    result, steps = list(shape), list[tuple[Dim, int]]([(0, 1)] * len(shape))
    for axis, start, end, step in zip(axes, starts, ends, static(site.listed("steps", 4) or [1] * count), strict=True):
        if step == 0:
            site.refuse("a step cannot be 0")
        first, result[axis] = _sliced(site, shape[axis], start, end, step)
        steps[axis] = first, step
    site.parameters["steps"] = tuple(steps)
    array = site.array(0) if is_small(result) and all(isinstance(first, int) for first, _ in steps) else None
    if array is not None:
        for axis, (first, step) in enumerate(steps):
            positions = [first + step * index for index in range(*static([result[axis]]))]
            array = array.take(np.array(positions, np.int64), axis)
    site.output(result, array)


operator(
    "Slice",
    kernels={1: _early_slice_of, 10: slice_of},
    inputs=(Role.DATA, Role.SETTING, Role.SIZES, Role.SETTING, Role.SETTING),
    traits=Trait.MOVEMENT | Trait.INFALLIBLE | Trait.QUANTIZABLE,
    shape=_slice_shape,
    batch_axes=_slice_axes,
    gradient=selection_gradient,
)
