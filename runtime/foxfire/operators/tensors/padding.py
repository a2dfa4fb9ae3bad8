"""Padding and cropping."""

from collections.abc import Sequence

import numpy as np

from foxfire.dtypes import Array
from foxfire.graph.symbolic import Dim, if_zero, maximum, minimum
from foxfire.limits import check_tensor_size
from foxfire.operators.kit.arrays import check_choice, full, index_on, ints, mismatch, normalize_axes, zero_of
from foxfire.operators.kit.axes import AxesSite, Flow, unchanged_axes
from foxfire.operators.kit.parameters import pad_amounts
from foxfire.operators.kit.shapes import ShapeSite, require_scalars
from foxfire.operators.record import operator
from foxfire.operators.traits import Role, Trait


def pad(
    x: Array,
    pads: Array | Sequence[int],
    value: Array | None = None,
    axes: Array | Sequence[int] | None = None,
    *,
    mode: str = "constant",
) -> Array:
    """A negative amount crops. Every mode then extends what is left."""
    check_choice("mode", mode, ("constant", "reflect", "edge", "wrap"))
    amounts, chosen = ints(pads), normalize_axes(range(x.ndim) if axes is None else axes, x.ndim)
    if len(amounts) != 2 * len(chosen):
        raise mismatch(f"expected {2 * len(chosen)} pads, got {amounts}")
    if value is not None and value.size > 1:
        raise mismatch(f"the constant value must have one element, got shape {list(value.shape)}")
    dims, starts = list(x.shape), [0] * x.ndim
    for axis, before, after in zip(chosen, amounts, amounts[len(chosen) :], strict=False):
        kept = slice(max(0, -before), max(0, dims[axis] + min(0, after)))
        x, starts[axis], dims[axis] = x[index_on(axis, kept)], max(0, before), dims[axis] + before + after
    check_tensor_size(dims, x.itemsize)
    if mode == "constant" or 0 in dims:
        y = full(dims, zero_of(x.dtype) if value is None or not value.size else value.reshape(()), x.dtype)
        y[(*(slice(start, start + size) for start, size in zip(starts, x.shape, strict=True)), ...)] = x  # type: ignore[index]
        return y
    if not x.size:
        raise mismatch(f"mode {mode!r} cannot extend an empty tensor")
    for axis in chosen:
        if dims[axis] != x.shape[axis]:
            check_tensor_size([dims[axis]], 8)
            x = x.take(_sources(np.arange(dims[axis]) - starts[axis], x.shape[axis], mode), axis)
    return x


def _sources(positions: Array, size: int, mode: str) -> Array:
    """The element that each position repeats, where those outside [0, size) are padding."""
    if mode == "wrap":
        return positions % size
    if mode == "edge" or size == 1:
        return positions.clip(0, size - 1)
    return size - 1 - np.abs(positions % (2 * size - 2) - (size - 1))


def pad_by_attributes(x: Array, *, pads: Sequence[int], mode: str = "constant", value: float = 0.0) -> Array:
    return pad(x, pads, np.array(value), mode=mode)


def pad_by_paddings(x: Array, *, paddings: Sequence[int], mode: str = "constant", value: float = 0.0) -> Array:
    return pad_by_attributes(x, pads=paddings, mode=mode, value=value)


def _pad_axes(site: AxesSite) -> Flow:
    amounts = pad_amounts(site.node, site.shapes)
    return site.shared(site.all_but([axis for axis, amount in enumerate(amounts) if amount != (0, 0)]))


def _pad_shape(site: ShapeSite) -> None:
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


operator(
    "Pad",
    kernels={1: pad_by_paddings, 2: pad_by_attributes, 11: pad},
    inputs=(Role.DATA, Role.SETTING, Role.DATA, Role.SETTING),
    traits=Trait.MOVEMENT,
    shape=_pad_shape,
    batch_axes=_pad_axes,
)


def center_crop_pad(x: Array, shape: Array, *, axes: Sequence[int] | None = None) -> Array:
    """An odd difference leaves its extra element at the end, whether that is cut or added."""
    chosen = normalize_axes(range(x.ndim) if axes is None else axes, x.ndim)
    if shape.size != len(chosen):
        raise mismatch(f"expected {len(chosen)} dimensions, got {ints(shape)}")
    growth = [size - x.shape[axis] for axis, size in zip(chosen, ints(shape), strict=True)]
    before = [each // 2 if each > 0 else -(-each // 2) for each in growth]
    return pad(x, before + [each - first for each, first in zip(growth, before, strict=True)], axes=chosen)


def _center_crop_pad_shape(site: ShapeSite) -> None:
    shape = list[Dim | None](site.shape(0))
    axes = site.axes(site.attribute("axes", range(len(shape))), len(shape))
    sizes = [None] * len(axes) if site.is_dynamic(1) else map(site.size, site.contents(1))
    for axis, size in zip(axes, sizes, strict=True):
        shape[axis] = size
    site.output(shape)


operator(
    "CenterCropPad",
    kernels={18: center_crop_pad},
    inputs=(Role.DATA, Role.SIZES),
    traits=Trait.MOVEMENT,
    shape=_center_crop_pad_shape,
    batch_axes=unchanged_axes,
)
