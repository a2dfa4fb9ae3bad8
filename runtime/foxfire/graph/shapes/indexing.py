"""Rules for operators that select, scatter or pad."""

import numpy as np

from foxfire.graph.shapes.elementwise import require_scalars
from foxfire.graph.shapes.site import Site, UnknownError, is_small, replaced, rule, static
from foxfire.graph.symbolic import Dim, Expr, ceil_div, if_zero, is_nonnegative, maximum, minimum, upper_bound

# Exporters write "to the end" as the largest 32-bit or 64-bit integer.
_FAR = 2**31 - 1
_BEYOND_ANY = 2**63 - 1


def _position(site: Site, index: Dim, size: Dim, low: int, high: Dim) -> Dim:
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


def _sliced(site: Site, size: Dim, start: Dim, end: Dim, step: int) -> tuple[Dim, Dim]:
    """The first position and the number of positions."""
    if step < 0:
        first, stop = _position(site, start, size, 0, size - 1), _position(site, end, size, -1, size - 1)
        return first, ceil_div(maximum(first - stop, 0), -step)
    first, stop = _position(site, start, size, 0, size), _position(site, end, size, 0, size)
    return first, ceil_div(stop - first if first == 0 or stop == size else maximum(stop - first, 0), step)


@rule("Slice")
def slice_of(site: Site) -> None:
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


@rule("Gather")
def gather(site: Site) -> None:
    shape = site.shape(0, min_rank=1)
    axis = site.axis(len(shape), 0)
    result = replaced(shape, axis, *site.shape(1))
    array, indices, size = site.array(0) if is_small(result) else None, site.info(1).contents, shape[axis]
    if array is None or indices is None or not isinstance(size, int):
        return site.output(result)
    valid = all(isinstance(index, int) and -size <= index < size for index in indices)
    site.output(result, array.take(np.array(indices, np.int64), axis) if valid else None)


def _require_within(site: Site, axis: int) -> None:
    """The indices' other dimensions address the data directly."""
    shape = site.shape(0)
    for other, (dim, used) in enumerate(zip(shape, site.shape(1, len(shape)), strict=True)):
        if other != axis:
            site.require_nonnegative(
                dim - used, f"the indices exceed the data on axis {other}: {{}} and {{}}", used, dim
            )


@rule("GatherElements")
def gather_elements(site: Site) -> None:
    _require_within(site, site.axis(len(site.shape(0)), 0))
    site.output(site.shape(1))


@rule("Scatter ScatterElements")
def scatter_elements(site: Site) -> None:
    _require_within(site, site.axis(len(site.shape(0)), 0))
    site.equal_shapes(site.shape(1), site.shape(2), "the indices' and the updates' shapes")
    site.output(site.shape(0))


@rule("GatherND")
def gather_nd(site: Site) -> None:
    shape, indices, batch = site.shape(0), site.shape(1, min_rank=1), site.attribute("batch_dims", 0)
    (depth,) = static(indices[-1:])
    if not 0 <= batch < len(indices) or batch + depth > len(shape):
        raise UnknownError
    for dim, used in zip(shape[:batch], indices, strict=False):
        site.assume_equal(dim, used, "the batch dimensions")
    site.output(indices[:-1] + shape[batch + depth :])


@rule("ScatterND")
def scatter_nd(site: Site) -> None:
    shape, indices = site.shape(0), site.info(1).shape
    site.output(shape)
    if not indices or not isinstance(depth := indices[-1], int) or depth > len(shape) or site.info(2).shape is None:
        return site.mark_incomplete()
    site.equal_shapes(site.shape(2), indices[:-1] + shape[depth:], "the updates' and the addressed shapes")


@rule("TensorScatter")
def tensor_scatter(site: Site) -> None:
    shape = site.shape(0)
    axis = site.axis(len(shape), -2)
    site.expect(1, *replaced(shape, axis, None))
    site.expect(2, shape[0])
    length = site.shape(1)[axis]
    site.require_nonnegative(shape[axis] - length, "an update of {} does not fit a cache of {}", length, shape[axis])
    site.output(shape)


@rule("Pad")
def pad(site: Site) -> None:
    shape = site.shape(0)
    if site.is_dynamic(1, 3):
        return site.output_of_rank(len(shape))
    require_scalars(site, 2)
    given = site.listed("paddings" if site.opset < 2 else "pads", 1) or ()
    axes = site.axes(site.contents(3) if site.has(3) else range(len(shape)), len(shape))
    if len(given) != 2 * len(axes):
        site.refuse(f"there are {len(given)} pads for {len(axes)} axes")
    amounts = list[tuple[Dim, Dim]]([(0, 0)] * len(shape))
    for axis, before, after in zip(axes, given, given[len(axes) :], strict=False):
        amounts[axis] = before, after
        kept = shape[axis] + minimum(before, 0) + minimum(after, 0)
        if kept != shape[axis]:
            site.assume_nonnegative(kept, "cannot crop {} and {} from an axis of {}", before, after, shape[axis])
        if site.attribute("mode", "constant") != "constant":
            added = maximum(before, after, 0)
            site.assume_nonnegative(
                if_zero(added, 0, kept - 1), f"axis {axis} is empty, so it has no values to pad with"
            )
    site.parameters["pads"] = tuple(amounts)
    result = [dim + before + after for dim, (before, after) in zip(shape, amounts, strict=True)]
    site.output([site.size(dim) if isinstance(dim, int) else dim for dim in result])


@rule("CenterCropPad")
def center_crop_pad(site: Site) -> None:
    shape = list[Dim | None](site.shape(0))
    axes = site.axes(site.attribute("axes", range(len(shape))), len(shape))
    sizes = [None] * len(axes) if site.is_dynamic(1) else map(site.size, site.contents(1))
    for axis, size in zip(axes, sizes, strict=True):
        shape[axis] = size
    site.output(shape)


@rule("TopK")
def top_k(site: Site) -> None:
    shape, count = site.shape(0), site.attribute("k", site.scalar(1))
    axis = site.axis(len(shape), -1)
    if count is not None:
        site.require_nonnegative(shape[axis] - site.size(count), "cannot take {} of {} elements", count, shape[axis])
    site.output(replaced(shape, axis, count))
    site.output(replaced(shape, axis, count))


@rule("OneHot")
def one_hot(site: Site) -> None:
    shape, depth = site.shape(0), site.scalar(1)
    if depth is None and (given := site.constant(1)) is not None:
        depth = int(given.item())
    axis = site.axis(len(shape) + 1, -1)
    site.output([*shape[:axis], None if depth is None else site.size(depth), *shape[axis:]])


@rule("NonZero")
def non_zero(site: Site) -> None:
    site.output([len(site.info(0).shape or ()) or None, None])


@rule("Compress")
def compress(site: Site) -> None:
    if "axis" not in site.node.attributes:
        return site.output([None])
    site.output(replaced(site.shape(0), site.axis(len(site.shape(0)), 0), None))


@rule("Unique")
def unique(site: Site) -> None:
    compress(site)
    for _ in range(3):
        site.output([None])


@rule("NonMaxSuppression")
def non_max_suppression(site: Site) -> None:
    site.output([None, 3])
